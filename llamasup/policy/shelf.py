"""Tracks where one instance has its conversations, and decides which to save before a request displaces them.

llama.cpp chooses slots itself. It moves a displaced conversation to a cache in RAM and later fetches it back, without
using the disk. But that cache is small, and it does not work for *siblings*: conversations that share a long start, as
an agent's do. One sibling takes over the other's slot or RAM entry, and the part that they do not share is lost. So:

1. A conversation is restored from its file unless it is in a slot, or expected to be in RAM.
2. A conversation that may be lost is saved before it is displaced, unless at most 1% of its tokens are unsaved.
3. A conversation that is expected to stay in RAM is saved only if over 25% of it is unsaved, to limit the writes.
4. A conversation is not saved if computing its unsaved part again would be faster than saving it.
5. A short request, or one that starts just as a turn ends, can move a conversation to RAM before it is saved. Unless it
   is expected to stay there, it is fetched back and saved. Fetching also clears the idle slots, so the fetch waits
   until nothing runs, unless the conversation is needed now or is about to be dropped.
6. A new conversation would take over its sibling's entry in RAM, so an unsaved sibling is fetched and saved first.
   That is done only while nothing runs. If a running sibling ended meanwhile, the fetch would overwrite its slot.
7. llama.cpp loads a conversation from RAM before it clears the idle slots, and drops it if they are in its way. So the
   idle slots are saved and erased first if a shared cache has too little room, or if the build loads only into an empty
   cache.
8. A restore erases the idle slots of a shared cache. But if nothing runs and there is room, it leaves those that are
   expected to stay in RAM. Otherwise conversations that alternate would be saved and restored at every turn.

The supervisor's `Placer` leaves out a fetch that is unsafe, and the erases of rule 7 if their saves cannot be made.

slot_finder.py works out which slot holds which conversation.
"""

from dataclasses import replace
from math import inf
from typing import NamedTuple

from llamasup.config.units import BYTES_PER_TOKEN
from llamasup.policy.kept import KeptConversation, Slot
from llamasup.policy.recent import Recent
from llamasup.policy.slot_finder import SlotFinder
from llamasup.policy.starts import FIRST_MARK_BYTES, Start
from llamasup.policy.warm import Ledger, Turn, with_turn

MAX_CONVERSATIONS = 500  # of one model, in memory and on disk
ACTIVE_CONVERSATIONS = 8  # only this many recent conversations are expected to continue soon
TRUSTED_SHARE_OF_RAM = 0.8
USABLE_SHARE_OF_CACHE = 0.8  # leaves a margin, since prompt sizes are estimates and answers grow
BYTES_PER_TOKEN_AT_WORST = 256 * 1024  # of a dense 32B model's cache, which stands in until a save shows the true size


class SlotLayout(NamedTuple):
    """Describes how an instance caches prompts in its slots and in RAM."""

    is_shared: bool  # all slots share one cache
    ram_bytes: float  # the size of its RAM cache for displaced prompts, as far as that can be relied on
    clears_idle_slots: bool  # the start of any request moves the contents of all idle slots to the RAM cache
    # The size of the shared cache. When it is full, idle slots are emptied without being copied to RAM.
    shared_tokens: float = inf


class SlotPlan(NamedTuple):
    """Lists the steps before a request starts, in order: save conversations, erase slots, and restore a file."""

    save: list[KeptConversation]
    erase: list[int]
    restore_into: int | None


