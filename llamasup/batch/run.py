"""Runs one batch from its validation to its end. A step that fails because of the disk is tried again."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf

from msgspec.structs import replace

from llamasup.batch.files import Files
from llamasup.batch.in_flight import AllInFlight, InFlightLines
from llamasup.batch.ledger import BatchLedger
from llamasup.batch.objects import Batch, Flaw, Result, Status
from llamasup.batch.outcomes import error_result
from llamasup.batch.pace import Pace
from llamasup.batch.source import InputLost, Source
from llamasup.batch.validation import Validator
from llamasup.batch.views import Progress
from llamasup.config.endpoints import ENDPOINT_AT
from llamasup.errors import Code, Refusal
from llamasup.history.trace import new_request_id
from llamasup.policy.reason import Reason
from llamasup.system.tasks import Alarm

log = logging.getLogger(__name__)

# How often a run polls for changes that send no event: free disk space, a peer's pause, the end of a backoff.
REVIEW_SECONDS = 1
SAVE_SECONDS = 300
_CLOCK_NOISE_SECONDS = 2

_EXPIRED = "The batch used up its 24 hours before this line ran. Submit the line again."
_INPUT_LOST = Flaw("input_lost", "The stored input file was removed or changed. Upload it again.")


@dataclass
class Shared:
    """Holds what the runs of all batches share."""

    files: Files
    ledger: BatchLedger
    in_flight: AllInFlight
    # Only one batch is validated at a time, because validation uses much memory.
    validating: asyncio.Lock = field(default_factory=asyncio.Lock)
    is_stopping: bool = False


class Run:
    def __init__(self, batch: Batch, shared: Shared) -> None:
        self.batch = batch
        self._shared = shared
        self._caller = shared.in_flight.caller
        self._pace = Pace(batch.completed + batch.failed, time.monotonic())
        self._unpaused_expiry = batch.expires_at
        self._clock_offset = time.time() - time.monotonic()
        self._lines: InFlightLines | None = None
        self._trouble: Reason | None = None
        self._has_expired = False
        self._woken = asyncio.Event()

    @property
    def expires_at(self) -> float:
        """Returns the Unix time at which the batch expires.

        The expiry is postponed by the time that the batch has been paused. It is also postponed by a system suspend,
        since the completion window is measured on the monotonic clock.
        """
        now = time.monotonic()
        step = time.time() - now - self._clock_offset
        return self._unpaused_expiry + self._pace.paused.total(now) + (step if abs(step) > _CLOCK_NOISE_SECONDS else 0)

    def progress(self) -> Progress:
        paused = self._why_paused()
        lines = None if paused else self._lines
        return Progress(
            self.expires_at,
            running=lines.running if lines else 0,
            lines_per_second=self._pace.lines_per_second(time.monotonic()),
            paused=paused,
            waiting=lines.why_waiting() if lines else None,
        )

    def wake(self) -> None:
        self._woken.set()

    def make_up_for_downtime(self) -> None:
        """Postpones the expiry by the time since the batch was last saved, so that daemon downtime does not count."""
        self._unpaused_expiry += max(0, time.time() - self.batch.saved_at)

    async def cancel(self) -> None:
        await self._save(lambda batch: batch.entering(Status.CANCELLING, time.time()))
        self.wake()

    async def run(self) -> None:
        """Runs the batch until it ends or the daemon stops."""
        alarm = Alarm(self.wake)
        self.wake()
        try:
            while not self.batch.status.has_ended and not self._shared.is_stopping:
                await self._woken.wait()
                self._woken.clear()
                await self._try_step()
                self._pace.paused.set(bool(self._why_paused()), time.monotonic())
                alarm.set((time.monotonic() // REVIEW_SECONDS + 1) * REVIEW_SECONDS)
        finally:
            alarm.set(inf)
            await self._abort()
        with suppress(Refusal):  # lines whose results cannot be stored run again after the next start
            await self._save()

    def _why_paused(self) -> Reason | None:
        if self._trouble or self.batch.status is not Status.IN_PROGRESS:
            return self._trouble
        reason = self._why_nothing_may_start()
        if reason:
            return reason
        return self._lines.why_held() if self._lines else None

    def _why_nothing_may_start(self) -> Reason | None:
        full = self._shared.files.why_full()
        return Reason(Code.STORE_FULL, full) if full else self._caller.why_no_line_may_start()

    async def _try_step(self) -> None:
        """Takes the batch's next step, and handles its errors.

        If the input file is lost, the batch fails. After any other error, such as a full disk, the batch is paused.
        """
        try:
            try:
                await self._step()
            except InputLost:
                await self._end(Status.FAILED, _INPUT_LOST)
        except Refusal as refusal:
            if not self._trouble:
                log.error("%s is paused: %s", self.batch.id, refusal)
            self._pause_for(Reason.of(refusal))
        except Exception:
            if not self._trouble:
                log.exception("a step of %s failed; this is a bug", self.batch.id)
            self._pause_for(Reason(Code.INTERNAL_ERROR, "llamasup failed on this batch; see its log"))
        else:
            self._trouble = None

    def _pause_for(self, trouble: Reason) -> None:
        """Pauses the batch because of `trouble`. No line starts until a later step succeeds."""
        self._trouble = trouble
        if self._lines:
            self._lines.stand_by()

    async def _step(self) -> None:
        if self.batch.status is Status.VALIDATING:
            await self._validate()
        elif self.batch.status is Status.CANCELLING:
            await self._end(Status.CANCELLED)
        elif self.batch.status is Status.IN_PROGRESS:
            await self._work()

    async def _validate(self) -> None:
        async with self._shared.validating:
            source = self._new_source()
            validator = Validator(self.batch.endpoint, self._caller.max_depth)
            while not source.is_at_end:
                if self._shared.is_stopping or self.batch.status is not Status.VALIDATING:
                    return
                await source.validate_some(validator)
        validator.on_end()
        flaws = validator.flaws
        model = validator.model
        total = validator.total
        try:
            if model:
                await self._caller.check_model(ENDPOINT_AT[self.batch.endpoint], model, self.batch.owner)
        except Refusal as refusal:
            flaws.append(Flaw(refusal.code, refusal.message, "body.model", validator.model_line))
        if flaws:
            await self._end(Status.FAILED, *sorted(flaws, key=lambda flaw: flaw.line or 0))
        else:
            await self._save(lambda b: replace(b, model=model, total=total).entering(Status.IN_PROGRESS, time.time()))
            log.info("%s: %d lines for %s", self.batch.id, total, model)
            self.wake()

    async def _work(self) -> None:
        """Stores the results that have arrived, and then ends the batch or starts more lines.

        No line starts before the earlier results are stored, so that results cannot pile up in memory.
        """
        if not self._lines:
            self._lines = InFlightLines(self.batch, self._new_source(), self._shared.in_flight, self.wake)
        lines = self._lines
        if lines.unsaved_results or time.time() - self.batch.saved_at > SAVE_SECONDS:
            await self._save()
        if not self.batch.lines_left and not self._has_expired:
            await self._end(Status.COMPLETED)
        elif self._has_expired or time.time() >= self.expires_at:
            await self._expire()
        elif lines.has_lost_input or lines.has_nothing_left or lines.is_aborted:
            raise InputLost
        else:
            await lines.fill_backlog()
            if self._why_nothing_may_start() or self._shared.is_stopping:
                lines.stand_by()
            else:
                lines.start_lines()

    async def _expire(self) -> None:
        """Ends the batch as expired, with an error result for each line that has no result yet."""
        self._has_expired = True  # the batch stays expired, even if a pause for a full disk now postpones `expires_at`
        await self._abort()
        await self._save()
        source = self._new_source()
        while not source.is_at_end:
            results = []
            for line in await source.next_unfinished():
                custom_id, _ = await source.request(line)
                results.append(error_result(line.number, custom_id, new_request_id(), "batch_expired", _EXPIRED))
            await self._save(results=results)
        await self._end(Status.EXPIRED)

    async def _end(self, status: Status, *flaws: Flaw) -> None:
        await self._abort()
        await self._save(lambda batch: replace(batch, flaws=flaws).entering(status, time.time()))
        batch = self.batch
        counts = f"{batch.completed} of {batch.total} lines answered, {batch.failed} failed"
        log.info("%s: %s: %s", batch.id, batch.status, flaws[0].code if flaws else counts)

    async def _abort(self) -> None:
        if self._lines:
            await self._lines.abort()

    async def _save(self, change: Callable[[Batch], Batch] = lambda b: b, results: Sequence[Result] = ()) -> None:
        """Stores `change`, `results` and all unsaved results in one transaction.

        Unsaved results stay in memory until the write succeeds. Storing a result twice is harmless, since the ledger
        ignores duplicates.
        """
        unsaved = self._lines.unsaved_results if self._lines else {}
        saving = dict(unsaved)
        times = {"expires_at": self.expires_at, "saved_at": time.time()}
        self.batch = await self._shared.ledger.update(
            self.batch.id, lambda batch: change(replace(batch, **times)), [*saving.values(), *results]
        )
        for line in saving:
            unsaved.pop(line, None)
        self._pace.on_progress(self.batch.completed + self.batch.failed, time.monotonic())

    def _new_source(self) -> Source:
        return Source(self._shared.ledger, self.batch.id, self._shared.files.path(self.batch.input_file_id))
