"""Reads the llama.cpp options in a server's `env` and `args`.

As in llama.cpp itself, a preset overrides `env`, and `args` override a preset.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from llamasup.config.loader import Settings
from llamasup.config.units import MIB
from llamasup.errors import ConfigError, Problem
from llamasup.llama.build import Build
from llamasup.llama.options import Values
from llamasup.llama.settings import REACHING, read_setting, table_for

_NOT_A_SERVERS_TO_SET = REACHING | {"model", "hf-repo", "alias"}
# llama-server adds up the values of these when they are repeated. A preset has each key once, with commas between them.
_LISTS = (
    *("override-tensor", "override-tensor-draft", "override-kv", "lora", "lora-scaled", "control-vector"),
    *("control-vector-scaled", "shard", "spec-type"),
)
_STRIPPED = "the white space round its value is dropped, since llama.cpp cannot read that from a preset"


@dataclass
class ServerOptions:
    under: Values = field(default_factory=dict)
    over: Values = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)  # warnings


def read_server_options(settings: Settings, name: str, build: Build, reserve_bytes: int) -> ServerOptions:
    """Returns the options that a server gives all its presets, or raises a ConfigError for a bad one.

    `reserve_bytes` becomes the value of `fit-target`, the memory that --fit leaves free.
    """
    server = settings.own_servers[name]
    document = settings.document
    options = ServerOptions()
    given = [("env", key, text) for key, text in server.env.items() if key.startswith("LLAMA_ARG_")]
    given += [("args", key, text) for key, text in _pairs(server.args, build)]
    for source, key, text in given:
        place = ["servers", name, source]
        try:
            setting = read_setting(key, text.strip(), build, document.path.parent)
            if setting.name in _NOT_A_SERVERS_TO_SET:
                raise ValueError("llamasup or the presets set this; remove it")
        except ValueError as error:
            raise ConfigError([document.problem(place, f"{key}: {error}")]) from None
        if setting.warning:
            options.problems.append(document.warning(place, f"{key}: {setting.warning}"))
        if setting.value is None:
            continue
        if text != text.strip():
            options.problems.append(document.warning(place, f"{key}: {_STRIPPED}"))
        layer = options.under if source == "env" else options.over
        if setting.name in layer and setting.name in map(build.options.canonical, _LISTS):
            layer[setting.name] += f",{setting.value}"
        else:
            layer[setting.name] = setting.value
    if "fit-target" in build.options:
        options.over["fit-target"] = str(reserve_bytes // MIB)
    if server.device == "cpu":
        options.over |= {build.options.canonical("device"): "none", build.options.canonical("ngl"): "0"}
    return options


def _pairs(arguments: Sequence[str], build: Build) -> Iterator[tuple[str, str]]:
    """Yields each option of a command line with its value, which is empty for a flag."""
    words = list(arguments)
    while words:
        key = words.pop(0).strip().lstrip("-").replace("_", "-")
        table = table_for(key, build)
        takes_value = table is not None and not table[key].is_flag
        yield key, words.pop(0) if takes_value and words else ""
