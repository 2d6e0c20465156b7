"""Decides which models one server holds, and which request goes next.

The rules, strongest first:

1. Never more than `models_max` models are resident, and none is unloaded while it has a lease.
2. Nothing is evicted or loaded without a fresh clearance from the memory guard.
3. A model that is loaded for a request serves that request.
4. Interactive goes before background, and background never evicts a model that is in interactive use.
5. The *rival* is the waiter whose model loads next: the first for the model that most interactive requests want, or the
   oldest once that has waited `max_wait`. From then on the model in its way admits only requests that came before the
   rival, or before its own load ended.
6. Until then the resident model keeps serving, and stays for a short grace after its last answer.
7. While background work is held, it neither starts nor causes a swap.
8. Where slots share a cache, nothing that needs a slot passes a request that waits for room in it.
"""

from collections import defaultdict
from dataclasses import replace
from math import inf

from llamasup.config.schema import Priority
from llamasup.config.units import show_duration
from llamasup.policy.demand import AnswerLengths, Basis
from llamasup.policy.reason import Reason, Why, backoff_seconds
from llamasup.policy.shared_cache import CacheSize, SharedCache
from llamasup.policy.slots import has_slot_for, must_be_put_back, must_free_tokens
from llamasup.policy.swap_state import (
    Action,
    Clearance,
    Count,
    Failure,
    Grant,
    Load,
    Phase,
    PutBack,
    Refuse,
    Resident,
    SwapRules,
    Unload,
    Vet,
    WatchSlots,
)
from llamasup.policy.waiting import Ticket, WaitingRoom, why_queue_is_full

CLEARANCE_LIFETIME = 5.0
LONGEST_GRACE = 3.0
# The grace as a share of the resident's load time. A rival that came after the last answer is probably the same
# client changing models, so no next turn is coming.
GRACE_SHARE = 0.25
GRACE_SHARE_UNCONTESTED = 0.02
BATCH_TURN = 10  # in load times: batches of different models spend at most a tenth of their time on swaps
LONGEST_BACKOFF = 60.0
LONGEST_HELD_BACKOFF = 5.0  # requests sit out a shorter one, and are refused during a longer one


