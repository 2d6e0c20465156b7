"""Formats snippets of a client's configuration as JSON, TOML, YAML or shell, and quotes values as each syntax needs."""

import json
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

import yaml

from llamasup.cli.recipes.offer import KEY_VARIABLE, NO_KEY, Offer
from llamasup.system.logs import one_line

Syntax = Literal["json", "jsonc", "python", "shell", "toml", "vim", "yaml"]
_COMMENT_MARKS = {"jsonc": "//", "vim": '"'}


@dataclass(frozen=True)
class Snippet:
    syntax: Syntax
    text: str
    path: str | None = None  # the file to merge it into, or None for a snippet that is to be run
    notes: tuple[str, ...] = ()

    @property
    def heading(self) -> str:
        if self.path:
            return f"Merge into {self.path}"
        return "Run with Python" if self.syntax == "python" else "Run in the shell that starts the client"


def render(snippets: list[Snippet], notes: Iterable[str]) -> str:
    """Returns the snippets as one text, with their headings and notes as comments.

    If there is only one snippet, the text can be saved or run as it is.
    """
    blocks: list[str] = []
    for snippet in snippets:
        prose = (snippet.heading, *snippet.notes, *(() if blocks else notes))
        mark = _COMMENT_MARKS.get(snippet.syntax, "#")
        blocks.append("".join(f"{mark} {one_line(line)}\n" for line in prose) + snippet.text)
    return "\n".join(blocks)


def known(**fields: object) -> dict[str, object]:
    """Returns the fields that are not None."""
    return {name: value for name, value in fields.items() if value is not None}


def quoted(value: object) -> str:
    """Returns the value as JSON. For printable text and whole numbers, that is valid TOML and Python too."""
    return json.dumps(value, ensure_ascii=False)


def as_json(data: object) -> str:
    return json.dumps(data, indent=2, ensure_ascii=False) + "\n"


def as_toml(fields: Mapping[str, object]) -> str:
    return "".join(f"{name} = {quoted(value)}\n" for name, value in fields.items())


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        """Quotes a string unless it starts with a letter, since YAML 1.2 reads `1e3` and `0o7` as numbers."""
        return self.represent_scalar("tag:yaml.org,2002:str", data, None if data[:1].isalpha() else "'")


_Dumper.add_representer(str, _Dumper.represent_str)


def as_yaml(data: object) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**31)


def as_exports(offer: Offer, key_name: str, variables: Mapping[str, object], *other_key_names: str) -> str:
    key = f'"${KEY_VARIABLE}"' if offer.needs_key else NO_KEY
    words = {name: shlex.quote(str(value)) for name, value in variables.items()} | dict.fromkeys(
        (key_name, *other_key_names), key
    )
    return "".join(f"export {name}={word}\n" for name, word in words.items())


def vim_string(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
