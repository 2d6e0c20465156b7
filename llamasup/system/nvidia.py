"""Reads NVIDIA cards through NVML. The library is loaded only on machines that have the driver."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from llamasup.system.memory import Reading, Usage, is_suspended, sysfs


@contextmanager
def _nvml() -> Iterator[Any]:
    """Opens NVML for one use, since a handle that is held keeps the card awake and the driver loaded."""
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            yield pynvml
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise OSError(f"NVML: {error}") from None


@dataclass(frozen=True)
class NvidiaCard:
    """Reads the memory of one NVIDIA card.

    NVML would wake a suspended card. So such a card is not asked, and all its memory is reported as free.
    """

    uuid: str
    name: str
    total_bytes: int = field(default=0, compare=False)  # zero if NVML cannot read the card's memory
    address: str = field(default="", compare=False)  # its PCI address as sysfs writes it, if NVML gives one

    def read(self) -> Reading:
        if self.total_bytes and self._is_suspended():
            return Reading(self.total_bytes, self.total_bytes, suspended=True)
        with _nvml() as nvml:
            memory = nvml.nvmlDeviceGetMemoryInfo(nvml.nvmlDeviceGetHandleByUUID(self.uuid))
        return Reading(memory.total, memory.free)

    def usage(self, pids: list[int] | None = None) -> dict[int, Usage]:
        if self._is_suspended():
            return {}
        with _nvml() as nvml:
            card = nvml.nvmlDeviceGetHandleByUUID(self.uuid)
            users = nvml.nvmlDeviceGetComputeRunningProcesses(card) + nvml.nvmlDeviceGetGraphicsRunningProcesses(card)
        wanted = [user for user in users if pids is None or user.pid in pids]
        return {user.pid: Usage(user.usedGpuMemory) for user in wanted if user.usedGpuMemory}

    def _is_suspended(self) -> bool:
        return bool(self.address) and is_suspended(sysfs() / "bus/pci/devices" / self.address)


def nvidia_cards() -> list[NvidiaCard]:
    try:
        with _nvml() as nvml:
            handles = [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]
            return [_card_of(nvml, handle) for handle in handles]
    except OSError:
        return []


def _card_of(nvml: Any, handle: Any) -> NvidiaCard:
    total_bytes = 0
    with suppress(nvml.NVMLError):
        total_bytes = nvml.nvmlDeviceGetMemoryInfo(handle).total
    address = ""
    with suppress(nvml.NVMLError, AttributeError):  # the address is optional, so bindings without this call will do
        pci = nvml.nvmlDeviceGetPciInfo(handle)
        address = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
    return NvidiaCard(nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle), total_bytes, address)
