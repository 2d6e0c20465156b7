"""Runs a request's attempts until one succeeds or none is left. policy/attempts.py decides what follows a failure."""

import asyncio
import time
from itertools import islice
from math import inf

import msgspec

from llamasup.backends.base import AttemptFailed, Exchange, Reconsider, other_weights
from llamasup.config.endpoints import Endpoint
from llamasup.config.schema import Priority
from llamasup.config.target import Target
from llamasup.dispatch.breakers import Breakers
from llamasup.dispatch.lines import Rerouted
from llamasup.dispatch.missing_routes import MissingRoutes
from llamasup.dispatch.picker import Picker, Picking
from llamasup.dispatch.routing import Route, find_route, find_route_again
from llamasup.errors import Code, Refusal
from llamasup.fleet.fleet import Fleet
from llamasup.fleet.names import known_as
from llamasup.history.history import Became, Topic
from llamasup.history.trace import Attempt, Origin, RequestOutcome, Trace
from llamasup.policy.attempts import Attempts, Fault, GiveUp, RuleOut, may_serve_later
from llamasup.policy.blame import BLAME, Diagnosis, Party
from llamasup.policy.cuts import MAX_CRASHES, Cut
from llamasup.policy.pools import Choice
from llamasup.policy.priority import priority_of_request
from llamasup.policy.reason import Reason, Why
from llamasup.policy.rights import Rights
from llamasup.policy.waiting import why_background_holds_too_much
from llamasup.protocol.answers.requests import SHAPES
from llamasup.protocol.answers.transcript import Transcript
from llamasup.protocol.body import LARGE_BYTES, Body, read_json
from llamasup.protocol.call import Call, Reply
from llamasup.protocol.pool_fields import has_fields_for, with_pool_fields
from llamasup.system.interrupt import Interruptible
from llamasup.system.tasks import shortage_in

_KEPT_ATTEMPTS = 10
_KEPT_SKIPPED = 16
_KEPT_NAME_CHARACTERS = 200
_KEPT_ERROR_CHARACTERS = 1000
_QUIET_SECONDS = 0.1
_PRICED_TOKENS = 1_000_000
# If a request's only target is skipped with one of these codes, the client gets that code instead of `no_target`.
_PASSED_THROUGH_CODES = (
    Code.MODEL_NOT_FOUND,
    Code.MODEL_TOO_LARGE,
    Code.LOAD_FAILED,
    Code.STANDBY_ONLY,
    Code.BAD_REQUEST,
    Code.WOULD_SWAP,
)


class _HandedBack(Refusal):
    """Hands a forwarded request back to the peer that sent it, because it has not started by the peer's deadline."""

    def __init__(self, target: Target) -> None:
        super().__init__(Code.QUEUE_FULL, f"{target} is busy.")


