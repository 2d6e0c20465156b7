"""Estimates how much longer a request waits, from what loads and answers have taken. It decides nothing."""

from collections.abc import Sequence
from dataclasses import dataclass

from llamasup.policy.swap_state import Phase, Resident, SwapRules
from llamasup.policy.turns import Turns
from llamasup.policy.waiting import Ticket

# What has already taken longer than usual is expected to take this share of its time again.
_SHARE_OF_AN_OVERRUN = 0.5
_TURNS_OF_A_LOOP = 5  # since four of five tool calls return soon enough to be waited for


@dataclass(frozen=True)
class Obstacles:
    """Holds all that stands between a ticket and its start."""

    own: Resident | None  # its own model
    rival: Ticket | None
    victims: Sequence[Resident]  # of the rival
    near: Sequence[Resident]  # the models whose loads and unloads its own would wait for
    others: Sequence[Ticket]  # the first of each lane that waits for the same places
    is_shut_out: bool  # its model is loaded, and its turn is over


def seconds_to_wait(ticket: Ticket, obstacles: Obstacles, turns: Turns, rules: SwapRules, now: float) -> float | None:
    """Returns the estimate, or nothing before any load has been timed."""
    timings = turns.timings
    if not timings.load_seconds(ticket.model):
        return None
    own = obstacles.own
    if own and own.phase is not Phase.UNLOADING and not own.retiring and not obstacles.is_shut_out:
        return _until_settled(own, turns, now) + _until_a_slot_is_free(ticket, own, turns, now)
    in_the_way = (*obstacles.near, *obstacles.victims)
    settled_at = now + max((_until_settled(each, turns, now) for each in in_the_way), default=0)
    leaving = [each for each in (*obstacles.victims, own) if each and each.phase is not Phase.UNLOADING]
    gone_at = (_until_it_leaves(each, obstacles.rival or ticket, turns, rules, settled_at) for each in leaving)
    seconds = max(gone_at, default=settled_at) - now
    is_question = rules.max_wait is None and turns.waiting.is_question(ticket)
    ahead = {head.model for head in obstacles.others if head.rank < ticket.rank and not is_question}
    if obstacles.rival:
        ahead.add(obstacles.rival.model)
    for model in ahead - {ticket.model, *(resident.model for resident in obstacles.near)}:
        timing = timings.of[model]
        seconds += timings.load_seconds(model) + timing.answer_seconds + timing.unload_seconds
    return seconds + timings.load_seconds(ticket.model)


def _until_settled(resident: Resident, turns: Turns, now: float) -> float:
    """Returns the seconds until a load or an unload is over."""
    if resident.phase is Phase.LOADING:
        return _left_of(turns.timings.load_seconds(resident.model), now - resident.since)
    if resident.unloading_since is not None:
        return _left_of(turns.timings.of[resident.model].unload_seconds, now - resident.unloading_since)
    return 0


def _until_a_slot_is_free(ticket: Ticket, resident: Resident, turns: Turns, now: float) -> float:
    usual_seconds = turns.timings.of[resident.model].answer_seconds
    rounds = turns.waiting.ahead_of(ticket) // resident.slots if resident.slots else 0
    has_a_slot = ticket not in turns.waiting and resident.slots_in_use < resident.slots
    ends = [] if has_a_slot else [_left_of(usual_seconds, now - granted_at) for granted_at in resident.leases.values()]
    return min(ends, default=0) + rounds * usual_seconds


def _until_it_leaves(resident: Resident, rival: Ticket, turns: Turns, rules: SwapRules, now: float) -> float:
    """Returns the moment at which the resident is gone. An agent in mid-loop is expected to go on for a while."""
    timing = turns.timings.of[resident.model]
    ends = [_left_of(timing.answer_seconds, now - granted_at) for granted_at in resident.leases.values()]
    idle_at = now + (timing.answer_seconds if resident.phase is Phase.LOADING else max(ends, default=0))
    turn_ends_at = turns.ends_at(resident, rival, rules)
    if not resident.retiring:
        looping_seconds = _TURNS_OF_A_LOOP * timing.answer_seconds if resident.serves_a_loop else 0
        loop_ends_at = min(idle_at + looping_seconds, turn_ends_at)
        idle_at = max(idle_at, loop_ends_at, turns.held_until(resident, rival, turn_ends_at))
    return idle_at + timing.unload_seconds


def _left_of(usual_seconds: float, elapsed: float) -> float:
    return max(usual_seconds - elapsed, _SHARE_OF_AN_OVERRUN * (elapsed - usual_seconds), usual_seconds / 10)
