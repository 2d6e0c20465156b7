"""Presents one server of this host to the rest of the daemon, which gets leases on its models and views of its state.

The scheduler, the memory guard and the instances are private.
"""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from math import inf
from typing import NamedTuple

from llamasup.config.loader import Settings
from llamasup.config.schema import Priority
from llamasup.config.target import Target
from llamasup.engine import AnswerProgress, Engine, EngineError, Instance
from llamasup.engine.models import ModelSet, ModelSpec
from llamasup.errors import Code, Refusal, no_such_model
from llamasup.history.trace import Trace
from llamasup.policy.pause import opens_session
from llamasup.policy.reason import Reason, Why
from llamasup.policy.swap_state import Phase
from llamasup.policy.time_share import TimeShare
from llamasup.policy.waiting import Ticket
from llamasup.protocol.answers.shape import Written
from llamasup.protocol.call import Call
from llamasup.protocol.peers import DEFAULT_SLOTS, ModelSummary, ServerSummary
from llamasup.protocol.views.status import LocalServerView, ModelState, ModelView, ServerState
from llamasup.supervisor._controller import Controller
from llamasup.supervisor._keeper import Keeper
from llamasup.supervisor._readings import MemoryUse
from llamasup.supervisor._running import Running
from llamasup.supervisor._views import add_process, add_turn, memory_view, state_of
from llamasup.supervisor._visit import Visit
from llamasup.supervisor.host import OwnHost
from llamasup.supervisor.lease import Lease, WasPutBack
from llamasup.supervisor.schedule import target_of


class TimeSpent(NamedTuple):
    """Holds the seconds that the server has spent swapping and paused since it started."""

    swapping: float
    paused: float


