"""Decides who gets a loaded model's slots.

On a CPU server (`makes_way`), background work leaves a slot free for interactive requests, or gives one up.
"""

from collections.abc import Collection

from llamasup.policy.swap_state import Resident, SwapRules
from llamasup.policy.waiting import Ticket


def has_slot_for(ticket: Ticket, resident: Resident, rules: SwapRules, now: float) -> bool:
    """Tells whether `ticket` may take a slot of `resident` now. A ticket that needs no slot always may.

    If a CPU server's model has several slots, background work leaves one of them free for interactive requests. A batch
    line may take that last slot too, while no interactive request is expected.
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
    """Returns the background leases that must go back to the queue. The newest come first, since they lose least work.

    `is_leaving` says that the model is to be unloaded. Otherwise only enough leases go to give each of the
    `interactive_waiters` a slot.

    A batch line can always be put back. Any other request is put back only if its model is being evicted for an
    interactive request, or has a single slot. So an admin's unload or a reload waits for those other requests to
    finish, as does an eviction for those that may not swap their model back in. A stream is put back only if it can be
    continued.
    """
    candidates = [t for t in resident.interruptible if not t.interactive]
    if is_leaving:
        return [t for t in candidates if t.is_batch or (t.can_restart and t.may_swap and not resident.retiring)]
    yielding = [t for t in candidates if t.needs_slot and (t.is_batch or (t.can_restart and resident.slots == 1))]
    free_slots = max(0, resident.slots - resident.slots_in_use)  # a waiter may lack cache room, not a slot
    return yielding[: max(0, interactive_waiters - free_slots - len(resident.put_back))]


def leases_to_free_tokens(
    resident: Resident, waiter: Ticket | None, rules: SwapRules, spared: Collection[Ticket]
) -> list[Ticket]:
    """Returns the leases that must be put back to free room in a shared cache.

    To make room for an interactive `waiter`, batch lines are put back. On a CPU server, so is other background work
    that can restart. No lease in `spared` is put back for the waiter.

    When the running answers outgrow the cache, those same kinds of lease go first, spared or not. If that is not
    enough, any other leases whose answers can be continued follow: background before interactive, and the newest first.
    """
    if not resident.cache:
        return []
    leases = [t for t in resident.interruptible if t.demand]
    background = [t for t in leases if not t.interactive]
    yielding = [t for t in background if t.is_batch or (t.can_restart and rules.makes_way)]
    unspared = [t for t in yielding if t not in spared]
    for_the_waiter = resident.cache.must_yield(waiter, unspared, resident.put_back) if waiter and unspared else []
    others = sorted((t for t in leases if t.can_continue and t not in yielding), key=lambda t: t.rank, reverse=True)
    return for_the_waiter or resident.cache.must_yield(None, yielding + others, resident.put_back)
