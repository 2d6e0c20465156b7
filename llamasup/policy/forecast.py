"""Estimates how much longer a request will wait, from the times of past loads, answers and tool calls.

The estimate plays the queue forward: the models in the way finish their turns, and then each model that is ahead in
line loads and has a turn. It is only reported, and does not affect scheduling.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from math import ceil, inf

from llamasup.policy.long_answers import in_the_way_of
from llamasup.policy.loops import end_of_loops
from llamasup.policy.slots import must_be_put_back
from llamasup.policy.swap_state import Phase, Resident, SwapRules
from llamasup.policy.turns import Turns
from llamasup.policy.waiting import Ticket

# A load, unload or answer that is late is expected to go on for half as long as it is late. Late or not, it is
# expected to go on for at least a tenth of its usual time.
_SHARE_OF_AN_OVERRUN = 0.5
_LEAST_SHARE_LEFT = 0.1


@dataclass(frozen=True)
class Obstacles:
    """Holds all that stands between a ticket and its start."""

    own: Resident | None  # the ticket's own model, if that is resident
    rival: Ticket | None
    victims: Sequence[Resident]  # the models that must be evicted for the rival
    near: Sequence[Resident]  # the models that cannot load or unload at the same time as the ticket's
    in_line: Sequence[Ticket]  # the first ticket of each lane that waits for a load, on the same server or card
    fitting_beside: Collection[str]  # the models in line that can stay loaded beside the ticket's model
    is_shut_out_at: Callable[[float], bool]  # whether by then the ticket's loaded model must let the rival go first
    is_rival_starving: bool  # if so, it goes first although it is background work
    retry_at: float  # the ticket's model is not loaded before this time, since it has failed


class Forecast:
    """Estimates the wait of one ticket. `rules_of` gives the rules of a model's server."""

    def __init__(
        self, ticket: Ticket, turns: Turns, rules_of: Callable[[str], SwapRules], *, are_batches_held: bool
    ) -> None:
        self._ticket = ticket
        self._turns = turns
        self._timings = turns.timings
        self._waiting = turns.waiting
        self._rules_of = rules_of
        self._are_batches_held = are_batches_held

    def seconds_to_wait(self, obstacles: Obstacles, now: float) -> float | None:
        """Returns the estimated seconds until the ticket starts, or None if its server has had no load timed yet."""
        load_seconds = self._timings.load_seconds(self._ticket.model)
        if not load_seconds:
            return None
        own = obstacles.own
        ahead = self._waiting.ahead_of(self._ticket, without_batches=self._are_batches_held)
        if own and not own.is_leaving:
            seconds = self._until_settled(own, now) + self._until_a_slot_is_free(own, now) + self._seconds_for(ahead)
            if not (obstacles.rival and obstacles.is_shut_out_at(now + seconds)):
                return seconds
            ahead = max(ahead - self._count_before(obstacles.rival, own), 0)  # these are served in the present turn
        load_begins_at = max(self._start_of_its_load(obstacles, now), obstacles.retry_at)
        return load_begins_at - now + load_seconds + self._seconds_for(ahead)

    def _start_of_its_load(self, obstacles: Obstacles, now: float) -> float:
        """Returns the time at which the ticket's model will begin to load."""
        line = sorted({*obstacles.in_line, self._ticket}, key=lambda each: each.rank)
        rival = obstacles.rival
        free_at = self._when_there_is_room(obstacles, line, now)
        # Once there is room, the scheduler chooses again from the line. But the present rival goes first in any case if
        # it evicts the ticket's own model, is starving, or is not in this line, as a kept model is not.
        is_rival_certain = obstacles.own is not None or obstacles.is_rival_starving or rival not in line
        first = rival if rival and is_rival_certain else self._first_of(line, free_at)
        while first.model != self._ticket.model:
            line = [waiter for waiter in line if waiter.model != first.model]
            loading = Resident(first.model, free_at, need_bytes=0)
            free_at += self._timings.load_seconds(first.model)
            if first.model not in obstacles.fitting_beside:
                free_at = self._when_it_has_left(loading, self._first_of(line, free_at), line, free_at)
            first = self._first_of(line, free_at)
        return free_at

    def _first_of(self, line: list[Ticket], moment: float) -> Ticket:
        first, _ = self._turns.next_among(line, self._rules_of(self._ticket.model), moment)
        return first

    def _when_there_is_room(self, obstacles: Obstacles, line: list[Ticket], now: float) -> float:
        """Returns the time at which the resident models will no longer be in the way of the next load."""
        in_the_way = (*obstacles.near, *obstacles.victims)
        settled_at = now + max((self._until_settled(each, now) for each in in_the_way), default=0)
        rival = obstacles.rival or self._ticket
        if self._ticket.interactive and not (rival.interactive or obstacles.is_rival_starving):
            rival = self._ticket  # it would go first, if it were queued
        leaving = [each for each in (*obstacles.victims, obstacles.own) if each and each.phase is not Phase.UNLOADING]
        return max((self._when_it_has_left(each, rival, line, settled_at) for each in leaving), default=settled_at)

    def _when_it_has_left(self, resident: Resident, rival: Ticket, line: list[Ticket], now: float) -> float:
        """Returns the time at which `resident` will have been unloaded for `rival`.

        `line` has the tickets that wait for its place. If `resident` is loading, `now` is the end of that load.
        """
        if resident.phase is Phase.LOADING:
            resident = replace(resident, since=now, load_seconds=now - resident.since)
        # Long answers are interrupted for a question, even if it is not the next in line.
        is_question = self._waiting.is_question
        most_urgent = self._ticket if is_question(self._ticket) and not is_question(rival) else rival
        idle_at = now + max(self._seconds_left_of_leases(resident, most_urgent, now, needs_a_swap=True), default=0)
        if not resident.retiring:
            others = [each for each in line if each.model != resident.model] if rival in line else []
            equals = [each for each in others if each.priority is rival.priority]
            turn_ends_at = self._turns.ends_at(resident, [rival, *equals], self._rules_of(rival.model))
            is_a_person_in_line = any(map(is_question, [rival, *others]))
            seconds_for_agents = turn_ends_at - idle_at if is_a_person_in_line else None
            idle_at += self._seconds_of_its_queue(resident, rival, seconds_for_agents)
            idle_at = end_of_loops(resident, rival, self._turns, idle_at, turn_ends_at)
        return idle_at + self._timings.of[resident.model].unload_seconds

    def _until_settled(self, resident: Resident, now: float) -> float:
        """Returns the seconds until `resident` has finished loading or unloading, or zero if it is doing neither."""
        if resident.phase is Phase.LOADING:
            return _left_of(self._timings.load_seconds(resident.model), now - resident.since)
        if resident.unloading_since is not None:
            return _left_of(self._timings.of[resident.model].unload_seconds, now - resident.unloading_since)
        return 0

    def _until_a_slot_is_free(self, resident: Resident, now: float) -> float:
        """Returns the seconds until the first lease ends, or zero if the ticket can start without that.

        A ticket that is queued although a slot is free waits for room in a shared cache, which a lease's end gives too.
        """
        has_a_slot = self._ticket not in self._waiting and resident.slots_in_use < resident.slots
        if has_a_slot or not self._ticket.needs_slot:
            return 0
        return min(self._seconds_left_of_leases(resident, self._ticket, now, needs_a_swap=False), default=0)

    def _seconds_for(self, ahead: int) -> float:
        """Returns the seconds for which the ticket waits behind `ahead` other requests for its model's slots.

        These requests are taken to run in rounds, each of which fills all the model's slots. Only full rounds count.
        """
        timing = self._timings.of[self._ticket.model]
        rounds = ahead // timing.slots if timing.slots and self._ticket.needs_slot else 0
        return rounds * timing.answer_seconds

    def _seconds_left_of_leases(
        self, resident: Resident, waiter: Ticket, now: float, *, needs_a_swap: bool
    ) -> list[float]:
        """Returns the seconds until each lease on `resident` ends by itself, or is interrupted for `waiter`."""
        usual_seconds = self._timings.of[resident.model].answer_seconds
        left = {lease: _left_of(usual_seconds, now - granted_at) for lease, granted_at in resident.leases.items()}
        left |= dict.fromkeys(resident.put_back, 0)
        if waiter.interactive and self._rules_of(resident.model).makes_way:
            left |= dict.fromkeys(must_be_put_back(resident, 1, is_leaving=needs_a_swap), 0)
        if self._waiting.is_question(waiter):
            rules = self._rules_of(waiter.model)
            put_aside, due_at = in_the_way_of(waiter, resident, self._turns, rules, needs_a_swap=needs_a_swap)
            for lease in put_aside:
                left[lease] = min(left[lease], max(due_at - now, 0))
        return list(left.values())

    def _seconds_of_its_queue(self, resident: Resident, rival: Ticket, seconds_for_agents: float | None) -> float:
        """Returns the seconds that `resident` needs for the waiting requests that go before `rival`.

        If `seconds_for_agents` is given, a person is in line, and agents' requests start only within that time.
        """
        timing = self._timings.of[resident.model]
        waiting = self._count_before(rival, resident)
        rounds = ceil(waiting / (timing.slots or max(waiting, 1)))
        are_all_agents = not any(map(self._waiting.is_question, self._waiting.heads(resident.model)))
        if timing.answer_seconds and seconds_for_agents is not None and are_all_agents:
            least_rounds = 1 if resident.phase is Phase.LOADING else 0
            rounds = min(rounds, max(ceil(seconds_for_agents / timing.answer_seconds), least_rounds))
        return rounds * timing.answer_seconds

    def _count_before(self, rival: Ticket, resident: Resident) -> int:
        """Returns how many of the requests that wait for `resident` are sure to go before `rival`."""
        latest_arrival = inf if resident.phase is Phase.LOADING else max(rival.arrived, resident.since)
        last = Ticket(resident.model, rival.priority, latest_arrival)
        return self._waiting.ahead_of(last, without_batches=self._are_batches_held)


def _left_of(usual_seconds: float, elapsed: float) -> float:
    overrun = elapsed - usual_seconds
    return max(-overrun, _SHARE_OF_AN_OVERRUN * overrun, _LEAST_SHARE_LEFT * usual_seconds)
