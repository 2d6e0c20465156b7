"""Keeps a circuit breaker for each target that is in a pool, and probes the targets whose breakers are open."""

import asyncio
import logging
import time

from llamasup.backends.base import Trouble
from llamasup.config.endpoints import Endpoint
from llamasup.config.schema import UrlServer
from llamasup.config.target import Target
from llamasup.fleet.fleet import Fleet
from llamasup.history.history import Became, Topic
from llamasup.policy.attempts import RULES, Fault
from llamasup.policy.breaker import Breaker
from llamasup.system.tasks import Tasks, log_bugs


class Breakers:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._breakers: dict[Target, Breaker] = {}
        self._probes: dict[Target, asyncio.Task[None]] = {}
        self._tasks = Tasks()
        self._urls: dict[str, str] = {}  # of each `url` server

    def on_reloaded(self) -> None:
        """Forgets the failures of each server whose `url` has changed, and ends the probes of its old address."""
        servers = self._fleet.settings.config.servers
        urls = {name: server.url for name, server in servers.items() if isinstance(server, UrlServer)}
        moved = [target for target in self._breakers if urls.get(target.server) != self._urls.get(target.server)]
        self._urls = urls
        for target in moved:
            if self._breakers.pop(target).is_open:
                self._close_before_its_probe(target)

    async def stop(self) -> None:
        await self._tasks.cancel()

    def of(self, target: Target) -> Breaker | None:
        """Returns the target's breaker, or None if it has none. A target gets one at its first failure that counts."""
        return self._breakers.get(target)

    def open_ones(self) -> dict[str, str]:
        """Returns the reason for each target whose breaker is open."""
        now = time.monotonic()
        return {str(target): str(breaker.why(now)) for target, breaker in self._breakers.items() if breaker.is_open}

    def on_answer(self, target: Target, asked_at: float) -> None:
        breaker = self._breakers.get(target)
        if not breaker:
            return
        was_open = breaker.is_open
        breaker.on_answer(asked_at)
        if was_open and not breaker.is_open:
            self._close_before_its_probe(target)

    def on_failure(self, target: Target, fault: Fault, cause: str, endpoint: Endpoint) -> None:
        # Only targets in a pool get a breaker. Requests for other targets have no alternative, and clients could create
        # any number of breakers by making up model names.
        if not RULES[fault].counts_on_breaker or target not in self._fleet.settings.pooled_targets:
            return
        backend = self._fleet.backends[target.server]
        if fault is Fault.KEY_LACKS_MODEL and backend.may_have_key_for(target):  # the other keys may well serve it
            return
        backoff = backend.rules.backoff
        breaker = self._breakers.setdefault(target, Breaker(backoff))
        breaker.backoff = backoff  # a reload may have changed the backoff
        was_open = breaker.is_open
        now = time.monotonic()
        breaker.on_failure(cause, now, is_silent=fault is Fault.DEAD_AIR)
        if breaker.is_open and not was_open:
            self._fleet.history.record(Topic.BREAKER, target, Became.OPEN, str(breaker.why(now)), logging.WARNING)
            self._probes[target] = self._tasks.start(self._probe_until_closed(target, breaker, endpoint))

    async def _probe_until_closed(self, target: Target, breaker: Breaker, endpoint: Endpoint) -> None:
        while breaker.is_open:
            await asyncio.sleep(breaker.probe_at - time.monotonic())
            # If the probe raises because of a bug, it counts as passed. Real requests then test the target.
            trouble = None
            with log_bugs(f"probing {target}"):
                trouble = await self._probe(target, endpoint)
            if trouble:
                breaker.on_probe(trouble.text, time.monotonic(), is_silent=trouble.is_silent)
            else:
                breaker.on_probe(None, time.monotonic())
        del self._probes[target]
        self._on_closed(target)

    async def _probe(self, target: Target, endpoint: Endpoint) -> Trouble | None:
        """Probes `target`, and returns what went wrong, or None if the probe succeeded.

        A target that is in maintenance or no longer in a pool is not probed, and counts as having passed.
        """
        fleet = self._fleet
        if target not in fleet.settings.pooled_targets or fleet.is_in_maintenance(target):
            return None
        return await fleet.backends[target.server].probe(target, endpoint, time.monotonic())

    def _close_before_its_probe(self, target: Target) -> None:
        self._probes.pop(target).cancel()
        self._on_closed(target)

    def _on_closed(self, target: Target) -> None:
        self._fleet.history.record(Topic.BREAKER, target, Became.CLOSED, "breaker closed")
        self._fleet.changes.notify()
