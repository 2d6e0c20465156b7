"""Decides when a very long answer is interrupted, to be continued later, because a person has waited too long."""

from math import inf

from llamasup.policy.swap_state import Resident, SwapRules
from llamasup.policy.turns import TURN, Turns, plain_wait
from llamasup.policy.waiting import Ticket

SHORTEST_LONG_ANSWER_SECONDS = 10


def in_the_way_of(
    person: Ticket, resident: Resident, turns: Turns, rules: SwapRules, *, needs_a_swap: bool
) -> tuple[list[Ticket], float]:
    """Returns the leases on `resident` to interrupt for the waiting ticket `person`, and the time to do so.

    With `needs_a_swap`, `person` waits for another model. Either all leases are then returned or none, since
    interrupting only some would not free `resident`.

    Otherwise `person` waits for a slot of `resident`, and one lease is enough. It is the newest of those that count as
    long answers at the returned time.

    If no lease can be interrupted, the list is empty and the time is infinite. That is always so for a retiring model:
    it may never come back with the same weights, and one that an admin unloads would be loaded again at once.
    """
    if resident.retiring:
        return [], inf
    running = {lease: since for lease, since in resident.leases.items() if lease not in resident.put_back}
    willing = {lease: since for lease, since in running.items() if lease.can_continue and lease not in resident.staying}
    if needs_a_swap:  # a request that may not swap could not bring its model back
        willing = {lease: since for lease, since in willing.items() if lease.may_swap}
    if not willing or (len(willing) < len(running) if needs_a_swap else resident.put_back):
        return [], inf
    cost = turns.timings.swap_cost(resident.model, person.model) if needs_a_swap else 0
    long_seconds = long_answer_seconds(cost, rules)
    overdue_at = turns.waiting.since(person) + plain_wait(rules)
    if needs_a_swap:
        return list(willing), max(overdue_at, max(willing.values()) + long_seconds)
    due_at = max(overdue_at, min(willing.values()) + long_seconds)
    return [lease for lease, since in willing.items() if since + long_seconds <= due_at][-1:], due_at


def long_answer_seconds(swap_cost: float, rules: SwapRules) -> float:
    """Returns how long an answer must have run before it may be put aside. `rules` are those of the person's server."""
    return max(SHORTEST_LONG_ANSWER_SECONDS, plain_wait(rules), TURN * swap_cost)
