"""Decides which models one host holds, and which request goes next.

The rules, strongest first:

1. No device is charged beyond its room, no server exceeds `models_max`, and none goes while it has a lease.
2. Nothing is evicted or loaded without a fresh clearance from the guard, and all who must go for a load go at once.
3. A model that is loaded for a request serves that request.
4. Interactive goes before background, and background never evicts a model that is in interactive use.
5. A *rival* is a waiter whose model loads next, and planner.py finds its *victims*, on any server. Once a victim's turn
   is over, it admits only requests that came before the rival, or before its own load ended. turns.py times the turns.
6. Until then the resident model keeps serving, and is held for a next request that is likely to come.
7. While background work is held, it neither starts nor causes a swap. Out of their hours, batch lines go back too.
8. Where slots share a cache, nothing that needs a slot passes a request that waits for room in it.
9. An idle server may load a model on a guess, by guesser.py. That gives way at once to any request.
10. A very long answer steps aside for a person who is overdue, by long_answers.py.
11. A kept model is loaded unasked, before any other, and is never evicted.
12. A closed server refuses every request, and lets its models go as they drain.
13. A model that is out for maintenance is never loaded unasked, which overrides rules 9 and 11.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import inf

from llamasup.config.schema import Priority
from llamasup.config.units import show_duration
from llamasup.errors import Code
from llamasup.policy import board, turns
from llamasup.policy.cuts import Cut
from llamasup.policy.demand import AnswerLengths, Basis
from llamasup.policy.guesser import Guesser
from llamasup.policy.long_answers import in_the_way_of
from llamasup.policy.planner import Swap, rival_of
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
    Seat,
    Server,
    SwapRules,
    Unload,
    Vet,
    WatchSlots,
)
from llamasup.policy.waiting import Ticket, why_not_swapped, why_queue_is_full

CLEARANCE_LIFETIME = 5.0
LONGEST_BACKOFF = 60.0

# These stay for programs that were written against earlier releases.
LONGEST_GRACE = 3.0
GRACE_SHARE = 0.25
GRACE_SHARE_UNCONTESTED = 0.02
BATCH_TURN = turns.BATCH_TURN
LONGEST_HELD_BACKOFF = board.LONGEST_HELD_BACKOFF


class Scheduler(Guesser):
    """Each `on_…` method takes one event and returns what to do. Call `on_tick` at `wake_at`.

    It starts with one server, which has the given rules and every model. `on_seats` adds others, and gives them models.
    """

    def __init__(self, rules: SwapRules) -> None:
        super().__init__(rules)
        self.wake_at = inf
        self._denials: dict[str, int] = {}  # of each kept model, in a row
        self._leases: dict[Ticket, Resident] = {}
        self._answer_lengths: defaultdict[str, AnswerLengths] = defaultdict(AnswerLengths)

    @property
    def rules(self) -> SwapRules:
        """Holds the first server's rules."""
        return self.servers[0].rules

    @rules.setter
    def rules(self, rules: SwapRules) -> None:
        self.servers[0].rules = rules

    @property
    def is_held(self) -> bool:
        return self.servers[0].is_held

    @property
    def next_up(self) -> str | None:
        return self.servers[0].next_up

    def on_seats(self, server: Server, seats: Mapping[str, Seat], now: float) -> list[Action]:
        """Replaces a server's models. A removed model keeps its seat while it is resident or has waiting requests."""
        if server not in self.servers:
            self.servers.append(server)
        for model in [model for model, seat in self._seats.items() if seat.server is server]:
            self._returns.pop(model, None)
            if model not in self.residents and not self.waiting.heads(model):
                del self._seats[model]
        self._seats.update(seats)
        for model, seat in seats.items():
            if seat.is_kept:
                self._expect_back(model, now)
        return self._decide(now)

    def on_reloaded(self, server: Server) -> None:
        """Forgets the failures and the unloads by hand of a server's models. `on_seats` must follow."""
        server.may_guess = True
        for model, seat in self._seats.items():
            if seat.server is server:
                self.failures.pop(model, None)
                self._denials.pop(model, None)
                self._sent_away.discard(model)

    def on_files_changed(self, server: Server) -> None:
        """Lets a server guess again, unless an admin has unloaded one of its models. `on_seats` must follow."""
        if not any(self.seat_of(model).server is server for model in self._sent_away):
            server.may_guess = True

    def on_closed(self, server: Server, reason: Reason | None, now: float) -> list[Action]:
        """Closes a server (rule 12), or with no reason opens it again."""
        server.closed = reason
        server.may_guess = True
        if not reason:
            return self._decide(now)
        for resident in self.residents_of(server):
            resident.retiring = reason
        wanted = {head.model for head in self.waiting.heads() if self.seat_of(head.model).server is server}
        refused = [action for model in sorted(wanted) for action in self._refuse_all(model, reason)]
        return [*refused, *self._decide(now)]

    def on_left(self, server: Server, now: float) -> list[Action]:
        """Forgets a closed server, whose processes have all ended."""
        for model in [model for model, seat in self._seats.items() if seat.server is server]:
            if not self.waiting.heads(model):
                del self._seats[model]
            self._vetting.discard(model)
            self._sent_away.discard(model)
            for table in (self.residents, self.failures, self.expected, self._returns, self._denials):
                table.pop(model, None)
        self.servers.remove(server)
        self._clearances.clear()
        return self._decide(now)

    def on_request(self, ticket: Ticket, now: float) -> list[Action]:
        """Queues a request. One that can start at once does so even if the queue is full."""
        server = self.seat_of(ticket.model).server
        refusal = server.closed or self.backing_off(ticket.model, now)
        if refusal:
            return [Refuse(ticket, refusal)]
        is_in_a_loop = ticket.is_resumed or (_is_a_turn(ticket) and self.turns.habits.on_request(ticket))
        self.waiting.add(ticket, is_question=ticket.interactive and not is_in_a_loop)
        server.may_guess = True
        self._sent_away.discard(ticket.model)
        actions = self._decide(now)
        if ticket not in self.waiting:
            return actions
        refusal = why_queue_is_full(self.count_waiting(server) - 1, server.rules.queue_limit, ticket.priority)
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
        if self._can_ever_fit(model):
            return self._decide(now)
        del self._clearances[model]
        text = f"{model} has no room on one of its devices, even with every model gone that may be evicted."
        return self.on_denied(model, Reason(Code.VRAM_BUSY, text), now)

    def on_denied(self, model: str, reason: Reason, now: float) -> list[Action]:
        """Refuses all who wait for a model that cannot be loaded."""
        self._vetting.discard(model)
        self.seat_of(model).server.may_guess = False
        if model in self._returns:
            self._denials[model] = self._denials.get(model, 0) + 1
            self._expect_back(model, now + backoff_seconds(self._denials[model], 1, LONGEST_BACKOFF))
        return [*self._refuse_all(model, reason), *self._decide(now)]

    def on_loaded(self, model: str, slots: int, now: float, shared_cache: CacheSize | None = None) -> list[Action]:
        resident = self.residents[model]
        if shared_cache:
            resident.cache = SharedCache(shared_cache, self._answer_lengths[model])
        self._denials.pop(model, None)
        resident.phase = Phase.LOADED
        resident.slots = slots
        resident.load_seconds = now - resident.since
        if not resident.was_held_while_loading:
            self.turns.timings.of[model].on_load(resident.load_seconds)
        resident.since = now
        resident.last_used = now
        return self._decide(now)

    def on_measured(self, model: str, size: Clearance, now: float) -> list[Action]:
        """Corrects what a resident model is charged."""
        self.residents[model].need_bytes = size.need_bytes
        self.residents[model].charges = size.need.charges
        return self._decide(now)

    def on_failed(self, model: str, reason: Reason, now: float) -> list[Action]:
        """Unloads a failed model. If its load failed its waiters are refused; if it died they wait for a new load."""
        resident = self.residents[model]
        if resident.phase is Phase.UNLOADING:
            return []
        count = self.failures[model].count + 1 if model in self.failures else 1
        self.failures[model] = Failure(count, now + backoff_seconds(count - 1, 1, LONGEST_BACKOFF), reason)
        self.seat_of(model).server.may_guess = False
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
        if model in self._returns:
            self._expect_back(model, now)
        return self._decide(now)

    def on_retire(self, model: str, reason: Reason, now: float) -> list[Action]:
        """Unloads the model once it has drained, and forgets its past. Whoever waits for it gets a fresh load."""
        self.failures.pop(model, None)
        self._clearances.pop(model, None)
        self._answer_lengths.pop(model, None)
        self.turns.habits.forget(model)
        if reason.code == Why.UNLOAD:  # an admin wants the memory, so nothing loads until someone asks
            self.seat_of(model).server.may_guess = False
            self._sent_away.add(model)
        resident = self.residents.get(model)
        # An admin's unload can be called off, so it must not replace an earlier reason for retiring.
        if resident and not (resident.retiring and reason.code == Why.UNLOAD):
            resident.retiring = reason
        return self._decide(now)

    def on_unload_called_off(self, model: str, now: float) -> list[Action]:
        """Lets a model stay that an admin had sent away, unless it has begun to go, or must go anyway."""
        resident = self.residents.get(model)
        self._sent_away.discard(model)
        if resident and resident.retiring and resident.retiring.code == Why.UNLOAD:
            resident.retiring = None
        return self._decide(now)

    def on_hold(self, is_held: bool, now: float, server: Server | None = None) -> list[Action]:
        server = server or self.servers[0]
        server.is_held = is_held
        for resident in self.residents_of(server):
            resident.was_held_while_loading |= is_held and server.rules.makes_way and resident.phase is Phase.LOADING
        return self._decide(now)

    def on_batches_held(self, are_held: bool, now: float) -> list[Action]:
        self.are_batches_held = are_held
        return self._decide(now)

    def on_tick(self, now: float) -> list[Action]:
        return self._decide(now)

    def _decide(self, now: float) -> list[Action]:
        """Returns all that can be done now, and sets `wake_at` and each server's `next_up`. Every event ends here.

        1. Find the rivals, and the models that each would evict.
        2. Admit waiters to each loaded model, and put back the work that must make way for them.
        3. Unload what is retired, idle or no longer wanted.
        4. Take the next step towards each rival's load, and on an idle server towards a guess.
        """
        self._next_moment = inf
        actions = self._refuse_forbidden_swaps(now) if self._is_a_load_wanted() else []
        swaps = self._swaps(now)
        for resident in self.residents.values():
            rival = rival_of(resident, swaps) if swaps else None
            if resident.phase is Phase.LOADED:
                actions += self._admit(resident, rival, now)
                actions += self._put_back(resident, rival)
                actions += self._put_aside(resident, rival, now)
            reason = self._reason_to_let_go(resident, swaps, now)
            if reason:
                actions.append(self._unload(resident, reason, now))
        if actions and swaps:
            swaps = self._swaps(now)
        for swap in swaps:
            actions += self._make_way(swap, now)
        for server in self.servers:
            server.next_up = self._next_up_on(server, swaps) if swaps else None
            guess = self._plan_a_guess(server, swaps, now)
            if guess:
                actions += self._step_towards(guess.model, guess.victims, now, is_guess=True)
        self.wake_at = self._next_moment
        return actions

    def _refuse_forbidden_swaps(self, now: float) -> list[Action]:
        """Refuses those who may cause no swap, if their model could load only by one, or ahead of another's."""
        actions: list[Action] = []
        while ticket := next((head for head in self._heads() if self._needs_a_forbidden_swap(head, now)), None):
            self.waiting.remove(ticket)
            actions.append(Refuse(ticket, why_not_swapped(ticket.model)))
        return actions

    def _needs_a_forbidden_swap(self, ticket: Ticket, now: float) -> bool:
        if ticket.may_swap or ticket.model in self.residents:
            return False
        wanted = {head.model for head in self._heads() if head.may_swap and head.model not in self.residents}
        if ticket.model in wanted:
            return False
        return self._victims_for(ticket, [], now) != [] or any(
            self._cannot_load_together(each, ticket.model) for each in wanted
        )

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
        rules = self.rules_of(resident.model)
        yielding = must_free_tokens(resident, waiter if waiter and waiter.interactive else None, rules)
        resident.put_back.update(yielding)
        return [*map(Count, uncounted), *(PutBack(ticket, Cut.CACHE_FULL) for ticket in yielding)]

    def _put_back(self, resident: Resident, rival: Ticket | None) -> list[Action]:
        server = self.seat_of(resident.model).server
        if server.closed:
            tickets = [t for t in resident.interruptible if not t.interactive and (t.is_batch or t.can_restart)]
        elif server.rules.makes_way:
            is_leaving = bool(resident.retiring or (rival and rival.interactive))
            tickets = must_be_put_back(resident, self.waiting.interactive_for(resident.model), is_leaving=is_leaving)
        else:
            tickets = []
        if self.are_batches_held:
            out_of_hours = filter(self._is_out_of_hours, resident.interruptible)
            tickets += [ticket for ticket in out_of_hours if ticket not in tickets]
        resident.put_back.update(tickets)
        return [PutBack(ticket) for ticket in tickets]

    def _put_aside(self, resident: Resident, rival: Ticket | None, now: float) -> list[Action]:
        """Ends the long answers that keep a person from the card, or from a slot, by rule 10."""
        if not (self.waiting and resident.leases):
            return []
        waiter = rival or next((head for head in self._heads(resident.model) if self.waiting.is_question(head)), None)
        if not waiter or not self.waiting.is_question(waiter) or (resident.retiring and not rival):
            return []
        tickets, due_at = in_the_way_of(waiter, resident, self.turns, self.rules_of(waiter.model))
        if not self._reached(due_at, now):
            return []
        resident.put_back.update(tickets)
        return [PutBack(ticket, Cut.OVERDUE) for ticket in tickets]

    def _reason_to_let_go(self, resident: Resident, swaps: Sequence[Swap], now: float) -> Reason | None:
        """Says why the model should be unloaded now, for any reason but a swap."""
        if resident.phase is Phase.UNLOADING or resident.leases:  # rule 1
            return None
        if resident.phase is Phase.LOADING:
            return self._reason_to_call_off(resident, swaps)
        if resident.retiring:
            return resident.retiring
        rules = self.rules_of(resident.model)
        if not rules.idle_unload or resident.model == rules.idle_load or self._stays(resident):
            return None
        is_wanted = not all(map(self._is_out_of_hours, self.waiting.heads(resident.model)))
        if is_wanted or not self._reached(resident.last_used + rules.idle_unload, now):
            return None
        return Reason(Why.IDLE, f"idle for {show_duration(rules.idle_unload)}")

    def _reason_to_call_off(self, resident: Resident, swaps: Sequence[Swap]) -> Reason | None:
        for swap in swaps:
            holds_it_up = resident.is_guess and self._cannot_load_together(resident.model, swap.rival.model)
            if (holds_it_up or resident in (swap.victims or ())) and not self._is_load_wanted(resident, swap.rival):
                rival_name = self.name_of(swap.rival.model, resident.model)
                return Reason(Why.ABANDONED, f"its load was called off to make room for {rival_name}")
        return None if self.waiting.heads(resident.model) else resident.retiring

    def _next_up_on(self, server: Server, swaps: Sequence[Swap]) -> str | None:
        own = (swap for swap in swaps if self.seat_of(swap.rival.model).server is server)
        due = (swap for swap in own if any(victim.phase is not Phase.LOADING for victim in swap.victims or ()))
        return next((swap.rival.model for swap in due), None)

    def _make_way(self, swap: Swap, now: float) -> list[Action]:
        """Takes the next step towards a rival's load, once all the models in its way are idle and no longer held."""
        rival = swap.rival
        if swap.changing or swap.behind:
            return []
        # No eviction makes room now. If none ever could, the guard is asked, so that the waiters are refused.
        if swap.victims is None:
            return [] if self._can_ever_fit(rival.model) else self._vet(rival.model)
        if any(victim.leases or self._is_held_for_a_turn(victim, rival, now) for victim in swap.victims):
            return []
        return self._step_towards(rival.model, swap.victims, now)

    def _step_towards(
        self, model: str, victims: Sequence[Resident], now: float, *, is_guess: bool = False
    ) -> list[Action]:
        """Asks for a clearance (rule 2), evicts the victims, or loads the model."""
        clearance, cleared_at = self._clearances.get(model, (None, 0))
        if not clearance or now - cleared_at > CLEARANCE_LIFETIME:
            return self._vet(model)
        if victims:
            return [self._unload(each, self._why_evicted(each, model, is_guess=is_guess), now) for each in victims]
        server = self.seat_of(model).server
        self._clearances.clear()
        self.residents[model] = Resident(
            model,
            now,
            clearance.need_bytes,
            charges=clearance.need.charges,
            is_guess=is_guess,
            was_held_while_loading=server.is_held and server.rules.makes_way,
        )
        return [Load(model)]

    def _why_evicted(self, victim: Resident, model: str, *, is_guess: bool) -> Reason:
        name = self.name_of(model, victim.model)
        if is_guess:
            return Reason(Why.GUESS, f"{name} is likelier to be wanted next")
        return Reason(Why.SWAP, f"making room for {name}")

    def _vet(self, model: str) -> list[Action]:
        already_asked = model in self._vetting
        self._vetting.add(model)
        return [] if already_asked else [Vet(model)]

    def _expect_back(self, model: str, moment: float) -> None:
        self._returns[model] = Ticket(model, Priority.INTERACTIVE, moment, needs_slot=False)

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
    """Tells whether the request is a turn of a conversation. A batch line has no next, and tokenizing is none.

    A client that may cause no swap is not expected back either, or a guess would cause one for it.
    """
    return ticket.needs_slot and not ticket.is_batch and ticket.may_swap
