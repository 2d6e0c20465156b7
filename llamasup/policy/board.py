"""Answers questions about a host's queues: which request goes next, which would wait, why, and for how long.

Asking does not change what the scheduler does. swaps.py handles the events that do, and lists the numbered rules that
are cited here.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import inf

from llamasup.config.schema import Priority
from llamasup.config.units import show_duration
from llamasup.policy.forecast import Forecast, Obstacles
from llamasup.policy.long_answers import long_answer_seconds
from llamasup.policy.planner import Planner, Swap, rival_of
from llamasup.policy.reason import Reason, Why
from llamasup.policy.slots import has_slot_for, must_be_put_back
from llamasup.policy.swap_state import Phase, Resident, Server, SwapRules
from llamasup.policy.waiting import Ticket

# Requests wait if at most this many seconds of a model's backoff are left. Otherwise they are refused.
LONGEST_HELD_BACKOFF = 5.0


class Board(Planner):
    """Answers questions about the queue, without changing it."""

    def __init__(self, rules: SwapRules) -> None:
        super().__init__(rules)
        self._vetting: set[str] = set()

    def is_busy(
        self, model: str, priority: Priority = Priority.INTERACTIVE, now: float = -inf, client: str = ""
    ) -> bool:
        """Tells whether a new request of this priority would wait for others, and not only for its model to load.

        If `client` is given, the holds for that client's own conversations count only if it runs agents side by side.
        """
        is_like_a_stranger = self.turns.habits.runs_models_at_once(client, now)
        ticket = Ticket(model, priority, now, client="" if is_like_a_stranger else client)
        heads = [head for head in self._heads() if head.interactive or not ticket.interactive]
        return self._waits_for_others(ticket, heads, now)

    def is_busy_for(self, ticket: Ticket, now: float) -> bool:
        """Does what `is_busy` does, for a queued ticket. A later request counts only if it can pass the ticket."""
        if self._is_held(ticket) and ticket.model not in self.residents:
            return False  # its model would not be loaded even on an idle server
        return self._waits_for_others(ticket, [head for head in self._heads() if head.rank < ticket.rank], now)

    def is_unchallenged(self, model: str, now: float) -> bool:
        """Tells whether `model` is loading or loaded, and neither drains nor has a rival."""
        resident = self.residents.get(model)
        if not resident or resident.phase not in (Phase.LOADING, Phase.LOADED) or resident.retiring:
            return False
        return not self._rival_of_loaded(resident, now)

    def _waits_for_others(self, ticket: Ticket, earlier: Sequence[Ticket], now: float) -> bool:
        """Tells whether other requests delay `ticket`. `earlier` has the heads of the lanes that rank before it."""
        model = ticket.model
        resident = self.residents.get(model)
        rules = self.rules_of(model)
        ahead = [head for head in earlier if self._share_places(head.model, model)]
        if not resident or resident.phase is not Phase.LOADED:
            return not self._needs_only_its_load(ticket, ahead, now)
        if any(head.model == model and head.needs_slot for head in ahead):
            return True
        rival = rival_of(resident, self._swaps(now)) if self.waiting else None
        if rival and self._must_give_way(ticket, resident, rival, now):
            return True
        if resident.retiring:
            return bool(resident.leases)
        takes_a_slot_over = ticket.interactive and rules.makes_way and must_be_put_back(resident, 1, is_leaving=False)
        return not (has_slot_for(ticket, resident, rules, now) or takes_a_slot_over)

    def _needs_only_its_load(self, ticket: Ticket, ahead: Sequence[Ticket], now: float) -> bool:
        """Tells whether the ticket's model is loading or can load next, and will then have a slot for the ticket.

        `ahead` has the first ticket of each lane that is before `ticket` in line for the same place.
        """
        model = ticket.model
        if ticket.needs_slot and not self._is_held(ticket):
            takers = self.waiting.ahead_of(ticket, without_batches=self.are_batches_held)
            if takers >= self.seat_of(model).slots:
                return False
        resident = self.residents.get(model)
        if resident and resident.phase is Phase.LOADING and ticket.interactive:
            return True
        if any(head.model != model for head in ahead):
            return False
        return bool(resident) or self._could_make_room(ticket, now)

    def in_the_way_of(self, model: str, now: float) -> list[str]:
        """Returns the models that loading `model` would evict.

        The list is empty if `model` is resident already, or if no allowed eviction would make room for it. While the
        size of `model` is unknown, the list has every evictable model that shares a card or a `models_max` with it.
        """
        if model in self.residents:
            return []
        if model in self.expected:
            victims = self._victims_for(Ticket(model, Priority.INTERACTIVE, now), [], now) or []
        else:
            near = (each for each in self.residents.values() if self._cannot_load_together(each.model, model))
            victims = [resident for resident in near if not self._stays(resident)]
        return [victim.model for victim in victims if not self._is_an_earlier_run(victim, model)]

    def waiters_on(self, resident: Resident, now: float) -> list[Ticket]:
        """Returns the tickets that may be waiting because of `resident`.

        These are the rivals that would evict `resident`, and the first ticket of each lane whose model is `resident` or
        counts in the same `models_max`.
        """
        heads = [head for head in self.waiting.heads() if self._share_places(head.model, resident.model)]
        return heads + [swap.rival for swap in self._swaps(now) if resident in (swap.victims or ())]

    def turn_of(self, resident: Resident, now: float) -> tuple[str, float] | None:
        """Returns the name of the model that will replace `resident`, and how long `resident` may keep its turn.

        The second value is an upper bound, in seconds from `now`. The result is None if no model is waiting to replace
        `resident`.
        """
        rival = self._rival_of_loaded(resident, now)
        if not rival:
            return None
        return self.name_of(rival.model, resident.model), max(0, self._turn_ends_at(resident, rival) - now)

    def count_waiting(self, server: Server) -> int:
        return self.waiting.count(lambda model: self.seat_of(model).server is server)

    def backing_off(self, model: str, now: float) -> Reason | None:
        """Says why requests for `model` are refused after repeated failures, or returns None if they are not."""
        failure = self.failures.get(model)
        if not failure or failure.retry_at - now <= LONGEST_HELD_BACKOFF:
            return None
        wait = show_duration(failure.retry_at - now)
        return replace(failure.reason, text=f"{failure.reason} ({failure.count} failures in a row; next try in {wait})")

    def needs_a_load(self, model: str, now: float) -> bool:
        """Tells whether an agent's new request for `model` would cause an extra load.

        There is none if the model is resident and still in its turn, or if a waiting request will have it loaded
        anyway. A waiting background request counts only if it may evict the models in its way.
        """
        if not self._will_need_a_load(model) and not self._is_turn_over(self.residents[model], now):
            return False
        waiters = self._heads(model)
        if not waiters:
            return True
        return not waiters[0].interactive and self._victims_for(waiters[0], [], now) is None

    def stays_away(self, model: str) -> bool:
        """Tells whether a kept model is not resident, and is not loaded again until an admin or a request wants it."""
        return model not in self.residents and (model in self._sent_away or not self._is_in_service(model))

    def is_kept_out(self, model: str, now: float) -> bool:
        """Tells whether background work may not load `model` now, as when a model in its way is in interactive use."""
        if model in self.residents:
            return False
        return self._victims_for(Ticket(model, Priority.BACKGROUND, now), [], now) is None

    def waits_for_a_turn(self, model: str, now: float) -> bool:
        """Tells whether a new request for `model` would wait until another model's turn has ended.

        That is so if the model's own turn is over, or if its load waits for a model whose turn is not.
        """
        if not self.waiting:
            return False
        if not self._will_need_a_load(model):
            return self._is_turn_over(self.residents[model], now)
        swap = self._swap_before(Ticket(model, Priority.INTERACTIVE, now), self._swaps(now), now)
        if not swap or swap.rival.model != model or swap.victims is None:
            return swap is not None
        return not all(each.is_leaving or self._is_turn_over(each, now) for each in swap.victims)

    def _is_turn_over(self, resident: Resident, now: float) -> bool:
        """Tells whether an interactive or starving rival waits to evict `resident`, whose turn has ended."""
        rival = self._rival_of_loaded(resident, now)
        if not rival or not (rival.interactive or self._is_starving(rival, now)):
            return False
        return self._turn_ends_at(resident, rival) <= now

    def _rival_of_loaded(self, resident: Resident, now: float) -> Ticket | None:
        """Returns the rival that waits to evict `resident`, or None if there is none or `resident` is not loaded."""
        return rival_of(resident, self._swaps(now)) if self.waiting and resident.phase is Phase.LOADED else None

    def why(self, ticket: Ticket, now: float) -> Reason:
        """Says why this ticket waits, and for how much longer. Calling this does not affect scheduling."""
        return replace(self._cause_of_wait(ticket, now), seconds_left=self.expected_wait(ticket, now))

    def expected_wait(self, ticket: Ticket, now: float) -> float | None:
        """Returns the estimated seconds until `ticket` starts, or None if unknown. The ticket need not be queued."""
        if self._is_held(ticket):
            return None
        model = ticket.model
        own = self.residents.get(model)
        swaps = self._swaps(now)
        swap = self._swap_before(ticket, swaps, now)
        if swap and swap.victims is None and not own:
            # A model in its way is another server's victim already, or is protected by its interactive use.
            earlier = (each for each in swaps if each.victims and self._cannot_load_together(each.rival.model, model))
            swap = next(earlier, None)
            if not swap:
                return None
        near = (head for head in self._heads() if self._cannot_load_together(head.model, model))
        in_line = [head for head in near if self._will_need_a_load(head.model)]
        fitting_beside = {head.model for head in in_line if self._fit_together(model, head.model)}
        rival = swap.rival if swap else None
        is_rival_starving = rival is not None and ticket in self.waiting and self._is_starving(rival, now)
        goes_before_agents = ticket is rival and is_rival_starving
        is_outranked = not (ticket.interactive or goes_before_agents)
        if is_outranked and self._is_behind_interactive_use(ticket, in_line, fitting_beside):
            return None

        def is_shut_out_at(moment: float) -> bool:
            return bool(swap and own and own in swap.draining and self._must_give_way(ticket, own, swap.rival, moment))

        victims = (swap.victims or ()) if swap else ()
        lasting = [each for each in self.residents.values() if not self._would_call_off(ticket, each, victims)]
        obstacles = Obstacles(
            own=own,
            rival=rival,
            victims=[each for each in victims if each in lasting],
            near=[each for each in lasting if self._cannot_load_together(each.model, model)],
            in_line=in_line,
            fitting_beside=fitting_beside,
            is_shut_out_at=is_shut_out_at,
            is_rival_starving=is_rival_starving,
            retry_at=self.failures[model].retry_at if model in self.failures else now,
        )
        forecast = Forecast(ticket, self.turns, self.rules_of, are_batches_held=self.are_batches_held)
        return forecast.seconds_to_wait(obstacles, now)

    def _would_call_off(self, ticket: Ticket, resident: Resident, victims: Sequence[Resident]) -> bool:
        """Tells whether `ticket`, which is not queued, would end the load of `resident` as soon as it came."""
        if resident.phase is not Phase.LOADING or resident.model == ticket.model or ticket in self.waiting:
            return False
        return (resident.is_guess or resident in victims) and not self._is_load_wanted(resident, ticket)

    def _is_behind_interactive_use(self, ticket: Ticket, in_line: list[Ticket], fitting_beside: set[str]) -> bool:
        """Tells whether a background ticket must let interactive requests for another model go first.

        Nobody can say how long that takes, since it lasts until their clients have stopped asking.
        """
        own = self.residents.get(ticket.model)
        if own and own.phase is Phase.LOADING and not self.waiting.ahead_of(ticket):  # rule 3
            return False
        others = (head for head in in_line if head.model != ticket.model and head.model not in fitting_beside)
        return any(head.interactive for head in others)

    def _will_need_a_load(self, model: str) -> bool:
        """Tells whether `model` is not resident, or is on its way out."""
        resident = self.residents.get(model)
        return not resident or resident.is_leaving

    def _swap_before(self, ticket: Ticket, swaps: Sequence[Swap], now: float) -> Swap | None:
        """Returns the swap that decides when `ticket` starts.

        If the ticket's model is resident, this is the swap that evicts the model, or None if no swap does. Otherwise it
        is the first of `swaps` that loads this model, or another that counts towards the same server's `models_max`. If
        there is no such swap, one is planned for `ticket` itself.
        """
        own = self.residents.get(ticket.model)
        if own:
            return next((swap for swap in swaps if own in (swap.victims or ())), None)
        in_line = (swap for swap in swaps if self._share_places(swap.rival.model, ticket.model))
        return next(in_line, None) or self._swap_for(ticket, swaps, now)

    def _could_make_room(self, ticket: Ticket, now: float) -> bool:
        """Tells whether the ticket's model could load without waiting for any request to end, or for a loop's next one.

        Background requests that would be put back for `ticket` need no waiting, since they are ended at once.
        """
        earlier = [swap for swap in self._swaps(now) if swap.rival.interactive or not ticket.interactive]
        victims = self._victims_for(ticket, [swap for swap in earlier if swap.rival.model != ticket.model], now)
        for victim in victims or ():
            if victim.phase is Phase.LOADING and self._is_load_wanted(victim, ticket) and self._heads(victim.model):
                return False
            may_put_back = ticket.interactive and self.rules_of(victim.model).makes_way
            yielding = must_be_put_back(victim, 0, is_leaving=True) if may_put_back else []
            if len(yielding) < len(victim.leases) or self._is_held_for_a_loop(victim, ticket, now):
                return False
        return victims is not None

    def _is_held_for_a_loop(self, victim: Resident, rival: Ticket, now: float) -> bool:
        """Tells whether `victim` would be kept from `rival` for an agent's or a script's next request.

        The hold after any other answer does not count. It is brief, and seldom leads to another request.
        """
        if victim.phase is not Phase.LOADED or victim.retiring or not victim.has_served:
            return False
        if not self._may_get_more_requests(victim.model):
            return False
        ends_at = self._turn_ends_at(victim, rival)
        holds = self.turns.holds_of(victim, rival, ends_at)
        present = (hold for hold in holds if hold.away.since <= now < min(hold.until, ends_at))
        return any(hold.away.is_on_a_tool_call or victim.serves_a_loop for hold in present)

    def _cause_of_wait(self, ticket: Ticket, now: float) -> Reason:
        model = ticket.model
        if self._is_out_of_hours(ticket):
            return Reason(Why.BATCH_HOURS, "batch lines wait for pause.batch_hours")
        if self._is_held(ticket):
            return Reason(Why.PAUSED, "background work is paused")
        if model in self.residents:
            return self._why_not_admitted(ticket, self.residents[model], now)
        name = self.name_of(model)
        failure = self.failures.get(model)
        if failure and now < failure.retry_at:
            return Reason(Why.BACKOFF, f"{name} is tried again in {show_duration(failure.retry_at - now)}")
        if model in self._vetting:
            return Reason(Why.MEMORY, f"waiting for memory for {name}")
        swap = self._swap_before(ticket, self._swaps(now), now)
        assert swap
        return self._why_not_loading(model, swap, now)

    def _why_not_loading(self, model: str, swap: Swap, now: float) -> Reason:
        name = self.name_of(model)
        if swap.changing:
            return Reason(Why.SWAPPING, f"{self.name_of(swap.changing.model, model)} is {swap.changing.phase}")
        first = swap.rival if swap.rival.model != model else swap.behind
        if first:
            return Reason(Why.SWAP_QUEUED, f"{self.name_of(first.model, model)} loads first")
        if swap.victims is None:
            in_use = [each for each in self._residents_near(model) if self._in_interactive_use(each, swap.rival, now)]
            names = ", ".join(self.name_of(each.model, model) for each in in_use)
            return Reason(Why.INTERACTIVE_FIRST, f"{names} is in interactive use")
        if not swap.victims:
            return Reason(Why.MEMORY, f"waiting for memory for {name}")
        victim = max(swap.victims, key=lambda each: len(each.leases))
        doing = self._why_it_stays(victim, swap.rival, now)
        return Reason(Why.DRAINING, f"{self.name_of(victim.model, model)} {doing}; then {name} loads")

    def _why_it_stays(self, victim: Resident, rival: Ticket, now: float) -> str:
        """Returns the words that follow the name of `victim`, to say why it has not made way for `rival` yet."""
        leases = victim.leases
        was_interactive_last = not leases and victim.last_interactive == victim.last_used
        is_interactive = was_interactive_last or any(lease.interactive for lease in leases)
        seconds_left = self._turn_ends_at(victim, rival) - now
        if victim.serves_a_loop and is_interactive and rival.interactive and seconds_left > 0 and not victim.retiring:
            return f"keeps its turn while its agents ask, for at most {show_duration(seconds_left)} more"
        return f"is finishing {len(leases)} running" if leases else "is kept briefly for a next turn"

    def _why_not_admitted(self, ticket: Ticket, resident: Resident, now: float) -> Reason:
        name = self.name_of(resident.model)
        if resident.phase is not Phase.LOADED:
            return Reason(Why.SWAPPING, f"{name} is {resident.phase}")
        if resident.retiring:
            return Reason(Why.DRAINING, f"{name} is draining: {resident.retiring}")
        rival = rival_of(resident, self._swaps(now))
        if rival and self._must_give_way(ticket, resident, rival, now):
            return Reason(Why.SWAP_QUEUED, f"{self.name_of(rival.model, resident.model)} has its turn first")
        first = self._next_for(resident, None, now)
        if first and resident.cache and not resident.cache.has_room_for(first):
            return resident.cache.why_full(ticket, first, name)
        return Reason(Why.SLOTS_BUSY, f"{resident.slots_in_use} of {resident.slots} slots of {name} are busy")

    def _turn_ends_at(self, resident: Resident, rival: Ticket) -> float:
        """Returns the time at which the turn of `resident` ends.

        The turn ends as soon as `rival` or one of its equals has waited long enough. An equal is a ticket of the same
        priority whose model needs a load and counts in the same `models_max`.
        """
        unloaded = (head for head in self._heads() if head.model not in self.residents)
        in_line = (head for head in unloaded if self._share_places(head.model, rival.model))
        equals = [head for head in in_line if head.priority is rival.priority]
        return self.turns.ends_at(resident, [rival, *equals], self.rules_of(rival.model))

    def _must_give_way(self, ticket: Ticket, resident: Resident, rival: Ticket, now: float) -> bool:
        """Tells whether a ticket for the resident must let the rival go first, by rules 4 to 6."""
        is_rival_starving = self._is_starving(rival, now)  # it then has the rank of an agent
        if not ticket.interactive and (rival.interactive or is_rival_starving):
            return not (self._is_starving(ticket, now) or self._shares_an_overdue_load(ticket, resident, rival, now))
        is_an_agent_behind_it = is_rival_starving and not self.waiting.is_question(ticket)
        if ticket.interactive and not (rival.interactive or is_an_agent_behind_it):
            return False
        if self._has_a_place_in_the_turn(ticket, resident, rival, now):
            return False
        ends_at = self._turn_ends_at(resident, rival)
        if not self._reached(ends_at, now):
            return False
        rules = self.rules_of(rival.model)
        cost = self.turns.timings.swap_cost(resident.model, rival.model)
        put_aside_after = long_answer_seconds(cost, rules) if self._is_a_person_in_line(rival, resident) else inf
        if self._reached(self.turns.start_after_turn(ticket, resident, ends_at, put_aside_after, now), now):
            return False
        return self._reached(self.turns.overtakes_until(ticket, rival, rules), now)

    def _is_a_person_in_line(self, rival: Ticket, victim: Resident) -> bool:
        """Tells whether `rival` is a question, or a question waits behind it.

        Such a question's model needs a load, and either shares the rival's server or card, or has no room beside
        `victim`.
        """
        if self.waiting.is_question(rival):
            return True
        asked_for = {head.model for head in self._heads() if self.waiting.is_question(head)}
        return any(
            self._cannot_load_together(model, rival.model) or not self._fit_together(model, victim.model)
            for model in asked_for - self.residents.keys()
        )

    def _shares_an_overdue_load(self, ticket: Ticket, resident: Resident, rival: Ticket, now: float) -> bool:
        """Tells whether `ticket` is background work that is out of patience, and may start before a waiting agent.

        Such work fills its model's slots once, as the load ends. Otherwise each request would cost two swaps.
        """
        rules = self.rules_of(ticket.model)
        is_overdue = now == resident.since and now >= ticket.arrived + rules.patience
        was_loaded_for_it = not any(lease.interactive for lease in resident.leases)
        return is_overdue and was_loaded_for_it and not (rules.makes_way or self._is_a_person_in_line(rival, resident))

    def _has_a_place_in_the_turn(self, ticket: Ticket, resident: Resident, rival: Ticket, now: float) -> bool:
        """Tells whether a ticket came early enough to be served even after the turn of `resident` is over (rule 5)."""
        # A long queue of agents must not keep a person waiting. The model still fills its slots once, as its load ends.
        if not self.waiting.is_question(ticket) and now > resident.since and self._is_a_person_in_line(rival, resident):
            return False
        if ticket.arrived <= rival.arrived:
            return True
        # An answer that was put aside for a person would only be put aside again, after delaying that person.
        is_behind_a_person = ticket.is_resumed and self.waiting.is_question(rival)
        return ticket.arrived <= resident.since and not is_behind_a_person

    def _next_for(self, resident: Resident, rival: Ticket | None, now: float) -> Ticket | None:
        """Returns the ticket that is next to use `resident`, even if the shared cache has no room for it yet."""
        kept_out: Ticket | None = None
        lacks_a_slot = False
        rules = self.rules_of(resident.model)
        heads = self._heads(resident.model)
        if resident.has_served and len(heads) > 1:
            heads.sort(key=lambda head: self._is_starving(head, now), reverse=True)
        if resident.owes_a_question_a_slot:
            heads.sort(key=self.waiting.is_question, reverse=True)
        loaded_for_arrivals_until = max(resident.since, resident.awaits_a_return_until)
        for ticket in heads:
            is_loaded_for_it = ticket.arrived <= loaded_for_arrivals_until or resident.awaits(ticket)
            if not resident.has_served and is_loaded_for_it:  # rule 3
                return ticket
            if resident.retiring or (rival and self._must_give_way(ticket, resident, rival, now)):
                continue
            if (kept_out or lacks_a_slot) and ticket.needs_slot:
                continue
            if not has_slot_for(ticket, resident, rules, now):
                # Later tickets must wait too. Otherwise batch lines, which may take the last slot, would overtake this
                # ticket for ever.
                lacks_a_slot = True
                continue
            if not resident.cache or resident.cache.has_room_for(ticket):
                return ticket
            kept_out = ticket  # rule 8
        return kept_out
