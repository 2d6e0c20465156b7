"""Estimates how long agents, scripts and batches will keep a model loaded while a request waits for another.

A *loop* is the series of requests of one such client. It keeps the model for as long as each next request comes within
the model's hold, and at most until the model's turn ends. The estimate is only reported, and does not affect
scheduling.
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
    # The rival must be a batch line too, since only then is it sure that batches are within their hours.
    if rival.is_batch and any(head.is_batch for head in turns.waiting.heads(resident.model)):
        return _end_of_batches(resident.model, turns, idle_at, turn_ends_at)
    holds = [hold for hold in turns.holds_of(resident, rival, turn_ends_at) if hold.until > idle_at]
    end_of_holds = max(turns.held_until(resident, rival, turn_ends_at), idle_at)
    present_loops = _count_present_loops(resident, rival, turns)
    return_chances = [hold.away.chance_within(hold.until - idle_at, idle_at) for hold in holds]
    expected_loops = present_loops + sum(return_chances)
    if not expected_loops:
        return end_of_holds
    # If no loop is present, one must first come back and be answered.
    answered_at = idle_at if present_loops else idle_at + turns.timings.of[resident.model].answer_seconds
    worth = turns.worth_of_a_hold(resident, rival, answered_at, turn_ends_at)
    seconds = _seconds_of_loops(resident.model, turns, worth, max(expected_loops, 1), turn_ends_at - answered_at)
    chance_of_any = min(expected_loops, 1)
    return end_of_holds + chance_of_any * max(answered_at + seconds - end_of_holds, 0)


def _end_of_batches(model: str, turns: Turns, idle_at: float, turn_ends_at: float) -> float:
    """Returns the time at which the batches that wait for `model` will have run out of lines, or out of their turn."""
    timing = turns.timings.of[model]
    end_of_turn = turn_ends_at + timing.answer_seconds / 2
    if not (timing.answer_seconds and timing.slots):
        return end_of_turn
    rounds = turns.waiting.unsent_lines_for(model) / timing.slots
    return min(idle_at + rounds * timing.answer_seconds, end_of_turn)


def _count_present_loops(resident: Resident, rival: Ticket, turns: Turns) -> int:
    """Returns about how many requests other than questions run on `resident` or wait for it.

    The running requests are all taken to be like the latest, and a queue lane counts as one request. Background work
    counts only if `rival` is background work too, since it is not held against anything else.
    """
    running = list(resident.leases) if resident.serves_a_loop else []
    waiting = [head for head in turns.waiting.heads(resident.model) if not turns.waiting.is_question(head)]
    return len([each for each in (*running, *waiting) if each.interactive or not rival.interactive])


def _seconds_of_loops(model: str, turns: Turns, worth: float, loops: float, seconds_left_of_turn: float) -> float:
    """Returns for how long `loops` loops, each at the end of an answer, are expected to keep `model` in use.

    `worth` is the seconds that a hold saves if the next request comes in time.
    """
    gaps = turns.habits.loop_gaps_of(model)
    hold = gaps.best_hold(worth) if gaps else 0
    if not (gaps and hold):
        return 0
    answer_seconds = turns.timings.of[model].answer_seconds
    # A step is a gap, and then an answer if the gap was within the hold. The number of steps is geometric.
    chance_to_go_on = gaps.lasting_chance_within(hold)
    step_seconds = gaps.mean_capped_at(hold) + chance_to_go_on * answer_seconds
    one_loop_seconds = step_seconds / (1 - chance_to_go_on)
    # Taken as exponentially distributed, the longest of n loops lasts about 1 + ln n times as long as one.
    mean_seconds = one_loop_seconds * (1 + log(loops))
    # The turn's end cuts it off. Half an answer is then still to come, on average.
    chance_of_a_cut = exp(-seconds_left_of_turn / mean_seconds)
    return (1 - chance_of_a_cut) * mean_seconds + chance_of_a_cut * answer_seconds / 2
