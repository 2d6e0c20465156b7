"""Decides when background work gets a turn although agents leave it no gap.

1. A background request *starves* once it has waited for `patience`, or for as long as an agent takes to starve (see
   turns.py) if that is longer. It then goes before agents.
2. A host gives one such turn at a time. The wait for the next counts from the end of the last, so agents have the card
   for all that time, however long the background answers are.
3. If background work waits for several models, they get these turns in rotation.
4. No such turn is given while the host has an interactive request queued whose wait has a bound. A question has one,
   and so does any request under a `max_wait` that is a duration.
5. Background work gets no such turn on a CPU server, nor on one whose `max_wait` is a duration.
6. The requests of a turn are not put back to make room in a shared cache for an agent's next request. That protection
   ends while the host has a request queued whose wait has a bound.
"""

from collections.abc import Callable, Collection, Sequence
from math import inf

from llamasup.policy.swap_state import SwapRules
from llamasup.policy.turns import Turns
from llamasup.policy.waiting import Ticket


class Trickle:
    """Keeps track of the turns that starving work has had. `rules_of` gives the rules of a model's server."""

    def __init__(self, turns: Turns, rules_of: Callable[[str], SwapRules]) -> None:
        self._turns = turns
        self._rules_of = rules_of
        self._running: set[Ticket] = set()  # the requests of the present turn
        self._ended_at = -inf
        self._last_turn_of: dict[str, float] = {}  # when each model's last turn began

    @property
    def is_in_a_turn(self) -> bool:
        return bool(self._running)

    def starves_at(self, ticket: Ticket) -> float:
        """Returns the earliest time at which a background request can starve, or infinity for never (rules 1, 2, 5)."""
        rules = self._rules_of(ticket.model)
        if self._running or rules.makes_way or rules.max_wait is not None:
            return inf
        seconds = max(rules.patience, self._turns.starvation_seconds(ticket.model))
        return max(ticket.arrived, self._ended_at) + seconds

    def next_among(self, heads: Sequence[Ticket]) -> Ticket | None:
        """Returns the one of the waiting `heads` that gets the next turn, if any may (rules 3 and 4)."""
        if any(map(self._has_a_bound, heads)):
            return None
        eligible = (head for head in heads if not head.interactive and self.starves_at(head) < inf)
        return min(eligible, key=self._unserved_since, default=None)

    def spared(self, heads: Sequence[Ticket]) -> Collection[Ticket]:
        """Returns the running requests that rule 6 protects now. `heads` are the host's waiting requests."""
        return () if any(map(self._has_a_bound, heads)) else self._running

    def on_granted(self, ticket: Ticket, now: float) -> None:
        """Notes that `ticket` has started, in a turn that was given to starving background work."""
        self._running.add(ticket)
        self._last_turn_of[ticket.model] = now

    def on_release(self, ticket: Ticket, now: float) -> None:
        if ticket in self._running:
            self._running.remove(ticket)
            self._ended_at = now

    def _has_a_bound(self, ticket: Ticket) -> bool:
        has_max_wait = self._rules_of(ticket.model).max_wait is not None
        return ticket.interactive and (has_max_wait or self._turns.waiting.is_question(ticket))

    def _unserved_since(self, ticket: Ticket) -> float:
        return max(ticket.arrived, self._last_turn_of.get(ticket.model, -inf))
