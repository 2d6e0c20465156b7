"""What an admin changed at run time. It is kept in the state folder, so that a restart does not undo it."""

from dataclasses import dataclass, field
from math import inf
from pathlib import Path

from llamasup.system.versioned import read_versioned, write_versioned

VERSION = 1
FILE_NAME = "overrides.json"


@dataclass(frozen=True)
class Overrides:
    paused_until: float = 0  # Unix time
    diverts: dict[str, str] = field(default_factory=dict)  # pool to pool
    maintenance: frozenset[str] = frozenset()  # servers and targets


def read_overrides(state_dir: Path) -> Overrides:
    data = read_versioned(state_dir / FILE_NAME, VERSION)
    until = data.get("paused_until", 0)
    return Overrides(
        paused_until=inf if until == "resume" else until,
        diverts=data.get("diverts", {}),
        maintenance=frozenset(data.get("maintenance", ())),
    )


def write_overrides(state_dir: Path, overrides: Overrides) -> None:
    until = "resume" if overrides.paused_until == inf else overrides.paused_until
    data = {"paused_until": until, "diverts": overrides.diverts, "maintenance": sorted(overrides.maintenance)}
    write_versioned(state_dir / FILE_NAME, VERSION, data)
