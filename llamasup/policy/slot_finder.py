"""Works out which conversation each slot of an instance holds, since the engine reports only lengths and task ids.

A turn that has ended is recognised by its length. A turn that was *cut* (stopped, given up or refused) has no known
length, so its slot is guessed from the order of the requests. The turn is then taken to be as long as that slot's
contents.
"""

from dataclasses import replace

from llamasup.policy.kept import KeptConversation, Slot

_LEAST_SHARE_OF_AN_ESTIMATE = 0.25  # a slot that holds less of a cut turn's estimated length is not that turn's


class SlotFinder:
    """Matches the conversations of one instance with its slots, at each reading of those slots."""

    def __init__(self, *, clears_idle_slots: bool) -> None:
        self._clears_idle_slots = clears_idle_slots
        self._last_idle: dict[int, Slot] = {}  # the idle slots at the last reading, by number
        # For each slot's last task that was ever seen running, how many requests had started by then.
        self._launches_when_seen: dict[int, int] = {}

    def on_reading(self, slots: list[Slot], conversations: list[KeptConversation], launches: int) -> list[Slot]:
        """Sets the slot of each of `conversations`, and returns the idle slots in which no ended turn was recognised.

        `launches` is the number of requests that the instance has started so far.
        """
        cut = [kept for kept in conversations if kept.is_cut]
        ended = [kept for kept in conversations if not kept.is_cut]
        unknown = self._place_ended_turns(ended, slots)
        self._place_cut_turns(cut, [slot for slot in unknown if self._has_changed(slot)], slots, launches)
        self._last_idle = {slot.number: slot for slot in slots if not slot.is_busy}
        seen = {slot.last_task: launches for slot in slots if slot.is_busy} | self._launches_when_seen
        self._launches_when_seen = {slot.last_task: seen[slot.last_task] for slot in slots if slot.last_task in seen}
        return unknown

    def count_as_changed(self, slot: Slot) -> None:
        """Makes the next reading treat `slot` as changed, even if its contents look the same as before.

        An interrupted request needs this. It is matched only with changed slots, yet may have left its own unchanged.
        """
        if self._last_idle.get(slot.number) == slot:
            del self._last_idle[slot.number]

    def _place_ended_turns(self, ended: list[KeptConversation], slots: list[Slot]) -> list[Slot]:
        """Gives each turn that has ended the idle slot that matches it, if any, and returns the other idle slots."""
        idle = sorted((slot for slot in slots if not slot.is_busy and not slot.is_empty), reverse=True)
        # Conversations whose slot is known are matched first. If two new ones have the same length, the later request
        # gets the slot with the later task id.
        for kept in sorted(ended, key=lambda kept: (kept.slot is None, -kept.launch)):
            found = [slot for slot in idle if (slot == kept.slot if kept.slot else slot.could_hold(kept.turn))]
            likeliest = [slot for slot in found if slot.number == kept.likely_slot]
            was_purged = kept.slot is not None and kept.slot._replace(tokens=0) in slots
            kept.is_lost |= was_purged and not self._clears_idle_slots
            kept.slot = next(iter(likeliest or found), None)
            kept.is_in_a_slot = kept.slot is not None
            if kept.slot:
                idle.remove(kept.slot)
        return idle

    def _has_changed(self, slot: Slot) -> bool:
        """Tells whether an idle slot may hold other tokens than at the last reading."""
        before = self._last_idle.get(slot.number)
        if not before:
            return True
        return slot != before if slot.tokens is None else slot.tokens != before.tokens

    def _place_cut_turns(
        self, cut: list[KeptConversation], unclaimed: list[Slot], slots: list[Slot], launches: int
    ) -> None:
        """Assigns each cut turn its slot among `unclaimed`, if that slot can be identified.

        The turn's length is then corrected to the number of tokens in the slot.
        """
        for kept in sorted(cut, key=lambda kept: -kept.launch):
            slot = self._slot_of_a_cut_turn(kept, unclaimed, slots, launches)
            kept.slot = slot
            kept.is_in_a_slot = slot is not None
            if not slot:
                continue
            unclaimed.remove(slot)
            kept.is_lost = False
            if slot.tokens is None or not slot.could_hold(kept.turn):
                kept.turn = replace(kept.turn, prompt_tokens=slot.tokens or kept.tokens, answer_tokens=None)

    def _slot_of_a_cut_turn(
        self, kept: KeptConversation, unclaimed: list[Slot], slots: list[Slot], launches: int
    ) -> Slot | None:
        """Returns the slot among `unclaimed` that holds a cut turn, or None if no slot is likely to."""
        least_tokens = _LEAST_SHARE_OF_AN_ESTIMATE * kept.tokens
        possible = (slot for slot in unclaimed if slot.number == kept.likely_slot or not self._ran_before(slot, kept))
        fitting = [slot for slot in possible if slot.tokens is None or slot.tokens >= least_tokens]
        # If each later request has gone to another slot, this turn has the next task id below theirs.
        later_requests = launches - kept.launch
        next_in_order = sorted(slots, reverse=True)[later_requests : later_requests + 1]
        in_order = next((slot for slot in next_in_order if slot in fitting), None)
        if kept.launches_at_cut != launches:  # a request that has started since may have taken its slot
            return in_order
        likely = next((slot for slot in fitting if slot.number == kept.likely_slot), None)
        return likely or in_order or nearest_slot([slot for slot in fitting if slot.tokens], kept.tokens, 0)

    def _ran_before(self, slot: Slot, kept: KeptConversation) -> bool:
        """Tells whether the slot's last task was already running before the latest request of `kept` started."""
        return self._launches_when_seen.get(slot.last_task, kept.launch) < kept.launch


def nearest_slot(slots: list[Slot], tokens: int, answer_tokens: int) -> Slot | None:
    """Returns the slot whose length is closest to that of an interrupted request, or None if `slots` is empty.

    `tokens` is the request's whole length. For a slot that does not report its whole length, `answer_tokens` is
    compared instead. The match is not exact, because the engine generates a few more tokens before it notices the
    interruption.
    """

    def distance(slot: Slot) -> int:
        return abs(slot.tokens - tokens if slot.tokens is not None else (slot.answer_tokens or 0) - answer_tokens)

    return min(slots, key=distance, default=None)
