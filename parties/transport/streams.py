"""The gRPC calls that carry frames, which are raw bytes and so have no generated stub."""

from collections.abc import Callable, Iterator
from typing import Any

import grpc

from parties.wire.v1.party_pb2 import LinkRequest
from parties.wire.v1.party_pb2_grpc import PartyStub

_SERVICE = "ssglm.v1.Links"


class StreamingStub(PartyStub):
    def __init__(self, channel: grpc.Channel) -> None:
        super().__init__(channel)  # type: ignore[call-arg]
        self.Pull: grpc.UnaryStreamMultiCallable[LinkRequest, bytes] = channel.unary_stream(
            f"/{_SERVICE}/Pull", LinkRequest.SerializeToString
        )
        self.Push: grpc.StreamUnaryMultiCallable[bytes, bytes] = channel.stream_unary(
            f"/{_SERVICE}/Push"
        )


def register_stream_handlers(
    server: grpc.Server,
    pull: Callable[[LinkRequest, grpc.ServicerContext], Iterator[bytes]],
    push: Callable[[Iterator[bytes], grpc.ServicerContext], bytes] | None = None,
) -> None:
    handlers: dict[str, grpc.RpcMethodHandler[Any, Any]]
    handlers = {"Pull": grpc.unary_stream_rpc_method_handler(pull, LinkRequest.FromString)}
    if push:
        handlers["Push"] = grpc.stream_unary_rpc_method_handler(push)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE, handlers)])