class Supervisor:
    def __init__(self, engine: Engine, settings: Settings, host: OwnHost) -> None:
        self.name = engine.models.server_name
        self.engine = engine
        self._settings = settings
        self._host = host
        self._controller = Controller(engine, settings, host)
        self._scheduler = self._controller.scheduler
        self._guard = self._controller.guard
        self._running = Running()

    @property
    def models(self) -> ModelSet:
        return self._controller.models

    @property
    def has_background_work(self) -> bool:
        return self._controller.claims.background_count > 0

    # Lifecycle

    def start(self) -> None:
        self._controller.start()

    async def wait_until_settled(self) -> None:
        """Returns once the engine is either ready or known to be down."""
        with suppress(EngineError):
            await self.engine.wait_until_ready()

    def adopt(self, settings: Settings) -> None:
        """Applies new settings, and switches to the models that the engine now offers."""
        self._settings = settings
        self._controller.adopt(self.engine.models, settings)

    def on_maintenance_changed(self) -> None:
        self._controller.take_seats()

    async def wind_down(self) -> None:
        """Stops the server, after it has finished the answers that it has begun. It takes no new requests meanwhile."""
        try:
            self._controller.adopt(replace(self.models, by_name={}), self._settings)
            while len(self._controller.claims):
                await self._host.changes.wait()
        finally:
            await self.stop()

    async def stop(self) -> None:
        await self._controller.stop()

    # Requests

    def find(self, name: str) -> ModelSpec:
        """Returns the model with this name or alias, or raises a Refusal."""
        models = self.models
        if name not in models.real_names:
            raise no_such_model(self.name, name, models.real_names)
        return models.by_name[models.real_names[name]]

    def find_usable(self, name: str, now: float) -> ModelSpec:
        """Returns the model, or raises a Refusal if the model is known to be unable to serve now."""
        model = self.find(name)
        reason = self._why_down(model, now)
        if reason:
            raise reason.as_refusal()
        return model

    async def has_become_available(self, name: str) -> bool:
        """Tells whether a model that was unavailable is available after a fresh look at its files."""
        real_name = self.models.real_names.get(name)
        if not real_name or real_name in self.models.available:
            return False
        return await self._controller.has_found_weights(real_name)

    async def find_fitting(self, name: str) -> ModelSpec:
        """Returns the model, or raises a Refusal if it cannot serve. It first estimates the model's size if necessary.

        A model that can never fit must be refused before its request joins the queue, where the request would make
        another model drain for nothing.
        """
        model = self.find_usable(name, time.monotonic())
        if self._guard.known_verdict(model) or model.name in self._controller.instances:
            return model
        await self.wait_until_settled()
        if self._guard.has_devices and not self.why_lent():
            with suppress(OSError):  # the guard looks again before the load, and then says what is wrong
                await self._guard.verdict(model)
        return self.find_usable(name, time.monotonic())

    @asynccontextmanager
    async def lease(self, ticket: Ticket, call: Call, trace: Trace, until: float = inf) -> AsyncIterator[Lease]:
        """Waits until the ticket's model is loaded and has room for the request, and holds a lease during the block.

        It raises a Refusal if the request is refused, or StillQueued if there is no lease by the time `until`. The
        block may be interrupted with WasPutBack.
        """
        controller = self._controller
        pauser = self._host.pauser
        name = ticket.model
        ticket = replace(ticket, model=controller.key(name))
        is_session = opens_session(ticket.priority, self.models.server.device)
        comes_again = False
        holder = str(trace.target)
        client = trace.owner or trace.client
        if is_session:
            pauser.on_begin(holder, client)
        try:
            controller.available_model(name)
            if self.phase_of(name) is not Phase.LOADED:
                controller.prompt_cache.on_request_waits_for_load(name, call)
            with controller.claims.claiming(ticket, trace):
                lease = await controller.claims.wait_for_lease(ticket, trace, until)
                if is_session:  # waiting before the ticket is queued would hide it from a pool's next choice
                    await pauser.wait_until_frozen()
                keeper = controller.prompt_cache.keepers.get(lease.instance) if ticket.needs_slot else None
                visit = Visit(call, trace)
                try:
                    with controller.claims.using(ticket, lease):
                        if keeper:
                            await self._before(keeper, visit, ticket.model)
                            lease.slot = visit.slot
                        with self._running.following(trace, lease.instance, self._gpu_time()):
                            yield lease
                except WasPutBack as put_back:
                    if keeper and visit.launch:
                        put_back.written = await self._put_aside(keeper, visit, lease)
                    visit.launch = 0
                    raise
                finally:
                    if keeper and visit.launch:
                        keeper.after(visit)
        except WasPutBack:
            comes_again = True
            raise
        finally:
            self._save_when_idle(name)
            if not comes_again:
                controller.prompt_cache.on_request_left(trace)
            if is_session:
                pauser.on_end(ticket.linger, holder, client)

    def _gpu_time(self) -> TimeShare | None:
        is_on_a_gpu = self.models.server.device == "gpu"
        return self._host.gpu_time[frozenset(self._guard.sizer.memory.parts)] if is_on_a_gpu else None

    def _save_when_idle(self, name: str) -> None:
        controller = self._controller
        instance = controller.instances.get(name)
        keeper = controller.prompt_cache.keepers.get(instance) if instance else None
        if keeper:
            keeper.save_when_idle(lambda: controller.may_compute)

    async def _before(self, keeper: Keeper, visit: Visit, model: str) -> None:
        controller = self._controller
        is_resumed = controller.prompt_cache.is_aside(visit.trace)
        await keeper.before(visit, is_resumed=is_resumed, may_compute=controller.may_compute)
        if visit.swap_seconds:
            self._scheduler.turns.timings.of[model].on_restore(visit.swap_seconds)

    async def _put_aside(self, keeper: Keeper, visit: Visit, lease: Lease) -> Written:
        interruptions = visit.trace.interruptions
        earlier_tokens = interruptions[-1].tokens if interruptions else 0
        self._controller.prompt_cache.on_put_aside(lease.instance.spec, visit.trace)
        return await keeper.put_aside(
            visit, earlier_tokens, lease.written_tokens, may_compute=self._controller.may_compute
        )

    def on_broken(self, instance: Instance, why: str) -> None:
        """Ends an instance that a request has found dead or unable to work."""
        self._controller.on_broken(instance, why)

    # An admin's actions

    async def load(self, name: str, priority: Priority = Priority.INTERACTIVE, trace: Trace | None = None) -> None:
        """Queues a load of the model as a request would, and returns once the model is loaded."""
        model = await self.find_fitting(name)
        self._controller.available_model(model.name)
        ticket = Ticket(self._controller.key(model.name), priority, time.monotonic(), needs_slot=False)
        trace = trace or Trace()
        with self._controller.claims.claiming(ticket, trace):
            await self._controller.claims.wait_for_lease(ticket, trace, inf)

    async def unload(self, name: str) -> None:
        """Unloads the model after its running requests have finished, and returns once it is gone."""
        if not self.phase_of(name):
            name = self.find(name).name
        resident = self._controller.resident(name)
        self._controller.retire(name, Reason(Why.UNLOAD, "asked for by an admin"))
        while resident and self._controller.resident(name) is resident:
            await self._host.changes.wait()

    def call_off_unload(self, name: str) -> None:
        self._controller.call_off_unload(name)

    async def why_too_large(self, model: ModelSpec) -> Refusal | None:
        """Returns the error for a model that can never fit, or None if the model fits or cannot be judged now.

        A model without a verdict is judged first, unless the GPU is lent.
        """
        if not self.why_lent():
            with suppress(OSError):
                await self._guard.verdict(model)
        return self._guard.known_refusal(model)

    # Read-only queries, which never load a model, wake a card or count as activity

    def residents(self) -> dict[str, Phase]:
        return {name: resident.phase for name, resident in self._controller.residents().items()}

    def phase_of(self, name: str) -> Phase | None:
        resident = self._controller.resident(name)
        return resident.phase if resident else None

    def peek(self, name: str) -> Instance | None:
        """Returns the model's instance, or None if it has none.

        The caller gets no lease, so the instance may be stopped at any time. It should only be read from.
        """
        return self._controller.instances.get(name)

    def slots_of(self, name: str) -> int | None:
        """Returns how many slots a model has, or None if it is not loaded."""
        resident = self._controller.resident(name)
        return resident.slots if resident and resident.slots else None

    def is_in_maintenance(self, name: str) -> bool:
        return self._host.is_in_maintenance(Target(self.name, name))

    def is_busy(self, name: str, priority: Priority, now: float, client: str = "") -> bool:
        """Tells whether a new request of this priority would wait for others."""
        return self._scheduler.is_busy(self._controller.key(name), priority, now, client)

    def needs_a_load(self, name: str, now: float) -> bool:
        return self._scheduler.needs_a_load(self._controller.key(name), now)

    def is_kept_out(self, name: str, now: float) -> bool:
        return self._scheduler.is_kept_out(self._controller.key(name), now)

    def is_unchallenged(self, name: str, now: float) -> bool:
        return self._scheduler.is_unchallenged(self._controller.key(name), now)

    def waits_for_a_turn(self, name: str, now: float) -> bool:
        return self._scheduler.waits_for_a_turn(self._controller.key(name), now)

    def expected_wait(self, name: str, priority: Priority) -> float | None:
        """Returns the seconds that a new request is likely to wait, or None if that cannot be estimated."""
        now = time.monotonic()
        return self._scheduler.expected_wait(Ticket(self._controller.key(name), priority, now), now)

    def in_the_way_of(self, name: str) -> list[Target]:
        """Returns the models that loading `name` may evict, on any server of the host."""
        return list(map(target_of, self._scheduler.in_the_way_of(self._controller.key(name), time.monotonic())))

    def why_held(self) -> Reason | None:
        """Says why this server's background work is held, or returns None if it is not."""
        return self.why_lent() or (self._host.pauser.why() if self._controller.claims.paused.is_running else None)

    def why_lent(self) -> Reason | None:
        return self._host.lender.why() if self.models.server.device == "gpu" else None

    async def progress(self) -> dict[Trace, AnswerProgress]:
        return await self._running.progress()

    def time_spent(self, now: float) -> TimeSpent:
        claims = self._controller.claims
        return TimeSpent(swapping=claims.swapping.total(now), paused=claims.paused.total(now))

    def summary(self) -> ServerSummary:
        """Returns what the dispatcher of this host or of a peer needs to know in order to route to this server."""
        models = {name: self._summary_of(model) for name, model in self.models.by_name.items()}
        lent = self.why_lent()
        return ServerSummary(lent.text if lent else self.engine.down, models, self.engine.build, is_lent=bool(lent))

    def summary_for_peers(self) -> ServerSummary:
        """Returns the summary with memory figures and last failures added, for a heartbeat.

        The figures are the models' charges and not a reading, since a heartbeat must not wait for a device.
        """
        summary = self.summary()
        if self._guard.has_devices:
            summary.memory = memory_view(self._guard.sizer, None, self._scheduler.residents.values())
        for name, resident in self._controller.residents().items():
            if name in summary.models:
                summary.models[name].memory_bytes = resident.need_bytes
        for name, model in summary.models.items():
            model.last_failure = self._last_failure_of(name)
        return summary

    def _last_failure_of(self, name: str) -> str | None:
        failure = self._scheduler.failures.get(self._controller.key(name))
        return failure.reason.text if failure else None

    async def view(self) -> LocalServerView:
        use = await self._guard.read_use()
        summary = self.summary()
        shown = summary.models | self._summaries_of_removed_models()
        models = [self._view_of(name, model, use) for name, model in shown.items()]
        server = self.models.server
        view = LocalServerView(
            name=self.name,
            state=ServerState.UP,
            reason=summary.down,
            models=models,
            host=server.host or self._settings.host,
            device=server.device,
            port=server.port,
            standby_for=server.standby_for,
            engine=server.engine,
            build=summary.build,
            build_warning=self.engine.build_warning,
            waiting=self._scheduler.count_waiting(self._controller.server),
        )
        if summary.down:
            view.state = ServerState.LENT if summary.is_lent else ServerState.DOWN
        elif any(model.spilled is True for model in models):
            view.state = ServerState.DEGRADED
        if self._guard.has_devices and (summary.is_lent or not summary.down):
            view.memory = memory_view(self._guard.sizer, use, self._scheduler.residents.values())
        return view

    def _why_down(self, model: ModelSpec, now: float) -> Reason | None:
        lent = self.why_lent()
        if lent and not model.unavailable:
            return lent
        resident = self._controller.resident(model.name)
        if resident and resident.phase is Phase.LOADED and not resident.retiring:
            return None
        if model.unavailable:
            return Reason(Code.LOAD_FAILED, f"{Target(self.name, model.name)} is unavailable: {model.unavailable}")
        if self.engine.down:
            return Reason(Code.NO_TARGET, f"{self.name} is down: {self.engine.down}")
        backing_off = self._scheduler.backing_off(self._controller.key(model.name), now)
        if backing_off:
            return backing_off
        too_large = self._guard.known_refusal(model)
        return Reason.of(too_large) if too_large else None

    def _why_kept_out(self, name: str, now: float) -> Reason | None:
        """Returns the reason if interactive use of another model, or `batch_hours`, keeps background requests waiting.

        It returns None if this model's background requests do not wait, or wait for anything else.
        """
        heads = self._scheduler.waiting.heads(self._controller.key(name))
        waiters = (ticket for ticket in heads if not ticket.interactive)
        reasons = (self._scheduler.why(ticket, now) for ticket in waiters)
        return next((reason for reason in reasons if reason.code in (Why.INTERACTIVE_FIRST, Why.BATCH_HOURS)), None)

    def _summary_of(self, model: ModelSpec) -> ModelSummary:
        now = time.monotonic()
        target = Target(self.name, model.name)
        down = self._why_down(model, now)
        is_in_maintenance = self.is_in_maintenance(model.name)
        if is_in_maintenance:
            down = Reason(Code.NO_TARGET, f"{target} is out for maintenance")
        held = self.why_held() or self._why_kept_out(model.name, now)
        is_busy = not down and self.is_busy(model.name, Priority.INTERACTIVE, now)
        state = state_of(model, self._controller.resident(model.name), down)
        return ModelSummary(
            state=state,
            aliases=list(model.aliases),
            context_length=self.engine.context_length(model),
            slots=self.slots_of(model.name) or model.slots,
            is_busy=is_busy,
            is_busy_for_background=not down and self.is_busy(model.name, Priority.BACKGROUND, now),
            is_kept_out=not down and self.is_kept_out(model.name, now),
            down_code=down.code if down else None,
            down=down.text if down else None,
            down_seconds_left=down.seconds_left if down else None,
            held=held.text if held else None,
            kind=model.kind,
            routes=model.routes,
            priority=self.models.default_priority(model),
            listed=self.engine.listing(model),
            is_in_maintenance=is_in_maintenance,
            is_outside_batch_hours=self._scheduler.are_batches_held,
            is_about_to_load=not (self.phase_of(model.name) or self.needs_a_load(model.name, now)),
            waits_for_a_turn=is_busy and self.waits_for_a_turn(model.name, now),
            is_unchallenged=self.is_unchallenged(model.name, now),
        )

    def _summaries_of_removed_models(self) -> dict[str, ModelSummary]:
        """Describes the models that a reload has taken out, and that still hold memory while they finish."""
        return {
            name: ModelSummary(state=ModelState(resident.phase), slots=resident.slots or DEFAULT_SLOTS)
            for name, resident in self._controller.residents().items()
            if name not in self.models.by_name
        }

    def _view_of(self, name: str, summary: ModelSummary, use: MemoryUse | None) -> ModelView:
        view = ModelView(
            name=name,
            state=summary.state,
            reason=summary.down,
            context_length=summary.context_length,
            slots=summary.slots,
            in_maintenance=summary.is_in_maintenance,
            kept=name in self.models.kept,
        )
        instance = self.peek(name)
        resident = self._controller.resident(name)
        if instance and resident:
            usage = use.ours.get(resident.model) if use else None
            add_process(view, instance, resident, usage, self._guard)
        if resident:
            add_turn(view, resident, self._scheduler.turn_of(resident, time.monotonic()), self.why_lent())
        view.last_failure = self._last_failure_of(name)
        model = self.models.available.get(name)
        if model and model.continues_answers:
            prompt_cache = self._controller.prompt_cache
            view.warm = prompt_cache.view(model)
            notes = prompt_cache.notes(model, is_running=bool(view.pid))
            if notes:
                view.notes = [*(view.notes or []), *notes]
        return view
