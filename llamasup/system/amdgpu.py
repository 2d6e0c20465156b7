"""AMD cards, through sysfs, fdinfo and KFD. None of the files read here wakes a suspended card."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from llamasup.config.units import KIB, MIB
from llamasup.system.memory import Reading, Usage, procfs, sysfs

_UNITS = {"KiB": KIB, "MiB": MIB}


@dataclass(frozen=True)
class AmdCard:
    folder: Path  # the PCI device, whose name is its address

    def read(self) -> Reading:
        total, used = (int((self.folder / f"mem_info_vram_{name}").read_text()) for name in ("total", "used"))
        power = self.folder / "power/runtime_status"
        return Reading(total, total - used, power.is_file() and power.read_text().startswith("suspend"))

    def usage(self, pids: list[int] | None = None) -> dict[int, Usage]:
        if pids is None:
            pids = [int(folder.name) for folder in procfs().iterdir() if folder.name.isdigit()]
        kfd_id, found = self._kfd_id(), {}
        for pid in pids:
            clients = {fields.get("drm-client-id"): fields for fields in self._drm_clients(pid)}.values()
            vram = sum(_bytes(fields, "drm-resident-vram", "drm-memory-vram") for fields in clients)
            gtt = sum(_bytes(fields, "drm-resident-gtt", "drm-memory-gtt") for fields in clients)
            with suppress(OSError, ValueError):  # both may count the same ROCm buffers, so take the larger
                vram = max(vram, int((sysfs() / f"class/kfd/kfd/proc/{pid}/vram_{kfd_id}").read_text()))
            if vram or gtt:
                found[pid] = Usage(vram, gtt)
        return found

    def _drm_clients(self, pid: int) -> Iterator[dict[str, str]]:
        with suppress(OSError):
            for file in (procfs() / f"{pid}/fdinfo").iterdir():
                with suppress(OSError):
                    fields = dict(re.findall(r"^(drm-[\w-]+):\s*(.*)$", file.read_text(errors="replace"), re.MULTILINE))
                    if fields.get("drm-pdev") == self.folder.name:
                        yield fields

    def _kfd_id(self) -> str | None:
        """KFD numbers cards its own way; its topology links them to render nodes."""
        minors = {node.name.removeprefix("renderD") for node in self.folder.glob("drm/renderD*")}
        for node in (sysfs() / "class/kfd/kfd/topology/nodes").glob("*"):
            with suppress(OSError):
                minor = re.search(r"^drm_render_minor (\d+)", (node / "properties").read_text(), re.MULTILINE)
                if minor and minor[1] in minors:
                    return (node / "gpu_id").read_text().strip()
        return None


def amd_cards() -> list[AmdCard]:
    cards = (path for path in (sysfs() / "class/drm").glob("card*") if re.fullmatch(r"card\d+", path.name))
    folders = sorted((card / "device").resolve() for card in cards)
    return [AmdCard(folder) for folder in folders if (folder / "mem_info_vram_total").is_file()]


def _bytes(fields: dict[str, str], *names: str) -> int:
    number, _, unit = next((fields[name] for name in names if name in fields), "0").partition(" ")
    return int(number) * _UNITS.get(unit.strip(), 1)
