"""Reads request bodies, and enforces the limits on their size, their upload speed and their combined memory."""

import asyncio
import io
import time
from collections.abc import Callable
from typing import TypeVar

import msgspec
from aiohttp import web

from llamasup.config.schema import Limits
from llamasup.config.units import KIB, MIB, show_duration, show_size
from llamasup.errors import Code, Refusal
from llamasup.protocol.body import LARGE_BYTES
from llamasup.protocol.nesting import is_deeper_than
from llamasup.system.heap import Heap

SLOWEST_BYTES_PER_SECOND = 16 * KIB
MAX_FIELDS_BYTES = MIB

_Fields = TypeVar("_Fields")


class BodyReader:
    def __init__(self, limits: Callable[[], Limits]) -> None:
        self.held_bytes = 0
        self._limits = limits
        self._heap = Heap(LARGE_BYTES)

    async def take(self, request: web.Request, max_bytes: int | None = None) -> bytes:
        """Reads and returns the body, or raises a Refusal if the body breaks a limit or cannot be decoded.

        The body counts against `limits.queued_bytes` until it is passed to `give_back`. If `max_bytes` is given, it
        replaces `limits.body`, and the body is accepted even if `limits.queued_bytes` is used up.
        """
        announced = request.content_length or 0
        self._check(announced, announced, max_bytes)
        content = request.content
        deadline = time.monotonic() + self._limits().client_timeout
        received = io.BytesIO()  # joining a list of chunks would hold the body in memory twice
        size = 0
        try:
            while not content.at_eof():
                chunk = content.read_nowait() or await self._next_chunk(request, deadline, size)
                self._check(size + len(chunk), len(chunk), max_bytes)
                received.write(chunk)
                size += len(chunk)
                self.held_bytes += len(chunk)
            return received.getvalue()
        except BaseException as error:
            self._release(size)
            if isinstance(error, web.RequestPayloadError):
                raise Refusal(Code.BAD_REQUEST, "The body does not match its Content-Encoding or length.") from None
            raise

    def give_back(self, body: bytes) -> None:
        self._release(len(body))

    async def fields(self, request: web.Request, kind: type[_Fields]) -> _Fields:
        """Reads a small JSON body for one of llamasup's own routes, and decodes it as `kind`.

        An empty body is read as `{}`.
        """
        raw = await self.take(request, MAX_FIELDS_BYTES)
        self.give_back(raw)
        try:
            if is_deeper_than(raw, self._limits().json_depth):
                raise msgspec.DecodeError("it nests too deeply")
            return msgspec.json.decode(raw or b"{}", type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise Refusal(Code.BAD_REQUEST, f"The body is not the JSON that this route takes: {error}.") from None

    def _release(self, size: int) -> None:
        self.held_bytes -= size
        self._heap.on_released(size, time.monotonic())

    async def _next_chunk(self, request: web.Request, deadline: float, size: int) -> bytes:
        try:
            async with asyncio.timeout(deadline + size / SLOWEST_BYTES_PER_SECOND - time.monotonic()):
                return await request.content.readany()
        except TimeoutError:
            allowed = show_duration(self._limits().client_timeout)
            raise Refusal(Code.REQUEST_TIMEOUT, f"The body came too slowly (client_timeout is {allowed}).") from None

    def _check(self, size: int, more: int, max_bytes: int | None) -> None:
        """Raises a Refusal if a body of `size` bytes breaks a limit.

        `more` is the part of `size` that is not yet included in `held_bytes`.
        """
        limits = self._limits()
        if size > (max_bytes or limits.body):
            limit = show_size(max_bytes) if max_bytes else f"limits.body, {show_size(limits.body)}"
            raise Refusal(Code.BODY_TOO_LARGE, f"The body is larger than {limit}.")
        # Callers with their own `max_bytes` are exempt, so that admin routes still work when the queue is full.
        if not max_bytes and self.held_bytes + more > limits.queued_bytes:
            text = f"Other requests hold {show_size(self.held_bytes)}. Try again later, or raise limits.queued_bytes."
            raise Refusal(Code.QUEUE_FULL, text)
