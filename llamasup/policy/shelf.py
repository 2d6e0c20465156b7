"""Follows where one instance keeps its conversations, and decides which to save before a request displaces them.

llama.cpp chooses slots itself. It moves a displaced conversation to a cache in RAM, and fetches it back from there,
which costs no disk. But that cache is small, and it fails *siblings*: conversations that share a long start, as an
agent's do. Each takes over the other's slot or entry, and the other's own part is gone. So:

1. A conversation is restored from its file unless it is in a slot, or sure to be in RAM.
2. One that may be lost is saved before it is displaced, unless its file lacks no more than a hundredth of it.
3. One that is sure to stay is saved only when its file lacks a quarter of it, which keeps the writes few.
4. Nothing is saved that would be computed again sooner.
5. If a turn ends just as another request starts, llama.cpp moves it to RAM before it can be saved. Unless it is sure to
   stay there, it is fetched back and saved. Fetching also clears the idle slots, so that waits until nothing runs,
   unless the conversation is needed now or is about to be dropped.
"""

from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple

from llamasup.policy.starts import FIRST_MARK_BYTES, Start
from llamasup.policy.warm import Ledger, Turn, with_turn

MAX_CONVERSATIONS = 500  # of one model, in memory and on disk
ACTIVE_CONVERSATIONS = 8  # older ones are not expected back soon
UNSAVED_SHARE_IF_LOST = 0.01
UNSAVED_SHARE_IF_SURE = 0.25
TRUSTED_SHARE_OF_RAM = 0.8
USABLE_SHARE_OF_CACHE = 0.8  # the sizes of prompts are guessed, and answers grow
_BYTES_PER_TOKEN = 4


class Slot(NamedTuple):
    """Holds what an engine says of one slot. Builds differ in which of the two counts they keep after a request."""

    last_task: int  # which grows from request to request; -1 before the first
    number: int
    is_busy: bool
    tokens: int | None = None  # all that it holds
    answer_tokens: int | None = None  # of its last request

    @property
    def is_empty(self) -> bool:
        return self.last_task < 0 or self.tokens == 0

    def could_hold(self, turn: Turn) -> bool:
        if self.tokens is not None:
            return turn.could_fill(self.tokens)
        return turn.answer_tokens is not None and self.answer_tokens == turn.answer_tokens


class Layout(NamedTuple):
    """Says how an instance holds prompts."""

    is_shared: bool  # all slots draw on one cache
    ram_bytes: float  # of its cache of displaced prompts, as far as that can be counted on
    clears_idle_slots: bool  # every request that starts sends all idle slots there
    shared_tokens: float = inf  # of a shared cache. When it is full, idle slots are emptied and RAM gets nothing


@dataclass(eq=False)
class KeptConversation:
    """Describes one conversation, as its last turn left it."""

    turn: Turn
    start: Start
    launch: int  # the number of that turn among the instance's requests
    saved_tokens: int = 0  # of it, that its file holds too
    is_in_a_slot: bool = True
    slot: Slot | None = None  # once it has been seen there
    likely_slot: int | None = None  # which decides between slots of the same length
    is_lost: bool = False  # its slot was emptied, so it never reached RAM
    is_running: bool = False  # its next turn has started
    has_siblings: bool = False  # others share its start
    # The instance's total of tokens of untracked requests, at the time when this turn ended.
    untracked_tokens_before: int = 0

    @property
    def tokens(self) -> int:
        return self.turn.prompt_tokens + (self.turn.answer_tokens or 0)

    def is_worth_saving(self, ledger: Ledger, *, may_be_lost: bool) -> bool:
        unsaved_tokens = self.tokens - self.saved_tokens
        share = UNSAVED_SHARE_IF_LOST if may_be_lost else UNSAVED_SHARE_IF_SURE
        return unsaved_tokens > share * self.tokens and ledger.is_saving_cheaper(self.tokens, unsaved_tokens)


class Plan(NamedTuple):
    """Says what to do before a request starts, in this order."""

    save: list[KeptConversation]
    erase: list[int]
    restore_into: int | None


