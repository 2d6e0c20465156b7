"""Writes settings for editors, chat pages and command-line tools."""

from llamasup.cli.recipes.offer import KEY_VARIABLE, NO_KEY, Offer, OfferedModel
from llamasup.cli.recipes.snippets import Snippet, as_exports, as_yaml, known, vim_string
from llamasup.config.endpoints import COMPLETIONS, EMBEDDINGS, ENDPOINT_FOR, ModelKind

# llama.vim counts its context in lines. These are its own defaults.
_NEARBY_LINES = 256 + 64
_CHUNK_LINES = 64
_CHUNKS = 16
_TOKENS_A_LINE = 12  # our estimate for a line of code

# For each kind of model other than chat, three names in Open WebUI: the variable for the engine, the variable for the
# model, and the prefix of the variables for the address and the key.
_OPEN_WEBUI_USES = {
    ModelKind.TRANSCRIPTION: ("AUDIO_STT_ENGINE", "AUDIO_STT_MODEL", "AUDIO_STT_OPENAI_API"),
    ModelKind.SPEECH: ("AUDIO_TTS_ENGINE", "AUDIO_TTS_MODEL", "AUDIO_TTS_OPENAI_API"),
    ModelKind.IMAGES: ("IMAGE_GENERATION_ENGINE", "IMAGE_GENERATION_MODEL", "IMAGES_OPENAI_API"),
}


def continue_(offer: Offer) -> list[Snippet]:
    """Returns the settings for Continue.

    They set no timeout, because Continue 1.5 reads that value as seconds in one place and as milliseconds in another.
    """

    def entry(model: OfferedModel, *roles: str) -> dict[str, object]:
        sizes = known(contextLength=model.context, maxTokens=model.answer_tokens) if "chat" in roles else None
        return known(
            name=model.name if "chat" in roles else f"{model.name} ({roles[0]})",
            provider="openai",
            model=model.name,
            apiBase=offer.api,
            apiKey=f"${{{{ secrets.{KEY_VARIABLE} }}}}" if offer.needs_key else NO_KEY,
            roles=list(roles),
            useLegacyCompletionsEndpoint=True if "autocomplete" in roles else None,
            defaultCompletionOptions=sizes or None,
        )

    # Continue sends code to the autocomplete and embed models without asking, so no model that can reach a cloud gets
    # those roles.
    local = [model for model in offer.models if not model.is_cloud]
    models = [entry(model, "chat", "edit", "apply") for model in offer.chat_models]
    models += [entry(model, "autocomplete") for model in local if model.completes and model.serves(COMPLETIONS.path)]
    embedders = [model for model in local if model.kind == ModelKind.EMBEDDINGS]
    models += [entry(model, "embed") for model in embedders if model.serves(EMBEDDINGS.path)]
    settings = {"name": "llamasup", "version": "1.0.0", "schema": "v1", "models": models}
    notes = (f"The editor extensions read {KEY_VARIABLE} from ~/.continue/.env.",) if offer.needs_key else ()
    return [Snippet("yaml", as_yaml(settings), "~/.continue/config.yaml", notes)]


def llama_vim(offer: Offer) -> list[Snippet]:
    chunks = None
    if offer.main.context:
        spare_lines = offer.main.context // _TOKENS_A_LINE - _NEARBY_LINES
        chunks = min(max(spare_lines // _CHUNK_LINES, 0), _CHUNKS)
    settings = known(
        endpoint_fim=vim_string(f"{offer.url}/infill"),
        model_fim=vim_string(offer.main.name),
        api_key=f"${KEY_VARIABLE}" if offer.needs_key else None,
        ring_n_chunks=chunks,
    )
    lines = ["let g:llama_config = get(g:, 'llama_config', {})"]
    lines += [f"let g:llama_config.{name} = {value}" for name, value in settings.items()]
    note = "Put it above the line that loads the plugin. The model must be one that can fill in the middle."
    return [Snippet("vim", "\n".join(lines) + "\n", "~/.vimrc", (note,))]


def open_webui(offer: Offer) -> list[Snippet]:
    variables = {"ENABLE_OPENAI_API": "true", "OPENAI_API_BASE_URL": offer.api, "DEFAULT_MODELS": offer.main.name}
    key_names = []
    for kind, (engine, name, api) in _OPEN_WEBUI_USES.items():
        local = (model for model in offer.models if model.kind == kind and not model.is_cloud)
        model = next((model for model in local if model.serves(ENDPOINT_FOR[kind].path)), None)
        if model:
            variables |= {engine: "openai", name: model.name, f"{api}_BASE_URL": offer.api}
            key_names.append(f"{api}_KEY")
    if "IMAGE_GENERATION_MODEL" in variables:
        variables["ENABLE_IMAGE_GENERATION"] = "true"
    notes = (
        "Open WebUI takes these at its first start only. Later, enter them as a connection in its admin settings.",
        "In a container 127.0.0.1 is the container: give the daemon's address from there with --address.",
    )
    return [Snippet("shell", as_exports(offer, "OPENAI_API_KEY", variables, *key_names), notes=notes)]


def llm(offer: Offer) -> list[Snippet]:
    models = [
        known(
            model_id=f"llamasup/{model.name}",
            model_name=model.name,
            aliases=["llamasup"] if model == offer.main else None,
            api_base=offer.api,
            api_key_name="llamasup" if offer.needs_key else None,
            supports_schema=True,
            supports_tools=True,
        )
        for model in offer.chat_models
    ]
    path = "~/.config/io.datasette.llm/extra-openai-models.yaml"
    settings = Snippet("yaml", as_yaml(models), path, ("Then: llm -m llamasup 'Hello'",))
    key = Snippet("shell", f'llm keys set llamasup --value "${KEY_VARIABLE}"\n')
    return [settings, key] if offer.needs_key else [settings]
