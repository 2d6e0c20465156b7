"""Turns the scheduler's present state into actions: grants, put-backs, unloads and the steps of each load.

swaps.py has the events that change that state, and the rules whose numbers are named here.
"""

from collections.abc import Iterator, Sequence
from math import inf

from llamasup.config.units import show_duration
from llamasup.policy.cuts import Cut
from llamasup.policy.guesser import Guesser
from llamasup.policy.long_answers import in_the_way_of
from llamasup.policy.planner import Swap, rival_of
from llamasup.policy.reason import Reason, Why
from llamasup.policy.shared_cache import SharedCache
from llamasup.policy.slots import leases_to_free_tokens, must_be_put_back
from llamasup.policy.swap_state import (
    Action,
    Count,
    Grant,
    Load,
    Phase,
    PutBack,
    Refuse,
    Resident,
    Server,
    SwapRules,
    Unload,
    Vet,
)
from llamasup.policy.turns import retry_awaited_until
from llamasup.policy.waiting import Ticket, why_not_swapped

CLEARANCE_LIFETIME = 5.0


class Decider(Guesser):
    def __init__(self, rules: SwapRules) -> None:
        super().__init__(rules)
        self.wake_at = inf
        self._leases: dict[Ticket, Resident] = {}

    def _decide(self, now: float) -> list[Action]:
        """Returns all actions that can be taken now, and sets `wake_at` and each server's `next_up`.

        The event handlers of swaps.py call this after they have changed the state. An action can change which models a
        rival would evict, and so let in a request that was kept out. So `_decide_once` is repeated for as long as its
        actions may have changed a plan.
        """
        actions = self._decide_once(now)
        if not (actions and self._is_a_load_wanted()):
            return actions
        # With one resident, only a starving request can become the rival, once the last question has left the queue.
        may_change_a_plan = len(self.residents) > 1 or any(self._is_starving(head, now) for head in self._heads())
        return actions + self._decide(now) if may_change_a_plan else actions

    def _decide_once(self, now: float) -> list[Action]:
        """Makes one round of decisions, in these steps:

        1. Find the rivals, and the models that each would evict.
        2. Admit waiters to each loaded model, and put back the work that must make way for them.
        3. Unload the models that are retired, idle or no longer wanted.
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
                actions += self._put_aside(resident, swaps, now)
            reason = self._reason_to_let_go(resident, swaps, now)
            if reason:
                actions.append(self._unload(resident, reason, now))
        if actions and swaps:
            swaps = self._swaps(now)
        for swap in swaps:
            actions += self._make_way(swap, now)
        if self._denials:
            actions += self._vet_refused_kept_models(now)
        for server in self.servers:
            server.next_up = self._next_up_on(server, swaps) if swaps else None
            guess = self._plan_a_guess(server, swaps, now)
            if guess:
                actions += self._step_towards(guess.model, guess.victims, now, is_guess=True)
        self.wake_at = self._next_moment
        return actions

    def _refuse_forbidden_swaps(self, now: float) -> list[Action]:
        """Refuses each request without `may_swap` whose load would evict a model, or delay another request's load."""
        actions: list[Action] = []
        while ticket := next((head for head in self._heads() if self._needs_a_forbidden_swap(head, now)), None):
            self.waiting.remove(ticket)
            actions.append(Refuse(ticket, why_not_swapped(ticket.model)))
        return actions

    def _needs_a_forbidden_swap(self, ticket: Ticket, now: float) -> bool:
        if ticket.may_swap or ticket.model in self.residents:
            return False
        others = [head for head in self._heads() if head.may_swap and head.model not in self.residents]
        # The ticket may share a load that another request causes. But an interactive ticket must not give its priority
        # to a background request's load.
        if any(other.model == ticket.model and (other.interactive or not ticket.interactive) for other in others):
            return False
        victims = self._victims_for(ticket, [], now)
        if victims is None:  # no eviction would make room now
            return True
        if any(not self._is_an_earlier_run(victim, ticket.model) for victim in victims):
            return True
        other_models = {other.model for other in others} - {ticket.model}
        return any(self._cannot_load_together(model, ticket.model) for model in other_models)

    def _admit(self, resident: Resident, rival: Ticket | None, now: float) -> list[Action]:
        """Grants a lease to each waiter whose turn it is, until one does not fit the shared cache."""
        actions: list[Action] = []
        cache = resident.cache
        if resident.seconds_after_turn and not (rival and now >= self._turn_ends_at(resident, rival)):
            resident.seconds_after_turn = 0
        while ticket := self._next_for(resident, rival, now):
            if cache and not cache.has_room_for(ticket):
                return actions + self._free_tokens(resident, cache, ticket)
            resident.serves_a_loop = not self.waiting.is_question(ticket)
            resident.expects_a_follow_up = ticket.interactive and not ticket.needs_slot
            has_taken_a_place = rival is not None or (not resident.has_served and self._is_a_load_wanted())
            if has_taken_a_place and self.waiting.is_question(ticket):
                self.turns.on_question_went_first(now)
            if rival and ticket.size and now >= self._turn_ends_at(resident, rival):
                resident.admitted_after_turn.add(ticket)
            shares_the_load = not ticket.interactive and self._trickle.is_in_a_turn and now == resident.since
            if shares_the_load or self._is_starving(ticket, now):
                self._trickle.on_granted(ticket, now)
            if resident.awaits(ticket):
                resident.awaited_retry = None
            if ticket.needs_slot:
                resident.owes_a_question_a_slot = False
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
        """Returns the actions that free room in `cache` for `waiter`, or for the running answers if `waiter` is None.

        Each prompt that is still charged at an upper bound is to be counted, since its true size may be smaller.
        Requests that must make way are put back.
        """
        uncounted = cache.start_counting(waiter)
        rules = self.rules_of(resident.model)
        spared = self._trickle.spared(self._heads())
        yielding = leases_to_free_tokens(resident, waiter if waiter and waiter.interactive else None, rules, spared)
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

    def _put_aside(self, resident: Resident, swaps: Sequence[Swap], now: float) -> list[Action]:
        """Interrupts the long answers that keep a person waiting for a swap or for a slot (rule 10)."""
        if not (self.waiting and resident.leases):
            return []
        for person, needs_a_swap in self._people_behind(resident, swaps, now):
            rules = self.rules_of(person.model)
            tickets, due_at = in_the_way_of(person, resident, self.turns, rules, needs_a_swap=needs_a_swap)
            if self._reached(due_at, now):
                resident.put_back.update(tickets)
                resident.owes_a_question_a_slot = not needs_a_swap
                return [PutBack(ticket, Cut.OVERDUE) for ticket in tickets]
        return []

    def _people_behind(self, resident: Resident, swaps: Sequence[Swap], now: float) -> Iterator[tuple[Ticket, bool]]:
        """Yields each question that waits because of `resident`, as the pair of its ticket and `needs_a_swap`.

        `needs_a_swap` is true if the question is the rival of `resident`, or may start only after that rival. It is
        false if the question only waits for a slot of `resident`.
        """
        rival = rival_of(resident, swaps)
        if rival and self.waiting.is_question(rival):
            yield rival, True
        for head in filter(self.waiting.is_question, self._heads()):
            if rival and head is not rival and self._starts_only_after(head, rival, swaps, now):
                yield head, True
            elif head.model == resident.model:
                yield head, False

    def _starts_only_after(self, ticket: Ticket, rival: Ticket, swaps: Sequence[Swap], now: float) -> bool:
        """Tells whether `ticket` must wait until the model of `rival` has loaded.

        If the ticket's model is not resident, it must when that model is behind the rival's in line for a place. If it
        is resident, it must when that model drains for `rival`, and no longer admits the ticket.
        """
        own = self.residents.get(ticket.model)
        if not own:
            held_up = (swap.rival for swap in swaps if rival in (swap.rival, swap.behind))
            return any(self._share_places(ticket.model, each.model) for each in held_up)
        if rival_of(own, swaps) is not rival:
            return False
        return bool(own.retiring) or self._must_give_way(ticket, own, rival, now)

    def _reason_to_let_go(self, resident: Resident, swaps: Sequence[Swap], now: float) -> Reason | None:
        """Says why the model should be unloaded or have its load called off now, or returns None if it should not.

        Evicting a loaded model for a rival is left to `_make_way`.
        """
        if resident.phase is Phase.UNLOADING or resident.leases:  # rule 1
            return None
        if resident.phase is Phase.LOADING:
            return self._reason_to_call_off(resident, swaps, now)
        if resident.retiring:
            return resident.retiring
        rules = self.rules_of(resident.model)
        if not rules.idle_unload or resident.model == rules.idle_load or self._stays(resident):
            return None
        is_wanted = bool(self._heads_within_hours(resident.model))
        if is_wanted or not self._reached(resident.last_used + rules.idle_unload, now):
            return None
        return Reason(Why.IDLE, f"idle for {show_duration(rules.idle_unload)}")

    def _reason_to_call_off(self, resident: Resident, swaps: Sequence[Swap], now: float) -> Reason | None:
        # Its waiters stay queued for a fresh load, rather than get the old preset, or that preset's failure.
        if resident.retiring and resident.retiring.code == Why.RELOAD:
            return resident.retiring
        if self._awaits_a_return(resident, now):
            return None
        if resident.is_guess and not (self._is_in_service(resident.model) or self.waiting.heads(resident.model)):
            return Reason(Why.ABANDONED, "its load was called off, since it is out of service")
        for swap in swaps:
            # A kept model that keeps failing would otherwise call off a slow load at each of its tries.
            if swap.rival.model in self.failures and swap.rival is self._returns.get(swap.rival.model):
                continue
            if self._awaits_a_retry(resident, swap.rival, now):
                continue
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
        """Takes the next step towards the load that `swap` plans.

        No step is taken while a victim still has requests, or is held for a conversation's next request.
        """
        rival = swap.rival
        if swap.changing or swap.behind:
            return []
        # No allowed eviction makes room now. If the model could never fit, ask the guard anyway, since its answer leads
        # to the waiting requests being refused.
        if swap.victims is None:
            return [] if self._can_ever_fit(rival.model) else self._vet(rival.model)
        if any(victim.leases or self._is_held_for_a_turn(victim, rival, now) for victim in swap.victims):
            return []
        return self._step_towards(rival.model, swap.victims, now)

    def _step_towards(
        self, model: str, victims: Sequence[Resident], now: float, *, is_guess: bool = False
    ) -> list[Action]:
        """Takes the next of a load's three steps: get a clearance (rule 2), evict the victims, and load the model."""
        clearance, cleared_at = self._clearances.get(model, (None, 0))
        if not clearance or now - cleared_at > CLEARANCE_LIFETIME:
            return self._vet(model)
        if victims:
            self._evicted_for |= {victim.model: model for victim in victims}
            return [self._unload(each, self._why_evicted(each, model, is_guess=is_guess), now) for each in victims]
        self._clearances.clear()
        self._forget_evictions_before(model)
        self._note_questions_passed_by(model)
        self._sent_away.pop(model, None)
        self.residents[model] = Resident(
            model,
            now,
            clearance.need_bytes,
            charges=clearance.need.charges,
            is_guess=is_guess,
        )
        return [Load(model)]

    def _note_questions_passed_by(self, model: str) -> None:
        """Marks the questions that wait while `model` loads for agents, so that no second agent goes before them."""
        questions = list(filter(self.waiting.is_question, self._heads()))
        if not any(question.model == model for question in questions):
            for question in questions:
                if self._cannot_load_together(question.model, model):
                    self.waiting.on_passed(question)

    def _forget_evictions_before(self, model: str) -> None:
        """Forgets the evictions that the load of `model` completes or overtakes. Those on other cards still count."""
        for victim, successor in list(self._evicted_for.items()):
            if victim == model or self._cannot_load_together(model, successor):
                del self._evicted_for[victim]

    def _why_evicted(self, victim: Resident, model: str, *, is_guess: bool) -> Reason:
        name = self.name_of(model, victim.model)
        if is_guess and model == self.rules_of(model).idle_load:
            return Reason(Why.GUESS, f"going back to {name}, which is idle_load")
        if is_guess:
            return Reason(Why.GUESS, f"{name} is likelier to be wanted next")
        return Reason(Why.SWAP, f"making room for {name}")

    def _vet(self, model: str) -> list[Action]:
        already_asked = model in self._vetting
        self._vetting.add(model)
        return [] if already_asked else [Vet(model)]

    def _vet_refused_kept_models(self, now: float) -> list[Action]:
        """Asks the guard again about each kept model that it refused, once the model's next try is due.

        No resident is drained for a refused model until the guard has cleared that model.
        """
        changing = [resident.model for resident in self.residents.values() if resident.phase is not Phase.LOADED]
        actions: list[Action] = []
        for model in self._due_to_return(now):
            if model in self._denials and not any(self._cannot_load_together(model, other) for other in changing):
                actions += self._vet(model)
        return actions

    def _is_held_for_a_turn(self, victim: Resident, rival: Ticket, now: float) -> bool:
        """Tells whether an idle victim stays loaded for now, because a next request for it is likely (rule 6)."""
        if not victim.has_served and self._awaits_a_return(victim, now):
            return True
        if not self._may_get_more_requests(victim.model):
            return False
        if not victim.has_served:
            return self._awaits_a_retry(victim, rival, now)
        return not self._reached(self.turns.held_until(victim, rival, self._turn_ends_at(victim, rival)), now)

    def _awaits_a_return(self, resident: Resident, now: float) -> bool:
        """Tells whether `resident` is still reserved for a request that has left the queue during its load (rule 3).

        A request leaves the queue while its pool chooses a target again, and often comes straight back.
        """
        return not self._reached(resident.awaits_a_return_until, now)

    def _awaits_a_retry(self, resident: Resident, rival: Ticket, now: float) -> bool:
        """Tells whether `resident`, which has served nobody yet, is kept from `rival` for a client's next try.

        The end of its turn does not cut this short. Two retrying clients would call off each other's loads for ever.
        """
        return not self._reached(retry_awaited_until(resident, rival), now)

    def _unload(self, resident: Resident, reason: Reason, now: float | None) -> Action:
        """Marks `resident` as unloading, and returns the action that unloads it.

        If `now` is None, the unload is not timed. A failed model is unloaded that way, since it stops faster than a
        healthy one, and would make unloads look too quick.
        """
        resident.unloading_since = now if resident.phase is Phase.LOADED else None
        resident.phase = Phase.UNLOADING
        if reason.code == Why.IDLE:  # otherwise a guess would load the model again at once
            self.turns.habits.forget(resident.model)
        if resident.is_guess and not resident.has_served and reason.code in (Why.SWAP, Why.ABANDONED):
            self.turns.habits.on_wrong_guess(resident.model)
        return Unload(resident.model, reason)
