"""One of this host's servers as a backend: a request's way from the queue to the child, and back."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf

from llamasup.backends.relay import Upstream, relay
from llamasup.config.routes import CONTROL_PATH, SLOTLESS_PATHS
from llamasup.config.schema import Priority
from llamasup.errors import Code, Refusal, did_you_mean
from llamasup.llama.catalog import Model
from llamasup.llama.child import Child
from llamasup.llama.faults import GPU_LOST
from llamasup.policy.demand import MAX_OVERFLOWS, Demand
from llamasup.policy.pools import Standing, State
from llamasup.policy.reason import Reason
from llamasup.policy.swap_state import Phase
from llamasup.policy.waiting import Ticket
from llamasup.protocol.body import JSON
from llamasup.protocol.call import AttemptFailed, Call, Emit, Fault, Reconsider, Reply, Trace
from llamasup.supervisor._cache_probes import Progress, demand_for
from llamasup.supervisor._controller import Claim, Controller, Services, WasPutBack
from llamasup.system.interrupt import Interruptible
from llamasup.system.tasks import Alarm

DEFAULT_SLOTS = 4

_EXIT_SECONDS = 1
_NOTHING_TO_CONTROL = b'{"success":false,"message":"no active completion for this id"}'
_READY = Standing(State.READY, has_queue=True)
_BUSY = Standing(State.BUSY, Reason("busy", "other requests are ahead"), has_queue=True)


class LocalServer:
    def __init__(self, controller: Controller, services: Services) -> None:
        self.controller = controller
        self._services = services

    def model(self, name: str) -> Model:
        catalog = self.controller.catalog
        if name not in catalog.by_any_name:
            hint = did_you_mean(name, catalog.by_any_name) or f" It has: {', '.join(catalog.models) or 'none'}."
            raise Refusal(Code.MODEL_NOT_FOUND, f"{catalog.server_name} has no model '{name[:200]}'.{hint}")
        return catalog.by_any_name[name]

    def standing(self, target: str, now: float) -> Standing:
        try:
            model = self._usable_model(target.partition("/")[2], now)
        except Refusal as refusal:
            return Standing(State.DOWN, Reason(refusal.code, refusal.message))
        return _BUSY if self.controller.scheduler.is_busy(model.name) else _READY

    def capacity(self, target: str) -> int:
        model = self.controller.catalog.by_any_name.get(target.partition("/")[2])
        resident = self.controller.scheduler.residents.get(model.name) if model else None
        return (resident and resident.slots) or DEFAULT_SLOTS

    async def probe(self, target: str, path: str) -> str | None:
        standing = self.standing(target, time.monotonic())
        return str(standing.reason) if standing.state is State.DOWN else None

    async def attempt(self, target: str, call: Call, emit: Emit, review_at: float) -> Reply:
        if call.path == CONTROL_PATH:
            return await self._control(self.model(target.partition("/")[2]), call, emit)
        trace, pauser = call.trace, self._services.pauser
        opens_session = trace.priority is Priority.INTERACTIVE and self.controller.catalog.server.device == "gpu"
        try:
            model = await self._vetted_model(target.partition("/")[2])
            if opens_session:
                pauser.on_begin(f"{target} for {trace.client}")
            try:
                if opens_session:
                    await pauser.wait_until_frozen()
                return await self._serve(model, call, emit, review_at)
            finally:
                if opens_session:
                    pauser.on_end(call.linger or 0)
        except Refusal as refusal:
            if refusal.code is Code.QUEUE_FULL:
                raise  # busy is not down
            raise AttemptFailed(Fault.UNAVAILABLE, refusal.message, refusal.code) from None

    async def load(self, name: str, priority: Priority = Priority.INTERACTIVE) -> None:
        model = await self._vetted_model(name)
        ticket, trace = Ticket(model.name, priority, time.monotonic(), needs_slot=False), Trace()
        with self._claim(ticket, trace) as claim:
            await self._granted(ticket, claim, trace)

    async def unload(self, name: str) -> None:
        """Returns once the model has finished what it is doing, and is gone."""
        residents = self.controller.scheduler.residents
        name = name if name in residents else self.model(name).name
        resident = residents.get(name)
        self.controller.retire(name, Reason("unload", "asked for by an admin"))
        while resident and residents.get(name) is resident:
            await self._services.changes.wait()

    def _usable_model(self, name: str, now: float) -> Model:
        controller, model = self.controller, self.model(name)
        resident = controller.scheduler.residents.get(model.name)
        if resident and resident.phase is Phase.LOADED and not resident.retiring:
            return model
        if model.unavailable:
            raise Refusal(Code.LOAD_FAILED, f"{controller.name}/{model.name} is unavailable: {model.unavailable}")
        if controller.routers.down:
            raise Refusal(Code.NO_TARGET, f"{controller.name} is down: {controller.routers.down}")
        if reason := controller.scheduler.backing_off(model.name, now):
            raise Refusal(Code(reason.code), reason.text)
        if refusal := controller.guard.too_large(model, controller.guard.known_verdict(model)):
            raise refusal
        return model

    async def _vetted_model(self, name: str) -> Model:
        """Refuses a model that can never fit before it joins the queue, where it would make another drain."""
        model = self._usable_model(name, time.monotonic())
        if not self.controller.guard.known_verdict(model) and model.name not in self.controller.children:
            await self.controller.guard.verdict(model)
            model = self._usable_model(name, time.monotonic())
        return model

    async def _serve(self, model: Model, call: Call, emit: Emit, review_at: float) -> Reply:
        resident = self.controller.scheduler.residents.get(model.name)
        if not resident or resident.phase is not Phase.LOADED:
            self.controller.warmth.on_request_waits(model, call)
        demand = demand_for(model, call)
        while True:
            ticket = Ticket(
                model.name,
                call.trace.priority,
                call.trace.arrived,
                linger=call.linger or 0,
                needs_slot=call.path not in SLOTLESS_PATHS,
                is_batch=call.is_batch,
                can_restart=not call.body.is_streamed,
                demand=demand,
            )
            try:
                with self._claim(ticket, call.trace) as claim:
                    child = await self._granted(ticket, claim, call.trace, review_at)
                    progress = Progress(child, ticket, self.controller.on_written)
                    try:
                        reply = await self._ask(child, call, emit, progress.on_output)
                    finally:
                        self.controller.warmth.on_request_ended(child, call)
                if not (demand and self._must_run_again(call, reply, demand)):
                    return reply
                demand.overflows += 1
            except WasPutBack:
                pass
            review_at = inf

    def _must_run_again(self, call: Call, reply: Reply, demand: Demand) -> bool:
        """After an overflow, a request that has sent nothing runs again with more of the cache to itself."""
        if not reply.has_overflowed:
            return False
        runs_again = not call.has_emitted and demand.overflows < MAX_OVERFLOWS
        fate = "runs again, with fewer beside it" if runs_again else "has failed"
        text = f"the cache that its slots share overflowed; {call.trace.id} {fate}"
        self._services.history.record("cache", call.trace.target or "", "overflowed", text, logging.WARNING)
        return runs_again

    async def _control(self, model: Model, call: Call, emit: Emit) -> Reply:
        """Takes no place in the queue, where a swap could hold it until the answer that it steers has ended."""
        child = self.controller.children.get(model.name)
        if not (child and child.is_well and child.in_flight) or child.frozen.is_running:
            return Reply(200, {"Content-Type": JSON}, _NOTHING_TO_CONTROL)
        return await self._ask(child, call, emit, lambda events: None)

    @contextmanager
    def _claim(self, ticket: Ticket, trace: Trace) -> Iterator[Claim]:
        controller, answered = self.controller, False
        with Interruptible() as scope:
            claim, paused_before = Claim(scope), controller.paused.total(time.monotonic())
            try:
                controller.enqueue(ticket, claim)
                yield claim
                answered = True
            finally:
                controller.leave(ticket, answered=answered, answer_tokens=trace.usage and trace.usage.output)
                if not ticket.interactive:
                    trace.paused += controller.paused.total(time.monotonic()) - paused_before

    async def _granted(self, ticket: Ticket, claim: Claim, trace: Trace, review_at: float = inf) -> Child:
        if not claim.outcome:
            await self._wait(ticket, claim, trace, review_at)
        if not isinstance(claim.outcome, Child):
            raise claim.outcome or Reconsider()
        return claim.outcome

    async def _wait(self, ticket: Ticket, claim: Claim, trace: Trace, review_at: float) -> None:
        controller, started = self.controller, time.monotonic()
        swapping, paused = controller.swapping.total(started), controller.paused.total(started)
        trace.why_waiting = lambda: self._why(ticket)
        review = Alarm(claim.decided.set)
        review.set(review_at)
        try:
            await claim.decided.wait()
        finally:
            review.set(inf)
            now, trace.why_waiting = time.monotonic(), None
            active = now - started - (0 if ticket.interactive else controller.paused.total(now) - paused)
            swapping = min(active, controller.swapping.total(now) - swapping)
            trace.swapping += swapping
            trace.queued += active - swapping

    def _why(self, ticket: Ticket) -> Reason:
        reason = self.controller.scheduler.why(ticket, time.monotonic())
        return (reason.code == "paused" and self._services.pauser.why()) or reason

    async def _ask(self, child: Child, call: Call, emit: Emit, on_output: Callable[[int], None]) -> Reply:
        # A child closes the connection after a stream without saying so.
        headers = child.router.auth | {"Connection": "close"} if call.body.is_streamed else child.router.auth
        upstream = Upstream(self._services.http, child.url + call.path, headers, call.body.raw, on_output=on_output)
        try:
            reply = await relay(upstream, call, emit, self._services.timers)
        except AttemptFailed as failure:
            if child.process and await child.process.exits_within(_EXIT_SECONDS):
                why = await child.cause_of_death()
                self.controller.condemn(child, why)
                raise AttemptFailed(failure.fault, f"{failure}: {why}") from None
            raise
        if reply.status != 200 and child.router.group.leader.exited.is_set():  # it answers nonsense while it exits
            self.controller.condemn(child, await child.cause_of_death())
            raise AttemptFailed(Fault.CRASHED, f"{call.trace.target} broke off its answer: its router died")
        evidence = reply.body if reply.status >= 500 else reply.last_events
        if lost := next((sign for sign in GPU_LOST if sign in (evidence or b"") and not call.body.says(sign)), None):
            self.controller.condemn(child, f"it lost its GPU ({lost.decode()})")
            if reply.body is not None:
                raise AttemptFailed(Fault.CRASHED, f"{call.trace.target} lost its GPU", reply=reply)
        return reply
