"""Holds the state that all the supervisors of one host share."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from llamasup.config.target import Target
from llamasup.engine.models import MemoryReader
from llamasup.history.history import History
from llamasup.policy.free_memory import FreeMemory
from llamasup.policy.time_share import TimeShare
from llamasup.supervisor.lender import Lender
from llamasup.supervisor.measurements import Measurements
from llamasup.supervisor.pauser import Pauser
from llamasup.supervisor.saved_slots import Store
from llamasup.supervisor.schedule import Schedule
from llamasup.supervisor.sizer import KeptModel
from llamasup.supervisor.swap_costs import SwapCosts
from llamasup.system.tasks import ChangeSignal


class Occupant(NamedTuple):
    """Describes one of our models that has a process."""

    pids: list[int]
    charged_bytes: Mapping[str, int]  # by device
    is_on_an_apu: bool
    may_run_elsewhere: bool  # `pids` may be only a client of what holds the memory, such as a container
    # It may hold much less than it is charged, because its charge is a declared peak, or it is loading or has failed.
    may_hold_much_less: bool


class MemoryUser(Protocol):
    def occupants(self) -> dict[str, Occupant]: ...

    def files_in_ram(self) -> list[Path]:
        """Returns the weight files that the server's models use from RAM.

        Their pages are page cache, which the kernel counts as available although the models need them.
        """

    async def kept_models(self) -> list[KeptModel]: ...

    def forget_refusals(self) -> None: ...


@dataclass
class OwnHost:
    history: History
    changes: ChangeSignal
    pauser: Pauser
    lender: Lender
    measurements: Measurements
    saved_slots: Store
    swap_costs: SwapCosts
    is_in_maintenance: Callable[[Target], bool]
    supervisors: list[MemoryUser] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.schedule = Schedule(self.changes.notify)
        self.swap_costs.recall(self.schedule.scheduler.turns.timings)
        self.models_version = 0  # rises whenever a server's models, or the size of a kept one, may have changed
        self.gpu_time: defaultdict[frozenset[str], TimeShare] = defaultdict(TimeShare)  # by a server's devices
        self._free_memory: defaultdict[frozenset[str], FreeMemory] = defaultdict(FreeMemory)

    def occupants(self) -> dict[str, Occupant]:
        return {name: each for supervisor in self.supervisors for name, each in supervisor.occupants().items()}

    def files_in_ram(self) -> list[Path]:
        return [path for supervisor in self.supervisors for path in supervisor.files_in_ram()]

    async def kept_models(self) -> list[KeptModel]:
        return [kept for supervisor in list(self.supervisors) for kept in await supervisor.kept_models()]

    def on_kept_models_changed(self) -> None:
        """Makes every server forget which models were too large, since a kept model may have shrunk or gone."""
        self.models_version += 1
        for supervisor in self.supervisors:
            supervisor.forget_refusals()

    def free_memory_of(self, memory: MemoryReader) -> FreeMemory:
        devices = frozenset(memory.parts)
        if devices not in self._free_memory:
            overlapping = (each for others, each in self._free_memory.items() if others & devices)
            last_unloads = [each.unloaded_at for each in overlapping]
            self._free_memory[devices].unloaded_at = max(last_unloads, default=FreeMemory.unloaded_at)
        return self._free_memory[devices]

    def on_unloaded(self, devices: Collection[str]) -> None:
        """Records that a model was unloaded from `devices`, so that any server's next load waits for that memory."""
        for others, free_memory in self._free_memory.items():
            if not others.isdisjoint(devices):
                free_memory.unloaded_at = time.monotonic()
