"""What each version of a preset was measured to use on its GPU."""

import logging
import os
import threading
from pathlib import Path

from llamasup.errors import LlamasupError
from llamasup.system.versioned import read_versioned, write_versioned

log = logging.getLogger(__name__)

VERSION = 1
KEPT = 500


class Measurements:
    def __init__(self, state_dir: Path, *, may_be_private: bool = False) -> None:
        """`may_be_private` is for a user other than the daemon's, who does without them."""
        self._path = state_dir / "measurements.json"
        self._lock = threading.Lock()
        self._models: dict[str, dict[str, int | str]] = {}
        if os.access(self._path, os.R_OK) or not may_be_private:
            self._models = read_versioned(self._path, VERSION).get("models", {})

    def bytes_of(self, fingerprint: str) -> int | None:
        entry = self._models.get(fingerprint)
        return int(entry["bytes"]) if entry else None

    def record(self, fingerprint: str, target: str, used_bytes: int) -> None:
        with self._lock:
            older = [item for item in self._models.items() if item[0] != fingerprint][1 - KEPT :]
            self._models = dict([*older, (fingerprint, {"target": target, "bytes": used_bytes})])
            try:
                write_versioned(self._path, VERSION, {"models": self._models})
            except LlamasupError as error:
                log.warning("%s", error)
