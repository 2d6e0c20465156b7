"""Stores one host's saved slots as private files within a disk budget, with an index that has each file's checksum."""

import asyncio
import logging
import secrets
import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from llamasup.config.schema import WarmReturn
from llamasup.config.units import GIB, show_size
from llamasup.errors import LlamasupError
from llamasup.policy.starts import Start
from llamasup.policy.warm import that_fit
from llamasup.policy.write_budget import WriteBudget
from llamasup.system.versioned import read_typed, write_versioned

log = logging.getLogger(__name__)

VERSION = 1
KEPT_FREE_BYTES = GIB  # this much of the disk stays free, whatever the budget allows
SWEEP_SECONDS = 600
_SUFFIX = ".slot"


class SlotSnapshot(msgspec.Struct, frozen=True):
    """Describes the saved file of one conversation."""

    file: str
    target: str
    identity: str  # identifies the weights, options and build that computed it
    conversation: str
    tokens: int
    bytes: int
    checksum: int
    saved_at: float
    start: Start | None = None  # None in an index that was written by a release that did not store it


Snapshot = SlotSnapshot  # its name in earlier releases


class _Index(msgspec.Struct):
    snapshots: list[SlotSnapshot] = []


class Store:
    def __init__(self, state_dir: Path, settings: WarmReturn) -> None:
        self.folder = state_dir / "warm"
        self.settings = settings
        self.trouble: str | None = None
        self.writes = WriteBudget()
        self._snapshots: list[SlotSnapshot] = []  # newest first
        self._index = self.folder / "index.json"
        self._changing = asyncio.Lock()

    async def open(self) -> None:
        """Reads the index. If that fails, saving is turned off, but the daemon still starts."""
        try:
            self._snapshots = await asyncio.to_thread(self._read_index)
        except (LlamasupError, OSError) as error:
            self.trouble = str(error)
            log.warning("warm return is off: %s", error)
        await self.sweep()

    # The daemon no longer uses this. It stays for programs that were written against earlier releases.
    async def adopt(self, settings: WarmReturn) -> None:
        self.settings = settings
        await self.sweep()

    async def sweep(self) -> None:
        """Deletes what has expired, or no longer fits the budget."""
        await self._change(lambda snapshots: snapshots)

    async def keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(min(SWEEP_SECONDS, max(self.settings.keep_for / 10, 0.1)))
            await self.sweep()

    def of(self, target: str) -> list[SlotSnapshot]:
        return [snapshot for snapshot in self._snapshots if snapshot.target == target]

    def path(self, snapshot: SlotSnapshot) -> Path:
        return self.folder / snapshot.file

    async def make_room(self, sizes: list[int], spared: SlotSnapshot | None = None) -> None:
        """Deletes the oldest saves, if the disk is too full for new files of these `sizes` in bytes.

        No room is made for a new file that would be too large even with every save deleted. `spared` is the last to be
        deleted, whatever its age.
        """
        await self._change(lambda snapshots: snapshots, coming=sizes, spared=spared)

    def new_file(self, expected_bytes: int) -> Path:
        """Creates an empty private file, which the caller must either add or delete. It blocks.

        It raises LlamasupError if `expected_bytes` exceed the disk budget, or would leave too little of the disk free.
        """
        self.folder.mkdir(mode=0o700, exist_ok=True)
        if expected_bytes > self.settings.disk:
            raise LlamasupError(f"a slot takes {show_size(expected_bytes)}, which is more than warm_return.disk")
        free = shutil.disk_usage(self.folder).free
        if free < expected_bytes + KEPT_FREE_BYTES:
            raise LlamasupError(f"the disk of {self.folder} has only {show_size(free)} free")
        path = self.folder / f"{secrets.token_hex(8)}{_SUFFIX}"
        path.touch(mode=0o600)
        return path

    async def add(
        self, target: str, snapshots: list[SlotSnapshot], most: int, spared: SlotSnapshot | None = None
    ) -> None:
        """Adds `snapshots`, each of which replaces the older file of its conversation.

        Of all the files of `target`, only the `most` newest are kept. `spared` is the last to be deleted, whatever its
        age.
        """
        renewed = {snapshot.conversation for snapshot in snapshots}

        def change(before: list[SlotSnapshot]) -> list[SlotSnapshot]:
            older = [s for s in before if s.target == target and s.conversation not in renewed]
            by_preference = sorted([*snapshots, *older], key=lambda snapshot: snapshot != spared)
            kept = set(by_preference[:most])
            return [s for s in (*snapshots, *before) if s.target != target or s in kept]

        await self._change(change, arriving=snapshots, spared=spared)

    async def discard(self, snapshots: list[SlotSnapshot]) -> None:
        await self._change(lambda before: [snapshot for snapshot in before if snapshot not in snapshots])

    async def _change(
        self,
        change: Callable[[list[SlotSnapshot]], list[SlotSnapshot]],
        arriving: Iterable[SlotSnapshot] = (),
        coming: Iterable[int] = (),
        spared: SlotSnapshot | None = None,
    ) -> None:
        async with self._changing:
            before = self._snapshots
            if not (before or arriving):
                return
            known = list(dict.fromkeys([*arriving, *before]))
            self._snapshots = await asyncio.to_thread(self._within_limits, change(before), known, coming, spared)
            if self._snapshots != known or arriving:
                await asyncio.to_thread(self._write, list(set(known) - set(self._snapshots)))

    def _within_limits(
        self,
        wanted: list[SlotSnapshot],
        on_disk: list[SlotSnapshot],
        coming: Iterable[int],
        spared: SlotSnapshot | None,
    ) -> list[SlotSnapshot]:
        """Returns those of `wanted` that are young enough and fit the disk budget. It blocks.

        `spared` is preferred to all other files, and then newer files to older ones.

        The budget shrinks if the disk is nearly full. It is at most the disk's free space plus the size of the files
        `on_disk`, less `KEPT_FREE_BYTES` and the sizes in `coming`, which are those of files that are about to be
        written.
        """
        oldest = time.time() - self.settings.keep_for
        room = self.settings.disk if self.settings.enabled else 0
        with suppress(OSError):
            disk_room = sum(s.bytes for s in on_disk) + shutil.disk_usage(self.folder).free - KEPT_FREE_BYTES
            for size in coming:
                if size <= min(room, disk_room):
                    disk_room -= size
            room = min(room, disk_room)
        by_preference = sorted(wanted, key=lambda snapshot: snapshot != spared)
        files = set(that_fit({s.file: s.bytes for s in by_preference if s.saved_at > oldest}, room))
        return [snapshot for snapshot in wanted if snapshot.file in files]

    def _write(self, dropped: list[SlotSnapshot]) -> None:
        try:
            for snapshot in dropped:
                self.path(snapshot).unlink(missing_ok=True)
            write_versioned(self._index, VERSION, {"snapshots": msgspec.to_builtins(self._snapshots)})
        except (LlamasupError, OSError) as error:
            log.warning("warm return: %s", error)

    def _read_index(self) -> list[SlotSnapshot]:
        """Returns the saves that are on disk, and deletes files that the index lacks, such as a half-written one.

        If saving is turned off, it deletes every saved slot.
        """
        listed: list[SlotSnapshot] = []
        if self.settings.enabled:
            listed = read_typed(self._index, VERSION, _Index).snapshots
        present = {path.name for path in self.folder.glob(f"*{_SUFFIX}")}
        for name in present - {snapshot.file for snapshot in listed}:
            (self.folder / name).unlink()
        return [snapshot for snapshot in listed if snapshot.file in present]
