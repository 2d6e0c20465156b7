"""Stores how much memory each version of a model was measured to use: on its GPUs, or in RAM for a CPU program."""

import os
from pathlib import Path
from typing import Annotated, NotRequired, TypedDict

import msgspec

from llamasup.config.target import Target
from llamasup.system.versioned import BestEffortWriter, read_typed

VERSION = 1
KEPT = 500


class _Entry(TypedDict):
    target: NotRequired[str]  # stored only for people who read the file
    bytes: Annotated[int, msgspec.Meta(ge=0)]


class _Stored(msgspec.Struct):
    models: dict[str, _Entry] = {}


class Measurements:
    def __init__(self, state_dir: Path, *, may_be_private: bool = False) -> None:
        """Reads the stored measurements.

        With `may_be_private`, a file that this user may not read counts as empty. That is for commands that are run by
        another user than the daemon's.
        """
        path = state_dir / "measurements.json"
        self._writer = BestEffortWriter(path, VERSION)
        self._entries: dict[str, _Entry] = {}  # by fingerprint, the oldest first
        if os.access(path, os.R_OK) or not may_be_private:
            self._entries = read_typed(path, VERSION, _Stored).models

    def bytes_of(self, fingerprint: str) -> int | None:
        entry = self._entries.get(fingerprint)
        return entry["bytes"] if entry else None

    async def record(self, fingerprint: str, target: Target, used_bytes: int) -> None:
        """Stores a measurement. If the file cannot be written, the value is still used until the daemon stops."""
        others = [(key, entry) for key, entry in self._entries.items() if key != fingerprint]
        self._entries = dict(others[-(KEPT - 1) :]) | {fingerprint: _Entry(target=str(target), bytes=used_bytes)}
        await self._writer.write(_Stored(self._entries))
