"""What a server's own port offers beside inference, so that it can stand in for a bare llama.cpp router."""

import aiohttp
import msgspec
from aiohttp import web

from llamasup.api.intake import Intake
from llamasup.api.replies import json_reply
from llamasup.dispatch.fleet import Fleet
from llamasup.dispatch.local import LocalServer
from llamasup.errors import Code, Refusal
from llamasup.llama.router import CONTROL_SECONDS, RouterError

# The files of llama.cpp's chat page. No API route has a dot in its name.
_PAGE_FILES = ("/", r"/{file:(?:_app/(?:[\w-]+/){0,4})?\w[\w.-]*\.(?:html|js|css|svg|ico|png|woff2?|webmanifest)}")
_PAGE_HEADERS = ("Content-Type", "Content-Encoding", "Cross-Origin-Embedder-Policy", "Cross-Origin-Opener-Policy")


class Named(msgspec.Struct):
    model: str


class RouterPort:
    def __init__(self, fleet: Fleet, intake: Intake, server: str) -> None:
        self._fleet, self._intake, self._name = fleet, intake, server

    def routes(self) -> list[web.RouteDef]:
        page = [web.get(path, self._page) for path in _PAGE_FILES]
        return [web.post("/models/load", self._load), web.post("/models/unload", self._unload), *page]

    @property
    def _server(self) -> LocalServer:
        if self._name not in self._fleet.local:
            raise Refusal(Code.NO_TARGET, f"{self._name} was taken out of the config.")
        return self._fleet.local[self._name]

    async def _load(self, request: web.Request) -> web.Response:
        await self._server.load((await self._intake.fields(request, Named)).model)
        return json_reply({"success": True})

    async def _unload(self, request: web.Request) -> web.Response:
        await self._server.unload((await self._intake.fields(request, Named)).model)
        return json_reply({"success": True})

    async def _page(self, request: web.Request) -> web.Response:
        try:
            router = await self._server.controller.routers.ready()
            async with router.http.get(
                router.url + request.path,
                headers={**router.auth, "Connection": "close", "Accept-Encoding": "gzip"},  # older builds need gzip
                timeout=aiohttp.ClientTimeout(total=CONTROL_SECONDS),
                auto_decompress=False,
            ) as reply:
                headers = {name: reply.headers[name] for name in _PAGE_HEADERS if name in reply.headers}
                return web.Response(body=await reply.read(), status=reply.status, headers=headers)
        except (RouterError, aiohttp.ClientError, TimeoutError) as error:
            raise Refusal(Code.NO_TARGET, f"{self._name} is down: {error}") from None
