"""Decides who gets a loaded model's slots.

On a CPU server (`makes_way`), background work leaves a slot free for interactive requests, or gives one up.
"""

from llamasup.policy.swap_state import Resident, SwapRules
from llamasup.policy.waiting import Ticket


def has_slot_for(ticket: Ticket, resident: Resident, rules: SwapRules, now: float) -> bool:
    """Tells whether the ticket may take a slot now. On a CPU server, background work leaves the last one free."""
    free = resident.slots - resident.slots_in_use
    if not ticket.needs_slot:
        return True
    if ticket.interactive or not rules.makes_way or resident.slots == 1:
        return free > 0
    # A batch line may take the last slot, as it can be put back; but not while that is likely to happen.
    is_expected = now < resident.interactive_until or any(lease.interactive for lease in resident.leases)
    if ticket.is_batch and not is_expected:
        return free > 0
    background = [lease for lease in resident.leases if lease.needs_slot and not lease.interactive]
    return free > 0 and len(background) < resident.slots - 1


def must_be_put_back(resident: Resident, interactive_waiters: int, *, is_leaving: bool) -> list[Ticket]:
    """Returns the background leases that must go back to the queue, the newest first, as they have the least to lose.

    Batch lines always may. A client's request goes back only if its model is evicted for an interactive
    request, or has one slot. An unload or a reload waits for it. A stream goes back only if it can be continued.
    """
    candidates = [t for t in resident.interruptible if not t.interactive]
    if is_leaving:
        return [t for t in candidates if t.is_batch or (t.can_restart and not resident.retiring)]
    yielding = [t for t in candidates if t.needs_slot and (t.is_batch or (t.can_restart and resident.slots == 1))]
    free_slots = max(0, resident.slots - resident.slots_in_use)  # a request may be waiting for tokens instead
    return yielding[: max(0, interactive_waiters - free_slots - len(resident.put_back))]


def must_free_tokens(resident: Resident, waiter: Ticket | None, rules: SwapRules) -> list[Ticket]:
    """Returns the leases that give up their part of a shared cache.

    Background work does so for an interactive waiter. When answers outgrow the cache, it does so first, and then the
    youngest interactive answer that can be continued.
    """
    if not resident.cache:
        return []
    leases = [t for t in resident.interruptible if t.demand]
    background = [t for t in leases if not t.interactive]
    yielding = [t for t in background if t.is_batch or (t.can_restart and rules.makes_way)]
    for_the_waiter = resident.cache.must_yield(waiter, yielding, resident.put_back) if waiter and yielding else []
    others = sorted((t for t in leases if t.can_continue and t not in yielding), key=lambda t: t.rank, reverse=True)
    return for_the_waiter or resident.cache.must_yield(None, yielding + others, resident.put_back)
