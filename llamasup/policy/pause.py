"""Decides when one host holds its background work, and when a CPU child is frozen.

A host is in an *interactive session* while an interactive GPU request is queued or running, and for that request's
`linger` seconds afterwards. Once background work has been held for `patience`, the linger no longer holds it. For the
rest of the session, background work then runs in the gaps between interactive requests.
"""

from collections import Counter
from dataclasses import dataclass, field
from math import inf

from llamasup.config.schema import Priority
from llamasup.config.units import show_duration
from llamasup.policy.reason import Reason, Why
from llamasup.policy.swap_state import Phase, Resident
from llamasup.policy.waiting import Ticket

# The three kinds of hold.
MANUAL = Why.PAUSED_BY_HAND
REQUEST = Why.INTERACTIVE_REQUEST
LINGER = Why.INTERACTIVE_SESSION


def opens_session(priority: Priority, device: str) -> bool:
    """Tells whether a request opens an interactive session, which holds the host's background work.

    Only an interactive request to a GPU server does.
    """
    return priority is Priority.INTERACTIVE and device == "gpu"


def hold_for(device: str, hold: Why | None) -> Why | None:
    """Returns `hold` if it applies to a server of this device, or else None. Only a manual pause holds a GPU server."""
    return hold if yields_to_sessions(device) or hold == MANUAL else None


def freezing_hold(device: str, hold: Why | None) -> Why | None:
    """Returns `hold` if it freezes the models of this device, or else None.

    While a hold freezes a model, saving a conversation must not make that model compute either.
    """
    return hold if yields_to_sessions(device) else None


def yields_to_sessions(device: str) -> bool:
    """Tells whether background work on `device` is frozen and put back for interactive work, as it is on a CPU."""
    return device == "cpu"


@dataclass
class Session:
    patience: float
    requests: int = 0
    holder: str = ""
    linger_until: float = -inf
    manual_until: float = -inf
    _has_work: bool = False
    _held_since: float = inf
    _holders: Counter[tuple[str, str]] = field(default_factory=Counter)  # counts the requests by target and client
    _client: str = ""  # who asked for `holder`

    def on_begin(self, holder: str, now: float, client: str = "") -> None:
        """Records that `client` has sent an interactive request for the target `holder`."""
        if not self._is_on(now):
            self._held_since = now if self._has_work else inf
        self.requests += 1
        self._holders[holder, client] += 1
        self.holder, self._client = next(iter(self._holders))

    def on_end(self, linger: float, now: float, holder: str | None = None, client: str = "") -> None:
        """Records that an interactive request has ended, and keeps the session open for `linger` more seconds.

        `holder` and `client` are as they were given to `on_begin`. From now on, messages name the oldest holder that
        still has a request as the cause of the session, or this one if there is none.
        """
        ended = (holder, client) if holder else (self.holder, self._client)
        self.requests -= 1
        self._holders[ended] -= 1
        if self._holders[ended] <= 0:
            del self._holders[ended]
        self.holder, self._client = next(iter(self._holders), ended)
        self.linger_until = max(self.linger_until, now + linger)

    def on_work(self, has_work: bool, now: float) -> None:
        """Takes note of whether any background CPU work is waiting or running."""
        # Once `patience` has run out, its timer does not restart in this session. Otherwise a client that sends one
        # request at a time would wait that long for each.
        is_spent = self._is_on(now) and now >= self._held_since + self.patience
        if has_work != self._has_work and not is_spent:
            self._held_since = now if has_work else inf
        self._has_work = has_work

    def hold(self, now: float) -> Why | None:
        """Returns the strongest reason for which background work is held, if there is any."""
        if now < self.manual_until:
            return MANUAL
        if self.requests:
            return REQUEST
        return LINGER if now < self._lingers_until() else None

    def resumes_at(self, now: float) -> float:
        """Returns the time at which the hold ends if nothing else happens.

        The time is infinite while an interactive request is queued or running, and during a manual pause that has no
        end.
        """
        return inf if self.requests else max(now, self.manual_until, self._lingers_until())

    def wake_at(self, now: float) -> float:
        return min((moment for moment in (self.manual_until, self._lingers_until()) if moment > now), default=inf)

    def why(self, now: float, *, names_the_client: bool = False) -> Reason | None:
        """Says why background work is held, if it is. Only a text for admins should name the session's client."""
        hold = self.hold(now)
        if not hold:
            return None
        if hold == MANUAL and self.manual_until == inf:
            return Reason(hold, "paused by hand until `llamasup resume`")
        if hold == MANUAL:
            return Reason(hold, f"paused by hand for {show_duration(self.manual_until - now)}")
        cause = f"{self.holder} for {self._client}" if names_the_client else self.holder
        if hold == REQUEST:
            text = f"an interactive request is running or waiting ({cause}); goes on once the session has been quiet"
            return Reason(hold, text)
        wait = show_duration(self.resumes_at(now) - now)
        return Reason(hold, f"an interactive session ({cause}); goes on in {wait} if it stays quiet")

    def _lingers_until(self) -> float:
        return min(self.linger_until, self._held_since + self.patience)

    def _is_on(self, now: float) -> bool:
        return bool(self.requests) or now < self.linger_until


def must_freeze(hold: Why | None, resident: Resident, waiting: list[Ticket], *, is_frozen: bool = False) -> bool:
    """Tells whether a CPU server's model must be frozen.

    Without a `hold`, no model is frozen. `waiting` has the tickets that may be waiting because of this model, and
    `is_frozen` says that the model is frozen already.
    """
    if not hold or resident.phase is Phase.UNLOADING:
        return False
    if any(ticket.interactive for ticket in (*resident.leases, *waiting)):
        return False  # an interactive request needs this model, or needs it to finish and unload
    if resident.retiring and hold != REQUEST:
        return False  # an unload or a reload waits for it, so it may run between interactive requests
    # A frozen model stays frozen after its client has left, since it would go on computing until it noticed the
    # disconnect.
    return is_frozen or resident.phase is Phase.LOADING or bool(resident.leases)
