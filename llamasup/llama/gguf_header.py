"""Reads from a GGUF header the few facts that are needed before a model has ever been loaded.

The `gguf` package is not used: it decodes the whole vocabulary, which takes seconds, and it imports numpy.
"""

import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import isfinite
from pathlib import Path
from typing import Any, Protocol

from llamasup.policy.warm import CacheKind

MAGIC = b"GGUF"
NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING = 8
ARRAY = 9
_LONGEST = 2**16  # of a string, an array or the list of keys
_RECURRENT_KEYS = ("ssm.", "wkv.", "shortconv.", "kda.")
_OVERRIDE = re.compile(r"([^,=]+)=(int|float|str):([^,]*)")
_OVERRIDE_TYPES: dict[str, type] = {"int": int, "float": float, "str": str}


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


@dataclass(frozen=True)
class Header:
    architecture: str = ""
    values: dict[str, Any] = field(default_factory=dict)  # the architecture's keys, without its name as their prefix

    @property
    def context_length(self) -> int:
        length = self.values.get("context_length")
        return length if isinstance(length, int) else 0

    @property
    def cache_kind(self) -> CacheKind:
        """Returns the kind of cache that the model keeps. One recurrent layer makes a hybrid model recurrent."""
        if any(key.startswith(_RECURRENT_KEYS) for key in self.values):
            return CacheKind.RECURRENT
        return CacheKind.SLIDING if self.values.get("attention.sliding_window") else CacheKind.FULL

    def number(self, key: str) -> float:
        """Returns the value of a key, or zero if the header lacks it or it is not a finite number."""
        value = self.values.get(key)
        return value if isinstance(value, int | float) and isfinite(value) else 0

    def overridden(self, overrides: str) -> "Header":
        """Returns the header as llama.cpp sees it when the option `override-kv` has the value `overrides`.

        If a key is overridden twice, the first override wins.
        """
        prefix = f"{self.architecture}."
        values = dict(self.values)
        for key, kind, text in reversed(_OVERRIDE.findall(overrides)):
            if key.startswith(prefix):
                with suppress(ValueError):
                    values[key.removeprefix(prefix)] = _OVERRIDE_TYPES[kind](text)
        return replace(self, values=values)


def read_header(path: Path) -> Header:
    """Returns the architecture's values from a GGUF file's header, as far as they can be read.

    A missing or damaged file raises no error here. Reporting a damaged file is left to llama.cpp.
    """
    pairs: dict[str, Any] = {}
    with suppress(OSError, ValueError, KeyError, RecursionError, struct.error), path.open("rb") as file:
        pairs.update(_pairs(file))
    name = str(pairs.get("general.architecture", ""))
    return Header(name, {key.removeprefix(f"{name}."): v for key, v in pairs.items() if key.startswith(f"{name}.")})


def read_to_end_of_header(file: Readable) -> None:
    """Reads past the metadata and the list of tensors, and keeps nothing. It raises ValueError for a bad header."""
    try:
        magic, _, tensors, keys = struct.unpack("<4sIQQ", file.read(24))
        if magic != MAGIC:
            raise ValueError("it is not a GGUF file")
        for _ in range(keys):
            _value(file, STRING)
            _skip(file, read_number(file, "I"))
        for _ in range(tensors):
            _value(file, STRING)
            file.read(8 * read_number(file, "I") + 12)  # its shape, its type and its offset
    except (KeyError, RecursionError, struct.error):
        raise ValueError("its header is damaged") from None


def _skip(file: Readable, kind: int) -> None:
    if kind == STRING:
        file.read(read_number(file, "Q"))
    elif kind == ARRAY:
        inner = read_number(file, "I")
        for _ in range(read_number(file, "Q")):
            _skip(file, inner)
    else:
        read_number(file, NUMBERS[kind])


def _pairs(file: Readable) -> Iterator[tuple[str, Any]]:
    """Yields the header's keys and values, and stops at the first key of the tokenizer."""
    magic, _, _, count = struct.unpack("<4sIQQ", file.read(24))
    if magic != MAGIC:
        return
    for _ in range(min(count, _LONGEST)):
        key = _value(file, STRING)
        if key.startswith("tokenizer."):  # converters write the tokenizer's keys last
            return
        yield key, _value(file, read_number(file, "I"))


def _value(file: Readable, kind: int) -> Any:
    if kind == STRING:
        return file.read(_length(file)).decode(errors="replace")
    if kind == ARRAY:
        inner = read_number(file, "I")
        return [_value(file, inner) for _ in range(_length(file))]
    return read_number(file, NUMBERS[kind])


def _length(file: Readable) -> int:
    length = int(read_number(file, "Q"))
    if length > _LONGEST:
        raise ValueError("too long")
    return length


def read_number(file: Readable, code: str) -> Any:
    """Reads one little-endian number of the type that `code` names in the `struct` module."""
    return struct.unpack(f"<{code}", file.read(struct.calcsize(code)))[0]
