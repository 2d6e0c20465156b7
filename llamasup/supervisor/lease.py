"""A request's right to use a loaded model, and the two ways in which it can lose its place."""

from collections.abc import Callable

from llamasup.engine import Instance
from llamasup.policy.waiting import Ticket

REPORTED_EVERY_TOKENS = 32


class WasPutBack(Exception):
    """Background work has had to make way. It should ask for a lease again, and keeps its place in the queue."""


class StillQueued(Exception):
    """The request had no lease yet at the moment until which it wanted to wait."""


class Lease:
    def __init__(self, instance: Instance, ticket: Ticket, on_written: Callable[[Ticket, int], None]) -> None:
        self.instance = instance
        self._ticket = ticket
        self._on_written = on_written
        self._tokens = 0
        self._reported_tokens = 0

    def on_output(self, events: int) -> None:
        """Tells the watchdog and the scheduler that the answer has got further. An event is about one token."""
        if self._ticket.needs_slot:  # other routes are answered even while decoding is stuck
            self.instance.on_output()
        self._tokens += events
        if self._ticket.demand and self._tokens >= self._reported_tokens + REPORTED_EVERY_TOKENS:
            self._reported_tokens = self._tokens
            self._on_written(self._ticket, self._tokens)
