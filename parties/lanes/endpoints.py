"""Addresses and certificates of lanes on Dask workers, exchanged over the job's main channel."""

import datetime
import ipaddress
import socket
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from mpc.channel import Channel
from mpc.errors import PartyError
from parties.config import parse_host
from parties.placement import get_member_name
from parties.transport.tls import generate_identity, parse_identity

_TEXT_BYTES = 1024
_MAX_NAME_LENGTH = 16  # So that a certificate fits in _TEXT_BYTES, in any alphabet.
_KEY_LIFETIME = datetime.timedelta(days=30)


class LaneEndpoint(NamedTuple):
    certificate: str
    address: str


def create_lane_identity(role: str) -> tuple[str, str]:
    """Return a lane's private key and certificate, which peers pin regardless of its name."""
    return generate_identity(get_member_name(role)[:_MAX_NAME_LENGTH], "lane", _KEY_LIFETIME)


def exchange_texts(
    channel: Channel,
    peers: Sequence[str],
    senders: Collection[str],
    local_texts: Sequence[str],
    lane_count: int,
) -> list[dict[str, str]]:
    """Send `local_texts` to all `peers`, and return each lane's text from each of `senders`."""
    dtype = np.dtype(f"S{_TEXT_BYTES}")
    encoded = np.array([text.encode() for text in local_texts], dtype)
    for peer in peers if local_texts else ():
        channel.send_arrays(peer, "contacts", encoded)
    received = {p: channel.receive_array(p, "contacts", (lane_count,), dtype) for p in senders}
    return [
        {peer: texts[lane].decode("ascii", "replace") for peer, texts in received.items()}
        for lane in range(lane_count)
    ]


def check_certificate(peer: str, pem: str) -> None:
    with suppress(ValueError):
        if parse_identity(pem).role == "lane":
            return
    raise PartyError(f"{get_member_name(peer)} sent no valid certificate for a lane")


def check_address(local_member: str, peer: str, address: str, allowed: Sequence[str]) -> None:
    """Resolve only the host names in `allowed`, never one that a peer has sent."""
    member, host = get_member_name(peer), parse_host(address)
    if host is None:
        raise PartyError(f"{member} sent no valid address for a lane")
    if member != local_member and not any(_matches_host(entry, host) for entry in allowed):
        raise PartyError(
            f"{member} has a Dask worker at {host}, which {local_member} does not list"
            f" in members.{member}.workers"
        )


def _matches_host(entry: str, host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return entry.lower() == host.lower()
    with suppress(ValueError):
        return address in ipaddress.ip_network(entry)
    with suppress(OSError, UnicodeError):
        return any(host == info[4][0] for info in socket.getaddrinfo(entry, None))
    return False
