"""The model list and /props, on the main port and on a server's own. They answer from what is already known."""

import time
from typing import Any

from aiohttp import web

from llamasup.api.replies import json_reply
from llamasup.config.schema import OwnedServer, Pool
from llamasup.dispatch.dispatcher import Dispatcher
from llamasup.dispatch.peers import ModelNews
from llamasup.dispatch.routing import find_target
from llamasup.dispatch.status import Json, server_news
from llamasup.errors import Code, Refusal, did_you_mean
from llamasup.policy.hosts import Health
from llamasup.policy.pools import State

_ROUTER_STATES = ("loading", "loaded")  # llama.cpp's page knows these, and takes all else as "unloaded"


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
        server, _, model = entry["targets"][0].partition("/")
        known: dict[str, Any] = {}
        if local := self._fleet.local.get(server):
            known = local.controller.last_props.get(local.model(model).fingerprint, {})
        settings: Json = {"params": {}, "n_ctx": entry["context_length"] or 0}
        return json_reply({"model_alias": entry["id"], "default_generation_settings": settings} | known)

    def _router_props(self) -> Json:
        server = self._fleet.local.get(self._server or "")
        router = server.controller.routers.current if server else None
        ours = {"max_instances": server.controller.catalog.server.models_max} if server else {}
        return {"role": "router", **(router.props if router else {}), **ours, "models_autoload": True}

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
        peer, local = fleet.peer_with(server), fleet.local.get(server)
        state = "down" if peer and peer.health.state is Health.DOWN else news.state
        router = local.controller.routers.current if local else None
        # Not its `status`, which holds the child's command line and port.
        listed = (
            {k: v for k, v in router.entries.get(name, {}).items() if k in ("tags", "architecture")} if router else {}
        )
        entry = self._entry(name if has_the_name else target, server, state, news.context_length)
        return listed | entry | {"kind": "model", "targets": [target], "aliases": news.aliases, "reason": news.down}

    def _pool(self, name: str, pool: Pool, models: dict[str, Json]) -> Json:
        """Its state is that of the first target that is up. Its context is the smallest, since any may serve."""
        picker, now = self._dispatcher.picker, time.monotonic()
        up = [target for target in pool.targets if picker.standing(target, now).state is not State.DOWN]
        state = models.get(up[0], {"state": "available"})["state"] if up else "down"
        lengths = [models[t]["context_length"] for t in pool.targets if t in models and models[t]["context_length"]]
        entry = self._entry(name, "llamasup", state, min(lengths, default=None))
        return entry | {"kind": "pool", "targets": pool.targets, "aliases": [], "reason": None}

    def _entry(self, name: str, owner: str, state: str, context_length: int | None) -> Json:
        status = {"value": state if state in _ROUTER_STATES else "unloaded"}
        head = {"id": name, "object": "model", "created": self._created, "owned_by": owner}
        return head | {"state": state, "status": status, "context_length": context_length}
