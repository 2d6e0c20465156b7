"""Decides which models one host has loaded, and which request goes next.

The rules, strongest first:

1. No device is charged beyond its room, no server exceeds `models_max`, and no model is unloaded while it has a lease.
2. Nothing is evicted or loaded without a fresh clearance from the guard. All the victims of one load are evicted
   together.
3. A model that is loaded for a request serves that request.
4. Interactive requests go before background ones, and background work never evicts a model that is in interactive use.
   The exception is background work that starves behind agents, which trickle.py defines.
5. A *rival* is a waiting request whose model loads next, and planner.py finds its *victims*, on any server. Once a
   victim's turn is over, it admits only requests that arrived before the rival did, or before the victim's own load
   ended. If a person's question is in line, agents start only as that load ends. turns.py decides how long a turn is,
   and makes exceptions for questions and very short requests. A victim whose unload has begun is not the next model to
   load, as long as its rival waits.
6. Until its turn is over, a victim keeps serving. If it is idle, it stays loaded while a next request is likely.
7. While background work is held, it neither starts nor causes a swap. Outside `pause.batch_hours`, batch lines are
   held, and running ones are put back.
8. Where slots share a cache, no request that needs a slot overtakes one that is waiting for room in the cache.
9. An idle server may load a model on a guess (see guesser.py). Such a load is called off as soon as it is in the way of
   a request.
10. A very long answer is put aside for a person who has waited too long (see long_answers.py).
11. A kept model (`keep_loaded`) is loaded without a request, before any other model, and is never evicted.
12. A closed server refuses every request, and unloads each of its models once it has drained.
13. A model that is removed or out for maintenance is never loaded without a request. This overrides rules 9 and 11.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from llamasup.config.schema import Priority
from llamasup.errors import Code
from llamasup.policy import board, decider, turns
from llamasup.policy.decider import Decider
from llamasup.policy.demand import AnswerLengths, Basis
from llamasup.policy.planner import eviction_order
from llamasup.policy.reason import Reason, Why, backoff_seconds
from llamasup.policy.retries import Departure, Retries, may_be_a_timeout
from llamasup.policy.shared_cache import CacheSize, SharedCache
from llamasup.policy.swap_state import (
    Action,
    AwaitedRetry,
    Clearance,
    Failure,
    Phase,
    Refuse,
    Resident,
    Seat,
    Server,
    SwapRules,
    WatchSlots,
)
from llamasup.policy.waiting import Ticket, why_queue_is_full

LONGEST_BACKOFF = 60.0
RECONSIDERING_SECONDS = 0.5  # enough for a request to come back from another host
BACKOFF_SECONDS = 10  # enough for a client that has timed out to try again

# These stay for programs that were written against earlier releases.
LONGEST_GRACE = 3.0
GRACE_SHARE = 0.25
GRACE_SHARE_UNCONTESTED = 0.02
CLEARANCE_LIFETIME = decider.CLEARANCE_LIFETIME
BATCH_TURN = turns.BATCH_TURN
LONGEST_HELD_BACKOFF = board.LONGEST_HELD_BACKOFF


class Scheduler(Decider):
    """Schedules a host's requests and loads. Each `on_…` method takes one event, and most return actions to take.

    The caller must call `on_tick` at the time `wake_at`. A new scheduler has one server, which has `rules` and owns
    every model. `on_seats` adds more servers and assigns models to them.
    """

    def __init__(self, rules: SwapRules) -> None:
        super().__init__(rules)
        self._answer_lengths: defaultdict[str, AnswerLengths] = defaultdict(AnswerLengths)
        self._retries = Retries()

    @property
    def rules(self) -> SwapRules:
        """Returns the first server's rules."""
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
            elif model not in seats:
                self._seats[model] = replace(self._seats[model], is_removed=True)
        self._seats.update(seats)
        for model, seat in seats.items():
            if seat.is_kept:
                self._expect_back(model, now)
        self._retire_the_surplus_of(server)
        return self._decide(now)

    def on_reloaded(self, server: Server) -> None:
        """Forgets the failures, denials and manual unloads of a server's models, and lets the server guess again.

        The caller must then call `on_seats`.
        """
        server.may_guess = True
        for model, seat in self._seats.items():
            if seat.server is server:
                self.failures.pop(model, None)
                self._denials.pop(model, None)
        self._forget_unloads_on(server)

    def on_files_changed(self, server: Server) -> None:
        """Lets `server` load models on a guess again, since weights that were missing may be there now.

        The caller must then call `on_seats`.
        """
        server.may_guess = True

    def on_closed(self, server: Server, reason: Reason | None, now: float) -> list[Action]:
        """Closes a server (rule 12), or reopens it if `reason` is None.

        On reopening, a model that is still draining goes back into service, unless it has another reason to retire.
        """
        for resident in self.residents_of(server):
            if not self._has_its_own_reason_to_retire(resident):
                resident.retiring = reason
        server.closed = reason
        server.may_guess = True
        if not reason:
            self._retire_the_surplus_of(server)
            return self._decide(now)
        wanted = {head.model for head in self.waiting.heads() if self.seat_of(head.model).server is server}
        refused = [action for model in sorted(wanted) for action in self._refuse_all(model, reason)]
        return [*refused, *self._decide(now)]

    def on_left(self, server: Server, now: float) -> list[Action]:
        """Forgets a closed server, whose processes have all ended."""
        for model in [model for model, seat in self._seats.items() if seat.server is server]:
            if not self.waiting.heads(model):
                del self._seats[model]
            self._vetting.discard(model)
            for table in (self.residents, self.failures, self.expected, self._returns, self._denials):
                table.pop(model, None)
        self._forget_unloads_on(server)
        self.servers.remove(server)
        self._clearances.clear()
        return self._decide(now)

    def on_request(self, ticket: Ticket, now: float) -> list[Action]:
        """Queues a request, or refuses it if its server is closed, its model is in a long backoff or the queue is full.

        A request that can start at once is admitted even when the queue is full.
        """
        server = self.seat_of(ticket.model).server
        refusal = server.closed or self.backing_off(ticket.model, now)
        if refusal:
            return [Refuse(ticket, refusal)]
        self._put_in(ticket, now)
        server.may_guess = True
        if self._freed_by_hand and ticket.may_swap:
            self._end_unloads_near(self.seat_of(ticket.model))
        actions = self._decide(now)
        if ticket not in self.waiting:
            return actions
        refusal = why_queue_is_full(self.count_waiting(server) - 1, server.rules.queue_limit, ticket.priority)
        if not refusal:
            return actions
        self.waiting.remove(ticket)
        return [*actions, Refuse(ticket, refusal), *self._decide(now)]

    def on_cancel(self, ticket: Ticket, now: float) -> list[Action]:
        """Takes out a request whose client has left.

        If the client has retried before, a load for it goes on, and is reserved for its next try. Otherwise a timeout
        that is shorter than the load would cause one swap after another, and never get an answer.
        """
        resident = self.residents.get(ticket.model)
        load_began = None
        if resident and resident.phase is Phase.LOADING:
            is_a_retry = self.waiting.since(ticket) < ticket.arrived
            if is_a_retry:
                _await_a_retry(resident, ticket, waited_until=now, now=now)
            if self.waiting.is_question(ticket) and self._is_a_load_wanted():
                self.turns.on_question_went_first(now)
            load_began = resident.since
        self._take_out(ticket, now, is_for_its_pool=False, load_began=load_began)
        return self._decide(now)

    def on_reconsidered(self, ticket: Ticket, now: float) -> list[Action]:
        """Takes a request out of the queue while its pool chooses a target again.

        The pool often chooses the same target, so the request may come straight back. No action is taken now, so that
        no other request overtakes it meanwhile. If its model is loading, the model is briefly reserved for it.
        """
        self._take_out(ticket, now, is_for_its_pool=True)
        resident = self.residents.get(ticket.model)
        if resident and resident.phase is Phase.LOADING:
            resident.awaits_a_return_until = now + RECONSIDERING_SECONDS
        self.wake_at = min(self.wake_at, now + RECONSIDERING_SECONDS)
        return []

    def on_release(
        self,
        ticket: Ticket,
        now: float,
        *,
        answered: bool = False,
        answer_tokens: int | None = None,
        calls_a_tool: bool = False,
    ) -> list[Action]:
        """Ends a lease. If the request was not `answered`, the model may still be working on it."""
        resident = self._leases.pop(ticket)
        granted_at = resident.leases.pop(ticket)
        self._trickle.on_release(ticket, now)
        if ticket in resident.admitted_after_turn:
            resident.admitted_after_turn.remove(ticket)
            resident.seconds_after_turn += now - granted_at
        if answered and ticket.needs_slot and not self._may_have_been_frozen(ticket, granted_at):
            self.turns.timings.of[ticket.model].on_answer(now - granted_at)
        has_its_answer = answered or calls_a_tool  # a client may leave as soon as it has read its tool call
        if has_its_answer and _is_a_turn(ticket):
            self.turns.habits.on_answer(ticket, now, calls_a_tool=calls_a_tool)
        # If its wait has used up its client's timeout, a retry that waited as long would be cut short again.
        was_cut_short = not has_its_answer and ticket not in resident.put_back
        if was_cut_short and ticket.interactive and _is_a_turn(ticket):
            _await_a_retry(resident, ticket, waited_until=granted_at, now=now)
            resident.expects_a_follow_up = True  # whoever stops an answer is likely to ask again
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
        """Records the size of a prompt. If `tokens` is None, counting failed and the upper bound stays in use."""
        assert ticket.demand
        ticket.demand.basis = Basis.EXACT if is_exact else Basis.ROUGH
        if tokens is not None:
            ticket.demand.prompt_tokens = tokens
        return self._decide(now)

    def on_written(self, ticket: Ticket, tokens: int, now: float) -> list[Action]:
        """Records how many tokens a stream has generated, which may be more than were reserved for it."""
        assert ticket.demand
        ticket.demand.written_tokens = tokens
        cache = self._leases[ticket].cache
        return self._decide(now) if cache and cache.reserved_tokens > cache.size.tokens else []

    def on_slots_seen(self, model: str, abandoned: int, now: float) -> list[Action]:
        """Records how many `abandoned` requests `model` still works on. These are requests that nobody waits for."""
        cache = self.residents[model].cache
        if cache:
            cache.keep_abandoned(abandoned)
        return self._decide(now)

    def on_cleared(self, model: str, clearance: Clearance, now: float) -> list[Action]:
        self._vetting.discard(model)
        self._clearances[model] = clearance, now
        if self._can_ever_fit(model):
            self._denials.pop(model, None)
            return self._decide(now)
        del self._clearances[model]
        text = f"{model} has no room on one of its devices, even with every model gone that may be evicted."
        return self.on_denied(model, Reason(Code.VRAM_BUSY, text), now)

    def on_denied(self, model: str, reason: Reason, now: float) -> list[Action]:
        """Refuses all requests that wait for a model that cannot be loaded."""
        self._vetting.discard(model)
        self._stop_guessing_after(model)
        if model in self._returns:
            self._denials[model] = self._denials.get(model, 0) + 1
            self._expect_back(model, now + backoff_seconds(self._denials[model], 1, LONGEST_BACKOFF))
        return [*self._refuse_all(model, reason), *self._decide(now)]

    def on_loaded(
        self, model: str, slots: int, now: float, shared_cache: CacheSize | None = None, *, was_frozen: bool = False
    ) -> list[Action]:
        """Takes note of a finished load. Its time is learnt, unless a pause has frozen it for a while."""
        resident = self.residents[model]
        if shared_cache:
            resident.cache = SharedCache(shared_cache, self._answer_lengths[model])
        if model in self.failures:
            self.failures[model] = replace(self.failures[model], had_loaded=True)
        resident.phase = Phase.LOADED
        resident.slots = slots
        self.turns.timings.of[model].slots = slots
        resident.load_seconds = now - resident.since
        if not was_frozen:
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
        """Unloads a model that has failed.

        If the load failed, the requests that wait for the model are refused. If the model died after loading, they wait
        for a new load, unless the backoff before that load is too long.
        """
        resident = self.residents[model]
        if resident.phase is Phase.UNLOADING:
            return []
        count = self.failures[model].count + 1 if model in self.failures else 1
        retry_at = now + backoff_seconds(count - 1, 1, LONGEST_BACKOFF)
        self.failures[model] = Failure(count, retry_at, reason, had_loaded=resident.phase is Phase.LOADED)
        self._stop_guessing_after(model)
        refusal = self.backing_off(model, now)
        if not refusal and resident.phase is Phase.LOADING:
            refusal = reason
        refused = self._refuse_all(model, refusal) if refusal else []
        return [*refused, self._unload(resident, reason, None), *self._decide(now)]

    def on_unloaded(self, model: str, now: float) -> list[Action]:
        resident = self.residents.pop(model)
        if resident.unloading_since is not None:
            self.turns.timings.of[model].on_unload(now - resident.unloading_since)
        self._clearances.clear()  # the driver frees memory with a delay, so the guard must check again
        if model in self._returns:
            self._expect_back(model, now)
        return self._decide(now)

    def on_retire(self, model: str, reason: Reason, now: float) -> list[Action]:
        """Marks `model` as retiring, which means that it is unloaded once its running requests have ended.

        Its failures, its answer lengths and the requests that were expected for it are forgotten. Requests that wait
        for the model are served by a fresh load.
        """
        self.failures.pop(model, None)
        self._clearances.pop(model, None)
        self._answer_lengths.pop(model, None)
        self.turns.habits.forget(model)
        if reason.code == Why.UNLOAD:  # an admin wants the memory, so nothing loads until someone asks
            self._sent_away[model] = self.seat_of(model)
            self._freed_by_hand[model] = self.seat_of(model)
        resident = self.residents.get(model)
        # An admin's unload can be called off, so it must not replace an earlier reason for retiring. It does replace
        # the reason of a closed or too full server, since that reason may end before the unload does.
        if resident and not (self._has_its_own_reason_to_retire(resident) and reason.code == Why.UNLOAD):
            resident.retiring = reason
            self._retire_the_surplus_of(self.seat_of(model).server)
        return self._decide(now)

    def on_unload_called_off(self, model: str, now: float) -> list[Action]:
        """Cancels an admin's unload, unless the unload has begun or the model is retiring for another reason."""
        resident = self.residents.get(model)
        self._sent_away.pop(model, None)
        self._freed_by_hand.pop(model, None)
        if resident and resident.retiring and resident.retiring.code == Why.UNLOAD:
            server = self.seat_of(model).server
            resident.retiring = server.closed
            self._retire_the_surplus_of(server)
        return self._decide(now)

    def on_hold(self, is_held: bool, now: float, server: Server | None = None) -> list[Action]:
        server = server or self.servers[0]
        server.is_held = is_held
        server.hold_changed_at = now
        return self._decide(now)

    def on_batches_held(self, are_held: bool, now: float) -> list[Action]:
        self.are_batches_held = are_held
        return self._decide(now)

    def on_stopping(self, now: float) -> list[Action]:
        """Ends all holds for good, since the daemon now only finishes the requests that it has."""
        self._is_stopping = True
        return self._decide(now)

    def on_tick(self, now: float) -> list[Action]:
        return self._decide(now)

    def _put_in(self, ticket: Ticket, now: float) -> None:
        """Queues `ticket`, as a person's question or as a request in mid-loop."""
        retry = None
        is_in_a_loop = ticket.is_resumed
        if _is_a_turn(ticket) and not ticket.is_resumed:
            retry = self._retries.take(ticket)
            swap_cost = self.turns.timings.own_swap_cost(ticket.model)
            was_left_in_a_loop = retry.is_in_a_loop if retry else self.turns.habits.on_request(ticket, swap_cost)
            is_in_a_loop = was_left_in_a_loop or ticket.ends_with_a_tool_result
        if self._has_asked_another_model(ticket):
            self.turns.habits.on_models_at_once(ticket.client, now)
        # A question shortens the loaded model's turn, which a client that may not swap must not do.
        may_hasten = ticket.may_swap or ticket.model in self.residents
        is_question = ticket.interactive and may_hasten and not is_in_a_loop
        waits_since = retry.waits_since if retry else None
        self.waiting.add(ticket, is_question=is_question, is_short=self.turns.is_short(ticket), waits_since=waits_since)
        if retry and retry.was_passed:
            self.waiting.on_passed(ticket)

    def _has_asked_another_model(self, ticket: Ticket) -> bool:
        """Tells whether the ticket's client has a turn that runs on another model, or is the first to wait for one."""
        if not (_is_a_turn(ticket) and (self._leases or self.waiting)):
            return False
        others = (each for each in (*self._leases, *self.waiting.heads()) if each.model != ticket.model)
        return any(each.client == ticket.client and _is_a_turn(each) for each in others)

    def _take_out(self, ticket: Ticket, now: float, *, is_for_its_pool: bool, load_began: float | None = None) -> None:
        if ticket.interactive and _is_a_turn(ticket):
            departure = Departure(
                at=now,
                arrived=ticket.arrived,
                waited_since=self.waiting.since(ticket),
                was_in_a_loop=not self.waiting.is_question(ticket),
                was_passed=self.waiting.was_passed(ticket),
                is_for_its_pool=is_for_its_pool,
            )
            self._retries.on_left(ticket, departure, load_began)
        self.waiting.remove(ticket)

    def _retire_the_surplus_of(self, server: Server) -> None:
        """Retires the models that a server has beyond its `models_max`, as it may after a reload.

        A model that still drains for that reason goes back into service if it has a place again.
        """
        draining = [each for each in self.residents_of(server) if each.retiring and each.retiring == server.why_surplus]
        for resident in draining:
            resident.retiring = None
        server.why_surplus = Reason(Why.RELOAD, f"models_max is {server.rules.models_max}")
        counted = (each for each in self.residents_of(server) if self.seat_of(each.model).is_counted)
        staying = sorted((each for each in counted if not each.is_leaving), key=eviction_order)
        staying.sort(key=lambda each: bool(self.waiting.heads(each.model)))  # a model that is waited for goes last
        staying.sort(key=lambda each: each not in draining)  # so that the choice does not change half-way
        for resident in staying[: -server.rules.models_max]:
            resident.retiring = server.why_surplus

    def _may_have_been_frozen(self, ticket: Ticket, granted_at: float) -> bool:
        server = self.seat_of(ticket.model).server
        return not ticket.interactive and server.rules.makes_way and server.hold_changed_at > granted_at

    def _has_its_own_reason_to_retire(self, resident: Resident) -> bool:
        """Tells whether the model is retiring for any other reason than that its server is closed or too full."""
        server = self.seat_of(resident.model).server
        return resident.retiring not in (None, server.closed, server.why_surplus)

    def _forget_unloads_on(self, server: Server) -> None:
        self._sent_away = {model: seat for model, seat in self._sent_away.items() if seat.server is not server}
        self._freed_by_hand = {model: seat for model, seat in self._freed_by_hand.items() if seat.server is not server}

    def _end_unloads_near(self, wanted: Seat) -> None:
        """Allows loads on a guess again on the server and the cards of `wanted`, the seat of a requested model.

        An admin's unload stops such loads, so that the memory stays free until a request needs it.
        """
        for model, seat in list(self._freed_by_hand.items()):
            if seat.shares_a_server_or_card_with(wanted):
                del self._freed_by_hand[model]

    def _stop_guessing_after(self, failed_model: str) -> None:
        """Stops the server of `failed_model` from loading models unasked, so that it does not fail over and over.

        A kept model's failure stops nothing, since a kept model is tried again after a backoff of its own.
        """
        server = self.seat_of(failed_model).server
        server.comes_back = [model for model in server.comes_back if model != failed_model]
        if failed_model not in self._returns:
            server.may_guess = False

    def _expect_back(self, model: str, moment: float) -> None:
        self._returns[model] = Ticket(model, Priority.INTERACTIVE, moment, needs_slot=False)

    def _refuse_all(self, model: str, reason: Reason) -> list[Action]:
        return [Refuse(ticket, reason) for ticket in self.waiting.take_all(model)]


def _await_a_retry(resident: Resident, ticket: Ticket, *, waited_until: float, now: float) -> None:
    """Has `resident` wait for the next try of the ticket's client, if that client may have timed out."""
    if may_be_a_timeout(ticket.arrived, waited_until):
        resident.awaited_retry = AwaitedRetry(ticket.client, since=now, until=now + BACKOFF_SECONDS)


def _is_a_turn(ticket: Ticket) -> bool:
    """Tells whether the request counts as a turn of a conversation, after which a next request is expected.

    Batch lines and tokenizing requests do not count.
    """
    return ticket.needs_slot and not ticket.is_batch
