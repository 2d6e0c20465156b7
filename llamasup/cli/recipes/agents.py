"""Writes settings for coding agents.

An agent's secondary tasks are given the main model too, since using a second model would cause swaps.
"""

from llamasup.cli.recipes.offer import KEY_VARIABLE, NO_KEY, Offer
from llamasup.cli.recipes.snippets import Snippet, as_exports, as_json, as_toml, as_yaml, known

BACKGROUND_TIMEOUT = 12 * 3600  # background work can stay frozen for a whole working day
# Claude Code's empty session takes 12,400 tokens, and it reserves 13,000 more for compacting, plus room for its answer.
# In a context smaller than this, reserving the usual quarter for the answer would leave little or no room to work.
CLAUDE_ROOMY_CONTEXT = 65_536


def dsh(offer: Offer) -> list[Snippet]:
    def provider(title: str, priority: str, seconds: int) -> dict[str, object]:
        placeholder = None if offer.needs_key else f"Bearer {NO_KEY}"
        return known(
            displayName=title,
            api="openai-completions",
            baseURL=offer.api,
            apiKeyEnv=KEY_VARIABLE if offer.needs_key else None,
            headers={"X-Llamasup-Priority": priority} | known(Authorization=placeholder),
            compat={"supportsDeveloperRole": False, "maxTokensField": "max_tokens"},
            # This makes DSH name the conversation in each request, so that the request is routed to its prompt cache.
            cacheRetention="long",
            timeoutMs=seconds * 1000,
            streamIdleTimeoutMs=seconds * 1000,  # keep-alives do not reset this timer
            models=[known(id=m.name, contextWindow=m.context, maxTokens=m.answer_tokens) for m in offer.chat_models],
        )

    providers = {
        "llamasup": provider("llamasup", "interactive", offer.timeout),
        "llamasup-background": provider("llamasup (background)", "background", max(offer.timeout, BACKGROUND_TIMEOUT)),
    }
    note = "This adds two providers. DSH's default model stays as it is."
    return [Snippet("yaml", as_yaml({"llm-pi-ai": {"providers": providers}}), "~/.dsh/settings.yaml", (note,))]


def codex(offer: Offer) -> list[Snippet]:
    main = offer.main
    choice = known(
        model=main.name,
        model_provider="llamasup",
        model_context_window=main.context,
        model_auto_compact_token_limit=main.prompt_tokens,
        web_search="disabled",  # a tool that only OpenAI's servers have
    )
    provider = known(
        name="llamasup",
        base_url=offer.api,
        wire_api="responses",
        env_key=KEY_VARIABLE if offer.needs_key else None,
        stream_idle_timeout_ms=offer.timeout * 1000,
    )
    text = f"{as_toml(choice)}\n[model_providers.llamasup]\n{as_toml(provider)}"
    return [Snippet("toml", text, "~/.codex/config.toml", ("The first block goes above any [table] of that file.",))]


def claude_code(offer: Offer) -> list[Snippet]:
    main = offer.main
    milliseconds = offer.timeout * 1000
    answer_tokens = main.answer_tokens
    if main.context and main.context < CLAUDE_ROOMY_CONTEXT:
        answer_tokens = main.context // 8
    variables = known(
        ANTHROPIC_BASE_URL=offer.url,
        ANTHROPIC_MODEL=main.name,
        **{f"ANTHROPIC_DEFAULT_{tier}_MODEL": main.name for tier in ("OPUS", "SONNET", "HAIKU")},
        CLAUDE_CODE_SUBAGENT_MODEL=main.name,
        CLAUDE_CODE_MAX_CONTEXT_TOKENS=main.context,
        CLAUDE_CODE_MAX_OUTPUT_TOKENS=answer_tokens,
        # This header comes first in the prompt and keeps changing, which would defeat the prompt cache.
        CLAUDE_CODE_ATTRIBUTION_HEADER=0,
        API_TIMEOUT_MS=milliseconds,
        CLAUDE_STREAM_IDLE_TIMEOUT_MS=milliseconds,
    )
    return [Snippet("shell", as_exports(offer, "ANTHROPIC_AUTH_TOKEN", variables))]


def opencode(offer: Offer) -> list[Snippet]:
    models = {}
    for model in offer.chat_models:
        limit = {"context": model.context, "output": model.answer_tokens} if model.context else None
        models[model.name] = known(name=model.name, limit=limit)
    options = {
        "baseURL": offer.api,
        "apiKey": f"{{env:{KEY_VARIABLE}}}" if offer.needs_key else NO_KEY,
        "headerTimeout": offer.timeout * 1000,
        "chunkTimeout": offer.timeout * 1000,
    }
    provider = {"npm": "@ai-sdk/openai-compatible", "name": "llamasup", "options": options, "models": models}
    main = f"llamasup/{offer.main.name}"
    settings = {"model": main, "small_model": main, "provider": {"llamasup": provider}}
    return [Snippet("jsonc", as_json(settings), "~/.config/opencode/opencode.jsonc")]


def aider(offer: Offer) -> list[Snippet]:
    main = f"openai/{offer.main.name}"
    settings = {"model": main, "weak-model": main, "openai-api-base": offer.api, "timeout": offer.timeout}
    sizes = {
        f"openai/{model.name}": known(
            litellm_provider="openai",
            mode="chat",
            max_input_tokens=model.prompt_tokens,
            max_output_tokens=model.answer_tokens,
        )
        for model in offer.chat_models
    }
    return [
        Snippet("yaml", as_yaml(settings), "~/.aider.conf.yml"),
        Snippet("json", as_json(sizes), "~/.aider.model.metadata.json"),
        Snippet("shell", as_exports(offer, "AIDER_OPENAI_API_KEY", {})),
    ]
