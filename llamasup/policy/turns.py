"""Decides how long a loaded model keeps the card while others wait, and whose model comes next.

1. A *question* is an interactive request that is not in mid-loop: it follows no tool call, and does not come from a
   script. It goes before agents, and waits at most 30 s for the loaded model's turn to end.
2. For an agent, the loaded model's turn ends once the agent has waited 12 s and ten swap costs, but no sooner than two
   swap costs after that model's load ended. If several models wait, the highest of their swap costs counts.
   Background requests wait like agents, but for a model in interactive use at most as long as `patience`.
3. A `max_wait` that is a duration replaces rules 1, 2 and 5: every interactive request waits at most that long for a
   turn to end. A question goes before agents only once an agent's load has passed it.
4. Among equal interactive requests, the model that most of them want is next. Once the oldest request has waited 30 s,
   or `max_wait`, its model is next. For an agent, that takes two thirds of the wait of rule 2 instead.
5. An agent that has waited long, while several questions went first, goes before the next ones, so that it does not
   starve. Only one such agent goes before any one question.
6. Within its turn, an idle model is *held* for a conversation's next request while that is likely enough to come.
   It is also held for a retry, if an answer was cut short after a long wait. It is not held for a client that
   seems to have moved to the rival's model.
7. Once its turn is over, a model admits a new request only if it is a question that goes before a waiting agent, or is
   so short that a running answer is likely to outlast it. Such requests also slow that answer, so together they may
   take only a quarter of the time that it has run.
8. Among agents, a model that needs less of the card's time for each request serves more requests in the same time. So
   it gets longer turns and holds than its rival, and wins a tie under rule 4. A request's time is that of a usual
   answer plus the tool call after it, or plus a script's pause.
9. A retry's wait includes that of its earlier tries (see retries.py).
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from llamasup.policy.habits import Away, Habits
from llamasup.policy.swap_state import Resident, SwapRules
from llamasup.policy.timings import Timings
from llamasup.policy.waiting import Ticket, WaitingRoom

QUESTION_SECONDS = 30
STARVING_QUESTIONS = 5

# These are multiples of the swap cost, which is the seconds that one swap between the two models takes.
TURN = 2  # the shortest turn against agents, from the end of the model's load
AGENTS_WAIT = 10  # how long an agent waits before the loaded model's turn ends
STARVATION = 30
HOLD_GAIN = 0.8  # what a hold saves if the next request comes in time
GREATEST_EXTRA_HOLD_GAIN = 0.25  # with more, a hold could last longer than the quick swap that it saves
SHORTEST_HOLD = 0.025  # this catches a script's next request before the script's gaps are known
HOLD_TAPER = 3  # over this last part of a turn, the gain of a hold falls to zero
LONGEST_COUNTED_GAP = 2  # a longer tool call loses the card, and so takes no more of its time
BATCH_TURN = 10  # in load times, so batches of different models spend at most a tenth of their time on swaps

# These are added to the above or limit them, so that the rules also suit very quick and very slow loads.
EXTRA_AGENTS_WAIT_SECONDS = 12
EXTRA_HOLD_GAIN_SECONDS = 1
EXTRA_HOLD_TAPER_SECONDS = 15
SHORTEST_HOLD_CAP_SECONDS = 0.3
SHORTEST_STARVATION_SECONDS = 300

# An answer that has run for some time is unlikely to end within this share of that time.
SHARE_SURELY_LEFT = 0.25
LONGEST_SHORT_REQUEST_SECONDS = QUESTION_SECONDS  # if that answer does end, a waiting person loses at most this long
# Rule 8 multiplies a hold's worth by at most this factor, and divides a turn by it.
GREATEST_FAVOUR = 2
# Rule 8 lengthens a turn by at most this smaller factor, since a longer turn makes the slower model's clients wait.
GREATEST_STRETCH = 1.2
CLEARLY_QUICKER = 1.2  # a smaller difference between two models is taken for chance
SHARE_OVERTAKEN = 2 / 3  # other agents may go first until an agent has waited this share of the wait of rule 2


class Hold(NamedTuple):
    """Says until when an idle model waits for one conversation's next request."""

    away: Away
    until: float


