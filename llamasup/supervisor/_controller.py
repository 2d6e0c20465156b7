"""Carries out the scheduler's actions for one server, and gives each its answering event, even if its task fails."""

import asyncio
import logging
import time
from collections.abc import Collection
from typing import assert_never

from llamasup.config.loader import Settings
from llamasup.config.target import Target
from llamasup.config.units import show_duration
from llamasup.engine import Engine, Instance, ModelSet, ModelSpec
from llamasup.errors import Code, LlamasupError, Refusal
from llamasup.history.history import Became, Topic
from llamasup.policy import pause
from llamasup.policy.reason import Reason, Why
from llamasup.policy.swap_state import (
    Action,
    Clearance,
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
from llamasup.supervisor._cache_probes import CacheProbes
from llamasup.supervisor._claims import Claims
from llamasup.supervisor._guard import Guard, Occupant
from llamasup.supervisor._loader import Loader
from llamasup.supervisor._prompt_cache import PromptCache
from llamasup.supervisor._read_ahead import ReadAhead
from llamasup.supervisor.host import Host, RamUser
from llamasup.system.tasks import Alarm, Tasks, exit_for_restart, keep_running, log_bugs

LOOK_AT_FILES_SECONDS = 5

_BUG = "llamasup met a bug; see its log"


class Controller:
    def __init__(self, engine: Engine, settings: Settings, host: Host) -> None:
        self.models = engine.models
        self.scheduler = Scheduler(_rules(self.models, settings))
        self.guard = Guard(self.models, host.measurements)
        self.prompt_cache = PromptCache(self.models, host.saved_slots, host.history, self.guard.would_fit)
        self.claims = Claims(self.scheduler, host.pauser, self._apply)
        self._name = self.models.server_name
        self._engine = engine
        self._settings = settings
        self._host = host
        self._tasks = Tasks()
        self._loader = Loader(engine, self.guard, self.prompt_cache)
        self._read_ahead = ReadAhead(self._name, host)
        self._cache_probes = CacheProbes(self.scheduler, self.instances, self._tasks, self._apply)
        self._alarm = Alarm(lambda: self._apply(self.scheduler.on_tick(time.monotonic())))
        self._model_tasks: dict[str, asyncio.Task[None]] = {}
        self._hold: Why | None = None
        self._is_stopped = False
        host.swap_costs.recall(self._name, self.scheduler.turns.timings)

    @property
    def instances(self) -> dict[str, Instance]:
        return self._loader.instances

    def start(self) -> None:
        self._tasks.start(keep_running(self._run_engine))
        self._tasks.start(keep_running(self._keep_looking_at_files))
        self._host.supervisors.append(self)
        self._host.pauser.servers.append(self)
        self.on_hold(self._host.pauser.hold)
        self._apply(self.scheduler.on_tick(time.monotonic()))

    async def stop(self) -> None:
        self._is_stopped = True
        self._host.supervisors.remove(self)
        self._host.pauser.servers.remove(self)
        self._read_ahead.follow(None)
        await self._loader.save_all()
        await asyncio.gather(self._tasks.cancel(), self.prompt_cache.close())
        await asyncio.gather(*(instance.wait_until_gone() for instance in self.instances.values()))

    def adopt(self, models: ModelSet, settings: Settings) -> None:
        """Takes a new set of models. An unchanged one stays loaded; the others drain, and load afresh when wanted."""
        before = self.models
        self._settings = settings
        self.models = models
        self.scheduler.rules = _rules(models, settings)
        self.scheduler.failures.clear()
        self.scheduler.may_guess = True
        self.guard.adopt(models)
        self.prompt_cache.adopt(models)
        for name, fingerprint in before.fingerprints.items():
            if name not in models.available:
                self._apply(self.scheduler.on_denied(name, Reason.of(self._taken_out(name)), time.monotonic()))
            if models.fingerprints.get(name) != fingerprint:
                self.retire(name, Reason(Why.RELOAD, "its preset changed"))
        self._apply(self.scheduler.on_tick(time.monotonic()))

    def available_model(self, name: str) -> ModelSpec:
        """Returns the present version of a model that was available a moment ago, or raises a Refusal."""
        if name not in self.models.available:
            raise self._taken_out(name)
        return self.models.available[name]

    def retire(self, name: str, reason: Reason) -> None:
        self._apply(self.scheduler.on_retire(name, reason, time.monotonic()))

    def on_broken(self, instance: Instance, why: str) -> None:
        """Ends an instance that has died, or cannot work any more."""
        name = instance.spec.name
        if self.instances.get(name) is instance:
            self._fail(name, f"stopped working: {why}")

    def occupants(self, *, are_off_device: bool = False) -> dict[str, Occupant]:
        """Returns the models in the server's own memory, or else those that run from system RAM in spite of its GPU."""
        residents = self.scheduler.residents
        return {
            name: Occupant(instance.pid, residents[name].need_bytes)
            for name, instance in self.instances.items()
            if instance.pid and residents[name].is_off_device == are_off_device
        }

    def ram_users(self) -> list[RamUser]:
        users = []
        for instance in self.instances.values():
            has_a_gpu = self.guard.sizer.uses_a_gpu(instance.spec)
            if instance.spec.keeps_weights_in_ram or not has_a_gpu:
                users.append(RamUser(self._name, instance.pid, instance.spec.files, has_a_gpu))
        return users

    @property
    def may_compute(self) -> bool:
        """Tells whether saving a conversation may make the model compute."""
        return not self._freezing_hold

    @property
    def has_work_that_yields(self) -> bool:
        return self.claims.background_count > 0 and pause.yields_to_sessions(self.models.server.device)

    def on_hold(self, hold: Why | None) -> None:
        hold = pause.hold_for(self.models.server.device, hold)
        if hold != self._hold:
            self._hold = hold
            now = time.monotonic()
            self.claims.paused.set(bool(hold), now)
            self._apply(self.scheduler.on_hold(bool(hold), now))

    async def wait_until_frozen(self) -> None:
        for instance in list(self.instances.values()):
            await instance.wait_until_frozen()

    def _apply(self, actions: list[Action]) -> None:
        """Carries out what the scheduler has decided, and brings all that follows from its state up to date."""
        if self._is_stopped:
            return
        try:
            for action in actions:
                self._carry_out(action)
            self._follow_scheduler()
        except Exception:  # an action that is lost would never be answered
            exit_for_restart(f"carrying out the schedule of {self._name}")

    def _follow_scheduler(self) -> None:
        is_swapping = any(resident.phase is not Phase.LOADED for resident in self.scheduler.residents.values())
        self.claims.swapping.set(is_swapping, time.monotonic())
        self._freeze_or_thaw()
        self._read_ahead.follow(self.models.available.get(self.scheduler.next_up or ""))
        self._alarm.set(self.scheduler.wake_at)
        self._host.changes.notify()

    def _carry_out(self, action: Action) -> None:
        match action:
            case Grant(ticket):
                self.claims.grant(ticket, self.instances[ticket.model])
            case Refuse(ticket, reason):
                self.claims.refuse(ticket, reason.as_refusal())
            case PutBack(ticket, cause):
                self.claims.put_back(ticket, cause)
            case Count(ticket):
                self._cache_probes.count(ticket)
            case WatchSlots(model):
                self._cache_probes.watch_slots(model)
            case Vet(model):
                self._tasks.start(self._vet(model))
            case Load(model):
                self._model_tasks[model] = self._tasks.start(self._run_model(model))
            case Unload(model, reason):
                model_task = self._model_tasks.pop(model)
                model_task.cancel()
                self._tasks.start(self._unload(model, reason, model_task))
            case _:
                assert_never(action)

    @property
    def _freezing_hold(self) -> Why | None:
        return pause.freezing_hold(self.models.server.device, self._hold)

    def _freeze_or_thaw(self) -> None:
        hold = self._freezing_hold
        for name, instance in self.instances.items():
            if hold and pause.must_freeze(
                hold, self.scheduler.residents[name], self.scheduler.waiting.heads(), is_frozen=instance.is_frozen
            ):
                instance.freeze()
            else:
                instance.thaw()

    async def _run_engine(self) -> None:
        await self._engine.run(self.guard.find_devices, self._host.changes.notify)

    async def _keep_looking_at_files(self) -> None:
        """Takes up a finished download, a disk that was mounted late, or replaced weights, with no reload."""
        while True:
            await asyncio.sleep(LOOK_AT_FILES_SECONDS)
            await self._look_at_files(self.models.by_name.keys() - self.scheduler.residents.keys())

    async def _look_at_files(self, names: Collection[str]) -> None:
        """Has the engine look at models that are not resident. One that is keeps serving, whatever its files do."""
        await self._engine.look_at_files(names)
        is_winding_down = not self.models.by_name
        if self._engine.models is not self.models and not is_winding_down:
            self.adopt(self._engine.models, self._settings)

    async def _vet(self, name: str) -> None:
        answer: Clearance | Reason = Reason(Code.NO_TARGET, f"{self._name} cannot load {name}: {_BUG}")
        with log_bugs(f"checking the memory for {name}"):
            answer = await self._clearance_or_denial(name)
        if isinstance(answer, Clearance):
            self._apply(self.scheduler.on_cleared(name, answer, time.monotonic()))
        else:
            self._apply(self.scheduler.on_denied(name, answer, time.monotonic()))

    async def _clearance_or_denial(self, name: str) -> Clearance | Reason:
        try:
            await self._look_at_files([name])
            await self._engine.wait_until_ready()
            model = self.available_model(name)
            occupants = self.occupants(are_off_device=self.guard.sizer.is_off_device(model))
            return await self.guard.clear(model, occupants, self._neighbours_of(model))
        except Refusal as refusal:
            return Reason.of(refusal)
        except LlamasupError as error:
            return Reason(Code.NO_TARGET, f"{self._name} is down: {error}")
        except OSError as error:  # a device is gone
            self._engine.restart()
            return Reason(Code.NO_TARGET, f"{self._name} is down: {error}")

    def _neighbours_of(self, model: ModelSpec) -> list[int]:
        """Returns the pids of other servers' models in RAM, except those whose weights this one would share."""
        others = (user for user in self._host.ram_users() if user.server != self._name and not user.has_a_gpu)
        return [user.pid for user in others if user.pid and set(model.files).isdisjoint(user.files)]

    async def _run_model(self, name: str) -> None:
        """Loads a model and watches it, until it fails or this is cancelled for its unload."""
        failure = f"failed: {_BUG}"
        with log_bugs(f"running {name}"):
            failure = await self._load_and_watch(name)
        self._fail(name, failure)

    async def _load_and_watch(self, name: str) -> str:
        """Returns what went wrong, once something has."""
        started = time.monotonic()
        self._record(name, Became.LOADING, "loading")
        try:
            instance = await self._loader.load(name, on_spawned=self._freeze_or_thaw)
        except (LlamasupError, OSError) as error:
            return f"failed to load: {error}"
        took = show_duration(time.monotonic() - started)
        self._record(
            name, Became.LOADED, f"loaded in {took}: {instance.slots} slots, context {instance.context_length}"
        )
        self._apply(self.scheduler.on_loaded(name, instance.slots, time.monotonic(), instance.shared_cache))
        self._tasks.start(self._host.swap_costs.record(self._name, self.scheduler.turns.timings))
        assert instance.pid
        await self.guard.measure(instance.spec, instance.pid)
        return f"stopped working: {await instance.watch(self.models.server.stall_timeout)}"

    def _fail(self, name: str, failure: str) -> None:
        if self.scheduler.residents[name].phase is Phase.UNLOADING:
            return
        self._record(name, Became.FAILED, failure, logging.ERROR)
        if name in self.instances:
            self.instances[name].mark_failed()
        reason = Reason(Code.LOAD_FAILED, f"{Target(self._name, name)} {failure}")
        self._apply(self.scheduler.on_failed(name, reason, time.monotonic()))

    async def _unload(self, name: str, reason: Reason, model_task: asyncio.Task[None]) -> None:
        await asyncio.wait([model_task])
        await self._loader.unload(name, may_compute=self.may_compute)
        # A failure has been recorded already.
        self._record(name, Became.UNLOADED, "unloaded" if reason.code is Code.LOAD_FAILED else f"unloaded: {reason}")
        self._apply(self.scheduler.on_unloaded(name, time.monotonic()))

    def _taken_out(self, name: str) -> Refusal:
        if name in self.models.by_name:
            why = self.models.by_name[name].unavailable
            return Refusal(Code.LOAD_FAILED, f"{Target(self._name, name)} is unavailable: {why}")
        return Refusal(Code.MODEL_NOT_FOUND, f"{Target(self._name, name)} was taken out by a reload.")

    def _record(self, name: str, state: Became, text: str, level: int = logging.INFO) -> None:
        self._host.history.record(Topic.MODEL, Target(self._name, name), state, text, level)


def _rules(models: ModelSet, settings: Settings) -> SwapRules:
    server = models.server
    idle_load = models.real_names.get(server.idle_load or "")
    return SwapRules(
        models_max=server.models_max,
        max_wait=server.max_wait,
        idle_unload=server.unload_after,
        patience=settings.config.pause.patience,
        queue_limit=settings.config.limits.queue,
        makes_way=pause.yields_to_sessions(server.device),
        idle_load=idle_load if idle_load in models.available and not server.standby_for else None,
    )
