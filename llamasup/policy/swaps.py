"""Decides which models one server holds, and which request goes next.

The rules, strongest first:

1. Never more than `models_max` models are resident, and none is unloaded while it has a lease.
2. Nothing is evicted or loaded without a fresh clearance from the memory guard.
3. A model that is loaded for a request serves that request.
4. Interactive goes before background, and background never evicts a model that is in interactive use.
5. The *rival* is the waiter whose model loads next: the first for the model that most interactive requests want, or the
   oldest once that has waited `max_wait`. From then on the model in its way admits only requests that came before the
   rival, or before its own load ended.
6. Until then the resident model keeps serving, and stays for a short grace after its last answer.
7. While background work is held, it neither starts nor causes a swap.
8. Where slots share a cache, nothing that needs a slot passes a request that waits for room in it.
"""

from collections import defaultdict
from dataclasses import replace
from math import inf

from llamasup.config.units import show_duration
from llamasup.errors import Code
from llamasup.policy.demand import AnswerLengths, Basis
from llamasup.policy.reason import Reason, backoff_seconds
from llamasup.policy.shared_cache import CacheSize, SharedCache
from llamasup.policy.slots import has_slot_for, must_be_put_back, must_free_tokens
from llamasup.policy.swap_state import (
    Action,
    Clearance,
    Count,
    Failure,
    Grant,
    Load,
    Phase,
    PutBack,
    Refuse,
    Resident,
    SwapRules,
    Unload,
    Vet,
    WatchSlots,
)
from llamasup.policy.waiting import Ticket, WaitingRoom

CLEARANCE_LIFETIME = 5.0
LONGEST_GRACE = 3.0
# The grace as a share of the resident's load time. A rival that came after the last answer is probably the same
# client changing models, so no next turn is coming.
GRACE_SHARE, GRACE_SHARE_UNCONTESTED = 0.25, 0.02
BATCH_TURN = 10  # in load times: batches of different models spend at most a tenth of their time on swaps
LONGEST_BACKOFF = 60.0
LONGEST_HELD_BACKOFF = 5.0  # requests sit out a shorter one, and are refused during a longer one


