"""Implements the backend for a server on this host. It leases a model from the supervisor, and relays to the model."""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from math import inf

from llamasup.backends.base import AttemptFailed, Backend, Exchange, Reconsider, ServerRules, other_weights
from llamasup.backends.local_run import LocalRun
from llamasup.backends.services import Services
from llamasup.config.endpoints import ModelKind
from llamasup.config.schema import Priority
from llamasup.config.target import Target
from llamasup.engine.models import ModelSpec
from llamasup.errors import Refusal
from llamasup.history.history import Became, Topic
from llamasup.policy.blame import fault_of_refusal
from llamasup.policy.cuts import Cut, may_step_aside
from llamasup.policy.demand import Demand, may_run_again
from llamasup.policy.pacer import Ceiling, slots_ceiling
from llamasup.policy.pools import Standing, State
from llamasup.policy.reason import Reason, Why
from llamasup.policy.waiting import Ticket
from llamasup.protocol.answers.requests import can_be_assembled
from llamasup.protocol.answers.transcript import Transcript
from llamasup.protocol.body import JSON
from llamasup.protocol.call import Reply
from llamasup.protocol.closing import ends_with_a_tool_result
from llamasup.protocol.conversation import conversation_of
from llamasup.protocol.json import Json
from llamasup.protocol.peers import DEFAULT_SLOTS, ServerSummary
from llamasup.protocol.views.status import LocalServerView
from llamasup.supervisor.lease import StillQueued, WasPutBack
from llamasup.supervisor.supervisor import Supervisor

_NOTHING_TO_STEER = b'{"success":false,"message":"no active completion for this id"}'
_BUSY = Reason(Why.BUSY, "other requests are ahead")


