"""Builds the model list and /props in the format of a llama.cpp router. Doing so loads and wakes nothing."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from llamasup.config.target import Target
from llamasup.dispatch.picker import Picker
from llamasup.errors import Code, Refusal, did_you_mean
from llamasup.fleet.fleet import Fleet
from llamasup.fleet.names import find_target, may_use_pool, may_use_target, targets_reached_from
from llamasup.policy.pools import State
from llamasup.policy.rights import ANYTHING, Rights
from llamasup.protocol.json import Json
from llamasup.protocol.peers import ModelSummary
from llamasup.protocol.views.status import ModelState
from llamasup.reports.kinds import assumed_kind

_AVAILABLE = "available"  # a pool's state when its first usable target is on a `url` server
_ROUTER_STATES = (ModelState.LOADING, ModelState.LOADED)  # llama.cpp's web UI shows all others as "unloaded"
_FAILED_STATES = (ModelState.FAILED, ModelState.UNAVAILABLE, ModelState.TOO_LARGE)


@dataclass
class ModelEntry:
    """Describes one model or pool."""

    id: str
    owner: str
    state: str
    targets: list[Target]
    context_length: int | None
    is_pool: bool = False
    aliases: list[str] = field(default_factory=list)
    reason: str | None = None
    listed: Json = field(default_factory=dict)  # the fields that the model's engine lists for it
    use: str | None = None  # a ModelKind
    routes: Sequence[str] | None = None
    assumed_use: str | None = None  # a ModelKind, which is guessed if the server does not give one
    device: str | None = None
    default_for: Sequence[str] = ()
    reaches_cloud: bool = False
    is_standby: bool = False

    def as_json(self, created: int) -> Json:
        status: Json = {"value": self.state if self.state in _ROUTER_STATES else ModelState.UNLOADED, "args": []}
        if self.state in _FAILED_STATES:
            status |= {"failed": True, "exit_code": 1}
        return self.listed | {
            "id": self.id,
            "object": "model",
            "created": created,
            # Anthropic's clients read these three.
            "type": "model",
            "display_name": self.id,
            "created_at": datetime.fromtimestamp(created, UTC),
            "owned_by": self.owner,
            "state": self.state,
            "status": status,
            "context_length": self.context_length,
            "kind": "pool" if self.is_pool else "model",
            "targets": list(map(str, self.targets)),
            "aliases": self.aliases,
            "reason": self.reason,
            "use": self.use,
            "routes": self.routes,
            "assumed_use": self.assumed_use,
            "device": self.device,
            "default_for": self.default_for,
            "cloud": self.reaches_cloud,
            "standby": self.is_standby,
        }


class ModelList:
    """Lists the pools and models that `rights` allows. If `server` is given, it lists only that server's models."""

    def __init__(self, fleet: Fleet, picker: Picker, server: str | None = None, rights: Rights = ANYTHING) -> None:
        self._fleet = fleet
        self._picker = picker
        self._server = server
        self._rights = rights

    def entries(self) -> list[ModelEntry]:
        """Returns the entries that the client's key may use."""
        return [entry for entry in self._all_entries() if self._is_allowed(entry)]

    def _is_allowed(self, entry: ModelEntry) -> bool:
        if entry.is_pool:
            return may_use_pool(self._rights, entry.id)
        return may_use_target(self._fleet, self._rights, entry.targets[0])

    def _all_entries(self) -> list[ModelEntry]:
        models = [
            self._model(Target(server, name), summary)
            for server, backend in self._fleet.backends.items()
            if self._server in (None, server)
            for name, summary in backend.summary().models.items()
        ]
        if self._server:
            return models
        by_target = {entry.targets[0]: entry for entry in models}
        return [*(self._pool(name, by_target) for name in self._fleet.settings.config.pools), *models]

    def find(self, name: str) -> ModelEntry:
        """Returns the entry that `name` refers to, or raises a Refusal.

        An entry's id is matched first. Failing that, `name` may be an alias, or a model's `server/model`.
        """
        entries = self.entries()
        for entry in entries:
            if entry.id == name:
                return entry
        for entry in entries:
            if name in entry.aliases or (not entry.is_pool and name == str(entry.targets[0])):
                return entry
        hint = did_you_mean(name, (entry.id for entry in entries))
        raise Refusal(Code.MODEL_NOT_FOUND, f"There is no model or pool '{name[:200]}'.{hint}")

    async def props_of(self, name: str) -> Json:
        entry = self.find(name)
        target = (self._that_are_up(entry.targets) or entry.targets)[0]
        context = {"n_ctx": entry.context_length or 0}
        props = {"default_generation_settings": {"params": {}, **context}}
        props |= await self._fleet.backends[target.server].props(target)
        if entry.is_pool:
            props["default_generation_settings"] = props["default_generation_settings"] | context
        return props | {"model_alias": entry.id}

    def router_props(self) -> Json:
        """Returns the /props of the router itself, not of a model.

        On the main port they come from the first of this host's servers that has any, but `max_instances` is the sum
        over all of this host's servers.
        """
        supervisors = [each for name, each in self._fleet.supervisors.items() if self._server in (None, name)]
        props = next(filter(None, (supervisor.engine.props(None) for supervisor in supervisors)), {})
        instances = sum(supervisor.models.server.models_max for supervisor in supervisors)
        return props | {"role": "router", "max_instances": instances, "models_autoload": True}

    def _that_are_up(self, targets: list[Target]) -> list[Target]:
        now = time.monotonic()
        return [target for target in targets if self._picker.standing(target, now).state is not State.DOWN]

    def _why_down(self, target: Target) -> str | None:
        reason = self._picker.standing(target, time.monotonic()).reason
        return reason.text if reason else None

    def _device_of(self, target: Target) -> str | None:
        return self._fleet.backends[target.server].rules.device

    def _model(self, target: Target, summary: ModelSummary) -> ModelEntry:
        fleet = self._fleet
        name = target.model
        has_the_name = self._server or (name not in fleet.settings.config.pools and find_target(fleet, name) == target)
        peer = fleet.peer_of.get(target.server)
        return ModelEntry(
            id=name if has_the_name else str(target),
            owner=target.server,
            state=ModelState.DOWN if peer and peer.is_down else summary.state,
            targets=[target],
            context_length=summary.context_length,
            aliases=summary.aliases,
            reason=self._why_down(target) if peer and peer.is_down else summary.down,
            listed=summary.listed,
            use=summary.kind,
            routes=summary.routes,
            assumed_use=assumed_kind(fleet, target),
            device=self._device_of(target),
            is_standby=bool(fleet.backends[target.server].rules.standby_for),
        )

    def _pool(self, name: str, models: dict[Target, ModelEntry]) -> ModelEntry:
        """Builds a pool's entry from the first of its targets that is up, or from its first target if none is.

        The context length is the smallest that is known among all its targets, since any of them may serve a request.
        """
        pool = self._fleet.settings.config.pools[name]
        targets = self._fleet.settings.targets_of(name)
        up = self._that_are_up(targets)
        known = [models[real] for real in map(self._fleet.real_target, targets) if real in models]
        context_length = min((model.context_length for model in known if model.context_length), default=None)
        first = models.get(self._fleet.real_target((up or targets)[0]))
        listed = dict(first.listed) if first else {}
        if context_length:
            listed["meta"] = listed.get("meta", {}) | {"n_ctx": context_length}
        state = first.state if first else _AVAILABLE
        if not up:
            state = ModelState.DOWN
        entry = ModelEntry(name, "llamasup", state, targets, context_length, is_pool=True, listed=listed)
        entry.reason = None if up else self._why_down(targets[0])
        entry.use = first.use if first else None
        entry.assumed_use = assumed_kind(self._fleet, self._fleet.real_target(targets[0]))
        entry.device = self._device_of(targets[0])
        entry.default_for = pool.default_for
        reached = targets_reached_from(self._fleet, name, self._rights)
        entry.reaches_cloud = any(self._fleet.backends[target.server].rules.is_cloud for target in reached)
        if len(known) == len(targets) and all(model.routes for model in known):
            served = [path for model in known for path in model.routes or ()]
            redirected = [path for redirect in pool.redirect for path in redirect.when.path]
            entry.routes = list(dict.fromkeys([*served, *redirected]))
        return entry
