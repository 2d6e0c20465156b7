"""Converts a user's file of prompts or requests into a batch's input.

Every line keeps its line number, so that the daemon's errors point to the right line of the user's file.
"""

import codecs
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from llamasup.config.endpoints import CHAT
from llamasup.config.text import decode
from llamasup.config.units import MIB, show_size
from llamasup.errors import ConfigError, Problem

# These repeat the daemon's limits, so that an oversized file is refused before all of it has been copied.
MAX_LINE_CHARACTERS = 8 * MIB
MAX_BYTES = 200 * MIB

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_OPENS_JSON = re.compile(r'\s*(\[\s*$|\[?\s*\{\s*("|$))')
_NOT_UTF8 = re.compile("[\udc80-\udcff]")


@dataclass
class Converter:
    """Turns a file of prompts or requests into the JSONL that the daemon takes, a line at a time."""

    path: Path
    model: str | None = None
    system: str | None = None
    max_tokens: int | None = None
    is_prompts: bool | None = None  # None to decide from the file's suffix and its first line
    endpoint: str | None = None
    warnings: list[Problem] = field(default_factory=list)

    def write(self, out: IO[bytes]) -> None:
        for number, text in self._lines():
            out.write(self._convert(number, text).encode() + b"\n" if text.strip() else b"\n")
            if out.tell() > MAX_BYTES:
                raise self._error(number, f"a batch holds at most {show_size(MAX_BYTES)}; split the file here")
        if self.is_prompts is None:
            raise self._error(None, "the file holds no request and no prompt")

    def _lines(self) -> Iterator[tuple[int, str]]:
        """Yields each line with its number. The file can be large, so it is never held in memory whole."""
        number = 0
        try:
            with self.path.open("rb") as file:
                is_utf16 = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
                stream = io.TextIOWrapper(file, "utf-16") if is_utf16 else _as_utf8(file)
                for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
                    yield number, self._clean(number, line)
        except OSError as error:
            raise self._error(None, f"cannot read this file: {error.strerror}") from None
        except UnicodeError:
            raise self._error(number + 1, "this is not valid UTF-16; save the file as UTF-8") from None

    def _clean(self, number: int, line: str) -> str:
        """Returns a line without its line ending. A line that is not valid UTF-8 is read as Windows-1252.

        The first such line adds a warning to `warnings`. Raises ConfigError if the line is too long or is not text.
        """
        if "\0" in line:
            raise self._error(number, "this is not text; save the file as UTF-8")
        if len(line) > MAX_LINE_CHARACTERS:
            raise self._error(number, f"the line is longer than {show_size(MAX_LINE_CHARACTERS)}; shorten it")
        line = line.removeprefix("\ufeff").removesuffix("\n")
        if not _NOT_UTF8.search(line):
            return line
        if not self.warnings:
            text = "this is not UTF-8, and is read as Windows-1252; if that is wrong, cancel and save it as UTF-8"
            self.warnings.append(Problem(self.path, number, text, "warning"))
        return decode(line.encode(errors="surrogateescape"))

    def _convert(self, number: int, text: str) -> str:
        if self.is_prompts is None:
            self.is_prompts = self.path.suffix.lower() not in _JSON_SUFFIXES and not _OPENS_JSON.match(text)
        return self._from_prompt(number, text) if self.is_prompts else self._from_request(number, text)

    def _from_prompt(self, number: int, prompt: str) -> str:
        if not self.model:
            raise self._error(None, "a file of plain prompts needs --model")
        system = [{"role": "system", "content": self.system}] if self.system else []
        body = {"messages": [*system, {"role": "user", "content": prompt.strip()}], **self._overrides()}
        return _as_line({"custom_id": f"line-{number}", "method": "POST", "url": CHAT.path, "body": body})

    def _from_request(self, number: int, text: str) -> str:
        """Returns a request line with --model applied. An invalid line is left as it is, for the daemon to report.

        The first `url` that is read is stored as `endpoint`. Raises ConfigError if --system or --max-tokens was given.
        """
        if self.system or self.max_tokens:
            raise self._error(number, "this is a request; --system and --max-tokens are for plain prompts (--prompts)")
        if self.endpoint and not self.model:
            return text
        try:
            request = json.loads(text)
            self.endpoint = self.endpoint or str(request["url"])
            return _as_line(request | {"body": request["body"] | self._overrides()}) if self.model else text
        except (ValueError, KeyError, TypeError, RecursionError):
            return text

    def _overrides(self) -> dict[str, object]:
        return {name: value for name, value in (("model", self.model), ("max_tokens", self.max_tokens)) if value}

    def _error(self, line: int | None, text: str) -> ConfigError:
        return ConfigError([Problem(self.path, line, text)])


def _as_utf8(file: IO[bytes]) -> IO[str]:
    return io.TextIOWrapper(file, "utf-8", errors="surrogateescape")


def _as_line(request: Any) -> str:
    return json.dumps(request, ensure_ascii=False).encode(errors="backslashreplace").decode()
