"""Keeps an admin's pause, diverts and maintenance in the state folder, so that a restart does not undo them."""

from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import Literal

import msgspec

from llamasup.system.versioned import read_typed, write_versioned

VERSION = 1
FILE_NAME = "overrides.json"


@dataclass(frozen=True)
class Overrides:
    paused_until: float = 0  # Unix time
    diverts: dict[str, str] = field(default_factory=dict)  # maps a pool to the pool that gets its traffic
    maintenance: frozenset[str] = frozenset()  # servers and targets


class _Stored(msgspec.Struct):
    paused_until: float | Literal["resume"] = 0
    diverts: dict[str, str] = {}
    maintenance: frozenset[str] = frozenset()


def read_overrides(state_dir: Path) -> Overrides:
    stored = read_typed(state_dir / FILE_NAME, VERSION, _Stored)
    return Overrides(
        inf if stored.paused_until == "resume" else stored.paused_until, stored.diverts, stored.maintenance
    )


def write_overrides(state_dir: Path, overrides: Overrides) -> None:
    until = "resume" if overrides.paused_until == inf else overrides.paused_until
    data = {"paused_until": until, "diverts": overrides.diverts, "maintenance": sorted(overrides.maintenance)}
    write_versioned(state_dir / FILE_NAME, VERSION, data)
