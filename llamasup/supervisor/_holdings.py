"""Follows which conversations one instance holds, in its slots and its RAM, and writes them to files."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import cached_property

from llamasup.config.schema import RunServer
from llamasup.engine import Instance
from llamasup.engine.slots import SavedSlot, SlotFiles, SlotSaver
from llamasup.errors import LlamasupError
from llamasup.history.history import Became
from llamasup.policy.kept import KeptConversation, Slot
from llamasup.policy.shelf import Shelf
from llamasup.policy.warm import CHECKPOINT_SPACING, REWIND_TOKENS
from llamasup.supervisor._archive import Archive
from llamasup.supervisor._restorer import Restorer
from llamasup.supervisor._timer import Timer
from llamasup.supervisor._visit import Visit
from llamasup.supervisor.saved_slots import SlotSnapshot
from llamasup.system.tasks import Tasks

SETTLING_SECONDS = 0.5  # how long the slots may take to show the requests that have just started or ended
CUT_SECONDS = 2
POLL_SECONDS = 0.01
TROUBLE = (LlamasupError, OSError, TimeoutError)  # at worst, these make a prompt be computed again
# A token has about 4 bytes, but a shared start may be measured at only half of its true length.
_SIBLING_BYTES_PER_TOKEN = 2


class Holdings:
    """Knows which conversations are in the slots of one instance, and saves or erases them."""

    def __init__(
        self,
        instance: Instance,
        slot_files: SlotFiles,
        archive: Archive,
        tasks: Tasks,
        on_loss: Callable[[], None],
        server: Callable[[], RunServer],
    ) -> None:
        self.instance = instance
        self.slot_files = slot_files
        self.archive = archive
        self.restorer = Restorer(slot_files, archive, tasks)
        self.on_loss = on_loss
        self.server = server  # returns the settings of the instance's server, which a reload may change
        self.lock = asyncio.Lock()  # held while the idle slots are saved, erased or restored into
        self.running: set[Visit] = set()
        self.slots: list[Slot] = []  # as `look` last read them
        self.is_view_fresh = False  # since that reading, no request has started or ended and nothing was computed
        # After a request is broken off, its slot still finishes the current batch of tokens. Only a reading of the
        # slots shows that it has stopped.
        self.may_run_a_cut_request = False
        self.restored_tokens: dict[str, int] = {}  # by conversation

    @cached_property
    def shelf(self) -> Shelf:
        return Shelf(self.slot_files.layout, self.archive.ledger, self.sibling_bytes)

    @property
    def sibling_bytes(self) -> int:
        return self.archive.settings.min_tokens * _SIBLING_BYTES_PER_TOKEN

    @property
    def running_tokens(self) -> int:
        held_tokens = sum(slot.tokens or 0 for slot in self.slots if slot.is_busy)
        return max(held_tokens, sum(visit.guessed_tokens for visit in self.running))

    @property
    def has_a_busy_slot(self) -> bool:
        return any(slot.is_busy for slot in self.slots)

    @property
    def must_name_the_slot(self) -> bool:
        """Tells whether a new request should be sent to a specific slot.

        That is needed while any slot is busy. Its request may end at any moment, and llama.cpp might then give the slot
        to a similar prompt, and so overwrite a conversation that has not been saved. But a request that names a slot
        waits for that slot, so no slot is named while a running request has yet to reach one.
        """
        return self.has_a_busy_slot and len([slot for slot in self.slots if slot.is_busy]) >= len(self.running)

    @property
    def may_save(self) -> bool:
        archive = self.archive
        return bool(self.restorer.identity) and archive.is_current and not archive.why_not_saved()

    def is_busy(self) -> bool:
        """Tells whether the engine may be computing a batch of tokens, if only for a request that was broken off."""
        return bool(self.running) or self.may_run_a_cut_request

    def timer(self, batches: int, *, stops_while_frozen: bool = True) -> Timer:
        """Returns a timer that gives a piece of work `warm_return.timeout` seconds of its own.

        While the engine is busy, the work also gets the time that the engine needs to compute this many `batches` of
        prompt tokens.
        """
        seconds = self.archive.settings.timeout
        spare_seconds = self.seconds_for(batches)
        return Timer(self.instance, seconds, spare_seconds, self.is_busy, stops_while_frozen=stops_while_frozen)

    def seconds_for(self, batches: int) -> float:
        """Returns how long to wait for the engine to compute this many `batches` of prompt tokens."""
        ledger = self.archive.ledger
        return batches * ledger.seconds_for_a_batch(self.slot_files.batch_tokens, self.server().stall_timeout)

    async def look(self, *, may_wake: bool = False) -> None:
        """Reads the slots, and tells the shelf what they hold.

        `may_wake` says that the instance may be asleep. Reading then wakes it, so the time of a load is added to the
        timeout. An instance that has slept has empty slots.
        """
        timer = self.timer(batches=1)  # build 9222 answers only between two batches
        if may_wake:
            timer.add(self.server().load_timeout)
        async with self._in_time(timer, "reading the slots"):
            self.slots = await self.settled_slots()
            self.shelf.on_slots_seen(self.slots)
            self.is_view_fresh = True

    async def read_slots(self) -> list[Slot]:
        slots = await self.slot_files.read()
        self.may_run_a_cut_request = len([slot for slot in slots if slot.is_busy]) > len(self.running)
        return slots

    async def settled_slots(self, *, has_just_cut: bool = False) -> list[Slot]:
        """Returns the slots, once every running request shows as a busy slot or `SETTLING_SECONDS` have passed.

        A request takes a moment to reach its slot, and until then the slot wrongly looks free.

        Likewise, the slot of an interrupted request stays busy for a moment. If `has_just_cut` is true, or the shelf
        knows of an interrupted turn, the call waits up to `CUT_SECONDS` longer for that slot to become idle.
        """
        deadline = time.monotonic() + SETTLING_SECONDS
        while True:
            running = set(self.running)
            slots = await self.read_slots()
            busy = len([slot for slot in slots if slot.is_busy])
            # The engine notices an interruption only when it generates its next token.
            if busy > len(self.running) and (has_just_cut or self.shelf.has_a_cut_turn):
                if time.monotonic() > deadline + CUT_SECONDS:
                    return slots
            elif (busy >= len(running) and running == self.running) or time.monotonic() > deadline:
                return slots
            await asyncio.sleep(POLL_SECONDS)

    async def erase(self, slots: list[int]) -> None:
        """Erases these slots.

        The engine erases a slot only between two batches of tokens. All the calls are made at once, so that they wait
        for only one batch.
        """
        if not slots:
            return
        for slot in slots:
            self.shelf.on_emptied(slot)
        async with self._in_time(self.timer(batches=1), "erasing slots"):
            await asyncio.gather(*map(self.slot_files.erase, slots))

    def can_afford(self, conversations: list[KeptConversation]) -> bool:
        """Tells whether `conversations` is not empty, and `can_write` allows the files that saving them would need."""
        return bool(conversations) and self.can_write([kept.tokens for kept in conversations])

    def can_write(self, lengths: list[int]) -> bool:
        """Tells whether saving is allowed, and the write budget for saves that are not urgent has room for new files.

        `lengths` has the number of tokens of each new file.
        """
        expected_bytes = sum(map(self.archive.ledger.expected_bytes, lengths))
        return self.may_save and expected_bytes < self.archive.writable_bytes(is_urgent=False)

    def new_saver(self, *, is_urgent: bool) -> SlotSaver:
        archive = self.archive
        allowed_bytes = archive.writable_bytes(is_urgent=is_urgent)
        saver = self.slot_files.saver(
            lambda size: archive.new_file(size, allowed_bytes - saver.written_bytes),
            archive.ledger,
            self.restored_tokens,
        )
        return saver

    async def save(
        self,
        conversations: list[KeptConversation],
        *,
        is_urgent: bool,
        may_compute: bool,
        is_last: bool = False,
        spared: SlotSnapshot | None = None,
    ) -> dict[str, SavedSlot]:
        """Saves these conversations, and returns their files by conversation name.

        A save that `is_urgent` may use more of the write budget. `may_compute` and `is_last` are as in `SlotSaver.run`,
        and `spared` as in `Archive.make_room`. With `is_last`, no time is added for a busy engine, and the caller sets
        the overall deadline.

        The call raises TimeoutError if time runs out. Other errors in `TROUBLE` are only recorded. Either way, the
        files that were finished by then are kept.

        After a failure the conversations are marked as saved all the same, so that the save is not tried again. They
        stay unsaved only if the save was cancelled, or ran out of time while the instance was frozen or another slot
        was busy.
        """
        archive = self.archive
        saver = self.new_saver(is_urgent=is_urgent)
        self.is_view_fresh = False
        turns = list(filter(None, map(self.shelf.turn_to_save, conversations)))
        slots = {kept.turn.conversation: kept.slot.number for kept in conversations if kept.slot and kept.is_in_a_slot}
        started = time.monotonic()
        trouble = None
        was_interrupted = False
        lengths = [kept.tokens for kept in conversations]
        if self.slot_files.must_rewind(archive.ledger):  # each is then written twice
            lengths *= 2
        # Each file waits for a batch, and on build 9222 so does the saver's own reading of the slots.
        timer = self.timer(batches=0 if is_last else len(lengths) + 1, stops_while_frozen=False)
        try:
            async with timer.running():
                await archive.make_room(lengths, spared, is_urgent=is_urgent)
                await saver.run(turns, timer.seconds_left, may_compute=may_compute, slots=slots, is_last=is_last)
        except asyncio.CancelledError:
            was_interrupted = True
            raise
        except TimeoutError:
            # The saver also raises TimeoutError when it gives up a fetch from RAM. Only the timer means a slow save.
            was_interrupted = self.instance.is_frozen or (timer.has_expired and timer.was_held_up)
            is_to_report = not (self.instance.is_frozen or is_last)
            if not (timer.has_expired or self.instance.is_frozen):
                archive.record(Became.FAILED, "fetching a conversation from RAM was given up", logging.WARNING)
            elif is_to_report and saver.saved:
                trouble = timer.why_given_up("saving")
            elif is_to_report:
                archive.count_given_up(timer)
            raise
        except TROUBLE as error:
            trouble = f"saving failed: {error}"
        finally:
            # A file that was finished before an interruption may still lack its rewind.
            must_rewind = self.slot_files.must_rewind(archive.ledger)
            finished = () if must_rewind else saver.saved
            if must_rewind and may_compute:
                self.shelf.on_rewound(conversations)
            for kept in conversations:
                if not was_interrupted or kept.turn.conversation in finished:
                    kept.saved_tokens = kept.tokens
            starts = {kept.turn.conversation: kept.start for kept in conversations}
            archive.add(saver, starts, self.restorer.identity, spared)
            # The wait for a batch must not make saving look slower than computing.
            seconds = saver.writing_seconds if timer.was_held_up else time.monotonic() - started
            archive.count_save(list(saver.saved.values()), seconds, trouble, is_routine=not is_urgent)
        # A rewind or a fetch from RAM computes at most the tokens since the last checkpoint. More than that means that
        # a conversation was computed again.
        is_computed_again = saver.computed_tokens > len(conversations) * (CHECKPOINT_SPACING + REWIND_TOKENS)
        if is_computed_again and self.slot_files.layout.clears_idle_slots:
            archive.ledger.has_recomputed_from_ram = True
            self.on_loss()
        return saver.saved

    @asynccontextmanager
    async def _in_time(self, timer: Timer, doing: str) -> AsyncIterator[None]:
        """Runs the block under `timer`. If time runs out, it logs what it was `doing` and raises TimeoutError."""
        try:
            async with timer.running():
                yield
        except TimeoutError:
            why = timer.why_given_up(doing)
            self.archive.record(Became.FAILED, why, logging.WARNING)
            raise TimeoutError(why) from None
