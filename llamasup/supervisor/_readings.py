"""Reads how much of a device's memory is held by our models, of any server, and how much by other programs.

The functions that take a `MemoryReader` block while they read it.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from llamasup.config.units import MIB, show_size
from llamasup.engine.models import MemoryReader
from llamasup.policy import vram
from llamasup.policy.free_memory import level_once_released
from llamasup.policy.ledger import RAM
from llamasup.supervisor.host import Occupant
from llamasup.system.memory import Reading, Usage, name_of, sum_of

_NAMED_HOLDERS = 3


@dataclass(frozen=True)
class MemoryUse:
    """Says who holds the memory of one or more devices."""

    reading: Reading
    ours: dict[str, Usage]  # by the scheduler's name for each model
    measured: set[str]  # for any other model, `ours` has what it is charged

    @property
    def is_measured(self) -> bool:
        return bool(self.measured)

    @property
    def ours_bytes(self) -> int:
        return sum(usage.bytes for usage in self.ours.values())

    @property
    def free_bytes(self) -> int:
        return vram.counted_free(self.reading.total_bytes, self.reading.free_bytes, self.ours_bytes)

    @property
    def room_bytes(self) -> int:
        return vram.free_without_ours(self.reading.total_bytes, self.free_bytes, self.ours_bytes)


def read_rooms(memories: Iterable[MemoryReader], occupants: Mapping[str, Occupant]) -> dict[str, int]:
    """Returns what each device would have free without our models."""
    return {key: use.room_bytes for memory in memories for key, use in _read_each(memory, occupants).items()}


def read_use(memory: MemoryReader, occupants: Mapping[str, Occupant]) -> MemoryUse:
    uses = _read_each(memory, occupants).values()
    names = dict.fromkeys(name for use in uses for name in use.ours)
    ours = {name: _together(use.ours[name] for use in uses if name in use.ours) for name in names}
    measured = {name for use in uses for name in use.measured}
    return MemoryUse(sum_of([use.reading for use in uses]), ours, measured)


def read_level_once_released(memory: MemoryReader, occupants: Mapping[str, Occupant]) -> int:
    """Returns how many bytes must be free for the memory of our models to count as released by the driver.

    A model is left out if it cannot be measured and may hold much less than its charge, since waiting for its whole
    charge to come back could be in vain.
    """
    level_bytes = 0
    for use in _read_each(memory, occupants).values():
        holders = {name for name in use.ours if name in use.measured or not occupants[name].may_hold_much_less}
        held_bytes = sum(use.ours[name].bytes for name in holders)
        is_measured = holders <= use.measured
        level_bytes += level_once_released(use.free_bytes, held_bytes, use.reading.total_bytes, is_measured=is_measured)
    return level_bytes


def read_usage_while_awake(memory: MemoryReader, pids: list[int]) -> Usage | None:
    with suppress(OSError):
        found = memory.usage(pids)
        if found and not any(reading.suspended for reading in memory.readings().values()):
            return _together(found.values())
    return None


def name_holders(memory: MemoryReader, occupants: Mapping[str, Occupant]) -> str:
    """Names the other programs that hold the most of this memory."""
    ours = {pid for occupant in occupants.values() for pid in occupant.pids}
    others = {pid: usage.bytes for pid, usage in memory.usage().items() if pid not in ours and usage.bytes >= MIB}
    largest = sorted(others, key=others.__getitem__, reverse=True)[:_NAMED_HOLDERS]
    named = [f"{name_of(pid)} (pid {pid}, {show_size(others[pid])})" for pid in largest]
    return ", ".join(named) or "a program that this user cannot see"


def _read_each(memory: MemoryReader, occupants: Mapping[str, Occupant]) -> dict[str, MemoryUse]:
    readings = memory.readings()
    return {key: _read_one(key, part, readings[key], occupants) for key, part in memory.parts.items()}


def _read_one(key: str, device: MemoryReader, reading: Reading, occupants: Mapping[str, Occupant]) -> MemoryUse:
    here = {name: occupant for name, occupant in occupants.items() if key in occupant.charged_bytes}
    ours = {}
    measured = set()
    for name, occupant in here.items():
        # Each model is read by itself, since the RAM of several processes is much slower to read than that of one.
        usage = None if reading.suspended else _measure(key, device, occupant)
        ours[name] = usage or Usage(occupant.charged_bytes[key])
        if usage:
            measured.add(name)
    return MemoryUse(reading, ours, measured)


def _measure(key: str, device: MemoryReader, occupant: Occupant) -> Usage | None:
    """Returns what a model holds of one device, or None if the figures of its processes do not show that."""
    # On an APU, the RAM that the GPU driver takes for a model does not appear in any process's figures.
    if key == RAM and occupant.is_on_an_apu:
        return None
    found = device.usage(occupant.pids)
    usage = _together(found.values())
    # The client of a container takes a little RAM, but nothing of a card.
    may_be_only_a_client = key == RAM and occupant.may_run_elsewhere and usage.bytes < occupant.charged_bytes[key]
    return usage if found and not may_be_only_a_client else None


def _together(usages: Iterable[Usage]) -> Usage:
    listed = list(usages)
    return Usage(sum(usage.bytes for usage in listed), sum(usage.gtt_bytes for usage in listed))