class Scheduler:
    """Each `on_…` method takes one event and returns what to do. Call `on_tick` at `wake_at`."""

    def __init__(self, rules: SwapRules) -> None:
        self.rules = rules
        self.residents: dict[str, Resident] = {}
        self.waiting = WaitingRoom()
        self.failures: dict[str, Failure] = {}
        self.wake_at = inf
        self.is_held = False
        self.next_up: str | None = None  # the model that loads as soon as the one in its way is gone
        self._next_moment = inf  # the earliest that was compared with the clock and is still to come
        self._leases: dict[Ticket, Resident] = {}
        self._vetting: set[str] = set()
        self._clearances: dict[str, tuple[Clearance, float]] = {}
        self._answer_lengths: defaultdict[str, AnswerLengths] = defaultdict(AnswerLengths)

    def on_request(self, ticket: Ticket, now: float) -> list[Action]:
        """Queues a request. One that can start at once does so even if the queue is full."""
        refusal = self.backing_off(ticket.model, now)
        if refusal:
            return [Refuse(ticket, refusal)]
        self.waiting.add(ticket)
        actions = self._decide(now)
        if ticket not in self.waiting:
            return actions
        refusal = why_queue_is_full(len(self.waiting) - 1, self.rules.queue_limit, ticket.priority)
        if not refusal:
            return actions
        self.waiting.remove(ticket)
        return [*actions, Refuse(ticket, refusal), *self._decide(now)]

    def on_cancel(self, ticket: Ticket, now: float) -> list[Action]:
        self.waiting.remove(ticket)
        return self._decide(now)

    def on_release(
        self, ticket: Ticket, now: float, *, answered: bool = False, answer_tokens: int | None = None
    ) -> list[Action]:
        """Ends a lease. The model may go on working on a request that was not answered."""
        resident = self._leases.pop(ticket)
        del resident.leases[ticket]
        resident.put_back.discard(ticket)
        resident.last_used = now
        if ticket.interactive:
            resident.last_interactive = now
            resident.interactive_until = max(resident.interactive_until, now + ticket.linger)
        if answered and resident.phase is Phase.LOADED:
            self.failures.pop(ticket.model, None)
        if resident.cache and answered:
            resident.cache.on_answered(ticket, answer_tokens)
        elif resident.cache and ticket.demand and resident.phase is Phase.LOADED:
            resident.cache.on_abandoned(ticket, resident.slots)
            return [WatchSlots(ticket.model), *self._decide(now)]
        return self._decide(now)

    def on_counted(self, ticket: Ticket, tokens: int | None, now: float, *, is_exact: bool = False) -> list[Action]:
        """Takes the size of a prompt. One that could not be counted has no `tokens`, and stays charged at its bound."""
        assert ticket.demand
        ticket.demand.basis = Basis.EXACT if is_exact else Basis.ROUGH
        if tokens is not None:
            ticket.demand.prompt_tokens = tokens
        return self._decide(now)

    def on_written(self, ticket: Ticket, tokens: int, now: float) -> list[Action]:
        """Takes note of how far a stream has got, which may be further than was expected of it."""
        assert ticket.demand
        ticket.demand.written_tokens = tokens
        cache = self._leases[ticket].cache
        return self._decide(now) if cache and cache.reserved_tokens > cache.size.tokens else []

    def on_slots_seen(self, model: str, abandoned: int, now: float) -> list[Action]:
        """Takes note that the model still works on this many requests that nobody waits for."""
        cache = self.residents[model].cache
        if cache:
            cache.keep_abandoned(abandoned)
        return self._decide(now)

    def on_cleared(self, model: str, clearance: Clearance, now: float) -> list[Action]:
        self._vetting.discard(model)
        self._clearances[model] = clearance, now
        return self._decide(now)

    def on_denied(self, model: str, reason: Reason, now: float) -> list[Action]:
        """Refuses all who wait for a model that cannot be loaded."""
        self._vetting.discard(model)
        return [*self._refuse_all(model, reason), *self._decide(now)]

    def on_loaded(self, model: str, slots: int, now: float, shared_cache: CacheSize | None = None) -> list[Action]:
        resident = self.residents[model]
        if shared_cache:
            resident.cache = SharedCache(shared_cache, self._answer_lengths[model])
        resident.phase = Phase.LOADED
        resident.slots = slots
        resident.load_seconds = now - resident.since
        resident.since = now
        resident.last_used = now
        return self._decide(now)

    def on_failed(self, model: str, reason: Reason, now: float) -> list[Action]:
        """Unloads a failed model. If its load failed its waiters are refused; if it died they wait for a new load."""
        resident = self.residents[model]
        if resident.phase is Phase.UNLOADING:
            return []
        count = self.failures[model].count + 1 if model in self.failures else 1
        self.failures[model] = Failure(count, now + backoff_seconds(count - 1, 1, LONGEST_BACKOFF), reason)
        refusal = self.backing_off(model, now)
        if not refusal and resident.phase is Phase.LOADING:
            refusal = reason
        refused = self._refuse_all(model, refusal) if refusal else []
        return [*refused, self._unload(resident, reason), *self._decide(now)]

    def on_unloaded(self, model: str, now: float) -> list[Action]:
        del self.residents[model]
        self._clearances.clear()  # memory comes back late, so the guard must look again
        return self._decide(now)

    def on_retire(self, model: str, reason: Reason, now: float) -> list[Action]:
        """Unloads the model once it has drained, and forgets its past. Whoever waits for it gets a fresh load."""
        self.failures.pop(model, None)
        self._clearances.pop(model, None)
        self._answer_lengths.pop(model, None)
        if model in self.residents:
            self.residents[model].retiring = reason
        return self._decide(now)

    def on_hold(self, is_held: bool, now: float) -> list[Action]:
        self.is_held = is_held
        return self._decide(now)

    def on_tick(self, now: float) -> list[Action]:
        return self._decide(now)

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

    def why(self, ticket: Ticket, now: float) -> Reason:
        """Says why this ticket waits. Asking changes no decision."""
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

    def _decide(self, now: float) -> list[Action]:
        """Returns all that can be done now, and sets `wake_at` and `next_up`. Every event ends here.

        1. Find the rival, and the model that it would evict.
        2. Admit waiters to each loaded model, and put back the background work that is in their way.
        3. Unload what is retired, idle or no longer wanted.
        4. If no model is loading or unloading, take the next step towards the rival's load.
        """
        self._next_moment = inf
        actions: list[Action] = []
        rival = self._rival(now)
        victim = self._victim(rival, now) if rival else None
        for resident in self.residents.values():
            evicted_by = rival if resident is victim else None
            if resident.phase is Phase.LOADED:
                actions += self._admit(resident, evicted_by, now)
                actions += self._put_back(resident, evicted_by)
            reason = self._reason_to_let_go(resident, rival, now)
            if reason:
                actions.append(self._unload(resident, reason))
        if rival and not self._in_transition():
            actions += self._make_way(rival, now)
        is_next = rival and rival.model not in self.residents and (victim or self._is_unloading())
        self.next_up = rival.model if rival and is_next else None
        self.wake_at = self._next_moment
        return actions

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
        first = candidates[0]
        if len(candidates) == 1 or not first.interactive or self._reached(first.arrived + self.rules.max_wait, now):
            return first
        # Oldest first would let two groups of clients chase each other round the models for ever. This merges them.
        interactive = (ticket for ticket in candidates if ticket.interactive)
        return max(interactive, key=lambda ticket: self.waiting.interactive_for(ticket.model))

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
        return min(allowed, key=_eviction_order, default=None)

    def _in_interactive_use(self, resident: Resident, rival: Ticket, now: float) -> bool:
        if any(ticket.interactive for ticket in (*resident.leases, *self.waiting.heads(resident.model))):
            return True
        return not self._reached(min(resident.interactive_until, rival.arrived + self.rules.patience), now)

    def _is_overdue(self, rival: Ticket, resident: Resident, now: float) -> bool:
        """Tells whether the rival has waited so long that the resident's turn is over."""
        if rival.is_batch:
            turn = max(self.rules.max_wait, BATCH_TURN * resident.load_seconds)
            return self._reached(max(rival.arrived, resident.since) + turn, now)
        return self._reached(rival.arrived + self.rules.max_wait, now)

    def _must_give_way(self, ticket: Ticket, resident: Resident, rival: Ticket, now: float) -> bool:
        """Tells whether a ticket for the resident must let the rival go first, by rules 4 to 6."""
        if ticket.interactive != rival.interactive:
            return rival.interactive
        return ticket.arrived > max(rival.arrived, resident.since) and self._is_overdue(rival, resident, now)

    def _admit(self, resident: Resident, rival: Ticket | None, now: float) -> list[Action]:
        """Grants a lease to each waiter whose turn it is, until one does not fit the shared cache."""
        actions: list[Action] = []
        cache = resident.cache
        while ticket := self._next_for(resident, rival, now):
            if cache and not cache.has_room_for(ticket):
                return actions + self._free_tokens(resident, cache, ticket)
            self.waiting.remove(ticket)
            self._leases[ticket] = resident
            resident.leases[ticket] = None
            resident.has_served = True
            if cache:
                cache.on_granted(ticket)
            actions.append(Grant(ticket))
        if cache and len(resident.leases) > 1 and cache.reserved_tokens > cache.size.tokens:
            actions += self._free_tokens(resident, cache, None)
        return actions

    def _free_tokens(self, resident: Resident, cache: SharedCache, waiter: Ticket | None) -> list[Action]:
        """Has the prompts counted that are charged at a bound, and puts back background work that must make room."""
        uncounted = cache.start_counting(waiter)
        yielding = must_free_tokens(resident, waiter if waiter and waiter.interactive else None, self.rules)
        resident.put_back.update(yielding)
        return [*map(Count, uncounted), *map(PutBack, yielding)]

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

    def _put_back(self, resident: Resident, rival: Ticket | None) -> list[Action]:
        if not self.rules.makes_way:
            return []
        is_leaving = bool(resident.retiring or (rival and rival.interactive))
        tickets = must_be_put_back(resident, self.waiting.interactive_for(resident.model), is_leaving=is_leaving)
        resident.put_back.update(tickets)
        return [PutBack(ticket) for ticket in tickets]

    def _reason_to_let_go(self, resident: Resident, rival: Ticket | None, now: float) -> Reason | None:
        """Says why the model should be unloaded now, for any reason but a swap."""
        if resident.phase is Phase.UNLOADING or resident.leases:  # rule 1
            return None
        if resident.phase is Phase.LOADED and resident.retiring:
            return resident.retiring
        is_loading = resident.phase is Phase.LOADING
        is_outranked = is_loading and self._is_outranked(resident, rival)
        if self.waiting.heads(resident.model) and not is_outranked:
            return None
        if is_loading and rival and not self._has_room(rival.model):
            return Reason(Why.ABANDONED, f"its load was called off to make room for {rival.model}")
        if is_loading:
            return resident.retiring
        idle_unload = self.rules.idle_unload
        if idle_unload and self._reached(resident.last_used + idle_unload, now):
            return Reason(Why.IDLE, f"idle for {show_duration(idle_unload)}")
        return None

    def _is_outranked(self, resident: Resident, rival: Ticket | None) -> bool:
        """Tells whether a load that only batch lines wait for should give way to an interactive request."""
        only_batches = all(ticket.is_batch for ticket in self.waiting.heads(resident.model))
        return self.rules.makes_way and only_batches and bool(rival and rival.interactive)

    def _make_way(self, rival: Ticket, now: float) -> list[Action]:
        """Takes the next step towards the rival's load: a clearance (rule 2), an eviction, or the load itself."""
        model = rival.model
        victim = self._victim(rival, now)
        if not self._has_room(model) and (not victim or victim.leases or self._in_grace(victim, rival, now)):
            return []
        clearance, cleared_at = self._clearances.get(model, (None, 0))
        if not clearance or now - cleared_at > CLEARANCE_LIFETIME:
            already_asked = model in self._vetting
            self._vetting.add(model)
            return [] if already_asked else [Vet(model)]
        if victim:
            return [self._unload(victim, Reason(Why.SWAP, f"making room for {model}"))]
        self._clearances.clear()
        self.residents[model] = Resident(model, now, clearance.need_bytes, is_off_device=clearance.is_off_device)
        return [Load(model)]

    def _in_grace(self, victim: Resident, rival: Ticket, now: float) -> bool:
        """Tells whether an idle model still stays for a next turn, by rule 6."""
        last_answer = victim.last_interactive if rival.interactive else victim.last_used
        share = GRACE_SHARE if rival.arrived < last_answer else GRACE_SHARE_UNCONTESTED
        grace = min(LONGEST_GRACE, share * victim.load_seconds)
        return not self._reached(last_answer + grace, now) and not self._is_overdue(rival, victim, now)

    def _unload(self, resident: Resident, reason: Reason) -> Action:
        resident.phase = Phase.UNLOADING
        return Unload(resident.model, reason)

    def _refuse_all(self, model: str, reason: Reason) -> list[Action]:
        return [Refuse(ticket, reason) for ticket in self.waiting.take_all(model)]


def _eviction_order(resident: Resident) -> tuple[bool, bool, float]:
    """Sorts idle models before busy ones, and retiring ones before the rest. Then the oldest goes first.

    An idle model's age counts from its last use. A busy one's counts from its load, so the choice holds as it drains.
    """
    is_busy = bool(resident.leases)
    is_staying = not resident.retiring
    return is_busy, is_staying, resident.since if is_busy else resident.last_used
