"""Which of the daemon's names a client should know, and which of them it should start with."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from llamasup.errors import LlamasupError, did_you_mean

Json = dict[str, Any]
KEY_VARIABLE = "LLAMASUP_API_KEY"
NO_KEY = "none"  # for clients that refuse to start without one
LONGEST_ANSWER = 32_768

_CANNOT_SERVE = ("unavailable", "too_large")
_COMPLETION_PATHS = ("/infill", "/completion")


@dataclass(frozen=True)
class Model:
    """A name that a client can send: a pool's or a model's."""

    name: str
    context: int | None = None
    kind: str = "chat"
    completes: bool = False  # it is the default for an editor's completions
    is_cloud: bool = False
    is_on_cpu: bool = False

    def is_shorter_than(self, tokens: int) -> bool:
        return self.context is not None and self.context < tokens

    @property
    def answer_tokens(self) -> int | None:
        """Clients take this off the context before they fill it, so most of that is left to the prompt."""
        return self.context and min(self.context // 4, LONGEST_ANSWER)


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
        """The main one first, as most clients start with the first."""
        return [self.main, *(model for model in self.models if model.kind == "chat" and model != self.main)]


def usable_models(listed: Iterable[Json], survey: Json, servers: Iterable[Json], context: int | None) -> list[Model]:
    """From /v1/models, /admin/probe and /admin/status. `context` is for names whose own is unknown."""
    outlooks = {outlook["target"]: outlook for outlook in survey["targets"]}
    on_cpu = {server["name"] for server in servers if server.get("device") == "cpu"}
    completers = {survey["default_for"].get(path) for path in _COMPLETION_PATHS}
    models = []
    for entry in listed:
        name, is_pool = entry["id"], entry["kind"] == "pool"
        reached = [
            outlooks[t] for t in (survey["pools"].get(name, ()) if is_pool else entry["targets"]) if t in outlooks
        ]
        is_refused = not is_pool and (entry["state"] in _CANNOT_SERVE or _any_has(reached, "standby"))
        if reached and not is_refused and name.isprintable():
            first = reached[0]
            is_on_cpu = first["target"].partition("/")[0] in on_cpu
            size = entry["context_length"] or context
            models.append(Model(name, size, first["kind"], name in completers, _any_has(reached, "cloud"), is_on_cpu))
    return models


def choose_main(
    models: Iterable[Model], wanted: str | None, *, completes: bool = False, least_context: int = 0
) -> Model:
    """Prompts leave the house on request only, so a name that can reach a cloud is never chosen unasked."""
    chat = {model.name: model for model in models if model.kind == "chat"}
    if wanted in chat:
        return chat[wanted]
    if wanted is not None:
        hint = did_you_mean(wanted, chat) or f" There are: {', '.join(chat) or 'none'}."
        raise LlamasupError(f"'{wanted[:200]}' is not a pool or chat model that this client can use.{hint}")
    if at_home := [model for model in chat.values() if not model.is_cloud]:
        return min(at_home, key=lambda m: (m.completes != completes, m.is_on_cpu, m.is_shorter_than(least_context)))
    if chat:
        raise LlamasupError(f"every pool here can reach a cloud server. Choose one with --model: {', '.join(chat)}.")
    raise LlamasupError("this daemon has no chat model that can serve. `llamasup status` shows why.")


def _any_has(outlooks: Iterable[Mapping[str, Any]], effect: str) -> bool:
    return any(effect in outlook["effects"] for outlook in outlooks)
