"""Finds the file that helps a request most, checks it, and loads it into a slot of one instance."""

import asyncio
import logging
import time

from llamasup.config.units import BYTES_PER_TOKEN, show_duration
from llamasup.engine.slots import SavedSlot, SlotFiles
from llamasup.errors import LlamasupError
from llamasup.history.history import Became
from llamasup.policy.reason import Reason
from llamasup.policy.starts import Start, plan_start
from llamasup.policy.warm import RESTORE_FAILED
from llamasup.supervisor._archive import Archive
from llamasup.supervisor._timer import Timer
from llamasup.supervisor.saved_slots import SlotSnapshot
from llamasup.system.big_files import checksum
from llamasup.system.tasks import Tasks

START_PREFIX = "start-"  # begins the name of a file that holds only the start that several conversations share
_MOST_STARTS = 8
_HAS_CHANGED = "its weights, options or build have changed"


class NotRestored(Exception):
    """Reports that a saved file could not be used. The message says why."""


class Restorer:
    def __init__(self, slot_files: SlotFiles, archive: Archive, tasks: Tasks) -> None:
        self.identity = ""  # identifies the instance's weights and settings; empty until `prepare` sets it
        self._slot_files = slot_files
        self._archive = archive
        self._tasks = tasks
        self._checks: dict[SlotSnapshot, asyncio.Task[None]] = {}  # file checks that began while the model loaded
        self._intact: set[SlotSnapshot] = set()  # the files that those checks found intact

    async def prepare(self, conversations: list[str]) -> None:
        """Sets `identity`, and deletes the files that were saved with other weights, other options or another build.

        It then starts to check the files of `conversations`, whose requests are already waiting.
        """
        archive = self._archive
        self.identity = await asyncio.to_thread(archive.model.identity_now)
        await archive.wait_for_changes()
        stale = [snapshot for snapshot in archive.snapshots if snapshot.identity != self.identity]
        if stale:
            self._reject(stale, _HAS_CHANGED)
        for snapshot in filter(None, map(self.own_file, conversations)):
            self._checks[snapshot] = self._tasks.start(self._check_ahead(snapshot))

    def own_file(self, conversation: str | None) -> SlotSnapshot | None:
        return next((snapshot for snapshot in self._usable() if snapshot.conversation == conversation), None)

    def first_releases_file(self, former_name: str | None) -> SlotSnapshot | None:
        """Returns the file that the first release saved under this name, or None.

        Only that release's files have no `start`. A newer file of that name belongs to another conversation.
        """
        file = self.own_file(former_name)
        return None if file and file.start else file

    def file_with_the_start(self, start: Start, least_bytes: int) -> SlotSnapshot | None:
        """Returns the saved file that shares most with `start`. Of files that share equally much, the smallest wins.

        It returns None if that file shares less than `least_bytes`, or if computing the shared part is likely to be
        faster than restoring the file.
        """
        shared = {snapshot: start.shared_bytes(snapshot.start) for snapshot in self._usable() if snapshot.start}
        best = max(shared, key=lambda snapshot: (shared[snapshot], -snapshot.bytes), default=None)
        if not best or shared[best] < least_bytes:
            return None
        is_worth_it = self._archive.ledger.is_saving_cheaper(best.tokens, shared[best] // BYTES_PER_TOKEN)
        return best if is_worth_it else None

    async def plan_start(self, prompt: list[int], files: list[SlotSnapshot]) -> tuple[SlotSnapshot | None, int]:
        """Returns the one of `files` to restore for a new conversation, and how many tokens to save as a shared start.

        The file is None if none is to be restored. The caller computes that many tokens from the beginning of `prompt`,
        and saves them in a new file. The number is zero if no start is to be saved.
        """
        archive = self._archive
        tokens = []
        for snapshot in files:
            path = archive.path(snapshot)
            await self._slot_files.inspect(path, archive.ledger)
            tokens.append(await self._slot_files.tokens_in(SavedSlot(path, snapshot.tokens, snapshot.bytes)))
        has_checkpoints = not self._slot_files.must_rewind(archive.ledger)
        plan = plan_start(prompt, tokens, archive.settings.min_tokens, has_checkpoints=has_checkpoints)
        return None if plan.file is None else files[plan.file], plan.own_file_tokens

    def files_to_start_from(self, start: Start, least_bytes: int) -> list[SlotSnapshot]:
        """Returns the files that a new conversation with this `start` might be restored from.

        The list has the newest few shared-start files that match at least `least_bytes` of `start`, and the best match
        of all files. It is empty if `file_with_the_start` finds no best match.
        """
        starts = [
            snapshot
            for snapshot in self._usable()
            if snapshot.conversation.startswith(START_PREFIX)
            and snapshot.start
            and start.shared_bytes(snapshot.start) >= least_bytes
        ]
        nearest = self.file_with_the_start(start, least_bytes)
        return list(dict.fromkeys([*starts[:_MOST_STARTS], nearest])) if nearest else []

    async def check(self, snapshot: SlotSnapshot) -> None:
        """Raises NotRestored, and discards the file, if the file is damaged or gone, or may be of other weights.

        The engine would not notice, and would answer from bad data.
        """
        # An instance that wakes from a sleep reads its weights again, and they may have been replaced.
        if self._slot_files.may_sleep and await asyncio.to_thread(self._archive.model.identity_now) != self.identity:
            raise self._reject([snapshot], _HAS_CHANGED)
        ahead = self._checks.pop(snapshot, None)
        if ahead:
            await asyncio.wait([ahead])
        is_intact = snapshot in self._intact or await self._is_intact(snapshot)
        self._intact.discard(snapshot)
        if not is_intact:
            raise self._reject([snapshot], "its file is damaged or gone")

    async def restore(self, snapshot: SlotSnapshot, slot: int, timer: Timer, *, is_alone: bool) -> None:
        """Loads the file into the slot, or raises NotRestored.

        `is_alone` says that no other request is running. The file is deleted after a failure only in that case, since
        otherwise another request could have caused the failure.
        """
        archive = self._archive
        started = time.monotonic()
        try:
            async with timer.running():
                await self._slot_files.restore(slot, archive.path(snapshot))
        except TimeoutError:
            why = timer.why_given_up("restoring")
            archive.record(Became.FAILED, why, logging.WARNING)
            if is_alone and not timer.was_held_up:
                archive.ledger.on_loss(Reason(RESTORE_FAILED, why), time.monotonic())
                archive.discard([snapshot])
            raise NotRestored(why) from None
        except (LlamasupError, OSError) as error:
            raise self._reject([snapshot] if is_alone else [], str(error)) from None
        took = show_duration(time.monotonic() - started)
        archive.record(Became.RESTORED, f"restored 1 conversation of {snapshot.tokens} tokens in {took}")

    def _usable(self) -> list[SlotSnapshot]:
        return [snapshot for snapshot in self._archive.snapshots if snapshot.identity == self.identity]

    def _reject(self, snapshots: list[SlotSnapshot], why: str) -> NotRestored:
        self._archive.record(Became.DISCARDED, f"could not restore a conversation: {why}")
        self._archive.discard(snapshots)
        return NotRestored(why)

    async def _check_ahead(self, snapshot: SlotSnapshot) -> None:
        if await self._is_intact(snapshot):
            self._intact.add(snapshot)

    async def _is_intact(self, snapshot: SlotSnapshot) -> bool:
        file = self._archive.path(snapshot)
        try:
            await self._slot_files.inspect(file, self._archive.ledger)
            return await checksum(file) == snapshot.checksum
        except OSError:
            return False
