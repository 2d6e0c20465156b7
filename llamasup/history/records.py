"""Stores requests and events on disk. They are queued, and a separate thread writes the queue out every second.

No failure here stops the daemon from serving. A damaged file is renamed and replaced. While the disk is full, the
records stay in the queue, up to `MAX_UNWRITTEN`.
"""

import asyncio
import logging
import sqlite3
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import TypeVar

from llamasup.config import schema
from llamasup.errors import Code, Refusal
from llamasup.history.database import Ended, HistoryDatabase, NewerHistory, is_damage
from llamasup.history.history import Became, Event, History, Topic
from llamasup.history.trace import Trace
from llamasup.system.files import advice_on_owner

log = logging.getLogger(__name__)

WRITE_SECONDS = 1
TRIM_SECONDS = 600  # how often old rows are deleted while there is nothing to write
MAX_UNWRITTEN = 10_000  # for requests and for events separately; beyond this the oldest are dropped
RECALLED_EVENTS = 5000
RECALLED_SECONDS = 24 * 3600
SEARCHED_EVENTS = 100_000  # before the recalled ones; the daemon's start waits for this search

_WRITTEN_AT_ONCE = 200

_Answer = TypeVar("_Answer")


class Records:
    def __init__(self, state_dir: Path, settings: schema.HistorySettings, history: History) -> None:
        self.settings = settings
        self._path = state_dir / "history.sqlite"
        self._thread = ThreadPoolExecutor(1, "history")
        self._database: HistoryDatabase | None = None  # used only on `_thread`
        self._requests: deque[Ended] = deque(maxlen=MAX_UNWRITTEN)
        self._events: deque[Event] = deque(maxlen=MAX_UNWRITTEN)
        self._writing = asyncio.Lock()
        self._is_in_trouble = False
        history.request_listeners.append(self._on_request)
        history.event_listeners.append(self._events.append)

    async def recall(self, kinds: list[Topic]) -> list[Event]:
        """Returns the last day's events of these kinds, the oldest first, and at most the newest `RECALLED_EVENTS`.

        The list begins with each subject's last event before those, which shows the state that the subject was in at
        first. Such an event is left out if the daemon started or stopped between it and the first recalled event.

        The list is empty if no history is kept, or if the file cannot be used. If the previous daemon ended without a
        clean stop, an event that says so is stored before the events are read.
        """
        now = time.time()

        def read(database: HistoryDatabase) -> list[Event]:
            last = database.events(0, [Topic.DAEMON], list(Became), 1)
            if last and last[0].state is Became.UP:
                text = "ended without a stop, at some time after this last record"
                at = database.last_record_before(now) + 0.001
                database.add([], [Event(at, Topic.DAEMON, "llamasup", Became.DOWN, text)])
            recent = database.events(now - RECALLED_SECONDS, kinds, list(Became), RECALLED_EVENTS)
            oldest_at = recent[-1].at if recent else now
            earlier = database.last_events_before(oldest_at, {*kinds, Topic.DAEMON}, SEARCHED_EVENTS)
            # No state outlasts a start or a stop of the daemon.
            lasting = takewhile(lambda event: event.kind is not Topic.DAEMON, earlier)
            return [*recent, *lasting][::-1]

        with suppress(Refusal):
            return await self._run(read) if self.settings.disk else []
        return []

    async def ask(self, question: Callable[[HistoryDatabase], _Answer]) -> _Answer:
        """Writes the queue out, and then returns what `question` reads from the database, or raises a Refusal."""
        if not self.settings.disk:
            raise Refusal(Code.NOT_FOUND, "No history is kept, since history.disk is 0.")
        await self._write()
        return await self._run(question)

    async def keep_writing(self) -> None:
        trimmed_with: tuple[schema.HistorySettings, float] | None = None
        while True:
            await asyncio.sleep(WRITE_SECONDS)
            now = self.settings, time.monotonic() // TRIM_SECONDS
            if self._requests or self._events or trimmed_with != now:
                trimmed_with = now
                await self._write()

    async def close(self) -> None:
        await self._write()
        await asyncio.get_running_loop().run_in_executor(self._thread, self._close)
        self._thread.shutdown()

    def _on_request(self, trace: Trace) -> None:
        self._requests.append(Ended(time.time(), trace))

    async def _write(self) -> None:
        # Shielded, since cancelling between the write and the removal from the queue would write rows twice.
        await asyncio.shield(self._write_all())

    async def _write_all(self) -> None:
        async with self._writing:
            if not self.settings.disk:
                self._requests.clear()
                self._events.clear()
                await asyncio.get_running_loop().run_in_executor(self._thread, self._delete)
                return
            try:
                for _ in range(max(len(self._requests), len(self._events)) // _WRITTEN_AT_ONCE + 1):
                    await self._write_some()
            except Refusal as refusal:
                if not self._is_in_trouble:
                    log.warning("%s Requests are served all the same.", refusal)
                self._is_in_trouble = True
            else:
                if self._is_in_trouble:
                    log.info("the history is written again")
                self._is_in_trouble = False

    async def _write_some(self) -> None:
        requests = list(islice(self._requests, _WRITTEN_AT_ONCE))
        events = list(islice(self._events, _WRITTEN_AT_ONCE))
        settings = self.settings
        await self._run(lambda database: database.add(requests, events))
        _drop(self._requests, requests)
        _drop(self._events, events)
        while await self._run(lambda database: database.trim(time.time() - settings.keep_for, settings.disk)):
            pass

    async def _run(self, work: Callable[[HistoryDatabase], _Answer]) -> _Answer:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, self._run_in_thread, work)
        except (sqlite3.Error, OSError, NewerHistory) as error:
            text = f"The history in {self._path} cannot be used: {error}."
            advice = advice_on_owner(self._path)
            raise Refusal(Code.INTERNAL_ERROR, f"{text} {advice}" if advice else text) from None

    # The methods below run on `_thread`.

    def _run_in_thread(self, work: Callable[[HistoryDatabase], _Answer]) -> _Answer:
        try:
            return work(self._opened())
        except sqlite3.DatabaseError as error:
            self._close()
            if not is_damage(error, self._path):
                raise
            kept = self._set_aside()
            log.warning("%s is damaged, and is kept as %s: %s", self._path, kept, error)
            return work(self._opened())
        except OSError:  # someone may have deleted the file
            self._close()
            raise

    def _set_aside(self) -> Path:
        """Renames the damaged file, and returns its new path.

        The first damaged file ends in `.damaged` and is never overwritten, and later ones end in `.damaged-again`. A
        lasting fault would also damage the new, empty history, which must not replace the file with the real records.
        """
        kept = self._path.with_suffix(".damaged")
        if kept.exists():
            kept = self._path.with_suffix(".damaged-again")
        self._path.replace(kept)
        self._delete()
        return kept

    def _opened(self) -> HistoryDatabase:
        self._database = self._database or HistoryDatabase(self._path)
        return self._database

    def _close(self) -> None:
        if self._database:
            self._database.close()
            self._database = None

    def _delete(self) -> None:
        self._close()
        for suffix in ("", "-wal", "-shm"):
            with suppress(OSError):
                self._path.with_name(self._path.name + suffix).unlink()


def _drop(unwritten: deque[_Answer], written: list[_Answer]) -> None:
    """Removes the `written` items from the front of `unwritten`. Some may be gone already, if the queue overflowed."""
    for item in written:
        if unwritten and unwritten[0] is item:
            unwritten.popleft()
