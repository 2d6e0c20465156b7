"""Ends client connections that hold a socket and do nothing with it, so that they cannot starve the others."""

import asyncio
import resource
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from aiohttp import web

MAX_IDLE = 4096


class Connections:
    """A connection is *idle* while no handler runs for it, and *blocked* while its client is behind with our bytes."""

    def __init__(self, timeout: Callable[[], float]) -> None:
        self._idle: OrderedDict[web.RequestHandler, float] = OrderedDict()
        self.blocked: dict[web.RequestHandler, tuple[float, int]] = {}  # when it last took any, and how many are left
        self._timeout = timeout
        self._max_idle = min(MAX_IDLE, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)

    def on_busy(self, connection: web.RequestHandler) -> None:
        self._idle.pop(connection, None)

    def on_idle(self, connection: web.RequestHandler) -> None:
        if connection.transport:
            self._idle[connection] = time.monotonic()
            self._idle.move_to_end(connection)
            if len(self._idle) > self._max_idle:
                _end(self._idle.popitem(last=False)[0])

    def forget(self, connection: web.RequestHandler) -> None:
        self._idle.pop(connection, None)
        self.blocked.pop(connection, None)

    async def keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(min(self._timeout() / 4, 5))
            now = time.monotonic()
            for connection, (since, unsent_before) in list(self.blocked.items()):
                unsent = connection.transport.get_write_buffer_size() if connection.transport else 0
                if unsent != unsent_before:
                    self.blocked[connection] = now, unsent
                elif now - since > self._timeout():
                    _end(connection)
                if connection in self._idle:  # a plain answer is written after its handler has returned
                    self.on_idle(connection)
            while self._idle and now - next(iter(self._idle.values())) > self._timeout():
                _end(self._idle.popitem(last=False)[0])


class Connection(web.RequestHandler):
    def __init__(self, server: web.Server, connections: Connections) -> None:
        super().__init__(server, loop=asyncio.get_running_loop(), access_log=None)  # type: ignore[arg-type]
        self._all = connections

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._all.on_idle(self)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._all.forget(self)
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._all.blocked[self] = time.monotonic(), 0

    def resume_writing(self) -> None:
        self._all.blocked.pop(self, None)
        super().resume_writing()

    def log_exception(self, *args: Any, **kwargs: Any) -> None:
        """Logs nothing. The gate logs our own errors, and the rest is malformed HTTP, which may quote a key."""


def _end(connection: web.RequestHandler) -> None:
    if connection.transport:
        connection.transport.abort()
