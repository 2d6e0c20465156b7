"""Decides which conversations to save, and which slots to erase, before a request displaces them.

shelf.py says where each conversation is, and what siblings are.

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

Rule 1 is `Shelf.needs_a_restore`, and rules 2 to 4 are `KeptConversation.is_worth_saving`. The supervisor's `Placer`
leaves out a fetch that is unsafe, and the erases of rule 7 if their saves cannot be made.
"""

from typing import NamedTuple

from llamasup.policy.kept import KeptConversation, Slot
from llamasup.policy.shelf import Shelf
from llamasup.policy.starts import Start

USABLE_SHARE_OF_CACHE = 0.8  # leaves a margin, since prompt sizes are estimates and answers grow


class ComingRequest(NamedTuple):
    """Describes a request that is about to start."""

    name: str | None  # of its conversation, if it has one
    start: Start
    tokens: int  # an estimate


class SlotPlan(NamedTuple):
    """Lists the steps before a request starts, in order: save conversations, erase slots, and restore a file."""

    save: list[KeptConversation]
    erase: list[int]
    restore_into: int | None


def must_fetch_from_ram(shelf: Shelf, name: str | None, start: Start, running_tokens: int) -> KeptConversation | None:
    """Returns an unsaved conversation that must be fetched from llama.cpp's RAM cache and saved now (rules 5 and 6).

    The result is None if there is none. `name` and `start` describe the request that is about to start.
    `running_tokens` is the total size of the running requests, and is zero if none is running.
    """
    is_a_newcomer_alone = name not in shelf.kept and not running_tokens
    for kept in reversed(shelf.kept.values()):
        if kept.is_in_a_slot or kept.is_running or not kept.is_worth_saving(shelf.ledger, may_be_lost=True):
            continue
        would_be_taken_over = is_a_newcomer_alone and shelf.is_a_sibling(kept, start)
        is_at_risk = would_be_taken_over or _is_unsafe_in_ram(shelf, kept, name, running_tokens)
        if is_at_risk and shelf.is_likely_to_be_found(kept):
            return kept
    return None


def _is_unsafe_in_ram(shelf: Shelf, kept: KeptConversation, name: str | None, running_tokens: int) -> bool:
    """Tells whether rule 5 has `kept` fetched before a request of the conversation `name` starts."""
    if kept.slot:  # it was seen in a slot, so a plan has already decided whether to save it
        return False
    can_wait = running_tokens and kept.turn.conversation != name and shelf.fits_ram(kept, running_tokens)
    return not (can_wait or shelf.is_sure_to_stay(kept))


