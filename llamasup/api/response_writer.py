"""Writes one answer to its client, and sends keep-alives while there is nothing else to send.

The first keep-alive sends the headers, so the status is 200 from then on. A later failure is reported as an error event
if the answer is a stream. Otherwise the connection is dropped, because SDKs would treat a JSON error with status 200 as
a successful answer.
"""

import asyncio
import string
from collections.abc import Sequence
from contextlib import suppress
from types import TracebackType
from typing import Self
from urllib.parse import quote

import msgspec
from aiohttp import HttpVersion11, web

from llamasup.api.connections import reset
from llamasup.api.replies import refusal_reply
from llamasup.config.units import KIB
from llamasup.errors import Code, Refusal
from llamasup.history.trace import Trace
from llamasup.protocol.call import Call, Reply
from llamasup.protocol.dialects import dialect_of
from llamasup.protocol.headers import JSON_ANSWER, REQUEST_ID_HEADER, TARGET_HEADER, WEIGHTS_HEADER
from llamasup.protocol.json import Json
from llamasup.protocol.model_errors import ModelError
from llamasup.protocol.stream import StreamEvent
from llamasup.system.timers import Timers

EVENT_STREAM = "text/event-stream"
_SAFE_IN_HEADERS = string.punctuation + " "
_TIMER_SLACK_SECONDS = 0.01
_LONGEST_QUESTION_SECONDS = 1  # the longest that a keep-alive waits for a peer's estimate of the wait
_LARGEST_SENT_AHEAD_BYTES = 32 * KIB  # a write blocks once the transport has 64 KiB unsent


