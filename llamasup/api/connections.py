"""Closes client connections that are idle or no longer read, so that they cannot use up the available sockets."""

import asyncio
import fcntl
import resource
import socket
import struct
import termios
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from aiohttp import web
from aiohttp.http_exceptions import ContentEncodingError

from llamasup.api.replies import json_reply
from llamasup.errors import Code, Refusal
from llamasup.protocol.dialects import dialect_of
from llamasup.protocol.headers import ERROR_HEADER

MAX_IDLE = 4096


class _Backlog(NamedTuple):
    changed_at: float
    unread_bytes: int


class Connections:
    """Tracks idle and blocked client connections, and closes those that stay so for too long.

    A connection is *idle* while no handler runs for it. It is *blocked* while we have buffered output that its client
    has not read yet.
    """

    def __init__(self, timeout: Callable[[], float]) -> None:
        self._idle: OrderedDict[web.RequestHandler, float] = OrderedDict()
        self._blocked: dict[web.RequestHandler, _Backlog] = {}
        self._timeout = timeout
        self._max_idle = min(MAX_IDLE, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)

    @property
    def has_unsent_bytes(self) -> bool:
        return any(_unsent_bytes(connection) for connection in self._blocked)

    def on_busy(self, connection: web.RequestHandler) -> None:
        self._idle.pop(connection, None)

    def on_idle(self, connection: web.RequestHandler) -> None:
        if connection.transport:
            self._idle[connection] = time.monotonic()
            self._idle.move_to_end(connection)
            if len(self._idle) > self._max_idle:
                longest_idle, _ = self._idle.popitem(last=False)
                _end(longest_idle)

    def on_blocked(self, connection: web.RequestHandler) -> None:
        self._blocked[connection] = _Backlog(time.monotonic(), 0)

    def forget(self, connection: web.RequestHandler) -> None:
        self._idle.pop(connection, None)
        self._blocked.pop(connection, None)

    async def keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(min(self._timeout() / 4, 5))
            now = time.monotonic()
            for connection in list(self._blocked):
                self._look_at_blocked(connection, now)
            while self._idle and now - next(iter(self._idle.values())) > self._timeout():
                longest_idle, _ = self._idle.popitem(last=False)
                _end(longest_idle)

    def _look_at_blocked(self, connection: web.RequestHandler, now: float) -> None:
        """Closes the connection if its client has read nothing within the timeout. A slow reader is never closed."""
        if not _unsent_bytes(connection):
            del self._blocked[connection]
            return
        before = self._blocked[connection]
        unread_bytes = _unsent_bytes(connection) + _bytes_in_kernel(connection)
        if unread_bytes != before.unread_bytes:
            self._blocked[connection] = _Backlog(now, unread_bytes)
        elif now - before.changed_at > self._timeout():
            _end(connection)
        # A non-streamed answer is written after its handler returns, so restart the idle timer while it is sent.
        if connection in self._idle:
            self.on_idle(connection)


class Connection(web.RequestHandler):
    def __init__(self, server: web.Server, connections: Connections) -> None:
        super().__init__(server, loop=asyncio.get_running_loop(), access_log=None)  # type: ignore[arg-type]
        self._all = connections

    def hand_to(self, server: web.Server) -> None:
        """Has the aiohttp server `server` answer this connection's later requests. A running one is not disturbed."""
        self._request_factory = server.request_factory
        self._request_handler = server.request_handler

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._all.on_idle(self)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._all.forget(self)
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._all.on_blocked(self)

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> web.StreamResponse:
        """Replaces aiohttp's plain-text answer to a malformed request with a JSON error, like all our other errors."""
        plain = super().handle_error(request, status, exc, message)
        if status != 400:
            return plain
        text = "The request is not valid HTTP."
        if isinstance(exc, ContentEncodingError):
            text = "This Content-Encoding cannot be read. Use gzip, deflate, zstd or none."
        refusal = Refusal(Code.BAD_REQUEST, text)
        response = json_reply(dialect_of(None).error_body(refusal), refusal.status, {ERROR_HEADER: refusal.code})
        response.force_close()
        return response

    def log_exception(self, *args: Any, **kwargs: Any) -> None:
        """Logs nothing, because aiohttp's message about malformed HTTP may quote an API key.

        Errors in our own handlers are logged by `RequestGate`.
        """


def reset(request: web.BaseRequest) -> None:
    """Aborts the connection with a TCP reset, so that the client can tell that the answer is incomplete.

    In HTTP/1.0, which nginx uses, an ordinary close marks the end of a complete answer.
    """
    transport = request.transport
    if not transport:
        return
    with suppress(OSError):
        without_lingering = struct.pack("ii", 1, 0)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, without_lingering)
    transport.abort()


def _unsent_bytes(connection: web.RequestHandler) -> int:
    return connection.transport.get_write_buffer_size() if connection.transport else 0


def _bytes_in_kernel(connection: web.RequestHandler) -> int:
    """Returns the number of bytes in the kernel's send queue for this connection.

    That queue can hold megabytes. So our own write buffer shrinks only rarely, and is not enough to show that a slow
    client is still reading.
    """
    assert connection.transport
    try:
        answer = fcntl.ioctl(connection.transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
    except OSError:
        return 0
    return int(struct.unpack("i", answer)[0])


def _end(connection: web.RequestHandler) -> None:
    if connection.transport:
        connection.transport.abort()
