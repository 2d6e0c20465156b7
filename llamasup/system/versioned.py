"""Reads and writes the small JSON files in the state folder, each of which has a format version."""

import json
import logging
from pathlib import Path
from typing import Any

from llamasup.errors import LlamasupError
from llamasup.system.files import write_atomically

log = logging.getLogger(__name__)


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """Returns the file's data, which is empty if the file is absent or damaged.

    A damaged file is renamed to end in `.damaged`. One that is unreadable or of a newer version raises a LlamasupError.
    """
    try:
        data = json.loads(path.read_bytes())
        if data["version"] > version:
            raise LlamasupError(f"{path} was written by a newer llamasup. Upgrade, or move the file away.")
        return dict(data)
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise LlamasupError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        kept = path.replace(path.with_suffix(".damaged"))
        log.warning("%s is damaged, and is kept as %s", path, kept)
        return {}


def write_versioned(path: Path, version: int, data: dict[str, Any]) -> None:
    try:
        write_atomically(path, json.dumps({"version": version, **data}, indent=1))
    except OSError as error:
        raise LlamasupError(f"cannot write {path}: {error.strerror}") from None
