"""Starts and tracks the running lines of one batch, sharing the memory budget and the targets with other batches."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf

from llamasup.batch.backlog import Backlog, Job
from llamasup.batch.budget import Budget
from llamasup.batch.caller import Caller, Capacity
from llamasup.batch.objects import Batch, Result
from llamasup.batch.outcomes import LineVerdict, Outcome, judge, targets_broken_in
from llamasup.batch.source import InputLost, Source
from llamasup.config.endpoints import ENDPOINT_AT
from llamasup.config.target import Target
from llamasup.errors import Code, Refusal
from llamasup.history.trace import Trace
from llamasup.policy.reason import Reason, Why
from llamasup.system.tasks import Tasks

log = logging.getLogger(__name__)

_LOOK_AGAIN_SECONDS = 0.25
_ORDINARY_WAITS = (Why.SLOTS_BUSY, Why.CACHE_FULL, Why.QUEUED, Why.BUSY)
_PAUSING_WAITS = (Why.INTERACTIVE_FIRST, Code.GPU_LENT)


@dataclass
class AllInFlight:
    """Holds the state that all running batches share.

    This includes the `Caller` that sends their lines and the memory budget. It also records which batches need a target
    to themselves, in order to run alone a line that is suspected of breaking the model.
    """

    caller: Caller
    budget: "Budget[InFlightLines]" = field(default_factory=Budget)
    batches: "set[InFlightLines]" = field(default_factory=set)
    isolating: "set[InFlightLines]" = field(default_factory=set)  # the batches that need to run a suspect alone

    def wake_next(self) -> None:
        """Wakes the batch that is first in the queue for the memory budget."""
        if self.budget.first_waiting:
            self.budget.first_waiting.wake()


class InFlightLines:
    def __init__(self, batch: Batch, source: Source, shared: AllInFlight, wake: Callable[[], None]) -> None:
        self.wake = wake
        self.unsaved_results: dict[int, Result] = {}  # by line number; `Run` removes each result once it is stored
        self.has_lost_input = False
        self.is_aborted = False
        self._id = batch.id
        self._owner = batch.owner
        self._endpoint = ENDPOINT_AT[batch.endpoint]
        self._model = batch.model or ""
        self._unfinished_lines = batch.lines_left
        self._source = source
        self._shared = shared
        self._caller = shared.caller
        self._backlog = Backlog()
        self._traces: dict[Job, Trace] = {}
        self._tasks = Tasks()
        self._capacity = Capacity()
        self._capacity_read_at = -inf
        self._isolated_target: Target | None = None
        shared.batches.add(self)

    @property
    def running(self) -> int:
        return len([trace for trace in self._traces.values() if trace.attempts and not trace.is_waiting])

    @property
    def has_nothing_left(self) -> bool:
        backlog = self._backlog
        return self._source.is_at_end and not (backlog.waiting or backlog.in_flight or self.unsaved_results)

    def why_held(self) -> Reason | None:
        waiting = self.why_waiting()
        if waiting and waiting.code in _PAUSING_WAITS:
            return waiting  # on a GPU, a batch is paused by not loading its model
        # Some lines may wait for a paused target, and the others for a card that they are kept from.
        targets = {trace.target for trace in self._traces.values() if trace.target and not _waits_as_in_a_pause(trace)}
        return self._caller.why_held(targets or self._capacity.serving)

    def why_waiting(self) -> Reason | None:
        """Says why none of the batch's lines is running.

        It returns None if a line is running, or if the lines are only in an ordinary queue, such as for a slot.
        """
        if self.running:
            return None
        reasons = (trace.why_waiting() for trace in self._traces.values() if trace.is_waiting)
        present = next(reasons, None)
        if present and present.code in _PAUSING_WAITS:  # earlier trouble must not hide a pause
            return present
        reason = self._backlog.trouble or present
        return reason if reason and reason.code not in _ORDINARY_WAITS else None

    async def fill_backlog(self) -> None:
        """Reads more lines from the input file, if too few are waiting to start."""
        if self._backlog.waiting < self._capacity.window and not self._source.is_at_end:
            self._backlog.add(await self._source.next_unfinished())
            self.wake()

    def start_lines(self) -> None:
        """Starts lines until this batch has enough in flight, or the memory that all batches share is used up.

        A *suspect* is a line that may have broken its model, and must run alone on that target. So no line starts while
        a target of this batch is reserved for a suspect, and a suspect does not start until its target is free.
        """
        now = time.monotonic()
        if now - self._capacity_read_at >= _LOOK_AGAIN_SECONDS:
            pools_in_use = {trace.pool for trace in self._traces.values() if trace.pool}
            self._capacity = self._caller.capacity(self._endpoint, self._model, pools_in_use)
            self._capacity_read_at = now
        self._isolate(self._backlog.wants_to_itself(now))
        while (job := self._backlog.next(self._capacity.window, now)) and self._is_clear_for(job):
            if not self._shared.budget.take(self, job.line.size, is_idle=not self._backlog.in_flight):
                return
            self._backlog.on_start(job)
            self._tasks.start(self._run_line(job))
            self._shared.wake_next()
        self._leave_the_queue()

    def stand_by(self) -> None:
        """Lets other batches go ahead while this batch may not start lines.

        This batch stops waiting for the memory that all batches share. If it has no line in flight, it also releases
        any target that it had reserved for running a suspect line alone.
        """
        self._leave_the_queue()
        if not self._backlog.in_flight:
            self._isolate(None)

    async def abort(self) -> None:
        """Cancels the lines in flight, which get no result. No line may be started afterwards.

        The results that have already arrived stay in `unsaved_results`.
        """
        self.is_aborted = True
        await self._tasks.cancel()
        while self._backlog.in_flight:
            self._shared.budget.give_back(self._backlog.in_flight.pop().line.size)
        self._traces.clear()
        self._shared.batches.discard(self)
        self.stand_by()
        self._shared.wake_next()

    def _leave_the_queue(self) -> None:
        was_first = self._shared.budget.first_waiting is self
        self._shared.budget.leave(self)
        if was_first:
            self._shared.wake_next()

    def _isolate(self, target: Target | None) -> None:
        """Stops other batches from starting lines on `target`. Passing None lifts the restriction."""
        if target == self._isolated_target:
            return
        self._isolated_target = target
        if target:
            self._shared.isolating.add(self)
        else:
            self._shared.isolating.discard(self)
        for batch in self._shared.batches:
            batch.wake()

    def _is_clear_for(self, job: Job) -> bool:
        """Tells whether `job` may start now.

        A suspect must run alone on the target that it may have broken. So it may start once no batch that uses that
        target has a line in flight. Any other job may start unless one of this batch's targets is reserved for a
        suspect.
        """
        if job.broke:
            busy = (batch for batch in self._shared.batches if batch._backlog.in_flight)
            return not any(job.broke in batch._capacity.targets for batch in busy)
        return not any(batch._isolated_target in self._capacity.targets for batch in self._shared.isolating)

    async def _run_line(self, job: Job) -> None:
        trace = Trace(client=self._id, owner=self._owner, agent="batch")
        self._traces[job] = trace
        was_well = False
        try:
            if job.broke and job.broke in self._targets_for(job):
                was_well = await self._caller.is_well(job.broke, self._endpoint)
            custom_id, body = await self._source.request(job.line)
            unsent_lines = max(self._unfinished_lines - len(self._backlog.in_flight), 0)
            answer = await self._caller.ask(self._endpoint, body, trace, unsent_lines)
            outcome = judge(job.line.number, custom_id, trace, answer)
        except InputLost:
            self.has_lost_input = True
            outcome = Outcome(LineVerdict.LATER)
        except Refusal as refusal:
            outcome = Outcome(LineVerdict.LATER, Reason.of(refusal))
        except Exception:
            log.exception("line %d of %s failed; this is a bug", job.line.number, self._id)
            outcome = Outcome(LineVerdict.LATER, Reason(Code.INTERNAL_ERROR, "llamasup failed on a line; see its log"))
        job.pool = trace.pool
        broken = targets_broken_in(trace, self._targets_for(job)) if outcome.verdict is LineVerdict.SUSPECT else []
        self._on_line_ended(job, outcome, broken, was_well=was_well and job.broke in broken)

    def _targets_for(self, job: Job) -> tuple[Target, ...]:
        """Returns the job's targets. They are read afresh, since a reload or a divert may just have changed them."""
        return self._caller.capacity(self._endpoint, job.pool or self._model).targets

    def _on_line_ended(self, job: Job, outcome: Outcome, broken: list[Target], *, was_well: bool) -> None:
        del self._traces[job]
        target = job.next_to_check(broken, was_well=was_well)
        had_trouble = self._backlog.trouble is not None
        result = self._backlog.on_end(job, outcome, target, time.monotonic(), was_well=was_well)
        if result:
            self.unsaved_results[result.line] = result
            self._unfinished_lines -= 1
        if result and outcome.verdict is LineVerdict.SUSPECT:
            log.warning("%s: line %d fails, since it keeps breaking %s", self._id, job.line.number, target)
        trouble = self._backlog.trouble
        if trouble and not had_trouble and trouble.code is not Code.QUEUE_FULL:
            log.warning("%s waits: %s", self._id, trouble)
        self._shared.budget.give_back(job.line.size)
        self._shared.wake_next()
        for batch in (self, *self._shared.isolating):
            batch.wake()


def _waits_as_in_a_pause(trace: Trace) -> bool:
    reason = trace.why_waiting() if trace.is_waiting else None
    return reason is not None and reason.code in _PAUSING_WAITS
