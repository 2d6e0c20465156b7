"""Takes a request through its attempts, by the table in docs/failover.md."""

import asyncio
import time
from collections.abc import Container
from itertools import islice

from llamasup.config.routes import CONTROL_PATH
from llamasup.config.schema import Priority
from llamasup.dispatch.breakers import Breakers
from llamasup.dispatch.picker import Picker
from llamasup.dispatch.routing import Route, find_route, known_as
from llamasup.errors import Code, Refusal
from llamasup.fleet.fleet import Fleet
from llamasup.policy.pools import Choice, State
from llamasup.policy.reason import Reason
from llamasup.protocol.call import Attempt, AttemptFailed, Call, Emit, Fault, Reconsider, Reply
from llamasup.system.interrupt import Interruptible

MAX_ATTEMPTS = 3
_KEPT_ATTEMPTS = 10
_KEPT_SKIPPED = 16
_KEPT_ERROR_CHARACTERS = 1000
_QUIET_SECONDS = 0.1
_TOLD_AS_THEY_ARE = (Code.MODEL_NOT_FOUND, Code.MODEL_TOO_LARGE, Code.LOAD_FAILED, Code.STANDBY_ONLY)


class Dispatcher:
    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self.breakers = Breakers(fleet)
        self.picker = Picker(fleet, self.breakers)
        self.is_stopping = False
        self._is_closed = False
        self._last_id = "none"
        self._running: set[Interruptible] = set()

    async def serve(self, call: Call, emit: Emit, route: Route | None = None, picker: Picker | None = None) -> Reply:
        """Returns an upstream's answer, good or bad, or raises a Refusal of ours. A probe brings the last two."""
        trace, outcome = call.trace, "cancelled"
        trace.path, trace.asked = call.path, (call.forwarded_to or call.pool or call.body.model)[:200]
        trace.origin, trace.is_batch = call.origin, call.is_batch
        self.fleet.history.on_begin(trace)
        try:
            if self._is_closed:
                raise _shutting_down()
            self._last_id = trace.id
            with Interruptible(self._running):
                reply = await self._try_targets(call, emit, route, picker or self.picker)
            outcome = _outcome(reply)
            return reply
        except Refusal as refusal:
            outcome, trace.error = refusal.code, refusal.message[:_KEPT_ERROR_CHARACTERS]
            raise
        finally:
            self.fleet.history.on_end(trace, outcome)

    async def drain(self, seconds: float) -> None:
        """Serves what still comes, until all is quiet. What cannot end in time gets an error that its client sees."""
        self.is_stopping = True
        self.fleet.pauser.lift_for_good()
        deadline, last_seen = time.monotonic() + seconds, ""
        while self._running or last_seen != self._last_id:
            last_seen = self._last_id
            if time.monotonic() > deadline:
                self.interrupt_all()
            await asyncio.sleep(_QUIET_SECONDS)
        self.interrupt_all()
        await self.breakers.stop()

    def interrupt_all(self) -> None:
        self._is_closed = True
        for scope in self._running:
            scope.interrupt(_shutting_down())

    async def _route(self, call: Call) -> Route:
        try:
            return find_route(self.fleet, call)
        except Refusal:  # just after a start, the name may be that of a model that no peer has told us of yet
            for peer in list(self.fleet.peers.values()):
                await peer.has_been_asked.wait()
            return find_route(self.fleet, call)

    async def _try_targets(self, call: Call, emit: Emit, fixed: Route | None, picker: Picker) -> Reply:
        trace, route = call.trace, fixed or await self._route(call)
        trace.priority = call.priority or (Priority.BACKGROUND if call.body.is_flex else route.priority)
        call.linger = route.linger if call.linger is None else call.linger
        failed: dict[str, Reason] = {}
        failures: list[tuple[str, Fault]] = []
        last: AttemptFailed | None = None
        while len(failures) < MAX_ATTEMPTS and not call.has_emitted:
            if trace.attempts:  # a reload may have changed the pool meanwhile, or taken its allow_cloud away
                route = fixed or find_route(self.fleet, call)
            trace.pool, trace.via = route.pool, route.via
            choice = await picker.pick(route, call, failed)
            trace.skipped = choice.skipped and dict(islice(choice.skipped.items(), _KEPT_SKIPPED))
            if not (target := choice.target):
                if not last or last.fault is Fault.HOST_DOWN:
                    raise no_target(route, choice)
                break
            try:
                return await self._attempt(target, call, emit, min(choice.review_at, call.give_up_at))
            except Reconsider:
                if time.monotonic() >= call.give_up_at:
                    raise Refusal(Code.QUEUE_FULL, f"{target} is busy.") from None
            except AttemptFailed as failure:
                last = failure
                # Background work outwaits a host however often that goes down.
                if failure.fault is not Fault.HOST_DOWN or trace.priority is Priority.INTERACTIVE:
                    failures.append((target, failure.fault))
                    reason = Reason(failure.refusal.code, str(failure))
                    failed |= dict.fromkeys(self._ruled_out(route, failures, failed), reason)
        assert last
        if last.reply and not call.has_emitted:
            return last.reply
        raise last.refusal

    def _ruled_out(self, route: Route, failures: list[tuple[str, Fault]], failed: Container[str]) -> list[str]:
        """By the last failure. A crash earns one more try, and a host that is down says so in its standing."""
        target, fault = failures[-1]
        if fault is not Fault.KEY_REFUSED:
            is_out = fault in (Fault.UNAVAILABLE, Fault.BAD_ANSWER)
            return [target] if is_out or failures.count((target, Fault.CRASHED)) > 1 else []
        # The last attempt is not spent on yet another key of the same server, if another server can have it.
        targets, now = [each for tier in route.tiers for each in tier if each not in failed], time.monotonic()
        same = [each for each in targets if each.partition("/")[0] == target.partition("/")[0]]
        others = (self.picker.standing(each, now) for each in targets if each not in same)
        has_other = any(standing.state is not State.DOWN and not standing.is_standby for standing in others)
        return same if has_other and len(failures) == MAX_ATTEMPTS - 1 else []

    async def _attempt(self, target: str, call: Call, emit: Emit, review_at: float) -> Reply:
        trace, backend = call.trace, self.fleet.backend(target)
        assert backend
        if trace.attempts and trace.target != target and trace.attempts[-1].outcome != "moved":
            text = f"{trace.id} goes to {target}: {trace.attempts[-1].outcome}"
            self.fleet.history.record("failover", trace.pool or target, "moved", text)
        attempt = Attempt(target, time.monotonic(), known_as(self.fleet, target, is_pooled=bool(trace.pool)))
        waited_before = trace.waited
        trace.attempts = [*trace.attempts[1 - _KEPT_ATTEMPTS :], attempt]
        try:
            reply = await backend.attempt(target, call, emit, review_at)
            if reply.is_servers_fault:
                raise AttemptFailed(Fault.BAD_ANSWER, f"{target} answered {reply.status}", reply=reply)
        except AttemptFailed as failure:
            attempt.outcome, attempt.has_failed = str(failure)[:_KEPT_ERROR_CHARACTERS], True
            if failure.fault in (Fault.BAD_ANSWER, Fault.CRASHED):
                self.breakers.on_failure(target, str(failure), call.path)
            raise
        except BaseException as error:
            attempt.outcome = _why_left(error)
            raise
        else:
            attempt.outcome = _outcome(reply)
            if reply.has_overflowed:
                attempt.outcome = f"the cache that the slots of {target} share overflowed"
            elif reply.last_events:
                attempt.outcome, attempt.has_failed = f"{target} ended a stream with an error", True
                self.breakers.on_failure(target, attempt.outcome, call.path)
            elif reply.status == 200 and call.path != CONTROL_PATH:  # whose answer may be our own
                self.breakers.on_answer(target, attempt.started + trace.waited - waited_before)
            return reply
        finally:
            attempt.seconds, attempt.waited = time.monotonic() - attempt.started, trace.waited - waited_before
            self.fleet.history.on_attempt(attempt)


def _why_left(error: BaseException) -> str:
    return "moved" if isinstance(error, Reconsider) else error.code if isinstance(error, Refusal) else "cancelled"


def _outcome(reply: Reply) -> str:
    if reply.is_servers_fault or reply.last_events or reply.has_overflowed:
        return Code.UPSTREAM_FAILED
    return "client_error" if reply.status >= 400 else "ok"


def no_target(route: Route, choice: Choice) -> Refusal:
    reasons = list(choice.skipped.values())
    if len(reasons) == 1 and reasons[0].code in _TOLD_AS_THEY_ARE:
        return Refusal(Code(reasons[0].code), reasons[0].text)
    return Refusal(Code.NO_TARGET, f"Nothing can serve {route.name} now: {'; '.join(dict.fromkeys(map(str, reasons)))}")


def _shutting_down() -> Refusal:
    return Refusal(Code.SHUTTING_DOWN, "llamasup is stopping. Try again in a moment.")
