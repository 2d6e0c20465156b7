"""Saves conversations of one child to files, in three steps.

1. The slots that may hold the conversations are saved. Each file is matched to its conversation by its token count.
2. Some caches cannot be rewound after a restore. They are rewound now, to a point that the next turn's prompt
   extends exactly, and are saved again. Since llama.cpp 1.0 a file includes its checkpoints, so there this step is
   normally needed only with `swa-full`, which has no checkpoints. `Ledger.must_rewind` has the rule.
3. A conversation that no slot held may be in the child's RAM cache, which cannot be saved. Its last request is repeated
   to bring it into a slot. (With a shared cache, llama.cpp moves idle slots to RAM whenever a request starts.)

Steps 2 and 3 compute tokens, so they are skipped on a CPU server that is paused (`policy.pause.freezing_hold`).
"""

import asyncio
from collections.abc import Callable, Mapping
from math import inf
from pathlib import Path
from typing import NamedTuple

from llamasup.engine.slots import SavedSlot
from llamasup.llama.catalog import Model
from llamasup.llama.child import Child
from llamasup.llama.slots import SlotError, Slots, holds_one_window, is_wrapped, tokens_in
from llamasup.policy.kept import Slot
from llamasup.policy.warm import CHECKPOINT_SPACING, CacheKind, Ledger, Turn, can_ask_again, rewind_point


class _Held(NamedTuple):
    """Holds the file of a turn that was in a slot, and says how many of that file's tokens are the prompt."""

    saved: SavedSlot
    prompt_tokens: int


async def note_format(file: Path, ledger: Ledger) -> None:
    """Records in `ledger` whether a slot's file has the format that includes checkpoints."""
    ledger.files_hold_checkpoints = await asyncio.to_thread(is_wrapped, file)


def must_rewind(model: Model, ledger: Ledger) -> bool:
    return ledger.must_rewind(model.header.cache_kind, has_full_window=model.options.get("swa-full") == "true")


def _size_of(file: Path) -> int:
    try:
        return file.stat().st_size
    except OSError:
        return 0


