"""Runs one request on one lease, from its start or from where it was interrupted, until it ends or is put back."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

import msgspec

from llamasup.backends.base import AttemptFailed, Discard, Exchange, other_weights
from llamasup.backends.followers import Recorder, SteppingAside
from llamasup.backends.relay import Follower, Unreachable, Upstream, relay
from llamasup.backends.services import Services
from llamasup.engine import Continuation, Instance
from llamasup.errors import LlamasupError
from llamasup.policy.attempts import Fault
from llamasup.protocol.answers.requests import with_fields
from llamasup.protocol.answers.shape import Carried
from llamasup.protocol.answers.splice import CannotContinue, NotRepeated, Splice
from llamasup.protocol.answers.transcript import Transcript
from llamasup.protocol.call import Reply
from llamasup.protocol.headers import JSON_ANSWER
from llamasup.supervisor.lease import Lease
from llamasup.supervisor.supervisor import Supervisor

_Answer = TypeVar("_Answer")

_EXIT_SECONDS = 1  # how long after a broken connection a process may take to be seen dead
_RELEASE_SECONDS = 2  # how long an instance may take to notice that a stream was closed
_POLL_SECONDS = 0.01


class LocalRun:
    def __init__(self, supervisor: Supervisor, services: Services, instance: Instance, exchange: Exchange) -> None:
        self._supervisor = supervisor
        self._services = services
        self._instance = instance
        self._exchange = exchange
        self._call = exchange.call
        self._slot: int | None = None

    async def as_it_is(self, on_output: Callable[[int], None]) -> Reply:
        """Relays the request in the ordinary way, without continuing an answer or recording a transcript."""
        return await self._relay(self._exchange, self._instance.spec.body_for(self._call), on_output)

    async def on_lease(self, lease: Lease) -> Reply:
        """Runs the request, and returns the model's answer or error. It may raise AttemptFailed or WasPutBack."""
        self._slot = lease.slot
        transcript = self._exchange.transcript
        if not transcript or not (self._instance.weights or self._exchange.continued_weights):
            return await self.as_it_is(lease.on_output)
        try:
            if self._call.body.is_streamed:
                return await self._stream(lease, transcript)
            return await self._assemble(lease, transcript)
        except NotRepeated:
            assert self._exchange.transcript
            self._exchange.transcript.sent.tokens = []  # so that all of the answer's text is prefilled
            await self._wait_for_its_slot()
            return await self.on_lease(lease)
        except CannotContinue as why:
            transcript.give_up(str(why))
            raise AttemptFailed(Fault.UNSUITED, f"{self._exchange.trace.target} has lost its answer") from None

    async def _stream(self, lease: Lease, transcript: Transcript) -> Reply:
        trace = self._exchange.trace
        body = self._call.body.raw
        splice = None
        if transcript.has_begun:
            if self._instance.weights != transcript.sent.weights:
                assert trace.target
                raise other_weights(trace.target)
            continuation = await self._continuation_of(transcript)
            body = with_fields(self._call.body, continuation.fields)
            splice = Splice(transcript, continuation.carried)
        transcript.sent.weights = self._instance.weights
        trace.weights = self._instance.weights
        follower = SteppingAside(transcript, splice, lease, self._exchange)
        lease.on_put_back = follower.on_put_back
        try:
            reply = await self._relay(self._exchange, body, lease.on_output, follower)
        finally:
            lease.on_put_back = None  # the request may keep its lease for another try
            follower.close()
        trace.usage = transcript.usage
        return reply

    async def _assemble(self, lease: Lease, earlier: Transcript) -> Reply:
        """Runs a non-streamed request as a stream, and builds the non-streamed answer from the events.

        If the request is then put back, closing the stream frees its slot at once, and the text written so far is kept.

        `earlier` is the transcript of the request's previous run, and is empty on the first run. The answer continues
        from that transcript's text if possible, and otherwise starts again.
        """
        call = self._call
        transcript = Transcript(call.endpoint, call.body)
        continuation = Continuation({}, Carried())
        if call.may_continue and earlier.sent.text_events and earlier.sent.weights == self._instance.weights:
            kept = earlier.for_a_new_try()
            with suppress(CannotContinue):  # the client has seen nothing, so the answer can always start again
                await self._ask_the_instance(self._instance.check_can_be_put_aside(call, kept.sent))
                continuation = await self._continuation_of(kept)
                transcript = kept
        transcript.sent.weights = self._instance.weights
        self._exchange.transcript = transcript
        splice = Splice(transcript, continuation.carried) if transcript.has_begun else None
        body = with_fields(call.body, continuation.fields | transcript.shape.stream_fields)
        unseen = Exchange(call, self._exchange.trace, Discard())
        reply = await self._relay(unseen, body, lease.on_output, Recorder(transcript, splice))
        if reply.body is not None:
            return reply
        unseen.trace.usage = transcript.usage
        answer = transcript.as_plain()
        if not answer:
            raise AttemptFailed(Fault.BAD_ANSWER, f"{unseen.trace.target} sent a stream that llamasup cannot read")
        return Reply(200, {"Content-Type": JSON_ANSWER}, msgspec.json.encode(answer))

    async def _wait_for_its_slot(self) -> None:
        """Waits until the instance has freed the slot of the stream just closed, or `_RELEASE_SECONDS` have passed.

        The request's next run can then get the same slot, and the prompt cache in it.
        """
        instance = self._instance
        with suppress(TimeoutError):
            async with asyncio.timeout(_RELEASE_SECONDS):
                while (await instance.busy_slots() or 0) >= instance.in_flight:  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_SECONDS)

    async def _continuation_of(self, transcript: Transcript) -> Continuation:
        return await self._ask_the_instance(self._instance.continuation_of(self._call, transcript.sent))

    async def _ask_the_instance(self, question: Awaitable[_Answer]) -> _Answer:
        try:
            return await question
        except LlamasupError as error:
            failure = AttemptFailed(Fault.CRASHED, f"{self._exchange.trace.target} could not continue: {error}")
            raise await self._with_its_cause(failure) from None

    async def _relay(
        self, exchange: Exchange, body: bytes, on_output: Callable[[int], None], follower: Follower | None = None
    ) -> Reply:
        """Relays to the instance. If the outcome shows that the instance is dead or broken, the supervisor is told."""
        instance = self._instance
        if self._slot is not None and instance.slot_files:
            body = instance.slot_files.body_in_slot(body, self._slot)
        upstream = Upstream(
            self._services.http,
            instance.url_of(self._call.endpoint.path),
            instance.headers(is_streamed=self._call.body.is_streamed or follower is not None),
            body,
            instance.diagnose,
            on_output=on_output,
            follower=follower,
            is_answer_final=True,
        )
        try:
            reply = await relay(upstream, exchange, self._services.timers)
        except AttemptFailed as failure:
            raise await self._with_its_cause(failure) from None
        if not reply.error:
            return reply
        why_dead = await instance.why_dead(0)
        why_broken = why_dead or instance.why_broken(reply.error, self._call.body)
        if why_broken:
            self._supervisor.on_broken(instance, why_broken)
        if why_broken and not self._exchange.is_committed:
            text = f"{exchange.trace.target} broke off its answer: {why_broken}"
            # What a process answers while it exits is nonsense, which the client should not see.
            raise AttemptFailed(Fault.CRASHED, text, reply=None if why_dead else reply)
        return reply

    async def _with_its_cause(self, failure: AttemptFailed) -> AttemptFailed:
        """Returns `failure`, with the cause of death added if the instance has died.

        A dead instance is also reported to the supervisor, to be replaced.
        """
        why_dead = await self._instance.why_dead(_EXIT_SECONDS)
        if not why_dead and isinstance(failure, Unreachable) and failure.was_refused:
            why_dead = "it has closed its port"  # after a SIGTERM, that may be long before it exits
        if not why_dead:
            return failure
        self._supervisor.on_broken(self._instance, why_dead)
        return AttemptFailed(failure.fault, f"{failure}: {why_dead}")
