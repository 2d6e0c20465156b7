"""Carries out the scheduler's decisions for one server: loads, watches, freezes and unloads its children."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import assert_never

import aiohttp

from llamasup.config.loader import Settings
from llamasup.config.units import show_duration
from llamasup.errors import Code, LlamasupError, Refusal
from llamasup.history.history import History
from llamasup.llama.catalog import Catalog, Model
from llamasup.llama.child import Child, ChildError, context_in
from llamasup.llama.router import RouterError
from llamasup.llama.routers import Routers
from llamasup.policy.pause import MANUAL, must_freeze
from llamasup.policy.reason import Reason
from llamasup.policy.stopwatch import Stopwatch
from llamasup.policy.swap_state import (
    Action,
    Count,
    Grant,
    Load,
    Phase,
    PutBack,
    Refuse,
    SwapRules,
    Unload,
    Vet,
    WatchSlots,
)
from llamasup.policy.swaps import Scheduler
from llamasup.policy.waiting import Ticket
from llamasup.supervisor._cache_probes import CacheProbes
from llamasup.supervisor._guard import Guard, Tenants
from llamasup.supervisor._prompt_cache import Warmth
from llamasup.supervisor._read_ahead import ReadAhead
from llamasup.supervisor.measurements import Measurements
from llamasup.supervisor.pauser import Pauser
from llamasup.supervisor.saved_slots import Store
from llamasup.system.interrupt import Interruptible
from llamasup.system.tasks import Alarm, Changes, Tasks
from llamasup.system.timers import Timers


@dataclass
class Services:
    """What all the servers of one daemon share."""

    http: aiohttp.ClientSession
    history: History
    pauser: Pauser
    measurements: Measurements
    changes: Changes
    saved_slots: Store
    models_in_ram: Callable[[], list[Model]]
    children_in_ram: Callable[[], list[Child]]  # those that use no GPU at all
    timers: Timers = field(default_factory=Timers)


@dataclass(slots=True)
class Claim:
    """The waiting end of a ticket."""

    scope: Interruptible
    outcome: Child | Refusal | None = None
    decided: asyncio.Event = field(default_factory=asyncio.Event)


class WasPutBack(Exception):
    pass


class Controller:
    def __init__(self, catalog: Catalog, settings: Settings, services: Services) -> None:
        self.name = catalog.server_name
        self.catalog = catalog
        self.scheduler = Scheduler(_rules(catalog, settings))
        self.guard = Guard(catalog, services.measurements)
        run_folder = settings.config.state_dir / "run"
        self.routers = Routers(self.guard, run_folder, services.http, services.history, services.changes.notify)
        self.warmth = Warmth(self.guard, services.saved_slots, services.history)
        self.children: dict[str, Child] = {}
        self.last_props: dict[str, dict[str, object]] = {}  # by fingerprint
        self.last_listed: dict[str, dict[str, object]] = {}  # a child's entry in a model list, by fingerprint
        self.build_warning: str | None = None
        self.swapping, self.paused = Stopwatch(), Stopwatch()
        self._services = services
        self._read_ahead = ReadAhead(self.name, services.history, services.models_in_ram)
        self._claims: dict[Ticket, Claim] = {}
        self._keepers: dict[str, asyncio.Task[None]] = {}
        self._tasks = Tasks()
        self._cache_probes = CacheProbes(self.scheduler, self.children, self._tasks, self._apply)
        self._alarm = Alarm(lambda: self._apply(self.scheduler.on_tick(time.monotonic())))
        self._hold: str | None = None
        self._background = 0
        self._is_stopped = False

    async def start(self) -> None:
        self._tasks.start(self.routers.keep_running())
        self._services.pauser.servers.append(self)
        self.on_hold(self._services.pauser.hold)
        await self.settled()

    async def settled(self) -> None:
        """Returns once the router is ready, or the server is down and says why."""
        with suppress(RouterError):
            await self.routers.ready()

    async def stop(self) -> None:
        self._is_stopped = True
        self._services.pauser.servers.remove(self)
        self._read_ahead.follow(None)
        await asyncio.gather(*map(self.warmth.save, self.children.values()))
        await asyncio.gather(self._tasks.cancel(), self.warmth.close())
        await asyncio.gather(*(child.process.exits_within(5) for child in self.children.values() if child.process))

    def adopt(self, catalog: Catalog, settings: Settings) -> None:
        """A model whose preset is unchanged stays loaded. The others drain, and load afresh for whoever waits."""
        before, self.catalog = self.catalog, catalog
        self.scheduler.rules = _rules(catalog, settings)
        self.guard.adopt(catalog)
        self.warmth.on_reload()
        for fingerprint in self.last_props.keys() - catalog.fingerprints.values():
            del self.last_props[fingerprint]
            del self.last_listed[fingerprint]
        self.scheduler.failures.clear()
        if (before.fingerprints, before.server) != (catalog.fingerprints, catalog.server) or self.routers.down:
            self.routers.replace()
        self._let_go_of_changed(before)

    def close(self) -> None:
        """The server has left the config: it finishes its answers, and takes no more."""
        before, self.catalog = self.catalog, replace(self.catalog, models={})
        self._let_go_of_changed(before)

    def enqueue(self, ticket: Ticket, claim: Claim) -> None:
        self._claims[ticket] = claim
        self._count_background(ticket, 1)
        if ticket.model in self.catalog.available:
            self._apply(self.scheduler.on_request(ticket, time.monotonic()))
        else:
            self._decide(ticket, self._taken_out(ticket.model))

    def leave(self, ticket: Ticket, *, answered: bool, answer_tokens: int | None = None) -> None:
        """Once for each `enqueue`, whatever became of the ticket."""
        outcome, now = self._claims.pop(ticket).outcome, time.monotonic()
        self._count_background(ticket, -1)
        if isinstance(outcome, Child):
            outcome.in_flight -= 1
            self._apply(self.scheduler.on_release(ticket, now, answered=answered, answer_tokens=answer_tokens))
        elif outcome is None:
            self._apply(self.scheduler.on_cancel(ticket, now))

    def on_written(self, ticket: Ticket, tokens: int) -> None:
        if actions := self.scheduler.on_written(ticket, tokens, time.monotonic()):
            self._apply(actions)

    def retire(self, model: str, reason: Reason) -> None:
        self._apply(self.scheduler.on_retire(model, reason, time.monotonic()))

    def condemn(self, child: Child, why: str) -> None:
        """Ends a child that has died, or cannot work any more."""
        name = child.model.name
        if self.children.get(name) is child:
            self._fail(name, f"{self.name}/{name} stopped working: {why}")

    def context_length(self, model: Model) -> int | None:
        """As it was last seen in a child, or else as the preset implies."""
        return context_in(self.last_props.get(model.fingerprint, {})) or model.context_length

    def why_kept_out(self, model: str) -> Reason | None:
        """If background work waits for this model because another is in interactive use."""
        waiters = (ticket for ticket in self.scheduler.waiting.heads(model) if not ticket.interactive)
        reasons = (self.scheduler.why(ticket, time.monotonic()) for ticket in waiters)
        return next((reason for reason in reasons if reason.code == "interactive_first"), None)

    @property
    def is_idle(self) -> bool:
        return not self._claims

    @property
    def tenants(self) -> Tenants:
        """Are the models in this server's own memory."""
        return self._tenants(are_off_device=False)

    def _tenants(self, *, are_off_device: bool) -> Tenants:
        residents = self.scheduler.residents
        return {
            name: (child.process.pid, residents[name].need_bytes)
            for name, child in self.children.items()
            if child.process and residents[name].is_off_device == are_off_device
        }

    def _neighbours_of(self, model: Model) -> list[int]:
        """Returns the pids of other servers' models in RAM, except those whose weights this one would share."""
        others = [child for child in self._services.children_in_ram() if child not in self.children.values()]
        files = set(model.weights.files)
        return [child.process.pid for child in others if child.process and files.isdisjoint(child.model.weights.files)]

    @property
    def has_background_cpu_work(self) -> bool:
        return self._background > 0 and self.catalog.server.device == "cpu"

    def on_hold(self, hold: str | None) -> None:
        """A GPU server's background work is held only by hand, and never frozen."""
        hold = hold if self.catalog.server.device == "cpu" or hold == MANUAL else None
        if hold != self._hold:
            self._hold, now = hold, time.monotonic()
            self.paused.set(bool(hold), now)
            self._apply(self.scheduler.on_hold(bool(hold), now))

    async def wait_until_frozen(self) -> None:
        for child in list(self.children.values()):
            await child.wait_until_frozen()

    def _let_go_of_changed(self, before: Catalog) -> None:
        for name, fingerprint in before.fingerprints.items():
            if name not in self.catalog.available:
                reason = Reason(Code.MODEL_NOT_FOUND, self._taken_out(name).message)
                self._apply(self.scheduler.on_denied(name, reason, time.monotonic()))
            if self.catalog.fingerprints.get(name) != fingerprint:
                self.retire(name, Reason("reload", "its preset changed"))
        self._apply(self.scheduler.on_tick(time.monotonic()))

    def _taken_out(self, name: str) -> Refusal:
        return Refusal(Code.MODEL_NOT_FOUND, f"{self.name}/{name} was taken out by a reload.")

    def _count_background(self, ticket: Ticket, step: int) -> None:
        if not ticket.interactive:
            self._background += step
            if self._background == max(step, 0):  # the first came, or the last left
                self._services.pauser.review_soon()

    def _apply(self, actions: list[Action]) -> None:
        if self._is_stopped:
            return
        for action in actions:
            self._carry_out(action)
        residents = self.scheduler.residents
        self.swapping.set(any(resident.phase is not Phase.LOADED for resident in residents.values()), time.monotonic())
        for name, child in self.children.items():
            is_cpu = self.catalog.server.device == "cpu"
            if self._hold and is_cpu and must_freeze(self._hold, residents[name], self.scheduler.waiting.heads()):
                child.freeze()
            else:
                child.thaw()
        reads_ahead = self.scheduler.next_up and self._services.saved_slots.settings.read_ahead
        self._read_ahead.follow(self.catalog.available.get(self.scheduler.next_up or "") if reads_ahead else None)
        self._alarm.set(self.scheduler.wake_at)
        self._services.changes.notify()

    def _carry_out(self, action: Action) -> None:
        match action:
            case Grant(ticket):
                child = self.children[ticket.model]
                child.in_flight += 1
                child.requests += 1
                self._decide(ticket, child)
            case Refuse(ticket, reason):
                self._decide(ticket, Refusal(Code(reason.code), reason.text))
            case PutBack(ticket):
                self._claims[ticket].scope.interrupt(WasPutBack())
            case Count(ticket):
                self._cache_probes.count(ticket)
            case WatchSlots(model):
                self._cache_probes.watch_slots(model)
            case Vet(model):
                self._tasks.start(self._vet(model))
            case Load(model):
                self._keepers[model] = self._tasks.start(self._keep(model))
            case Unload(model, reason):
                keeper = self._keepers.pop(model)
                keeper.cancel()
                self._tasks.start(self._unload(model, reason, keeper))
            case _:
                assert_never(action)

    def _decide(self, ticket: Ticket, outcome: Child | Refusal) -> None:
        claim = self._claims[ticket]
        claim.outcome = outcome
        claim.decided.set()

    def _model(self, name: str) -> Model:
        if name not in self.catalog.available:
            raise self._taken_out(name)
        return self.catalog.available[name]

    async def _vet(self, name: str) -> None:
        try:
            await self.routers.ready()
            model = self._model(name)
            tenants = self._tenants(are_off_device=self.guard.is_off_device(model))
            clearance = await self.guard.clear(model, tenants, self._neighbours_of(model))
        except Refusal as refusal:
            denial = Reason(refusal.code, refusal.message)
        except (LlamasupError, OSError) as error:
            if isinstance(error, OSError):
                self.routers.replace()
            denial = Reason(Code.NO_TARGET, f"{self.name} is down: {error}")
        else:
            self._apply(self.scheduler.on_cleared(name, clearance, time.monotonic()))
            return
        self._apply(self.scheduler.on_denied(name, denial, time.monotonic()))

    async def _keep(self, name: str) -> None:
        """A model's life, from its load until it fails or is cancelled for its unload."""
        started = time.monotonic()
        self._record(name, "loading", "loading")
        try:
            child = await self._load(name)
        except (LlamasupError, OSError) as error:
            self._fail(name, f"{self.name}/{name} failed to load: {error}")
            return
        assert child.process
        self.last_props[child.model.fingerprint] = child.props
        self.last_listed[child.model.fingerprint] = child.listed
        took = show_duration(time.monotonic() - started)
        self._record(name, "loaded", f"loaded in {took}: {child.slots} slots, context {child.context_length}")
        self._apply(self.scheduler.on_loaded(name, child.slots, time.monotonic(), child.shared_cache))
        with suppress(OSError):
            await asyncio.to_thread(self.guard.measure, child.model, child.process.pid)
        self.condemn(child, await child.watch(self.catalog.server.stall_timeout))

    async def _load(self, name: str) -> Child:
        try:
            child = await self._spawn(name)
        except RouterError:  # the router's fault and not the model's, so a fresh one gets a try
            if failed := self.children.get(name):
                await failed.stop()
            child = await self._spawn(name)
        self._apply([])  # which freezes it, if it must be
        async with self.warmth.restoring(child):
            await self._wait_until_loaded(child)
        return child

    async def _wait_until_loaded(self, child: Child) -> None:
        await child.wait_until_loaded(self.catalog.server.load_timeout)
        if not (child.process and self.guard.memory.devices and self.guard.memory.is_cheap_to_read):
            return
        # The kernel may still show a card that llama.cpp can no longer use, and it would then run on the CPU. Listing
        # the devices takes memory on each, so that must wait until --fit has read how much is free.
        if await asyncio.to_thread(self.guard.is_on_its_card, child.model, child.process.pid):
            return
        if trouble := await asyncio.to_thread(self.guard.find_devices):
            raise ChildError(trouble)

    async def _spawn(self, name: str) -> Child:
        router = await self.routers.ready()
        child = self.children[name] = Child(router, self._model(name))
        await child.wait_until_spawned()
        return child

    def _fail(self, name: str, text: str) -> None:
        if self.scheduler.residents[name].phase is not Phase.UNLOADING:
            self._record(name, "failed", text.removeprefix(f"{self.name}/{name} "), logging.ERROR)
            if child := self.children.get(name):
                child.is_condemned = True
            self._apply(self.scheduler.on_failed(name, Reason(Code.LOAD_FAILED, text), time.monotonic()))

    async def _unload(self, name: str, reason: Reason, keeper: asyncio.Task[None]) -> None:
        await asyncio.wait([keeper])
        if child := self.children.get(name):
            await self.warmth.save(child, may_compute=not (self._hold and self.catalog.server.device == "cpu"))
            await child.stop()
            del self.children[name]
            self.guard.on_unloaded()
        self._record(name, "unloaded", "unloaded" if reason.code == Code.LOAD_FAILED else f"unloaded: {reason}")
        self._apply(self.scheduler.on_unloaded(name, time.monotonic()))

    def _record(self, name: str, state: str, text: str, level: int = logging.INFO) -> None:
        self._services.history.record("model", f"{self.name}/{name}", state, text, level)


def _rules(catalog: Catalog, settings: Settings) -> SwapRules:
    server, config = catalog.server, settings.config
    return SwapRules(
        models_max=server.models_max,
        max_wait=server.max_wait,
        idle_unload=server.unload_after,
        patience=config.pause.patience,
        queue_limit=config.limits.queue,
        makes_way=server.device == "cpu",
    )
