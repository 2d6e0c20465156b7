"""Reads the weights of the model that loads next into the page cache, while the model that it replaces drains."""

import asyncio
import time
from contextlib import suppress
from pathlib import Path

from llamasup.config.target import Target
from llamasup.config.units import GIB, show_duration, show_size
from llamasup.engine.models import ModelSpec
from llamasup.history.history import Became, Topic
from llamasup.policy.warm import can_read_ahead
from llamasup.supervisor.host import OwnHost
from llamasup.system.big_files import read_into_page_cache
from llamasup.system.memory import Ram
from llamasup.system.tasks import Tasks

RESERVE_BYTES = GIB
_DELAY_SECONDS = 0.25  # if the load begins within this time, reading ahead would gain nothing


class ReadAhead:
    def __init__(self, server_name: str, host: OwnHost) -> None:
        self._server_name = server_name
        self._host = host
        self._model: ModelSpec | None = None
        self._reading: asyncio.Task[None] | None = None
        self._tasks = Tasks()

    def follow(self, model: ModelSpec | None) -> None:
        """Starts reading the weights of `model`, which loads next, and cancels the reading of any other model.

        Pass None when no model waits to load, as when its load has just begun. That cancels the reading.

        Nothing is read if `read_ahead` is off, if the model would gain nothing, or if RAM has no room for its weights.
        """
        if model is self._model:
            return
        self._model = model
        if self._reading:
            self._reading.cancel()
            self._reading = None
        if model and model.gains_by_read_ahead and self._host.saved_slots.settings.read_ahead:
            self._reading = self._tasks.start(self._read(model))

    async def _read(self, model: ModelSpec) -> None:
        await asyncio.sleep(_DELAY_SECONDS)
        target = Target(self._server_name, model.name)
        started = time.monotonic()
        with suppress(OSError):  # the load will say what is wrong with the files
            size, has_room = await asyncio.to_thread(_weigh, model, self._host.files_in_ram())
            if not has_room:
                text = f"not read ahead: RAM has no room for {show_size(size)} beside the weights in use"
                self._host.history.record(Topic.WARM, target, Became.NOT_READ_AHEAD, text)
                return
            for path in model.files:
                await read_into_page_cache(path)
            took = show_duration(time.monotonic() - started)
            self._host.history.record(Topic.WARM, target, Became.READ_AHEAD, f"read {show_size(size)} ahead in {took}")


def _weigh(model: ModelSpec, files_in_ram: list[Path]) -> tuple[int, bool]:
    """Returns the bytes of the model's files that are not in use already, and whether RAM has room for them."""
    in_use = {path.resolve() for path in files_in_ram}
    size = sum(path.stat().st_size for path in model.files if path.resolve() not in in_use)
    in_use_bytes = [path.stat().st_size for path in in_use]
    return size, can_read_ahead(size, Ram().read().free_bytes, in_use_bytes, RESERVE_BYTES)
