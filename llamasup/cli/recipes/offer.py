"""Decides which pools and models go into a client's settings, and which of them is the client's default."""

from collections.abc import Iterable
from dataclasses import dataclass

from msgspec import Struct

from llamasup.config.endpoints import ModelKind
from llamasup.config.target import Target
from llamasup.errors import LlamasupError, did_you_mean
from llamasup.protocol.views.probe import Effect, OutlookView, SurveyView
from llamasup.protocol.views.status import ModelState, OwnedServerView, ServerView

KEY_VARIABLE = "LLAMASUP_API_KEY"
NO_KEY = "none"  # a placeholder for clients that refuse to start without a key
LONGEST_ANSWER = 32_768

_CANNOT_SERVE = (ModelState.UNAVAILABLE, ModelState.TOO_LARGE)
_COMPLETION_PATHS = ("/infill", "/completion")


class ListedName(Struct):
    """Holds what `connect` reads of one entry of /v1/models."""

    id: str
    kind: str  # pool or model
    state: str  # for a model, a ModelState
    context_length: int | None
    targets: list[str]
    aliases: list[str]

    @property
    def is_pool(self) -> bool:
        return self.kind == "pool"


class ModelListing(Struct):
    """Holds the answer of /v1/models."""

    data: list[ListedName]

    def id_of(self, name: str) -> str:
        """Returns the id of the model whose alias or target is `name`. An id or unknown name is returned as it is."""
        if any(entry.id == name for entry in self.data):
            return name
        models = (entry for entry in self.data if not entry.is_pool)
        return next((entry.id for entry in models if name in (*entry.aliases, *entry.targets)), name)


@dataclass(frozen=True)
class Model:
    """Describes a name that a client can send, which is a pool's or a model's."""

    name: str
    context: int | None = None
    kind: str = ModelKind.CHAT
    completes: bool = False  # it is the default for an editor's completions
    is_cloud: bool = False
    is_on_cpu: bool = False

    def is_shorter_than(self, tokens: int) -> bool:
        return self.context is not None and self.context < tokens

    @property
    def answer_tokens(self) -> int | None:
        """Returns the most tokens to allow an answer, or None if the context size is unknown.

        Clients subtract this number from the context, so it is at most a quarter of the context.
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
    main: Model
    models: tuple[Model, ...]

    @property
    def api(self) -> str:
        return f"{self.url}/v1"

    @property
    def chat_models(self) -> list[Model]:
        """Returns the chat models with the main one first, as most clients start with the first."""
        return [self.main, *(model for model in self.models if model.kind == ModelKind.CHAT and model != self.main)]


def usable_models(
    listing: ModelListing, survey: SurveyView, servers: Iterable[ServerView], context: int | None
) -> list[Model]:
    """Returns the pools and models that can serve a client. `context` is assumed where the context size is unknown."""
    outlooks = {outlook.target: outlook for outlook in survey.targets}
    on_cpu = {server.name for server in servers if isinstance(server, OwnedServerView) and server.device == "cpu"}
    completers = {survey.default_for.get(path) for path in _COMPLETION_PATHS}
    models = []
    for entry in listing.data:
        targets = survey.pools.get(entry.id, []) if entry.is_pool else entry.targets
        reached = [outlooks[target] for target in targets if target in outlooks]
        is_refused = not entry.is_pool and (entry.state in _CANNOT_SERVE or _any_has(reached, Effect.STANDBY))
        if reached and not is_refused and entry.id.isprintable():
            model = Model(
                name=entry.id,
                context=entry.context_length or context,
                kind=reached[0].kind,
                completes=entry.id in completers,
                is_cloud=_any_has(reached, Effect.CLOUD),
                is_on_cpu=Target.parse(reached[0].target).server in on_cpu,
            )
            models.append(model)
    return models


def choose_main(
    models: Iterable[Model], wanted: str | None, *, completes: bool = False, least_context: int = 0
) -> Model:
    """Returns the client's default model, which `wanted` may name. Raises LlamasupError if no chat model will do.

    A model that can reach a cloud is returned only if `wanted` names it. Among the others, the first preference is for
    a model whose `completes` equals the argument, the second for one that is not on a CPU server, and the third for one
    whose context is not known to be below `least_context`.
    """
    chat = {model.name: model for model in models if model.kind == ModelKind.CHAT}
    if wanted in chat:
        return chat[wanted]
    if wanted is not None:
        hint = did_you_mean(wanted, chat) or f" There are: {', '.join(chat) or 'none'}."
        raise LlamasupError(f"'{wanted[:200]}' is not a pool or chat model that this client can use.{hint}")
    local = [model for model in chat.values() if not model.is_cloud]
    if local:
        return min(local, key=lambda m: (m.completes != completes, m.is_on_cpu, m.is_shorter_than(least_context)))
    if chat:
        raise LlamasupError(f"every pool here can reach a cloud server. Choose one with --model: {', '.join(chat)}.")
    raise LlamasupError("this daemon has no chat model that can serve. `llamasup status` shows why.")


def _any_has(outlooks: Iterable[OutlookView], effect: Effect) -> bool:
    return any(effect in outlook.effects for outlook in outlooks)