class Dispatcher:
    def __init__(self, fleet: Fleet) -> None:
        self.breakers = Breakers(fleet)
        self.missing_routes = MissingRoutes(fleet)
        self.picker = Picker(fleet, self.breakers, self.missing_routes)
        self.is_stopping = False
        self._fleet = fleet
        self._is_closed = False
        self._requests_begun = 0
        self._background_bytes = 0
        self._running: dict[Trace, Interruptible] = {}

    async def serve(self, exchange: Exchange, route: Route | None = None, picker: Picking | None = None) -> Reply:
        """Returns a target's reply, which may be an error, or raises a Refusal if llamasup ends the request.

        `route` and `picker` override normal routing. Only probes pass them.
        """
        trace = exchange.trace
        _describe(exchange.call, trace)
        outcome: RequestOutcome | Code = RequestOutcome.CANCELLED
        self._fleet.history.on_begin(trace)
        try:
            if self._is_closed:
                raise _shutting_down()
            self._requests_begun += 1
            with Interruptible() as self._running[trace]:
                reply = await self._admit(exchange, route, picker or self.picker)
            outcome = _outcome_of(reply)
            return reply
        except _HandedBack:
            outcome = RequestOutcome.MOVED
            trace.error = Reason(Why.BUSY, "it did not start in time, and went back to the host that forwarded it")
            raise
        except Refusal as refusal:
            outcome = refusal.code
            trace.error = Reason(refusal.code, refusal.message[:_KEPT_ERROR_CHARACTERS])
            raise
        except Exception as error:
            outcome = _outcome_of_leaving(error)
            if outcome is Code.INTERNAL_ERROR:  # the error's own text is left out, since it may quote the prompt
                trace.error = Reason(outcome, shortage_in(error) or f"llamasup failed ({type(error).__name__})")
            raise
        finally:
            self._running.pop(trace, None)
            trace.cost = _cost_of(trace)
            self._fleet.history.on_end(trace, outcome)

    def cancel(self, request_id: str, rights: Rights) -> None:
        """Ends the running or waiting request `request_id` with an error for its client.

        It raises a Refusal if this host has no such request, or if `rights` do not allow seeing the request.
        """
        scopes = [
            scope for each, scope in self._running.items() if each.id == request_id and rights.may_see(each.owner)
        ]
        if not scopes:
            raise Refusal(Code.NOT_FOUND, f"No request '{request_id[:200]}' is running or waiting on this host.")
        for scope in scopes:
            scope.interrupt(Refusal(Code.REQUEST_CANCELLED, f"It was cancelled by {rights.name or 'an admin'}."))

    async def drain(self, seconds: float) -> None:
        """Waits until no request is running or arriving, and refuses all requests from then on.

        New requests are served during the wait. Requests that are still running after `seconds` are ended with an error
        for their clients.
        """
        self.is_stopping = True
        self._fleet.pauser.lift_for_good()
        self._fleet.host.schedule.end_holds_for_good()
        deadline = time.monotonic() + seconds
        begun_at_last_look = None
        while self._running or begun_at_last_look != self._requests_begun:
            begun_at_last_look = self._requests_begun
            if time.monotonic() > deadline:
                self.interrupt_all()
            self._interrupt_lines_out_of_hours()
            await asyncio.sleep(_QUIET_SECONDS)
        self.interrupt_all()
        await self.breakers.stop()

    def interrupt_all(self) -> None:
        """Ends every running request with an error, and refuses all new ones."""
        self._is_closed = True
        for scope in self._running.values():
            scope.interrupt(_shutting_down())

    def _interrupt_lines_out_of_hours(self) -> None:
        """Ends the batch lines that are waiting because it is outside this host's `pause.batch_hours`.

        Such lines were forwarded by a peer, which runs them again.
        """
        if self._fleet.batch_hours.why_closed:
            for trace, scope in self._running.items():
                if trace.is_batch and trace.is_waiting:
                    scope.interrupt(_shutting_down())

    async def _first_route(self, call: Call) -> Route:
        try:
            return find_route(self._fleet, call)
        except Refusal:
            await self._fleet.wait_for_first_heartbeats()
            return find_route(self._fleet, call)

    async def _admit(self, exchange: Exchange, fixed_route: Route | None, picker: Picking) -> Reply:
        """Routes the request, sets its priority, and then tries its targets.

        Before the first attempt, the body gets the fields that the route's pools set. A background request is refused
        if background work would exceed its share of `limits.queued_bytes`.
        """
        call = exchange.call
        trace = exchange.trace
        route = fixed_route or await self._first_route(call)
        trace.priority = priority_of_request(
            call.priority, route.priority, is_flex=call.body.is_flex, of_client=call.rights.priority
        )
        if call.linger is None:
            call.linger = route.linger
        call.may_continue &= self._fleet.settings.config.continue_streams
        await self._prepare_body(route, exchange)
        size = len(call.body.raw) if trace.priority is Priority.BACKGROUND and trace.origin is not Origin.BATCH else 0
        too_much = why_background_holds_too_much(self._background_bytes, size, self._fleet.settings.config.limits)
        if too_much:
            raise too_much.as_refusal()
        self._background_bytes += size
        try:
            return await self._try_targets(exchange, route, picker, is_route_fixed=fixed_route is not None)
        finally:
            self._background_bytes -= size

    async def _prepare_body(self, route: Route, exchange: Exchange) -> None:
        """Puts the fields that the route's pools set into the request's body.

        If the answer may be continued after a cut, the exchange also gets a transcript.
        """
        call = exchange.call
        call.body = call.asked_body or call.body
        await self._apply_pool_fields(route, call)
        is_recorded = call.body.is_streamed and call.endpoint in SHAPES and (call.may_continue or call.sent)
        exchange.transcript = Transcript(call.endpoint, call.body, call.sent) if is_recorded else None

    async def _change_route(self, before: Route, route: Route, exchange: Exchange) -> Route:
        """Moves a request from the route `before` to `route`, and returns `route`.

        If the pools of the two routes differ, or their settings do, the body gets the new fields in place of the old
        ones. But the body stays as it is once part of the answer has been sent.
        """
        if not (route.has_the_pools_of(before) or exchange.has_emitted):
            await self._prepare_body(route, exchange)
        return route

    async def _apply_pool_fields(self, route: Route, call: Call) -> None:
        config = self._fleet.settings.config
        pools = [config.pools[name] for name in route.pools if name in config.pools]
        if not has_fields_for(pools, call.endpoint, call.body):
            return

        def rewritten() -> Body:
            try:
                return read_json(with_pool_fields(pools, call.endpoint, call.body), config.limits.json_depth)
            except msgspec.DecodeError as error:
                raise Refusal(Code.BAD_REQUEST, f"The body has a field that cannot be read: {error}.") from None

        call.asked_body = call.body
        call.body = await asyncio.to_thread(rewritten) if len(call.body.raw) > LARGE_BYTES else rewritten()

    async def _try_targets(self, exchange: Exchange, route: Route, picker: Picking, *, is_route_fixed: bool) -> Reply:
        call = exchange.call
        trace = exchange.trace
        attempts = Attempts(trace.priority)
        ruled_out: dict[Target, Reason] = {}
        last_failure: AttemptFailed | None = None
        while True:
            trace.pool = route.pool
            trace.via = route.via
            ruled_out |= self._unable_to_continue(route, exchange)
            try:
                choice = await picker.pick(route, call, trace, ruled_out)
            except Rerouted as rerouted:
                route = await self._change_route(route, rerouted.route, exchange)
                continue
            trace.skipped = choice.skipped and dict(islice(choice.skipped.items(), _KEPT_SKIPPED))
            if not choice.target:
                return _without_a_target(route, choice, last_failure, exchange)
            exchange.on_stopped()
            settings_before = self._fleet.settings
            try:
                return await self._attempt(choice.target, exchange, min(choice.review_at, call.give_up_at))
            except Reconsider:
                if time.monotonic() >= call.give_up_at:
                    raise _HandedBack(choice.target) from None
            except AttemptFailed as failure:
                call.give_up_at = inf  # a peer's deadline is only for the request's start
                call.awaited_target = None
                # If an earlier target really failed, report that failure, not that a later one lacks the endpoint.
                if failure.fault is not Fault.UNSUITED or not last_failure:
                    # The traceback would keep this frame, and so the request body, in memory.
                    last_failure = failure.with_traceback(None)
                if exchange.has_grown and failure.fault is not Fault.LENT:
                    _note_crash(exchange, attempts)
                now = time.monotonic()
                left = (each for each in route.targets if each not in ruled_out)
                candidates = {each: self.picker.standing(each, now, endpoint=call.endpoint) for each in left}
                is_gone_in_a_reload = (
                    failure.reason.code is Code.MODEL_NOT_FOUND and self._fleet.settings is not settings_before
                )
                fault = Fault.RELOADED if is_gone_in_a_reload else failure.fault
                match attempts.on_failure(choice.target, fault, candidates, has_emitted=exchange.is_committed):
                    case GiveUp():
                        return _give_up(last_failure, exchange)
                    case RuleOut(targets):
                        ruled_out |= dict.fromkeys(targets, _why_ruled_out(failure))
            if not is_route_fixed:  # a reload may have changed the pool's targets or its `allow_cloud` meanwhile
                route = msgspec.structs.replace(route, has_begun=exchange.has_emitted)
                route = await self._change_route(route, find_route_again(self._fleet, call, route), exchange)

    def _unable_to_continue(self, route: Route, exchange: Exchange) -> dict[Target, Reason]:
        if not exchange.has_emitted:
            return {}
        backends = self._fleet.backends
        strangers = (t for t in route.targets if t.server in backends and not backends[t.server].continues_answers)
        return {target: other_weights(target).reason for target in strangers}

    async def _attempt(self, target: Target, exchange: Exchange, review_at: float) -> Reply:
        """Makes one attempt, and enters its outcome in the trace, the history and the target's breaker."""
        trace = exchange.trace
        endpoint = exchange.call.endpoint
        attempt = self._begin_attempt(target, trace)
        waited_before = trace.waited
        queued_before = trace.queued
        swapping_before = trace.swapping
        _forget_earlier_attempts(exchange)
        try:
            reply = await self._fleet.backends[target.server].attempt(target, exchange, review_at)
            attempt.status = reply.status
            attempt.diagnosis = reply.diagnosis
            if reply.diagnosis is Diagnosis.NO_ROUTE:
                self.missing_routes.on_missing(target, endpoint, time.monotonic())
            fault = BLAME[reply.diagnosis].fault if reply.diagnosis else None
            if fault and not exchange.is_committed:
                raise AttemptFailed(fault, _trouble_in(reply, target, endpoint), reply=reply)
        except AttemptFailed as failure:
            attempt.outcome = Code(failure.reason.code)
            attempt.fault = failure.fault
            attempt.trouble = failure.reason.text[:_KEPT_ERROR_CHARACTERS]
            if failure.fault is Fault.DEAD_AIR:
                trace.usage = exchange.partial_usage or trace.usage
            raise
        except BaseException as error:
            attempt.outcome = _outcome_of_leaving(error)
            trace.usage = exchange.partial_usage or trace.usage  # a provider bills these tokens all the same
            raise
        else:
            attempt.outcome = _outcome_of(reply)
            if fault:  # the error came in a stream that cannot be continued, so no other target can be tried
                attempt.fault = None if reply.has_overflowed else fault
            if reply.error:
                attempt.trouble = _trouble_in(reply, target, endpoint)
            return reply
        finally:
            attempt.seconds = time.monotonic() - attempt.started
            attempt.waited = trace.waited - waited_before
            if trace.queued - queued_before > trace.swapping - swapping_before:
                trace.queued_for |= {target}
            self._fleet.history.on_attempt(attempt)
            if attempt.fault:
                self.breakers.on_failure(target, attempt.fault, attempt.summary, endpoint)
            elif attempt.outcome is RequestOutcome.OK and not endpoint.steers_an_answer:
                # Steering requests do not count, since llamasup may answer them without reaching the target.
                self.breakers.on_answer(target, attempt.started + attempt.waited)
                self.missing_routes.on_served(target, endpoint)

    def _begin_attempt(self, target: Target, trace: Trace) -> Attempt:
        previous = trace.attempts[-1] if trace.attempts else None
        if previous and previous.target != target and previous.outcome is not RequestOutcome.MOVED:
            text = f"{trace.id} goes to {target}: {previous.summary}"
            self._fleet.history.record(Topic.FAILOVER, trace.pool or target, Became.MOVED, text)
        peer = self._fleet.peer_of.get(target.server)
        attempt = Attempt(
            target,
            known_as(self._fleet, target),
            time.monotonic(),
            host=peer.name if peer else self._fleet.settings.host,
            price=self._fleet.backends[target.server].rules.price,
        )
        trace.attempts = [*trace.attempts[-(_KEPT_ATTEMPTS - 1) :], attempt]
        return attempt


