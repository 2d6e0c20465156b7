"""Sends one probe request along the same path as a client's request, and reports its outcome and timings."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from llamasup.backends.base import Exchange
from llamasup.config.units import MIB, show_duration, show_size
from llamasup.dispatch.dispatcher import Dispatcher
from llamasup.dispatch.routing import route_to
from llamasup.errors import Code, Refusal
from llamasup.fleet.fleet import Fleet
from llamasup.history.trace import RequestOutcome, Trace
from llamasup.policy.attempts import Fault
from llamasup.policy.blame import Diagnosis
from llamasup.policy.reason import Reason, Why
from llamasup.protocol.call import Reply
from llamasup.protocol.json import text_at
from llamasup.protocol.pings import LIMIT, OTHER_LIMIT, ping, ran_out_of_tokens, wants_other_limit
from llamasup.protocol.stream import StreamEvent
from llamasup.protocol.usage import TokenUsage
from llamasup.protocol.views.probe import ProbeOutcome, Question, SampleView
from llamasup.protocol.views.status import ModelState
from llamasup.reports.probe_effects import probed_target
from llamasup.reports.probe_picker import ProbePicker

MAX_ANSWER_BYTES = 16 * MIB
KEPT_ERROR_CHARACTERS = 300

_LOOK_SECONDS = 0.1
# For this long, a peer's silence about an unloaded model is put down to the peer sizing the model, which it does not
# report. The time is limited because the peer may instead have lost the request.
_PEER_SIZING_SECONDS = 60
_ASK_ABOUT_SLEEP_SECONDS = 1  # a shorter silence is usual, and asking would disturb a measurement
_OUTCOME_OF_DIAGNOSIS: dict[Diagnosis | None, ProbeOutcome] = {
    Diagnosis.BAD_KEY: ProbeOutcome.BAD_KEY,
    Diagnosis.NO_CREDIT: ProbeOutcome.BAD_KEY,
    Diagnosis.NOT_FOR_THIS_KEY: ProbeOutcome.BAD_KEY,
    Diagnosis.RATE_LIMITED: ProbeOutcome.RATE_LIMITED,
}


class _Result(NamedTuple):
    outcome: ProbeOutcome
    reason: str | None = None


class _Answer:
    """Collects a probe's answer."""

    has_left = False

    def __init__(self) -> None:
        self.heard_at = time.monotonic()
        self.parts: list[str] = []
        self.finish_reason: str | None = None
        self._size = 0

    async def send_events(self, events: Sequence[StreamEvent]) -> None:
        for event in events:
            self._on_bytes(len(event.raw))
            self.parts.append(text_at(event.data, "choices", 0, "delta", "content") or "")
            self.finish_reason = text_at(event.data, "choices", 0, "finish_reason") or self.finish_reason

    async def send_sound(self, chunk: bytes, content_type: str) -> None:
        self._on_bytes(len(chunk))

    async def send_ahead(self, reply: Reply) -> None:
        pass

    def _on_bytes(self, count: int) -> None:
        self.heard_at = time.monotonic()
        self._size += count
        if self._size > MAX_ANSWER_BYTES:
            raise Refusal(Code.UPSTREAM_FAILED, f"The answer is longer than {show_size(MAX_ANSWER_BYTES)}.")


