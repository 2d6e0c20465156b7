"""The lines of one batch that are in flight, and the turns that it takes with the other batches."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from llamasup.batch.backlog import Backlog, Job
from llamasup.batch.budget import Budget
from llamasup.batch.caller import Caller, Reach
from llamasup.batch.objects import Batch, Result
from llamasup.batch.outcomes import Outcome, Verdict, judge
from llamasup.batch.source import InputLost, Source
from llamasup.errors import Code, Refusal
from llamasup.policy.reason import Reason
from llamasup.protocol.call import Trace
from llamasup.system.tasks import Tasks

log = logging.getLogger(__name__)

_LOOK_AGAIN_SECONDS = 0.25
_QUEUED = ("slots_busy", "cache_full", "queued", "busy")


@dataclass
class Traffic:
    """What all flights share."""

    caller: Caller
    budget: "Budget[Flight]" = field(default_factory=Budget)
    flights: "set[Flight]" = field(default_factory=set)
    isolating: "set[Flight]" = field(default_factory=set)  # those that have a suspect to run alone

    def wake_next(self) -> None:
        if flight := self.budget.first_waiting:
            flight.wake()


class Flight:
    def __init__(self, batch: Batch, source: Source, traffic: Traffic, wake: Callable[[], None]) -> None:
        self.wake = wake
        self.landed: dict[int, Result] = {}  # by line; its owner removes those that it has stored
        self.has_lost_input = self.is_aborted = False
        self._id, self._endpoint, self._model = batch.id, batch.endpoint, batch.model or ""
        self._source, self._traffic, self._caller = source, traffic, traffic.caller
        self._backlog = Backlog()
        self._traces: dict[Job, Trace] = {}
        self._tasks = Tasks()
        self._reach, self._reach_seen = Reach(), -_LOOK_AGAIN_SECONDS
        self._isolates: str | None = None
        traffic.flights.add(self)

    @property
    def running(self) -> int:
        return sum(bool(trace.attempts) and not trace.why_waiting for trace in self._traces.values())

    @property
    def is_spent(self) -> bool:
        return self._source.is_at_end and not (self._backlog.waiting or self._backlog.in_flight or self.landed)

    def why_held(self) -> Reason | None:
        if (waiting := self.why_waiting()) and waiting.code == "interactive_first":
            return waiting  # a GPU batch steps aside by not loading its model
        targets = {trace.target for trace in self._traces.values() if trace.target}
        return self._caller.why_held(targets or self._reach.serving)

    def why_waiting(self) -> Reason | None:
        """Only if no line runs, and for more than the plain wait for a slot."""
        if self.running:
            return None
        reasons = (trace.why_waiting() for trace in self._traces.values() if trace.why_waiting)
        reason = self._backlog.trouble or next(reasons, None)
        return reason if reason and reason.code not in _QUEUED else None

    async def read_ahead(self) -> None:
        if self._backlog.waiting < self._reach.window and not self._source.is_at_end:
            self._backlog.add(await self._source.next_unfinished())
            self.wake()

    def start_lines(self) -> None:
        now, budget = time.monotonic(), self._traffic.budget
        if now - self._reach_seen >= _LOOK_AGAIN_SECONDS:
            self._reach, self._reach_seen = self._caller.reach(self._endpoint, self._model), now
        self._isolate(self._backlog.wants_to_itself(now))
        while (job := self._backlog.next(self._reach.window, now)) and self._is_clear_for(job):
            if not budget.take(self, job.line.size, is_idle=not self._backlog.in_flight):
                return
            self._backlog.on_start(job)
            self._tasks.start(self._fly(job))
            self._traffic.wake_next()
        self._leave_the_queue()

    def stand_by(self) -> None:
        """For as long as it may start nothing, it must not hold up the others."""
        self._leave_the_queue()
        if not self._backlog.in_flight:
            self._isolate(None)

    async def abort(self) -> None:
        """The lines in flight get no result. This is the end of the flight, but for what has landed."""
        self.is_aborted = True
        await self._tasks.cancel()
        while self._backlog.in_flight:
            self._traffic.budget.give_back(self._backlog.in_flight.pop().line.size)
        self._traces.clear()
        self._traffic.flights.discard(self)
        self.stand_by()
        self._traffic.wake_next()

    def _leave_the_queue(self) -> None:
        was_first = self._traffic.budget.first_waiting is self
        self._traffic.budget.leave(self)
        if was_first:
            self._traffic.wake_next()

    def _isolate(self, target: str | None) -> None:
        if target != self._isolates:
            self._isolates = target
            (self._traffic.isolating.add if target else self._traffic.isolating.discard)(self)
            for flight in self._traffic.flights:
                flight.wake()

    def _is_clear_for(self, job: Job) -> bool:
        if job.broke:
            return not any(f._backlog.in_flight and job.broke in f._reach.targets for f in self._traffic.flights)
        return not any(flight._isolates in self._reach.targets for flight in self._traffic.isolating)

    async def _fly(self, job: Job) -> None:
        trace = self._traces[job] = Trace(client=self._id)
        is_well = False
        try:
            is_well = bool(job.broke and await self._caller.is_well(job.broke, self._endpoint))
            custom_id, body = await self._source.request(job.line)
            outcome = judge(job.line.number, custom_id, trace, await self._caller.ask(self._endpoint, body, trace))
        except InputLost:
            self.has_lost_input, outcome = True, Outcome(Verdict.LATER)
        except Refusal as refusal:
            outcome = Outcome(Verdict.LATER, Reason(refusal.code, refusal.message))
        except Exception:
            log.exception("line %d of %s failed; this is a bug", job.line.number, self._id)
            outcome = Outcome(Verdict.LATER, Reason(Code.INTERNAL_ERROR, "llamasup failed on a line; see its log"))
        self._land(job, outcome, was_well=is_well and any(attempt.target == job.broke for attempt in trace.attempts))

    def _land(self, job: Job, outcome: Outcome, *, was_well: bool) -> None:
        target, trouble = self._traces.pop(job).target, self._backlog.trouble
        if result := self._backlog.on_end(job, outcome, target, time.monotonic(), was_well=was_well):
            self.landed[result.line] = result
        if result and outcome.verdict is Verdict.SUSPECT:
            log.warning("%s: line %d fails, since it keeps breaking %s", self._id, job.line.number, target)
        if self._backlog.trouble and not trouble and self._backlog.trouble.code != Code.QUEUE_FULL:
            log.warning("%s waits: %s", self._id, self._backlog.trouble)
        self._traffic.budget.give_back(job.line.size)
        self._traffic.wake_next()
        for flight in (self, *self._traffic.isolating):
            flight.wake()
