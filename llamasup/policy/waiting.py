"""Queues the requests that wait for one host's models, grouped by model.

No operation visits every waiting request, except for iterating over the queue. Only `unsent_lines_for` visits every
waiting batch line of a model, and a batch keeps few of those.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import inf
from operator import attrgetter
from typing import NamedTuple

from llamasup.config.schema import Limits, Priority
from llamasup.config.units import show_size
from llamasup.errors import Code
from llamasup.policy.demand import Demand
from llamasup.policy.reason import Reason


class Size(NamedTuple):
    """Holds upper bounds on the tokens of a short request's prompt and answer."""

    prompt_tokens: int
    answer_tokens: int


@dataclass(frozen=True, eq=False, slots=True)
class Ticket:
    """Stands for a request: first for its place in the queue, and then for its lease on the model."""

    model: str
    priority: Priority
    arrived: float
    linger: float = 0  # how long after an interactive answer the model still counts as in interactive use
    needs_slot: bool = True  # tokenizing needs the model, but none of its slots
    is_batch: bool = False
    can_restart: bool = False  # it can be put back in the queue, since it does not stream or can be continued
    demand: Demand | None = None  # what it needs of a cache that the slots share
    conversation: str = ""
    client: str = ""  # identifies the caller, as far as that is possible
    size: Size | None = None  # set only if the request bounds its prompt and its answer
    can_continue: bool = False  # it can be put aside, and goes on where it stopped
    is_resumed: bool = False  # it was put aside earlier, so it does not count as a person's new question
    may_swap: bool = True
    ends_with_a_tool_result: bool = False
    is_a_first_turn: bool = False  # it has no message with an earlier answer
    unsent_lines: int | None = None  # for a batch line, how many lines its batch has yet to send, if that is known

    @property
    def interactive(self) -> bool:
        return self.priority is Priority.INTERACTIVE

    @property
    def rank(self) -> tuple[bool, float]:
        """Returns a sort key that puts interactive tickets before background ones, and then older before newer."""
        return not self.interactive, self.arrived


