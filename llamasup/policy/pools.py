"""Chooses a pool's target for one request, and says why each of the other targets was skipped.

1. Tiers are tried in order. The next tier is tried when every target of this one is down, suspect or resting, or when
   the request has waited `spill_after` for a busy tier.
2. A standby is used only when every target ahead of it is down or suspect. Being busy or resting is not enough.
3. Within a tier, a conversation stays on the target that has its prompt cache. Other requests are spread by weight.
4. A *suspect* target is used only if no other target is left.
5. With `prefer: loaded`, only those targets of a tier that need no load are considered, if there are any, even if they
   are busy. Among them, those that need not wait for another model's turn go first. This overrides rule 3.
6. A pause, batch hours or interactive use can *keep out* a batch line for hours, and a batch whose lines all wait for
   that stalls. So a line avoids such a target while another in its tier is ready or busy. This overrides rules 3 and 5.
   Rule 3 keeps no other background work on a card where interactive use keeps its model out.
7. A pause may also begin after a batch line has queued. So a queued line is dealt again within its tier each time that
   its wait has doubled. A line that waits only for its model's load stays, since it would otherwise start a second
   load elsewhere. It leaves only if that target keeps it out, is down, or is no longer in the pool.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from math import inf
from typing import Generic, TypeVar

import msgspec

from llamasup.config.schema import When
from llamasup.policy.reason import Reason, Why

# How long a conversation waits for its last target if that is a busy `url` server. It is short because the wait holds
# up the pool's queue.
STICKY_SECONDS = 1.0
# Rule 7 deals a line again at least this often. It is long because a peer records a new request each time.
LONGEST_DEAL_SECONDS = 300

_FULL = (Why.BUSY, Why.KEYS_BUSY, Why.SLOTS_BUSY, Why.CACHE_FULL)

T = TypeVar("T")  # a target, or its name


class State(StrEnum):
    """Says whether a target can take a request."""

    READY = "ready"
    BUSY = "busy"
    RESTING = "resting"  # it was rate-limited, so other targets go first, but it is not down
    SUSPECT = "suspect"  # its breaker is open, its host only just came back, or it lacks the endpoint
    DOWN = "down"


class Standing(msgspec.Struct, frozen=True):
    """Holds all that a pool needs to know of one target at one moment."""

    state: State = State.READY
    reason: Reason | None = None
    has_queue: bool = False  # whether a request can queue at the target, which is how a swap is triggered
    ready_at: float = inf  # for a target without a queue: when it can take a call, if only time must pass
    is_standby: bool = False
    needs_a_load: bool = False
    may_be_busy: bool = False  # it is ready by its host's last heartbeat, but others may have filled it since
    waits_for_a_turn: bool = False  # it shares a card with another model, whose turn comes or goes on first
    is_kept_out: bool = False  # the request is background work that may not start here for now (rule 6)
    may_drop_a_load: bool = False  # it may call off the load of a request that it hands back, as older peers do
    is_unchallenged: bool = False  # it is loading or loaded, and no other model waits for its place

    def takes_request(self, now: float) -> bool:
        return self.has_queue or self.ready_at <= now


@dataclass(slots=True)
class Choice(Generic[T]):
    """Holds the chosen target. If there is none, `waits` tells whether the request waits or cannot be served."""

    target: T | None = None
    waits: bool = False
    review_at: float = inf  # when to choose again if the request has not started, even if nothing else happens
    rivals: dict[T, float] = field(default_factory=dict)  # the targets that it was chosen among, with their weights
    skipped: dict[T, Reason] = field(default_factory=dict)
    awaits_only_a_load: bool = False  # set for a batch line that has no other request ahead of it (rule 7)


def was_skipped_as_full(target: T, skipped: Mapping[T, Reason]) -> bool:
    return target in skipped and skipped[target].code in _FULL


def avoided_by_batch_lines(tier: Mapping[T, Standing]) -> list[T]:
    """Returns the targets of one tier that keep a batch line out, provided that another is ready or busy (rule 6)."""
    others = (standing for standing in tier.values() if not standing.is_kept_out)
    if not any(standing.state in (State.READY, State.BUSY) for standing in others):
        return []
    return [target for target, standing in tier.items() if standing.is_kept_out]


@dataclass(frozen=True)
class Traits:
    """Holds the properties of a request that a redirect's `when` condition can test."""

    path: str
    prompt_tokens: int = 0
    has: frozenset[str] = frozenset()