class Shelf:
    """Tracks whether each conversation of one instance is in a slot, in RAM or lost."""

    def __init__(self, layout: SlotLayout, ledger: Ledger, sibling_bytes: int) -> None:
        self.kept: Recent[str, KeptConversation] = Recent(MAX_CONVERSATIONS)  # by name
        self.launches = 0
        self.trusts_ram = True  # becomes false once a conversation that was expected in RAM was not there
        self._layout = layout
        self._ledger = ledger
        self._sibling_bytes = sibling_bytes
        self._requests: list[Turn] = []  # the newest turns, with the request bodies needed to fetch them from RAM
        self._untracked_tokens = 0
        self._rewound: dict[int, KeptConversation] = {}  # by slot
        self._finder = SlotFinder(clears_idle_slots=layout.clears_idle_slots)

    @property
    def in_slots(self) -> list[KeptConversation]:
        return [kept for kept in self.kept.values() if kept.is_in_a_slot]

    @property
    def has_a_cut_turn(self) -> bool:
        """Tells whether a turn was broken off since the slots were last read, so that its slot may still be busy."""
        return any(kept.is_cut for kept in self.in_slots)

    def is_a_sibling(self, kept: KeptConversation, start: Start) -> bool:
        """Tells whether a prompt that begins with `start` is a sibling of the conversation `kept`.

        Siblings share so long a start that the engine may give one of them the other's slot.
        """
        # The engine reuses a slot that matches a tenth of the prompt. `shared_bytes` can report as little as half of
        # the true match, so the threshold here is a twentieth. It has a minimum, since a very short match may be only
        # JSON syntax.
        a_twentieth = max(kept.tokens * BYTES_PER_TOKEN // 20, 2 * FIRST_MARK_BYTES)
        return start.shared_bytes(kept.start) >= min(self._sibling_bytes, a_twentieth)

    def on_launch(self, name: str | None, start: Start | None) -> int:
        """Takes note of a request of the conversation `name` that starts now.

        It returns the request's sequence number on this instance, which the other methods take as `launch`.
        """
        for other_name, kept in self.kept.items():
            if other_name == name or self._layout.clears_idle_slots:
                kept.is_in_a_slot = False
            if other_name == name:
                kept.is_running = True
            if start and other_name != name and not kept.has_siblings:
                kept.has_siblings = self.is_a_sibling(kept, start)
        if self._layout.clears_idle_slots:
            self._rewound.clear()
        self.launches += 1
        return self.launches

    def on_turn(
        self, turn: Turn, start: Start, launch: int, saved_tokens: int, likely_slot: int | None = None
    ) -> KeptConversation:
        """Takes note of a turn that has ended."""
        self._requests = with_turn(self._requests, turn, MAX_CONVERSATIONS)
        self.kept.pop(turn.conversation, None)
        kept = KeptConversation(
            replace(turn, body=b""), start, launch, saved_tokens, untracked_tokens_before=self._untracked_tokens
        )
        kept.likely_slot = likely_slot
        if turn.answer_tokens is None:
            kept.launches_at_cut = self.launches
        kept.has_siblings = any(self.is_a_sibling(other, start) for other in self.kept.values())
        self.kept.put(turn.conversation, kept)
        return kept

    def on_unanswered(self, name: str, start: Start, launch: int, saved_tokens: int, likely_slot: int | None) -> None:
        """Takes note of a request of the conversation `name` that ended before any of its answer was seen.

        `saved_tokens` is the number of tokens in the conversation's saved file.

        The request's slot may hold the conversation as it was before, or any part of the new prompt. The shelf keeps
        the conversation's previous turn until a reading of the slots shows which. The new request's body is not kept,
        since sending it again could compute a whole prompt.
        """
        kept = self.kept.get(name) or self.on_turn(Turn(name, saved_tokens, None, "", b""), start, launch, saved_tokens)
        if kept.launch > launch:  # a later request of the conversation has already ended
            return
        # `can_ask_again` must know that an answer had only one token, and that length is about to be forgotten. So the
        # request's body is dropped, by storing `kept.turn`, which has none.
        if kept.turn.answer_tokens == 1:
            self._requests = with_turn(self._requests, kept.turn, MAX_CONVERSATIONS)
        if kept.slot:
            self._finder.count_as_changed(kept.slot)
        if likely_slot is None and kept.slot:
            likely_slot = kept.slot.number
        self.kept.put(name, self.kept[name])
        kept.launch = launch
        kept.launches_at_cut = self.launches
        kept.likely_slot = likely_slot
        kept.slot = None
        kept.is_in_a_slot = True
        kept.is_running = False

    def on_untracked_request(self, tokens: int) -> None:
        """Takes note of a request whose conversation is not tracked. Its tokens still take room in RAM."""
        self._untracked_tokens += tokens

    def on_slots_seen(self, slots: list[Slot]) -> list[Slot]:
        """Works out which conversation each idle slot holds.

        It returns the idle slots whose contents are not certain. That includes a slot that it only guesses to hold a
        cut turn.
        """
        unknown = self._finder.on_reading(slots, self.in_slots, self.launches)
        for name, kept in list(self.kept.items()):
            was_cut = kept.is_cut
            kept.launches_at_cut = None
            # A turn without a path was never answered, so nothing says that it has reached RAM.
            if was_cut and not (kept.is_in_a_slot or kept.turn.path):
                del self.kept[name]
        return unknown

    def on_rewound(self, conversations: list[KeptConversation]) -> None:
        """Remembers the slots of conversations that a save has rewound, since a reading no longer recognises them."""
        self._rewound |= {kept.slot.number: kept for kept in conversations if kept.slot and kept.is_in_a_slot}

    def on_emptied(self, slot: int) -> None:
        recognised = [kept for kept in self.in_slots if kept.slot and kept.slot.number == slot]
        rewound = [self._rewound.pop(slot)] if slot in self._rewound else []
        for kept in recognised or rewound:
            kept.is_in_a_slot = False
            kept.is_lost = True

    def is_sure_to_stay(self, kept: KeptConversation, coming_tokens: int = 0) -> bool:
        """Tells whether the engine is expected to fetch this conversation back from RAM by itself.

        The conversation must have no siblings, and must still fit in RAM after `coming_tokens` more have gone there.
        The answer is always no once `trusts_ram` is false.
        """
        return self.trusts_ram and not kept.has_siblings and self._fits_ram(kept, coming_tokens)

    def needs_a_restore(self, name: str | None) -> bool:
        """Tells whether the conversation is neither in a slot nor expected in RAM, and so needs its file (rule 1)."""
        kept = self.kept.get(name or "")
        return not (kept and (kept.is_in_a_slot or self.is_sure_to_stay(kept)))

    def turn_to_save(self, kept: KeptConversation) -> Turn | None:
        """Returns the last turn of `kept` in the form that a `SlotSaver` needs, or None if it cannot be saved now.

        A conversation in a slot can always be saved. One in llama.cpp's RAM cache must first be fetched by repeating
        its request. So it can be saved only if that request's body was kept, and the RAM cache may still hold it.
        """
        with_body = next((turn for turn in self._requests if turn.conversation == kept.turn.conversation), None)
        turn = replace(kept.turn, body=with_body.body) if with_body else kept.turn
        return turn if kept.is_in_a_slot or (with_body and self._fits_ram(kept, errs_high=False)) else None

    def slot_of_a_sibling(self, start: Start) -> int | None:
        """Returns the idle slot whose conversation shares most with `start`, or None if no slot holds a sibling."""
        siblings = [kept for kept in self.in_slots if self.is_a_sibling(kept, start)]
        nearest = max(siblings, key=lambda kept: start.shared_bytes(kept.start), default=None)
        return nearest.slot.number if nearest and nearest.slot else None

    def must_fetch_from_ram(self, name: str | None, start: Start, running_tokens: int) -> KeptConversation | None:
        """Returns an unsaved conversation that must be fetched from llama.cpp's RAM cache and saved now (rules 5, 6).

        The result is None if there is none. `name` and `start` describe the request that is about to start.
        `running_tokens` is the total size of the running requests, and is zero if none is running.
        """
        is_a_newcomer_alone = name not in self.kept and not running_tokens
        for kept in reversed(self.kept.values()):
            if kept.is_in_a_slot or kept.is_running or not kept.is_worth_saving(self._ledger, may_be_lost=True):
                continue
            would_be_taken_over = is_a_newcomer_alone and self.is_a_sibling(kept, start)
            is_at_risk = would_be_taken_over or self._is_unsafe_in_ram(kept, name, running_tokens)
            if is_at_risk and self._is_likely_to_be_found(kept):
                return kept
        return None

    def plan(
        self,
        name: str | None,
        start: Start,
        tokens: int,
        slots: list[Slot],
        *,
        restores: bool,
        loads_only_alone: bool = False,
    ) -> SlotPlan:
        """Plans which conversations to save and which slots to erase before a request of about `tokens` tokens starts.

        If `restores` is true, the plan also names the slot into which the request's file is restored.
        `loads_only_alone` says that the engine can load a conversation only while all slots are empty. The caller must
        first pass the same `slots` to `on_slots_seen`.
        """
        holders = {kept.slot.number: kept for kept in self.in_slots if kept.slot}
        idle = [slot for slot in slots if not slot.is_busy]
        first_to_go = min(idle, key=lambda slot: (not slot.is_empty, slot.number in holders, slot), default=None)
        if not first_to_go:
            return SlotPlan([], [], None)
        own = self.kept.get(name or "")
        erased: list[int] = []
        if restores and self._layout.is_shared:  # the restored file may need the cache space of the idle slots
            staying = [] if loads_only_alone else self._slots_left_to_ram(name, start, tokens, slots)
            erased = [slot.number for slot in idle if slot.tokens != 0 and slot not in (first_to_go, *staying)]
        elif own and self._may_be_in_ram(own) and (loads_only_alone or not self._fits_beside(own, slots, holders)):
            erased = [slot.number for slot in idle if slot.tokens != 0]
        emptied = [*erased, first_to_go.number] if restores else erased
        has_a_place = restores or (own is not None and own.is_in_a_slot)
        # This is the slot that the engine itself picks for a request that resembles no slot's contents.
        oldest = first_to_go if first_to_go.is_empty else min(idle)
        held_tokens = sum(slot.tokens or 0 for slot in slots if slot.is_busy)
        held_tokens += sum(kept.tokens for kept in holders.values() if kept is not own)
        is_full = held_tokens + tokens > USABLE_SHARE_OF_CACHE * self._layout.shared_tokens
        at_risk = set(holders) if is_full and not self._layout.clears_idle_slots else set(emptied)
        save = []
        for number, kept in holders.items():
            is_sibling = self.is_a_sibling(kept, start)
            is_taken = not has_a_place and (is_sibling or number == oldest.number)
            if kept is own or not (number in at_risk or is_taken or self._layout.clears_idle_slots):
                continue
            may_be_lost = number in at_risk or is_sibling or not self._has_room_to_stay(kept, own, tokens)
            if kept.is_worth_saving(self._ledger, may_be_lost=may_be_lost):
                save.append(kept)
        return SlotPlan(save, erased, first_to_go.number if restores else None)

    def _slots_left_to_ram(self, name: str | None, start: Start, tokens: int, slots: list[Slot]) -> list[Slot]:
        """Returns the idle slots that need not be erased before a file is restored for a request (rule 8)."""
        has_room = (
            sum(kept.tokens for kept in self.in_slots) + tokens <= USABLE_SHARE_OF_CACHE * self._layout.shared_tokens
        )
        is_idle = not any(slot.is_busy for slot in slots)
        if not (self._layout.clears_idle_slots and has_room and is_idle) or self.must_fetch_from_ram(name, start, 0):
            return []
        own = self.kept.get(name or "")
        strangers = (kept for kept in self.in_slots if not self.is_a_sibling(kept, start))
        return [kept.slot for kept in strangers if kept.slot and self._has_room_to_stay(kept, own, tokens)]

    def _is_unsafe_in_ram(self, kept: KeptConversation, name: str | None, running_tokens: int) -> bool:
        """Tells whether rule 5 has `kept` fetched before a request of the conversation `name` starts."""
        if kept.slot:  # it was seen in a slot, so a plan has already decided whether to save it
            return False
        can_wait = running_tokens and kept.turn.conversation != name and self._fits_ram(kept, running_tokens)
        return not (can_wait or self.is_sure_to_stay(kept))

    def _is_likely_to_be_found(self, kept: KeptConversation) -> bool:
        """Tells whether a fetch would find `kept` in RAM. If it did not, it would compute the whole prompt."""
        is_size_known = self._ledger.expected_bytes(kept.tokens) > 0
        fits_at_worst = kept.tokens * BYTES_PER_TOKEN_AT_WORST < self._layout.ram_bytes
        return (is_size_known or fits_at_worst) and self.turn_to_save(kept) is not None

    def _may_be_in_ram(self, kept: KeptConversation) -> bool:
        return not kept.is_in_a_slot and self._fits_ram(kept, errs_high=False)

    def _fits_beside(self, kept: KeptConversation, slots: list[Slot], holders: dict[int, KeptConversation]) -> bool:
        """Tells whether a shared cache has room for `kept` beside what `slots` hold (rule 7).

        `holders` has the conversation in each slot, for a build that does not report a slot's length.
        """
        held_tokens = sum(slot.tokens or 0 for slot in slots if slot.number not in holders)
        held_tokens += sum(holder.tokens for holder in holders.values())
        return held_tokens + kept.tokens <= self._layout.shared_tokens

    def _has_room_to_stay(self, kept: KeptConversation, own: KeptConversation | None, tokens: int) -> bool:
        """Tells whether `kept` is expected to stay in RAM, even if all other recent conversations take a turn first.

        `own` is the conversation of the request that is about to start, and `tokens` is the size of that request.
        """
        earlier = [other for other in self.kept.values() if other is not own and other.launch < kept.launch]
        return self.is_sure_to_stay(kept, tokens + sum(other.tokens for other in earlier[-ACTIVE_CONVERSATIONS:]))

    def _fits_ram(self, kept: KeptConversation, coming_tokens: int = 0, *, errs_high: bool = True) -> bool:
        """Tells whether the RAM cache has room for `kept`, everything newer, and `coming_tokens` more.

        Older conversations do not count, since llama.cpp drops the oldest first. `errs_high` is as in
        `Ledger.expected_bytes`.
        """
        if kept.is_lost:
            return False
        other_tokens = coming_tokens + self._untracked_tokens - kept.untracked_tokens_before
        room_bytes = TRUSTED_SHARE_OF_RAM * self._layout.ram_bytes
        room_bytes -= self._ledger.expected_bytes(other_tokens, errs_high=errs_high)
        for other in self.kept.values():
            if room_bytes > 0 and other.launch >= kept.launch and not other.is_lost:
                room_bytes -= self._ledger.expected_bytes(other.tokens, errs_high=errs_high)
        return room_bytes > 0
