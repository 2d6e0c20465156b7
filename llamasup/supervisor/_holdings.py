"""Follows which conversations one instance holds, in its slots and its RAM, and writes them to files."""

import asyncio
import time
from collections.abc import Callable
from functools import cached_property

from llamasup.engine import Instance, SavedSlot, SlotFiles, SlotSaver
from llamasup.errors import LlamasupError
from llamasup.policy.kept import KeptConversation, Slot
from llamasup.policy.shelf import Shelf
from llamasup.policy.warm import CHECKPOINT_SPACING, REWIND_TOKENS
from llamasup.supervisor._archive import Archive
from llamasup.supervisor._restorer import Restorer, in_time
from llamasup.supervisor._visit import Visit
from llamasup.supervisor.saved_slots import Snapshot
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
        self, instance: Instance, slot_files: SlotFiles, archive: Archive, tasks: Tasks, on_loss: Callable[[], None]
    ) -> None:
        self.instance = instance
        self.slot_files = slot_files
        self.archive = archive
        self.restorer = Restorer(instance, slot_files, archive, tasks)
        self.on_loss = on_loss
        self.lock = asyncio.Lock()  # held while the idle slots are saved, erased or restored into
        self.running: set[Visit] = set()
        self.slots: list[Slot] = []  # as `look` last read them
        self.is_view_fresh = False  # since that reading, no request has started or ended and nothing was computed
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
    def is_crowded(self) -> bool:
        return any(slot.is_busy for slot in self.slots)

    @property
    def must_name_the_slot(self) -> bool:
        """Tells whether a new request should be sent to a specific slot.

        That is needed while any slot is busy: the busy slot's turn may end at any moment, and llama.cpp might then give
        that slot to a new request with a similar prompt. But a request that names a slot waits for that slot, so no
        slot is named while a running request has yet to reach one.
        """
        return self.is_crowded and len([slot for slot in self.slots if slot.is_busy]) >= len(self.running)

    @property
    def may_save(self) -> bool:
        archive = self.archive
        return bool(self.restorer.identity) and archive.is_current and not archive.why_not_saved()

    async def look(self) -> None:
        async def read_and_note() -> None:  # in one task, so that no turn ends between these steps
            self.slots = await self.settled_slots()
            self.shelf.on_slots_seen(self.slots)
            self.is_view_fresh = True

        await in_time(self.instance, self.archive.settings.timeout, read_and_note())

    async def settled_slots(self, *, has_just_cut: bool = False) -> list[Slot]:
        """Returns the slots, once every running request shows as a busy slot or `SETTLING_SECONDS` have passed.

        A request takes a moment to reach its slot, and until then the slot wrongly looks free. `has_just_cut` says that
        a request was just interrupted. The call then also waits for the slot of that request to become idle, for up to
        `CUT_SECONDS` longer. It does the same for a turn that the shelf knows to be cut.
        """
        deadline = time.monotonic() + SETTLING_SECONDS
        while True:
            running = set(self.running)
            slots = await self.slot_files.read()
            busy = len([slot for slot in slots if slot.is_busy])
            # The engine notices an interruption only when it generates its next token.
            if busy > len(self.running) and (has_just_cut or self.shelf.has_a_cut_turn):
                if time.monotonic() > deadline + CUT_SECONDS:
                    return slots
            elif (busy >= len(running) and running == self.running) or time.monotonic() > deadline:
                return slots
            await asyncio.sleep(POLL_SECONDS)

    async def erase(self, slots: list[int]) -> None:
        for slot in slots:
            self.shelf.on_emptied(slot)
            await in_time(self.instance, self.archive.settings.timeout, self.slot_files.erase(slot))

    def can_afford(self, conversations: list[KeptConversation]) -> bool:
        """Tells whether there are `conversations` to save, saving is allowed, and they fit the non-urgent budget."""
        return bool(conversations) and self.can_write([kept.tokens for kept in conversations])

    def can_write(self, lengths: list[int]) -> bool:
        """Tells whether saving is allowed, and files with these numbers of tokens fit the non-urgent budget."""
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
        spared: Snapshot | None = None,
    ) -> dict[str, SavedSlot]:
        """Saves these conversations, and returns their files by conversation name.

        A save that `is_urgent` may use more of the write budget. `may_compute` and `is_last` are as in `SlotSaver.run`,
        and `spared` as in `Archive.make_room`.

        If time runs out it raises TimeoutError, while other errors in `TROUBLE` are only recorded. Either way, the
        files that were finished by then are kept. A save that has failed is not tried again, unlike one that was
        cancelled or frozen.
        """
        archive = self.archive
        saver = self.new_saver(is_urgent=is_urgent)
        self.is_view_fresh = False
        turns = list(filter(None, map(self.shelf.turn_to_save, conversations)))
        slots = {kept.turn.conversation: kept.slot.number for kept in conversations if kept.slot and kept.is_in_a_slot}
        started = time.monotonic()
        trouble = None
        was_interrupted = False
        # The saver also raises TimeoutError when it gives up a fetch from RAM. Only this timer means a slow save.
        timer = asyncio.timeout(archive.settings.timeout)
        try:
            async with timer:
                lengths = [kept.tokens for kept in conversations]
                if self.slot_files.must_rewind(archive.ledger):  # each is then written twice
                    lengths *= 2
                await archive.make_room(lengths, spared, is_urgent=is_urgent)
                await saver.run(turns, archive.settings.timeout, may_compute=may_compute, slots=slots, is_last=is_last)
        except asyncio.CancelledError:
            was_interrupted = True
            raise
        except TimeoutError:
            was_interrupted = self.instance.is_frozen
            if timer.expired() and not (was_interrupted or is_last):  # the caller of a last save reports it
                trouble = archive.why_given_up(time.monotonic() - started)
            raise
        except TROUBLE as error:
            trouble = f"saving failed: {error}"
        finally:
            # A file that was finished before an interruption may still lack its rewind.
            finished = () if self.slot_files.must_rewind(archive.ledger) else saver.saved
            for kept in conversations:
                if not was_interrupted or kept.turn.conversation in finished:
                    kept.saved_tokens = kept.tokens
            starts = {kept.turn.conversation: kept.start for kept in conversations}
            archive.add(saver, starts, self.restorer.identity, spared)
            archive.count_save(
                list(saver.saved.values()), time.monotonic() - started, trouble, is_routine=not is_urgent
            )
        # A rewind or a fetch from RAM computes at most the tokens since the last checkpoint. More than that means that
        # a conversation was computed again.
        is_computed_again = saver.computed_tokens > len(conversations) * (CHECKPOINT_SPACING + REWIND_TOKENS)
        if is_computed_again and self.slot_files.layout.clears_idle_slots:
            archive.ledger.has_recomputed_from_ram = True
            self.on_loss()
        return saver.saved