class Probe:
    def __init__(self, fleet: Fleet, dispatcher: Dispatcher, question: Question) -> None:
        self._fleet = fleet
        self._dispatcher = dispatcher
        self._question = question
        self._picker = ProbePicker(fleet, dispatcher.picker, question.agreed)
        self._trace = Trace(client="probe", agent="probe")
        self._answer = _Answer()

    async def run(self, limit_name: str = LIMIT) -> SampleView:
        """Sends the request, and returns its outcome and timings.

        `limit_name` is the request field that limits the answer's tokens. If the server rejects the usual field, the
        request is sent again with `OTHER_LIMIT`.
        """
        fleet = self._fleet
        question = self._question
        is_pool = question.name in fleet.settings.config.pools
        route = None if is_pool else route_to(fleet, probed_target(fleet, question.name))
        call = ping(
            question.kind, question.name, question.prompt, question.max_tokens, limit_name=limit_name, with_usage=True
        )
        call.linger = 0
        exchange = Exchange(call, self._trace, self._answer)
        serving = asyncio.create_task(self._dispatcher.serve(exchange, route, self._picker))
        try:
            silence = await self._watch(serving)
        finally:
            serving.cancel()
            await asyncio.wait([serving])
        if limit_name == LIMIT and not silence and not serving.exception() and wants_other_limit(serving.result()):
            return await Probe(fleet, self._dispatcher, question).run(OTHER_LIMIT)
        return self._sample(silence or self._judge(serving))

    async def _watch(self, serving: asyncio.Task[Reply]) -> _Result | None:
        """Waits for the request's task, `serving`, to end or to time out. Returns None if it has ended.

        If the request waits for its turn for longer than the probe's timeout, a `BUSY` result is returned. If the
        target stays silent for that long, a `DEAD_AIR` result is returned. In both cases `serving` is left running.
        """
        answer = self._answer
        patience = self._question.timeout
        last_stage = None
        may_be_waking = True
        began = time.monotonic()
        while True:
            await asyncio.wait([serving], timeout=_LOOK_SECONDS)
            if serving.done():
                return None
            now = time.monotonic()
            why_waiting = self._why_waiting()
            stage = bool(why_waiting), len(self._trace.attempts)
            # The silence timer restarts at each new stage. It does not run during a load, which has its own timeout.
            if stage != last_stage or self._is_loading(now - began):
                answer.heard_at = now
                last_stage = stage
                may_be_waking = True
            # Waking from sleep counts as a load too. A model does not go to sleep while it has a request, so once it is
            # found awake, it is not asked again in this stage.
            if may_be_waking and not why_waiting and now - answer.heard_at > min(patience, _ASK_ABOUT_SLEEP_SECONDS):
                may_be_waking = await self._is_asleep()
                if may_be_waking:
                    answer.heard_at = time.monotonic()
                continue
            if now - answer.heard_at <= patience:
                continue
            if why_waiting:
                return _Result(ProbeOutcome.BUSY, f"waited {show_duration(patience)}: {why_waiting}")
            return _Result(ProbeOutcome.DEAD_AIR, f"sent nothing for {show_duration(patience)}")

    def _why_waiting(self) -> Reason | None:
        trace = self._trace
        if trace.is_waiting:
            return trace.why_waiting()
        if not trace.target or trace.attempts[-1].outcome is not RequestOutcome.RUNNING:
            return Reason(Why.BUSY, "other calls hold its keys or slots")
        backend = self._fleet.backends.get(trace.target.server)
        return backend.why_slow(trace.target, trace.priority) if backend else None

    def _is_loading(self, seconds_so_far: float) -> bool:
        target = self._trace.target
        backend = self._fleet.backends.get(target.server) if target else None
        if not (target and backend):
            return False
        model = backend.summary().models.get(self._fleet.real_target(target).model)
        if not model:
            return False
        may_be_sizing = target.server in self._fleet.supervisors or seconds_so_far < _PEER_SIZING_SECONDS
        is_being_sized = may_be_sizing and model.state == ModelState.UNLOADED and not self._why_waiting()
        return model.state == ModelState.LOADING or is_being_sized

    async def _is_asleep(self) -> bool:
        """Tells whether the target's model has yet to finish waking from the sleep of `sleep-idle-seconds`."""
        target = self._trace.target
        backend = self._fleet.backends.get(target.server) if target else None
        if not (target and backend):
            return False
        with suppress(Refusal):  # a reload may have removed the model
            return bool((await backend.props(target)).get("is_sleeping"))
        return False

    def _judge(self, served: asyncio.Task[Reply]) -> _Result:
        try:
            reply = served.result()
        except Refusal as refusal:
            return self._judge_refusal(refusal)
        if ran_out_of_tokens(reply):
            self._answer.finish_reason = "length"
            return _Result(ProbeOutcome.ALIVE)
        if reply.error:
            outcome = _OUTCOME_OF_DIAGNOSIS.get(reply.diagnosis, ProbeOutcome.FAILED)
            return _Result(outcome, f"answered {reply.status}: {reply.error.message[:KEPT_ERROR_CHARACTERS]}")
        if reply.body is None or reply.headers.get("Content-Type", "").startswith(("audio/", "image/")):
            return _Result(ProbeOutcome.ALIVE)
        if not reply.body.lstrip().startswith((b"{", b"[")):
            return _Result(ProbeOutcome.FAILED, "answered 200, but not with JSON; check its url")
        self._answer.parts.append(text_at(reply.body, "choices", 0, "message", "content") or "")
        return _Result(ProbeOutcome.ALIVE)

    def _judge_refusal(self, refusal: Refusal) -> _Result:
        trace = self._trace
        if trace.attempts and self._has_no_good_key():
            return _Result(ProbeOutcome.BAD_KEY, refusal.message)
        if trace.attempts:
            is_silent = trace.attempts[-1].fault is Fault.DEAD_AIR
            return _Result(ProbeOutcome.DEAD_AIR if is_silent else ProbeOutcome.FAILED, refusal.message)
        reasons = self._picker.skipped.values()
        codes = {reason.code for reason in reasons}
        text = "; ".join(dict.fromkeys(reason.text for reason in reasons)) or refusal.message
        if codes == {Why.NOT_AGREED}:
            return _Result(ProbeOutcome.SKIPPED, text)
        if self._has_no_good_key() or Why.NO_CREDIT in codes:
            return _Result(ProbeOutcome.BAD_KEY, text)
        return _Result(ProbeOutcome.RATE_LIMITED if Why.RATE_LIMITED in codes else ProbeOutcome.DOWN, text)

    def _has_no_good_key(self) -> bool:
        """Tells whether the probe's target has no working API key left. The result is False if it is in maintenance.

        The probe's target is the last one that was tried. If none was tried, it is the one that the probe named
        directly.
        """
        named = None if self._trace.pool else next(iter(self._picker.skipped), None)
        target = self._trace.target or named
        if not target or self._fleet.is_in_maintenance(target):
            return False
        backend = self._fleet.backends.get(target.server)
        return bool(backend and backend.has_no_good_key)

    def _sample(self, result: _Result) -> SampleView:
        trace = self._trace
        usage = trace.usage or TokenUsage()
        return SampleView(
            outcome=result.outcome,
            reason=result.reason,
            text="".join(self._answer.parts),
            finish_reason=self._answer.finish_reason,
            request_id=trace.id,
            pool=trace.pool,
            target=str(trace.target) if trace.target else None,
            seconds=trace.seconds or 0,
            first_token=trace.first_token,
            swapping=trace.swapping,
            prompt_tokens=usage.input or None,
            output_tokens=usage.output or None,
            tokens_per_second=trace.tokens_per_second,
            retried=[attempt.summary for attempt in trace.attempts[:-1] if attempt.outcome is not RequestOutcome.MOVED],
        )
