"""Reads text files in the encodings that editors save them in."""

import codecs
import re
from contextlib import suppress
from math import inf
from pathlib import Path

from llamasup.config.units import MIB, show_size
from llamasup.errors import ConfigError, Problem

MAX_FILE_BYTES = MIB

# Matches characters that show a text to be really UTF-8. Windows-1252 bytes are sometimes valid UTF-8 by chance, as in
# `Gruß“`. But they hardly ever decode to a Latin letter, a typographic sign, or two non-ASCII characters in a row.
_SURELY_UTF8 = re.compile(r"[\xa0-\u017f\u2000-\u2122]|[^\x00-\x7f\ufffd]{2}")


def decode_text(raw: bytes, path: Path) -> str:
    """Returns the text of a file in UTF-8, UTF-16 or Windows-1252, with plain newlines and no byte order mark.

    It raises a ConfigError that names `path` if the file mixes encodings, or is in none of these.
    """
    if _mixes_encodings(raw):
        message = "this line is not UTF-8, but other text in the file is; retype it, and save the file as UTF-8"
        raise ConfigError([Problem(path, _first_line_outside_utf8(raw), message)])
    text = _detect_and_decode(raw)
    if text is None:
        raise ConfigError([Problem(path, None, "expected a text file in UTF-8, UTF-16 or Windows-1252")])
    return _normalize(text)


def decode(raw: bytes) -> str:
    """Returns the text as `decode_text` does, but never raises. Bytes that it cannot read become U+FFFD."""
    text = None if _mixes_encodings(raw) else _detect_and_decode(raw)
    return _normalize(text or raw.decode(errors="replace"))


def read_text(path: Path) -> str:
    """Returns the text of a small file that a person edits, or raises a ConfigError."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError([Problem(path, None, f"cannot read this file: {error.strerror}")]) from None
    is_binary = b"\0" in raw and not _is_utf16(raw)
    if len(raw) <= MAX_FILE_BYTES and not is_binary:
        text = decode_text(raw, path)
        if "\0" not in text:
            return text
    raise ConfigError([Problem(path, None, f"expected a text file of at most {show_size(MAX_FILE_BYTES)}")])


def _detect_and_decode(raw: bytes) -> str | None:
    # UTF-8 is tried first, because charset_normalizer mistakes some short UTF-8 texts, such as `# €5`, for
    # Windows-1252.
    with suppress(UnicodeDecodeError):
        return raw.decode()
    import charset_normalizer  # imported late, since few files need it and it would slow every start

    raw = raw.removeprefix(codecs.BOM_UTF8)
    # The test for garbled text is off, because even a threshold of 1 rejects short texts full of symbols, such as `€5`.
    best = charset_normalizer.from_bytes(raw, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=inf).best()
    return None if best is None else str(best)


def _is_utf16(raw: bytes) -> bool:
    return raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def _mixes_encodings(raw: bytes) -> bool:
    """Tells whether `raw` has both UTF-8 text and bytes that are not valid UTF-8.

    charset_normalizer would read such a file as Windows-1252, and garble the UTF-8 parts.
    """
    if _is_utf16(raw) or _first_line_outside_utf8(raw) is None:
        return False
    return bool(_SURELY_UTF8.search(raw.decode("utf-8-sig", errors="replace")))


def _first_line_outside_utf8(raw: bytes) -> int | None:
    try:
        raw.decode()
    except UnicodeDecodeError as error:
        return len(raw[: error.start + 1].splitlines())
    return None


def _normalize(text: str) -> str:
    # Files that were joined with `cat` have a byte order mark in the middle too.
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
