"""Serves /models/sse on a server's own port, which announces loads and unloads as a llama.cpp router does.

llama.cpp's chat page waits for these events.
"""

import asyncio
from dataclasses import dataclass, field

import msgspec
from aiohttp import web

from llamasup.api.access import Access, Audience, rights_of
from llamasup.config.target import Target
from llamasup.errors import Code, Refusal
from llamasup.fleet.fleet import Fleet
from llamasup.fleet.names import may_use_target
from llamasup.history.history import Became, Event, Topic
from llamasup.policy.swap_state import Phase

MAX_LISTENERS = 64
MAX_UNSENT_EVENTS = 256
KEEP_ALIVE_SECONDS = 15

_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-store", "X-Accel-Buffering": "no"}
_STATUSES: dict[Became, dict[str, object]] = {
    Became.LOADING: {"status": "loading"},
    Became.LOADED: {"status": "loaded"},
    Became.UNLOADED: {"status": "unloaded", "exit_code": 0},
    Became.FAILED: {"status": "unloaded", "exit_code": 1},
}


@dataclass(eq=False)
class _Listener:
    server: str
    port: int
    request: web.Request
    transport: asyncio.Transport
    unsent: asyncio.Queue[bytes] = field(default_factory=asyncio.Queue)

    def send(self, event: bytes) -> None:
        if self.unsent.qsize() < MAX_UNSENT_EVENTS:
            self.unsent.put_nowait(event)
        else:
            self.transport.abort()


class ModelEvents:
    def __init__(self, fleet: Fleet, access: Access) -> None:
        self._fleet = fleet
        self._access = access
        self._listeners: set[_Listener] = set()
        self._is_closed = False
        fleet.history.event_listeners.append(self._on_event)

    def routes(self, server: str) -> list[web.RouteDef]:
        async def stream(request: web.Request) -> web.StreamResponse:
            return await self._stream(request, server)

        return [web.get("/models/sse", stream, allow_head=False)]

    def close(self) -> None:
        """Disconnects all listeners, so that they do not delay the daemon's stop. The chat page reconnects itself."""
        self._is_closed = True
        for listener in self._listeners:
            listener.transport.abort()

    async def _stream(self, request: web.Request, server: str) -> web.StreamResponse:
        if self._is_closed or not request.transport:
            raise Refusal(Code.SHUTTING_DOWN, "llamasup is stopping.")
        if len(self._listeners) >= MAX_LISTENERS:
            raise Refusal(Code.QUEUE_FULL, f"{MAX_LISTENERS} clients follow /models/sse, which is the limit.")
        port = request.transport.get_extra_info("sockname")[1]
        listener = _Listener(server, port, request, request.transport)
        self._listeners.add(listener)
        try:
            self._send_residents(listener)
            response = web.StreamResponse(headers=_HEADERS)
            await response.prepare(request)
            while True:
                event = await _next_event(listener)
                # Access is checked for each event, since a reload may have revoked the key or changed its rights.
                self._access.check(request, Audience.CLIENTS)
                await response.write(event)
        finally:
            self._listeners.remove(listener)

    def _send_residents(self, listener: _Listener) -> None:
        """Tells a new listener which models are already loading or loaded.

        The chat page requests a load while it is still connecting, so it could miss that load's event.
        """
        supervisor = self._fleet.supervisors.get(listener.server)
        residents = supervisor.residents() if supervisor else {}
        for model, phase in residents.items():
            if phase is not Phase.UNLOADING:
                self._announce(listener, Target(listener.server, model), Became(phase))

    def _on_event(self, event: Event) -> None:
        if event.kind is Topic.RELOAD and event.state is Became.APPLIED:
            for listener in self._listeners:
                if self._is_on_its_servers_port(listener):
                    listener.send(_encoded({"model": "*", "event": "models_reload"}))
                else:
                    listener.transport.abort()  # the chat page reconnects, and so hears of the port's new server
        elif event.kind is Topic.MODEL and event.state in _STATUSES:
            target = Target.parse(event.subject)
            for listener in self._listeners:
                self._announce(listener, target, event.state)

    def _is_on_its_servers_port(self, listener: _Listener) -> bool:
        server = self._fleet.settings.hosted_servers.get(listener.server)
        return server is not None and server.port == listener.port

    def _announce(self, listener: _Listener, target: Target, state: Became) -> None:
        if listener.server == target.server and may_use_target(self._fleet, rights_of(listener.request), target):
            listener.send(self._status_event(target, state))

    def _status_event(self, target: Target, state: Became) -> bytes:
        data = _STATUSES[state]
        supervisor = self._fleet.supervisors.get(target.server)
        instance = supervisor.peek(target.model) if supervisor else None
        if instance and state is Became.LOADED:
            data = data | {"info": instance.listed | {"id": target.model}}
        name = "model_status" if state is Became.LOADING else "status_change"
        return _encoded({"model": target.model, "event": name, "data": data})


async def _next_event(listener: _Listener) -> bytes:
    try:
        return await asyncio.wait_for(listener.unsent.get(), KEEP_ALIVE_SECONDS)
    except TimeoutError:
        return b": keep-alive\n\n"


def _encoded(event: dict[str, object]) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(event)
