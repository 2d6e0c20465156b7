"""What a server's own port offers beside inference, so that it can stand in for a bare llama.cpp router."""

import aiohttp
from aiohttp import web

from llamasup.api.replies import json_reply
from llamasup.backends.local import LocalServer
from llamasup.errors import Code, Refusal
from llamasup.fleet.fleet import Fleet
from llamasup.llama.child import Child, ChildRefusal
from llamasup.llama.readings import read_metrics, read_slots
from llamasup.llama.router import CONTROL_SECONDS, RouterError

# The files of llama.cpp's chat page. No API route has a dot in its name.
_PAGE_FOLDERS = r"(?:(?:_app|recommended-mcp)/(?:[\w-]+/){0,4})?"
_PAGE_TYPES = "html|m?js|css|json|svg|ico|png|jpg|webp|woff2?|ttf|wasm|webmanifest"
_PAGE_FILES = ("/", rf"/{{file:{_PAGE_FOLDERS}[\w-][\w.-]*\.(?:{_PAGE_TYPES})}}")
_PAGE_HEADERS = ("Content-Type", "Content-Encoding", "Cross-Origin-Embedder-Policy", "Cross-Origin-Opener-Policy")
_METRICS_TYPE = "text/plain; version=0.0.4"


class RouterPort:
    def __init__(self, fleet: Fleet, server: str) -> None:
        self._fleet = fleet
        self._name = server

    def routes(self) -> list[web.RouteDef]:
        page = [web.get(path, self._page) for path in _PAGE_FILES]
        return [web.get("/slots", self._slots), web.get("/metrics", self._metrics), *page]

    @property
    def _server(self) -> LocalServer:
        return self._fleet.own_server(self._name)

    async def _slots(self, request: web.Request) -> web.Response:
        child = self._loaded_child(request)
        try:
            slots = await read_slots(child)
        except ChildRefusal as refusal:
            raise Refusal(Code.UPSTREAM_FAILED, f"{self._name}/{child.model.name}: {refusal}.") from None
        if request.query.get("fail_on_no_slot") and slots and all(slot["is_processing"] for slot in slots):
            raise Refusal(Code.QUEUE_FULL, f"Every slot of {child.model.name} is busy.")
        return json_reply(slots)

    async def _metrics(self, request: web.Request) -> web.Response:
        child = self._loaded_child(request)
        try:
            text = await read_metrics(child)
        except ChildRefusal as refusal:
            raise Refusal(Code.UPSTREAM_FAILED, f"{self._name}/{child.model.name}: {refusal}.") from None
        if text is None:
            raise Refusal(Code.NO_TARGET, f"{child.model.name} sleeps, and reading does not wake it.")
        return web.Response(body=text, headers={"Content-Type": _METRICS_TYPE})

    def _loaded_child(self, request: web.Request) -> Child:
        """Returns the process of the model that the query names, or of the only one that is loaded."""
        children = self._server.controller.children
        name = request.query.get("model") or (next(iter(children)) if len(children) == 1 else "")
        if not name:
            raise Refusal(Code.BAD_REQUEST, f"Name a loaded model, as in {request.path}?model=NAME.")
        child = children.get(name) or children.get(self._server.model(name).name)
        if not (child and child.is_well):
            raise Refusal(Code.BAD_REQUEST, f"The model is not loaded, and reading does not load '{name[:200]}'.")
        if child.frozen.is_running:
            raise Refusal(Code.NO_TARGET, f"{child.model.name} is frozen while background work is paused.")
        return child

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
