"""Runs all the batches of one daemon. It resumes the unfinished ones at the start, and removes old files and records.

run.py takes one batch through its steps, and decides when it expires.
"""

import asyncio
import logging
from collections import deque
from contextlib import suppress

from llamasup.batch.caller import Caller
from llamasup.batch.database import Database
from llamasup.batch.files import Files
from llamasup.batch.in_flight import AllInFlight
from llamasup.batch.ledger import BatchLedger
from llamasup.batch.objects import Batch, Status
from llamasup.batch.run import Run, Shared
from llamasup.batch.views import Progress, batch_view
from llamasup.dispatch.dispatcher import Dispatcher
from llamasup.errors import Code, Refusal
from llamasup.fleet.fleet import Fleet
from llamasup.history.history import Event, Topic
from llamasup.policy.rights import Rights
from llamasup.protocol.views.status import BatchView
from llamasup.system.tasks import Tasks, keep_running

log = logging.getLogger(__name__)

SHOWN_ENDED = 10
SWEEP_SECONDS = 600
REOPEN_SECONDS = 2


class Runner:
    def __init__(self, fleet: Fleet, dispatcher: Dispatcher) -> None:
        self._database = Database(fleet.settings.config.state_dir / "batches")
        self.files = Files(self._database, lambda: fleet.settings.config.limits.batch_store)
        self.ledger = BatchLedger(self._database, self.files)
        self._shared = Shared(self.files, self.ledger, AllInFlight(Caller(fleet, dispatcher)))
        self._runs: dict[str, Run] = {}
        self._ended: deque[Batch] = deque(maxlen=SHOWN_ENDED)
        self._running: set[asyncio.Task[None]] = set()
        self._tasks = Tasks()
        self._is_open = False
        fleet.history.event_listeners.append(self._on_event)

    async def open(self) -> None:
        """Opens the store, or raises LlamasupError.

        If the disk is full it only logs that, and `start` keeps retrying.
        """
        try:
            await self._open()
        except Refusal as refusal:
            if refusal.code is not Code.STORE_FULL:
                raise
            log.error("batches are unavailable for now: %s", refusal)

    async def start(self) -> None:
        if self._is_open:
            await self._take_up_unfinished()
        else:
            self._tasks.start(keep_running(self._start_once_there_is_room))

    async def stop(self) -> None:
        """Stops all batches, and stores the answers that have arrived. Lines in flight run again at the next start."""
        self._shared.is_stopping = True
        self._wake_all()
        if self._running:
            await asyncio.wait(self._running)

    async def close(self) -> None:
        await self._tasks.cancel()
        await self._database.close()

    async def create(
        self, file_id: str, endpoint: str, metadata: dict[str, str] | None, keep_seconds: int, rights: Rights
    ) -> Batch:
        async def create_and_start() -> Batch:
            return self._start_run(await self.ledger.create(file_id, endpoint, metadata, keep_seconds, rights)).batch

        # Shielded, so that a client's disconnect cannot leave a batch stored but never started.
        return await asyncio.shield(create_and_start())

    async def cancel(self, batch_id: str, rights: Rights) -> Batch:
        run = self._runs.get(batch_id)
        if run and rights.may_see(run.batch.owner):
            await asyncio.shield(run.cancel())
            batch = run.batch
        else:
            batch = await self.ledger.get(batch_id, rights)
        if batch.status not in (Status.CANCELLING, Status.CANCELLED):
            raise Refusal(Code.BAD_REQUEST, f"{batch.id} has already ended as {batch.status}, so cannot be cancelled.")
        return batch

    def progress(self, batch: Batch) -> Progress:
        run = self._runs.get(batch.id)
        return run.progress() if run and not batch.status.has_ended else Progress(batch.expires_at)

    def views(self) -> list[BatchView]:
        """Returns the unfinished batches, oldest first, then the most recently ended ones.

        It does not read the disk.
        """
        batches = (*(run.batch for run in self._runs.values()), *self._ended)
        return [batch_view(batch, self.progress(batch)) for batch in batches]

    async def _open(self) -> None:
        await self._database.open()
        await self.files.recover()
        await self.ledger.recover_owners()
        self._ended.extend(await self.ledger.last_ended(SHOWN_ENDED))
        self._is_open = True

    async def _start_once_there_is_room(self) -> None:
        while not self._is_open:
            await asyncio.sleep(REOPEN_SECONDS)
            with suppress(Refusal):
                await self._open()
        log.info("batches are available again")
        await self._take_up_unfinished()

    async def _take_up_unfinished(self) -> None:
        for batch in await self.ledger.unfinished():
            if batch.id not in self._runs:
                self._start_run(batch).make_up_for_downtime()
        self._tasks.start(keep_running(self._keep_sweeping))

    def _start_run(self, batch: Batch) -> Run:
        run = Run(batch, self._shared)
        self._runs[batch.id] = run
        task = self._tasks.start(self._run_to_end(run))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return run

    async def _run_to_end(self, run: Run) -> None:
        await run.run()
        if run.batch.status.has_ended:
            self._ended.appendleft(self._runs.pop(run.batch.id).batch)
            self._tasks.start(self._sweep())  # the input file may have been deleted while the batch ran

    def _on_event(self, event: Event) -> None:
        if event.kind is Topic.PAUSE:
            self._wake_all()

    def _wake_all(self) -> None:
        for run in self._runs.values():
            run.wake()

    async def _keep_sweeping(self) -> None:
        while True:
            await self._sweep()
            await asyncio.sleep(SWEEP_SECONDS)

    async def _sweep(self) -> None:
        try:
            await self.files.sweep()
            await self.ledger.forget_old()
        except Refusal as refusal:
            log.warning("old batch files stay for now: %s", refusal)
