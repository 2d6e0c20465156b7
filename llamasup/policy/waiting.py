"""Requests that wait for one server, grouped by model. No operation walks through the queue."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from operator import attrgetter

from llamasup.config.schema import Limits, Priority
from llamasup.config.units import show_size
from llamasup.errors import Code
from llamasup.policy.demand import Demand
from llamasup.policy.reason import Reason


@dataclass(frozen=True, eq=False, slots=True)
class Ticket:
    """Stands for a request: first for its place in the queue, and then for its lease on the model."""

    model: str
    priority: Priority
    arrived: float
    linger: float = 0  # how long after an interactive answer the model still counts as in interactive use
    needs_slot: bool = True  # tokenizing needs the model, but none of its slots
    is_batch: bool = False
    can_restart: bool = False  # its client has seen nothing until it ends, so it can be put back in the queue
    demand: Demand | None = None  # on a cache that the slots share

    @property
    def interactive(self) -> bool:
        return self.priority is Priority.INTERACTIVE

    @property
    def rank(self) -> tuple[bool, float]:
        """Sorts interactive tickets before background ones, and then older before newer."""
        return not self.interactive, self.arrived


def why_queue_is_full(waiting: int, limit: int, priority: Priority) -> Reason | None:
    """Says why a request may not join this many others, if it may not.

    Background work may fill only three quarters of a queue, so that it cannot lock interactive requests out.
    """
    if priority is Priority.BACKGROUND:
        limit = max(limit * 3 // 4, 1)
    if waiting < limit:
        return None
    return Reason(Code.QUEUE_FULL, f"{waiting} requests are already waiting. Try again later, or raise limits.queue.")


def why_background_holds_too_much(held_bytes: int, size: int, limits: Limits) -> Reason | None:
    """Says why a background request of this size may not join those that hold so many bytes, if it may not.

    They may fill only three quarters of limits.queued_bytes, so that an interactive request can still be read.
    """
    if not size or not held_bytes or held_bytes + size <= limits.queued_bytes * 3 // 4:
        return None
    text = f"Background requests hold {show_size(held_bytes)}. Try again later, or raise limits.queued_bytes."
    return Reason(Code.QUEUE_FULL, text)


_Lane = tuple[str, Priority, bool]
_ARRIVAL = attrgetter("arrived")


def _lane(ticket: Ticket) -> _Lane:
    return ticket.model, ticket.priority, ticket.needs_slot


class WaitingRoom:
    """Keeps a lane for each model, priority and need of a slot.

    Each lane is in order of arrival, so a request that leaves and comes back has not lost its place.
    """

    def __init__(self) -> None:
        self._lanes: dict[_Lane, list[Ticket]] = {}
        self._tickets: set[Ticket] = set()

    def __len__(self) -> int:
        return len(self._tickets)

    def __iter__(self) -> Iterator[Ticket]:
        for lane in self._lanes.values():
            yield from lane

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self._tickets

    def add(self, ticket: Ticket) -> None:
        self._tickets.add(ticket)
        insort(self._lanes.setdefault(_lane(ticket), []), ticket, key=_ARRIVAL)

    def remove(self, ticket: Ticket) -> None:
        self._tickets.remove(ticket)
        lane = self._lanes[_lane(ticket)]
        del lane[lane.index(ticket, bisect_left(lane, ticket.arrived, key=_ARRIVAL))]
        if not lane:
            del self._lanes[_lane(ticket)]

    def heads(self, model: str | None = None) -> list[Ticket]:
        """Returns the first ticket of each lane, in order of rank."""
        firsts = [lane[0] for key, lane in self._lanes.items() if model is None or key[0] == model]
        return sorted(firsts, key=lambda ticket: ticket.rank) if len(firsts) > 1 else firsts

    def interactive_for(self, model: str) -> int:
        """Returns how many interactive requests wait for a slot of this model."""
        return len(self._lanes.get((model, Priority.INTERACTIVE, True), ()))

    def take_all(self, model: str) -> list[Ticket]:
        lanes = product([model], Priority, (True, False))
        taken = [ticket for lane in lanes for ticket in self._lanes.pop(lane, ())]
        self._tickets.difference_update(taken)
        return taken
