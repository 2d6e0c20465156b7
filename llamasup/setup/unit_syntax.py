"""Reads and writes the syntax of systemd's unit files and environment files."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from llamasup.errors import ConfigError, LlamasupError, Problem

_WORD = re.compile(r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|\\.|[^\s"'\\])+|(\S)""")
_PIECE = re.compile(r""""((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|((?:\\.|[^"'\\])+)""")
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|.)")
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "s": " ", **{c: c for c in "\\\"' ;"}}
_VARIABLE = re.compile(r"\$\$|\$\{(\w+)\}")
_ENV_LINE = re.compile(
    r"""^[ \t]*(?:export[ \t]+)?([A-Za-z_]\w*)[ \t]*=[ \t]*(?:'([^']*)'|"((?:[^"\\]|\\.)*)"|((?:\\.|[^\\\n])*))""",
    re.MULTILINE | re.DOTALL | re.ASCII,
)


@dataclass(frozen=True)
class UnitSetting:
    key: str
    value: str
    file: Path
    line: int

    def error(self, message: str) -> ConfigError:
        return ConfigError([Problem(self.file, self.line, f"{self.key}: {message}")])

    def words(self, specifiers: Mapping[str, str]) -> list[str]:
        try:
            return [self.expand(word, specifiers) for word in split_words(self.value)]
        except ValueError as error:
            raise self.error(str(error)) from None

    def expand(self, text: str, specifiers: Mapping[str, str]) -> str:
        def meaning(match: re.Match[str]) -> str:
            if match[1] != "%" and match[1] not in specifiers:
                raise self.error(f"llamasup cannot tell what {match[0]} stands for; write it out, or %% for a %")
            return specifiers.get(match[1], "%")

        return re.sub(r"%([A-Za-z%])", meaning, text)


def service_settings(file: Path, text: str) -> Iterator[UnitSetting]:
    section = ""
    for number, line in _joined_lines(text):
        key, equals, value = line.partition("=")
        if line.startswith("["):
            section = line
        elif equals and section == "[Service]":
            yield UnitSetting(key.strip(), value.strip(), file, number)


def _joined_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yields the number and text of each line, with its continuation lines joined to it. Comments are skipped."""
    parts: list[str] = []
    first = 0
    for number, line in enumerate([*map(str.strip, text.split("\n")), ""], 1):
        if line.startswith(("#", ";")):
            continue
        first = first if parts else number
        goes_on = (len(line) - len(line.rstrip("\\"))) % 2 == 1
        parts.append(line[:-1] if goes_on else line)
        if not goes_on:
            yield first, " ".join(parts).strip()
            parts = []


def split_words(text: str) -> list[str]:
    words = []
    for word in _WORD.finditer(text):
        if word[1]:
            raise ValueError(f"a {word[1]} is left open; close it")
        pieces = (piece[piece.lastindex or 0] for piece in _PIECE.finditer(word[0]))
        words.append("".join(_ESCAPE.sub(_unescaped, piece) for piece in pieces))
    return words


def _unescaped(match: re.Match[str]) -> str:
    return chr(int(match[1][1:], 16)) if len(match[1]) > 1 else _ESCAPED.get(match[1], match[0])


def with_variables(words: list[str], environment: Mapping[str, str]) -> list[str]:
    """Returns `words` with variables expanded as systemd does.

    A word that is exactly `$NAME` may expand to several words. `${NAME}` is replaced within its word.
    """
    expanded = []
    for word in words:
        if re.fullmatch(r"\$\w+", word):
            expanded += split_words(environment.get(word[1:], ""))
        else:
            expanded.append(_VARIABLE.sub(lambda match: environment.get(match[1], "") if match[1] else "$", word))
    return expanded


def parse_environment_file(text: str) -> dict[str, str]:
    found = {}
    for name, single, double, bare in _ENV_LINE.findall(text):
        double = re.sub(r'\\(["\\`$])|\\\n', r"\1", double)
        found[name] = single or double or re.sub(r"\\(.)|\\\n", r"\1", bare.rstrip())
    return found


def quoted(text: object) -> str:
    """Returns the text as one word of a setting, quoted and escaped where systemd needs that.

    A `$` is not escaped, since it is special only in a command line. An unprintable character raises LlamasupError.
    """
    word = str(text)
    if not word.isprintable():
        raise LlamasupError(f"{word!r} has a control character, which a unit cannot hold. Rename it.")
    word = word.replace("%", "%%")
    return word if re.fullmatch(r"[\w/.,:@%+=-]+", word) else '"' + re.sub(r'(["\\])', r"\\\1", word) + '"'


def command_line(*words: object) -> str:
    return " ".join(quoted(word).replace("$", "$$") for word in words)