class ResponseWriter:
    """Writes the answer to a client's request. Keep-alives are sent while its `with` block runs."""

    def __init__(
        self, request: web.Request, call: Call, trace: Trace, keep_alive_seconds: float | None, timers: Timers
    ) -> None:
        self._request = request
        self._call = call
        self._trace = trace
        self._keep_alive_seconds = keep_alive_seconds
        self._timers = timers
        self._loop = asyncio.get_running_loop()
        self._dialect = dialect_of(call.endpoint)
        self._content_type = EVENT_STREAM if call.body.is_streamed else JSON_ANSWER
        self._response: web.StreamResponse | None = None  # set by the first write
        self._sent_ahead: web.Response | None = None
        self._has_events = False
        self._keep_alive_in_mid_answer: bytes | None = None  # set if the usual keep-alive would harm this stream
        self._answer_id = trace.id
        self._last_write = self._loop.time()
        self._keeping_alive: asyncio.Task[None] | None = None

    def __enter__(self) -> Self:
        # The task starts from a timer, because a timer is cheaper and most answers end before it fires.
        if self._keep_alive_seconds:
            self._timers.start(self._keep_alive_seconds, self._start_keeping_alive)
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        if self._keeping_alive:
            self._keeping_alive.cancel()
        elif self._keep_alive_seconds:
            self._timers.cancel(self._keep_alive_seconds, self._start_keeping_alive)

    @property
    def has_left(self) -> bool:
        transport = self._request.transport
        return not transport or transport.is_closing()

    @property
    def fails_by_dropping(self) -> bool:
        """Tells whether it is too late for an error status, in an answer that has no error events either."""
        return self._response is not None and self._content_type != EVENT_STREAM

    async def send_events(self, events: Sequence[StreamEvent]) -> None:
        if not self._has_events:
            self._on_first_event(events[0])
        data = b"".join([event.raw for event in events])
        if self._trace.replaced_answer_id:
            data = data.replace(f'"{self._trace.replaced_answer_id}"'.encode(), f'"{self._answer_id}"'.encode())
        await self._write(data)

    async def send_sound(self, chunk: bytes, content_type: str) -> None:
        self._content_type = content_type
        await self._write(chunk)

    async def send_ahead(self, reply: Reply) -> None:
        """Sends a complete reply before its request has released its slot, if that needs no waiting for the client.

        Waiting for a slow client would keep the slot from other requests. If the reply is not sent here, `finish` sends
        it.
        """
        transport = self._request.transport
        if self._response is not None or reply.body is None or len(reply.body) > _LARGEST_SENT_AHEAD_BYTES:
            return
        if not transport or transport.is_closing() or transport.get_write_buffer_size():
            return
        self._sent_ahead = self._as_whole_response(reply)
        await self._sent_ahead.prepare(self._request)
        await self._sent_ahead.write_eof()

    async def finish(self, reply: Reply) -> web.StreamResponse:
        if self._sent_ahead is not None:
            return self._sent_ahead
        if self._response is None:
            return self._as_whole_response(reply)
        if reply.body is None:
            return self._response
        if reply.error:
            return await self.fail(_as_refusal(reply.error), reply.error)
        if self._content_type != EVENT_STREAM:
            # A keep-alive space has already been sent. It is harmless before JSON, but would corrupt any other body.
            if not reply.body.lstrip().startswith((b"{", b"[")):
                return await self.fail(Refusal(Code.UPSTREAM_FAILED, "The answer is no JSON, and came too late."))
            await self._write(reply.body)
            return self._response
        try:  # the request asked for a stream, but the upstream sent a whole answer
            events = self._dialect.as_events(msgspec.json.decode(reply.body, type=Json) | {"id": self._answer_id})
        except (msgspec.DecodeError, UnicodeError, RecursionError, TypeError, AttributeError):
            return await self.fail(Refusal(Code.UPSTREAM_FAILED, "The model's answer is neither a stream nor JSON."))
        await self._write(events)
        return self._response

    async def fail(self, refusal: Refusal, theirs: ModelError | None = None) -> web.StreamResponse:
        """Ends the answer with an error.

        If `refusal` was made from an error that the model sent, `theirs` is that original error. If the response has
        already begun, the client gets `theirs` in place of `refusal`.
        """
        if self._response is None:
            return refusal_reply(self._request, refusal, self._own_headers())
        if self._content_type == EVENT_STREAM:
            await self._write(self._dialect.error_event(refusal, self._answer_id, theirs))
        elif self._content_type == JSON_ANSWER and self._request.version >= HttpVersion11:
            # Closing without the final HTTP chunk makes every program see a failure. The body tells a person why.
            body = self._dialect.wrap_error(theirs.as_json()) if theirs else self._dialect.error_body(refusal)
            await self._write(msgspec.json.encode(body))
            if self._request.transport:
                self._request.transport.close()
        else:
            reset(self._request)
        return self._response

    def _as_whole_response(self, reply: Reply) -> web.Response:
        return web.Response(body=reply.body, status=reply.status, headers=reply.headers | self._own_headers())

    def _on_first_event(self, event: StreamEvent) -> None:
        """Chooses the answer's id, and the form of its later keep-alives, when the upstream's first event arrives.

        SDKs reject a Responses stream whose id changes. So if a keep-alive has already sent an id that we made up, that
        id replaces the upstream's in all events. Otherwise the upstream's id is kept.
        """
        self._has_events = True
        self._content_type = EVENT_STREAM
        self._keep_alive_in_mid_answer = self._dialect.keep_alive_after(event.data)
        theirs = self._dialect.answer_id_in(event.data)
        if self._response is None:
            self._answer_id = theirs or self._answer_id
        else:
            self._trace.replaced_answer_id = theirs

    async def _write(self, data: bytes) -> None:
        self._last_write = self._loop.time()
        try:
            if self._response is None:
                headers = self._own_headers() | {"Content-Type": self._content_type, "X-Accel-Buffering": "no"}
                if self._content_type != JSON_ANSWER:
                    headers["Cache-Control"] = "no-cache"
                self._response = web.StreamResponse(headers=headers)
                await self._response.prepare(self._request)
            await self._response.write(data)
        except ConnectionError:
            # The client has disconnected, and aiohttp is about to cancel this handler anyway.
            raise asyncio.CancelledError from None

    def _own_headers(self) -> dict[str, str]:
        headers = {REQUEST_ID_HEADER: self._trace.id}
        target = self._trace.target
        if target:
            headers[TARGET_HEADER] = _as_header(str(target))
        if self._call.forwarded_to and self._trace.weights:
            headers[WEIGHTS_HEADER] = self._trace.weights
        return headers

    def _start_keeping_alive(self) -> None:
        assert self._keep_alive_seconds
        self._keeping_alive = asyncio.create_task(self._keep_alive(self._keep_alive_seconds))

    async def _keep_alive(self, seconds: float) -> None:
        while True:
            last_write = self._last_write
            if self._loop.time() - last_write >= seconds - _TIMER_SLACK_SECONDS:
                expected_wait = await self._expected_wait(min(seconds / 2, _LONGEST_QUESTION_SECONDS))
                # Skip the keep-alive if the answer was written during the wait above, since it may be complete.
                if self._last_write == last_write:
                    await self._write(self._sign_of_life(expected_wait))
            await asyncio.sleep(self._last_write + seconds - self._loop.time())

    async def _expected_wait(self, patience_seconds: float) -> float | None:
        """Returns how many more seconds the request is expected to wait, here or on the peer that has it.

        It returns None if that is unknown, or if the answer is not a stream, since only a stream's keep-alives can
        carry the estimate. A peer gets `patience_seconds` to answer.
        """
        if self._content_type != EVENT_STREAM:
            return None
        if self._trace.ask_peer_for_wait:
            with suppress(TimeoutError):
                async with asyncio.timeout(patience_seconds):
                    return await self._trace.ask_peer_for_wait()
        reason = self._trace.why_waiting()
        return reason.seconds_left if reason else None

    def _sign_of_life(self, expected_wait: float | None) -> bytes:
        if self._content_type != EVENT_STREAM:
            return b" "  # leading whitespace is valid in JSON
        if self._keep_alive_in_mid_answer:
            return self._keep_alive_in_mid_answer
        return self._dialect.keep_alive(
            self._answer_id, self._call.body.model, is_first=self._response is None, seconds_left=expected_wait
        )


def _as_header(text: str) -> str:
    return text if text.isascii() and text.isprintable() else quote(text, _SAFE_IN_HEADERS, errors="replace")


def _as_refusal(error: ModelError) -> Refusal:
    """Converts a model's error to a Refusal.

    The message is kept, since clients detect a full context by its wording.
    """
    is_retryable = error.status >= 500 or error.status == 429
    message = error.message or f"The model answered {error.status}."
    return Refusal(Code.UPSTREAM_FAILED if is_retryable else Code.BAD_REQUEST, message)