def no_target(route: Route, choice: Choice[Target]) -> Refusal:
    """Returns the error for a request that no target of its route can serve."""
    reasons = list(choice.skipped.values())
    if len(reasons) == 1 and reasons[0].code in _PASSED_THROUGH_CODES:
        return reasons[0].as_refusal()
    texts = dict.fromkeys(reason.text for reason in reasons)
    text = f"Nothing can serve {route.name} now: {'; '.join(texts)}"
    telling = next((reason for reason in reasons if reason.code in (Code.GPU_LENT, Code.WOULD_SWAP)), None)
    return Refusal(Code(telling.code), text, telling.seconds_left) if telling else Refusal(Code.NO_TARGET, text)


def _describe(call: Call, trace: Trace) -> None:
    """Copies the call's metadata into the trace. The prompt is never copied."""
    trace.path = call.endpoint.path
    trace.asked = str(call.forwarded_to or call.pool or call.body.model)[:_KEPT_NAME_CHARACTERS]
    trace.is_batch = call.is_batch
    trace.owner = call.rights.name
    if call.forwarded_to:
        trace.origin = Origin.PEER
    elif call.is_batch:
        trace.origin = Origin.BATCH


def _forget_earlier_attempts(exchange: Exchange) -> None:
    exchange.partial_usage = None
    if not exchange.has_emitted:  # an earlier target's tokens must not get this target's price
        exchange.trace.usage = None
    # If an earlier target failed before any output, its weights say nothing about this target's answer.
    if exchange.transcript and not exchange.transcript.has_begun:
        exchange.transcript.sent.weights = ""


