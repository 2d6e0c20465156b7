"""Provides what all ports share: the checks that every request passes, and the /health route."""

import logging
from collections.abc import Iterable, Mapping
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from llamasup.api.access import OPEN_PATHS, Access, Audience
from llamasup.api.connections import Connections, reset
from llamasup.api.replies import json_reply, refusal_reply
from llamasup.dispatch.dispatcher import Dispatcher
from llamasup.errors import Code, LlamasupError, Refusal
from llamasup.protocol.peers import HEARTBEAT_PATH
from llamasup.system.tasks import shortage_in

log = logging.getLogger(__name__)

_ANY_PATH = r"/{path:[\s\S]*}"
_ON_THE_MAIN_PORT = ("/admin/", "/v1/files", "/v1/batches")


class RequestGate:
    """Checks each request's key and origin, and turns whatever its handler raises into an error answer."""

    def __init__(self, dispatcher: Dispatcher, access: Access, connections: Connections) -> None:
        self._dispatcher = dispatcher
        self._access = access
        self._connections = connections

    def app(
        self, routes_for: Mapping[Audience, Iterable[web.RouteDef]], server: str | None, main_port: int
    ) -> web.Application:
        """Returns an application that serves the routes in `routes_for`, each restricted to its audience.

        If the application is for a server's own port, `server` is that server's name. For the main port it is None.
        """
        app = web.Application()
        health = [web.get(path, self._health) for path in OPEN_PATHS]
        fallback = web.route("*", _ANY_PATH, partial(_no_route, server, main_port))
        for audience, routes in ((Audience.CLIENTS, health), *routes_for.items(), (Audience.CLIENTS, [fallback])):
            for route in routes:
                # Each handler is wrapped directly, since a middleware would add three layers of calls to every request.
                handler = partial(self._admit, route.handler, audience)
                app.add_routes([web.route(route.method, route.path, handler, **route.kwargs)])
        app.on_response_prepare.append(self._add_headers)
        return app

    async def _health(self, request: web.Request) -> web.Response:
        if self._dispatcher.is_stopping:
            return json_reply({"status": "stopping"}, 503)
        return json_reply({"status": "ok"})

    async def _admit(self, handler: Handler, audience: Audience, request: web.Request) -> web.StreamResponse:
        self._connections.on_busy(request.protocol)
        try:
            self._access.check(request, audience)
            return web.Response(status=204) if self._access.is_preflight(request) else await handler(request)
        except Exception as error:
            refusal = _as_refusal(request, error)
            # Part of the answer is already sent, so the status cannot change. A reset shows that it is incomplete.
            if request.writer.output_size and request.transport:
                reset(request)
            return refusal_reply(request, refusal)
        finally:
            self._connections.on_idle(request.protocol)

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if "Origin" in request.headers:
            response.headers.update(self._access.cors_headers(request))
        is_stopping = self._dispatcher.is_stopping and request.path != HEARTBEAT_PATH
        if is_stopping or _has_unfinished_body(request):
            response.force_close()
            response.headers["Connection"] = "close"


def _has_unfinished_body(request: web.Request) -> bool:
    """Returns whether the request's body is broken, or has not all arrived.

    aiohttp may then close the connection after the answer. Without `Connection: close`, the client could send its next
    request on that connection, and lose the request.
    """
    return not request.content.is_eof() or request.content.exception() is not None


async def _no_route(server: str | None, main_port: int, request: web.Request) -> web.StreamResponse:
    path = request.path[:200]
    methods: set[str] = set()
    for resource in request.app.router.resources():
        _, allowed = await resource.resolve(request)
        methods |= allowed - {"*"}
    if methods:
        raise Refusal(Code.METHOD_NOT_ALLOWED, f"{path} takes {', '.join(sorted(methods))}.")
    hint = "The base URL ends in /v1."
    if path.startswith("/v1/v1/"):
        hint = "This client adds /v1 itself, so leave that out of its base URL."
    elif server and path.startswith(_ON_THE_MAIN_PORT):
        hint = f"This is the port of the server {server}. Use the main port, {main_port}."
    elif path.startswith("/admin/"):
        hint = "Check the path, and that the client and the daemon are of the same release."
    raise Refusal(Code.NOT_FOUND, f"There is no route {path} on this port. {hint}")


def _as_refusal(request: web.Request, error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case LlamasupError():
            return Refusal(Code.INTERNAL_ERROR, str(error))
        case ConnectionError():
            return Refusal(Code.BAD_REQUEST, "The connection was lost.")
    shortage = shortage_in(error)
    if shortage:
        log.warning("%s %s failed: %s", request.method, request.path[:200], shortage)
        return Refusal(Code.INTERNAL_ERROR, f"This host cannot do that now: {shortage}. Try again.")
    log.error("%s %s failed; this is a bug", request.method, request.path[:200], exc_info=error)
    return Refusal(Code.INTERNAL_ERROR, "llamasup failed on this request. Its log has the details.")