class SlotPlanner:
    """Plans the steps before one request, from one reading of the slots.

    The caller must first pass the same `slots` to `Shelf.on_slots_seen`. `loads_only_alone` says that the engine can
    load a conversation only while all slots are empty.
    """

    def __init__(
        self, shelf: Shelf, slots: list[Slot], request: ComingRequest, *, loads_only_alone: bool = False
    ) -> None:
        self._shelf = shelf
        self._layout = shelf.layout
        self._slots = slots
        self._request = request
        self._loads_only_alone = loads_only_alone
        self._own = shelf.kept.get(request.name or "")  # the request's conversation, as its last turn left it
        # The conversations in idle slots, by slot, in the order in which their turns ended.
        self._holders = {kept.slot.number: kept for kept in shelf.in_slots if kept.slot}
        self._idle = [slot for slot in slots if not slot.is_busy]

    def plan_for_a_restore(self) -> SlotPlan:
        """Returns the plan for a request whose file is restored first. It names no slot for that if none is idle."""
        if not self._idle:
            return SlotPlan([], [], None)
        target = self._cheapest_idle_slot()
        erased = []
        if self._layout.is_shared:  # the restored file may need the cache space of the idle slots
            spared = [target, *self._slots_left_to_ram()]
            erased = [slot.number for slot in self._idle if slot.tokens != 0 and slot not in spared]
        save = self._conversations_to_save(emptied=[*erased, target.number], has_a_slot=True)
        return SlotPlan(save, erased, target.number)

    def plan_without_a_restore(self) -> SlotPlan:
        """Returns the plan for a request that goes straight to the engine."""
        if not self._idle:
            return SlotPlan([], [], None)
        erased = []
        if self._idle_slots_block_a_return_from_ram():
            erased = [slot.number for slot in self._idle if slot.tokens != 0]
        has_a_slot = self._own is not None and self._own.is_in_a_slot
        return SlotPlan(self._conversations_to_save(emptied=erased, has_a_slot=has_a_slot), erased, None)

    def _conversations_to_save(self, *, emptied: list[int], has_a_slot: bool) -> list[KeptConversation]:
        """Returns the conversations that the request would displace, and that are worth saving (rules 2 to 4).

        `emptied` has the slots that the plan erases or restores into. `has_a_slot` says that the request will find its
        tokens in a slot. If it does not, the engine gives it a sibling's slot, or else the least used one.
        """
        lost_slots = list(self._holders) if self._engine_would_drop_idle_slots() else emptied
        least_used = self._displaced_by_a_stranger()
        save = []
        for number, kept in self._holders.items():
            if kept is self._own:
                continue
            is_sibling = self._shelf.is_a_sibling(kept, self._request.start)
            is_taken = not has_a_slot and (is_sibling or kept is least_used)
            is_displaced = number in lost_slots or is_taken or self._layout.clears_idle_slots
            if not is_displaced:
                continue
            may_be_lost = number in lost_slots or is_sibling or not self._will_stay_in_ram(kept)
            if kept.is_worth_saving(self._shelf.ledger, may_be_lost=may_be_lost):
                save.append(kept)
        return save

    def _cheapest_idle_slot(self) -> Slot:
        """Returns an empty slot, or else one with no known conversation, or else the one with the oldest task."""
        return min(self._idle, key=lambda slot: (not slot.is_empty, slot.number in self._holders, slot))

    def _displaced_by_a_stranger(self) -> KeptConversation | None:
        """Returns the conversation whose slot may go to a request that resembles no slot's contents, if there is one.

        The engine takes an empty slot, or else the one whose last request ended first. Task ids do not show which that
        is, since they follow the order in which requests started.
        """
        first_to_end = next(iter(self._holders.values()), None)
        if not first_to_end or any(slot.is_empty for slot in self._idle):
            return None
        has_another_slot = any(slot.number not in self._holders for slot in self._idle)
        is_the_other_older = has_another_slot and not self._shelf.untracked_tokens_since(first_to_end)
        return None if is_the_other_older else first_to_end

    def _engine_would_drop_idle_slots(self) -> bool:
        """Tells whether the request may fill a shared cache. The engine then empties idle slots, and keeps no copy."""
        if self._layout.clears_idle_slots:  # it has copied them to RAM before that
            return False
        running_tokens = sum(slot.tokens or 0 for slot in self._slots if slot.is_busy)
        others_tokens = sum(kept.tokens for kept in self._holders.values() if kept is not self._own)
        return not self._has_room_beside(running_tokens + others_tokens)

    def _idle_slots_block_a_return_from_ram(self) -> bool:
        """Tells whether the engine would drop the request's conversation instead of loading it from RAM (rule 7)."""
        if not (self._own and self._shelf.may_be_in_ram(self._own)):
            return False
        if self._loads_only_alone:
            return True
        # Some builds do not report a slot's length, so the shelf's figure is used where it has one.
        held_tokens = sum(slot.tokens or 0 for slot in self._slots if slot.number not in self._holders)
        held_tokens += sum(kept.tokens for kept in self._holders.values())
        return held_tokens + self._own.tokens > self._layout.shared_tokens

    def _slots_left_to_ram(self) -> list[Slot]:
        """Returns the idle slots that need not be erased before a file is restored (rule 8)."""
        shelf = self._shelf
        is_anything_running = any(slot.is_busy for slot in self._slots)
        if is_anything_running or self._loads_only_alone or not self._layout.clears_idle_slots:
            return []
        if not self._has_room_beside(sum(kept.tokens for kept in shelf.in_slots)):
            return []
        # A conversation that is fetched first needs room too, which has not been counted.
        if must_fetch_from_ram(shelf, self._request.name, self._request.start, running_tokens=0):
            return []
        strangers = [kept for kept in shelf.in_slots if not shelf.is_a_sibling(kept, self._request.start)]
        return [kept.slot for kept in strangers if kept.slot and self._will_stay_in_ram(kept)]

    def _has_room_beside(self, held_tokens: int) -> bool:
        """Tells whether a shared cache that holds `held_tokens` has room for the request, with a margin."""
        return held_tokens + self._request.tokens <= USABLE_SHARE_OF_CACHE * self._layout.shared_tokens

    def _will_stay_in_ram(self, kept: KeptConversation) -> bool:
        return self._shelf.has_room_to_stay(kept, self._own, self._request.tokens)
