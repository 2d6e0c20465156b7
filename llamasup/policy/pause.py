"""Decides when one host holds its background work, and when a CPU child is frozen.

A host is in an *interactive session* while an interactive GPU request is queued or running, and for that request's
linger afterwards. Once background work has been held for `patience`, lingering stops, and it gets the gaps between
requests until the session really ends.
"""

from dataclasses import dataclass
from math import inf

from llamasup.config.units import show_duration
from llamasup.policy.reason import Reason
from llamasup.policy.swap_state import Phase, Resident
from llamasup.policy.waiting import Ticket

MANUAL, REQUEST, LINGER = "paused_by_hand", "interactive_request", "interactive_session"


@dataclass
class Session:
    patience: float
    requests: int = 0
    holder: str = ""
    linger_until: float = -inf
    manual_until: float = -inf
    _has_work: bool = False
    _held_since: float = inf

    def on_begin(self, holder: str, now: float) -> None:
        if not self._is_on(now):
            self._held_since = now if self._has_work else inf
        self.requests += 1
        self.holder = holder

    def on_end(self, linger: float, now: float) -> None:
        self.requests -= 1
        self.linger_until = max(self.linger_until, now + linger)

    def on_work(self, has_work: bool, now: float) -> None:
        """Whether any background CPU work is waiting or running."""
        # Patience that is spent stays spent, or a client that sends one request at a time would wait it out for each.
        is_spent = self._is_on(now) and now >= self._held_since + self.patience
        if has_work != self._has_work and not is_spent:
            self._held_since = now if has_work else inf
        self._has_work = has_work

    def hold(self, now: float) -> str | None:
        if now < self.manual_until:
            return MANUAL
        if self.requests:
            return REQUEST
        return LINGER if now < self._lingers_until() else None

    def resumes_at(self, now: float) -> float:
        """When the hold ends if nothing else happens."""
        return inf if self.requests else max(now, self.manual_until, self._lingers_until())

    def wake_at(self, now: float) -> float:
        return min((moment for moment in (self.manual_until, self._lingers_until()) if moment > now), default=inf)

    def why(self, now: float) -> Reason | None:
        if not (code := self.hold(now)):
            return None
        wait = self.resumes_at(now) - now
        if code == MANUAL:
            end = (
                "until `llamasup resume`"
                if self.manual_until == inf
                else f"for {show_duration(self.manual_until - now)}"
            )
            return Reason(code, f"paused by hand {end}")
        if code == REQUEST:
            return Reason(code, f"an interactive request is running ({self.holder}); goes on after it and its linger")
        return Reason(
            code, f"an interactive session ({self.holder}); goes on in {show_duration(wait)} if it stays quiet"
        )

    def _lingers_until(self) -> float:
        return min(self.linger_until, self._held_since + self.patience)

    def _is_on(self, now: float) -> bool:
        return bool(self.requests) or now < self.linger_until


def must_freeze(hold: str | None, resident: Resident, waiting: list[Ticket]) -> bool:
    """`waiting` is the first of each kind of request that waits for the resident's server."""
    if not hold or resident.phase is Phase.UNLOADING:
        return False
    if any(ticket.interactive for ticket in (*resident.leases, *waiting)):
        return False  # it is wanted, or must drain for a model that is
    if resident.retiring and hold != REQUEST:
        return False  # an unload or a reload waits for it, so it drains in the gaps
    return resident.phase is Phase.LOADING or bool(resident.leases)
