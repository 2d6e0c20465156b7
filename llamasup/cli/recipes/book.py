"""Lists every client that `connect` knows, and what its user must be warned of."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from llamasup.cli.recipes import agents, sdks, tools
from llamasup.cli.recipes.offer import KEY_VARIABLE, Offer, OfferedModel
from llamasup.cli.recipes.snippets import Snippet
from llamasup.config.endpoints import CHAT, MESSAGES, RESPONSES

AGENT_CONTEXT = 32_768


@dataclass(frozen=True)
class Recipe:
    write: Callable[[Offer], list[Snippet]]
    route: str = CHAT.path  # the path to which the client sends its prompts
    lists_models: bool = False
    needs_context: bool = False  # unless told the context size, the client assumes a large one and overflows it
    is_agent: bool = False  # its own instructions and tools fill much of a small context
    completes: bool = False
    misreads: str | None = None  # matches the names that the client would take for syntax, even when they are quoted

    @property
    def least_context(self) -> int:
        return AGENT_CONTEXT if self.is_agent else 0

    def usable(self, models: Iterable[OfferedModel]) -> tuple[OfferedModel, ...]:
        return tuple(model for model in models if not (self.misreads and re.search(self.misreads, model.name)))

    def notes(self, offer: Offer) -> list[str]:
        main = offer.main
        named = offer.chat_models if self.lists_models else [main]
        notes = [f"Set {KEY_VARIABLE} to a key from the daemon's api_keys_file."] if offer.needs_key else []
        cloud = [model.name for model in named if model.is_cloud]
        if cloud:
            notes.append(f"Prompts can reach a cloud server through: {', '.join(cloud)}.")
        unknown = [model.name for model in named if not model.context]
        if self.needs_context and unknown:
            notes.append(f"No context size is known for: {', '.join(unknown)}. Give one with --context.")
        if self.is_agent and main.context and main.context < AGENT_CONTEXT:
            lack = f"{main.name} has {main.context} tokens of context; this agent wants {AGENT_CONTEXT} or more."
            if main.trained_context and main.context >= main.trained_context:
                notes.append(f"{lack} It was not trained for more, so choose another model with --model.")
            else:
                notes.append(f"{lack} Raise `c` in its preset; `llamasup check` shows how far it fits.")
        return notes


RECIPES = {
    "dsh": Recipe(agents.dsh, lists_models=True, needs_context=True, is_agent=True),
    "codex": Recipe(agents.codex, RESPONSES.path, needs_context=True, is_agent=True),
    "claude-code": Recipe(agents.claude_code, MESSAGES.path, needs_context=True, is_agent=True),
    "opencode": Recipe(agents.opencode, lists_models=True, needs_context=True, is_agent=True, misreads="{(env|file):"),
    "aider": Recipe(agents.aider, lists_models=True, needs_context=True),
    "continue": Recipe(tools.continue_, lists_models=True, needs_context=True, misreads=r"\$\{\{"),
    "llama.vim": Recipe(tools.llama_vim, "/infill", completes=True),
    "open-webui": Recipe(tools.open_webui, misreads=","),
    "llm": Recipe(tools.llm, lists_models=True),
    "openai": Recipe(sdks.openai),
    "anthropic": Recipe(sdks.anthropic, MESSAGES.path),
    "openai-agents": Recipe(sdks.openai_agents),
}
_OTHER_NAMES = {"claude": "claude-code", "deepseekharness": "dsh", "openaisdk": "openai", "anthropicsdk": "anthropic"}


def client_named(text: str) -> str | None:
    """Returns the name of a client's recipe, or None if it has none.

    Only the letters of `text` count, in either case, so `Claude Code`, `OpenWebUI` and `llama-vim` are all found.
    """
    return ({_letters(name): name for name in RECIPES} | _OTHER_NAMES).get(_letters(text))


def _letters(text: str) -> str:
    return re.sub("[^a-z]", "", text.lower())