class Shelf:
    """Tracks whether each conversation of one instance is in a slot, in RAM or lost."""

    def __init__(self, layout: Layout, ledger: Ledger, sibling_bytes: int) -> None:
        self.kept: dict[str, KeptConversation] = {}  # by name, the oldest first
        self.launches = 0
        self.trusts_ram = True  # until a conversation that should have been there was not
        self._layout = layout
        self._ledger = ledger
        self._sibling_bytes = sibling_bytes
        self._requests: list[Turn] = []  # the newest turns, with the bodies that can fetch them from RAM
        self._untracked_tokens = 0

    @property
    def in_slots(self) -> list[KeptConversation]:
        return [kept for kept in self.kept.values() if kept.is_in_a_slot]

    def is_a_sibling(self, kept: KeptConversation, start: Start) -> bool:
        """Tells whether two prompts share so long a start that the engine may give one of them the other's slot."""
        # The engine needs a tenth of the prompt for that. Our measure can be as low as half of the true length, so a
        # twentieth counts. A very short match may be only JSON syntax.
        a_twentieth = max(kept.tokens * _BYTES_PER_TOKEN // 20, 2 * FIRST_MARK_BYTES)
        return start.shared_bytes(kept.start) >= min(self._sibling_bytes, a_twentieth)

    def on_launch(self, name: str | None, start: Start | None) -> int:
        """Takes note of a request that starts now, and returns its number."""
        for other_name, kept in self.kept.items():
            if other_name == name or self._layout.clears_idle_slots:
                kept.is_in_a_slot = False
            if other_name == name:
                kept.is_running = True
            if start and other_name != name and not kept.has_siblings:
                kept.has_siblings = self.is_a_sibling(kept, start)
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
        kept.has_siblings = any(self.is_a_sibling(other, start) for other in self.kept.values())
        self.kept[turn.conversation] = kept
        if len(self.kept) > MAX_CONVERSATIONS:
            del self.kept[next(iter(self.kept))]
        return kept

    def on_untracked_request(self, tokens: int) -> None:
        """Takes note of a request whose conversation is not tracked. Its tokens still take room in RAM."""
        self._untracked_tokens += tokens

    def on_slots_seen(self, slots: list[Slot]) -> list[Slot]:
        """Finds out which conversation each idle slot holds, and returns the used ones that hold none."""
        idle = sorted((slot for slot in slots if not slot.is_busy and not slot.is_empty), reverse=True)
        # Those that were seen before go first. Of two new ones of equal length, the later request has the later task.
        for kept in sorted(self.in_slots, key=lambda kept: (kept.slot is None, -kept.launch)):
            found = [slot for slot in idle if (slot == kept.slot if kept.slot else slot.could_hold(kept.turn))]
            likeliest = [slot for slot in found if slot.number == kept.likely_slot]
            was_purged = kept.slot is not None and kept.slot._replace(tokens=0) in slots
            kept.is_lost |= was_purged and not self._layout.clears_idle_slots
            kept.slot = next(iter(likeliest or found), None)
            kept.is_in_a_slot = kept.slot is not None
            if kept.slot:
                idle.remove(kept.slot)
        return idle

    def on_emptied(self, slot: int) -> None:
        for kept in self.in_slots:
            if kept.slot and kept.slot.number == slot:
                kept.is_in_a_slot = False
                kept.is_lost = True

    def is_sure_to_stay(self, kept: KeptConversation, coming_tokens: int = 0) -> bool:
        """Tells whether the engine will fetch this conversation back from RAM by itself."""
        return self.trusts_ram and not kept.has_siblings and self._fits_ram(kept, coming_tokens)

    def needs_a_restore(self, name: str | None) -> bool:
        """Applies rule 1."""
        kept = self.kept.get(name or "")
        return not (kept and (kept.is_in_a_slot or self.is_sure_to_stay(kept)))

    def turn_to_save(self, kept: KeptConversation) -> Turn | None:
        """Returns the turn as a saver needs it: as it is for one in a slot, and with its body for one in RAM."""
        with_body = next((turn for turn in self._requests if turn.conversation == kept.turn.conversation), None)
        if kept.is_in_a_slot:
            return with_body or kept.turn
        return with_body if self._fits_ram(kept) else None

    def slot_of_a_sibling(self, start: Start) -> int | None:
        """Returns the idle slot that shares most with this start, if any shares much."""
        siblings = [kept for kept in self.in_slots if self.is_a_sibling(kept, start)]
        nearest = max(siblings, key=lambda kept: start.shared_bytes(kept.start), default=None)
        return nearest.slot.number if nearest and nearest.slot else None

    def must_fetch_from_ram(self, name: str | None, running_tokens: int) -> KeptConversation | None:
        """Returns a conversation that llama.cpp moved to RAM unsaved, and that must be fetched and saved now (rule 5).

        `name` is the conversation of the request that is about to start.
        """
        if not self._layout.clears_idle_slots:
            return None
        for kept in reversed(self.kept.values()):
            was_never_seen = not (kept.is_in_a_slot or kept.slot or kept.is_running)
            is_needed = was_never_seen and kept.is_worth_saving(self._ledger, may_be_lost=True)
            can_wait = running_tokens and kept.turn.conversation != name and self._fits_ram(kept, running_tokens)
            if is_needed and not can_wait and not self.is_sure_to_stay(kept) and self.turn_to_save(kept):
                return kept
        return None

    def plan(self, name: str | None, start: Start, tokens: int, slots: list[Slot], *, restores: bool) -> Plan:
        """Decides for a request of about so many tokens. `on_slots_seen` must just have had these slots."""
        holders = {kept.slot.number: kept for kept in self.in_slots if kept.slot}
        idle = [slot for slot in slots if not slot.is_busy]
        first_to_go = min(idle, key=lambda slot: (not slot.is_empty, slot.number in holders, slot), default=None)
        if not first_to_go:
            return Plan([], [], None)
        emptied: list[int] = []
        if restores and self._layout.is_shared:  # the file needs their room
            emptied = [slot.number for slot in idle if slot.tokens != 0 and slot is not first_to_go]
        if restores:
            emptied.append(first_to_go.number)
        own = self.kept.get(name or "")
        has_a_place = restores or (own is not None and own.is_in_a_slot)
        # The engine's own choice, for a request that resembles no slot.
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
        return Plan(save, emptied[:-1], first_to_go.number if restores else None)

    def _has_room_to_stay(self, kept: KeptConversation, own: KeptConversation | None, tokens: int) -> bool:
        """Tells whether the conversation is sure to stay, if the recent ones all have a turn before it does."""
        earlier = [other for other in self.kept.values() if other is not own and other.launch < kept.launch]
        return self.is_sure_to_stay(kept, tokens + sum(other.tokens for other in earlier[-ACTIVE_CONVERSATIONS:]))

    def _fits_ram(self, kept: KeptConversation, coming_tokens: int = 0) -> bool:
        """Tells whether RAM has room for the conversation and all that came after it. It drops the oldest first."""
        later = (other for other in self.kept.values() if other.launch >= kept.launch)
        later_tokens = sum(other.tokens for other in later if not other.is_lost)
        tokens = later_tokens + coming_tokens + self._untracked_tokens - kept.untracked_tokens_before
        room_bytes = TRUSTED_SHARE_OF_RAM * self._layout.ram_bytes
        return not kept.is_lost and tokens * self._ledger.bytes_per_token < room_bytes


def nearest_slot(slots: list[Slot], tokens: int, answer_tokens: int) -> Slot | None:
    """Returns the slot that most likely holds an answer that was cut at this length, and ran on a little."""

    def distance(slot: Slot) -> int:
        return abs(slot.tokens - tokens if slot.tokens is not None else (slot.answer_tokens or 0) - answer_tokens)

    return min(slots, key=distance, default=None)
