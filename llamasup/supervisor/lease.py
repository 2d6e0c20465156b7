"""Defines a request's lease on a loaded model, and the exceptions for being put back and for waiting too long."""

from collections.abc import Callable
from typing import Protocol

from llamasup.engine import Instance
from llamasup.policy.cuts import Cut
from llamasup.policy.waiting import Ticket
from llamasup.protocol.answers.shape import Written
from llamasup.system.interrupt import Interruptible

REPORTED_EVERY_TOKENS = 32


class WasPutBack(Exception):
    """The request was interrupted to make way for other work, and should ask for a lease again."""

    def __init__(self, cause: Cut) -> None:
        super().__init__(cause)
        self.cause = cause
        self.written = Written()  # its answer so far, if that can be read from its saved slot


class StillQueued(Exception):
    """The request's deadline for waiting passed before it got a lease."""


class Lessor(Protocol):
    def on_written(self, ticket: Ticket, tokens: int) -> None: ...

    def on_stays(self, ticket: Ticket) -> None: ...


class Lease:
    def __init__(self, instance: Instance, ticket: Ticket, lessor: Lessor) -> None:
        self.instance = instance
        self.scope = Interruptible()  # wraps the block that uses the lease
        self.written_tokens = 0
        self.slot: int | None = None  # the slot that was prepared for the request, if it must use that one
        # By default a put-back interrupts the request at once. A lease holder that must choose when to stop sets this
        # callback, which must then call `interrupt` or `stay`.
        self.on_put_back: Callable[[Cut], None] | None = None
        self._ticket = ticket
        self._lessor = lessor
        self._reported_tokens = 0

    def on_output(self, events: int) -> None:
        """Records that the answer has grown by this many stream `events`, each of which is about one token.

        If the request uses a slot, the instance takes the output as a sign that it does not hang. If the request takes
        room in a shared cache, the scheduler is told the answer's length every `REPORTED_EVERY_TOKENS` tokens.
        """
        # Only a request with a slot proves that the model is alive. The other routes respond even while decoding is
        # stuck.
        if self._ticket.needs_slot:
            self.instance.on_output()
        self.written_tokens += events
        demand = self._ticket.demand
        if demand and self.written_tokens >= self._reported_tokens + REPORTED_EVERY_TOKENS:
            self._reported_tokens = self.written_tokens
            self._lessor.on_written(self._ticket, demand.carried_tokens + self.written_tokens)

    def interrupt(self, cause: Cut) -> None:
        """Makes the block that uses the lease raise WasPutBack."""
        self.scope.interrupt(WasPutBack(cause))

    def stay(self) -> None:
        """Tells the scheduler that the request cannot be put back."""
        self._lessor.on_stays(self._ticket)
