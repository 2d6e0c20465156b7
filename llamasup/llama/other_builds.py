"""Handles options that one build of llama.cpp has and another lacks, so that a preset works after a change of build."""

from collections.abc import Sequence

from llamasup.llama.options import Option, OptionTable, Values

LOAD_MODE = "load-mode"
# The flags that each value of load-mode stands for. Older builds have only the flags, and 1.0 only the mode.
_MODES: dict[str, Values] = {
    "auto": {},
    "none": {"mmap": "false"},
    "mmap": {"mmap": "true"},
    "mlock": {"mmap": "false", "mlock": "true"},
    "mmap+mlock": {"mlock": "true"},
    "dio": {"direct-io": "true"},
}
_FLAGS = ("mmap", "mlock", "direct-io")

TRANSLATED = OptionTable(
    [
        Option(("--mmap",), ("--no-mmap",), env="LLAMA_ARG_MMAP"),
        Option(("--mlock",), env="LLAMA_ARG_MLOCK"),
        Option(("-dio", "--direct-io"), ("-ndio", "--no-direct-io"), env="LLAMA_ARG_DIO"),
        Option(("-lm", "--load-mode"), hint="MODE", env="LLAMA_ARG_LOAD_MODE"),
    ]
)
# These options can be ignored on a build that lacks them: a model gives the same answers and uses the same memory.
DISPENSABLE = OptionTable(
    [
        Option(("-dt", "--defrag-thold"), hint="N", env="LLAMA_ARG_DEFRAG_THOLD"),
        Option(("-cpent", "--checkpoint-every-n-tokens"), hint="N", env="LLAMA_ARG_CHECKPOINT_EVERY_NT"),
        Option(("-cms", "--checkpoint-min-step"), hint="N", env="LLAMA_ARG_CHECKPOINT_MIN_SPACING_NT"),
        Option(("--sse-ping-interval",), hint="N"),
        Option(("-hfv", "-hfrv", "--hf-repo-v"), hint="REPO", env="LLAMA_ARG_HF_REPO_V"),
        Option(("-hffv", "--hf-file-v"), hint="FILE", env="LLAMA_ARG_HF_FILE_V"),
        Option(("-mv", "--model-vocoder"), hint="FNAME"),
        Option(("--tts-use-guide-tokens",)),
        Option(("--license",)),
    ]
)
_NEAREST = {"checkpoint-every-n-tokens": "checkpoint-min-step", "checkpoint-min-step": "checkpoint-every-n-tokens"}
RENAMED = {
    "LLAMA_ARG_WEBUI": "webui",
    "LLAMA_ARG_NO_WEBUI": "no-webui",
    "LLAMA_ARG_WEBUI_CONFIG": "webui-config",
    "LLAMA_ARG_WEBUI_CONFIG_FILE": "webui-config-file",
    "LLAMA_ARG_WEBUI_MCP_PROXY": "webui-mcp-proxy",
    "LLAMA_ARG_NO_WEBUI_MCP_PROXY": "no-webui-mcp-proxy",
    "LLAMA_CHAT_TEMPLATE_KWARGS": "chat-template-kwargs",
    "LLAMA_LOG_COLORS": "log-colors",
    "LLAMA_LOG_FILE": "log-file",
    "LLAMA_LOG_VERBOSITY": "log-verbosity",
    "LLAMA_OFFLINE": "offline",
}
# Older builds have no equivalent of these options.
ONLY_IN_NEWER = frozenset(
    {"kv-unified-per-slot", "n-cpu-ffn", "ncffn", "moe-cache-mib", "moe-cache-cpu-share", "shard", "ple", "lazy-mode"}
    | {"lzm", "mmproj-device", "mtmd-batch-max-tokens", "reasoning-effort", "reasoning-preserve", "log-prompts-dir"}
    | {"spec-draft-backend-sampling", "spec-draft-n-ubatch", "spec-draft-sampling", "tts-lang", "tts-voice"}
    | {"video-ffmpeg-dir", "video-fps", "video-timestamp-interval", "media-allow-private-urls"}
)


def why_dispensed(key: str, table: OptionTable) -> str:
    """Returns the warning for an option that is ignored, since this build lacks the option and does not need it.

    `table` holds the options of this build.
    """
    nearest = _NEAREST.get(DISPENSABLE[key].name, "")
    hint = f" The nearest that it has is {nearest}." if nearest in table else ""
    return f"ignored, because this llama-server has no such option and serves the same without it.{hint}"


def how_translated(name: str, value: str) -> str:
    """Returns the warning that says how an option of another build is translated for this build.

    It raises ValueError for an unknown value of `load-mode`.
    """
    if name != LOAD_MODE:
        return f"this llama-server has no such option, so it is read as `{LOAD_MODE} = {_mode_of({name: value})}`"
    if value not in _MODES:
        raise ValueError(f"'{value}' is not one of {', '.join(_MODES)}")
    flags = " and ".join(f"`{flag} = {truth}`" for flag, truth in _MODES[value].items())
    return f"this llama-server has no such option, so it is read as {flags or 'the default'}"


def merge_layers(layers: Sequence[Values], table: OptionTable) -> Values:
    """Merges layers of options, where later layers override earlier ones.

    `load-mode` and the flags that it replaces (`mmap`, `mlock`, `direct-io`) are translated to the form that `table`,
    the build's option table, has.
    """
    merged = {name: value for layer in layers for name, value in layer.items()}
    if all(name in table for name in merged.keys() & {LOAD_MODE, *_FLAGS}):
        return merged
    flags: Values = {}
    for layer in layers:
        if LOAD_MODE in layer:
            flags = dict(_MODES.get(layer[LOAD_MODE], {}))
        flags |= {name: layer[name] for name in _FLAGS if name in layer}
    rest = {name: value for name, value in merged.items() if name not in (LOAD_MODE, *_FLAGS)}
    if LOAD_MODE in table:
        return rest | {LOAD_MODE: _mode_of(flags)}
    return rest | {name: value for name, value in flags.items() if name in table}


def bypasses_page_cache(options: Values) -> bool:
    return options.get("direct-io") == "true" or options.get(LOAD_MODE) == "dio"


def maps_weights(options: Values) -> bool:
    """Tells whether a child maps its weights from their file, so that children with the same file share that memory."""
    flags = _MODES.get(options.get(LOAD_MODE, ""), {}) | options
    return flags.get("mmap") != "false" and not bypasses_page_cache(options)


def _mode_of(flags: Values) -> str:
    """Returns the value of load-mode that means the same as these flags."""
    if flags.get("direct-io") == "true":
        return "dio"
    if flags.get("mlock") == "true":
        return "mlock" if flags.get("mmap") == "false" else "mmap+mlock"
    return {"true": "mmap", "false": "none"}.get(flags.get("mmap", ""), "auto")
