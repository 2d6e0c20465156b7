"""Follows the requests that run on one server: how far each has got, and its share of the GPU's time."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf

from llamasup.engine import AnswerProgress, Instance
from llamasup.history.trace import Trace
from llamasup.policy.time_share import TimeShare
from llamasup.system.tasks import Tasks

# Build 9222 of llama.cpp notices that the client of a non-streaming request has left only after a second without any
# response to anyone. Each reading of progress causes a response, so readings must be more than a second apart.
SECONDS_BETWEEN_READINGS = 2.3
_PATIENCE_SECONDS = 0.2  # how long status waits for a new reading before it shows the previous one


class Running:
    def __init__(self) -> None:
        self._on: dict[Trace, Instance] = {}  # in the order in which they were sent
        self._progress: dict[Trace, AnswerProgress] = {}
        self._reading: asyncio.Task[None] | None = None
        self._read_at = -inf
        self._tasks = Tasks()

    @contextmanager
    def following(self, trace: Trace, instance: Instance, gpu_time: TimeShare | None) -> Iterator[None]:
        """Follows the request during the block. `gpu_time` is that of the server's cards, or None on a CPU server."""
        self._on[trace] = instance
        mark = gpu_time.on_begin(time.monotonic()) if gpu_time else 0
        try:
            yield
        finally:
            if gpu_time:
                trace.gpu_seconds += gpu_time.on_end(mark, time.monotonic())
            del self._on[trace]
            self._progress.pop(trace, None)

    async def progress(self) -> dict[Trace, AnswerProgress]:
        """Returns the last known progress of each running request, after refreshing it if a reading is due.

        Only models with running requests are queried, so no idle model or card is woken.
        """
        is_due = time.monotonic() >= self._read_at + SECONDS_BETWEEN_READINGS
        if self._on and is_due and (not self._reading or self._reading.done()):
            self._read_at = time.monotonic()
            self._reading = self._tasks.start(self._read())
            await asyncio.wait([self._reading], timeout=_PATIENCE_SECONDS)
        return dict(self._progress)

    async def _read(self) -> None:
        for instance in set(self._on.values()):
            traces = self._traces_on(instance)
            found = [] if instance.is_frozen or not traces else await instance.read_progress()
            # The engine does not say which request a reading belongs to. So readings are matched to requests in order,
            # and only if there are equally many.
            if len(found) == len(traces) and self._traces_on(instance) == traces:
                self._progress |= dict(zip(traces, found, strict=True))

    def _traces_on(self, instance: Instance) -> list[Trace]:
        return [trace for trace, each in self._on.items() if each is instance]
