"""Reads text files as people really save them."""

import codecs
from pathlib import Path

from llamasup.config.units import MIB, show_size
from llamasup.errors import ConfigError, Problem

MAX_FILE_BYTES = MIB


def decode(raw: bytes) -> str:
    """Text with plain newlines, from UTF-8, UTF-16 or Windows-1252, with or without a byte order mark."""
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = raw.decode("utf-16", errors="replace")
    else:
        try:
            text = raw.decode()
        except UnicodeDecodeError:
            text = raw.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")
    # Files that were joined with `cat` have a mark in the middle too.
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError([Problem(path, None, f"cannot read this file: {error.strerror}")]) from None
    text = decode(raw)
    if len(raw) > MAX_FILE_BYTES or "\0" in text:
        raise ConfigError([Problem(path, None, f"expected a text file of at most {show_size(MAX_FILE_BYTES)}")])
    return text
