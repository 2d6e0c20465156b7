"""Chooses a pool's target for one request, and says why it passed over each of the others.

1. Tiers are tried in order. The next is reached when all of one is down, or has been busy for `spill_after`.
2. A standby is reached only when all ahead of it is down. Busy is not down.
3. Within a tier a conversation stays where its prompt cache is; other requests are dealt out by weight.
4. With nothing else left, a target that is only *suspect* is better than none.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from math import inf

import msgspec

from llamasup.config.schema import When
from llamasup.policy.reason import Reason

STICKY_SECONDS = 1.0  # how long a conversation waits for a busy `url` server, holding up its pool's line


class State(StrEnum):
    READY = "ready"
    BUSY = "busy"
    RESTING = "resting"  # told to slow down: others go first, but it is not down
    SUSPECT = "suspect"  # its breaker is open, or its host only just came back
    DOWN = "down"


class Standing(msgspec.Struct, frozen=True):
    state: State = State.READY
    reason: Reason | None = None
    has_queue: bool = False  # whether a request can wait there, as it must to bring a swap about
    ready_at: float = inf  # for one without a queue: when it can take a call, if time alone will do
    is_standby: bool = False

    def takes_request(self, now: float) -> bool:
        return self.has_queue or self.ready_at <= now


@dataclass
class Choice:
    """A target; or none, and then either `waits`, or nothing can serve."""

    target: str | None = None
    waits: bool = False
    review_at: float = inf  # when time alone may change this choice, if the request has not started by then
    rivals: dict[str, float] = field(default_factory=dict)  # the targets that it was dealt among, with their weights
    skipped: dict[str, Reason] = field(default_factory=dict)


@dataclass(frozen=True)
class Traits:
    """What a redirect can ask of a request."""

    path: str
    prompt_tokens: int = 0
    has: frozenset[str] = frozenset()


def matches(when: When, traits: Traits) -> bool:
    if when.prompt_over and traits.prompt_tokens <= when.prompt_over:
        return False
    return traits.has.issuperset(when.has) and (not when.path or traits.path in when.path)


class Dealer:
    """Smooth weighted round robin: exact shares over any stretch, with no runs and no randomness."""

    def __init__(self) -> None:
        self._credits: dict[str, float] = {}

    def next_among(self, weights: Mapping[str, float]) -> str:
        return max(weights, key=lambda target: self._credits.get(target, 0) + weights[target])

    def on_dealt(self, choice: Choice) -> None:
        if choice.target and len(choice.rivals) > 1:
            for target, weight in choice.rivals.items():
                self._credits[target] = self._credits.get(target, 0) + weight
            self._credits[choice.target] -= sum(choice.rivals.values())


class Chooser(msgspec.Struct, frozen=True):
    tiers: Sequence[Mapping[str, float]]
    standings: Mapping[str, Standing]
    dealer: Dealer
    arrived: float
    now: float
    spill_after: float | None = None
    home: str | None = None  # where this conversation was last served

    def choose(self) -> Choice:
        if len(self.standings) == 1:  # the usual case, which the rules below would only take longer over
            [(target, standing)] = self.standings.items()
            if standing.state is State.READY:
                return Choice(target)
        choice = self._among(State.READY, State.BUSY, State.RESTING)
        if not (choice.target or choice.waits):
            choice = self._among(State.SUSPECT)
        for target, standing in self.standings.items():
            if target != choice.target:
                choice.skipped[target] = standing.reason or self._why_passed_over(target, choice)
        return choice

    def _among(self, *states: State) -> Choice:
        spill_at = inf if self.spill_after is None else self.arrived + self.spill_after
        busy: list[dict[str, float]] = []
        review_at = inf
        for tier in self.tiers:
            usable = {t: weight for t, weight in tier.items() if self.standings[t].state in states}
            if busy:
                usable = {t: weight for t, weight in usable.items() if not self.standings[t].is_standby}
            if not usable:
                continue
            if choice := self._at_home(usable, spill_at):
                return choice
            if ready := {t: weight for t, weight in usable.items() if self.standings[t].state is State.READY}:
                return Choice(self.dealer.next_among(ready), rivals=ready)
            busy.append(usable)
            if self.now < spill_at and any(self.standings[t].state is not State.RESTING for t in usable):
                review_at = spill_at
                break
        return self._when_all_are_busy(busy, review_at)

    def _at_home(self, usable: Mapping[str, float], spill_at: float) -> Choice | None:
        if not self.home or self.home not in usable:
            return None
        standing = self.standings[self.home]
        if standing.state is State.READY:
            return Choice(self.home)
        leave_at = spill_at if standing.has_queue else min(spill_at, self.arrived + STICKY_SECONDS)
        if standing.state is not State.BUSY or self.now >= leave_at:
            return None
        if standing.has_queue:
            return Choice(self.home, review_at=leave_at)
        return Choice(waits=True, review_at=min(leave_at, standing.ready_at))

    def _when_all_are_busy(self, busy: list[dict[str, float]], review_at: float) -> Choice:
        if len(busy) > 1:  # another tier may be free first. Ever more rarely, as on a peer a review costs its place.
            review_at = min(review_at, self.now + max(1, self.now - self.arrived))
        for tier in busy:
            if takers := {t: weight for t, weight in tier.items() if self.standings[t].takes_request(self.now)}:
                return Choice(self.dealer.next_among(takers), review_at=review_at, rivals=takers)
        ready_at = min((self.standings[target].ready_at for tier in busy for target in tier), default=inf)
        return Choice(waits=bool(busy), review_at=min(review_at, ready_at))

    def _why_passed_over(self, target: str, choice: Choice) -> Reason:
        if any(target in tier and choice.target in tier for tier in self.tiers):
            if choice.target == self.home:
                return Reason("sticky", f"the conversation's prompt cache is on {self.home}")
            return Reason("weight", f"by weight, it is the turn of {choice.target}")
        if self.standings[target].is_standby:
            return Reason("standby", "a standby, and a target ahead of it is up")
        return Reason("later_tier", "an earlier tier is up")
