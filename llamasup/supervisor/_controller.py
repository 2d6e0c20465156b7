"""Carries out the scheduler's actions for one server, and always reports their outcome, even if a task fails."""

import asyncio
import logging
import time
from collections.abc import Collection
from pathlib import Path
from typing import assert_never

from llamasup.config.loader import Settings
from llamasup.config.target import Target
from llamasup.config.units import show_duration
from llamasup.engine import Engine, Instance
from llamasup.engine.models import ModelSet, ModelSpec
from llamasup.errors import Code, LlamasupError, Refusal
from llamasup.history.history import Became, Topic
from llamasup.policy import pause
from llamasup.policy.ledger import Need, used_bytes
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
    Resident,
    Seat,
    Server,
    SwapRules,
    Unload,
    Vet,
    WatchSlots,
)
from llamasup.supervisor._cache_probes import CacheProbes
from llamasup.supervisor._claims import Claims
from llamasup.supervisor._file_checks import FileChecks
from llamasup.supervisor._guard import Guard
from llamasup.supervisor._loader import Loader
from llamasup.supervisor._prompt_cache import PromptCache
from llamasup.supervisor._read_ahead import ReadAhead
from llamasup.supervisor._vacating import Vacating
from llamasup.supervisor.host import Occupant, OwnHost
from llamasup.supervisor.schedule import target_of
from llamasup.supervisor.sizer import KeptModel
from llamasup.system.tasks import Tasks, keep_running, log_bugs

log = logging.getLogger(__name__)

LOOK_AT_FILES_SECONDS = 5
MEASURE_SECONDS = 1

_BUG = "llamasup met a bug; see its log"


