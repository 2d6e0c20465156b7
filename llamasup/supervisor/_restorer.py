"""Brings saved conversations into one new instance. The files are checked while the model still loads."""

import asyncio

from llamasup.engine import SlotFiles
from llamasup.errors import LlamasupError
from llamasup.policy.warm import Ledger
from llamasup.supervisor.saved_slots import Snapshot, Store
from llamasup.system.big_files import checksum


class Restorer:
    def __init__(self, slot_files: SlotFiles, store: Store, ledger: Ledger) -> None:
        self.restored: list[Snapshot] = []  # with the one that is still on its way
        self.rejected: dict[Snapshot, str] = {}  # each with the reason
        self._slot_files = slot_files
        self._store = store
        self._ledger = ledger
        self._checked: asyncio.Queue[Snapshot | None] = asyncio.Queue()  # None follows the last

    async def check(self, snapshots: list[Snapshot], identity: str) -> None:
        """Rejects files that are damaged or of other weights. An engine would take those, and answer differently."""
        for snapshot in snapshots:
            if snapshot.identity != identity:
                self.rejected[snapshot] = "its weights, options or build have changed"
            elif await self._is_intact(snapshot):
                self._checked.put_nowait(snapshot)
            else:
                self.rejected[snapshot] = "its file is damaged or gone"
        self._checked.put_nowait(None)

    async def restore(self) -> None:
        """Restores as many as fit, in the order in which they were checked."""
        while len(self.restored) < self._slot_files.room(self._ledger).conversations:
            snapshot = await self._checked.get()
            if not snapshot:
                return
            restored_tokens = sum(other.tokens for other in self.restored)
            if restored_tokens + snapshot.tokens <= self._slot_files.room(self._ledger).tokens:
                await self._restore(snapshot)

    async def _restore(self, snapshot: Snapshot) -> None:
        slot = len(self.restored)
        self.restored.append(snapshot)
        try:
            await self._slot_files.restore(slot, self._store.path(snapshot))
        except (LlamasupError, OSError) as error:
            self.restored.pop()
            self.rejected[snapshot] = str(error)

    async def _is_intact(self, snapshot: Snapshot) -> bool:
        file = self._store.path(snapshot)
        try:
            await self._slot_files.inspect(file, self._ledger)
            return await checksum(file) == snapshot.checksum
        except OSError:
            return False
