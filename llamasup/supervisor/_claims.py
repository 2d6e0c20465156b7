"""Connects the scheduler's tickets with the tasks that wait for them, and times their waits."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import inf

from llamasup.engine import Instance
from llamasup.errors import Refusal
from llamasup.history.trace import Trace
from llamasup.policy.cuts import Cut
from llamasup.policy.reason import Reason, Why
from llamasup.policy.stopwatch import Stopwatch
from llamasup.policy.swap_state import Phase
from llamasup.policy.waiting import Ticket
from llamasup.supervisor.lease import Lease, StillQueued, WasPutBack
from llamasup.supervisor.pauser import Pauser
from llamasup.supervisor.schedule import Schedule
from llamasup.system.interrupt import Interruptible
from llamasup.system.tasks import Alarm

_LOOK_AGAIN_SECONDS = 0.5
# The next look comes after this share of the wait so far, so that a long pause does not keep the daemon busy looking.
_LOOK_AGAIN_SHARE = 0.1


@dataclass(slots=True)
class _Claim:
    scope: Interruptible
    instance: Instance | None = None  # set once the ticket is granted
    granted_at: float = 0
    lease: Lease | None = None  # set once the request has begun to use the lease
    refusal: Refusal | None = None
    has_timed_out: bool = False  # its pool will now choose a target again
    is_decided: asyncio.Event = field(default_factory=asyncio.Event)


class Claims:
    def __init__(self, schedule: Schedule, pauser: Pauser) -> None:
        self.swapping = Stopwatch()  # runs while a model loads or unloads
        self.paused = Stopwatch()  # runs while background work is held
        self.background_count = 0
        self._schedule = schedule
        self._scheduler = schedule.scheduler
        self._pauser = pauser
        self._claims: dict[Ticket, _Claim] = {}

    def __len__(self) -> int:
        return len(self._claims)

    @contextmanager
    def claiming(self, ticket: Ticket, trace: Trace) -> Iterator[None]:
        """Queues `ticket`, and gives up its place in the queue or its lease when the `with` block ends.

        The block may be interrupted with WasPutBack.
        """
        was_answered = False
        with Interruptible() as scope:
            try:
                self._enter(ticket, _Claim(scope))
                yield
                was_answered = True
            finally:
                self._leave(ticket, trace, was_answered=was_answered)
                if not ticket.interactive:
                    trace.end_counting_freezes()

    async def wait_for_lease(self, ticket: Ticket, trace: Trace, until: float) -> Lease:
        """Waits for the lease of a ticket that `claiming` has queued.

        It raises a Refusal if the ticket is refused, or StillQueued if there is no lease by the time `until`. But it
        waits beyond `until` for as long as no other request is in the way, as during the load of the ticket's model.
        """
        claim = self._claims[ticket]
        if not claim.is_decided.is_set():
            await self._wait(ticket, claim, trace, until)
        if claim.refusal:
            raise claim.refusal
        if not claim.instance:
            claim.has_timed_out = True
            raise StillQueued
        if not ticket.interactive:
            trace.begin_counting_freezes(claim.instance.frozen)
        return Lease(claim.instance, ticket, self)

    @contextmanager
    def using(self, ticket: Ticket, lease: Lease) -> Iterator[None]:
        """Wraps the code that uses `lease`, so that a put-back interrupts only that code.

        The enclosing `claiming` block then still holds the lease, so the request's slot can be saved before the lease
        ends.
        """
        self._claims[ticket].lease = lease
        with lease.scope:
            yield

    def grant(self, ticket: Ticket, instance: Instance) -> None:
        instance.in_flight += 1
        instance.requests += 1
        self._claims[ticket].instance = instance
        self._claims[ticket].granted_at = time.monotonic()
        self._claims[ticket].is_decided.set()

    def refuse(self, ticket: Ticket, refusal: Refusal) -> None:
        self._claims[ticket].refusal = refusal
        self._claims[ticket].is_decided.set()

    def put_back(self, ticket: Ticket, cause: Cut) -> None:
        claim = self._claims[ticket]
        if claim.lease:
            (claim.lease.on_put_back or claim.lease.interrupt)(cause)
        else:
            claim.scope.interrupt(WasPutBack(cause))

    def end_all(self, refusal: Refusal) -> None:
        """Ends every request that holds a lease, with this error."""
        for claim in self._claims.values():
            if claim.instance:
                claim.scope.interrupt(refusal)

    def on_written(self, ticket: Ticket, tokens: int) -> None:
        actions = self._schedule.actions_for(self._scheduler.on_written, ticket, tokens, time.monotonic())
        if actions:  # this runs again and again during a stream, and nearly always has nothing to do
            self._schedule.apply(actions)

    def on_stays(self, ticket: Ticket) -> None:
        if ticket in self._claims:  # the request may have ended while it was being checked
            self._schedule.send(self._scheduler.on_stays, ticket, time.monotonic())

    def _enter(self, ticket: Ticket, claim: _Claim) -> None:
        self._claims[ticket] = claim
        if not ticket.interactive:
            self.background_count += 1
            if self.background_count == 1:
                self._pauser.on_work_changed()
        self._schedule.send(self._scheduler.on_request, ticket, time.monotonic())

    def _leave(self, ticket: Ticket, trace: Trace, *, was_answered: bool) -> None:
        claim = self._claims.pop(ticket)
        now = time.monotonic()
        if not ticket.interactive:
            self.background_count -= 1
            if self.background_count == 0:
                self._pauser.on_work_changed()
        if claim.instance:
            claim.instance.in_flight -= 1
            self._learn_speeds(ticket, trace, now - claim.granted_at)
            self._release(ticket, trace, now, was_answered=was_answered)
        elif claim.has_timed_out:
            self._schedule.send(self._scheduler.on_reconsidered, ticket, now)
        elif not claim.refusal:
            self._schedule.send(self._scheduler.on_cancel, ticket, now)

    def _learn_speeds(self, ticket: Ticket, trace: Trace, lease_seconds: float) -> None:
        usage = trace.usage
        if not (usage and ticket.interactive):  # a freeze may have distorted the speeds of background work
            return
        timing = self._scheduler.turns.timings.of[ticket.model]
        read = usage.input - usage.cached
        if usage.prompt_tokens_per_second or usage.tokens_per_second:
            timing.on_speeds(read, usage.prompt_tokens_per_second, usage.tokens_per_second)
        elif lease_seconds > 0 and not ticket.is_resumed:  # a resumed answer has tokens from its earlier leases
            timing.on_tokens(read, usage.output, lease_seconds)

    def _release(self, ticket: Ticket, trace: Trace, now: float, *, was_answered: bool) -> None:
        usage = trace.usage
        self._schedule.send(
            self._scheduler.on_release,
            ticket,
            now,
            answered=was_answered,
            answer_tokens=usage.output if usage else None,
            calls_a_tool=trace.calls_a_tool,
        )

    async def _wait(self, ticket: Ticket, claim: _Claim, trace: Trace, until: float) -> None:
        """Waits for the scheduler's decision or the time `until`, and adds the wait to `trace`.

        The wait is split into swap time and queue time. Time during which a background request was held counts as
        paused instead.
        """
        started = time.monotonic()
        swapping_before = self.swapping.total(started)
        paused_before = self.paused.total(started)

        def on_time_up() -> None:
            now = time.monotonic()
            # A batch line has its own rule for staying with a load, in policy/pools.py.
            if ticket.is_batch or self._scheduler.is_busy_for(ticket, now):
                claim.is_decided.set()
            else:
                alarm.set(now + max(_LOOK_AGAIN_SECONDS, _LOOK_AGAIN_SHARE * (now - started)))

        alarm = Alarm(on_time_up)
        alarm.set(until)
        trace.begin_waiting(lambda: self._why_waiting(ticket))
        try:
            await claim.is_decided.wait()
        finally:
            trace.end_waiting()
            alarm.set(inf)
            now = time.monotonic()
            paused = 0 if ticket.interactive else self.paused.total(now) - paused_before
            waited = now - started - paused
            swapping = min(waited, self.swapping.total(now) - swapping_before)
            resident = self._scheduler.residents.get(ticket.model)
            if resident and resident.phase is Phase.LOADED and not resident.retiring:
                swapping = min(swapping, max(resident.since - started, 0))  # any later load was another model's
            trace.paused += paused
            trace.swapping += swapping
            trace.queued += waited - swapping

    def _why_waiting(self, ticket: Ticket) -> Reason:
        reason = self._scheduler.why(ticket, time.monotonic())
        if reason.code is Why.PAUSED:
            return self._pauser.why() or reason
        return reason
