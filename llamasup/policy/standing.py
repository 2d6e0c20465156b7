"""Decides what a pool makes of a target: its server's own word, overruled by admins, standbys and breakers."""

from collections.abc import Sequence

from msgspec.structs import replace

from llamasup.config.target import Target
from llamasup.errors import Code
from llamasup.policy.breaker import Breaker
from llamasup.policy.pools import Standing, State
from llamasup.policy.reason import Reason, Why

_NAMED_ROUTES = 5


def in_maintenance(target: Target) -> Standing:
    return Standing(State.DOWN, Reason(Why.MAINTENANCE, f"{target} is out for maintenance"))


def as_standby(target: Target, standing: Standing, host: str, *, is_host_up: bool, is_first: bool) -> Standing:
    """Returns the standing of a target that stands by for `host`.

    If other targets come before it in a pool, it serves only when they are down. If it comes first, it serves only
    while `host` is down.
    """
    if is_first and is_host_up:
        text = f"{target} serves only while {host} is down, and {host} is up. Ask for a pool."
        return Standing(State.DOWN, Reason(Code.STANDBY_ONLY, text))
    return replace(standing, is_standby=True)


def behind_breaker(standing: Standing, breaker: Breaker, now: float) -> Standing:
    """Returns the standing with the breaker applied. An open one makes a target suspect, and never down."""
    if not breaker.is_open or standing.state is State.DOWN:
        return standing
    return replace(standing, state=State.SUSPECT, reason=breaker.why(now))


def never_serves(target: Target, path: str, routes: Sequence[str]) -> Standing:
    """Returns the standing of a target whose settings leave an endpoint out, so that nothing is loaded in vain."""
    instead = f", only {', '.join(routes)}" if len(routes) <= _NAMED_ROUTES else ""
    return Standing(State.DOWN, Reason(Code.BAD_REQUEST, f"{target} does not serve {path}{instead}."))


def without_route(target: Target, standing: Standing, path: str) -> Standing:
    """Returns the standing of a target that is known to lack an endpoint.

    It is only suspect, so that a request with no other target still gets the target's own answer.
    """
    if standing.state is State.DOWN:
        return standing
    return replace(standing, state=State.SUSPECT, reason=Reason(Why.NO_ROUTE, f"{target} does not serve {path}"))
