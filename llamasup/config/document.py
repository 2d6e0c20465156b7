"""Reads a YAML file as plain data, and remembers the line of every key."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from llamasup.config.text import read_text
from llamasup.errors import ConfigError, Problem

KeyPath = Sequence[str | int]

_NO_BREAK_SPACE = "\xa0"
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_INDENTATION = re.compile(r"^[ \xa0]+", re.MULTILINE)


class _TextLoader(yaml.SafeLoader):
    """Loads every YAML scalar except null as a string, and leaves its conversion to the schema.

    YAML's own rules would turn `no` into false, `1.10` into 1.1, and `0755` into 493.
    """


_TextLoader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


@dataclass(frozen=True)
class Document:
    """Holds a YAML file's data, and the parsed nodes that know its line numbers."""

    path: Path
    data: Any
    root: yaml.Node | None

    def problem(self, keys: KeyPath, message: str) -> Problem:
        """Returns a problem that points at the line of the setting at the path `keys`."""
        where = ".".join(map(str, keys))
        return Problem(self.path, self.line_of(keys), f"{where}: {message}" if where else message)

    def warning(self, keys: KeyPath, message: str) -> Problem:
        return replace(self.problem(keys, message), severity="warning")

    def line_of(self, keys: KeyPath) -> int:
        """Returns the line of the setting at the path `keys`, or of its nearest parent that is in the file."""
        node = self.root
        line = 0
        for key in keys:
            if isinstance(node, yaml.MappingNode):
                found = [pair for pair in node.value if pair[0].value == key]
            elif isinstance(node, yaml.SequenceNode) and isinstance(key, int):
                found = [(item, item) for item in node.value[key : key + 1]]
            else:
                break
            if found:
                key_node, node = found[-1]
                line = key_node.start_mark.line
        return line + 1


def read_document(path: Path) -> Document:
    """Parses a YAML file, or raises a ConfigError that names the line at fault."""
    # YAML refuses trailing tabs, which are invisible in an editor.
    lines = [line.rstrip() for line in read_text(path).split("\n")]
    text = "\n".join(lines)
    try:
        loader = _TextLoader(_with_plain_spaces(text))
        root = loader.get_single_node()
        repeats = _repeated_keys(path, root, set())
        if repeats:
            raise ConfigError(repeats)
        data = loader.construct_document(root) if root else {}
        _type_request_fields(root, data)
        return Document(path, data, root)
    except yaml.MarkedYAMLError as error:
        raise ConfigError([_syntax_problem(path, error, lines)]) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError([Problem(path, line, f"remove the control character U+{error.character:04X}")]) from None
    except (RecursionError, ValueError) as error:
        raise ConfigError([Problem(path, None, f"not valid YAML: {error}")]) from None


def _type_request_fields(root: yaml.Node | None, data: Any) -> None:
    """Replaces each pool's `set` and `defaults` in `data`, so that their numbers and booleans have JSON types.

    All other settings are read as text and converted by the schema, but these two have no schema.
    """
    for name, pool in _children_of(_children_of(root).get("pools")).items():
        for key, node in _children_of(pool).items():
            if key in ("set", "defaults") and name in data["pools"]:
                data["pools"][name][key] = _as_json(node)


def _children_of(node: yaml.Node | None) -> dict[str, yaml.Node]:
    return {str(key.value): value for key, value in node.value} if isinstance(node, yaml.MappingNode) else {}


def _as_json(node: yaml.Node) -> object:
    if isinstance(node, yaml.MappingNode):
        return {key: _as_json(value) for key, value in _children_of(node).items()}
    if isinstance(node, yaml.SequenceNode):
        return list(map(_as_json, node.value))
    assert isinstance(node, yaml.ScalarNode)
    text: str = node.value
    if node.style:
        return text
    if _NUMBER.fullmatch(text):
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    return _WORDS.get(text.lower(), text)


def _with_plain_spaces(text: str) -> str:
    """Returns `text` with plain spaces in place of no-break spaces, except inside quoted values.

    YAML that was copied from a web page often has no-break spaces.
    """
    if _NO_BREAK_SPACE not in text:
        return text
    # Indentation is never part of a value, even where a quoted one goes on over several lines.
    text = _INDENTATION.sub(lambda found: " " * len(found[0]), text)
    plain = text.replace(_NO_BREAK_SPACE, " ")
    characters = list(plain)
    for token in yaml.scan(plain, _TextLoader):
        if isinstance(token, yaml.ScalarToken) and token.style in ("'", '"'):
            assert token.start_mark is not None
            assert token.end_mark is not None
            quoted = slice(token.start_mark.index, token.end_mark.index)
            characters[quoted] = text[quoted]
    return "".join(characters)


def _syntax_problem(path: Path, error: yaml.MarkedYAMLError, lines: list[str]) -> Problem:
    index = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
    message = f"not valid YAML: {error.problem}"
    if "\t" in lines[index]:
        message = "YAML allows no tabs here; use spaces"
    elif error.context == "while scanning an alias" or "undefined alias" in message:
        message += '. Put a value that starts with * in quotes, as in "*"'
    elif error.context_mark and error.context_mark.line != index:
        message += f" ({error.context} from line {error.context_mark.line + 1})"
    return Problem(path, index + 1, message)


def _repeated_keys(path: Path, node: yaml.Node | None, visited: set[int]) -> list[Problem]:
    """Returns a problem for each key that a mapping repeats.

    YAML lets the last of two equal keys win, which silently drops a setting or a whole server.
    """
    if id(node) in visited or not isinstance(node, yaml.CollectionNode):
        return []
    visited.add(id(node))
    problems = []
    children = node.value
    if isinstance(node, yaml.MappingNode):
        first_lines: dict[str, int] = {}
        for key, _ in node.value:
            name = str(key.value)
            line = key.start_mark.line + 1
            if name in first_lines:
                problems.append(Problem(path, line, f"{name}: already set on line {first_lines[name]}; keep one"))
            first_lines.setdefault(name, line)
        children = [value for _, value in node.value]
    return problems + [problem for child in children for problem in _repeated_keys(path, child, visited)]
