"""A router's /models/load and /models/unload, on the main port and on a server's own."""

import msgspec
from aiohttp import web

from llamasup.api.body_reader import Intake
from llamasup.api.replies import json_reply
from llamasup.backends.local import LocalServer
from llamasup.fleet import admin as steering
from llamasup.fleet.fleet import Fleet


class Named(msgspec.Struct):
    model: str


class Loading:
    """Both take their turn, and answer when they are done."""

    def __init__(self, fleet: Fleet, intake: Intake, server: str | None = None) -> None:
        self._fleet = fleet
        self._intake = intake
        self._server = server

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/models/load", self._load), web.post("/models/unload", self._unload)]

    async def _load(self, request: web.Request) -> web.Response:
        server, model = await self._named_in(request)
        await server.load(model)
        return json_reply({"success": True})

    async def _unload(self, request: web.Request) -> web.Response:
        server, model = await self._named_in(request)
        await server.unload(model)
        return json_reply({"success": True})

    async def _named_in(self, request: web.Request) -> tuple[LocalServer, str]:
        name = (await self._intake.fields(request, Named)).model
        if self._server:
            return self._fleet.own_server(self._server), name
        return steering.own_target(self._fleet, name)