class Controller:
    """Carries out the scheduler's actions for one server.

    Its methods take a bare model name. The scheduler uses `server/model`, which `key` builds.
    """

    def __init__(self, engine: Engine, settings: Settings, host: OwnHost) -> None:
        self.models = engine.models
        self.scheduler = host.schedule.scheduler
        self.server = Server(SwapRules())
        self.guard = Guard(self.models, host, self._on_judged)
        self.prompt_cache = PromptCache(self.models, host.saved_slots, host.history, self._would_fit)
        self._send = host.schedule.send
        self.claims = Claims(host.schedule, host.pauser)
        self._name = self.models.server_name
        self._prefix = ""  # the `server/` part of its models' keys, set when it joins the schedule
        self._engine = engine
        self._settings = settings
        self._host = host
        self._tasks = Tasks()
        self._loader = Loader(engine, self.guard, self.prompt_cache)
        self._read_ahead = ReadAhead(self._name, host)
        self._cache_probes = CacheProbes(host.schedule, self._instance_of, self._tasks)
        self._vacating = Vacating(self.server, engine, self.guard, self.claims, host, self._tasks)
        self._model_tasks: dict[str, asyncio.Task[None]] = {}
        # Why each kept model was last denied a load. No client gets that error, so each new cause is logged.
        self._last_denials: dict[str, Why | Code] = {}
        self._file_checks = FileChecks(self._look_at_files, self._tasks)
        self._hold: Why | None = None
        self._is_stopped = False

    @property
    def instances(self) -> dict[str, Instance]:
        return self._loader.instances

    def key(self, name: str) -> str:
        return self._prefix + name

    def resident(self, name: str) -> Resident | None:
        return self.scheduler.residents.get(self.key(name))

    def residents(self) -> dict[str, Resident]:
        return {self._name_of(resident.model): resident for resident in self.scheduler.residents_of(self.server)}

    def start(self) -> None:
        self._prefix = self._host.schedule.join(self._name, self) + "/"
        self._host.supervisors.append(self)
        self._host.pauser.servers.append(self)
        self._vacating.drain_seconds = self._settings.config.drain_timeout
        if self.models.server.device == "gpu":
            self._host.lender.join(self._vacating)
        self.take_seats()
        self.on_hold(self._host.pauser.hold)
        self._tasks.start(keep_running(self._run_engine))
        self._tasks.start(keep_running(self._keep_looking_at_files))

    async def stop(self) -> None:
        with self._vacating.stopping():
            await self._stop()

    async def _stop(self) -> None:
        self._is_stopped = True
        self.server.closed = Reason(Code.SHUTTING_DOWN, f"{self._name} is stopping.")
        self._host.pauser.servers.remove(self)
        self._read_ahead.follow(None)
        await self._loader.save_all()
        await asyncio.gather(self._tasks.cancel(), self.prompt_cache.close())
        await asyncio.gather(*(instance.wait_until_gone() for instance in self.instances.values()))
        if self._is_winding_down:  # their unloads were cancelled above, and the daemon goes on without them
            for name in self.residents():
                self._record(name, Became.UNLOADED, "unloaded: a reload took its server out")
        self._host.supervisors.remove(self)
        self._host.on_unloaded([charge.device for each in self.residents().values() for charge in each.charges])
        self._send(self.scheduler.on_left, self.server, time.monotonic())
        self._host.schedule.leave(self._prefix.removesuffix("/"))

    def adopt(self, models: ModelSet, settings: Settings) -> None:
        """Applies the models and settings of a reload, and forgets the models' failures and manual unloads."""
        self._settings = settings
        self._vacating.drain_seconds = settings.config.drain_timeout
        old = self.models.server
        if (old.load_timeout, old.stall_timeout) != (models.server.load_timeout, models.server.stall_timeout):
            self._loader.on_timeouts_changed()
        self._replace_models(models)
        self.scheduler.on_reloaded(self.server)
        self.take_seats()

    def _replace_models(self, models: ModelSet) -> None:
        """Switches to a new set of models.

        Unchanged models stay loaded. Changed or removed models drain and unload, and a changed model is loaded again
        when it is next needed.
        """
        before = self.models
        self.models = models
        self.guard.adopt(models)
        self._host.on_kept_models_changed()
        self.prompt_cache.adopt(models)
        for name, fingerprint in before.fingerprints.items():
            if name not in models.available:
                taken_out = Reason.of(self._taken_out(name))
                self._send(self.scheduler.on_denied, self.key(name), taken_out, time.monotonic())
            if models.fingerprints.get(name) != fingerprint:
                self.scheduler.expected.pop(self.key(name), None)
                why = "its preset changed" if name in models.by_name else "a reload took it out"
                self.retire(name, Reason(Why.RELOAD, why))

    def available_model(self, name: str) -> ModelSpec:
        """Returns the current version of a model, or raises a Refusal if it was removed or became unavailable."""
        if name not in self.models.available:
            raise self._taken_out(name)
        return self.models.available[name]

    def retire(self, name: str, reason: Reason) -> None:
        self._send(self.scheduler.on_retire, self.key(name), reason, time.monotonic())

    def call_off_unload(self, name: str) -> None:
        self._send(self.scheduler.on_unload_called_off, self.key(name), time.monotonic())

    def on_broken(self, instance: Instance, why: str) -> None:
        """Ends an instance that has died, or cannot work any more."""
        name = instance.spec.name
        if self.instances.get(name) is instance:
            self._fail(name, f"stopped working: {why}")

    def occupants(self) -> dict[str, Occupant]:
        occupants = {}
        for name, instance in self.instances.items():
            charged_bytes = used_bytes(self.scheduler.residents[self.key(name)].charges)
            is_on_an_apu = any(card.ram_share for card in self.guard.sizer.cards_of(instance.spec))
            if instance.pid:
                occupants[self.key(name)] = Occupant(
                    pids=instance.pids(),
                    charged_bytes=charged_bytes,
                    is_on_an_apu=is_on_an_apu,
                    may_run_elsewhere=instance.spec.may_run_elsewhere,
                    may_hold_much_less=instance.spec.memory_is_declared or not instance.is_well,
                )
        return occupants

    def files_in_ram(self) -> list[Path]:
        specs = (instance.spec for instance in self.instances.values())
        in_ram = (spec for spec in specs if spec.keeps_weights_in_ram or not self.guard.sizer.uses_a_gpu(spec))
        return [path for spec in in_ram for path in spec.files]

    async def kept_models(self) -> list[KeptModel]:
        return [] if self.server.closed else await self.guard.kept_models()

    def forget_refusals(self) -> None:
        self.guard.forget_refusals()

    @property
    def may_compute(self) -> bool:
        """Tells whether the model may compute tokens in order to save a conversation.

        It may not while background work is held in a way that freezes this server's models.
        """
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
            self._send(self.scheduler.on_hold, bool(hold), now, self.server)

    async def wait_until_frozen(self) -> None:
        for instance in list(self.instances.values()):
            await instance.wait_until_frozen()

    def follow_scheduler(self) -> None:
        if self._is_stopped:
            return
        is_swapping = any(resident.phase is not Phase.LOADED for resident in self.scheduler.residents_of(self.server))
        self.claims.swapping.set(is_swapping, time.monotonic())
        self._freeze_or_thaw()
        self._read_ahead.follow(self.models.available.get(self._name_of(self.server.next_up or "")))

    def carry_out(self, action: Action) -> None:
        if self._is_stopped:
            return
        match action:
            case Grant(ticket):
                self.claims.grant(ticket, self.instances[self._name_of(ticket.model)])
            case Refuse(ticket, reason):
                self.claims.refuse(ticket, reason.as_refusal())
            case PutBack(ticket, cause):
                self.claims.put_back(ticket, cause)
            case Count(ticket):
                self._cache_probes.count(ticket, self.instances[self._name_of(ticket.model)])
            case WatchSlots(key):
                self._cache_probes.watch_slots(key, self.instances[self._name_of(key)])
            case Vet(key):
                self._tasks.start(self._vet(self._name_of(key)))
            case Load(key):
                self._model_tasks[key] = self._tasks.start(self._run_model(self._name_of(key)))
            case Unload(key, reason):
                model_task = self._model_tasks.pop(key)
                model_task.cancel()
                self._tasks.start(self._unload(self._name_of(key), reason, model_task))
            case _:
                assert_never(action)

    @property
    def _is_winding_down(self) -> bool:
        return not self.models.by_name

    def _name_of(self, key: str) -> str:
        return key.removeprefix(self._prefix)

    def _instance_of(self, key: str) -> Instance | None:
        return self.instances.get(self._name_of(key))

    def take_seats(self) -> None:
        """Gives the scheduler this server's rules, and the seat of each of its models.

        Until the server's devices have been found, the seats name no cards.
        """
        models = self.models
        seats = {}
        for name, model in models.available.items():
            cards = self.guard.sizer.cards_touched_by(model) if self.guard.has_devices else frozenset()
            is_kept = name in models.kept
            seats[self.key(name)] = Seat(
                self.server,
                cards=cards,
                is_kept=is_kept,
                is_counted=not (is_kept or models.is_companion(model)),
                short_name=name,
                full_name=str(Target(self._name, name)),
                is_in_maintenance=self._is_in_maintenance(model),
                slots=model.slots,
                server_name=self._name,
                # What stops this server's program, such as `docker stop NAME`, would also stop an earlier or later one.
                runs_alone=model.may_run_elsewhere,
            )
        self.server.rules = _rules(models, self._settings, self._prefix)
        self._send(self.scheduler.on_seats, self.server, seats, time.monotonic())

    def _is_in_maintenance(self, model: ModelSpec) -> bool:
        # Each alias is tried, since the fleet cannot resolve those of a server that is still starting.
        targets = (Target(self._name, name) for name in (model.name, *model.aliases))
        return any(map(self._host.is_in_maintenance, targets))

    def _on_judged(self, model: ModelSpec, need: Need) -> None:
        if self.models.fingerprints.get(model.name) == model.fingerprint:
            self.scheduler.expected[self.key(model.name)] = need
            self._send(self.scheduler.on_tick, time.monotonic())

    async def _would_fit(self, model: ModelSpec) -> bool:
        return not self.server.closed and await self.guard.would_fit(model)

    @property
    def _freezing_hold(self) -> Why | None:
        return pause.freezing_hold(self.models.server.device, self._hold)

    def _freeze_or_thaw(self) -> None:
        hold = self._freezing_hold
        for name, instance in self.instances.items():
            resident = self.scheduler.residents[self.key(name)]
            waiters = self.scheduler.waiters_on(resident, time.monotonic()) if hold else []
            if pause.must_freeze(hold, resident, waiters, is_frozen=instance.is_frozen):
                instance.freeze()
            else:
                instance.thaw()

    async def _run_engine(self) -> None:
        await self._engine.run(self._find_devices, self._host.changes.notify)

    async def _find_devices(self) -> str | None:
        trouble = await self.guard.find_devices()
        self.take_seats()
        return trouble

    async def _keep_looking_at_files(self) -> None:
        """Checks the files of models that are not resident, periodically, so that changes apply without a reload.

        Examples are a finished download, a disk that was mounted late, and replaced weights. A resident model keeps
        serving even if its files change.
        """
        while True:
            await asyncio.sleep(LOOK_AT_FILES_SECONDS)
            await self._look_at_files(self.models.by_name.keys() - self.residents().keys())

    async def has_found_weights(self, name: str) -> bool:
        """Looks again for the files of an unavailable model, and tells whether the model is available now.

        If the disk is slow to answer, it returns False, and the look goes on in the background.
        """
        await self._file_checks.check(name)
        return name in self.models.available

    async def _look_at_files(self, names: Collection[str]) -> None:
        """Asks the engine to check these models' files, and switches to the engine's models if they have changed."""
        await self._engine.look_at_files(names)
        if self._engine.models is not self.models and not self._is_winding_down:
            self._replace_models(self._engine.models)
            self.scheduler.on_files_changed(self.server)
            self.take_seats()

    async def _vet(self, name: str) -> None:
        answer: Clearance | Reason = Reason(Code.NO_TARGET, f"{self._name} cannot load {name}: {_BUG}")
        with log_bugs(f"checking the memory for {name}"):
            answer = await self._clearance_or_denial(name)
        if isinstance(answer, Clearance):
            self._last_denials.pop(name, None)
            self._send(self.scheduler.on_cleared, self.key(name), answer, time.monotonic())
            return
        if name in self.models.kept and not self.server.closed and self._last_denials.get(name) != answer.code:
            self._last_denials[name] = answer.code
            log.warning("keep_loaded: %s", answer)
        self._send(self.scheduler.on_denied, self.key(name), answer, time.monotonic())

    async def _clearance_or_denial(self, name: str) -> Clearance | Reason:
        try:
            await self._host.pauser.wait_until_frozen()  # every swap begins here
            await self._look_at_files([name])
            await self._engine.wait_until_ready()
            started = time.monotonic()
            answer: Clearance | Reason | None = None
            while not answer:
                answer = self.server.closed or await self.guard.clear(self.available_model(name), started)
            return answer
        except Refusal as refusal:
            return Reason.of(refusal)
        except LlamasupError as error:
            return Reason(Code.NO_TARGET, f"{self._name} is down: {error}")
        except OSError as error:  # a device is gone
            self._engine.restart()
            return Reason(Code.NO_TARGET, f"{self._name} is down: {error}")

    async def _run_model(self, name: str) -> None:
        """Loads a model and watches it, until the model fails or an unload cancels this task."""
        failure = f"failed: {_BUG}"
        with log_bugs(f"running {name}"):
            failure = await self._load_and_watch(name)
        self._fail(name, failure)

    async def _load_and_watch(self, name: str) -> str:
        """Loads the model and watches it until it fails, and then returns a description of the failure."""
        started = time.monotonic()
        is_guess = self.scheduler.residents[self.key(name)].is_guess
        self._record(name, Became.LOADING, "loading, before anyone has asked for it" if is_guess else "loading")
        try:
            instance = await self._loader.load(name, on_spawned=self._freeze_or_thaw)
        except (LlamasupError, OSError) as error:
            return f"failed to load: {error}"
        took = show_duration(time.monotonic() - started)
        context = f", context {instance.context_length}" if instance.context_length else ""
        self._record(name, Became.LOADED, f"loaded in {took}: {instance.slots} slots{context}")
        now = time.monotonic()
        was_frozen = instance.frozen.total(now) > 0
        self._send(
            self.scheduler.on_loaded, self.key(name), instance.slots, now, instance.shared_cache, was_frozen=was_frozen
        )
        self._tasks.start(self._host.swap_costs.record(self._host.schedule))
        await self._measure(instance)
        if instance.spec.memory_is_declared:
            self._tasks.start(self._keep_measuring(instance))
        return f"stopped working: {await self._loader.watch(instance)}"

    async def _measure(self, instance: Instance) -> None:
        size = await self.guard.measure(instance.spec, instance.pids())
        name = instance.spec.name
        if size and name in self.models.kept:
            self._host.on_kept_models_changed()
        if size and self.instances.get(name) is instance:
            self._send(self.scheduler.on_measured, self.key(name), size, time.monotonic())

    async def _keep_measuring(self, instance: Instance) -> None:
        """Measures an instance's memory repeatedly while it serves requests, since many programs allocate only then."""
        requests_measured = 0
        while instance.is_well:
            if instance.in_flight or instance.requests > requests_measured:
                requests_measured = instance.requests
                await self._measure(instance)
            await asyncio.sleep(MEASURE_SECONDS)

    def _fail(self, name: str, failure: str) -> None:
        if self.scheduler.residents[self.key(name)].phase is Phase.UNLOADING:
            return
        self._record(name, Became.FAILED, failure, logging.ERROR)
        if name in self.instances:
            self.instances[name].mark_failed()
        reason = Reason(Code.LOAD_FAILED, f"{Target(self._name, name)} {failure}")
        self._send(self.scheduler.on_failed, self.key(name), reason, time.monotonic())

    async def _unload(self, name: str, reason: Reason, model_task: asyncio.Task[None]) -> None:
        await asyncio.wait([model_task])
        await self._loader.unload(name, may_compute=self.may_compute)
        # A failure has been recorded already.
        self._record(name, Became.UNLOADED, "unloaded" if reason.code is Code.LOAD_FAILED else f"unloaded: {reason}")
        self._host.on_unloaded([charge.device for charge in self.scheduler.residents[self.key(name)].charges])
        self._send(self.scheduler.on_unloaded, self.key(name), time.monotonic())
        if reason.code is not Why.SWAP:  # a swap is not slowed by a write, since the end of its load stores the times
            self._tasks.start(self._host.swap_costs.record(self._host.schedule))

    def _taken_out(self, name: str) -> Refusal:
        if name in self.models.by_name:
            why = self.models.by_name[name].unavailable
            return Refusal(Code.LOAD_FAILED, f"{Target(self._name, name)} is unavailable: {why}")
        return Refusal(Code.MODEL_NOT_FOUND, f"{Target(self._name, name)} was taken out by a reload.")

    def _record(self, name: str, state: Became, text: str, level: int = logging.INFO) -> None:
        target = Target(self._name, name)
        if self._is_winding_down and self._has_a_namesake(name):
            # An event would say that the namesake has entered this state.
            log.log(level, "%s: %s", target, text)
        else:
            self._host.history.record(Topic.MODEL, target, state, text, level)

    def _has_a_namesake(self, name: str) -> bool:
        """Tells whether another server with this server's name also has a resident model called `name`.

        Two servers have the same name while one that a reload has replaced is still draining.
        """
        own_key = self.key(name)
        return any(key != own_key and target_of(key) == target_of(own_key) for key in self.scheduler.residents)


def _rules(models: ModelSet, settings: Settings, prefix: str) -> SwapRules:
    server = models.server
    idle_load = models.real_names.get(server.idle_load or "", "")
    return SwapRules(
        models_max=server.models_max,
        max_wait=server.max_wait,
        idle_unload=server.unload_after,
        patience=settings.config.pause.patience,
        queue_limit=settings.config.limits.queue,
        makes_way=pause.yields_to_sessions(server.device),
        idle_load=prefix + idle_load if idle_load in models.available and not server.standby_for else None,
    )
