"""Estimates how long agents and scripts will keep a loaded model from its rival.

A loop goes on for as long as each next request comes within the model's hold, and at most until the model's turn ends.
The estimate is only reported, and does not affect scheduling.
"""

from math import exp, log

from llamasup.policy.swap_state import Resident
from llamasup.policy.turns import Turns
from llamasup.policy.waiting import Ticket


def end_of_loops(resident: Resident, rival: Ticket, turns: Turns, idle_at: float, turn_ends_at: float) -> float:
    """Returns the time at which `resident` is expected to be free for `rival`.

    `idle_at` is the time at which it will have answered the requests that it has now.
    """
    if idle_at >= turn_ends_at:
        return idle_at
    holds = [hold for hold in turns.holds_of(resident, rival, turn_ends_at) if hold.until > idle_at]
    present = _count_present_loops(resident, rival, turns)
    returning = [hold.away.chance_within(hold.until - idle_at, idle_at) for hold in holds]
    loops = present + sum(returning)
    end_of_holds = min(max((hold.until for hold in holds), default=idle_at), turn_ends_at)
    if not loops:
        return end_of_holds
    if not present:
        idle_at += turns.timings.of[resident.model].answer_seconds
    looping_until = idle_at + _seconds_of_loops(resident.model, rival, turns, max(loops, 1), turn_ends_at - idle_at)
    chance = min(loops, 1)
    return chance * looping_until + (1 - chance) * end_of_holds


def _count_present_loops(resident: Resident, rival: Ticket, turns: Turns) -> int:
    """Returns how many requests in mid-loop run on `resident` or wait for it, counting a queue lane as one."""
    running = list(resident.leases) if resident.serves_a_loop else []
    waiting = [head for head in turns.waiting.heads(resident.model) if not turns.waiting.is_question(head)]
    return len([each for each in (*running, *waiting) if each.interactive or not rival.interactive])


def _seconds_of_loops(model: str, rival: Ticket, turns: Turns, loops: float, seconds_left_of_turn: float) -> float:
    """Returns for how long `loops` loops, each at the end of an answer, are expected to keep `model` in use."""
    gaps = turns.habits.loop_gaps_of(model)
    hold = gaps.best_hold(turns.worth_of_a_hold(model, rival, seconds_left_of_turn)) if gaps else 0
    if not (gaps and hold):
        return 0
    answer_seconds = turns.timings.of[model].answer_seconds
    goes_on = gaps.lasting_chance_within(hold)
    one_loop = (gaps.mean_capped_at(hold) + goes_on * answer_seconds) / (1 - goes_on)
    longest_loop = one_loop * (1 + log(loops))
    outlasts_the_turn = exp(-seconds_left_of_turn / longest_loop)
    return longest_loop * (1 - outlasts_the_turn) + outlasts_the_turn * answer_seconds / 2