def matches(when: When, traits: Traits) -> bool:
    if when.prompt_over and traits.prompt_tokens <= when.prompt_over:
        return False
    return traits.has.issuperset(when.has) and (not when.path or traits.path in when.path)


class WeightedRoundRobin(Generic[T]):
    """Picks targets in exact proportion to their weights, evenly interleaved and without randomness."""

    def __init__(self) -> None:
        self._credits: dict[T, float] = {}

    def next_among(self, weights: Mapping[T, float]) -> T:
        return max(weights, key=lambda target: self._credits.get(target, 0) + weights[target])

    def on_dealt(self, choice: Choice[T]) -> None:
        if choice.target and len(choice.rivals) > 1:
            for target, weight in choice.rivals.items():
                self._credits[target] = self._credits.get(target, 0) + weight
            self._credits[choice.target] -= sum(choice.rivals.values())


Dealer = WeightedRoundRobin  # its name in earlier releases


class Chooser(msgspec.Struct, Generic[T], frozen=True):
    """Holds the inputs for choosing one request's target. `choose` has no side effects."""

    tiers: Sequence[Mapping[T, float]]
    standings: Mapping[T, Standing]
    dealer: WeightedRoundRobin[T]
    arrived: float
    now: float
    spill_after: float | None = None
    home: T | None = None  # where this conversation was last served
    prefers_loaded: bool = False
    is_batch: bool = False
    awaited: T | None = None  # the target where this batch line has been waiting only for its model's load

    def choose(self) -> Choice[T]:
        if len(self.standings) == 1:  # a fast path for the usual case, with the same result as the rules
            [(target, standing)] = self.standings.items()
            if standing.state is State.READY:
                return Choice(target)
        choice = self._stay_with_the_load() or self._among(State.READY, State.BUSY, State.RESTING)
        if not (choice.target or choice.waits):
            choice = self._among(State.SUSPECT)  # rule 4
        if choice.target and self._may_have_to_spill_from(choice.target):
            assert self.spill_after is not None
            choice.review_at = max(self.arrived + self.spill_after, self._next_review)
        if choice.target and self._may_be_stranded_on(choice.target):
            self._plan_the_next_deal(choice, self.standings[choice.target])
        # A waiting request reports the first of these reasons, and it does not wait for a target that it avoids.
        for target, standing in sorted(self.standings.items(), key=lambda item: item[1].is_kept_out):
            if target != choice.target:
                choice.skipped[target] = standing.reason or self._why_passed_over(target, choice)
        return choice

    @property
    def _next_review(self) -> float:
        """Returns the next time at which to choose a target again.

        The interval grows with the request's wait, since a request for a peer is sent again at each new choice.
        """
        return self.now + max(1, self.now - self.arrived)

    def _may_have_to_spill_from(self, target: T) -> bool:
        """Tells whether a request may find `target` busy after all, although it was chosen as ready."""
        if self.spill_after is None or target in self.tiers[-1]:
            return False
        standing = self.standings[target]
        # Others may pass a request while it queues. The supervisor hands the request back only if they have.
        may_be_passed = standing.state is State.READY and standing.has_queue and not standing.may_drop_a_load
        return standing.may_be_busy or (may_be_passed and not self.is_batch)

    def _may_be_stranded_on(self, target: T) -> bool:
        """Tells whether rule 7 applies to this request on `target`."""
        if not (self.is_batch and self.standings[target].has_queue):
            return False
        return any(target in tier and len(tier) > 1 for tier in self.tiers)

    def _plan_the_next_deal(self, choice: Choice[T], chosen: Standing) -> None:
        """Notes in `choice` when the batch line is dealt again, and whether it then stays for its load (rule 7)."""
        may_wait_for_more = chosen.state is State.BUSY or chosen.may_be_busy or chosen.is_kept_out
        choice.awaits_only_a_load |= not may_wait_for_more
        if not (choice.awaits_only_a_load and chosen.may_drop_a_load):
            choice.review_at = min(choice.review_at, self._next_review, self.now + LONGEST_DEAL_SECONDS)

    def _stay_with_the_load(self) -> Choice[T] | None:
        """Returns a choice that keeps a batch line on the target `awaited`, or None if it should not stay (rule 7).

        A peer may report that target as busy, since the line itself was in the peer's queue.
        """
        standing = self.standings.get(self.awaited) if self.awaited else None
        if not standing or standing.is_kept_out or standing.state in (State.DOWN, State.RESTING):
            return None
        return Choice(self.awaited, awaits_only_a_load=True)

    def _among(self, *states: State) -> Choice[T]:
        """Chooses among the targets that are in one of these states, by rules 1, 2, 3, 5 and 6."""
        spill_at = inf if self.spill_after is None else self.arrived + self.spill_after
        busy_tiers: list[dict[T, float]] = []
        review_at = inf
        for tier in self.tiers:
            usable = self._in_state(tier, *states)
            if busy_tiers:  # rule 2
                usable = {t: weight for t, weight in usable.items() if not self.standings[t].is_standby}
            if not usable:
                continue
            if self.is_batch:
                avoided = avoided_by_batch_lines({target: self.standings[target] for target in usable})
                usable = {target: weight for target, weight in usable.items() if target not in avoided}
            if self.prefers_loaded:
                usable = self._loaded_among(usable) or usable
            sticky = self._stay_with_the_cache(usable, spill_at)
            if sticky:
                return sticky
            ready = self._in_state(usable, State.READY)
            if ready:
                return Choice(self.dealer.next_among(ready), rivals=ready)
            busy_tiers.append(usable)
            is_all_resting = all(self.standings[target].state is State.RESTING for target in usable)
            if self.now < spill_at and not is_all_resting:  # rule 1
                review_at = spill_at
                break
        return self._when_all_are_busy(busy_tiers, review_at)

    def _in_state(self, tier: Mapping[T, float], *states: State) -> dict[T, float]:
        return {target: weight for target, weight in tier.items() if self.standings[target].state in states}

    def _loaded_among(self, tier: Mapping[T, float]) -> dict[T, float]:
        serving = self._in_state(tier, State.READY, State.BUSY)
        loaded = {target: weight for target, weight in serving.items() if not self.standings[target].needs_a_load}
        in_turn = {target: weight for target, weight in loaded.items() if not self.standings[target].waits_for_a_turn}
        return in_turn or loaded

    def _stay_with_the_cache(self, usable: Mapping[T, float], spill_at: float) -> Choice[T] | None:
        """Returns a choice that keeps the conversation on its last target, `home`, which has its prompt cache.

        The result is None if `home` is not in `usable`, or is not worth waiting for any longer.
        """
        if not self.home or self.home not in usable or self.standings[self.home].is_kept_out:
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

    def _when_all_are_busy(self, busy_tiers: list[dict[T, float]], review_at: float) -> Choice[T]:
        """Returns the choice for a request that has found no ready target.

        The target is chosen by weight, in the first of `busy_tiers` in which some target can take or queue the request.
        If no tier has such a target, the choice is to wait. If `busy_tiers` is empty, the request cannot be served.
        """
        if len(busy_tiers) > 1:  # another tier may be free first
            review_at = min(review_at, self._next_review)
        for tier in busy_tiers:
            takers = {t: weight for t, weight in tier.items() if self.standings[t].takes_request(self.now)}
            if takers:
                return Choice(self.dealer.next_among(takers), review_at=review_at, rivals=takers)
        ready_at = min((self.standings[target].ready_at for tier in busy_tiers for target in tier), default=inf)
        return Choice(waits=bool(busy_tiers), review_at=min(review_at, ready_at))

    def _why_passed_over(self, target: T, choice: Choice[T]) -> Reason:
        if self.awaited and choice.target == self.awaited:
            return Reason(Why.STICKY, f"the line was already waiting for {self.awaited} to load")
        if any(target in tier and choice.target in tier for tier in self.tiers):
            why_slower = self._why_slower(target, choice.target) if self.prefers_loaded and choice.target else None
            if why_slower:
                return Reason(Why.NOT_LOADED, f"{why_slower}, and {choice.target} would not")
            if choice.target == self.home:
                return Reason(Why.STICKY, f"the conversation's prompt cache is on {self.home}")
            return Reason(Why.WEIGHT, f"by weight, it is the turn of {choice.target}")
        if self.standings[target].is_standby:
            return Reason(Why.STANDBY, "a standby, and a target ahead of it is up")
        return Reason(Why.LATER_TIER, "an earlier tier is up")

    def _why_slower(self, target: T, chosen: T) -> str | None:
        """Says what `target` would wait for and `chosen` would not, by rule 5, or returns None."""
        ours = self.standings[target]
        theirs = self.standings[chosen]
        if ours.needs_a_load and not theirs.needs_a_load:
            return "it would have to load"
        if ours.waits_for_a_turn and not theirs.waits_for_a_turn:
            return "it would wait for another model's turn"
        return None
