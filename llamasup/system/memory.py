"""Defines how any kind of memory is read, and reads system RAM."""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import psutil


@dataclass(frozen=True)
class Reading:
    total_bytes: int
    free_bytes: int
    suspended: bool = False


@dataclass(frozen=True)
class Usage:
    """Holds the memory that one process uses on one device.

    `gtt_bytes` is the system RAM that an AMD card's driver has given the process in place of VRAM.
    """

    bytes: int
    gtt_bytes: int = 0


class Sensor(Protocol):
    """Reads one device's memory. Both methods may block, and raise OSError when the device is gone."""

    def read(self) -> Reading: ...

    def usage(self, pids: list[int] | None = None) -> dict[int, Usage]:
        """Returns the memory use of `pids`, or of all processes if it is None, by pid.

        A process that cannot be measured is left out.
        """


def sum_of(readings: Collection[Reading]) -> Reading:
    total = sum(reading.total_bytes for reading in readings)
    free = sum(reading.free_bytes for reading in readings)
    return Reading(total, free, any(reading.suspended for reading in readings))


def sysfs() -> Path:
    return Path(os.environ.get("LLAMASUP_SYSFS", "/sys"))


def procfs() -> Path:
    return Path(os.environ.get("LLAMASUP_PROCFS", "/proc"))


def is_suspended(pci_folder: Path) -> bool:
    """Tells whether the device with this folder in sysfs is suspended or about to be. Asking does not wake it."""
    try:
        return (pci_folder / "power/runtime_status").read_text().startswith("suspend")
    except OSError:
        return False


def physical_bytes() -> int:
    """Returns the machine's RAM, whatever the limits of our cgroup."""
    return int(psutil.virtual_memory().total)


def name_of(pid: int) -> str:
    try:
        return (procfs() / str(pid) / "comm").read_text(errors="replace").strip()
    except OSError:
        return "a process"


class Ram:
    """Reads system RAM, within the limits of our cgroup and its ancestors."""

    def read(self) -> Reading:
        memory = psutil.virtual_memory()
        total = memory.total
        free = memory.available + _shrinkable_zfs_cache()
        for limit, held in _cgroup_limits():
            total = min(total, limit)
            free = min(free, limit - held)
        return Reading(total, max(0, min(free, total)))

    def usage(self, pids: list[int] | None = None) -> dict[int, Usage]:
        """Returns the RAM use of each of `pids`, by pid. If `pids` is None, it covers all processes.

        Weights that are mapped from a file are left out, unless they are locked in RAM. They are page cache, which
        `read` already counts as free.

        If several `pids` are given, a page that processes share after a fork is divided among them, so that the figures
        can be added up. That is slower, since the kernel walks through each process's pages.
        """
        may_share = pids is not None and len(pids) > 1
        found = {}
        if pids is None:
            pids = psutil.pids()
        for pid in pids:
            fields = _numbers(Path(f"/proc/{pid}/status"))
            if "RssAnon:" not in fields:
                continue
            anonymous_kib = fields["RssAnon:"]
            if may_share:  # kernels before 5.3 lack this figure
                anonymous_kib = _numbers(Path(f"/proc/{pid}/smaps_rollup")).get("Pss_Anon:", anonymous_kib)
            found[pid] = Usage(min(fields["VmRSS:"], anonymous_kib + fields.get("VmLck:", 0)) * 1024)
        return found


def _numbers(path: Path, column: int = 1) -> dict[str, int]:
    """Returns the numbers in one column of a kernel table, by each row's first word.

    The result is empty if the file cannot be read.
    """
    try:
        rows = [line.split() for line in path.read_text(errors="replace").splitlines()]
    except OSError:
        return {}
    return {row[0]: int(row[column]) for row in rows if len(row) > column and row[column].isdigit()}


def _shrinkable_zfs_cache() -> int:
    """Returns the bytes that ZFS would give back under pressure, which the kernel does not count as available."""
    stats = _numbers(procfs() / "spl/kstat/zfs/arcstats", column=2)
    return max(0, stats.get("size", 0) - stats.get("c_min", 0))


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """Yields a pair for each memory limit of our cgroup and its ancestors.

    The pair holds the limit, and the memory that the limited cgroup uses and the kernel cannot reclaim. Both are in
    bytes.
    """
    try:
        entries = [line.split(":", 2) for line in (procfs() / "self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, path in entries:
        if controllers not in ("", "memory"):
            continue
        # memory.high counts as a limit too. Above it, a group is throttled and its page cache is dropped, which is just
        # as bad for a model.
        limit_files = ["memory.limit_in_bytes"] if controllers else ["memory.max", "memory.high"]
        held = "total_rss" if controllers else "anon"
        group = Path(path.lstrip("/"))
        for folder in (sysfs() / "fs/cgroup" / controllers / part for part in (group, *group.parents)):
            for file in (folder / name for name in limit_files):
                limit = file.read_text().strip() if file.is_file() else ""
                if limit.isdigit():
                    yield int(limit), _numbers(folder / "memory.stat").get(held, 0)
