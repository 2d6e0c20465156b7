"""Decides which models one server holds, and which request goes next.

The rules, strongest first:

1. Never more than `models_max` models are resident, and none is unloaded while it has a lease.
2. Nothing is evicted or loaded without a fresh clearance from the memory guard.
3. A model that is loaded for a request serves that request.
4. Interactive goes before background, and background never evicts a model that is in interactive use.
5. The *rival* is the waiter whose model loads next. Once the turn of the model in its way is over, that admits only
   requests that came before the rival, or before its own load ended. turns.py has the rules for turns.
6. Until then the resident model keeps serving, and is held for a next request that is likely to come.
7. While background work is held, it neither starts nor causes a swap.
8. Where slots share a cache, nothing that needs a slot passes a request that waits for room in it.
9. An idle server may load a model on a guess, by guesses.py. That gives way at once to any request.
10. A very long answer steps aside for a person who is overdue, by long_answers.py.
"""

from collections import defaultdict
from math import inf

from llamasup.config.units import show_duration
from llamasup.policy import board, turns
from llamasup.policy.board import Board, eviction_order
from llamasup.policy.cuts import Cut
from llamasup.policy.demand import AnswerLengths, Basis
from llamasup.policy.guesses import guess_for
from llamasup.policy.long_answers import in_the_way_of
from llamasup.policy.reason import Reason, Why, backoff_seconds
from llamasup.policy.shared_cache import CacheSize, SharedCache
from llamasup.policy.slots import must_be_put_back, must_free_tokens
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
from llamasup.policy.waiting import Ticket, why_queue_is_full

CLEARANCE_LIFETIME = 5.0
LONGEST_BACKOFF = 60.0

# These stay for programs that were written against earlier releases.
LONGEST_GRACE = 3.0
GRACE_SHARE = 0.25
GRACE_SHARE_UNCONTESTED = 0.02
BATCH_TURN = turns.BATCH_TURN
LONGEST_HELD_BACKOFF = board.LONGEST_HELD_BACKOFF