def why_queue_is_full(waiting: int, limit: int, priority: Priority) -> Reason | None:
    """Says why a request may not join a queue that has `waiting` requests, or returns None if it may.

    Background work may fill only three quarters of a queue, so that it cannot lock interactive requests out.
    """
    if priority is Priority.BACKGROUND:
        limit = max(limit * 3 // 4, 1)
    if waiting < limit:
        return None
    return Reason(Code.QUEUE_FULL, f"{waiting} requests are already waiting. Try again later, or raise limits.queue.")


def why_not_swapped(model: object) -> Reason:
    return Reason(Code.WOULD_SWAP, f"{model} is not loaded, and this key may not have another model evicted for it.")


def why_background_holds_too_much(held_bytes: int, size: int, limits: Limits) -> Reason | None:
    """Says why a background request of `size` bytes is refused, or returns None if it is accepted.

    `held_bytes` is what the other background requests already hold. Together they may fill only three quarters of
    limits.queued_bytes, so that an interactive request can still be read.
    """
    if not size or not held_bytes or held_bytes + size <= limits.queued_bytes * 3 // 4:
        return None
    text = f"Background requests hold {show_size(held_bytes)}. Try again later, or raise limits.queued_bytes."
    return Reason(Code.QUEUE_FULL, text)


class _Lane(NamedTuple):
    model: str
    priority: Priority
    needs_slot: bool
    is_bounded: bool  # such a request may turn out to be short, once its model's speed is known
    is_short: bool
    is_question: bool
    may_swap: bool
    is_batch: bool
    is_retry: bool


_ARRIVAL = attrgetter("arrived")


class WaitingRoom:
    """Keeps a separate queue, called a *lane*, for each model and each kind of request that is scheduled differently.

    Each lane is in order of arrival, so a request that leaves and comes back has not lost its place.
    """

    def __init__(self) -> None:
        self._lanes: dict[_Lane, list[Ticket]] = {}
        self._lane_of: dict[Ticket, _Lane] = {}
        self._waits_since: dict[Ticket, float] = {}  # only for retries
        self._passed: set[Ticket] = set()  # the questions that an agent has gone before

    def __len__(self) -> int:
        return len(self._lane_of)

    def __iter__(self) -> Iterator[Ticket]:
        for lane in self._lanes.values():
            yield from lane

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self._lane_of

    def add(
        self, ticket: Ticket, *, is_question: bool = False, is_short: bool = False, waits_since: float | None = None
    ) -> None:
        """Queues `ticket`. For a retry, `waits_since` is an earlier time from which its wait counts.

        A ticket that `is_short` gets a lane apart from longer ones, so that it can pass them while its model drains.
        """
        if waits_since is not None and waits_since < ticket.arrived:
            self._waits_since[ticket] = waits_since
        lane = _Lane(
            ticket.model,
            ticket.priority,
            ticket.needs_slot,
            ticket.size is not None,
            is_short,
            is_question,
            ticket.may_swap,
            ticket.is_batch,
            ticket in self._waits_since,
        )
        self._lane_of[ticket] = lane
        insort(self._lanes.setdefault(lane, []), ticket, key=_ARRIVAL)

    def remove(self, ticket: Ticket) -> None:
        self._forget(ticket)
        lane = self._lane_of.pop(ticket)
        tickets = self._lanes[lane]
        del tickets[tickets.index(ticket, bisect_left(tickets, ticket.arrived, key=_ARRIVAL))]
        if not tickets:
            del self._lanes[lane]

    def is_question(self, ticket: Ticket) -> bool:
        """Tells whether a ticket is a person's new question, and not a step in an agent's or a script's loop.

        A ticket that is not queued counts as a question if it is interactive.
        """
        lane = self._lane_of.get(ticket)
        return lane.is_question if lane else ticket.interactive

    def since(self, ticket: Ticket) -> float:
        """Returns the time from which the ticket's wait counts, which is before its arrival if it is a retry."""
        return self._waits_since.get(ticket, ticket.arrived)

    def on_passed(self, question: Ticket) -> None:
        self._passed.add(question)

    def was_passed(self, question: Ticket) -> bool:
        return question in self._passed

    def heads(self, model: str | None = None) -> list[Ticket]:
        """Returns the first ticket of each lane, in order of rank. If `model` is given, only its lanes count."""
        firsts = [tickets[0] for lane, tickets in self._lanes.items() if model is None or lane.model == model]
        return sorted(firsts, key=lambda ticket: ticket.rank) if len(firsts) > 1 else firsts

    def models(self) -> set[str]:
        return {lane.model for lane in self._lanes}

    def count(self, is_counted: Callable[[str], bool]) -> int:
        """Returns how many requests wait for the models for which `is_counted` is true."""
        return sum(len(tickets) for lane, tickets in self._lanes.items() if is_counted(lane.model))

    def interactive_for(self, model: str) -> int:
        """Returns how many interactive requests wait for a slot of this model."""
        return sum(len(tickets) for tickets in self._wanting_slots(model) if tickets[0].interactive)

    def ahead_of(self, ticket: Ticket, *, without_batches: bool = False) -> int:
        """Returns how many requests wait for a slot of the ticket's model, and rank before the ticket."""
        lanes = (each for each in self._wanting_slots(ticket.model) if not (without_batches and each[0].is_batch))
        return sum(bisect_left(tickets, ticket.rank, key=lambda each: each.rank) for tickets in lanes)

    def unsent_lines_for(self, model: str) -> float:
        """Returns how many more lines will come from the batches that wait for `model`, or infinity if unknown."""
        unsent_by_batch: dict[str, float] = {}
        for lane, tickets in self._lanes.items():
            if lane.model == model and lane.is_batch:
                for ticket in tickets:  # a batch's newest line has the lowest count
                    unsent = inf if ticket.unsent_lines is None else ticket.unsent_lines
                    unsent_by_batch[ticket.client] = min(unsent, unsent_by_batch.get(ticket.client, inf))
        return sum(unsent_by_batch.values())

    def take_all(self, model: str) -> list[Ticket]:
        taken = [ticket for lane in list(self._lanes) if lane.model == model for ticket in self._lanes.pop(lane)]
        for ticket in taken:
            del self._lane_of[ticket]
            self._forget(ticket)
        return taken

    def _forget(self, ticket: Ticket) -> None:
        self._waits_since.pop(ticket, None)
        self._passed.discard(ticket)

    def _wanting_slots(self, model: str) -> list[list[Ticket]]:
        return [tickets for lane, tickets in self._lanes.items() if lane.model == model and lane.needs_slot]