class Saver:
    def __init__(
        self, child: Child, new_file: Callable[[int], Path], ledger: Ledger, restored_tokens: Mapping[str, int]
    ) -> None:
        self.saved: dict[str, SavedSlot] = {}
        self.written_bytes = 0
        self._child = child
        self._new_file = new_file
        self._ledger = ledger
        self._restored_tokens = restored_tokens  # by conversation
        self._slots = Slots(child)
        self._kind = child.model.header.cache_kind
        self._files: list[Path] = []
        self._seconds_left: Callable[[], float] = lambda: inf

    @property
    def computed_tokens(self) -> int:
        return self._slots.computed_tokens

    @property
    def writing_seconds(self) -> float:
        return self._slots.writing_seconds

    async def run(
        self,
        turns: list[Turn],
        seconds_left: Callable[[], float],
        *,
        may_compute: bool,
        slots: Mapping[str, int] | None = None,
        is_last: bool = False,
    ) -> None:
        """Saves the conversations of `turns`, and puts their files in `saved`.

        The steps are those of the module's docstring. Without `may_compute`, only step 1 is done.

        The caller enforces the deadline, and `seconds_left` returns the time until that deadline. TimeoutError is
        raised if fetching a conversation from the RAM cache (step 3) takes too long.

        `slots` maps each conversation's name to the slot that should hold it. Without `slots`, every idle slot that has
        served a request is tried. `is_last` says that this is the child's last save, so its slots may be erased.
        """
        self._seconds_left = seconds_left
        if await self._slots.are_asleep():
            return
        used = await self._slots.used()
        idle = [slot for slot in used if not slot.is_busy]
        # For a turn whose answer was interrupted, the exact length of the prompt is not known, and a rewind needs that
        # length. So such a turn's request is repeated, as in step 3, unless its slot holds only the prompt.
        only_prompts = {slot.number for slot in idle if slot.holds_no_answer}
        with_an_answer = {name for name, slot in (slots or {}).items() if slot not in only_prompts}
        cut = [turn for turn in turns if turn.conversation in with_an_answer and self._must_be_repeated(turn)]
        turns = [turn for turn in turns if turn not in cut]
        held = await self._save_held(turns, idle, slots)
        if not may_compute:
            return
        for turn, (saved, prompt_tokens) in held.items():
            await self._rewind(turn, saved, prompt_tokens)
        for turn in cut:
            await self._recall(turn, is_last=False)
        if self._child.model.options.get("cache-ram") != "0" and len(used) - len(idle) < self._child.slots:
            for turn in turns:
                if turn not in held and self._may_be_fetched(turn):
                    await self._recall(turn, is_last=is_last)

    async def compute_start(self, tokens: list[int], slot: int | None) -> int:
        """Makes the child compute `tokens`, the start of a prompt, and returns the slot that then holds them.

        If `slot` is None, the child chooses the slot.
        """
        return await self._slots.hold_exactly(tokens, slot)

    async def save_start(self, name: str, slot: int, tokens: int) -> None:
        """Saves `slot`, and puts its file in `saved` under `name` if it has the expected number of `tokens`."""
        saved = await self._save(slot, tokens)
        if saved.tokens == tokens:
            self.saved[name] = saved

    def delete_the_rest(self) -> None:
        """Deletes the files that were written but are not among `saved`. It blocks."""
        for path in set(self._files) - {saved.path for saved in self.saved.values()}:
            path.unlink(missing_ok=True)

    def _must_be_repeated(self, turn: Turn) -> bool:
        is_cut = turn.answer_tokens is None
        return is_cut and can_ask_again(turn, self._kind) and must_rewind(self._child.model, self._ledger)

    def _may_be_fetched(self, turn: Turn) -> bool:
        """Tells whether the request of a turn that is in no slot may be repeated.

        An interrupted answer may have had only one token, and no slot is left to tell. Repeating that request to a
        recurrent model would abort build 9222, whose files hold no checkpoints.
        """
        may_abort = self._kind is CacheKind.RECURRENT and not self._ledger.files_hold_checkpoints
        return can_ask_again(turn, self._kind) and not (may_abort and turn.answer_tokens is None)

    async def _save_held(
        self, turns: list[Turn], idle: list[Slot], slots: Mapping[str, int] | None
    ) -> dict[Turn, _Held]:
        """Saves the idle slots that may hold these turns, which is step 1 in the module's docstring.

        It returns the saved file of each turn that it could match to a slot.
        """
        expected_in = {slots[turn.conversation]: turn for turn in turns if slots and turn.conversation in slots}
        held: dict[Turn, _Held] = {}
        for reading in idle:
            slot = reading.number
            left = sorted((turn for turn in turns if turn not in held), key=lambda t: t is not expected_in.get(slot))
            if not left or (slots is not None and slot not in expected_in):
                continue
            saved = await self._save(slot, left[0].prompt_tokens)
            # The length of an interrupted answer is not known, so its expected slot is accepted without a length check.
            is_trusted = left[0] is expected_in.get(slot) and left[0].answer_tokens is None and saved.tokens > 0
            turn = left[0] if is_trusted else next((turn for turn in left if turn.could_fill(saved.tokens)), None)
            if turn:
                prompt_tokens = saved.tokens if reading.holds_no_answer else min(turn.prompt_tokens, saved.tokens)
                held[turn] = _Held(saved, prompt_tokens)
                self._keep_as_it_is(turn, saved, prompt_tokens)
            else:
                await self._clear_window(slot)
        return held

    async def _recall(self, turn: Turn, *, is_last: bool) -> None:
        """Fetches one turn from the child's RAM cache into a slot, and saves it (step 3)."""
        # llama.cpp does not search RAM while a slot shares the prompt's start, so the last save erases the idle slots.
        # The slots are kept if the cache must be rewound, since a slot with its whole window is then of more use than
        # the copy in RAM.
        if is_last and not must_rewind(self._child.model, self._ledger):
            for used in await self._slots.used():
                if not used.is_busy:
                    await self._slots.erase(used.number)
        async with asyncio.timeout(min(self._ledger.seconds_for_recall(turn), self._seconds_left())):
            slot = await self._slots.ask_again(turn.path, turn.body)
        if slot is None:
            return
        saved = await self._save(slot, turn.prompt_tokens)
        # Another request may have used the slot meanwhile, so the length is checked.
        is_the_same = turn.answer_tokens is None or abs(saved.tokens - turn.prompt_tokens) <= 1
        if saved.tokens and is_the_same:
            self._keep_as_it_is(turn, saved, saved.tokens)
            await self._rewind(turn, saved, saved.tokens)

    def _keep_as_it_is(self, turn: Turn, saved: SavedSlot, prompt_tokens: int) -> None:
        """Records the file as the turn's saved conversation, without rewinding it, unless it is unsafe to restore.

        A file is unsafe if it holds a recurrent model's state, has no checkpoints, and has no token beyond the prompt.
        Build 9222 can abort after restoring such a file.
        """
        if self._kind is not CacheKind.RECURRENT or self._ledger.files_hold_checkpoints or saved.tokens > prompt_tokens:
            self.saved[turn.conversation] = saved

    async def _rewind(self, turn: Turn, saved: SavedSlot, prompt_tokens: int) -> None:
        """Rewinds one turn's cache and saves it again (step 2), if the cache needs that and there is time."""
        if not must_rewind(self._child.model, self._ledger):
            return
        if self._ledger.seconds_to_compute(CHECKPOINT_SPACING) > self._seconds_left():
            return
        point = rewind_point(prompt_tokens, self._restored_tokens.get(turn.conversation, 0))
        tokens = await asyncio.to_thread(tokens_in, saved.path, saved.tokens)
        if not tokens:
            return
        slot = await self._slots.hold_exactly(tokens[:point])
        rewound = await self._save(slot, point)
        if rewound.tokens == point:
            self.saved[turn.conversation] = rewound
        await self._clear_window(slot)

    async def _clear_window(self, slot: int) -> None:
        """Erases `slot` if the child can load a conversation only while its other slots are empty.

        Otherwise the slot's part of the shared sliding window would keep the next conversation from loading from the
        RAM cache. `holds_one_window` says which children have this limit.
        """
        if holds_one_window(self._child.model, has_wrapped_files=self._ledger.files_hold_checkpoints):
            await self._slots.erase(slot)

    async def _save(self, slot: int, expected_tokens: int) -> SavedSlot:
        expected_bytes = self._ledger.expected_bytes(expected_tokens)
        path = await asyncio.to_thread(self._new_file, expected_bytes)
        self._files.append(path)
        try:
            tokens, size = await self._slots.save(slot, path)
        except asyncio.CancelledError:  # if llama.cpp has begun, it still writes the whole file
            self.written_bytes += max(expected_bytes, _size_of(path))
            raise
        self.written_bytes += size
        # llama.cpp answers 200 even if it could not write the whole file.
        if size != (await asyncio.to_thread(path.stat)).st_size or not size:
            raise SlotError(f"llama.cpp could not write all of a slot to {path.parent}; is the disk full?")
        if tokens and self._kind is not CacheKind.FULL:
            self._ledger.file_sizes.on_file(tokens, size)
        await note_format(path, self._ledger)
        return SavedSlot(path, tokens, size)
