"""The standard gRPC health service, which fails while the daemon cannot write to its disks."""

import grpc
from grpc_health.v1 import health, health_pb2

from parties.failure import DiskError
from parties.member import MemberContext
from parties.transport.peers import CAUSE_METADATA


class HealthService(health.HealthServicer):
    def __init__(self, member: MemberContext) -> None:
        super().__init__()
        self._member = member

    def Check(
        self, request: health_pb2.HealthCheckRequest, context: grpc.ServicerContext
    ) -> health_pb2.HealthCheckResponse:
        try:
            self._member.check_disks()
        except DiskError as error:
            context.set_trailing_metadata(((CAUSE_METADATA, str(error)),))
            return health_pb2.HealthCheckResponse(status="NOT_SERVING")
        return super().Check(request, context)
