"""Finds out what the scheduler needs to know about a shared cache: how large prompts are, and what still runs."""

import asyncio
import time
from collections.abc import Callable
from itertools import chain, repeat

from llamasup.engine import Instance
from llamasup.engine.models import TokenCount
from llamasup.policy.waiting import Ticket
from llamasup.supervisor.schedule import Schedule
from llamasup.system.tasks import Tasks, log_bugs

COUNT_SECONDS = 30
# After its client has left, a stream stops at once, and a non-streaming request within a second. But build 9222 of
# llama.cpp notices the disconnect only after a second without any response to anyone, and each poll causes a response.
# So the later polls are more than a second apart, and out of step with the watchdog's polls.
_FIRST_LOOKS_SECONDS = (0.05, 1.2)
_LATER_LOOKS_SECONDS = 2.3


class CacheProbes:
    """Carries out the `Count` and `WatchSlots` actions, and reports each result to the scheduler."""

    def __init__(self, schedule: Schedule, instance_of: Callable[[str], Instance | None], tasks: Tasks) -> None:
        self._schedule = schedule
        self._scheduler = schedule.scheduler
        self._instance_of = instance_of
        self._tasks = tasks
        self._watching: dict[str, asyncio.Task[None]] = {}

    def count(self, ticket: Ticket, instance: Instance) -> None:
        self._tasks.start(self._count(instance, ticket))

    def watch_slots(self, model: str, instance: Instance) -> None:
        if model in self._watching:
            self._watching[model].cancel()
        self._watching[model] = self._tasks.start(self._watch_slots(model, instance, instance.requests))

    async def _count(self, instance: Instance, ticket: Ticket) -> None:
        count: TokenCount | None = None

        async def ask() -> None:
            nonlocal count
            assert ticket.demand
            with log_bugs("counting a prompt"):
                count = await instance.count_prompt(ticket.demand)

        await instance.within(COUNT_SECONDS, ask())
        tokens, is_exact = count or (None, False)
        self._schedule.send(self._scheduler.on_counted, ticket, tokens, time.monotonic(), is_exact=is_exact)

    async def _watch_slots(self, name: str, instance: Instance, requests_before: int) -> None:
        """Tells the scheduler how many abandoned requests the instance still works on, until there are none."""
        resident = self._scheduler.residents[name]
        for seconds in chain(_FIRST_LOOKS_SECONDS, repeat(_LATER_LOOKS_SECONDS)):
            await asyncio.sleep(seconds)
            ours_before = resident.slots_in_use
            # If the read fails through a bug, assume that no slot is busy. Otherwise the tokens of the abandoned
            # requests would stay reserved for ever.
            busy: int | None = 0
            with log_bugs("reading the slots"):
                busy = await instance.busy_slots()
            if self._instance_of(name) is not instance:
                return
            # A leased request occupies no slot while it is being tokenized, or while the engine defers it because no
            # slot is free. A slot that is busy with an abandoned request would then be mistaken for that lease's slot.
            is_certain = instance.requests == requests_before and ours_before < instance.slots
            requests_before = instance.requests
            if busy is not None and (is_certain or not busy):
                abandoned = busy - min(ours_before, resident.slots_in_use)
                self._schedule.send(self._scheduler.on_slots_seen, name, abandoned, time.monotonic())
            if not (resident.cache and resident.cache.has_abandoned):
                return