def _cost_of(trace: Trace) -> float | None:
    price = trace.attempts[-1].price if trace.attempts else None
    if not (price and trace.usage):
        return None
    return (trace.usage.input * price.input + trace.usage.output * price.output) / _PRICED_TOKENS


def _without_a_target(route: Route, choice: Choice[Target], failure: AttemptFailed | None, exchange: Exchange) -> Reply:
    """Returns an error reply or raises a Refusal, for a request that no target can take.

    The client normally gets `failure`, the failure of an earlier attempt. If there is none, the error gives the reasons
    for which the targets were skipped.

    Those reasons also replace `failure` in two cases. One is that the failure was only a host that is down or a GPU
    that is lent, and none of the answer has been sent. The other is that a batch line met a target that lacks the
    endpoint, while another target may serve the line later.
    """
    # A fallback's 404 would fail a batch line for good, although the pool's usual target is only out for a while.
    if failure and _lacks_the_route(failure) and exchange.call.is_batch and may_serve_later(choice.skipped.values()):
        raise no_target(route, choice)
    if failure and (exchange.has_emitted or failure.fault not in (Fault.HOST_DOWN, Fault.LENT)):
        return _give_up(failure, exchange)
    raise no_target(route, choice)


def _lacks_the_route(failure: AttemptFailed) -> bool:
    return failure.reply is not None and failure.reply.diagnosis is Diagnosis.NO_ROUTE


