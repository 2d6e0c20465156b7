"""Decides who gets a loaded model's slots. On a CPU server (`makes_way`), none waits behind background work."""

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

    Batch lines always may. A client's plain request goes back only if its model is evicted for an interactive
    request, or has one slot. An unload or a reload waits for it, and a stream is never put back.
    """
    candidates = [t for t in reversed(resident.leases) if not t.interactive and t not in resident.put_back]
    if is_leaving:
        return [t for t in candidates if t.is_batch or (t.can_restart and not resident.retiring)]
    yielding = [t for t in candidates if t.needs_slot and (t.is_batch or (t.can_restart and resident.slots == 1))]
    free_slots = max(0, resident.slots - resident.slots_in_use)  # a request may be waiting for tokens instead
    return yielding[: max(0, interactive_waiters - free_slots - len(resident.put_back))]


def must_free_tokens(resident: Resident, waiter: Ticket | None, rules: SwapRules) -> list[Ticket]:
    """Returns the background leases that give up their part of a shared cache, the newest first."""
    if not resident.cache:
        return []
    background = [t for t in reversed(resident.leases) if not t.interactive and t not in resident.put_back]
    yielding = [t for t in background if t.demand and (t.is_batch or (t.can_restart and rules.makes_way))]
    if not yielding:
        return []
    for_the_waiter = resident.cache.must_yield(waiter, yielding, resident.put_back) if waiter else []
    return for_the_waiter or resident.cache.must_yield(None, yielding, resident.put_back)
