"""What one server holds and who waits for it, with the questions that can be asked of that.

Asking changes no decision. swaps.py has the events that do, and the rules whose numbers are named here.
"""

from dataclasses import replace
from math import inf

from llamasup.config.schema import Priority
from llamasup.config.units import show_duration
from llamasup.policy.forecast import seconds_to_wait
from llamasup.policy.reason import Reason, Why
from llamasup.policy.slots import has_slot_for, must_be_put_back
from llamasup.policy.swap_state import (
    Clearance,
    Failure,
    Phase,
    Resident,
    SwapRules,
)
from llamasup.policy.turns import Turns
from llamasup.policy.waiting import Ticket, WaitingRoom

LONGEST_HELD_BACKOFF = 5.0  # requests sit out a shorter one, and are refused during a longer one


class Board:
    def __init__(self, rules: SwapRules) -> None:
        self.rules = rules
        self.residents: dict[str, Resident] = {}
        self.waiting = WaitingRoom()
        self.turns = Turns(self.waiting)
        self.failures: dict[str, Failure] = {}
        self.is_held = False
        self._next_moment = inf  # the earliest that was compared with the clock and is still to come
        self._vetting: set[str] = set()
        self._clearances: dict[str, tuple[Clearance, float]] = {}

    def is_busy(self, model: str, priority: Priority = Priority.INTERACTIVE, now: float = -inf) -> bool:
        """Tells whether a new request of this priority would wait for others. Waiting only for its load is not that."""
        ticket = Ticket(model, priority, now)
        resident = self.residents.get(model)
        ahead = [head for head in self._heads() if head.interactive or not ticket.interactive] if self.waiting else []
        if not resident or resident.phase is not Phase.LOADED:
            return bool(ahead) or not (resident or self._could_make_room(ticket, now))
        if any(head.model == model and head.needs_slot for head in ahead):
            return True
        rival = self._rival(now) if ahead else None
        if rival and self._victim(rival, now) is resident and self._must_give_way(ticket, resident, rival, now):
            return True
        if resident.retiring:
            return bool(resident.leases)
        takes_a_slot_over = (
            ticket.interactive and self.rules.makes_way and must_be_put_back(resident, 1, is_leaving=False)
        )
        return not (has_slot_for(ticket, resident, self.rules, now) or takes_a_slot_over)

    def has_room_for(self, clearance: Clearance) -> bool:
        """Tells whether a model of this size could load with nothing evicted."""
        if len(self.residents) >= self.rules.models_max:
            return False
        beside = [r for r in self.residents.values() if r.is_off_device == clearance.is_off_device]
        held_bytes = sum(resident.need_bytes for resident in beside)
        return not self.residents or held_bytes + clearance.need_bytes <= clearance.room_bytes

    def backing_off(self, model: str, now: float) -> Reason | None:
        """Says why requests for a model that keeps failing are refused, if they are."""
        failure = self.failures.get(model)
        if not failure or failure.retry_at - now <= LONGEST_HELD_BACKOFF:
            return None
        wait = show_duration(failure.retry_at - now)
        return replace(failure.reason, text=f"{failure.reason} ({failure.count} failures in a row; next try in {wait})")

    def needs_a_load(self, model: str) -> bool:
        """Tells whether a request for this model would cause a load that nobody has asked for yet."""
        resident = self.residents.get(model)
        is_staying = resident and resident.phase is not Phase.UNLOADING and not resident.retiring
        return not (is_staying or self.waiting.heads(model))

    def why(self, ticket: Ticket, now: float) -> Reason:
        """Says why this ticket waits, and for how much longer. Asking changes no decision."""
        return replace(self._cause_of_wait(ticket, now), seconds_left=self.expected_wait(ticket, now))

    def expected_wait(self, ticket: Ticket, now: float) -> float | None:
        """Returns the seconds until a ticket, queued or not, is likely to start, if that can be told."""
        if self.is_held and not ticket.interactive:
            return None
        rival = self._rival(now) or (None if ticket.model in self.residents else ticket)
        victim = self._victim(rival, now) if rival else None
        if rival and not (victim or self._has_room(rival.model) or self._in_transition()):
            return None  # the model in its way is in interactive use
        is_shut_out = False
        if rival and victim and victim.model == ticket.model:
            is_shut_out = self._must_give_way(ticket, victim, rival, now)
        return seconds_to_wait(
            ticket, self.turns, self.rules, self.residents, rival, victim, now, is_shut_out=is_shut_out
        )

    def _could_make_room(self, ticket: Ticket, now: float) -> bool:
        """Tells whether the ticket's model could load without waiting for any request to end."""
        if self._has_room(ticket.model):
            return True
        for resident in self.residents.values():
            may_put_back = ticket.interactive and self.rules.makes_way
            yielding = must_be_put_back(resident, 0, is_leaving=True) if may_put_back else []
            is_kept = not ticket.interactive and self._in_interactive_use(resident, ticket, now)
            if len(yielding) == len(resident.leases) and not is_kept:
                return True
        return False

    def _cause_of_wait(self, ticket: Ticket, now: float) -> Reason:
        model = ticket.model
        if self.is_held and not ticket.interactive:
            return Reason(Why.PAUSED, "background work is paused")
        if model in self.residents:
            return self._why_not_admitted(ticket, self.residents[model], now)
        failure = self.failures.get(model)
        if failure and now < failure.retry_at:
            return Reason(Why.BACKOFF, f"{model} is tried again in {show_duration(failure.retry_at - now)}")
        if model in self._vetting:
            return Reason(Why.MEMORY, f"waiting for memory for {model}")
        changing = self._in_transition()
        if changing:
            return Reason(Why.SWAPPING, f"{changing.model} is {changing.phase}")
        rival = self._rival(now)
        if rival and rival.model != model:
            return Reason(Why.SWAP_QUEUED, f"{rival.model} loads first")
        victim = self._victim(ticket, now)
        if not victim:
            return Reason(Why.INTERACTIVE_FIRST, f"{', '.join(self.residents)} is in interactive use")
        if not victim.leases:
            return Reason(Why.DRAINING, f"{victim.model} is kept briefly for a next turn; then {model} loads")
        return Reason(Why.DRAINING, f"{victim.model} is finishing {len(victim.leases)} running; then {model} loads")

    def _why_not_admitted(self, ticket: Ticket, resident: Resident, now: float) -> Reason:
        if resident.phase is not Phase.LOADED:
            return Reason(Why.SWAPPING, f"{resident.model} is {resident.phase}")
        if resident.retiring:
            return Reason(Why.DRAINING, f"{resident.model} is draining: {resident.retiring}")
        rival = self._rival(now)
        if rival and self._victim(rival, now) is resident and self._must_give_way(ticket, resident, rival, now):
            return Reason(Why.SWAP_QUEUED, f"{rival.model} has its turn first")
        first = self._next_for(resident, None, now)
        if first and resident.cache and not resident.cache.has_room_for(first):
            return resident.cache.why_full(ticket, first)
        return Reason(Why.SLOTS_BUSY, f"{resident.slots_in_use} of {resident.slots} slots of {resident.model} are busy")

    def _reached(self, moment: float, now: float) -> bool:
        """Tells whether a moment has come. Every comparison with the clock goes through here, to find `wake_at`."""
        if now < moment:
            self._next_moment = min(self._next_moment, moment)
        return now >= moment

    def _heads(self, model: str | None = None) -> list[Ticket]:
        """Returns the first ticket of each lane that may start, by rule 7."""
        return [ticket for ticket in self.waiting.heads(model) if ticket.interactive or not self.is_held]

    def _rival(self, now: float) -> Ticket | None:
        """Returns the waiter whose model loads next, by rule 5."""
        candidates = [ticket for ticket in self._heads() if self._may_be_loaded(ticket.model, now)]
        if not candidates:
            return None
        rival, review_at = self.turns.next_among(candidates, self.rules, now)
        self._reached(review_at, now)
        return rival

    def _may_be_loaded(self, model: str, now: float) -> bool:
        failure = self.failures.get(model)
        return model not in self.residents and (not failure or self._reached(failure.retry_at, now))

    def _in_transition(self) -> Resident | None:
        return next((resident for resident in self.residents.values() if resident.phase is not Phase.LOADED), None)

    def _is_unloading(self) -> bool:
        return any(resident.phase is Phase.UNLOADING for resident in self.residents.values())

    def _has_room(self, model: str) -> bool:
        """Tells whether the model could load with nothing evicted. Until its size is known, only the count matters."""
        if model not in self._clearances:
            return len(self.residents) < self.rules.models_max
        clearance, _ = self._clearances[model]
        return self.has_room_for(clearance)

    def _victim(self, rival: Ticket, now: float) -> Resident | None:
        """Returns the model to evict for the rival, if one must go and rule 4 lets it."""
        if self._has_room(rival.model) or self._in_transition():
            return None
        residents = self.residents.values()
        allowed = (r for r in residents if rival.interactive or not self._in_interactive_use(r, rival, now))
        return min(allowed, key=eviction_order, default=None)

    def _in_interactive_use(self, resident: Resident, rival: Ticket, now: float) -> bool:
        if any(ticket.interactive for ticket in (*resident.leases, *self.waiting.heads(resident.model))):
            return True
        return not self._reached(min(resident.interactive_until, rival.arrived + self.rules.patience), now)

    def _turn_ends_at(self, resident: Resident, rival: Ticket) -> float:
        """Returns when the resident's turn is over: when the rival, or another of its priority, has waited enough."""
        equals = (
            ticket
            for ticket in self._heads()
            if ticket.priority is rival.priority and ticket.model not in self.residents
        )
        return min(self.turns.ends_at(resident, ticket, self.rules) for ticket in (rival, *equals))

    def _must_give_way(self, ticket: Ticket, resident: Resident, rival: Ticket, now: float) -> bool:
        """Tells whether a ticket for the resident must let the rival go first, by rules 4 to 6."""
        if ticket.interactive != rival.interactive:
            return rival.interactive
        if ticket.arrived <= max(rival.arrived, resident.since):
            return False
        ends_at = self._turn_ends_at(resident, rival)
        return self._reached(ends_at, now) and not self.turns.slips_in(ticket, resident, ends_at, now)

    def _next_for(self, resident: Resident, rival: Ticket | None, now: float) -> Ticket | None:
        """Returns the ticket whose turn it is, whether or not a shared cache has room for it."""
        kept_out: Ticket | None = None
        for ticket in self._heads(resident.model):
            if not resident.has_served and ticket.arrived <= resident.since:  # rule 3
                return ticket
            if resident.retiring or (rival and self._must_give_way(ticket, resident, rival, now)):
                continue
            if (kept_out and ticket.needs_slot) or not has_slot_for(ticket, resident, self.rules, now):
                continue
            if not resident.cache or resident.cache.has_room_for(ticket):
                return ticket
            kept_out = ticket  # rule 8
        return kept_out


def eviction_order(resident: Resident) -> tuple[bool, bool, float]:
    """Sorts idle models before busy ones, and retiring ones before the rest. Then the oldest goes first.

    An idle model's age counts from its last use. A busy one's counts from its load, so the choice holds as it drains.
    """
    is_busy = bool(resident.leases)
    is_staying = not resident.retiring
    return is_busy, is_staying, resident.since if is_busy else resident.last_used
