"""Stores how long each model's last loads and unloads took, so that the times survive a restart."""

from pathlib import Path
from typing import Annotated

import msgspec

from llamasup.policy.timings import KEPT_SWAPS, Timings
from llamasup.supervisor.schedule import Schedule, target_of
from llamasup.system.versioned import BestEffortWriter, read_typed

VERSION = 1
KEPT = 500

_Seconds = Annotated[list[Annotated[float, msgspec.Meta(ge=0, le=1e6)]], msgspec.Meta(max_length=KEPT_SWAPS)]


class _Entry(msgspec.Struct):
    loads: _Seconds = []
    unloads: _Seconds = []


class _Stored(msgspec.Struct):
    models: dict[str, _Entry] = {}  # by target, the oldest first


class SwapCosts:
    def __init__(self, state_dir: Path) -> None:
        path = state_dir / "swap_costs.json"
        self._writer = BestEffortWriter(path, VERSION)
        self._stored = read_typed(path, VERSION, _Stored)

    def recall(self, timings: Timings) -> None:
        """Copies the stored load and unload times of each target into `timings`."""
        for name, entry in self._stored.models.items():
            timings.of[name].loads = entry.loads
            timings.of[name].unloads = entry.unloads

    async def record(self, schedule: Schedule) -> None:
        """Stores the load and unload times. If the write fails, they are still used until the daemon stops."""
        entries = {}
        for key, timing in schedule.scheduler.turns.timings.of.items():
            target = target_of(key)
            is_of_a_replaced_server = schedule.key_of(target) != key
            if timing.loads and not is_of_a_replaced_server:
                entries[str(target)] = _Entry(timing.loads, timing.unloads)
        others = {name: entry for name, entry in self._stored.models.items() if name not in entries}
        self._stored = _Stored(dict(list((others | entries).items())[-KEPT:]))
        await self._writer.write(self._stored)
