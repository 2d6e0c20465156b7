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
    """A connection is *idle* while no handler runs for it, and *blocked* while its client takes none of our bytes."""

    def __init__(self, timeout: Callable[[], float]) -> None:
        self.idle: OrderedDict[web.RequestHandler, float] = OrderedDict()
        self.blocked: OrderedDict[web.RequestHandler, float] = OrderedDict()
        self._timeout = timeout
        self._max_idle = min(MAX_IDLE, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)

    def on_idle(self, connection: web.RequestHandler) -> None:
        if connection.transport:
            self.idle[connection] = time.monotonic()
            if len(self.idle) > self._max_idle:
                _end_oldest(self.idle)

    async def keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(min(self._timeout() / 4, 5))
            too_old = time.monotonic() - self._timeout()
            for since in (self.idle, self.blocked):
                while since and next(iter(since.values())) < too_old:
                    _end_oldest(since)


class Connection(web.RequestHandler):
    def __init__(self, server: web.Server, connections: Connections) -> None:
        super().__init__(server, loop=asyncio.get_running_loop(), access_log=None)  # type: ignore[arg-type]
        self._all = connections

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._all.on_idle(self)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._all.idle.pop(self, None)
        self._all.blocked.pop(self, None)
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._all.blocked[self] = time.monotonic()

    def resume_writing(self) -> None:
        self._all.blocked.pop(self, None)
        super().resume_writing()

    def log_exception(self, *args: Any, **kwargs: Any) -> None:
        """Our own errors are logged by the middleware. What is left is malformed HTTP, which may quote a key."""


def _end_oldest(since: OrderedDict[web.RequestHandler, float]) -> None:
    connection, _ = since.popitem(last=False)
    if connection.transport:
        connection.transport.abort()