class Scheduler(Board):
    """Each `on_…` method takes one event and returns what to do. Call `on_tick` at `wake_at`."""

    def __init__(self, rules: SwapRules) -> None:
        super().__init__(rules)
        self.wake_at = inf
        self.next_up: str | None = None  # the model that loads as soon as the one in its way is gone
        self.may_guess = True  # which a failed load or an unload by hand suspends until the next request
        self._leases: dict[Ticket, Resident] = {}
        self._answer_lengths: defaultdict[str, AnswerLengths] = defaultdict(AnswerLengths)

    def on_request(self, ticket: Ticket, now: float) -> list[Action]:
        """Queues a request. One that can start at once does so even if the queue is full."""
        refusal = self.backing_off(ticket.model, now)
        if refusal:
            return [Refuse(ticket, refusal)]
        is_in_a_loop = ticket.is_resumed or (_is_a_turn(ticket) and self.turns.habits.on_request(ticket))
        self.waiting.add(ticket, is_question=ticket.interactive and not is_in_a_loop)
        self.may_guess = True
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
        self,
        ticket: Ticket,
        now: float,
        *,
        answered: bool = False,
        answer_tokens: int | None = None,
        calls_a_tool: bool = False,
    ) -> list[Action]:
        """Ends a lease. The model may go on working on a request that was not answered."""
        resident = self._leases.pop(ticket)
        granted_at = resident.leases.pop(ticket)
        if answered and ticket.needs_slot:
            self.turns.timings.of[ticket.model].on_answer(now - granted_at)
        if answered and _is_a_turn(ticket):
            self.turns.habits.on_answer(ticket, now, calls_a_tool=calls_a_tool)
        resident.put_back.discard(ticket)
        resident.staying.discard(ticket)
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

    def on_stays(self, ticket: Ticket, now: float) -> list[Action]:
        """Takes note that a request cannot be put back after all, as when it has begun a tool call."""
        resident = self._leases[ticket]
        resident.put_back.discard(ticket)
        resident.staying.add(ticket)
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
        self.may_guess = False
        return [*self._refuse_all(model, reason), *self._decide(now)]

    def on_loaded(self, model: str, slots: int, now: float, shared_cache: CacheSize | None = None) -> list[Action]:
        resident = self.residents[model]
        if shared_cache:
            resident.cache = SharedCache(shared_cache, self._answer_lengths[model])
        resident.phase = Phase.LOADED
        resident.slots = slots
        resident.load_seconds = now - resident.since
        if not resident.was_held_while_loading:
            self.turns.timings.of[model].on_load(resident.load_seconds)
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
        self.may_guess = False
        refusal = self.backing_off(model, now)
        if not refusal and resident.phase is Phase.LOADING:
            refusal = reason
        refused = self._refuse_all(model, refusal) if refusal else []
        return [*refused, self._unload(resident, reason, None), *self._decide(now)]

    def on_unloaded(self, model: str, now: float) -> list[Action]:
        resident = self.residents.pop(model)
        if resident.unloading_since is not None:
            self.turns.timings.of[model].on_unload(now - resident.unloading_since)
        self._clearances.clear()  # memory comes back late, so the guard must look again
        return self._decide(now)

    def on_retire(self, model: str, reason: Reason, now: float) -> list[Action]:
        """Unloads the model once it has drained, and forgets its past. Whoever waits for it gets a fresh load."""
        self.failures.pop(model, None)
        self._clearances.pop(model, None)
        self._answer_lengths.pop(model, None)
        self.turns.habits.forget(model)
        if reason.code == Why.UNLOAD:  # an admin wants the memory, so nothing loads until someone asks
            self.may_guess = False
        if model in self.residents:
            self.residents[model].retiring = reason
        return self._decide(now)

    def on_hold(self, is_held: bool, now: float) -> list[Action]:
        self.is_held = is_held
        for resident in self.residents.values():
            resident.was_held_while_loading |= is_held and self.rules.makes_way and resident.phase is Phase.LOADING
        return self._decide(now)

    def on_tick(self, now: float) -> list[Action]:
        return self._decide(now)

    def _decide(self, now: float) -> list[Action]:
        """Returns all that can be done now, and sets `wake_at` and `next_up`. Every event ends here.

        1. Find the rival, and the model that it would evict.
        2. Admit waiters to each loaded model, and put back the work that must make way for them.
        3. Unload what is retired, idle or no longer wanted.
        4. If no model is loading or unloading, take the next step towards the rival's load, or towards a guess.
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
                actions += self._put_aside(resident, evicted_by, now)
            reason = self._reason_to_let_go(resident, rival, now)
            if reason:
                actions.append(self._unload(resident, reason, now))
        if rival and not self._in_transition():
            actions += self._make_way(rival, now)
        elif not self.waiting and not self._leases and not self._in_transition():
            actions += self._load_ahead(now)
        is_next = rival and rival.model not in self.residents and (victim or self._is_unloading())
        self.next_up = rival.model if rival and is_next else None
        self.wake_at = self._next_moment
        return actions

    def _admit(self, resident: Resident, rival: Ticket | None, now: float) -> list[Action]:
        """Grants a lease to each waiter whose turn it is, until one does not fit the shared cache."""
        actions: list[Action] = []
        cache = resident.cache
        while ticket := self._next_for(resident, rival, now):
            if cache and not cache.has_room_for(ticket):
                return actions + self._free_tokens(resident, cache, ticket)
            resident.serves_a_loop = not self.waiting.is_question(ticket)
            self.waiting.remove(ticket)
            self._leases[ticket] = resident
            resident.leases[ticket] = now
            resident.has_served = True
            if cache:
                cache.on_granted(ticket)
            actions.append(Grant(ticket))
        if cache and len(resident.leases) > 1 and cache.reserved_tokens > cache.size.tokens:
            actions += self._free_tokens(resident, cache, None)
        return actions

    def _free_tokens(self, resident: Resident, cache: SharedCache, waiter: Ticket | None) -> list[Action]:
        """Has the prompts counted that are charged at a bound, and puts back the work that must make room."""
        uncounted = cache.start_counting(waiter)
        yielding = must_free_tokens(resident, waiter if waiter and waiter.interactive else None, self.rules)
        resident.put_back.update(yielding)
        return [*map(Count, uncounted), *(PutBack(ticket, Cut.CACHE_FULL) for ticket in yielding)]

    def _put_back(self, resident: Resident, rival: Ticket | None) -> list[Action]:
        if not self.rules.makes_way:
            return []
        is_leaving = bool(resident.retiring or (rival and rival.interactive))
        tickets = must_be_put_back(resident, self.waiting.interactive_for(resident.model), is_leaving=is_leaving)
        resident.put_back.update(tickets)
        return [PutBack(ticket) for ticket in tickets]

    def _put_aside(self, resident: Resident, rival: Ticket | None, now: float) -> list[Action]:
        """Ends the long answers that keep a person from the card, or from a slot, by rule 10."""
        if not (self.waiting and resident.leases):
            return []
        waiter = rival or next((head for head in self._heads(resident.model) if self.waiting.is_question(head)), None)
        if not waiter or not self.waiting.is_question(waiter) or (resident.retiring and not rival):
            return []
        tickets, due_at = in_the_way_of(waiter, resident, self.turns, self.rules)
        if not self._reached(due_at, now):
            return []
        resident.put_back.update(tickets)
        return [PutBack(ticket, Cut.OVERDUE) for ticket in tickets]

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
        if is_loading and rival and (resident.is_guess or not self._has_room(rival.model)):
            return Reason(Why.ABANDONED, f"its load was called off to make room for {rival.model}")
        if is_loading:
            return resident.retiring
        idle_unload = self.rules.idle_unload
        if (
            idle_unload
            and resident.model != self.rules.idle_load
            and self._reached(resident.last_used + idle_unload, now)
        ):
            return Reason(Why.IDLE, f"idle for {show_duration(idle_unload)}")
        return None

    def _is_outranked(self, resident: Resident, rival: Ticket | None) -> bool:
        """Tells whether a load that only batch lines wait for should give way to an interactive request."""
        only_batches = all(ticket.is_batch for ticket in self.waiting.heads(resident.model))
        return self.rules.makes_way and only_batches and bool(rival and rival.interactive)

    def _make_way(self, rival: Ticket, now: float) -> list[Action]:
        """Takes the next step towards the rival's load, once the model in its way is idle and no longer held."""
        victim = self._victim(rival, now)
        if not self._has_room(rival.model) and (
            not victim or victim.leases or self._is_held_for_a_turn(victim, rival, now)
        ):
            return []
        return self._step_towards(rival.model, victim, now)

    def _load_ahead(self, now: float) -> list[Action]:
        """Takes the next step towards the model that is likely to be wanted next, by rule 9."""
        if not self.may_guess or self.is_held:
            return []
        is_full = len(self.residents) >= self.rules.models_max
        first_to_go = min(self.residents.values(), key=eviction_order, default=None)
        guess = guess_for(self.turns, self.residents, first_to_go if is_full else None, self.rules.idle_load, now)
        if guess.model and not is_full and not self._has_room(guess.model):
            guess = guess_for(self.turns, self.residents, first_to_go, self.rules.idle_load, now)
        self._reached(guess.review_at, now)
        if not guess.model or guess.model in self.failures:
            return []
        return self._step_towards(guess.model, None if self._has_room(guess.model) else first_to_go, now, is_guess=True)

    def _step_towards(self, model: str, victim: Resident | None, now: float, *, is_guess: bool = False) -> list[Action]:
        """Asks for a clearance (rule 2), evicts the victim, or loads the model."""
        clearance, cleared_at = self._clearances.get(model, (None, 0))
        if not clearance or now - cleared_at > CLEARANCE_LIFETIME:
            already_asked = model in self._vetting
            self._vetting.add(model)
            return [] if already_asked else [Vet(model)]
        if victim and is_guess:
            return [self._unload(victim, Reason(Why.GUESS, f"{model} is likelier to be wanted next"), now)]
        if victim:
            return [self._unload(victim, Reason(Why.SWAP, f"making room for {model}"), now)]
        self._clearances.clear()
        self.residents[model] = Resident(
            model,
            now,
            clearance.need_bytes,
            is_off_device=clearance.is_off_device,
            is_guess=is_guess,
            was_held_while_loading=self.is_held and self.rules.makes_way,
        )
        return [Load(model)]

    def _is_held_for_a_turn(self, victim: Resident, rival: Ticket, now: float) -> bool:
        """Tells whether an idle model still stays for a next request, by rule 6."""
        if not victim.has_served:
            return False
        return not self._reached(self.turns.held_until(victim, rival, self._turn_ends_at(victim, rival)), now)

    def _unload(self, resident: Resident, reason: Reason, now: float | None) -> Action:
        """Begins an unload. Without `now` it is not timed, since a failed model goes faster than a well one."""
        resident.unloading_since = now if resident.phase is Phase.LOADED else None
        resident.phase = Phase.UNLOADING
        if reason.code == Why.IDLE:  # a guess would otherwise bring it straight back
            self.turns.habits.forget(resident.model)
        return Unload(resident.model, reason)

    def _refuse_all(self, model: str, reason: Reason) -> list[Action]:
        return [Refuse(ticket, reason) for ticket in self.waiting.take_all(model)]


def _is_a_turn(ticket: Ticket) -> bool:
    """Tells whether the request is a turn of a conversation. A batch line has no next, and tokenizing is none."""
    return ticket.needs_slot and not ticket.is_batch
