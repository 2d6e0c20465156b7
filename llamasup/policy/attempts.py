"""Decides what happens to a request after an attempt at it has failed.

1. A request has at most three attempts. It is not retried once its client has received part of an answer that cannot be
   continued.
2. A target gets one more try if it crashed, or if the API key that was used has no access to its model. A target that
   is unavailable or answered badly is not tried again. Nor is a target that is unsuited to the request, and that
   failure does not count as an attempt.
3. A refused API key rules out no target, since the next key may work. But if another server is available, the last
   attempt goes there, and not to a third key of the same server. One that lacks the endpoint, or whose breaker is open,
   does not count as available.
4. A background request waits for a host that is down or a GPU that is lent, however often that happens, except:
   - if it has also failed on another target, since the request itself may then be the cause;
   - if it is a batch line and another target was unavailable, since its batch will try that target again.
   A target that only lacks the endpoint counts for neither exception.
5. If an answer has grown since its last failure, the request gets three fresh attempts. This happens at most five
   times.
6. A target that a reload took out while the request waited for it is not ruled out, and costs no attempt. Its name may
   now be an alias, or belong to a server on another host.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto

from llamasup.config.schema import Priority
from llamasup.config.target import Target
from llamasup.errors import Code
from llamasup.policy.cuts import MAX_CRASHES
from llamasup.policy.pools import Standing, State
from llamasup.policy.reason import Reason, Why

MAX_ATTEMPTS = 3

_PASSING_TROUBLE = (
    Why.MAINTENANCE,
    Why.NO_CREDIT,
    Why.RATE_LIMITED,
    Code.LOAD_FAILED,
    Code.NO_TARGET,
    Code.VRAM_BUSY,
    Code.WOULD_SWAP,
)


class Fault(Enum):
    """Says how an attempt failed."""

    CRASHED = auto()  # the process or the connection broke
    BAD_ANSWER = auto()  # an error that is the target's own, or an answer that is too large
    DEAD_AIR = auto()  # nothing came in time
    UNAVAILABLE = auto()  # the target cannot serve, and says why
    UNSUITED = auto()  # the target is healthy, but cannot serve this particular request
    KEY_REFUSED = auto()  # the key is wrong, rate-limited or out of credit
    KEY_LACKS_MODEL = auto()
    HOST_DOWN = auto()
    LENT = auto()  # its GPU is lent
    RELOADED = auto()  # a reload took it out during the attempt


@dataclass(frozen=True)
class Rule:
    counts_on_breaker: bool
    # How often one request may get this fault from one target before the target is ruled out. None means no limit, so
    # the target's standing decides whether it is chosen again.
    tries: int | None
    costs_an_attempt: bool = True


RULES = {
    Fault.CRASHED: Rule(counts_on_breaker=True, tries=2),
    Fault.BAD_ANSWER: Rule(counts_on_breaker=True, tries=1),
    Fault.DEAD_AIR: Rule(counts_on_breaker=True, tries=1),
    Fault.UNAVAILABLE: Rule(counts_on_breaker=False, tries=1),
    Fault.UNSUITED: Rule(counts_on_breaker=False, tries=1, costs_an_attempt=False),
    Fault.KEY_LACKS_MODEL: Rule(counts_on_breaker=True, tries=2),
    Fault.KEY_REFUSED: Rule(counts_on_breaker=False, tries=None),
    Fault.HOST_DOWN: Rule(counts_on_breaker=False, tries=None),
    Fault.LENT: Rule(counts_on_breaker=False, tries=1, costs_an_attempt=False),
    Fault.RELOADED: Rule(counts_on_breaker=False, tries=None, costs_an_attempt=False),
}


@dataclass(frozen=True)
class TryAgain:
    """Choose a target again, from the same candidates."""


@dataclass(frozen=True)
class RuleOut:
    """Choose a target again, leaving out `targets`."""

    targets: tuple[Target, ...]


@dataclass(frozen=True)
class GiveUp:
    """Tell the client of this failure."""


Decision = TryAgain | RuleOut | GiveUp


class Attempts:
    """Follows the failed attempts of one request."""

    def __init__(self, priority: Priority) -> None:
        self._priority = priority
        self._failures: list[tuple[Target, Fault]] = []
        self._crashes = 0

    def on_cut(self) -> bool:
        """Records a failure that came after the answer had grown, and tells whether the answer may be continued.

        If it may, the earlier failures are forgotten, so that the request gets three fresh attempts (rule 5).
        """
        self._crashes += 1
        if self._crashes > MAX_CRASHES:
            return False
        self._failures.clear()
        return True

    def on_failure(
        self, target: Target, fault: Fault, candidates: Mapping[Target, Standing], *, has_emitted: bool = False
    ) -> Decision:
        """Records a failed attempt, and returns what to do next.

        `candidates` are the request's targets that are not ruled out yet. `has_emitted` says that the client has
        received part of an answer that cannot be continued.
        """
        if has_emitted:  # rule 1
            return GiveUp()
        if fault in (Fault.HOST_DOWN, Fault.LENT) and self._priority is Priority.BACKGROUND:  # rule 4
            return TryAgain()
        if not RULES[fault].costs_an_attempt:  # rules 2 and 6
            return TryAgain() if RULES[fault].tries is None else RuleOut((target,))
        self._failures.append((target, fault))
        attempts_left = MAX_ATTEMPTS - len(self._failures)
        if attempts_left <= 0:  # rule 1
            return GiveUp()
        if self._failures.count((target, fault)) == RULES[fault].tries:  # rule 2
            return RuleOut((target,))
        if fault is Fault.KEY_REFUSED and attempts_left == 1 and _has_another_server(target, candidates):  # rule 3
            return RuleOut(tuple(each for each in candidates if each.server == target.server))
        return TryAgain()


def waits_for_a_host(
    priority: Priority, skipped: Iterable[Reason], ruled_out: Iterable[Reason], *, is_batch: bool = False
) -> bool:
    """Tells whether a request that no target can take should wait for a host or a GPU to come back, by rule 4.

    `skipped` says why targets cannot be chosen now, and `ruled_out` why targets failed this request earlier.
    """
    if priority is not Priority.BACKGROUND:
        return False
    failures = {reason.code for reason in ruled_out} - {Why.NO_ROUTE}
    if Code.UPSTREAM_FAILED in failures or (is_batch and failures):
        return False
    return any(reason.code in (Why.HOST_DOWN, Code.GPU_LENT) for reason in skipped)


def may_serve_later(skipped: Iterable[Reason]) -> bool:
    """Tells whether any target was skipped for a reason that can pass, such as maintenance or a failed load."""
    return any(reason.code in _PASSING_TROUBLE for reason in skipped)


def _has_another_server(target: Target, candidates: Mapping[Target, Standing]) -> bool:
    return any(other.server != target.server and _may_help(standing) for other, standing in candidates.items())


def _may_help(standing: Standing) -> bool:
    """Tells whether a target is more likely to serve than another key of the server that has just refused one."""
    is_known_to_fail = standing.reason is not None and standing.reason.code in (Why.NO_ROUTE, Why.BREAKER_OPEN)
    return not (standing.state is State.DOWN or standing.is_standby or is_known_to_fail)