class LocalBackend(Backend):
    continues_answers = True

    def __init__(self, supervisor: Supervisor, services: Services) -> None:
        self.name = supervisor.name
        self.rules = ServerRules.of_owned(supervisor.models.server)
        self._supervisor = supervisor
        self._services = services

    def standing(self, target: Target, priority: Priority, now: float, client: str = "") -> Standing:
        try:
            model = self._supervisor.find_usable(target.model, now)
        except Refusal as refusal:
            return Standing(State.DOWN, Reason.of(refusal))
        needs_a_load = self._supervisor.needs_a_load(model.name, now)
        if self._supervisor.is_busy(model.name, priority, now, client):
            waits = self._supervisor.waits_for_a_turn(model.name, now)
            is_kept_out = priority is Priority.BACKGROUND and self._supervisor.is_kept_out(model.name, now)
            return Standing(
                State.BUSY,
                _BUSY,
                has_queue=True,
                needs_a_load=needs_a_load,
                waits_for_a_turn=waits,
                is_kept_out=is_kept_out,
                is_unchallenged=self._supervisor.is_unchallenged(model.name, now),
            )
        return Standing(State.READY, has_queue=True, needs_a_load=needs_a_load)

    def capacity(self, target: Target) -> int:
        return self._slots_of(target) or DEFAULT_SLOTS

    async def attempt(self, target: Target, exchange: Exchange, review_at: float) -> Reply:
        if exchange.call.endpoint.steers_an_answer:
            return await self._steer(self._supervisor.find(target.model), exchange)
        try:
            model = await self._supervisor.find_fitting(target.model)
            if exchange.continued_weights:
                await self._check_weights(model, exchange)
            return await self._serve(model, exchange, review_at)
        except StillQueued:
            raise Reconsider from None
        except Refusal as refusal:
            fault = fault_of_refusal(refusal.code)
            if not fault:
                raise
            raise AttemptFailed.of(refusal, fault) from None

    async def view(self) -> LocalServerView:
        return await self._supervisor.view()

    @property
    def real_names(self) -> Mapping[str, str]:
        return self._supervisor.models.real_names

    def resolve(self, model: str) -> Target:
        return Target(self.name, self._supervisor.find(model).name)

    def summary(self) -> ServerSummary:
        return self._supervisor.summary()

    def kind_of(self, target: Target) -> ModelKind | None:
        model = self._model(target)
        return model.kind if model else None

    def routes_of(self, target: Target) -> Sequence[str] | None:
        model = self._model(target)
        return model.routes if model else None

    def default_priority(self, target: Target) -> Priority:
        model = self._model(target)
        return self._supervisor.models.default_priority(model) if model else self.rules.default_priority

    def in_the_way_of(self, target: Target) -> list[Target]:
        return self._supervisor.in_the_way_of(self.real_names.get(target.model, target.model))

    def why_held(self, target: Target) -> Reason | None:
        return self._supervisor.why_held()

    def expected_wait(self, target: Target, priority: Priority) -> float | None:
        name = self.real_names.get(target.model)
        return self._supervisor.expected_wait(name, priority) if name else None

    def ceiling(self, target: Target, latency: float | None) -> Ceiling | None:
        slots = self._slots_of(target)
        return slots_ceiling(slots, latency) if slots and latency else None

    async def props(self, target: Target) -> Json:
        model = self._supervisor.find(target.model)
        instance = self._supervisor.peek(model.name)
        is_awake = instance and instance.is_well and not instance.is_frozen
        live = await instance.read_props() if instance and is_awake else None
        return live or self._supervisor.engine.props(model)

    def _model(self, target: Target) -> ModelSpec | None:
        return self._supervisor.models.by_name.get(self.real_names.get(target.model, ""))

    def _slots_of(self, target: Target) -> int | None:
        return self._supervisor.slots_of(self.real_names.get(target.model, ""))

    async def _serve(self, model: ModelSpec, exchange: Exchange, review_at: float) -> Reply:
        """Runs the request on a lease, and queues it again each time that it is put back.

        It is also queued again after an overflow of the shared cache, if `may_run_again` allows that.
        """
        call = exchange.call
        trace = exchange.trace
        # While any request streams, llama.cpp build 9222 does not notice that the client of a non-streamed request has
        # left. Background work runs as streams, so the requests beside it are streamed too.
        is_beside_background = trace.priority is Priority.BACKGROUND or self._supervisor.has_background_work
        must_assemble = is_beside_background and not call.body.is_streamed and not exchange.transcript
        if must_assemble and can_be_assembled(call.endpoint, call.body):
            exchange.transcript = Transcript(call.endpoint, call.body)
        demand = model.demand_of(call)
        if demand and exchange.transcript:
            demand.carried_tokens = exchange.transcript.sent.text_events
        arrived = trace.arrived - call.waited_before
        while True:
            ticket = _ticket_for(model, exchange, demand, arrived)
            try:
                async with self._supervisor.lease(ticket, call, trace, review_at) as lease:
                    reply = await LocalRun(self._supervisor, self._services, lease.instance, exchange).on_lease(lease)
            except WasPutBack as put_back:
                if exchange.transcript:
                    exchange.transcript.learn_from(put_back.written)
                _note_cut(exchange, demand, put_back.cause)
                # The request made way for a person's request. If it kept its old arrival time, it would be ahead of
                # that request in the queue again.
                if put_back.cause is Cut.OVERDUE:
                    arrived = time.monotonic()
                # The request has started on this target, so the pool does not move it to another.
                review_at = inf
                continue
            if not (demand and reply.has_overflowed):
                return reply
            runs_again = may_run_again(demand, is_committed=exchange.is_committed)
            self._record_overflow(exchange, runs_again=runs_again)
            if not runs_again:
                return reply
            _note_cut(exchange, demand, Cut.OVERFLOW)
            demand.overflows += 1
            review_at = inf

    async def _check_weights(self, model: ModelSpec, exchange: Exchange) -> None:
        """Raises AttemptFailed unless `model` has the weights that began the answer. It does not load the model."""
        instance = self._supervisor.peek(model.name)
        weights = instance.weights if instance and instance.is_well else await asyncio.to_thread(model.weights_now)
        if weights != exchange.continued_weights:
            raise other_weights(Target(self.name, model.name))

    def _record_overflow(self, exchange: Exchange, *, runs_again: bool) -> None:
        trace = exchange.trace
        fate = "runs again, with fewer beside it" if runs_again else "has failed"
        text = f"the cache that its slots share overflowed; {trace.id} {fate}"
        self._services.history.record(Topic.CACHE, str(trace.target), Became.OVERFLOWED, text, logging.WARNING)

    async def _steer(self, model: ModelSpec, exchange: Exchange) -> Reply:
        """Relays a request that controls an answer in progress to the model's instance.

        If the model is not writing any answer, it returns a reply that says so. It takes no lease, since a swap could
        delay the lease until the answer has ended.
        """
        instance = self._supervisor.peek(model.name)
        if not (instance and instance.is_well and instance.in_flight) or instance.is_frozen:
            return Reply(200, {"Content-Type": JSON}, _NOTHING_TO_STEER)
        return await LocalRun(self._supervisor, self._services, instance, exchange).as_it_is(lambda events: None)


def _note_cut(exchange: Exchange, demand: Demand | None, cause: Cut) -> None:
    """Records an interruption in the trace and in `demand`, if the answer will be continued from its text so far."""
    transcript = exchange.transcript
    if not (transcript and transcript.has_begun and exchange.call.may_continue) or transcript.why_not_continued:
        return
    exchange.trace.on_interrupted(cause, transcript.sent.text_events)
    exchange.on_stopped()
    if demand:
        demand.carried_tokens = transcript.sent.text_events


def _ticket_for(model: ModelSpec, exchange: Exchange, demand: Demand | None, arrived: float) -> Ticket:
    call = exchange.call
    trace = exchange.trace
    conversation = conversation_of(call)
    is_recorded = bool(exchange.transcript) and model.continues_answers
    can_continue = call.may_continue and is_recorded and may_step_aside(len(trace.interruptions))
    return Ticket(
        model.name,
        trace.priority,
        arrived,
        linger=call.linger or 0,
        needs_slot=call.endpoint.needs_slot,
        is_batch=call.is_batch,
        can_restart=can_continue or not call.body.is_streamed,
        demand=demand,
        conversation=conversation.name if conversation else "",
        client=exchange.client,
        size=model.size_if_short(call),
        can_continue=can_continue,
        may_swap=call.rights.may_swap,
        is_resumed=bool(trace.interruptions) or arrived > trace.arrived,
        ends_with_a_tool_result=call.endpoint.has_turns and ends_with_a_tool_result(call.body.fields),
        is_a_first_turn=bool(call.endpoint.has_turns and conversation and not conversation.has_an_answer),
        unsent_lines=call.unsent_lines,
    )
