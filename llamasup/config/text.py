"""Reads text files in the encodings that editors save them in."""

import codecs
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from llamasup.config.units import MIB, show_size
from llamasup.errors import ConfigError, Problem

MAX_FILE_BYTES = MIB

_WINDOWS_1252 = "sloppy-windows-1252"  # ftfy's name for it, with a character for every byte


def encoding_of(raw: bytes) -> str:
    """Returns the name of the codec that reads `raw`. Raises UnicodeDecodeError if `raw` is damaged UTF-16."""
    if raw.isascii():
        return "utf-8"  # Most files end here, which spares each start the 50 ms and 5 MiB that importing ftfy takes.
    import ftfy

    # Line ends must not matter, but ftfy would take Windows-1252 with only CRs for MacRoman.
    _, encoding = ftfy.guess_bytes(raw.replace(b"\r", b"\n"))
    return encoding


def decode(raw: bytes) -> str:
    """Returns the text, with plain newlines and no byte order mark. Raises UnicodeDecodeError for damaged UTF-16."""
    encoding = encoding_of(raw)
    if encoding == _WINDOWS_1252:
        # One stray byte makes a whole UTF-8 file look like Windows-1252, so each line is read on its own.
        lines = raw.removeprefix(codecs.BOM_UTF8).splitlines(keepends=True)
        text = "".join(line.decode(encoding_of(line)) for line in lines)
    else:
        text = raw.decode(encoding)
    # Files that were joined with `cat` have a byte order mark in the middle too.
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    """Returns the text of a small file that a person edits, or raises a ConfigError."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
        text = decode(raw[:MAX_FILE_BYTES])
    except OSError as error:
        raise ConfigError([Problem(path, None, f"cannot read this file: {error.strerror}")]) from None
    except UnicodeDecodeError:
        raise ConfigError([Problem(path, None, "this is not valid UTF-16; save the file as UTF-8")]) from None
    if len(raw) > MAX_FILE_BYTES or "\0" in text:
        raise ConfigError([Problem(path, None, f"expected a text file of at most {show_size(MAX_FILE_BYTES)}")])
    return text


def encoding_warnings(path: Path) -> Iterator[Problem]:
    """Yields a warning for the first line of a file that is read as Windows-1252, since that encoding is a guess."""
    with suppress(OSError, UnicodeDecodeError):  # `read_text` reports these
        raw = path.read_bytes() if path.is_file() else b""  # a pipe can be read only once
        lines = raw.splitlines() if encoding_of(raw) == _WINDOWS_1252 else []
        for number, line in enumerate(lines, 1):
            if encoding_of(line) == _WINDOWS_1252:
                text = "this is not UTF-8, and is read as Windows-1252. Save the file as UTF-8."
                yield Problem(path, number, text, "warning")
                return
