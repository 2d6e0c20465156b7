"""Brings saved conversations into one new child. The files are checked while the model still loads."""

import asyncio

from llamasup.llama.child import Child
from llamasup.llama.slots import SlotError, Slots, holds_one_window, is_wrapped
from llamasup.policy.warm import Ledger
from llamasup.supervisor.saved_slots import Snapshot, Store
from llamasup.system.big_files import checksum


class Restorer:
    def __init__(self, child: Child, store: Store, ledger: Ledger) -> None:
        self.restored: list[Snapshot] = []  # with one that is still on its way
        self.rejected: dict[Snapshot, str] = {}
        self._child, self._store = child, store
        self._ledger = ledger
        self._sound: asyncio.Queue[Snapshot | None] = asyncio.Queue()

    async def check(self, snapshots: list[Snapshot], identity: str) -> None:
        """llama.cpp would take a file with damaged numbers, or those of other weights, and answer differently."""
        for snapshot in snapshots:
            if snapshot.identity != identity:
                self.rejected[snapshot] = "its weights, options or build have changed"
            elif await self._is_intact(snapshot):
                self._sound.put_nowait(snapshot)
            else:
                self.rejected[snapshot] = "its file is damaged or gone"
        self._sound.put_nowait(None)

    async def restore(self) -> None:
        """As many as fit, in the order in which they were checked."""
        child = self._child
        room = (child.context_length or 0) * (1 if child.model.shares_context else child.slots)
        while len(self.restored) < self._most_restored() and (snapshot := await self._sound.get()):
            if snapshot.tokens + sum(other.tokens for other in self.restored) <= room:
                await self._restore(snapshot)

    def _most_restored(self) -> int:
        is_one = holds_one_window(self._child.model, has_wrapped_files=self._ledger.files_hold_checkpoints)
        return 1 if is_one else self._child.slots

    async def _restore(self, snapshot: Snapshot) -> None:
        self.restored.append(snapshot)
        try:
            await Slots(self._child).restore(len(self.restored) - 1, self._store.path(snapshot))
        except (SlotError, OSError) as error:
            self.rejected[self.restored.pop()] = str(error)

    async def _is_intact(self, snapshot: Snapshot) -> bool:
        try:
            self._ledger.files_hold_checkpoints = await asyncio.to_thread(is_wrapped, self._store.path(snapshot))
            return await checksum(self._store.path(snapshot)) == snapshot.checksum
        except OSError:
            return False
