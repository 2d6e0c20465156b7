"""Tracks where one instance has its conversations: in a slot, in the engine's cache in RAM, or nowhere.

llama.cpp chooses slots itself. It moves a displaced conversation to a cache in RAM and later fetches it back, without
using the disk. But that cache is small, and it does not work for *siblings*: conversations that share a long start, as
an agent's do. One sibling takes over the other's slot or RAM entry, and the part that they do not share is lost.

llama.cpp does not report what that cache holds, so the shelf predicts it from the order and the sizes of the requests.
slot_finder.py works out which slot holds which conversation, and slot_plans.py decides what to save and erase.
"""

from collections import deque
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
REMEMBERED_STARTS = 32
TRUSTED_SHARE_OF_RAM = 0.8
BYTES_PER_TOKEN_AT_WORST = 256 * 1024  # of a dense 32B model's cache, which stands in until a save shows the true size


class SlotLayout(NamedTuple):
    """Describes how an instance caches prompts in its slots and in RAM."""

    is_shared: bool  # all slots share one cache
    ram_bytes: float  # the size of its RAM cache for displaced prompts, as far as that can be relied on
    clears_idle_slots: bool  # the start of any request moves the contents of all idle slots to the RAM cache
    # The size of the shared cache. When it is full, idle slots are emptied without being copied to RAM.
    shared_tokens: float = inf


class Shelf:
    """Tracks whether each conversation of one instance is in a slot, in RAM or lost."""

    def __init__(self, layout: SlotLayout, ledger: Ledger, sibling_bytes: int) -> None:
        self.kept: Recent[str, KeptConversation] = Recent(MAX_CONVERSATIONS)  # by name, the last to end last
        self.launches = 0
        self.trusts_ram = True  # becomes false once a conversation that was expected in RAM was not there
        self.layout = layout
        self.ledger = ledger
        self._sibling_bytes = sibling_bytes
        self._requests: list[Turn] = []  # the newest turns, with the request bodies needed to fetch them from RAM
        # The conversation and the start of each of the latest requests. A request that still runs, or that was too
        # short to be kept, can be a sibling too.
        self._latest_starts: deque[tuple[str | None, Start]] = deque(maxlen=REMEMBERED_STARTS)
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
            if other_name == name or self.layout.clears_idle_slots:
                kept.is_in_a_slot = False
            if other_name == name:
                kept.is_running = True
            if start and other_name != name and not kept.has_siblings:
                kept.has_siblings = self.is_a_sibling(kept, start)
        if self.layout.clears_idle_slots:
            self._rewound.clear()
        if start:
            self._latest_starts.append((name, start))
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
        kept.has_siblings = self._has_a_sibling(kept)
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
        """Tells whether this conversation will stay in the engine's RAM cache, from which the engine can fetch it.

        The conversation must have no siblings, and must still fit in RAM after `coming_tokens` more have gone there.
        The answer is always no once `trusts_ram` is false.
        """
        return self.trusts_ram and not kept.has_siblings and self.fits_ram(kept, coming_tokens)

    def untracked_tokens_since(self, kept: KeptConversation) -> int:
        """Returns the tokens of the untracked requests that have ended since the last turn of `kept` did."""
        return self._untracked_tokens - kept.untracked_tokens_before

    def needs_a_restore(self, name: str | None) -> bool:
        """Tells whether the conversation is neither in a slot nor expected in RAM, and so needs its file."""
        kept = self.kept.get(name or "")
        return not (kept and (kept.is_in_a_slot or self.is_sure_to_stay(kept)))

    def turn_to_save(self, kept: KeptConversation) -> Turn | None:
        """Returns the last turn of `kept` in the form that a `SlotSaver` needs, or None if it cannot be saved now.

        A conversation in a slot can always be saved. One in llama.cpp's RAM cache must first be fetched by repeating
        its request. So it can be saved only if that request's body was kept, and the RAM cache may still hold it.
        """
        with_body = next((turn for turn in self._requests if turn.conversation == kept.turn.conversation), None)
        turn = replace(kept.turn, body=with_body.body) if with_body else kept.turn
        return turn if kept.is_in_a_slot or (with_body and self.may_be_in_ram(kept)) else None

    def slot_of_a_sibling(self, start: Start) -> int | None:
        """Returns the idle slot whose conversation shares most with `start`, or None if no slot holds a sibling."""
        siblings = [kept for kept in self.in_slots if self.is_a_sibling(kept, start)]
        nearest = max(siblings, key=lambda kept: start.shared_bytes(kept.start), default=None)
        return nearest.slot.number if nearest and nearest.slot else None

    def is_likely_to_be_found(self, kept: KeptConversation) -> bool:
        """Tells whether a fetch would find `kept` in RAM. If it did not, it would compute the whole prompt."""
        is_size_known = self.ledger.expected_bytes(kept.tokens) > 0
        fits_at_worst = kept.tokens * BYTES_PER_TOKEN_AT_WORST < self.layout.ram_bytes
        return (is_size_known or fits_at_worst) and self.turn_to_save(kept) is not None

    def may_be_in_ram(self, kept: KeptConversation) -> bool:
        """Tells whether `kept` has left its slot, and would still fit in RAM by the lower estimate of its size."""
        return not kept.is_in_a_slot and self.fits_ram(kept, errs_high=False)

    def has_room_to_stay(self, kept: KeptConversation, own: KeptConversation | None, tokens: int) -> bool:
        """Tells whether `kept` is expected to stay in RAM, even if all other recent conversations take a turn first.

        `own` is the conversation of the request that is about to start, and `tokens` is the size of that request.
        """
        earlier = [other for other in self.kept.values() if other is not own and other.launch < kept.launch]
        return self.is_sure_to_stay(kept, tokens + sum(other.tokens for other in earlier[-ACTIVE_CONVERSATIONS:]))

    def fits_ram(self, kept: KeptConversation, coming_tokens: int = 0, *, errs_high: bool = True) -> bool:
        """Tells whether the RAM cache has room for `kept`, everything newer, and `coming_tokens` more.

        Older conversations do not count, since llama.cpp drops the oldest first. `errs_high` is as in
        `Ledger.expected_bytes`.
        """
        if kept.is_lost:
            return False
        other_tokens = coming_tokens + self.untracked_tokens_since(kept)
        room_bytes = TRUSTED_SHARE_OF_RAM * self.layout.ram_bytes
        room_bytes -= self.ledger.expected_bytes(other_tokens, errs_high=errs_high)
        for other in self.kept.values():
            if room_bytes > 0 and other.launch >= kept.launch and not other.is_lost:
                room_bytes -= self.ledger.expected_bytes(other.tokens, errs_high=errs_high)
        return room_bytes > 0

    def _has_a_sibling(self, new: KeptConversation) -> bool:
        """Tells whether a kept conversation or a recent request is a sibling of `new`, which is not kept yet."""
        if any(self.is_a_sibling(other, new.start) for other in self.kept.values()):
            return True
        others = (start for name, start in self._latest_starts if name != new.turn.conversation)
        return any(self.is_a_sibling(new, start) for start in others)
