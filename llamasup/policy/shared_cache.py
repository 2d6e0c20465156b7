"""Tracks how many tokens are reserved in a cache that all of a model's slots share.

llama.cpp starts a request whenever a slot is free. If the cache then runs out, it fails every request that is running.
So a request is admitted only if its prompt and room for its answer fit beside the others. A prompt is first charged at
an upper bound, which is free to compute. Its tokens are counted only if a request waits for room, or if the running
requests are charged more than the cache holds.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from llamasup.policy.demand import MAX_OVERFLOWS, AnswerLengths, Basis, Demand, answer_room, has_believed_limit
from llamasup.policy.reason import Reason, Why
from llamasup.policy.waiting import Ticket


@dataclass(frozen=True)
class CacheSize:
    tokens: int  # for all slots together
    context_tokens: int  # the most that one request may use


class SharedCache:
    """Adds up what the running requests are charged. A ticket that has no demand is charged nothing."""

    def __init__(self, size: CacheSize, answers: AnswerLengths) -> None:
        self.size = size
        self._answers = answers
        self._running: dict[Ticket, None] = {}  # in the order of their grants
        # Requests that ended unanswered. llama.cpp goes on computing them until it notices the disconnect.
        self._abandoned: list[Ticket] = []

    @property
    def reserved_tokens(self) -> int:
        return self._total([*self._running, *self._abandoned])

    @property
    def has_abandoned(self) -> bool:
        return bool(self._abandoned)

    def has_room_for(self, ticket: Ticket) -> bool:
        if not (ticket.demand and (self._running or self._abandoned)):
            return True
        needed = self.tokens_for(ticket.demand)
        return not needed or needed + self.reserved_tokens <= self.size.tokens

    def tokens_for(self, demand: Demand) -> int:
        """Returns what a request is charged, which is never more than the whole cache."""
        context = self.size.context_tokens
        if demand.basis is Basis.EXACT and demand.prompt_tokens > context:
            return 0  # llama.cpp refuses such a prompt at once, so it should not wait for room first
        if demand.overflows >= MAX_OVERFLOWS:
            return self.size.tokens
        answer = answer_room(demand, context, self._answers.expected(context))
        wanted = demand.prompt_tokens + answer * demand.sequences
        return min(wanted, context * demand.sequences, self.size.tokens)

    def on_granted(self, ticket: Ticket) -> None:
        if ticket.demand:
            ticket.demand.written_tokens = ticket.demand.carried_tokens
            self._running[ticket] = None

    def on_answered(self, ticket: Ticket, answer_tokens: int | None) -> None:
        self._running.pop(ticket, None)
        demand = ticket.demand
        if demand and answer_tokens and not has_believed_limit(demand, self.size.context_tokens):
            self._answers.on_answer(answer_tokens // demand.sequences)

    def on_abandoned(self, ticket: Ticket, slots: int) -> None:
        """Keeps charging for a request that ended unanswered, until `keep_abandoned` drops it.

        At most `slots` abandoned requests stay charged.
        """
        if ticket in self._running:
            del self._running[ticket]
            self._abandoned.append(ticket)
            self.keep_abandoned(slots)

    def keep_abandoned(self, count: int) -> None:
        """Stops charging for all but `count` of the abandoned requests.

        It is unknown which of them still run, so the largest ones stay charged.
        """
        self._abandoned.sort(key=lambda ticket: self._total([ticket]), reverse=True)
        del self._abandoned[max(count, 0) :]

    def start_counting(self, waiter: Ticket | None) -> list[Ticket]:
        """Returns the tickets whose prompts are still charged at an upper bound, and marks them as being counted.

        It considers `waiter` and all running and abandoned requests.
        """
        uncounted = []
        for ticket in (waiter, *self._running, *self._abandoned):
            if ticket and ticket.demand and ticket.demand.basis is Basis.BOUND:
                ticket.demand.basis = Basis.COUNTING
                uncounted.append(ticket)
        return uncounted

    def must_yield(self, waiter: Ticket | None, yielding: list[Ticket], leaving: Iterable[Ticket]) -> list[Ticket]:
        """Returns the tickets to put back so that `waiter` fits in the cache. They are taken in order from `yielding`.

        If `waiter` is None, they make room for running answers that have outgrown the cache, and at least one answer
        keeps running. The tickets in `leaving` already count as gone. The result is empty while a prompt is still being
        counted, or if `waiter` would not fit even with all of `yielding` gone.
        """
        gone = set(leaving)
        staying = [ticket for ticket in (waiter, *self._running) if ticket and ticket not in gone]
        if any(ticket.demand and ticket.demand.basis is Basis.COUNTING for ticket in staying):
            return []
        lacking = self._total(staying) - self.size.tokens
        chosen: list[Ticket] = []
        for ticket in yielding:
            if lacking > 0 and len(chosen) < len(staying) - 1:
                chosen.append(ticket)
                lacking -= self._total([ticket])
        return [] if waiter and lacking > 0 else chosen

    def why_full(self, ticket: Ticket, first: Ticket, model_name: str) -> Reason:
        """Says why `ticket` waits. `first` is the ticket that the cache has no room for: `ticket` or an earlier one."""
        assert first.demand
        needs = f"needs {self._describe(first.demand)}"
        subject = f"it {needs}" if ticket is first else f"a request ahead of it {needs}"
        taken = f"{self.reserved_tokens} of the {self.size.tokens} that the slots of {model_name} share are taken"
        return Reason(Why.CACHE_FULL, f"{subject}, and {taken}")

    def _describe(self, demand: Demand) -> str:
        total = self.tokens_for(demand)
        if demand.basis in (Basis.BOUND, Basis.COUNTING):
            return f"up to {total} tokens"
        prompt = min(demand.prompt_tokens, total)
        after = " since the cache overflowed" if demand.overflows else ""
        return f"{total} tokens ({prompt} of prompt, {total - prompt} kept for the answer{after})"

    def _total(self, tickets: Iterable[Ticket]) -> int:
        return sum(self.tokens_for(ticket.demand) for ticket in tickets if ticket.demand)
