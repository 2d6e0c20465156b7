"""Carries one answer to its client, and keeps the connection alive while there is nothing to send.

The first keep-alive fixes the status at 200. From then on a failure is an error event in a stream, and a dropped
connection otherwise, since SDKs take a JSON error under 200 for an answer.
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
from llamasup.protocol.stream import Event
from llamasup.system.timers import Timers

EVENT_STREAM = "text/event-stream"
_SAFE_IN_HEADERS = string.punctuation + " "
_TIMER_SLACK_SECONDS = 0.01
_LONGEST_QUESTION_SECONDS = 1  # by which a slow peer can delay a keep-alive
_LARGEST_SENT_AHEAD_BYTES = 32 * KIB  # a transport holds up its writer once it has 64 KiB unsent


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
        self._response: web.StreamResponse | None = None  # once something has been written
        self._sent_ahead: web.Response | None = None
        self._has_events = False
        self._answer_id = trace.id
        self._upstreams_answer_id: str | None = None  # if it is to be replaced by ours
        self._last_write = self._loop.time()
        self._keeping_alive: asyncio.Task[None] | None = None

    def __enter__(self) -> Self:
        if self._keep_alive_seconds:  # a timer costs less than a task, and most answers come before it
            self._timers.start(self._keep_alive_seconds, self._start_keeping_alive)
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        if self._keeping_alive:
            self._keeping_alive.cancel()
        elif self._keep_alive_seconds:
            self._timers.cancel(self._keep_alive_seconds, self._start_keeping_alive)

    async def send_events(self, events: Sequence[Event]) -> None:
        if not self._has_events:
            self._on_first_event(events[0])
        data = b"".join([event.raw for event in events])
        if self._upstreams_answer_id:
            data = data.replace(f'"{self._upstreams_answer_id}"'.encode(), f'"{self._answer_id}"'.encode())
        await self._write(data)

    async def send_sound(self, chunk: bytes, content_type: str) -> None:
        self._content_type = content_type
        await self._write(chunk)

    async def send_ahead(self, reply: Reply) -> None:
        """Sends only what the connection takes without waiting, since the request still holds its slot."""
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
            if not reply.body.lstrip().startswith((b"{", b"[")):  # a keep-alive has gone before it, and would spoil it
                return await self.fail(Refusal(Code.UPSTREAM_FAILED, "The answer is no JSON, and came too late."))
            await self._write(reply.body)
            return self._response
        try:  # the upstream has not streamed, although it was asked to
            events = self._dialect.as_events(msgspec.json.decode(reply.body, type=Json) | {"id": self._answer_id})
        except (msgspec.DecodeError, UnicodeError, RecursionError, TypeError, AttributeError):
            return await self.fail(Refusal(Code.UPSTREAM_FAILED, "The model's answer is neither a stream nor JSON."))
        await self._write(events)
        return self._response

    async def fail(self, refusal: Refusal, theirs: ModelError | None = None) -> web.StreamResponse:
        """Ends the answer with our refusal, or with the model's own error that it stands for."""
        if self._response is None:
            return refusal_reply(self._request, refusal, self._own_headers())
        if self._content_type == EVENT_STREAM:
            await self._write(self._dialect.error_event(refusal, self._answer_id, theirs))
        elif self._content_type == JSON_ANSWER and self._request.version >= HttpVersion11:
            # The missing last chunk makes it a failure for every program, and a person can still read why.
            body = self._dialect.wrap_error(theirs.as_json()) if theirs else self._dialect.error_body(refusal)
            await self._write(msgspec.json.encode(body))
            if self._request.transport:
                self._request.transport.close()
        else:
            reset(self._request)
        return self._response

    def _as_whole_response(self, reply: Reply) -> web.Response:
        return web.Response(body=reply.body, status=reply.status, headers=reply.headers | self._own_headers())

    def _on_first_event(self, event: Event) -> None:
        """Settles the answer's id. SDKs refuse a Responses stream whose id changes, so whoever spoke first names it."""
        self._has_events = True
        self._content_type = EVENT_STREAM
        theirs = self._dialect.answer_id_in(event.data)
        if self._response is None:
            self._answer_id = theirs or self._answer_id
        else:
            self._upstreams_answer_id = theirs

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
        except ConnectionError:  # the client left, a moment before the server cancels us for that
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
                if self._last_write == last_write:  # or the answer has come meanwhile, and may be whole
                    await self._write(self._sign_of_life(expected_wait))
            await asyncio.sleep(self._last_write + seconds - self._loop.time())

    async def _expected_wait(self, patience_seconds: float) -> float | None:
        """Returns how long a stream should still wait, here or on the host that has it. Only a stream can be told."""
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
            return b" "  # which may stand before any JSON
        return self._dialect.keep_alive(
            self._answer_id, self._call.body.model, is_first=self._response is None, seconds_left=expected_wait
        )


def _as_header(text: str) -> str:
    return text if text.isascii() and text.isprintable() else quote(text, _SAFE_IN_HEADERS, errors="replace")


def _as_refusal(error: ModelError) -> Refusal:
    """Returns a model's error as one of ours. It keeps the words, by which clients recognise a full context."""
    is_retryable = error.status >= 500 or error.status == 429
    message = error.message or f"The model answered {error.status}."
    return Refusal(Code.UPSTREAM_FAILED if is_retryable else Code.BAD_REQUEST, message)
