"""Decides which pools and models go into a client's settings, and which of them is the client's default."""

from collections.abc import Iterable
from dataclasses import dataclass

from msgspec import Struct

from llamasup.config.endpoints import ModelKind
from llamasup.config.target import Target
from llamasup.errors import LlamasupError, did_you_mean
from llamasup.protocol.views.status import ModelState

KEY_VARIABLE = "LLAMASUP_API_KEY"
NO_KEY = "none"  # a placeholder for clients that refuse to start without a key
LONGEST_ANSWER = 32_768

_CANNOT_SERVE = (ModelState.UNAVAILABLE, ModelState.TOO_LARGE)
_COMPLETION_PATHS = ("/infill", "/completion")


class ListedFacts(Struct):
    """Holds the fields that `connect` uses from a model's `meta` in /v1/models."""

    n_ctx_train: int | None = None


class ListedName(Struct):
    """Holds what `connect` reads of one entry of /v1/models."""

    id: str
    kind: str  # pool or model
    state: str  # for a model, a ModelState
    context_length: int | None
    targets: list[str]
    aliases: list[str]
    routes: list[str] | None
    assumed_use: str  # a ModelKind
    device: str | None
    default_for: list[str]
    cloud: bool
    standby: bool
    meta: ListedFacts | None = None

    @property
    def is_pool(self) -> bool:
        return self.kind == "pool"


class ModelListing(Struct):
    """Holds the answer of /v1/models."""

    data: list[ListedName]

    def id_of(self, name: str) -> str:
        """Returns the id of the model that has `name` as an alias, or as its `server/model`.

        If `name` is already an id, or is unknown, it is returned unchanged.
        """
        if any(entry.id == name for entry in self.data):
            return name
        models = (entry for entry in self.data if not entry.is_pool)
        return next((entry.id for entry in models if name in (*entry.aliases, *entry.targets)), name)

    def targets_that_cannot_serve(self) -> set[str]:
        """Returns the `server/model` and each `server/alias` of the models that need an admin before they can serve."""
        targets: set[str] = set()
        for entry in self.data:
            if not entry.is_pool and entry.state in _CANNOT_SERVE:
                target = Target.parse(entry.targets[0])
                targets.update(str(Target(target.server, name)) for name in (target.model, *entry.aliases))
        return targets


@dataclass(frozen=True)
class OfferedModel:
    """Describes a pool or a model whose name a client can send as its `model`."""

    name: str
    context: int | None = None
    kind: str = ModelKind.CHAT
    completes: bool = False  # it is the default for an editor's completions
    is_cloud: bool = False
    is_on_cpu: bool = False
    routes: tuple[str, ...] | None = None  # None if they are not known
    trained_context: int | None = None
    lacks_its_models: bool = False  # it is a pool whose own models are all missing or too large

    def serves(self, route: str) -> bool:
        return self.routes is None or route in self.routes

    def is_shorter_than(self, tokens: int) -> bool:
        return self.context is not None and self.context < tokens

    @property
    def answer_tokens(self) -> int | None:
        """Returns the most tokens that a client should allow for an answer, or None if the context size is unknown.

        It is at most a quarter of the context, because clients subtract it from the room that they leave for the
        prompt.
        """
        return None if self.context is None else min(self.context // 4, LONGEST_ANSWER)

    @property
    def prompt_tokens(self) -> int | None:
        """Returns how much of the context is left beside the longest answer."""
        return None if self.context is None else self.context - (self.answer_tokens or 0)


@dataclass(frozen=True)
class Offer:
    url: str
    needs_key: bool
    timeout: int  # seconds
    main: OfferedModel
    models: tuple[OfferedModel, ...]
    route: str  # the path to which the client sends its prompts

    @property
    def api(self) -> str:
        return f"{self.url}/v1"

    @property
    def chat_models(self) -> list[OfferedModel]:
        """Returns the chat models with the main one first, as most clients start with the first."""
        usable = (model for model in self.models if model.kind == ModelKind.CHAT and model.serves(self.route))
        return [self.main, *(model for model in usable if model != self.main)]


def usable_models(listing: ModelListing, context: int | None) -> list[OfferedModel]:
    """Returns the pools and models that can serve a client. `context` is assumed where the context size is unknown."""
    models = []
    cannot_serve = listing.targets_that_cannot_serve()
    for entry in listing.data:
        is_refused = not entry.is_pool and (entry.state in _CANNOT_SERVE or entry.standby)
        if not is_refused and entry.id.isprintable():
            model = OfferedModel(
                name=entry.id,
                context=entry.context_length or context,
                kind=entry.assumed_use,
                completes=any(path in entry.default_for for path in _COMPLETION_PATHS),
                is_cloud=entry.cloud,
                is_on_cpu=entry.device == "cpu",
                routes=None if entry.routes is None else tuple(entry.routes),
                trained_context=entry.meta.n_ctx_train if entry.meta else None,
                lacks_its_models=cannot_serve.issuperset(entry.targets),
            )
            models.append(model)
    return models


def choose_main(
    models: Iterable[OfferedModel], wanted: str | None, route: str, *, completes: bool = False, least_context: int = 0
) -> OfferedModel:
    """Returns the chat model to make the client's default. Raises LlamasupError if none will do.

    The model must serve `route`. If `wanted` is given, the model of that name is returned. Otherwise the choice is
    among the models that cannot reach a cloud server, by these preferences, the strongest first:

    1. It is not a pool whose own models are all missing or too large.
    2. It is the default for an editor's completions if `completes` is set, and is not if `completes` is unset.
    3. It is not on a CPU server.
    4. Its context size is at least `least_context`, or is unknown.
    """
    chat = {model.name: model for model in models if model.kind == ModelKind.CHAT}
    # Only a `command` server can be known to lack a client's route, since a router is taken to serve them all.
    add_route = "If a `command` server's program serves that path, add it to the server's `routes`."
    if wanted in chat and not chat[wanted].serves(route):
        raise LlamasupError(f"'{wanted}' does not serve {route}, which this client needs. {add_route}")
    fix = add_route if any(not model.serves(route) for model in chat.values()) else "`llamasup status` shows why."
    chat = {name: model for name, model in chat.items() if model.serves(route)}
    if wanted in chat:
        return chat[wanted]
    if wanted is not None:
        hint = did_you_mean(wanted, chat) or f" There are: {', '.join(chat) or 'none'}."
        raise LlamasupError(f"'{wanted[:200]}' is not a pool or chat model that this client can use.{hint}")

    def drawbacks(model: OfferedModel) -> tuple[bool, ...]:
        is_for_another_job = model.completes != completes
        return model.lacks_its_models, is_for_another_job, model.is_on_cpu, model.is_shorter_than(least_context)

    local = [model for model in chat.values() if not model.is_cloud]
    if local:
        return min(local, key=drawbacks)
    if chat:
        raise LlamasupError(f"every pool here can reach a cloud server. Choose one with --model: {', '.join(chat)}.")
    raise LlamasupError(f"no chat model that this key may use can serve {route}. {fix}")
