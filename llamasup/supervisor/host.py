"""What all the supervisors of one host share."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from llamasup.history.history import History
from llamasup.supervisor.measurements import Measurements
from llamasup.supervisor.pauser import Pauser
from llamasup.supervisor.saved_slots import Store
from llamasup.supervisor.swap_costs import SwapCosts
from llamasup.system.tasks import Changes


class RamUser(NamedTuple):
    """Describes a model that computes from system RAM, where the kernel counts its mapped weights as free."""

    server: str
    pid: int | None
    files: tuple[Path, ...]
    has_a_gpu: bool  # for the rest of its weights


class Member(Protocol):
    def ram_users(self) -> list[RamUser]: ...


@dataclass
class Host:
    history: History
    changes: Changes
    pauser: Pauser
    measurements: Measurements
    saved_slots: Store
    swap_costs: SwapCosts
    supervisors: list[Member] = field(default_factory=list)

    def ram_users(self) -> list[RamUser]:
        return [user for supervisor in self.supervisors for user in supervisor.ram_users()]
