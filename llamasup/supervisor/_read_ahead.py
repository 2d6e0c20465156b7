"""Reads the next model's weights into the page cache while the one before it drains."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from llamasup.config.units import GIB, show_duration, show_size
from llamasup.history.history import History
from llamasup.llama.catalog import Model
from llamasup.llama.other_builds import bypasses_page_cache
from llamasup.policy.warm import can_read_ahead
from llamasup.system.big_files import read_into_page_cache
from llamasup.system.memory import Ram
from llamasup.system.tasks import Tasks

RESERVE_BYTES = GIB
_DELAY_SECONDS = 0.25  # a swap that has begun by then has nothing to gain


class ReadAhead:
    """`in_ram` gives the models of this host that run from system RAM."""

    def __init__(self, server_name: str, history: History, in_ram: Callable[[], list[Model]]) -> None:
        self._server_name, self._history, self._in_ram = server_name, history, in_ram
        self._model: Model | None = None
        self._reading: asyncio.Task[None] | None = None
        self._tasks = Tasks()

    def follow(self, model: Model | None) -> None:
        """Reading ends when the model is no longer next, as when its own load begins."""
        if model is not self._model:
            if self._reading:
                self._reading.cancel()
            is_wanted = model and _gains_by_it(model)
            self._model, self._reading = model, self._tasks.start(self._read(model)) if model and is_wanted else None

    async def _read(self, model: Model) -> None:
        await asyncio.sleep(_DELAY_SECONDS)
        target, started = f"{self._server_name}/{model.name}", time.monotonic()
        with suppress(OSError):  # the load will say what is wrong with the files
            size, has_room = await asyncio.to_thread(_weigh, model, self._in_ram())
            if not has_room:
                text = f"not read ahead: RAM has no room for {show_size(size)} beside the weights in use"
                self._history.record("warm", target, "not_read_ahead", text)
                return
            for path in model.weights.files:
                await read_into_page_cache(path)
            took = show_duration(time.monotonic() - started)
            self._history.record("warm", target, "read_ahead", f"read {show_size(size)} ahead in {took}")


def _gains_by_it(model: Model) -> bool:
    """With `numa`, each thread must be the first to read its own pages, or they all lie on the reader's node."""
    return not bypasses_page_cache(model.options) and "numa" not in model.options


def _weigh(model: Model, in_ram: list[Model]) -> tuple[int, bool]:
    in_use = {path.resolve() for other in in_ram for path in other.weights.files}
    size = sum(path.stat().st_size for path in model.weights.files if path.resolve() not in in_use)
    return size, can_read_ahead(size, Ram().read().free_bytes, (path.stat().st_size for path in in_use), RESERVE_BYTES)