class Scheduler:
    """Each `on_…` method takes one event and returns what to do. Call `on_tick` at `wake_at`."""

    def __init__(self, rules: SwapRules) -> None:
        self.rules = rules
        self.residents: dict[str, Resident] = {}
        self.waiting = WaitingRoom()
        self.failures: dict[str, Failure] = {}
        self.wake_at = inf
        self.is_held = False
        self.next_up: str | None = None  # the model that loads as soon as the one in its way is gone
        self._leases: dict[Ticket, Resident] = {}
        self._vetting: set[str] = set()
        self._clearances: dict[str, tuple[Clearance, float]] = {}
        self._answer_lengths: defaultdict[str, AnswerLengths] = defaultdict(AnswerLengths)

    def on_request(self, ticket: Ticket, now: float) -> list[Action]:
        if refusal := self.backing_off(ticket.model, now):
            return [Refuse(ticket, refusal)]
        self.waiting.add(ticket)
        # Background work may fill only part of the queue, so that it cannot lock interactive requests out.
        limit = self.rules.queue_limit if ticket.interactive else self.rules.queue_limit * 3 // 4 or 1
        actions = self._decide(now)
        if ticket in self.waiting and len(self.waiting) > limit:
            self.waiting.remove(ticket)
            text = f"{len(self.waiting)} requests are already waiting. Try again later, or raise limits.queue."
            return [*actions, Refuse(ticket, Reason(Code.QUEUE_FULL, text)), *self._decide(now)]
        return actions

    def on_cancel(self, ticket: Ticket, now: float) -> list[Action]:
        self.waiting.remove(ticket)
        return self._decide(now)

    def on_release(
        self, ticket: Ticket, now: float, *, answered: bool = False, answer_tokens: int | None = None
    ) -> list[Action]:
        resident = self._leases.pop(ticket)
        del resident.leases[ticket]
        resident.put_back.discard(ticket)
        resident.last_used = now
        if ticket.interactive:
            resident.last_interactive = now
            resident.interactive_until = max(resident.interactive_until, now + ticket.linger)
        if answered and resident.phase is Phase.LOADED:
            self.failures.pop(ticket.model, None)
        if resident.cache and answered:
            resident.cache.on_answered(ticket, answer_tokens)
        elif resident.cache and ticket.demand and resident.phase is Phase.LOADED:
            resident.cache.on_abandoned(ticket, resident.slots)
            return [WatchSlots(ticket.model), *self._decide(now)]
        return self._decide(now)

    def on_counted(self, ticket: Ticket, tokens: int | None, now: float, *, is_exact: bool = False) -> list[Action]:
        """A prompt that could not be counted has no `tokens`, and stays charged at its bound."""
        assert ticket.demand
        ticket.demand.basis = Basis.EXACT if is_exact else Basis.ROUGH
        if tokens is not None:
            ticket.demand.prompt_tokens = tokens
        return self._decide(now)

    def on_written(self, ticket: Ticket, tokens: int, now: float) -> list[Action]:
        """A stream has got this far, which may be further than was expected of it."""
        assert ticket.demand
        ticket.demand.written_tokens = tokens
        cache = self._leases[ticket].cache
        return self._decide(now) if cache and cache.reserved_tokens > cache.size.tokens else []

    def on_slots_seen(self, model: str, abandoned: int, now: float) -> list[Action]:
        """The model still works on this many requests that nobody waits for."""
        if cache := self.residents[model].cache:
            cache.keep_abandoned(abandoned)
        return self._decide(now)

    def on_cleared(self, model: str, clearance: Clearance, now: float) -> list[Action]:
        self._vetting.discard(model)
        self._clearances[model] = clearance, now
        return self._decide(now)

    def on_denied(self, model: str, reason: Reason, now: float) -> list[Action]:
        """The model cannot be had, so whoever waits for it is told."""
        self._vetting.discard(model)
        return [*self._refuse_all(model, reason), *self._decide(now)]

    def on_loaded(self, model: str, slots: int, now: float, shared_cache: CacheSize | None = None) -> list[Action]:
        resident = self.residents[model]
        if shared_cache:
            resident.cache = SharedCache(shared_cache, self._answer_lengths[model])
        resident.phase, resident.slots = Phase.LOADED, slots
        resident.load_seconds = now - resident.since
        resident.since = resident.last_used = now
        return self._decide(now)

    def on_failed(self, model: str, reason: Reason, now: float) -> list[Action]:
        """A load failed, and its waiters are told; or a loaded model died, and they wait for its replacement."""
        resident = self.residents[model]
        if resident.phase is Phase.UNLOADING:
            return []
        count = self.failures[model].count + 1 if model in self.failures else 1
        self.failures[model] = Failure(count, now + backoff_seconds(count - 1, 1, LONGEST_BACKOFF), reason)
        refusal = self.backing_off(model, now) or (reason if resident.phase is Phase.LOADING else None)
        refused = self._refuse_all(model, refusal) if refusal else []
        return [*refused, self._unload(resident, reason), *self._decide(now)]

    def on_unloaded(self, model: str, now: float) -> list[Action]:
        del self.residents[model]
        self._clearances.clear()  # memory comes back late, so the guard must look again
        return self._decide(now)

    def on_retire(self, model: str, reason: Reason, now: float) -> list[Action]:
        """Unload the model once it has drained, and forget its past. Whoever waits for it gets a fresh load."""
        self.failures.pop(model, None)
        self._clearances.pop(model, None)
        self._answer_lengths.pop(model, None)
        if resident := self.residents.get(model):
            resident.retiring = reason
        return self._decide(now)

    def on_hold(self, is_held: bool, now: float) -> list[Action]:
        self.is_held = is_held
        return self._decide(now)

    def on_tick(self, now: float) -> list[Action]:
        return self._decide(now)

    def is_busy(self, model: str) -> bool:
        """Whether a new request would wait for others. A model that only has to load is not busy."""
        if self.waiting:
            return True
        if resident := self.residents.get(model):
            return resident.phase is Phase.LOADED and resident.slots_in_use >= resident.slots
        return not self._has_room(model) and all(resident.leases for resident in self.residents.values())

    def why(self, ticket: Ticket, now: float) -> Reason:
        """Why this ticket waits."""
        model, resident = ticket.model, self.residents.get(ticket.model)
        if self.is_held and not ticket.interactive:
            return Reason("paused", "background work is paused")
        if resident:
            return self._why_not_admitted(ticket, resident, now)
        if (failure := self.failures.get(model)) and now < failure.retry_at:
            return Reason("backoff", f"{model} is tried again in {show_duration(failure.retry_at - now)}")
        if model in self._vetting:
            return Reason("memory", f"waiting for memory for {model}")
        if busy := self._in_transition():
            return Reason("swapping", f"{busy.model} is {busy.phase}")
        rival = self._rival(now)
        if rival and rival.model != model:
            return Reason("swap_queued", f"{rival.model} loads first")
        if victim := self._victim(ticket, now):
            doing = f"finishing {len(victim.leases)} running" if victim.leases else "kept briefly for a next turn"
            return Reason("draining", f"{victim.model} is {doing}; then {model} loads")
        return Reason("interactive_first", f"{', '.join(self.residents)} is in interactive use")

    def _why_not_admitted(self, ticket: Ticket, resident: Resident, now: float) -> Reason:
        if resident.phase is not Phase.LOADED:
            return Reason("swapping", f"{resident.model} is {resident.phase}")
        if resident.retiring:
            return Reason("draining", f"{resident.model} is draining: {resident.retiring}")
        rival = self._rival(now)
        if rival and self._victim(rival, now) is resident and self._must_give_way(ticket, resident, rival, now):
            return Reason("swap_queued", f"{rival.model} has its turn first")
        first = self._next_for(resident, None, now)
        if first and resident.cache and not resident.cache.has_room_for(first):
            return resident.cache.why_full(ticket, first)
        return Reason("slots_busy", f"{resident.slots_in_use} of {resident.slots} slots of {resident.model} are busy")

    def _decide(self, now: float) -> list[Action]:
        self.wake_at = inf
        actions: list[Action] = []
        rival = self._rival(now)
        victim = self._victim(rival, now) if rival else None
        for resident in self.residents.values():
            if resident.phase is Phase.LOADED:
                actions += self._admit(resident, rival if resident is victim else None, now)
                actions += self._put_back(resident, rival if resident is victim else None)
            if reason := self._reason_to_let_go(resident, rival, now):
                actions.append(self._unload(resident, reason))
        if rival and not self._in_transition():
            actions += self._make_way(rival, now)
        is_next = rival and rival.model not in self.residents and (victim or self._is_unloading())
        self.next_up = rival.model if rival and is_next else None
        return actions

    def _reached(self, moment: float, now: float) -> bool:
        """Every comparison with the clock goes through here, which is what keeps `wake_at` right."""
        if now < moment:
            self.wake_at = min(self.wake_at, moment)
        return now >= moment

    def _heads(self, model: str | None = None) -> list[Ticket]:
        return [ticket for ticket in self.waiting.heads(model) if ticket.interactive or not self.is_held]

    def _rival(self, now: float) -> Ticket | None:
        rivals = [ticket for ticket in self._heads() if self._may_be_loaded(ticket.model, now)]
        if len(rivals) < 2 or not rivals[0].interactive or self._reached(rivals[0].arrived + self.rules.max_wait, now):
            return rivals[0] if rivals else None
        # Oldest first would let two groups of clients chase each other round the models for ever. This merges them.
        return max((t for t in rivals if t.interactive), key=lambda ticket: self.waiting.interactive_for(ticket.model))

    def _may_be_loaded(self, model: str, now: float) -> bool:
        failure = self.failures.get(model)
        return model not in self.residents and (not failure or self._reached(failure.retry_at, now))

    def _in_transition(self) -> Resident | None:
        return next((resident for resident in self.residents.values() if resident.phase is not Phase.LOADED), None)

    def _is_unloading(self) -> bool:
        return any(resident.phase is Phase.UNLOADING for resident in self.residents.values())

    def _has_room(self, model: str) -> bool:
        clearance, _ = self._clearances.get(model, (None, 0))
        if clearance and self.residents:
            beside = [r for r in self.residents.values() if r.is_off_device == clearance.is_off_device]
            held_bytes = sum(resident.need_bytes for resident in beside)
            if held_bytes + clearance.need_bytes > clearance.room_bytes:
                return False
        return len(self.residents) < self.rules.models_max

    def _victim(self, rival: Ticket, now: float) -> Resident | None:
        """The model to evict: the longest idle, else the longest resident, a choice that holds while it drains."""
        if self._has_room(rival.model) or self._in_transition():
            return None
        return min(
            (r for r in self.residents.values() if rival.interactive or not self._in_interactive_use(r, rival, now)),
            key=lambda r: (bool(r.leases), not r.retiring, r.since if r.leases else r.last_used),
            default=None,
        )

    def _in_interactive_use(self, resident: Resident, rival: Ticket, now: float) -> bool:
        if any(ticket.interactive for ticket in (*resident.leases, *self.waiting.heads(resident.model))):
            return True
        return not self._reached(min(resident.interactive_until, rival.arrived + self.rules.patience), now)

    def _is_overdue(self, rival: Ticket, resident: Resident, now: float) -> bool:
        if rival.is_batch:
            turn = max(self.rules.max_wait, BATCH_TURN * resident.load_seconds)
            return self._reached(max(rival.arrived, resident.since) + turn, now)
        return self._reached(rival.arrived + self.rules.max_wait, now)

    def _must_give_way(self, ticket: Ticket, resident: Resident, rival: Ticket, now: float) -> bool:
        if ticket.interactive != rival.interactive:
            return rival.interactive
        return ticket.arrived > max(rival.arrived, resident.since) and self._is_overdue(rival, resident, now)

    def _admit(self, resident: Resident, rival: Ticket | None, now: float) -> list[Action]:
        actions: list[Action] = []
        cache = resident.cache
        while (ticket := self._next_for(resident, rival, now)) and (not cache or cache.has_room_for(ticket)):
            self.waiting.remove(ticket)
            self._leases[ticket] = resident
            resident.leases[ticket] = None
            resident.has_served = True
            if cache:
                cache.on_granted(ticket)
            actions.append(Grant(ticket))
        if cache and (ticket or (len(resident.leases) > 1 and cache.reserved_tokens > cache.size.tokens)):
            actions += map(Count, cache.start_counting(ticket))
            yielding = must_free_tokens(resident, ticket if ticket and ticket.interactive else None, self.rules)
            resident.put_back.update(yielding)
            actions += map(PutBack, yielding)
        return actions

    def _next_for(self, resident: Resident, rival: Ticket | None, now: float) -> Ticket | None:
        """Returns the ticket whose turn it is, whether or not a shared cache has room for it."""
        kept_out: Ticket | None = None
        for ticket in self._heads(resident.model):
            if not resident.has_served and ticket.arrived <= resident.since:
                return ticket
            if resident.retiring or (rival and self._must_give_way(ticket, resident, rival, now)):
                continue
            if (kept_out and ticket.needs_slot) or not has_slot_for(ticket, resident, self.rules, now):
                continue
            if not resident.cache or resident.cache.has_room_for(ticket):
                return ticket
            kept_out = ticket  # only a request that needs no slot may still pass it
        return kept_out

    def _put_back(self, resident: Resident, rival: Ticket | None) -> list[Action]:
        if not self.rules.makes_way:
            return []
        is_leaving = bool(resident.retiring or (rival and rival.interactive))
        tickets = must_be_put_back(resident, self.waiting.interactive_for(resident.model), is_leaving=is_leaving)
        resident.put_back.update(tickets)
        return [PutBack(ticket) for ticket in tickets]

    def _reason_to_let_go(self, resident: Resident, rival: Ticket | None, now: float) -> Reason | None:
        if resident.phase is Phase.UNLOADING or resident.leases:
            return None
        if resident.phase is Phase.LOADED and resident.retiring:
            return resident.retiring
        if self.waiting.heads(resident.model) and not (
            resident.phase is Phase.LOADING and self._is_outranked(resident, rival)
        ):
            return None
        if resident.phase is Phase.LOADING:
            in_the_way = rival and not self._has_room(rival.model)
            return Reason("abandoned", "another model is wanted more") if in_the_way else resident.retiring
        idle_unload = self.rules.idle_unload
        if idle_unload and self._reached(resident.last_used + idle_unload, now):
            return Reason("idle", f"idle for {show_duration(idle_unload)}")
        return None

    def _is_outranked(self, resident: Resident, rival: Ticket | None) -> bool:
        """A load for batch lines alone is called off for an interactive request, since they lose nothing by it."""
        only_batches = all(ticket.is_batch for ticket in self.waiting.heads(resident.model))
        return self.rules.makes_way and only_batches and bool(rival and rival.interactive)

    def _make_way(self, rival: Ticket, now: float) -> list[Action]:
        model, victim = rival.model, self._victim(rival, now)
        if not self._has_room(model) and (not victim or victim.leases or self._in_grace(victim, rival, now)):
            return []
        clearance, cleared_at = self._clearances.get(model, (None, 0))
        if not clearance or now - cleared_at > CLEARANCE_LIFETIME:
            already_asked = model in self._vetting
            self._vetting.add(model)
            return [] if already_asked else [Vet(model)]
        if victim:
            return [self._unload(victim, Reason("swap", f"making room for {model}"))]
        self._clearances.clear()
        self.residents[model] = Resident(model, now, clearance.need_bytes, is_off_device=clearance.is_off_device)
        return [Load(model)]

    def _in_grace(self, victim: Resident, rival: Ticket, now: float) -> bool:
        last_answer = victim.last_interactive if rival.interactive else victim.last_used
        share = GRACE_SHARE if rival.arrived < last_answer else GRACE_SHARE_UNCONTESTED
        grace = min(LONGEST_GRACE, share * victim.load_seconds)
        return not self._reached(last_answer + grace, now) and not self._is_overdue(rival, victim, now)

    def _unload(self, resident: Resident, reason: Reason) -> Action:
        resident.phase = Phase.UNLOADING
        return Unload(resident.model, reason)

    def backing_off(self, model: str, now: float) -> Reason | None:
        failure = self.failures.get(model)
        if not failure or failure.retry_at - now <= LONGEST_HELD_BACKOFF:
            return None
        wait = show_duration(failure.retry_at - now)
        return replace(failure.reason, text=f"{failure.reason} ({failure.count} failures in a row; next try in {wait})")

    def _refuse_all(self, model: str, reason: Reason) -> list[Action]:
        return [Refuse(ticket, reason) for ticket in self.waiting.take_all(model)]
