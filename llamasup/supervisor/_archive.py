"""Manages one model's saved conversations: their files, what saving has gained, and pending changes to the store."""

import asyncio
import logging
import time
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from llamasup.config.schema import WarmReturn
from llamasup.config.target import Target
from llamasup.config.units import show_duration, show_size
from llamasup.engine.models import ModelSpec
from llamasup.engine.slots import SavedSlot, SlotSaver
from llamasup.errors import LlamasupError
from llamasup.history.history import Became, History, Topic
from llamasup.policy.reason import Reason, Why
from llamasup.policy.shelf import MAX_CONVERSATIONS
from llamasup.policy.starts import Start
from llamasup.policy.warm import SAVE_FAILED, Ledger
from llamasup.supervisor._timer import Timer
from llamasup.supervisor.saved_slots import SlotSnapshot, Store
from llamasup.system.big_files import checksum
from llamasup.system.tasks import Tasks


class Archive:
    """Manages the saved conversations of one version of a model. It lasts across loads and unloads of that version."""

    def __init__(self, target: Target, model: ModelSpec, store: Store, history: History, tasks: Tasks) -> None:
        self.model = model
        self.ledger = Ledger()
        self.is_current = True  # until a reload changes the model
        self.last_change: asyncio.Task[None] | None = None
        self._target = target
        self._store = store
        self._history = history
        self._tasks = tasks

    @property
    def settings(self) -> WarmReturn:
        return self._store.settings

    @property
    def snapshots(self) -> list[SlotSnapshot]:
        """Returns the model's saved files, the newest first."""
        return self._store.of(str(self._target))

    def path(self, snapshot: SlotSnapshot) -> Path:
        return self._store.path(snapshot)

    def why_not_saved(self) -> Reason | None:
        if not self.settings.enabled:
            return Reason(Why.DISABLED, "warm_return.enabled is false")
        text = self._store.trouble or self.model.why_not_saved()
        if text:
            return Reason(Why.UNSUPPORTED, text)
        # An embedding or reranking model has no conversations, so the limit costs it nothing.
        if not self.model.is_for_search and not self.writable_bytes(is_urgent=True):
            written = show_size(self._store.writes.written(time.monotonic()))
            limit = show_size(self.settings.daily_writes)
            text = f"{written} were written within a day, and the limit is {limit}; raise warm_return.daily_writes"
            return Reason(Why.WRITE_LIMIT, text)
        return self.ledger.why_not(time.monotonic())

    def writable_bytes(self, *, is_urgent: bool) -> int:
        return self._store.writes.left(self.settings.daily_writes, time.monotonic(), is_urgent=is_urgent)

    async def make_room(self, lengths: list[int], spared: SlotSnapshot | None, *, is_urgent: bool) -> None:
        """Deletes old saves if the disk is too full for new files. `lengths` has the tokens of each new file.

        `spared` is a file that is about to be restored, and is the last to be deleted. `is_urgent` says that the new
        files may use the part of the write budget that is reserved for urgent saves.
        """
        allowed_bytes = self.writable_bytes(is_urgent=is_urgent)
        sizes = [size for size in map(self.ledger.expected_bytes, lengths) if size <= allowed_bytes]
        # This runs in a task of its own, so that a request that leaves cannot interrupt a change to the store.
        await asyncio.wait([self._tasks.start(self._store.make_room(sizes, spared))])

    def new_file(self, expected_bytes: int, allowed_bytes: int) -> Path:
        """Creates an empty file for a saver. It blocks.

        It raises LlamasupError if `expected_bytes` exceed `allowed_bytes` or the room in the store, or OSError if the
        file cannot be created.
        """
        if expected_bytes > allowed_bytes:
            raise LlamasupError(f"a slot of {show_size(expected_bytes)} would pass warm_return.daily_writes")
        return self._store.new_file(expected_bytes)

    async def wait_for_changes(self) -> None:
        if self.last_change and not self.last_change.done():
            await asyncio.wait([self.last_change])

    def add(
        self, saver: SlotSaver, starts: Mapping[str, Start | None], identity: str, spared: SlotSnapshot | None = None
    ) -> None:
        """Adds each file that `saver` finished to the store, even if the saver then failed or was cancelled.

        `starts` maps the name of each conversation to its start, with the newest conversation first. `spared` is as in
        `make_room`.
        """
        self._store.writes.on_written(saver.written_bytes, time.monotonic())
        self.ledger.computed_tokens += saver.computed_tokens
        self._change(self._add(saver, starts, identity, spared))

    def discard(self, snapshots: list[SlotSnapshot]) -> None:
        if snapshots:
            self._change(self._store.discard(snapshots))

    def forget(self, conversation: str) -> None:
        """Deletes a conversation's file, even if that file is still waiting to be added to the store."""

        async def discard_it() -> None:
            await self._store.discard([each for each in self.snapshots if each.conversation == conversation])

        self._change(discard_it())

    def count_save(self, saved: list[SavedSlot], seconds: float, trouble: str | None, *, is_routine: bool) -> None:
        """Records a save in the ledger and the history. `trouble` says what went wrong, if anything did.

        With `is_routine`, the message about the saved files is logged only at debug level. Trouble is always logged as
        a warning.
        """
        if trouble:
            self.record(Became.FAILED, trouble, logging.WARNING)
        if saved:
            tokens = sum(slot.tokens for slot in saved)
            size = sum(slot.bytes for slot in saved)
            self.ledger.on_saved(tokens, size, seconds, time.monotonic())
            what = "1 conversation" if len(saved) == 1 else f"{len(saved)} conversations"
            text = f"saved {what} of {tokens} tokens in {show_duration(seconds)}: {show_size(size)}"
            self.record(Became.SAVED, text, logging.DEBUG if is_routine else logging.INFO)
        elif trouble:
            self.ledger.on_loss(Reason(SAVE_FAILED, trouble), time.monotonic())

    def count_given_up(self, timer: Timer, doing: str = "saving") -> None:
        """Records a save that ran out of time before it had written any file.

        The ledger counts it as a loss, unless the engine's work for another slot may have held the save up.
        """
        if timer.was_held_up:
            self.record(Became.FAILED, timer.why_given_up(doing), logging.WARNING)
        else:
            self.count_save([], 0, timer.why_given_up(doing), is_routine=False)

    def record(self, state: Became, text: str, level: int = logging.INFO) -> None:
        self._history.record(Topic.WARM, self._target, state, text, level)

    async def _add(
        self, saver: SlotSaver, starts: Mapping[str, Start | None], identity: str, spared: SlotSnapshot | None
    ) -> None:
        with suppress(OSError):
            await asyncio.to_thread(saver.delete_the_rest)
        snapshots = []
        for conversation, start in starts.items():
            saved = saver.saved.get(conversation)
            if not saved:
                continue
            with suppress(OSError):
                snapshot = SlotSnapshot(
                    file=saved.path.name,
                    target=str(self._target),
                    identity=identity,
                    conversation=conversation,
                    tokens=saved.tokens,
                    bytes=saved.bytes,
                    checksum=await checksum(saved.path),
                    saved_at=time.time(),
                    start=start,
                )
                snapshots.append(snapshot)
        await self._store.add(str(self._target), snapshots, MAX_CONVERSATIONS, spared)

    def _change(self, change: Coroutine[Any, Any, None]) -> None:
        """Runs a change to the store in the background, after the earlier changes. `wait_for_changes` waits for it."""
        earlier = self.last_change

        async def change_in_order() -> None:
            if earlier:
                await asyncio.wait([earlier])
            await change

        self.last_change = self._tasks.start(change_in_order())
        self.last_change.add_done_callback(lambda _: change.close())  # or Python warns of one that was cancelled early
