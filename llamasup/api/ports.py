"""Manages the listening sockets: the main port, and one for each server that has a `port`."""

import asyncio
import errno
import logging
import os
import socket
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakSet

from aiohttp import web

from llamasup.api.connections import Connection, Connections
from llamasup.config.loader import Settings
from llamasup.config.units import Address
from llamasup.errors import ConfigError

log = logging.getLogger(__name__)

BACKLOG = 2048
_LAST_WRITES_SECONDS = 1
_UPDATE_SOCKET = "run `llamasup init --service`"


@dataclass
class _Port:
    socket: socket.socket
    server: str | None = None  # the main port has none
    listener: asyncio.Server | None = None

    def close(self) -> None:
        (self.listener or self.socket).close()


class Ports:
    def __init__(
        self, app_for: Callable[[str | None], web.Application], connections: Connections, given: list[socket.socket]
    ) -> None:
        """`given` holds the sockets that systemd has passed to us. They are used instead of binding those ports."""
        self._app_for = app_for
        self._connections = connections
        self._given = {sock.getsockname()[1]: sock for sock in given}
        self._ports: dict[int, _Port] = {}
        self._runners: dict[str | None, web.AppRunner] = {}
        # The connections are kept by port number, and not in `_Port`. A connection stays open when a reload closes its
        # port, and a later reload may open that port again.
        self._accepted: defaultdict[int, WeakSet[Connection]] = defaultdict(WeakSet)

    def reserve(self, settings: Settings) -> None:
        """Binds the ports that `settings` needs and that are not bound yet.

        If one cannot be bound, all the newly bound ports are released, and the error is raised. Clients that connect to
        a new port wait in its listen backlog until `serve` is called.
        """
        try:
            for number, server in _wanted(settings).items():
                if number not in self._ports:
                    self._ports[number] = _Port(self._bind(settings, number, server))
        except ConfigError:
            self.release_reserved()
            raise

    def release_reserved(self) -> None:
        for number in [number for number, port in self._ports.items() if not port.listener]:
            self._ports.pop(number).close()

    async def serve(self, settings: Settings) -> None:
        wanted = _wanted(settings)
        for number in self._ports.keys() - wanted.keys():
            self._ports.pop(number).close()
        for number in self._given.keys() - wanted.keys():
            log.warning("llamasup.socket holds port %d, where clients now wait in vain; %s", number, _UPDATE_SOCKET)
        for number, server in wanted.items():
            if server not in self._runners:
                app = self._app_for(server)
                self._runners[server] = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
                await self._runners[server].setup()
            port = self._ports[number]
            port.server = server
            for connection in self._accepted[number]:
                connection.hand_to(self._web_server_of(port))
            port.listener = port.listener or await self._listen(number, port)

    def stop_accepting(self) -> None:
        """Closes every port. With systemd socket activation, new clients then wait for the next daemon."""
        while self._ports:
            self._ports.popitem()[1].close()

    async def close(self) -> None:
        self.stop_accepting()
        deadline = asyncio.get_running_loop().time() + _LAST_WRITES_SECONDS
        while self._connections.has_unsent_bytes and asyncio.get_running_loop().time() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        await asyncio.gather(*(runner.cleanup() for runner in self._runners.values()))

    def _web_server_of(self, port: _Port) -> web.Server:
        server = self._runners[port.server].server
        assert server
        return server

    async def _listen(self, number: int, port: _Port) -> asyncio.Server:
        def connect() -> Connection:
            connection = Connection(self._web_server_of(port), self._connections)
            self._accepted[number].add(connection)
            return connection

        return await asyncio.get_running_loop().create_server(connect, sock=port.socket, backlog=BACKLOG)

    def _bind(self, settings: Settings, number: int, server: str | None) -> socket.socket:
        config = settings.config
        keys = ["servers", server, "port"] if server else ["listen"]
        given = self._given.get(number)
        if given:
            address = Address(*given.getsockname()[:2])
            if address.is_loopback == config.listen.is_loopback:
                return given.dup()
            text = f"llamasup.socket listens on {address}, not on {config.listen.host}; {_UPDATE_SOCKET}"
            raise ConfigError([settings.document.problem(keys, text)])
        address = Address(config.listen.host, number)
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        try:
            return socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=address.host == "::")
        except OSError as error:
            text = f"cannot listen on {address}: {_cause_of(error)}"
            if error.errno == errno.EADDRINUSE:
                text = f"{address} is in use. Stop the program that has it, or choose another port."
            raise PortError([settings.document.problem(keys, text)]) from None


class PortError(ConfigError):
    """Reports that a port cannot be bound. Unlike other config errors, this may go away without any edit."""


def _cause_of(error: OSError) -> str:
    """Returns the system's words for the error, without the address that Python adds to them."""
    is_from_the_resolver = isinstance(error, socket.gaierror)
    return os.strerror(error.errno) if error.errno and not is_from_the_resolver else str(error)


def _wanted(settings: Settings) -> dict[int, str | None]:
    """Maps each port number to listen on to its server's name. The main port maps to None."""
    own: dict[int, str | None] = {server.port: name for name, server in settings.hosted_servers.items() if server.port}
    return {settings.config.listen.port: None} | own
