"""Reads one option as the user wrote it: in a preset, a server's `args` or `env`, or llama.cpp's config.ini."""

from dataclasses import dataclass
from pathlib import Path

from llamasup.errors import did_you_mean
from llamasup.llama import other_builds
from llamasup.llama.build import Build
from llamasup.llama.options import OptionTable
from llamasup.llama.values import read_value

# llamasup sets these itself, since they decide how a child is reached and how long it lives.
REACHING = frozenset(
    {"host", "port", "reuse-port", "api-prefix", "api-key", "api-key-file", "ssl-key-file", "ssl-cert-file"}
    | {"models-dir", "models-preset", "models-max", "models-autoload", "timeout", "offline", "slots", "hf-token"}
)
# These options would give a child a shell, a proxy or a tunnel that no client can use through llamasup, or would make
# its log unreadable to us.
NOT_OFFERED = frozenset(
    {"tools", "tools-runtime", "agent", "allow-unauthenticated-tools", "mcp-servers-config", "mcp-servers-json"}
    | {"ui-mcp-proxy", "webui-mcp-proxy", "ui-mcp-proxy-allow-private-urls", "connect", "connect-code", "log-jsonl"}
    | {"models-memory-margin"}
)
RESERVED = REACHING | NOT_OFFERED
_ONLY_PRINT = frozenset({"usage", "version", "license", "cache-list", "completion-bash", "list-devices"})
_PICKS_A_MODEL = (
    "picks a model and its sizes, which the memory guard cannot see. "
    "Take it out, and give the model as hf-repo and its context as ctx-size."
)


@dataclass(frozen=True)
class Setting:
    """Holds an option under its canonical name. `value` is None if the option is ignored."""

    name: str
    value: str | None
    warning: str | None = None


def table_for(key: str, build: Build) -> OptionTable | None:
    """Returns the option table that has `key`, or None if no table has it.

    This build's table is searched first, and then the tables of options that only other builds have.
    """
    tables = (build.options, other_builds.TRANSLATED, other_builds.DISPENSABLE)
    return next((table for table in tables if key in table), None)


def read_setting(key: str, text: str, build: Build, folder: Path) -> Setting:
    """Returns what a key and its value mean to this build.

    A relative path is resolved against `folder`. If the key or the value cannot be used, it raises a ValueError whose
    message says how to fix it.
    """
    renamed = other_builds.RENAMED.get(key, "")
    if key not in build.options and renamed in build.options:
        setting = read_setting(renamed, text, build, folder)
        return Setting(setting.name, setting.value, setting.warning or f"this llama-server spells it {renamed}")
    table = table_for(key, build)
    name = table[key].name if table else key
    if table is other_builds.DISPENSABLE:
        return Setting(name, None, other_builds.why_dispensed(key, build.options))
    if name in RESERVED | _ONLY_PRINT:
        return Setting(name, None, "ignored, because llamasup runs the server")
    table = table or _table_of_unlisted(key, build)
    value = read_value(table[key], text, negated=table.negates(key), folder=folder)
    if table[key].picks_a_model and value == "true":
        return Setting(name, value, _PICKS_A_MODEL)
    is_translated = table is other_builds.TRANSLATED
    return Setting(name, value, other_builds.how_translated(name, value) if is_translated else None)


def _table_of_unlisted(key: str, build: Build) -> OptionTable:
    """Tests whether the build accepts `key`, which `--help` does not list, and returns the build's option table.

    An accepted key is added to that table. For any other key, it raises a ValueError.
    """
    if key in other_builds.ONLY_IN_NEWER:
        raise ValueError("this llama-server is older than the option. Use llama.cpp 1.0, or take it out.")
    if not build.knows_key(key):
        alike = (known for known in build.options if known.isupper() == key.startswith("LLAMA"))
        raise ValueError(f"this llama-server has no such option.{did_you_mean(key, alike)}")
    return build.options
