"""The model list and /props, on the main port and on a server's own. They load nothing and wake nothing."""

import time

from aiohttp import web

from llamasup.api.replies import json_reply
from llamasup.backends.peer import ModelNews
from llamasup.config.schema import OwnedServer, Pool
from llamasup.dispatch.dispatcher import Dispatcher
from llamasup.dispatch.routing import find_target
from llamasup.errors import Code, Refusal, did_you_mean
from llamasup.llama.router_fields import props_of
from llamasup.policy.hosts import Health
from llamasup.policy.pools import State
from llamasup.reports.status import Json, server_news

_ROUTER_STATES = ("loading", "loaded")  # llama.cpp's page knows these, and takes all else as "unloaded"
_FAILED_STATES = ("failed", "unavailable", "too_large")


class Models:
    def __init__(self, dispatcher: Dispatcher, server: str | None = None) -> None:
        self._dispatcher, self._fleet, self._server = dispatcher, dispatcher.fleet, server
        self._created = int(time.time())

    def routes(self) -> list[web.RouteDef]:
        lists = [web.get(path, self._list) for path in ("/v1/models", "/models")]
        return [*lists, web.get("/v1/models/{name:.+}", self._retrieve), web.get("/props", self._props)]

    async def _list(self, request: web.Request) -> web.Response:
        return json_reply({"object": "list", "data": self._entries()})

    async def _retrieve(self, request: web.Request) -> web.Response:
        return json_reply(self._find(request.match_info["name"]))

    async def _props(self, request: web.Request) -> web.Response:
        if not (name := request.query.get("model")):
            return json_reply(self._router_props())
        entry = self._find(name)
        settings: Json = {"params": {}, "n_ctx": entry["context_length"] or 0}
        props = {"default_generation_settings": settings} | await self._props_of(self._spokesman(entry["targets"]))
        if entry["kind"] == "pool":  # any of its targets may serve, so the smallest context holds
            props["default_generation_settings"] = props["default_generation_settings"] | {"n_ctx": settings["n_ctx"]}
        return json_reply(props | {"model_alias": entry["id"]})

    async def _props_of(self, target: str) -> Json:
        server, _, name = target.partition("/")
        if local := self._fleet.local.get(server):
            return await props_of(local.controller, local.model(name))
        peer = self._fleet.peer_with(server)
        return await peer.props_of(target) if peer else {}

    def _spokesman(self, targets: list[str]) -> str:
        """Returns the target that a pool is described by: the first that is up, or else the first."""
        return next(iter(self._that_are_up(targets)), targets[0])

    def _that_are_up(self, targets: list[str]) -> list[str]:
        now = time.monotonic()
        return [target for target in targets if self._dispatcher.picker.standing(target, now).state is not State.DOWN]

    def _router_props(self) -> Json:
        """The main port answers as this host's first router does."""
        servers = [server for name, server in self._fleet.local.items() if self._server in (None, name)]
        routers = (server.controller.routers.current for server in servers)
        props = next((router.props for router in routers if router), {})
        instances = sum(server.controller.catalog.server.models_max for server in servers)
        return props | {"role": "router", "max_instances": instances, "models_autoload": True}

    def _find(self, name: str) -> Json:
        entries = self._entries()
        by_id = [entry for entry in entries if entry["id"] == name]
        others = (e for e in entries if name in e["aliases"] or (e["kind"] == "model" and name in e["targets"]))
        if found := by_id[0] if by_id else next(others, None):
            return found
        hint = did_you_mean(name, (entry["id"] for entry in entries))
        raise Refusal(Code.MODEL_NOT_FOUND, f"There is no model or pool '{name[:200]}'.{hint}")

    def _entries(self) -> list[Json]:
        fleet, config = self._fleet, self._fleet.settings.config
        owned = [name for name, server in config.servers.items() if isinstance(server, OwnedServer)]
        models = [
            self._model(server, name, news)
            for server in ([self._server] if self._server else owned)
            for name, news in server_news(fleet, server).models.items()
        ]
        if self._server:
            return models
        by_target = {f"{entry['owned_by']}/{alias}": entry for entry in models for alias in entry["aliases"]}
        by_target |= {entry["targets"][0]: entry for entry in models}
        return [*(self._pool(name, pool, by_target) for name, pool in config.pools.items()), *models]

    def _model(self, server: str, name: str, news: ModelNews) -> Json:
        fleet, target = self._fleet, f"{server}/{name}"
        has_the_name = self._server or (name not in fleet.settings.config.pools and find_target(fleet, name) == target)
        peer = fleet.peer_with(server)
        state = "down" if peer and peer.health.state is Health.DOWN else news.state
        entry = self._entry(name if has_the_name else target, server, state, news.context_length)
        ours = {"kind": "model", "targets": [target], "aliases": news.aliases, "reason": news.down}
        return news.listed | entry | ours

    def _pool(self, name: str, pool: Pool, models: dict[str, Json]) -> Json:
        """It is described by its first target that is up. Its context is the smallest, since any may serve."""
        up = self._that_are_up(pool.targets)
        spokesman = models.get((up or pool.targets)[0], {"state": "available"})
        lengths = [models[t]["context_length"] for t in pool.targets if t in models and models[t]["context_length"]]
        context_length = min(lengths, default=None)
        entry = spokesman | self._entry(name, "llamasup", spokesman["state"] if up else "down", context_length)
        if context_length:
            entry["meta"] = spokesman.get("meta", {}) | {"n_ctx": context_length}
        return entry | {"kind": "pool", "targets": pool.targets, "aliases": [], "reason": None}

    def _entry(self, name: str, owner: str, state: str, context_length: int | None) -> Json:
        status: Json = {"value": state if state in _ROUTER_STATES else "unloaded", "args": []}
        if state in _FAILED_STATES:
            status |= {"failed": True, "exit_code": 1}
        head = {"id": name, "object": "model", "created": self._created, "owned_by": owner}
        return head | {"state": state, "status": status, "context_length": context_length}