def _why_ruled_out(failure: AttemptFailed) -> Reason:
    return Reason(Why.NO_ROUTE, failure.reason.text) if _lacks_the_route(failure) else failure.reason


def _give_up(failure: AttemptFailed, exchange: Exchange) -> Reply:
    """Returns the error reply of the target that failed, or raises a Refusal if there is no reply body to pass on."""
    if failure.reply and failure.reply.body is not None:
        return failure.reply
    transcript = exchange.transcript
    why = transcript.why_not_continued if transcript and exchange.continued_weights else None
    text = f"{failure.reason}; it cannot be continued: {why}" if why else failure.reason.text
    raise Refusal(Code(failure.reason.code), text) from None


def _note_crash(exchange: Exchange, attempts: Attempts) -> None:
    """Records in the trace that a crash interrupted the answer, if the answer can be continued.

    After more than `MAX_CRASHES` crashes, it marks the answer as one that cannot be continued instead.
    """
    transcript = exchange.transcript
    if not transcript or not exchange.call.may_continue or transcript.why_not_continued:
        return
    if attempts.on_cut():
        exchange.trace.on_interrupted(Cut.CRASH, transcript.sent.text_events)
    else:
        transcript.give_up(f"it has been cut more than {MAX_CRASHES} times")


def _outcome_of(reply: Reply) -> RequestOutcome | Code:
    if not reply.error:
        return RequestOutcome.OK
    if reply.error.fields.get("code") == Code.REQUEST_CANCELLED:  # by an admin of the peer that served it
        return Code.REQUEST_CANCELLED
    is_misdirected = reply.diagnosis in (Diagnosis.NO_ROUTE, Diagnosis.UNSUITED)
    return RequestOutcome.CLIENT_ERROR if reply.party is Party.REQUEST or is_misdirected else Code.UPSTREAM_FAILED


def _trouble_in(reply: Reply, target: Target, endpoint: Endpoint) -> str:
    """Describes an error reply in our own words, because the upstream's message may quote the prompt."""
    if reply.diagnosis is Diagnosis.OVERFLOW:
        return f"the cache that the slots of {target} share overflowed"
    if reply.diagnosis is Diagnosis.NO_ROUTE:
        return f"{target} does not serve {endpoint.path} ({reply.status})"
    if reply.diagnosis is Diagnosis.NO_MODEL:
        return f"{target.server} has no model {target.model} ({reply.status})"
    text = f"{target} ended a stream with an error" if reply.body is None else f"{target} answered {reply.status}"
    names = reply.error.identifiers if reply.error else []
    return f"{text} ({', '.join(names)})" if names else text


def _outcome_of_leaving(error: BaseException) -> RequestOutcome | Code:
    if isinstance(error, Reconsider):
        return RequestOutcome.MOVED
    if isinstance(error, Refusal):
        return error.code
    has_client_left = isinstance(error, asyncio.CancelledError | ConnectionError)
    return RequestOutcome.CANCELLED if has_client_left else Code.INTERNAL_ERROR


def _shutting_down() -> Refusal:
    return Refusal(Code.SHUTTING_DOWN, "llamasup is stopping. Try again in a moment.")
