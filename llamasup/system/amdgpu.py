"""Reads AMD cards through sysfs, fdinfo and KFD. None of the files read here wakes a suspended card."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from llamasup.config.units import KIB, MIB
from llamasup.system.memory import Reading, Usage, is_suspended, procfs, sysfs

_UNITS = {"KiB": KIB, "MiB": MIB}


@dataclass(frozen=True)
class AmdCard:
    folder: Path  # the card's PCI device folder in sysfs, which is named after its address

    def read(self) -> Reading:
        total = int((self.folder / "mem_info_vram_total").read_text())
        used = int((self.folder / "mem_info_vram_used").read_text())
        return Reading(total, total - used, is_suspended(self.folder))

    def gtt_total_bytes(self) -> int:
        """Returns how much system RAM the card may borrow, or zero if that cannot be read."""
        try:
            return int((self.folder / "mem_info_gtt_total").read_text())
        except OSError:
            return 0

    def usage(self, pids: list[int] | None = None) -> dict[int, Usage]:
        if pids is None:
            pids = [int(folder.name) for folder in procfs().iterdir() if folder.name.isdigit()]
        kfd_id = self._kfd_id()
        found = {}
        for pid in pids:
            clients = {fields.get("drm-client-id"): fields for fields in self._drm_clients(pid)}.values()
            vram = sum(_bytes(fields, "drm-resident-vram", "drm-memory-vram") for fields in clients)
            gtt = sum(_bytes(fields, "drm-resident-gtt", "drm-memory-gtt") for fields in clients)
            with suppress(OSError, ValueError):  # fdinfo and KFD may both count ROCm buffers, so take the larger
                vram = max(vram, int((sysfs() / f"class/kfd/kfd/proc/{pid}/vram_{kfd_id}").read_text()))
            if vram or gtt:
                found[pid] = Usage(vram, gtt)
        return found

    def _drm_clients(self, pid: int) -> Iterator[dict[str, str]]:
        """Yields the `drm-` fields of each file that the process has open on this card."""
        with suppress(OSError):
            for file in (procfs() / f"{pid}/fdinfo").iterdir():
                with suppress(OSError):
                    fields = dict(re.findall(r"^(drm-[\w-]+):\s*(.*)$", file.read_text(errors="replace"), re.MULTILINE))
                    if fields.get("drm-pdev") == self.folder.name:
                        yield fields

    def _kfd_id(self) -> str | None:
        """Returns KFD's id for this card, found by the card's render node in KFD's topology, or None."""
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
    """Returns the size in bytes that `fields` gives under the first of `names` that it has, or zero if it has none."""
    number, _, unit = next((fields[name] for name in names if name in fields), "0").partition(" ")
    return int(number) * _UNITS.get(unit.strip(), 1)