@dataclass
class Turns:
    waiting: WaitingRoom
    habits: Habits = field(default_factory=Habits)
    timings: Timings = field(default_factory=Timings)
    _went_first_at: deque[float] = field(default_factory=lambda: deque(maxlen=STARVING_QUESTIONS))  # the oldest first

    def next_among(self, candidates: list[Ticket], rules: SwapRules, now: float) -> tuple[Ticket, float]:
        """Returns the waiter whose model loads next, and the time at which to choose again (rules 1, 4, 5 and 8).

        Before that time, only an event can change the choice. `candidates` must be sorted by `Ticket.rank`.
        """
        if len(candidates) == 1 or not candidates[0].interactive:
            return candidates[0], inf
        equals = sorted((ticket for ticket in candidates if ticket.interactive), key=self.waiting.since)
        first = equals[0]
        starves_at = inf
        is_an_agent_first = rules.max_wait is None and not self.waiting.is_question(first)
        if is_an_agent_first and not any(map(self.waiting.was_passed, equals)):
            starves_at = self.starves_at(first)
            if now >= starves_at:
                return first, inf
        if rules.max_wait is None or any(map(self.waiting.was_passed, equals)):
            equals = list(filter(self.waiting.is_question, equals)) or equals
        oldest = equals[0]
        are_agents = rules.max_wait is None and not self.waiting.is_question(oldest)
        oldest_goes_at = self.waiting.since(oldest) + plain_wait(rules)
        if are_agents:
            cost = self.timings.own_swap_cost(oldest.model)
            oldest_goes_at = self.waiting.since(oldest) + SHARE_OVERTAKEN * _agents_wait(cost)
        if now >= oldest_goes_at:
            return oldest, starves_at
        # With oldest first, two groups of clients that rotate over the models could stay one model apart, and cause
        # swaps for ever. Serving the most wanted model first joins them into one group.
        requests = {ticket: self.waiting.interactive_for(ticket.model) for ticket in equals}
        most_requests = max(requests.values())
        most_wanted = [ticket for ticket in equals if requests[ticket] == most_requests]
        chosen = self._quickest_of(most_wanted) if are_agents else most_wanted[0]
        return chosen, min(starves_at, oldest_goes_at)

    def on_question_went_first(self, now: float) -> None:
        """Notes that a question has gone before a request that waits for another model.

        The question has started on the model that is to be evicted, is the first request of a newly loaded model, or
        has been called off during its model's load.
        """
        self._went_first_at.append(now)

    def starves_at(self, agent: Ticket) -> float:
        """Returns the time from which a waiting agent goes before questions (rule 5).

        That is never, as long as fewer than `STARVING_QUESTIONS` have gone first. Its wait is then due to other agents.
        """
        if len(self._went_first_at) < STARVING_QUESTIONS or self._went_first_at[0] < self.waiting.since(agent):
            return inf
        return self.waiting.since(agent) + self.starvation_seconds(agent.model)

    def starvation_seconds(self, model: str) -> float:
        """Returns how long a request for `model` must have waited before it can count as starving."""
        return max(SHORTEST_STARVATION_SECONDS, STARVATION * self.timings.own_swap_cost(model))

    def overtakes_until(self, ticket: Ticket, rival: Ticket, rules: SwapRules) -> float:
        """Returns the time until which `ticket` may go before `rival`, although the turn of its model is over.

        The result is minus infinity unless `ticket` is a question, `rival` is an agent and `max_wait` is `auto` (rules
        1 and 5). If such a question waited instead, its model would be unloaded, only to be the first to load again.
        """
        if rules.max_wait is None and self.waiting.is_question(ticket) and not self.waiting.is_question(rival):
            return self.starves_at(rival)
        return -inf

    def ends_at(self, resident: Resident, in_line: Sequence[Ticket], rules: SwapRules) -> float:
        """Returns the time at which the loaded model's turn ends, which is as soon as one waiter has waited enough.

        `in_line` has the tickets that wait for the model's place, and must not be empty.
        """
        # The loaded model gets the card back only after everyone in line, so the dearest of their swaps counts.
        cost = max(self.timings.swap_cost(resident.model, waiter.model) for waiter in in_line)
        return min(self._ends_for(waiter, resident, rules, cost) for waiter in in_line)

    def held_until(self, resident: Resident, rival: Ticket, ends_at: float) -> float:
        """Returns the time until which the idle `resident` is held for a conversation's next request (rule 6).

        The result is never later than `ends_at`, the end of the model's turn.
        """
        moments = [hold.until for hold in self.holds_of(resident, rival, ends_at)]
        return min(max([*moments, retry_awaited_until(resident, rival)]), ends_at)

    def holds_of(self, resident: Resident, rival: Ticket, ends_at: float) -> list[Hold]:
        """Returns a hold for each conversation that `resident` may wait for, in a turn that lasts until `ends_at`."""
        worth_seconds = self.worth_of_a_hold(resident, rival, resident.last_used, ends_at)
        cost = self.timings.swap_cost(resident.model, rival.model)
        at_least = min(SHORTEST_HOLD * cost, SHORTEST_HOLD_CAP_SECONDS)
        everyone = self.habits.away_from(resident.model)
        awaited = (away for away in everyone if away.is_interactive or not rival.interactive)
        others = (away for away in awaited if not self._has_changed_models(away, rival))
        return [Hold(away, away.since + max(away.gaps.best_hold(worth_seconds), at_least)) for away in others]

    def worth_of_a_hold(self, resident: Resident, rival: Ticket, idle_at: float, ends_at: float) -> float:
        """Returns the seconds that are saved if a next request for `resident` comes before `rival` has evicted it.

        The hold would begin at `idle_at`, in a turn that lasts until `ends_at`.
        """
        if idle_at >= ends_at:
            return 0
        cost = self.timings.swap_cost(resident.model, rival.model)
        gain_seconds = HOLD_GAIN * cost + min(EXTRA_HOLD_GAIN_SECONDS, GREATEST_EXTRA_HOLD_GAIN * cost)
        # Near the end of a turn the swap comes soon anyway, so putting it off saves less.
        taper_seconds = HOLD_TAPER * cost + EXTRA_HOLD_TAPER_SECONDS
        if not self.waiting.is_question(rival):  # a short turn, as under `max_wait`, would otherwise have no holds
            began_at = max(resident.since, self.waiting.since(rival))
            taper_seconds = min(taper_seconds, ends_at - min(began_at, idle_at))
        share_left = (ends_at - idle_at) / taper_seconds
        # A slower model's hold is not cut. A hold just shorter than its tool calls would leave it one request a load.
        favour = max(self._favour(resident.model, rival.model), 1)
        return gain_seconds * min(share_left, 1) * favour

    def is_short(self, ticket: Ticket) -> bool:
        """Tells whether a request takes `LONGEST_SHORT_REQUEST_SECONDS` at most, at its model's measured speed."""
        timing = self.timings.of[ticket.model]
        return ticket.size is not None and timing.seconds_for(ticket.size) <= LONGEST_SHORT_REQUEST_SECONDS

    def start_after_turn(
        self, ticket: Ticket, resident: Resident, turn_ended_at: float, put_aside_after: float, now: float
    ) -> float:
        """Returns the time from which rule 7 lets a short request use a model whose turn is over, or else infinity.

        An answer that can be continued will be put aside for the rival once it has run for `put_aside_after` seconds.
        """
        if not (ticket.size and self.is_short(ticket)):
            return inf
        timing = self.timings.of[resident.model]
        seconds = timing.seconds_for(ticket.size)
        # A request that was itself admitted by this rule must not prolong the turn.
        admitted = {lease: lease.size for lease, at in resident.leases.items() if lease.size and at > turn_ended_at}
        seconds_used = resident.seconds_after_turn + sum(map(timing.seconds_for, admitted.values()))
        starts = []
        for lease, granted_at in resident.leases.items():
            if lease in resident.put_back or lease in admitted:
                continue
            longest_run = timing.seconds_for(lease.size) if lease.size else inf
            if lease.can_continue and lease not in resident.staying:
                longest_run = min(longest_run, put_aside_after)
            start = max(granted_at + (seconds_used + seconds) / SHARE_SURELY_LEFT, now)
            if start + seconds < granted_at + longest_run:
                starts.append(start)
        return min(starts, default=inf)

    def _ends_for(self, waiter: Ticket, resident: Resident, rules: SwapRules, swap_cost: float) -> float:
        """Returns the time at which `waiter` has waited long enough for the turn of `resident` to end.

        That depends on `max_wait`, and on whether the waiter is a batch line, a question or an agent (rules 1, 2, 3 and
        8).
        """
        if waiter.is_batch:
            # A load that a pause may have frozen is not timed, so the model may have no usual time yet.
            load_seconds = self.timings.of[resident.model].load_seconds or resident.load_seconds
            turn = max(plain_wait(rules), BATCH_TURN * load_seconds)
            return max(waiter.arrived, resident.since) + turn
        if rules.max_wait is not None or self.waiting.is_question(waiter):
            return self.waiting.since(waiter) + plain_wait(rules)
        stretch = min(self._favour(resident.model, waiter.model), GREATEST_STRETCH)
        agents_wait = stretch * _agents_wait(swap_cost)
        if not waiter.interactive and resident.last_interactive > resident.since:
            agents_wait = min(agents_wait, rules.patience)
        return max(self.waiting.since(waiter) + agents_wait, resident.since + TURN * swap_cost)

    def _quickest_of(self, agents: list[Ticket]) -> Ticket:
        """Returns the one of `agents` whose model needs the least time for a request (rule 8).

        The first agent is returned unless another's model is clearly quicker.
        """
        first = agents[0]
        quickest = max(agents, key=lambda agent: self._favour(agent.model, first.model))
        return quickest if self._favour(quickest.model, first.model) > CLEARLY_QUICKER else first

    def _favour(self, model: str, other: str) -> float:
        """Returns how many times quicker `model` is than `other`, within limits, or 1 if that is unknown (rule 8)."""
        cost = self.timings.swap_cost(model, other)
        ours = self._seconds_per_request(model, cost)
        theirs = self._seconds_per_request(other, cost)
        if not (ours and theirs):
            return 1
        return min(max(theirs / ours, 1 / GREATEST_FAVOUR), GREATEST_FAVOUR)

    def _seconds_per_request(self, model: str, swap_cost: float) -> float:
        """Returns how long a model usually has the card for one request, or 0 before it has answered any."""
        answer_seconds = self.timings.of[model].answer_seconds
        gaps = self.habits.loop_gaps_of(model)
        if not (answer_seconds and gaps):
            return answer_seconds
        return answer_seconds + gaps.mean_capped_at(LONGEST_COUNTED_GAP * swap_cost)

    def _has_changed_models(self, away: Away, rival: Ticket) -> bool:
        """Tells whether the conversation's client seems to have moved to the rival's model, and won't be back soon."""
        if rival.arrived < away.since or rival.client != away.client:
            return False
        if self.waiting.is_question(rival) or not away.is_on_a_tool_call:
            return True
        # The tool call has handed the work to the rival's model, unless the client runs agents side by side.
        return not self.habits.runs_models_at_once(away.client, rival.arrived)


def retry_awaited_until(resident: Resident, rival: Ticket) -> float:
    """Returns the time until which `resident` waits for a client's next try, or minus infinity if it does not.

    It does not wait if `rival` is a newer request of that same client.
    """
    retry = resident.awaited_retry
    if not retry or (rival.client == retry.client and rival.arrived >= retry.since):
        return -inf
    return retry.until


def plain_wait(rules: SwapRules) -> float:
    """Returns the most seconds that a person waits for a turn to end."""
    return QUESTION_SECONDS if rules.max_wait is None else rules.max_wait


def _agents_wait(swap_cost: float) -> float:
    """Returns the seconds that an agent waits for a turn to end by rule 2, before rule 8 adjusts them."""
    return EXTRA_AGENTS_WAIT_SECONDS + AGENTS_WAIT * swap_cost
