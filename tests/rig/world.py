"""One server on a fake clock. It carries out the scheduler's actions, and checks each against the promises."""

import heapq
import itertools
import random
from dataclasses import replace
from math import inf

from llamasup.config.schema import Priority
from llamasup.policy.cuts import Cut
from llamasup.policy.reason import Reason, Why
from llamasup.policy.swap_state import Clearance, Grant, Load, Phase, PutBack, Refuse, SwapRules, Unload, Vet
from llamasup.policy.swaps import Scheduler
from llamasup.policy.waiting import Ticket

FAILED = Reason("load_failed", "it failed")


class World:
    def __init__(
        self, dice=None, *, slots=4, load_seconds=2.0, faults=0.0, sizes=None, room=100, shared_cache=None, **rules
    ):
        """`dice` decides which steps meet one of the `faults`. Hypothesis can shrink the ones that it made."""
        self.shared_cache = shared_cache
        self.random = dice or random.Random(0)
        self.scheduler = Scheduler(SwapRules(**rules))
        self.slots = slots
        self.load_seconds = load_seconds
        self.load_seconds_of = {}  # for the models that differ
        self.unload_seconds = 0.05
        self.faults = faults
        self.sizes = sizes or {}
        self.room = room
        self.checks_reasons = True  # which takes most of a run's time
        self.checks_rest = False  # that an event leaves nothing for a tick at the same moment to do
        self.now = 0.0
        self.work = {}  # seconds that each unfinished ticket needs
        self.running = set()
        self.broken = set()
        self.started = {}
        self.ended = {}
        self.outcomes = {}
        self.processes = {}  # model: a token for the life of its process
        self.loads = []
        self.when_answered = {}
        self.tool_calls = set()  # the tickets whose answers end in one
        self._events = []
        self._order = itertools.count()

    def at(self, moment, step):
        heapq.heappush(self._events, (moment, next(self._order), step))

    def request(self, moment, model, seconds=1.0, priority=Priority.INTERACTIVE, **traits):
        ticket = Ticket(model, priority, moment, **traits)
        self.at(moment, lambda: self._enqueue(ticket, seconds))
        return ticket

    def agent(self, moment, model, turns, seconds=1.0, gap=1.0, *, calls_tools=True, **traits):
        """Starts a conversation that asks again `gap` after each answer. Returns its tickets, as they come."""
        tickets = []
        traits = {"conversation": f"agent of {model}", "client": f"agent of {model}", **traits}

        def ask(moment):
            has_a_result = calls_tools and bool(tickets)
            ticket = self.request(moment, model, seconds, ends_with_a_tool_result=has_a_result, **traits)
            tickets.append(ticket)
            if len(tickets) < turns:
                self.when_answered[ticket] = lambda: ask(self.now + gap)
            if len(tickets) < turns and calls_tools:
                self.tool_calls.add(ticket)

        ask(moment)
        return tickets

    def batch(self, moment, model, lines, seconds=1.0, *, client="", tells_its_size=True):
        """Starts a batch that keeps the slots full and one line waiting. Returns its tickets, as they come."""
        tickets = []

        def send(moment):
            if len(tickets) < lines:
                unsent = lines - len(tickets) - 1 if tells_its_size else None
                traits = {"is_batch": True, "unsent_lines": unsent, "client": client}
                tickets.append(self.request(moment, model, seconds, Priority.BACKGROUND, **traits))
                self.when_answered[tickets[-1]] = lambda: send(self.now)

        for _ in range(self.slots + 1):
            send(moment)
        return tickets

    def cancel(self, moment, ticket):
        self.at(moment, lambda: self._leave(ticket, "cancelled") if ticket in self.work else [])

    def reconsider(self, moment, ticket, away_seconds=0.01):
        """Has the ticket's pool choose again, and choose the same model, if the ticket still waits by then."""

        def leave():
            if ticket not in self.scheduler.waiting:
                return []
            seconds = self.work.pop(ticket)
            self.at(self.now + away_seconds, lambda: self._enqueue(ticket, seconds))
            return self.scheduler.on_reconsidered(ticket, self.now)

        self.at(moment, leave)

    def run(self, until=inf):
        for _ in range(100_000):
            next_event = self._events[0][0] if self._events else inf
            moment = min(next_event, self.scheduler.wake_at)
            if moment == inf or moment > until:
                return self
            assert moment >= self.now
            self.now = moment
            actions = heapq.heappop(self._events)[2]() if moment == next_event else self.scheduler.on_tick(moment)
            for action in actions:
                self._carry_out(action)
            self._check()
        raise AssertionError("the scheduler never comes to rest")

    def waited(self, ticket):
        return self.started[ticket] - ticket.arrived

    def _enqueue(self, ticket, seconds):
        self.work[ticket] = seconds
        return self.scheduler.on_request(ticket, self.now)

    def _leave(self, ticket, outcome):
        self._end(ticket, outcome)
        if ticket not in self.running:
            return self.scheduler.on_cancel(ticket, self.now)
        self.running.remove(ticket)
        calls_a_tool = ticket in self.tool_calls
        return self.scheduler.on_release(ticket, self.now, answered=outcome == "answered", calls_a_tool=calls_a_tool)

    def _end(self, ticket, outcome):
        assert ticket not in self.outcomes, "a request ended twice"
        self.outcomes[ticket] = outcome
        self.ended[ticket] = self.now
        del self.work[ticket]
        if outcome == "answered" and ticket in self.when_answered:
            self.when_answered[ticket]()

    def _carry_out(self, action):
        match action:
            case Grant(ticket):
                assert ticket not in self.running
                assert ticket.interactive or not self.scheduler.is_held
                assert self.scheduler.residents[ticket.model].phase is Phase.LOADED
                self.running.add(ticket)
                self.started[ticket] = self.now
                self.at(
                    self.now + self.work[ticket], lambda: self._leave(ticket, "answered") if ticket in self.work else []
                )
            case Refuse(ticket, reason):
                assert ticket not in self.running
                self._end(ticket, reason.code)
            case PutBack(ticket, Cut.OVERDUE):
                assert ticket.can_continue
                self.at(self.now, lambda: self._put_aside(ticket))
            case PutBack(ticket):
                assert not ticket.interactive
                assert ticket.is_batch or ticket.can_restart
                self.at(self.now, lambda: self._requeue(ticket))
            case Vet(model):
                self.at(self.now + 0.01, lambda: self._vetted(model))
            case Load(model):
                assert model not in self.processes
                life = self.processes[model] = object()
                self.loads.append(model)
                seconds = self.load_seconds_of.get(model, self.load_seconds)
                self.at(self.now + seconds, lambda: self._loaded(model, life))
            case Unload(model, reason):
                assert reason is FAILED or all(t.model != model for t in self.running), "unloaded while serving"
                self.processes[model] = None
                self.at(self.now + self.unload_seconds, lambda: self._unloaded(model))

    def _requeue(self, ticket):
        if ticket not in self.running:
            return []
        again = replace(ticket, can_restart=True)
        seconds = self.work[ticket]
        self.at(self.now, lambda: self._enqueue(again, seconds))
        return self._leave(ticket, "put back")

    def _put_aside(self, ticket):
        if ticket not in self.running:
            return []
        again = replace(ticket, arrived=self.now, is_resumed=True)
        seconds_left = self.started[ticket] + self.work[ticket] - self.now
        self.at(self.now, lambda: self._enqueue(again, seconds_left))
        return self._leave(ticket, "put aside")

    def _meets_a_fault(self):
        """A draw shrinks towards 0, which must mean that nothing goes wrong."""
        return self.faults > 0 and self.random.randrange(100) >= 100 * (1 - self.faults)

    def _vetted(self, model):
        if self._meets_a_fault():
            return self.scheduler.on_denied(model, Reason("vram_busy", "busy"), self.now)
        return self.scheduler.on_cleared(model, Clearance(self.sizes.get(model, 1), self.room), self.now)

    def _loaded(self, model, life):
        if self.processes.get(model) is not life:
            return []
        if model in self.broken or self._meets_a_fault():
            return self.scheduler.on_failed(model, FAILED, self.now)
        if self._meets_a_fault():
            self.at(self.now + self.random.uniform(0, 5), lambda: self._crash(model, life))
        return self.scheduler.on_loaded(model, self.slots, self.now, self.shared_cache)

    def _crash(self, model, life):
        if self.processes.get(model) is not life:
            return []
        for ticket in [t for t in self.running if t.model == model]:
            self.at(
                self.now + self.random.uniform(0, 0.2), lambda t=ticket: self._leave(t, "cut") if t in self.work else []
            )
        return self.scheduler.on_failed(model, FAILED, self.now)

    def _unloaded(self, model):
        del self.processes[model]
        return self.scheduler.on_unloaded(model, self.now)

    def _check(self):
        assert len(self.processes) <= self.scheduler.rules.models_max
        assert sum(self.sizes.get(model, 1) for model in self.processes) <= self.room
        assert all(resident.slots_in_use <= self.slots for resident in self.scheduler.residents.values())
        assert set(self.scheduler.waiting) == self.work.keys() - self.running
        assert not (self.checks_rest and self.scheduler.on_tick(self.now)), "an action was left for later"
        for ticket in self.scheduler.waiting.heads() if self.checks_reasons else ():
            self._check_reason(ticket, self.scheduler.why(ticket, self.now))

    def _check_reason(self, ticket, reason):
        """What a waiter is told must be true of the world."""
        is_held = self.scheduler.is_held and not ticket.interactive
        assert (reason.code == Why.PAUSED) == is_held
        assert reason.seconds_left is None or 0 <= reason.seconds_left < inf
        match reason.code:
            case Why.SLOTS_BUSY:
                assert self.processes.get(ticket.model)
                assert any(other.model == ticket.model for other in self.running)
            case Why.SWAP_QUEUED:
                is_for_a_kept_one = self.scheduler.seat_of(reason.text.split()[0]).is_kept
                assert is_for_a_kept_one or any(other.model != ticket.model for other in self.scheduler.waiting)
            case Why.SWAPPING | Why.DRAINING:
                assert reason.text.split()[0] in self.processes
            case Why.BACKOFF | Why.MEMORY:
                assert ticket.model not in self.processes
            case Why.INTERACTIVE_FIRST:
                assert not ticket.interactive
