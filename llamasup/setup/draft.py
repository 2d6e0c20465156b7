"""Holds a first config before it is written, and makes its text."""

from dataclasses import dataclass, field
from math import inf
from pathlib import Path

import yaml

from llamasup.config.keys import new_key
from llamasup.config.units import Address
from llamasup.system.logs import one_line

KEYS_FILE = "keys"
MAIN_PORT = 2000
_COMMENT_COLUMN = 39
_COMMENTS = {
    "listen": "0.0.0.0:2000 opens it to the network, and then needs api_keys_file",
    "api_keys_file": "one key a line; a change needs only a reload",
    "allow_anonymous": "anyone who can reach the ports may use them; `api_keys_file: keys` ends that",
    "hub_cache": "where the weights really are; `llamasup pull` fills it",
    "state_dir": "batches, measurements, and how commands find the daemon",
    "port": "offers this server's models alone",
    "presets": "its models, in llama.cpp's preset format",
    "hf_cache": "links to its weights; those that you made stay as they are",
    "models_max": "how many models may be loaded at once",
    "require_gpu": "llama-server saw no GPU; once it does, take this line out",
    "priority": "with no GPU to step aside for, this server is the interactive one",
    "args": "these win over every preset",
}
_HEAD = """\
# Written by `llamasup init`, and yours from here on. docs/configuration.md explains every setting.
# After an edit: `llamasup check`, then `llamasup reload`. After changing an address, a port or an hf_cache of an
# installed service: `llamasup init --service`, which brings its units up to date.
"""
_TAIL = """\
# A pool is a name that clients send as `model`, and the targets that serve it, in order.
# pools:
#   chat: {use: [SERVER/MODEL]}
"""

Values = dict[str, object]


@dataclass
class ServerDraft:
    name: str
    remark: str
    settings: Values
    presets: str


@dataclass
class Draft:
    llama_server: Path
    hub_cache: Path
    servers: list[ServerDraft]
    listen: Address = Address("127.0.0.1", MAIN_PORT)  # noqa: RUF009 - a tuple
    keys: list[str] = field(default_factory=list)  # the API keys that clients already use
    allow_anonymous: bool = False
    state_dir: Path | None = None

    @property
    def needs_keys(self) -> bool:
        return bool(self.keys) or not self.listen.is_loopback

    def settings(self) -> Values:
        settings: Values = {"listen": str(self.listen)}
        if self.needs_keys:
            settings |= {"allow_anonymous": True} if self.allow_anonymous else {"api_keys_file": KEYS_FILE}
        settings |= {"llama_server": str(self.llama_server), "hub_cache": str(self.hub_cache)}
        return settings | ({"state_dir": str(self.state_dir)} if self.state_dir else {})

    def keys_text(self) -> str:
        keys = self.keys or [new_key()]
        return "\n".join(["# One key a line. Clients send one as a Bearer token, or as x-api-key.", *keys, ""])


def single_host_files(draft: Draft) -> tuple[str, dict[str, str]]:
    """Returns the text of the YAML file, and a mapping from each preset file's name to its text."""
    lines = [_HEAD, *(_line(key, value) for key, value in draft.settings().items()), "", "servers:"]
    for server in draft.servers:
        lines.append(_commented(f"  {server.name}:", server.remark))
        settings = server.settings | {"presets": f"{server.name}.ini"}
        lines += [_line(key, value, depth=2) for key, value in settings.items()]
    return "\n".join([*lines, "", _TAIL]), {f"{server.name}.ini": server.presets for server in draft.servers}


def with_setting(text: str, keys: list[str], value: object) -> str:
    """Returns the text of a shipped YAML file with the setting at the path `keys` changed or added.

    A `value` of None removes the setting. A setting that is already in the text must take only one line.
    """
    lines = text.split("\n")
    mapping = yaml.compose(text)
    assert mapping
    *parents, key = keys
    for parent in parents:
        mapping = next(inner for name, inner in mapping.value if name.value == parent)
    line_of = {name.value: name.start_mark.line for name, _ in mapping.value}
    new = [] if value is None else [_line(key, value, depth=len(parents))]
    if key in line_of:
        lines[line_of[key] : line_of[key] + 1] = new
    else:
        last_scalar = max(line_of[name.value] for name, inner in mapping.value if isinstance(inner, yaml.ScalarNode))
        lines[last_scalar + 1 : last_scalar + 1] = new
    return "\n".join(lines)


def _line(key: str, value: object, depth: int = 0) -> str:
    return _commented(f"{'  ' * depth}{key}: {_yaml(value)}", _COMMENTS.get(key, ""))


def _yaml(value: object, *, in_brackets: bool = False) -> str:
    """Returns the value as YAML on one line, quoted where YAML needs that."""
    if isinstance(value, list):
        return "[" + ", ".join(_yaml(inner, in_brackets=True) for inner in value) + "]"
    if isinstance(value, dict):
        pairs = (": ".join(_yaml(part, in_brackets=True) for part in pair) for pair in value.items())
        return "{" + ", ".join(pairs) + "}"
    style = '"' if isinstance(value, str) and not value.isprintable() else None
    text = yaml.safe_dump([value], default_flow_style=in_brackets, default_style=style, width=inf, allow_unicode=True)
    return text.strip()[1:-1] if in_brackets else text.strip().removeprefix("- ")


def _commented(text: str, comment: str) -> str:
    return f"{text:{_COMMENT_COLUMN - 2}}  # {one_line(comment)}" if comment else text
