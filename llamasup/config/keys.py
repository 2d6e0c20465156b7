"""Reads API keys: llamasup's own from files, and those of providers from environment variables.

Both kinds can also come from systemd credentials.
"""

import os
import re
import secrets
from pathlib import Path
from typing import NamedTuple

from llamasup.config.text import read_text
from llamasup.errors import ConfigError, Problem

KEY_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")

_FORM = "a key is printable ASCII with no spaces, and only a name may follow it; put comments on lines of their own"


class KeyLine(NamedTuple):
    number: int
    key: str
    name: str | None


def new_key() -> str:
    return f"sk-{secrets.token_urlsafe(32)}"


def read_keys(path: Path | None) -> tuple[str, ...]:
    """Returns the keys that `read_key_lines` finds in the file, without their names."""
    return tuple(line.key for line in read_key_lines(path))


def read_key_lines(path: Path | None) -> list[KeyLine]:
    """Returns the lines of a key file that hold a key, each `KEY` or `KEY NAME`, or raises a ConfigError.

    The result is empty if `path` is None. If this process may not read the file, the systemd credential of the same
    name is read instead.
    """
    if path is None:
        return []
    if not os.access(path, os.R_OK):
        path = _credential(path.name) or path
    lines: list[KeyLine] = []
    problems = []
    for number, text in enumerate(read_text(path).split("\n"), 1):
        key, *names = text.split() or ["#"]
        if key.startswith("#"):
            continue
        line = KeyLine(number, key, " ".join(names) or None)
        twin = next((other for other in lines if other.key == key and other.name != line.name), None)
        if not _is_key(key) or (line.name and not _is_key_and_name(key, line.name)):
            problems.append(Problem(path, number, _FORM))
        elif twin:
            problems.append(Problem(path, number, f"this key is also on line {twin.number}, by another name; keep one"))
        lines.append(line)
    if problems or not lines:
        raise ConfigError(problems or [Problem(path, None, "holds no key; write one key a line")])
    return lines


def _is_key_and_name(key: str, name: str) -> bool:
    """Tells whether the two parts of a line really are a key and its name.

    A pasted line such as `Bearer sk-…` or `ada: sk-…` is rejected, so that its first word does not become a key.
    """
    is_a_label = key.lower() == "bearer" or key.endswith(":")
    return not is_a_label and bool(KEY_NAME.fullmatch(name))


def provider_keys(name: str) -> tuple[str, ...]:
    """Returns the keys in the systemd credential `name`, or if there is none, in the environment variable `name`.

    Commas or white space separate the keys.
    """
    credential = _credential(name)
    text = read_text(credential) if credential else os.environ.get(name, "")
    return tuple(dict.fromkeys(filter(_is_key, re.split(r"[,\s]+", text))))


def _is_key(text: str) -> bool:
    return bool(text) and text.isascii() and text.isprintable() and " " not in text


def _credential(name: str) -> Path | None:
    """Returns the path of the systemd credential of this name, if the service was given one."""
    folder = os.environ.get("CREDENTIALS_DIRECTORY")
    # systemd names the files of a folder given to LoadCredential=ID:FOLDER as ID_NAME.
    candidates = [Path(folder, name), Path(folder, f"llamasup_{name}")] if folder else []
    return next((path for path in candidates if path.is_file()), None)
