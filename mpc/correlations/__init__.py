"""Providers of the correlated randomness that protocols consume."""

from mpc.channel import Channel
from mpc.correlations.dealer import DealerProvider
from mpc.correlations.provider import CorrelationProvider
from mpc.correlations.two_party import TwoPartyProvider
from mpc.roles import Roles


def create_provider(role: str, roles: Roles, channel: Channel) -> CorrelationProvider:
    return (TwoPartyProvider if roles.dealer is None else DealerProvider)(role, roles, channel)
