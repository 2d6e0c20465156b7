"""Starts and stops the instances of one server, when the scheduler says so.

An instance's saved conversations are checked while it loads, and its conversations are saved before it stops.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from llamasup.engine import Engine, EngineError, Instance
from llamasup.errors import LlamasupError
from llamasup.supervisor._guard import Guard
from llamasup.supervisor._prompt_cache import PromptCache
from llamasup.system.interrupt import Interruptible
from llamasup.system.tasks import log_bugs

_Result = TypeVar("_Result")


class _TimeoutsChanged(Exception):
    pass


class Loader:
    def __init__(self, engine: Engine, guard: Guard, prompt_cache: PromptCache) -> None:
        self.instances: dict[str, Instance] = {}  # from the start of a load to the end of its unload
        self._engine = engine
        self._guard = guard
        self._prompt_cache = prompt_cache
        self._timed_waits: set[Interruptible] = set()

    async def load(self, name: str, on_spawned: Callable[[], None]) -> Instance:
        """Loads a model and returns its instance, ready to serve. `on_spawned` is called as soon as a process exists.

        The caller must later call `unload`, whether this returns, raises or is cancelled.
        """
        try:
            return await self._load(name, on_spawned)
        except EngineError:  # the engine failed, and not the model, so try once more on a fresh engine
            if name in self.instances:
                await self.instances[name].stop()
            return await self._load(name, on_spawned)

    async def watch(self, instance: Instance) -> str:
        """Waits until a loaded instance is dead or stalled, and returns why."""
        return await self._timed(lambda: instance.watch(self._engine.models.server.stall_timeout))

    def on_timeouts_changed(self) -> None:
        """Applies the server's new `load_timeout` and `stall_timeout` to its instances. Both count from now."""
        for wait in self._timed_waits:
            wait.interrupt(_TimeoutsChanged())

    async def unload(self, name: str, *, may_compute: bool) -> None:
        """Saves the model's conversations if possible, and ends its process. It raises only if it is cancelled."""
        instance = self.instances.get(name)
        if not instance:
            return
        with log_bugs(f"saving the conversations of {name}"):
            await self._prompt_cache.save(instance, may_compute=may_compute)
        has_stopped = False
        with log_bugs(f"stopping {name}"):
            await instance.stop()
            has_stopped = True
        if not has_stopped:
            with log_bugs(f"killing {name}"):
                instance.kill()
        del self.instances[name]

    async def save_all(self) -> None:
        await asyncio.gather(*map(self._prompt_cache.save, self.instances.values()))

    async def _load(self, name: str, on_spawned: Callable[[], None]) -> Instance:
        instance = await self._engine.start(name)
        self.instances[name] = instance
        await instance.wait_until_spawned()
        on_spawned()
        async with self._prompt_cache.loading(instance):
            await self._timed(lambda: instance.wait_until_loaded(self._engine.models.server.load_timeout))
            trouble = await self._guard.why_not_on_its_card(instance.spec, instance.pids())
            if trouble:
                raise LlamasupError(trouble)
        return instance

    async def _timed(self, wait: Callable[[], Awaitable[_Result]]) -> _Result:
        """Awaits `wait`, and begins it again whenever the server's timeouts change."""
        while True:
            with suppress(_TimeoutsChanged), Interruptible(self._timed_waits):
                return await wait()
