"""Serves llama.cpp's router routes for models (list, /props, load, unload) on the main port and on servers' ports."""

import time

import msgspec
from aiohttp import web

from llamasup.api.access import rights_of
from llamasup.api.body_reader import BodyReader
from llamasup.api.replies import json_reply
from llamasup.backends.base import Discard, Exchange
from llamasup.config.endpoints import ENDPOINT_AT
from llamasup.config.target import Target
from llamasup.dispatch.dispatcher import Dispatcher
from llamasup.fleet import loads
from llamasup.fleet.fleet import Fleet
from llamasup.fleet.names import name_on_own_port
from llamasup.history.trace import Trace
from llamasup.protocol.body import read_json
from llamasup.protocol.call import Call
from llamasup.reports.models import ModelList


class _Named(msgspec.Struct):
    model: str


class ModelRoutes:
    def __init__(self, fleet: Fleet, dispatcher: Dispatcher, bodies: BodyReader, server: str | None = None) -> None:
        self._fleet = fleet
        self._bodies = bodies
        self._server = server  # the server whose own port these routes are on, or None for the main port
        self._dispatcher = dispatcher
        self._created = int(time.time())

    def client_routes(self) -> list[web.RouteDef]:
        return [
            web.get("/v1/models", self._list),
            web.get("/models", self._list),
            web.get("/v1/models/{name:.+}", self._retrieve),
            web.get("/props", self._props),
        ]

    def page_routes(self) -> list[web.RouteDef]:
        """Returns the load route that llama.cpp's chat page needs. Only a server's own port serves that page."""
        return [web.post("/models/load", self._load)] if self._server else []

    def routes(self) -> list[web.RouteDef]:
        unload = web.post("/models/unload", self._unload)
        return [unload] if self._server else [unload, web.post("/models/load", self._load)]

    def _models_for(self, request: web.Request) -> ModelList:
        return ModelList(self._fleet, self._dispatcher.picker, self._server, rights_of(request))

    async def _list(self, request: web.Request) -> web.Response:
        entries = [entry.as_json(self._created) for entry in self._models_for(request).entries()]
        return json_reply({"object": "list", "data": entries})

    async def _retrieve(self, request: web.Request) -> web.Response:
        return json_reply(self._models_for(request).find(request.match_info["name"]).as_json(self._created))

    async def _props(self, request: web.Request) -> web.Response:
        name = name_on_own_port(self._fleet, self._server, request.query.get("model", ""))
        models = self._models_for(request)
        return json_reply(await models.props_of(name) if name else models.router_props())

    async def _load(self, request: web.Request) -> web.Response:
        """Loads a model, and answers only when it is loaded. llama.cpp's own router answers without waiting."""
        target = await self._target_in(request)
        is_from_the_chat_page = self._server is not None and "Origin" in request.headers
        if is_from_the_chat_page or not rights_of(request).is_admin:
            return await self._load_by_a_request(request, target)
        await loads.load(self._fleet, str(target))
        return json_reply({"success": True})

    async def _load_by_a_request(self, request: web.Request, target: Target) -> web.Response:
        """Loads `target` by dispatching an empty /tokenize request to it.

        The load is thus refused wherever an ordinary request would be, as in maintenance or when the key lacks the
        right.
        """
        raw = msgspec.json.encode({"model": target.model, "content": ""})
        body = read_json(raw, self._fleet.settings.config.limits.json_depth)
        call = Call(ENDPOINT_AT["/tokenize"], body, server=self._server, rights=rights_of(request))
        reply = await self._dispatcher.serve(Exchange(call, Trace(client=request.remote or ""), Discard()))
        if reply.error:
            return web.Response(body=reply.body, status=reply.status, content_type="application/json")
        return json_reply({"success": True})

    async def _unload(self, request: web.Request) -> web.Response:
        target = await self._target_in(request)
        await loads.unload(self._fleet, str(target))
        return json_reply({"success": True})

    async def _target_in(self, request: web.Request) -> Target:
        fields = await self._bodies.fields(request, _Named)
        return Target(self._server, fields.model) if self._server else loads.own_target(self._fleet, fields.model)
