"""Adjusts the standing that a target's server reports, for maintenance, standbys, breakers, pauses and endpoints."""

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

    If other targets come before the standby in a pool, it serves only when they are down or suspect. If none does
    (`is_first`), it serves only while `host` does not count as up.
    """
    if is_first and is_host_up:
        text = f"{target} serves only while {host} is down, and {host} is up. Ask for a pool."
        return Standing(State.DOWN, Reason(Code.STANDBY_ONLY, text))
    return replace(standing, is_standby=True)


def behind_breaker(standing: Standing, breaker: Breaker, now: float) -> Standing:
    """Returns `standing` with the breaker applied. An open breaker makes a target suspect, but never down."""
    if not breaker.is_open or standing.state is State.DOWN:
        return standing
    return replace(standing, state=State.SUSPECT, reason=breaker.why(now))


def kept_out(standing: Standing, reason: Reason | None) -> Standing:
    """Returns a target's standing for a batch line. `reason` says why no line may start there now, if that is so."""
    if not reason or standing.state not in (State.READY, State.BUSY):
        return standing
    return replace(standing, reason=reason, is_kept_out=True)


def without_need_of_a_slot(standing: Standing) -> Standing:
    """Returns a target's standing for a request that takes no slot, such as a token count."""
    if standing.state is State.BUSY and standing.is_unchallenged:
        return replace(standing, state=State.READY, reason=None)
    return standing


def never_serves(target: Target, path: str, routes: Sequence[str], *, is_command: bool) -> Standing:
    """Returns the standing of a target whose settings exclude the endpoint `path`.

    The target counts as down, so that its model is not loaded for a request that it cannot serve. `routes` has the
    paths that it does serve. `is_command` says that the target is on a `command` server, whose `routes` setting the
    message then points to.
    """
    instead = f", only {', '.join(routes)}" if len(routes) <= _NAMED_ROUTES else ""
    fix = f" If its program does, add that path to servers.{target.server}.routes." if is_command else ""
    return Standing(State.DOWN, Reason(Code.BAD_REQUEST, f"{target} does not serve {path}{instead}.{fix}"))


def without_route(target: Target, standing: Standing, path: str) -> Standing:
    """Returns the standing of a target that is known to lack the endpoint `path`.

    The target is suspect and not down, so that a request with no other target still gets this target's own response.
    """
    if standing.state is State.DOWN:
        return standing
    return replace(standing, state=State.SUSPECT, reason=Reason(Why.NO_ROUTE, f"{target} does not serve {path}"))
