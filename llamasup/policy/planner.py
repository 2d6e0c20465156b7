"""Plans which models one host loads next, and which to evict for each, from its residents and waiting requests.

Planning changes neither the residents nor the queue. swaps.py handles the events that do, and lists the numbered rules
that are cited here.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

from llamasup.policy.ledger import NO_NEED, Charge, Holder, Need, evictions_for, used_bytes
from llamasup.policy.swap_state import Clearance, Failure, Phase, Resident, Seat, Server, SwapRules
from llamasup.policy.timings import Timings
from llamasup.policy.trickle import Trickle
from llamasup.policy.turns import Turns
from llamasup.policy.waiting import Ticket, WaitingRoom

# The cost of an eviction is the seconds of a swap, weighted by how likely the model is to be needed again. The most
# recently used idle model has the weight 1, the one before it 1/2, and so on. That weight also falls with time: it is
# halved after `HALVING_IDLE_SECONDS` without use, is a third after twice as long, and so on.
HALVING_IDLE_SECONDS = 60
WEIGHT_IN_USE = 2
WEIGHT_DRAINING = 1.5  # for a model that will be unloaded anyway, but still has running requests
LEAST_SWAP_SECONDS = 1  # added to each swap's time, so that noise in quick loads does not affect the choice


@dataclass(frozen=True)
class Swap:
    """Holds the plan for one load."""

    rival: Ticket
    victims: Sequence[Resident] | None  # None while no allowed eviction would make enough room
    changing: Resident | None = None  # a model whose load or unload must end first
    behind: Ticket | None = None  # another rival, whose model must load first

    @property
    def draining(self) -> Sequence[Resident]:
        """Returns the victims that are being drained for the rival.

        There are none while the swap waits for another model to load. That may take minutes, so the victims go on
        serving meanwhile. They do drain while the swap waits for an unload, which is short.
        """
        waits_for_a_load = self.changing and self.changing.phase is Phase.LOADING
        return () if waits_for_a_load else self.victims or ()


class Planner:
    def __init__(self, rules: SwapRules) -> None:
        self._usual_seat = Seat(Server(rules))  # for any model that has no seat of its own
        self.servers = [self._usual_seat.server]
        self.residents: dict[str, Resident] = {}
        self.waiting = WaitingRoom()
        self.turns = Turns(self.waiting, timings=Timings(lambda model: self.seat_of(model).server))
        self._trickle = Trickle(self.turns, self.rules_of)
        self.are_batches_held = False  # true outside `pause.batch_hours`
        self._is_stopping = False
        self.failures: dict[str, Failure] = {}
        # What each model would need on an otherwise empty host. It is used until the guard has given a clearance.
        self.expected: dict[str, Need] = {}
        self._seats: dict[str, Seat] = {}
        # Each kept model has a stand-in ticket, which triggers its load from the ticket's arrival time on.
        self._returns: dict[str, Ticket] = {}
        self._denials: dict[str, int] = {}  # how often in a row the guard has refused each kept model
        # The next two tables have the models that an admin unloaded. Seats are recorded, since a model's files may go.
        self._sent_away: dict[str, Seat] = {}  # until the model is loaded again
        self._freed_by_hand: dict[str, Seat] = {}  # until a request comes for its server or its cards
        self._evicted_for: dict[str, str] = {}  # for each model that has just been evicted, the model it made way for
        self._clearances: dict[str, tuple[Clearance, float]] = {}
        self._next_moment = inf  # the earliest future time that `_reached` was asked about

    def seat_of(self, model: str) -> Seat:
        return self._seats.get(model, self._usual_seat)

    def name_of(self, model: str, beside: str | None = None) -> str:
        """Returns the name to show for `model` in a message about the model `beside`.

        That is the short name if both are on the same server, and otherwise the full name.
        """
        seat = self.seat_of(model)
        is_at_home = seat.server is self.seat_of(beside or model).server
        name = seat.short_name if is_at_home else seat.full_name
        return name or model

    def rules_of(self, model: str) -> SwapRules:
        return self.seat_of(model).server.rules

    def residents_of(self, server: Server) -> list[Resident]:
        return [resident for resident in self.residents.values() if self.seat_of(resident.model).server is server]

    def _share_places(self, model: str, other: str) -> bool:
        """Tells whether two models count in the same `models_max`, exclude each other, or are the same model."""
        ours = self.seat_of(model)
        theirs = self.seat_of(other)
        if ours.excludes(theirs):
            return True
        return model == other or (ours.server is theirs.server and ours.is_counted and theirs.is_counted)

    def _is_an_earlier_run(self, resident: Resident, model: str) -> bool:
        """Tells whether `resident` is leaving anyway and excludes `model`, so that waiting for it is no swap."""
        return resident.is_leaving and self.seat_of(model).excludes(self.seat_of(resident.model))

    def _cannot_load_together(self, model: str, other: str) -> bool:
        """Tells whether one of two models must wait while the other loads or unloads."""
        return self._share_places(model, other) or not self.seat_of(model).cards.isdisjoint(self.seat_of(other).cards)

    def _reached(self, moment: float, now: float) -> bool:
        """Tells whether `moment` has come.

        A moment that is still to come is remembered, and the scheduler sets `wake_at` to the earliest such moment.
        Every comparison with the clock must therefore use this method, or the scheduler would not wake in time.
        """
        if now < moment:
            self._next_moment = min(self._next_moment, moment)
        return now >= moment

    def _is_out_of_hours(self, ticket: Ticket) -> bool:
        return ticket.is_batch and self.are_batches_held

    def _heads_within_hours(self, model: str | None = None) -> list[Ticket]:
        """Returns the first ticket of each lane, leaving out batch lines while it is outside `pause.batch_hours`."""
        return [ticket for ticket in self.waiting.heads(model) if not self._is_out_of_hours(ticket)]

    def _is_held(self, ticket: Ticket) -> bool:
        if self._is_out_of_hours(ticket):
            return True
        return not ticket.interactive and self.seat_of(ticket.model).server.is_held

    def _heads(self, model: str | None = None) -> list[Ticket]:
        """Returns the first ticket of each queue lane, leaving out the tickets that are held (rule 7)."""
        return [ticket for ticket in self.waiting.heads(model) if not self._is_held(ticket)]

    def _is_a_load_wanted(self) -> bool:
        """Tells whether any requested or kept model is not resident. This is a fast check, and is usually false."""
        wanted = self.waiting.models().union(self._returns)
        return not wanted.issubset(self.residents)

    def _swaps(self, now: float) -> list[Swap]:
        """Returns a plan for each rival, in order. No plan uses victims or memory that an earlier plan relies on."""
        swaps: list[Swap] = []
        if not self._is_a_load_wanted():
            return swaps
        for rival in self._rivals(now):
            swaps.append(self._swap_for(rival, swaps, now))
        return swaps

    def _may_come_back(self, model: str, now: float) -> bool:
        """Tells whether a kept model may be loaded now, though nobody has asked for it."""
        return self._may_be_loaded(model, now) and self._is_in_service(model) and model not in self._sent_away

    def _due_to_return(self, now: float) -> list[str]:
        """Returns the kept models that are not resident, and that are due to be loaded again."""
        absent = (model for model in self._returns if self._may_come_back(model, now))
        return [model for model in absent if self._reached(self._returns[model].arrived, now)]

    def _is_in_service(self, model: str) -> bool:
        """Tells whether `model` may be loaded without a request (rule 13)."""
        seat = self.seat_of(model)
        return not (seat.is_in_maintenance or seat.is_removed)

    def _may_get_more_requests(self, model: str) -> bool:
        """Tells whether a client's next request could reach `model`. If not, holding the model gains nothing."""
        return self._is_in_service(model) and not self._is_stopping

    def _rivals(self, now: float) -> list[Ticket]:
        """Returns the tickets whose models load next (rule 5).

        First come the stand-in tickets of the kept models that are due to be loaded, except for models that the guard
        refused last time. Then comes one waiting ticket for each group of models that share a `models_max`.
        """
        returning = {model: self._returns[model] for model in self._due_to_return(now) if model not in self._denials}
        groups: defaultdict[Server | str, list[Ticket]] = defaultdict(list)
        for ticket in self._heads():
            seat = self.seat_of(ticket.model)
            if ticket.model not in returning and self._may_be_loaded(ticket.model, now):
                groups[seat.server if seat.is_counted else ticket.model].append(ticket)
        unordered = sorted((self._next_among(group, now) for group in groups.values()), key=lambda each: each.rank)
        rivals = list(returning.values())
        while unordered:
            rivals.append(self._next_among(unordered, now))
            unordered.remove(rivals[-1])
        return rivals

    def _next_among(self, candidates: list[Ticket], now: float) -> Ticket:
        if self._evicted_for:
            candidates = [ticket for ticket in candidates if not self._has_just_made_way(ticket, candidates, now)]
        for ticket in candidates:
            if self._is_starving(ticket, now):
                return ticket
        rival, review_at = self.turns.next_among(candidates, self.rules_of(candidates[0].model), now)
        self._reached(review_at, now)
        return rival

    def _is_starving(self, ticket: Ticket, now: float) -> bool:
        """Tells whether `ticket` is the background request that now goes before agents (see trickle.py)."""
        if ticket.interactive or not self._reached(self._trickle.starves_at(ticket), now):
            return False
        return ticket is self._trickle.next_among(self._heads())

    def _has_just_made_way(self, ticket: Ticket, candidates: list[Ticket], now: float) -> bool:
        """Tells whether the ticket's model has just been evicted for one of `candidates`, which must then load first.

        Otherwise a question that came during the unload would load the same model again, and the rival's wait would
        start anew. An interactive ticket still goes before background work, but an agent's does so only until that work
        has run out of patience. Otherwise its model would be evicted and loaded again without end.
        """
        for other in candidates:
            if other.model != self._evicted_for.get(ticket.model):
                continue
            if other.interactive or not ticket.interactive:
                return True
            is_out_of_patience = now >= other.arrived + self.rules_of(other.model).patience
            if is_out_of_patience and not self.waiting.is_question(ticket):
                return True
        return False

    def _may_be_loaded(self, model: str, now: float) -> bool:
        if model in self.residents or self.seat_of(model).server.closed:
            return False
        failure = self.failures.get(model)
        return not failure or self._reached(failure.retry_at, now)

    def _swap_for(self, rival: Ticket, earlier: Sequence[Swap], now: float, spared: Sequence[Resident] = ()) -> Swap:
        """Plans the load of the rival's model, given the `earlier` plans. No model in `spared` becomes a victim.

        This load may overtake an earlier plan whose victim is still draining, provided that the earlier plan is not
        delayed.
        """
        model = rival.model
        planned = [swap for swap in earlier if swap.victims is not None]
        victims = self._victims_for(rival, planned, now, spared)
        in_transition = (resident for resident in self.residents.values() if resident.phase is not Phase.LOADED)
        changing = (r for r in in_transition if self._cannot_load_together(r.model, model) or r in (victims or ()))
        ahead = (swap.rival for swap in planned if self._must_go_first(swap, model, can_make_room=victims is not None))
        slowest_change = max(changing, key=lambda resident: resident.phase is Phase.LOADING, default=None)
        return Swap(rival, victims, slowest_change, next(ahead, None))

    def _must_go_first(self, swap: Swap, model: str, *, can_make_room: bool) -> bool:
        other = swap.rival.model
        if not can_make_room:
            takes_a_victim = any(
                self._may_be_in_the_way(each.model, each.charges, model) for each in swap.victims or ()
            )
            return takes_a_victim or self._may_be_in_the_way(other, self._need_of(other).charges, model)
        return self._cannot_load_together(other, model) and not any(victim.leases for victim in swap.victims or ())

    def _victims_for(
        self, rival: Ticket, earlier: Sequence[Swap], now: float, spared: Sequence[Resident] = ()
    ) -> list[Resident] | None:
        """Returns the models to evict for `rival`, or None if no allowed eviction makes enough room.

        It never evicts a kept model, a victim of the `earlier` plans, one of `spared`, or a model that rule 4 protects.
        """
        taken = [victim for swap in earlier for victim in swap.victims or ()]
        near = self._residents_near(rival.model)
        holders = [self._room_saved_for(swap) for swap in earlier]
        for resident in near:
            is_spared = self._stays(resident) or resident in taken or resident in spared
            is_spared = is_spared or (not rival.interactive and self._in_interactive_use(resident, rival, now))
            cost = None if is_spared else self._cost_of(resident, near, rival)
            holders.append(self._as_holder(resident, rival.model, cost))
        victims = evictions_for(self._need_of(rival.model), holders, self.rules_of(rival.model).models_max)
        return None if victims is None else [self.residents[victim.name] for victim in victims]

    def _can_ever_fit(self, model: str) -> bool:
        """Tells whether `model` would fit if every model that is not kept were evicted."""
        kept = self._kept_holders(model)
        return evictions_for(self._need_of(model), kept) is not None

    def _fit_together(self, model: str, other: str) -> bool:
        """Tells whether two models could be resident at once, beside the kept models."""
        kept = self._kept_holders(model)
        holder = Holder(other, self._need_of(other).charges, self._share_places(other, model))
        return evictions_for(self._need_of(model), [*kept, holder], self.rules_of(model).models_max) is not None

    def _kept_holders(self, model: str) -> list[Holder]:
        """Returns the kept models that are resident, as holders that cannot be evicted for `model`."""
        return [self._as_holder(resident, model) for resident in self.residents.values() if self._stays(resident)]

    def _need_of(self, model: str) -> Need:
        if model in self._clearances:
            clearance, _ = self._clearances[model]
            return clearance.need
        return self.expected.get(model, NO_NEED)

    def _residents_near(self, model: str) -> list[Resident]:
        near = (r for r in self.residents.values() if self._may_be_in_the_way(r.model, r.charges, model))
        return sorted(near, key=eviction_order)

    def _may_be_in_the_way(self, other: str, charges: Sequence[Charge], model: str) -> bool:
        rooms = self._need_of(model).rooms
        return self._share_places(other, model) or any(charge.device in rooms for charge in charges)

    def _as_holder(self, resident: Resident, model: str, cost: float | None = None) -> Holder:
        return Holder(resident.model, resident.charges, self._share_places(resident.model, model), cost)

    def _room_saved_for(self, swap: Swap) -> Holder:
        """Returns a stand-in holder that reserves memory for the earlier plan `swap`, so that no later plan uses it.

        The holder is charged what the model of `swap` needs, less what the victims of `swap` will free.
        """
        needed = used_bytes(self._need_of(swap.rival.model).charges)
        left = used_bytes(charge for victim in swap.victims or () for charge in victim.charges)
        return Holder(swap.rival.model, tuple(Charge(device, size) for device, size in (needed - left).items()))

    def _stays(self, resident: Resident) -> bool:
        return resident.model in self._returns and not resident.is_leaving

    def _cost_of(self, resident: Resident, near: Sequence[Resident], rival: Ticket) -> float:
        """Returns the cost of evicting `resident`: the seconds of a swap, weighted by how likely it is to be needed.

        `near` has all the models that may be in the rival's way, in `eviction_order`. The cost stays the same while
        `resident` drains, so that the choice of victim does not change half-way.
        """
        is_loading = resident.phase is Phase.LOADING
        if resident.phase is Phase.UNLOADING or (is_loading and not self._is_load_wanted(resident, rival)):
            return 0
        if resident.retiring:
            weight = WEIGHT_DRAINING if resident.leases else 0
        elif resident.leases or is_loading:
            weight = WEIGHT_IN_USE
        else:
            place = len([other for other in near[near.index(resident) :] if not other.leases])
            idle_seconds = max(rival.arrived - resident.last_used, 0)
            weight = 1 / place / (1 + idle_seconds / HALVING_IDLE_SECONDS)
        return weight * (LEAST_SWAP_SECONDS + self.turns.timings.own_swap_cost(resident.model))

    def _is_load_wanted(self, resident: Resident, rival: Ticket) -> bool:
        """Tells whether `resident` should go on loading although `rival` is waiting.

        It should if any request waits for `resident`. But on a CPU server, waiting batch lines are not enough to keep
        an interactive rival waiting.
        """
        waiters = self._heads_within_hours(resident.model)
        if rival.interactive and self.rules_of(resident.model).makes_way:
            return not all(ticket.is_batch for ticket in waiters)
        return bool(waiters)

    def _in_interactive_use(self, resident: Resident, rival: Ticket, now: float) -> bool:
        if self._is_starving(rival, now):
            return False
        if any(ticket.interactive for ticket in (*resident.leases, *self.waiting.heads(resident.model))):
            return True
        if resident.phase is Phase.UNLOADING:
            return False
        rules = self.rules_of(rival.model)
        # On a CPU server, the loop's next request would put the background work back before it had an answer.
        would_be_put_back = rules.makes_way and (rival.is_batch or rival.can_restart)
        patience_ends_at = inf if would_be_put_back and resident.serves_a_loop else rival.arrived + rules.patience
        return not self._reached(min(resident.interactive_until, patience_ends_at), now)


def rival_of(resident: Resident, swaps: Sequence[Swap]) -> Ticket | None:
    """Returns the rival for which `resident` is being drained, or None if there is none."""
    return next((swap.rival for swap in swaps if resident in swap.draining), None)


def eviction_order(resident: Resident) -> tuple[bool, bool, float]:
    """Returns a sort key that puts idle models before busy ones, then retiring models first, then the oldest first.

    An idle model's age counts from its last use. A busy model's age counts from its load, so that the order does not
    change while it drains.
    """
    is_busy = bool(resident.leases)
    is_staying = not resident.retiring
    return is_busy, is_staying, resident.since if is_busy else resident.last_used
