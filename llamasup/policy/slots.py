"""Decides who gets a loaded model's slots.

On a CPU server (`makes_way`), background work leaves a slot free for interactive requests, or gives one up.
"""

from llamasup.policy.swap_state import Resident, SwapRules
from llamasup.policy.waiting import Ticket


def has_slot_for(ticket: Ticket, resident: Resident, rules: SwapRules, now: float) -> bool:
    """Tells whether the ticket may take a slot now. It is always true for a ticket that needs no slot.

    On a CPU server, background work leaves one of several slots to interactive requests. A batch line may take that
    slot too, while no interactive request is expected.
    """
    free = resident.slots - resident.slots_in_use
    if not ticket.needs_slot:
        return True
    if ticket.interactive or not rules.makes_way or resident.slots == 1:
        return free > 0
    # A batch line may take the last slot, since it can be put back.
    is_expected = now < resident.interactive_until or any(lease.interactive for lease in resident.leases)
    if ticket.is_batch and not is_expected:
        return free > 0
    background = [lease for lease in resident.leases if lease.needs_slot and not lease.interactive]
    return free > 0 and len(background) < resident.slots - 1


def must_be_put_back(resident: Resident, interactive_waiters: int, *, is_leaving: bool) -> list[Ticket]:
    """Returns the background leases that must go back to the queue, starting with the newest, which lose least work.

    `is_leaving` says that the model is to be unloaded. If it is not, only enough leases go to give each of the
    `interactive_waiters` a slot.

    A batch line can always be put back. A client's request is put back only if its model is being evicted for an
    interactive request, or has a single slot. An unload or a reload lets a client's request finish. A stream is put
    back only if it can be continued.
    """
    candidates = [t for t in resident.interruptible if not t.interactive]
    if is_leaving:
        return [t for t in candidates if t.is_batch or (t.can_restart and not resident.retiring)]
    yielding = [t for t in candidates if t.needs_slot and (t.is_batch or (t.can_restart and resident.slots == 1))]
    free_slots = max(0, resident.slots - resident.slots_in_use)  # a waiter may lack cache room, not a slot
    return yielding[: max(0, interactive_waiters - free_slots - len(resident.put_back))]


def must_free_tokens(resident: Resident, waiter: Ticket | None, rules: SwapRules) -> list[Ticket]:
    """Returns the leases that must be put back to free room in a shared cache.

    Batch lines are put back to make room for an interactive `waiter`, and on a CPU server so is other background work
    that can restart. When the running answers outgrow the cache, the same leases go first. Then go any others that can
    be continued: background before interactive, and the newest first.
    """
    if not resident.cache:
        return []
    leases = [t for t in resident.interruptible if t.demand]
    background = [t for t in leases if not t.interactive]
    yielding = [t for t in background if t.is_batch or (t.can_restart and rules.makes_way)]
    for_the_waiter = resident.cache.must_yield(waiter, yielding, resident.put_back) if waiter and yielding else []
    others = sorted((t for t in leases if t.can_continue and t not in yielding), key=lambda t: t.rank, reverse=True)
    return for_the_waiter or resident.cache.must_yield(None, yielding + others, resident.put_back)
