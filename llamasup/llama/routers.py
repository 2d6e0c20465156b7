"""Keeps one usable router for a server, and knows when the server as a whole is down."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import aiohttp

from llamasup.history.history import Became, History, Topic
from llamasup.llama.catalog import Catalog
from llamasup.llama.router import Router, RouterError
from llamasup.policy.restarts import Restarts
from llamasup.system.tasks import ChangeSignal

log = logging.getLogger(__name__)

CheckDevices = Callable[[], Awaitable[str | None]]


class Routers:
    def __init__(self, catalog: Catalog, folder: Path, http: aiohttp.ClientSession, history: History) -> None:
        self.catalog = catalog  # the catalog that the next router starts with
        self.current: Router | None = None
        self.down: str | None = None
        self._folder = folder
        self._http = http
        self._history = history
        self._recorded_down: str | None = None
        self._alive: set[Router] = set()  # the current one, and the retired ones that still have children
        self._why_resting: str | None = None
        self._is_at_rest = False
        self._changes = ChangeSignal()
        self._replacement_wanted = asyncio.Event()

    @property
    def links_in_use(self) -> set[Path]:
        """Holds the links of the scoped cache that a running child may still read."""
        models = (router.catalog.models[name] for router in self._alive for name in router.tenants)
        return {link for model in models for link in model.weights.links}

    async def ready(self) -> Router:
        """Returns the current router once it is usable, or raises RouterError if the server is down."""
        while not (self.current and self.current.is_usable):
            if self.down:
                raise RouterError(self.down)
            await self._changes.wait()
        return self.current

    def replace(self) -> None:
        """Retires the current router, and makes `keep_running` start a fresh one at once.

        No fresh router is started while `rest` keeps the server without one.
        """
        if self.current:
            self.current.retire()
        self.down = None
        self._replacement_wanted.set()

    def rest(self, why: str | None) -> None:
        """Retires the server's router and starts no new one, until this is called again with `why` set to None.

        Meanwhile the server counts as down, with `why` as the reason. The router must go because even an idle router
        may hold a GPU.
        """
        if why != self._why_resting:
            self._why_resting = why
            self.replace()

    async def wait_until_at_rest(self) -> None:
        while not self._is_at_rest:
            await self._changes.wait()
        await asyncio.shield(asyncio.gather(*(router.group.ended for router in self._alive)))

    async def keep_running(self, check_devices: CheckDevices, on_change: Callable[[], None]) -> None:
        """Starts a router, and a new one whenever the current one ends. When it is cancelled, it kills all routers."""
        restarts = Restarts()
        try:
            while True:
                self._replacement_wanted.clear()
                if self._why_resting:
                    await self._rest(on_change)
                    continue
                started = time.monotonic()
                trouble = await self._start(check_devices)
                if self.current:
                    self._set_down(None, on_change)
                    trouble = await self._wait_for_end(self.current)
                    pause = restarts.on_died(time.monotonic() - started) if trouble else restarts.on_replaced()
                else:
                    pause = restarts.on_failed_to_start()
                if pause:
                    self._set_down(trouble, on_change)
                    await _first_of(self._replacement_wanted, seconds=pause)
        finally:
            for router in self._alive:
                router.group.kill()
            await asyncio.gather(*(router.group.ended for router in self._alive))

    async def _rest(self, on_change: Callable[[], None]) -> None:
        self.current = None
        self.down = self._why_resting
        self._is_at_rest = True
        self._changes.notify()
        on_change()
        await self._replacement_wanted.wait()
        self._is_at_rest = False

    async def _start(self, check_devices: CheckDevices) -> str | None:
        """Starts a fresh router and makes it the current one. It returns None on success, or else what went wrong."""
        self.current = None
        try:
            trouble = await check_devices()
            if not trouble:
                self.current = await self._new_router()
        except RouterError as error:
            return str(error)
        except OSError as error:
            return f"cannot start the router: {error}"
        except Exception:
            log.exception("%s: starting its router failed; this is a bug", self.catalog.server_name)
            return "llamasup failed to start the router; see its log"
        return trouble

    async def _new_router(self, *, is_second_try: bool = False) -> Router:
        """Starts a router and returns it once it is ready.

        If it exits at once, a second one tries another port. The port may have been taken, and on a busy machine build
        9222 often exits before it has said so.
        """
        router = Router(self.catalog, self._folder, self._http)
        self._alive.add(router)
        router.group.ended.add_done_callback(lambda _: self._alive.discard(router))
        try:
            await router.wait_until_ready()
        except Exception:
            has_exited = router.group.leader.exited.is_set()
            router.retire()
            if is_second_try or not has_exited:
                raise
            return await self._new_router(is_second_try=True)
        if router.catalog is not self.catalog:  # a reload came while it started
            router.retire()
        return router

    async def _wait_for_end(self, router: Router) -> str | None:
        """Waits until the router is no longer usable. It returns the reason if the router died, and otherwise None."""
        await _first_of(router.group.leader.exited, router.retired, self._replacement_wanted)
        if router.retired.is_set() or self._replacement_wanted.is_set():
            router.retire()
            return None
        trouble = f"the router died (exit status {await asyncio.shield(router.group.ended)})"
        self._history.record(Topic.SERVER, self.catalog.server_name, Became.RESTARTING, trouble, logging.WARNING)
        return trouble

    def _set_down(self, trouble: str | None, on_change: Callable[[], None]) -> None:
        """Marks the server as down because of `trouble`, or as up if `trouble` is None.

        If that differs from the last recorded state, it is recorded in the history.
        """
        if trouble and trouble != self._recorded_down:
            self._history.record(Topic.SERVER, self.catalog.server_name, Became.DOWN, trouble, logging.ERROR)
        elif self._recorded_down and not trouble:
            self._history.record(Topic.SERVER, self.catalog.server_name, Became.UP, "up again")
        self._recorded_down = trouble
        self.down = trouble
        self._changes.notify()
        on_change()


async def _first_of(*events: asyncio.Event, seconds: float | None = None) -> None:
    """Returns once any of the events is set, or the time has passed."""
    waits = [asyncio.create_task(event.wait()) for event in events]
    try:
        await asyncio.wait(waits, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()
