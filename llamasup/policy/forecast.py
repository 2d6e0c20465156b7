"""Estimates how much longer a request will wait, from the times of past loads and answers.

The estimate is only reported, and does not affect scheduling.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, inf

from llamasup.policy.long_answers import in_the_way_of
from llamasup.policy.slots import must_be_put_back
from llamasup.policy.swap_state import Phase, Resident, SwapRules
from llamasup.policy.turns import Turns
from llamasup.policy.waiting import Ticket

# A load, unload or answer that has overrun its usual time is expected to need this share of the overrun in addition.
_SHARE_OF_AN_OVERRUN = 0.5
# An agent is expected to take this many more turns, since four in five tool calls return soon enough for the model to
# be held.
_TURNS_OF_A_LOOP = 5


@dataclass(frozen=True)
class Obstacles:
    """Holds all that stands between a ticket and its start."""

    own: Resident | None  # the ticket's own model, if that is resident
    rival: Ticket | None
    victims: Sequence[Resident]  # the models that must be evicted for the rival
    near: Sequence[Resident]  # the models that cannot load or unload at the same time as the ticket's
    others: Sequence[Ticket]  # the head of each queue lane whose model counts in the same `models_max`
    is_shut_out: bool  # the ticket's model is loaded, but that model's turn is over


def seconds_to_wait(ticket: Ticket, obstacles: Obstacles, turns: Turns, rules: SwapRules, now: float) -> float | None:
    """Returns the estimated seconds until `ticket` starts, or None if its server has had no load timed yet."""
    timings = turns.timings
    if not timings.load_seconds(ticket.model):
        return None
    own = obstacles.own
    if own and own.phase is not Phase.UNLOADING and not own.retiring and not obstacles.is_shut_out:
        return _until_settled(own, turns, now) + _until_a_slot_is_free(ticket, own, turns, rules, now)
    in_the_way = (*obstacles.near, *obstacles.victims)
    settled_at = now + max((_until_settled(each, turns, now) for each in in_the_way), default=0)
    leaving = [each for each in (*obstacles.victims, own) if each and each.phase is not Phase.UNLOADING]
    gone_at = (_until_it_leaves(each, ticket, obstacles.rival or ticket, turns, rules, settled_at) for each in leaving)
    seconds = max(gone_at, default=settled_at) - now
    earlier = [head for head in obstacles.others if head.rank < ticket.rank]
    if rules.max_wait is None and turns.waiting.is_question(ticket):  # which goes before agents
        earlier = list(filter(turns.waiting.is_question, earlier))
    is_next = obstacles.rival is not None and obstacles.rival.model == ticket.model
    ahead = set() if is_next else {head.model for head in earlier}
    if obstacles.rival:
        ahead.add(obstacles.rival.model)
    for model in ahead - {ticket.model, *(resident.model for resident in obstacles.near)}:
        timing = timings.of[model]
        seconds += timings.load_seconds(model) + timing.answer_seconds + timing.unload_seconds
    return seconds + timings.load_seconds(ticket.model) + _seconds_of_those_ahead(ticket, turns)


def _until_settled(resident: Resident, turns: Turns, now: float) -> float:
    """Returns the seconds until `resident` has finished loading or unloading, or zero if it is doing neither."""
    if resident.phase is Phase.LOADING:
        return _left_of(turns.timings.load_seconds(resident.model), now - resident.since)
    if resident.unloading_since is not None:
        return _left_of(turns.timings.of[resident.model].unload_seconds, now - resident.unloading_since)
    return 0


def _until_a_slot_is_free(ticket: Ticket, resident: Resident, turns: Turns, rules: SwapRules, now: float) -> float:
    has_a_slot = ticket not in turns.waiting and resident.slots_in_use < resident.slots
    ends = [] if has_a_slot else _seconds_left_of_leases(resident, ticket, turns, rules, now, needs_a_swap=False)
    return min(ends, default=0) + _seconds_of_those_ahead(ticket, turns)


def _seconds_of_those_ahead(ticket: Ticket, turns: Turns) -> float:
    """Returns the seconds that the ticket's model needs for the requests that wait ahead of `ticket`.

    These requests are taken to run in rounds, each of which fills all the model's slots. Only full rounds count.
    """
    timing = turns.timings.of[ticket.model]
    rounds = turns.waiting.ahead_of(ticket) // timing.slots if timing.slots else 0
    return rounds * timing.answer_seconds


def _seconds_left_of_leases(
    resident: Resident, waiter: Ticket, turns: Turns, rules: SwapRules, now: float, *, needs_a_swap: bool
) -> list[float]:
    """Returns the seconds until each lease on `resident` ends by itself, or is interrupted for `waiter`."""
    usual_seconds = turns.timings.of[resident.model].answer_seconds
    left = {lease: _left_of(usual_seconds, now - granted_at) for lease, granted_at in resident.leases.items()}
    left |= dict.fromkeys(resident.put_back, 0)
    if waiter.interactive and rules.makes_way:
        left |= dict.fromkeys(must_be_put_back(resident, 1, is_leaving=needs_a_swap), 0)
    if turns.waiting.is_question(waiter):
        put_aside, due_at = in_the_way_of(waiter, resident, turns, rules, needs_a_swap=needs_a_swap)
        for lease in put_aside:
            left[lease] = min(left[lease], max(due_at - now, 0))
    return list(left.values())


def _until_it_leaves(
    resident: Resident, ticket: Ticket, rival: Ticket, turns: Turns, rules: SwapRules, now: float
) -> float:
    """Returns the estimated time at which `resident` will have been unloaded for `rival`.

    `ticket` is the request whose wait is being estimated, and may be `rival` itself. If it is a question, long answers
    may be interrupted for it. If `resident` is serving an agent's loop of tool calls, the loop is expected to go on for
    a few more requests.
    """
    timing = turns.timings.of[resident.model]
    most_urgent = rival if turns.waiting.is_question(rival) or not turns.waiting.is_question(ticket) else ticket
    ends = _seconds_left_of_leases(resident, most_urgent, turns, rules, now, needs_a_swap=True)
    idle_at = now + max(ends, default=0)
    if not resident.retiring:
        idle_at += _seconds_of_its_queue(resident, rival, turns)
        turn_ends_at = turns.ends_at(resident, rival, rules)
        looping_seconds = _TURNS_OF_A_LOOP * timing.answer_seconds if resident.serves_a_loop else 0
        loop_ends_at = min(idle_at + looping_seconds, turn_ends_at)
        idle_at = max(idle_at, loop_ends_at, turns.held_until(resident, rival, turn_ends_at))
    return idle_at + timing.unload_seconds


def _seconds_of_its_queue(resident: Resident, rival: Ticket, turns: Turns) -> float:
    """Returns the seconds that `resident` needs for the waiting requests that are sure to go before `rival`."""
    timing = turns.timings.of[resident.model]
    latest_arrival = inf if resident.phase is Phase.LOADING else max(rival.arrived, resident.since)
    waiting = turns.waiting.ahead_of(Ticket(resident.model, rival.priority, latest_arrival))
    return ceil(waiting / (timing.slots or max(waiting, 1))) * timing.answer_seconds


def _left_of(usual_seconds: float, elapsed: float) -> float:
    return max(usual_seconds - elapsed, _SHARE_OF_AN_OVERRUN * (elapsed - usual_seconds), usual_seconds / 10)
