"""Reads API keys: ours from files, providers' from the environment, and either from systemd's credentials."""

import os
import re
from pathlib import Path

from llamasup.config.text import read_text
from llamasup.errors import ConfigError, Problem


def read_keys(path: Path | None) -> tuple[str, ...]:
    """Returns the keys in a file that has one on each line, or raises a ConfigError.

    If the service may not read the file, the systemd credential of the same name is read instead.
    """
    if path is None:
        return ()
    if not os.access(path, os.R_OK):
        path = _credential(path.name) or path
    lines = [(number, line.strip()) for number, line in enumerate(read_text(path).split("\n"), 1)]
    keys = {number: line for number, line in lines if line and not line.startswith("#")}
    problems = [
        Problem(path, number, "a key is printable ASCII with no spaces; put comments on lines of their own")
        for number, key in keys.items()
        if not _is_key(key)
    ]
    if problems or not keys:
        raise ConfigError(problems or [Problem(path, None, "holds no key; write one key a line")])
    return tuple(keys.values())


def provider_keys(name: str) -> tuple[str, ...]:
    """Returns the keys in the credential or environment variable of this name. Commas or white space separate them."""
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
