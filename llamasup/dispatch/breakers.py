"""Keeps a breaker for each target of a pool, and runs the probes that close them."""

import asyncio
import logging
import time

from llamasup.config.schema import UrlServer
from llamasup.dispatch.routing import is_in_a_pool
from llamasup.fleet.fleet import Fleet
from llamasup.policy.breaker import Breaker
from llamasup.system.tasks import Tasks

OWNED_BACKOFF = (5, 60)


class Breakers:
    def __init__(self, fleet: Fleet) -> None:
        self.by_target: dict[str, Breaker] = {}
        self._fleet = fleet
        self._probes: dict[str, asyncio.Task[None]] = {}
        self._tasks = Tasks()

    async def stop(self) -> None:
        await self._tasks.cancel()

    def open_ones(self) -> dict[str, str]:
        """Each with its reason."""
        now = time.monotonic()
        return {target: str(breaker.why(now)) for target, breaker in self.by_target.items() if breaker.is_open}

    def on_answer(self, target: str, asked_at: float) -> None:
        if breaker := self.by_target.get(target):
            was_open = breaker.is_open
            breaker.on_answer(asked_at)
            if was_open and not breaker.is_open:
                self._probes.pop(target).cancel()
                self._on_closed(target)

    def on_failure(self, target: str, cause: str, path: str) -> None:
        if not self._is_in_a_pool(target):
            return  # there is nowhere else to send its requests, and clients can make up any number of names
        server = self._fleet.settings.config.servers[target.partition("/")[0]]
        breaker = self.by_target.setdefault(target, Breaker(OWNED_BACKOFF))
        breaker.backoff = server.backoff if isinstance(server, UrlServer) else OWNED_BACKOFF
        was_open = breaker.is_open
        breaker.on_failure(cause, time.monotonic())
        if breaker.is_open and not was_open:
            self._fleet.history.record("breaker", target, "open", str(breaker.why(time.monotonic())), logging.WARNING)
            self._probes[target] = self._tasks.start(self._probe_until_closed(target, breaker, path))

    async def _probe_until_closed(self, target: str, breaker: Breaker, path: str) -> None:
        while breaker.is_open:
            await asyncio.sleep(breaker.probe_at - time.monotonic())
            backend = self._fleet.backend(target)
            may_probe = self._is_in_a_pool(target) and not self._fleet.is_in_maintenance(target)
            breaker.on_probe(await backend.probe(target, path) if backend and may_probe else None, time.monotonic())
        del self._probes[target]
        self._on_closed(target)

    def _on_closed(self, target: str) -> None:
        self._fleet.history.record("breaker", target, "closed", "breaker closed")
        self._fleet.changes.notify()

    def _is_in_a_pool(self, target: str) -> bool:
        return is_in_a_pool(self._fleet.settings.config, target)
