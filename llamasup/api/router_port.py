"""Serves /slots, /metrics and the chat page on a server's own port, so that the port can replace a llama.cpp router."""

from aiohttp import web

from llamasup.api.replies import json_reply
from llamasup.config.target import Target
from llamasup.engine import EngineError, Instance
from llamasup.errors import Code, LlamasupError, Refusal
from llamasup.fleet.fleet import Fleet
from llamasup.fleet.names import name_on_own_port

# These patterns match the files of llama.cpp's chat page. They match no API route, since none has a dot in its name.
_PAGE_FOLDERS = r"(?:(?:_app|recommended-mcp)/(?:[\w-]+/){0,4})?"
_PAGE_TYPES = "html|m?js|css|json|svg|ico|png|jpg|webp|woff2?|ttf|wasm|webmanifest"
_PAGE_FILES = ("/", rf"/{{file:{_PAGE_FOLDERS}[\w-][\w.-]*\.(?:{_PAGE_TYPES})}}")
_METRICS_TYPE = "text/plain; version=0.0.4"


class RouterPortRoutes:
    def __init__(self, fleet: Fleet, server: str) -> None:
        self._fleet = fleet
        self._server = server

    def client_routes(self) -> list[web.RouteDef]:
        return [web.get(path, self._page) for path in _PAGE_FILES]

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/slots", self._slots), web.get("/metrics", self._metrics)]

    async def _slots(self, request: web.Request) -> web.Response:
        instance = self._loaded_instance(request)
        try:
            slots = await instance.read_slots()
        except LlamasupError as error:
            raise self._unreadable(instance, error) from None
        if request.query.get("fail_on_no_slot") and slots and all(slot["is_processing"] for slot in slots):
            raise Refusal(Code.QUEUE_FULL, f"Every slot of {instance.spec.name} is busy.")
        return json_reply(slots)

    async def _metrics(self, request: web.Request) -> web.Response:
        instance = self._loaded_instance(request)
        try:
            text = await instance.read_metrics()
        except LlamasupError as error:
            raise self._unreadable(instance, error) from None
        if text is None:
            raise Refusal(Code.NO_TARGET, f"{instance.spec.name} sleeps, and reading does not wake it.")
        return web.Response(body=text, headers={"Content-Type": _METRICS_TYPE})

    async def _page(self, request: web.Request) -> web.Response:
        try:
            reply = await self._fleet.supervisor(self._server).engine.page(request.path)
        except EngineError as error:
            raise Refusal(Code.NO_TARGET, f"{self._server} is down: {error}") from None
        return web.Response(body=reply.body, status=reply.status, headers=reply.headers)

    def _loaded_instance(self, request: web.Request) -> Instance:
        """Returns the instance of the model that the query names or, if it names none, of the only resident model.

        It raises a Refusal if there is no such instance, or if the instance is broken or frozen.
        """
        supervisor = self._fleet.supervisor(self._server)
        residents = list(supervisor.residents())
        name = request.query.get("model")
        if not name and len(residents) != 1:
            raise Refusal(Code.BAD_REQUEST, f"Name a loaded model, as in {request.path}?model=NAME.")
        name = name_on_own_port(self._fleet, self._server, name) if name else residents[0]
        instance = supervisor.peek(name) or supervisor.peek(supervisor.find(name).name)
        if not (instance and instance.is_well):
            raise Refusal(Code.BAD_REQUEST, f"The model is not loaded, and reading does not load '{name[:200]}'.")
        if instance.is_frozen:
            raise Refusal(Code.NO_TARGET, f"{instance.spec.name} is frozen while background work is paused.")
        return instance

    def _unreadable(self, instance: Instance, error: LlamasupError) -> Refusal:
        return Refusal(Code.UPSTREAM_FAILED, f"{Target(self._server, instance.spec.name)}: {error}.")
