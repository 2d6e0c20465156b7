"""Carries one answer to its client, and keeps the connection alive while there is nothing to send.

The first keep-alive fixes the status at 200. From then on a failure is an error event in a stream, and a dropped
connection otherwise, since SDKs take a JSON error under 200 for an answer.
"""

import asyncio
import json
import string
from contextlib import suppress
from types import TracebackType
from urllib.parse import quote

from aiohttp import web

from llamasup.api.replies import refusal_reply
from llamasup.errors import Code, Refusal
from llamasup.protocol.call import Call, Reply
from llamasup.protocol.dialects import dialect_of
from llamasup.system.timers import Timers

TARGET_HEADER = "X-Llamasup-Target"

_STREAM = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_PLAIN = {"Content-Type": "application/json; charset=utf-8", "X-Accel-Buffering": "no"}
_SAFE_IN_HEADERS = string.punctuation + " "


class Outlet:
    def __init__(self, request: web.Request, call: Call, keep_alive: float | None, timers: Timers) -> None:
        self._request, self._call, self._period, self._timers = request, call, keep_alive, timers
        self._loop = asyncio.get_running_loop()
        self._response: web.StreamResponse | None = None
        self._dialect = dialect_of(call.path)
        self._is_stream, self._has_events = call.body.is_streamed, False
        self._answer_id, self._renamed = call.trace.id, b""
        self._last_write = self._loop.time()
        self._keeper: asyncio.Task[None] | None = None

    def __enter__(self) -> "Outlet":
        if self._period:  # a timer costs less than a task, and most answers come before it
            self._timers.start(self._period, self._start_keeping_alive)
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        if self._keeper:
            self._keeper.cancel()
        elif self._period:
            self._timers.cancel(self._period, self._start_keeping_alive)

    async def emit(self, events: bytes) -> None:
        """SDKs refuse a Responses stream whose id changes, so whoever speaks first names the answer."""
        if not self._has_events and not self._call.audio_type:
            self._has_events = self._is_stream = True
            theirs = self._dialect.answer_id_in(events)
            if theirs and self._response is not None:
                self._renamed = f'"{theirs}"'.encode()
            elif theirs:
                self._answer_id = theirs
        await self._write(events.replace(self._renamed, f'"{self._answer_id}"'.encode()) if self._renamed else events)

    async def finish(self, reply: Reply) -> web.StreamResponse:
        if self._response is None:
            return web.Response(body=reply.body, status=reply.status, headers=reply.headers | self._headers())
        if reply.status != 200:
            return await self.fail(_as_refusal(reply))
        if reply.body is not None:
            await self._write(b"data: %b\n\n" % reply.body.replace(b"\n", b"") if self._is_stream else reply.body)
        return self._response

    async def fail(self, refusal: Refusal) -> web.StreamResponse:
        if self._response is None:
            return refusal_reply(self._request, refusal, self._headers())
        if self._is_stream and not self._call.audio_type:
            await self._write(self._dialect.error_event(refusal, self._answer_id))
        elif self._request.transport:
            self._request.transport.abort()
        return self._response

    async def _write(self, data: bytes) -> None:
        self._last_write = self._loop.time()
        try:
            if self._response is None:
                headers = self._headers() | (_STREAM if self._is_stream else _PLAIN)
                if self._call.audio_type:
                    headers["Content-Type"] = self._call.audio_type
                self._response = web.StreamResponse(headers=headers)
                await self._response.prepare(self._request)
            await self._response.write(data)
        except ConnectionError:  # the client left, a moment before the server cancels us for that
            raise asyncio.CancelledError from None

    def _headers(self) -> dict[str, str]:
        trace = self._call.trace
        target = {TARGET_HEADER: _as_header(trace.target)} if trace.target else {}
        return {"X-Request-Id": trace.id, **target}

    def _start_keeping_alive(self) -> None:
        assert self._period
        self._keeper = asyncio.create_task(self._keep_alive(self._period))

    async def _keep_alive(self, period: float) -> None:
        while True:
            if self._loop.time() - self._last_write >= period - 0.01:
                event = self._dialect.keep_alive(
                    self._answer_id, self._call.body.model, is_first=self._response is None
                )
                await self._write(event if self._is_stream else b" ")
            await asyncio.sleep(self._last_write + period - self._loop.time())


def _as_header(text: str) -> str:
    return text if text.isascii() and text.isprintable() else quote(text, _SAFE_IN_HEADERS, errors="replace")


def _as_refusal(reply: Reply) -> Refusal:
    """Keeps the upstream's words: clients recognise a full context by them."""
    message = f"The model answered {reply.status}."
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        message = str(json.loads(reply.body or b"")["error"]["message"])
    return Refusal(Code.BAD_REQUEST if reply.status < 500 and reply.status != 429 else Code.UPSTREAM_FAILED, message)
