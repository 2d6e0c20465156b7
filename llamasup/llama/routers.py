"""Keeps one usable router for a server, and knows when the server as a whole is down."""

import asyncio
import logging
import time
from collections.abc import Callable
from pathlib import Path

import aiohttp

from llamasup.history.history import History
from llamasup.llama.router import Router, RouterError
from llamasup.policy.reason import backoff_seconds
from llamasup.supervisor._guard import Guard
from llamasup.system.tasks import Changes

LONGEST_BACKOFF = 30
_SETTLED_SECONDS = 5  # a router that lived this long was not failing at its start
_QUICK_DEATHS_ALLOWED = 3


class Routers:
    def __init__(
        self, guard: Guard, folder: Path, http: aiohttp.ClientSession, history: History, on_change: Callable[[], None]
    ) -> None:
        self.current: Router | None = None
        self.down: str | None = None
        self._guard, self._folder, self._http, self._history, self._on_change = guard, folder, http, history, on_change
        self._alive: set[Router] = set()
        self._changes = Changes()
        self._wanted = asyncio.Event()

    async def ready(self) -> Router:
        while not (self.current and self.current.is_usable):
            if self.down:
                raise RouterError(self.down)
            await self._changes.wait()
        return self.current

    def replace(self) -> None:
        """Starts afresh, with the guard's catalog and another look at the devices."""
        if self.current:
            self.current.retire()
        self.down = None
        self._wanted.set()

    async def keep_running(self) -> None:
        failures = 0
        try:
            while True:
                self._wanted.clear()
                started, trouble = time.monotonic(), await self._start()
                if not trouble and self.current:
                    self._set_down(None)
                    trouble = await self._wait_for_end(self.current)
                    failures = failures + 1 if trouble and time.monotonic() - started < _SETTLED_SECONDS else 0
                    if failures <= _QUICK_DEATHS_ALLOWED:
                        continue
                else:
                    failures += 1
                self._set_down(trouble)
                await _either(self._wanted, seconds=backoff_seconds(failures, 0.5, LONGEST_BACKOFF))
        finally:
            for router in self._alive:
                router.group.kill()
            await asyncio.gather(*(router.group.ended for router in self._alive))

    async def _start(self) -> str | None:
        self.current = None
        if trouble := await asyncio.to_thread(self._guard.find_devices):
            return trouble
        try:
            router = Router(self._guard.catalog, self._folder, self._http)
        except OSError as error:
            return f"cannot start the router: {error}"
        self._alive.add(router)
        router.group.ended.add_done_callback(lambda _: self._alive.discard(router))
        try:
            await router.wait_until_ready()
        except RouterError as error:
            router.retire()
            return str(error)
        if router.catalog is not self._guard.catalog:
            router.retire()
        self.current = router
        return None

    async def _wait_for_end(self, router: Router) -> str | None:
        await _either(router.group.leader.exited, router.retired, self._wanted)
        if router.retired.is_set() or self._wanted.is_set():
            router.retire()
            return None
        trouble = f"the router died (exit status {await asyncio.shield(router.group.ended)})"
        self._history.record("server", router.catalog.server_name, "restarting", trouble, logging.WARNING)
        return trouble

    def _set_down(self, trouble: str | None) -> None:
        if trouble != self.down:
            state, level = ("down", logging.ERROR) if trouble else ("up", logging.INFO)
            self._history.record("server", self._guard.catalog.server_name, state, trouble or "up again", level)
        self.down = trouble
        self._changes.notify()
        self._on_change()


async def _either(*events: asyncio.Event, seconds: float | None = None) -> None:
    waits = [asyncio.create_task(event.wait()) for event in events]
    try:
        await asyncio.wait(waits, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()
