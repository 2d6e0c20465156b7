"""Finds out what the scheduler needs to know about a shared cache: how large prompts are, and what still runs."""

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import chain, repeat

from llamasup.config.routes import SLOTLESS_PATHS
from llamasup.llama.catalog import Model
from llamasup.llama.child import Child
from llamasup.llama.counting import Counted, count_prompt
from llamasup.llama.prompts import demand_of, demand_of_upload
from llamasup.policy.demand import Demand
from llamasup.policy.swap_state import Action
from llamasup.policy.swaps import Scheduler
from llamasup.policy.waiting import Ticket
from llamasup.protocol.body import JSON
from llamasup.protocol.call import Call
from llamasup.system.tasks import Tasks

COUNT_SECONDS = 30
REPORTED_EVERY_TOKENS = 32
# A stream stops at once, and a plain request within a second. Build 9222 notices only in a second in which it answers
# nobody, so the later looks are further apart, and out of step with the watchdog's.
_FIRST_LOOKS_SECONDS = (0.05, 1.2)
_LATER_LOOKS_SECONDS = 2.3


@dataclass(eq=False, slots=True)
class CallDemand(Demand):
    """Keeps the request, since its prompt may have to be counted later, even after its client has left."""

    path: str = ""
    body: bytes = b""


def demand_for(model: Model, call: Call) -> Demand | None:
    """Returns nothing for a request that takes no part of a shared cache."""
    if call.path in SLOTLESS_PATHS or not model.shares_context or model.context.slots == 1:
        return None
    body = call.body.raw
    if call.body.content_type != JSON:
        return demand_of_upload(body)
    known = demand_of(call.path, body, model.context.slots, takes_media=model.takes_media)
    return CallDemand(known.prompt_tokens, known.answer_limit, known.sequences, path=call.path, body=body)


class Progress:
    """Follows one answer, for the child's watchdog and for the books of its cache. An event is about one token."""

    def __init__(self, child: Child, ticket: Ticket, report: Callable[[Ticket, int], None]) -> None:
        self._child = child
        self._ticket = ticket
        self._report = report
        self._tokens = 0
        self._reported = 0

    def on_output(self, events: int) -> None:
        if self._ticket.needs_slot:  # other routes are answered even while decoding is stuck
            self._child.on_output()
        self._tokens += events
        if self._ticket.demand and self._tokens >= self._reported + REPORTED_EVERY_TOKENS:
            self._reported = self._tokens
            self._report(self._ticket, self._tokens)


class CacheProbes:
    """Carries out the scheduler's `Count` and `WatchSlots`, and passes what it then decides to `apply`."""

    def __init__(
        self, scheduler: Scheduler, children: Mapping[str, Child], tasks: Tasks, apply: Callable[[list[Action]], None]
    ) -> None:
        self._scheduler = scheduler
        self._children = children
        self._tasks = tasks
        self._apply = apply
        self._watching: dict[str, asyncio.Task[None]] = {}

    def count(self, ticket: Ticket) -> None:
        self._tasks.start(self._count(self._children[ticket.model], ticket))

    def watch_slots(self, model: str) -> None:
        if earlier := self._watching.get(model):
            earlier.cancel()
        child = self._children[model]
        self._watching[model] = self._tasks.start(self._watch_slots(child, child.requests))

    async def _count(self, child: Child, ticket: Ticket) -> None:
        demand = ticket.demand
        assert isinstance(demand, CallDemand)
        counted: Counted | None = None

        async def ask() -> None:
            nonlocal counted
            counted = await count_prompt(child, demand.path, demand.body)

        await child.within(COUNT_SECONDS, ask())
        tokens, is_exact = counted or (None, False)
        self._apply(self._scheduler.on_counted(ticket, tokens, time.monotonic(), is_exact=is_exact))

    async def _watch_slots(self, child: Child, requests_before: int) -> None:
        name = child.model.name
        resident = self._scheduler.residents[name]
        for seconds in chain(_FIRST_LOOKS_SECONDS, repeat(_LATER_LOOKS_SECONDS)):
            await asyncio.sleep(seconds)
            ours_before = resident.slots_in_use
            busy = await _busy_slots(child)
            if self._children.get(name) is not child:
                return
            # A lease holds no slot while it is being tokenized, nor while llama.cpp defers it for want of one. An
            # abandoned request would then be taken for that lease.
            is_certain = child.requests == requests_before and ours_before < child.slots
            requests_before = child.requests
            if busy is not None and (is_certain or not busy):
                abandoned = busy - min(ours_before, resident.slots_in_use)
                self._apply(self._scheduler.on_slots_seen(name, abandoned, time.monotonic()))
            if not (resident.cache and resident.cache.has_abandoned):
                return


async def _busy_slots(child: Child) -> int | None:
    """Returns nothing while the child cannot say."""
    if child.frozen.is_running:
        return None
    if await child.is_asleep():
        return 0
    slots = await child.get("/slots", COUNT_SECONDS)
    return None if slots is None else sum(1 for slot in slots if slot["is_processing"])
