"""Reads and writes the small JSON files in the state folder, each of which has a format version."""

import asyncio
import json
import logging
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from llamasup.errors import LlamasupError
from llamasup.system.files import advice_on_owner, write_atomically

log = logging.getLogger(__name__)

_Shape = TypeVar("_Shape")


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """Returns the file's data, which is empty if the file is absent or damaged.

    A damaged file is renamed to end in `.damaged`. It raises a LlamasupError if the file cannot be read, or if the
    file's format is newer than `version`.
    """
    try:
        data = json.loads(path.read_bytes())
        if data["version"] > version:
            raise LlamasupError(f"{path} was written by a newer llamasup. Upgrade, or move the file away.")
        return dict(data)
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise LlamasupError(f"cannot read {path}: {_explain(error, path)}") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        _set_aside(path, "it is not the JSON that llamasup wrote")
        return {}


def read_typed(path: Path, version: int, shape: type[_Shape]) -> _Shape:
    """Returns the file's data as a `shape` struct, all of whose fields must have defaults.

    If the file is absent or damaged, the result has only those defaults. A field of the wrong type counts as damage.
    """
    try:
        return msgspec.convert(read_versioned(path, version), shape)
    except msgspec.ValidationError as error:
        _set_aside(path, str(error))
        return shape()


def write_versioned(path: Path, version: int, data: dict[str, Any]) -> None:
    try:
        write_atomically(path, json.dumps({"version": version, **data}, indent=1))
    except OSError as error:
        raise LlamasupError(f"cannot write {path}: {_explain(error, path)}") from None


class BestEffortWriter:
    """Writes one file off the event loop, in the order of the calls. A failed write is only logged."""

    def __init__(self, path: Path, version: int) -> None:
        self._path = path
        self._version = version
        self._writing = asyncio.Lock()

    async def write(self, stored: msgspec.Struct) -> None:
        data = msgspec.to_builtins(stored)
        async with self._writing:
            try:
                await asyncio.to_thread(write_versioned, self._path, self._version, data)
            except LlamasupError as error:
                log.warning("%s", error)


def _explain(error: OSError, path: Path) -> str:
    advice = advice_on_owner(path)
    return f"{error.strerror}. {advice}" if advice else str(error.strerror)


def _set_aside(path: Path, why: str) -> None:
    try:
        kept = path.replace(path.with_suffix(".damaged"))
    except OSError as error:
        log.warning("%s is damaged (%s), and is passed over; it cannot be renamed: %s", path, why, error.strerror)
    else:
        log.warning("%s is damaged, and is kept as %s: %s", path, kept, why)
