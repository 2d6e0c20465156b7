"""Adds up the memory in use on each card and in system RAM, and chooses which models to evict for a load."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from math import inf
from typing import NamedTuple

RAM = "RAM"  # the only device that is not a GPU
# The most candidates for eviction whose subsets are all tried. If there are more, the costliest ones that need not be
# evicted are first taken off the list.
MOST_SEARCHED = 8


class Charge(NamedTuple):
    """Holds the bytes that a model takes of one device."""

    device: str
    bytes: int
    shared_as: str = ""  # identifies memory-mapped weights, which count once however many models map them


@dataclass(frozen=True)
class Need:
    """Holds a model's charges. `rooms` gives each device's limit in bytes, for all our models together."""

    charges: tuple[Charge, ...]
    rooms: Mapping[str, int]


NO_NEED = Need((), {})


class Holder(NamedTuple):
    """Describes a model that holds memory, and may have to be evicted so that another model can load."""

    name: str
    charges: tuple[Charge, ...]
    has_a_place: bool = False  # it counts in the same `models_max` as the model that is to load
    cost: float | None = None  # the cost of evicting it and loading it again; None if it must not be evicted


def used_bytes(charges: Iterable[Charge]) -> Counter[str]:
    """Returns the bytes that these charges take of each device. Weights that several models map count once."""
    used: Counter[str] = Counter()
    shared: dict[tuple[str, str], int] = {}
    for charge in charges:
        if charge.shared_as:
            key = charge.device, charge.shared_as
            shared[key] = max(shared.get(key, 0), charge.bytes)
        else:
            used[charge.device] += charge.bytes
    for (device, _), size in shared.items():
        used[device] += size
    return used


def fits_beside(need: Need, holders: Sequence[Holder], places: float = inf) -> bool:
    """Tells whether a model with this `need` fits beside all `holders`. `places` is its server's `models_max`."""
    if len([holder for holder in holders if holder.has_a_place]) >= places:
        return False
    used = used_bytes([*need.charges, *(charge for holder in holders for charge in holder.charges)])
    return all(used[charge.device] <= need.rooms[charge.device] for charge in need.charges if charge.bytes)


def evictions_for(need: Need, holders: Sequence[Holder], places: float = inf) -> list[Holder] | None:
    """Returns the cheapest set of holders to evict so that a model can load, or None if no set is enough.

    The set is minimal: every member has to be evicted. Among equally cheap sets, the one whose members come first in
    `holders` is chosen. With too many candidates to try every set, the result may not be the cheapest.
    """

    def is_enough(victims: Sequence[Holder]) -> bool:
        names = {victim.name for victim in victims}
        return fits_beside(need, [holder for holder in holders if holder.name not in names], places)

    if is_enough([]):
        return []
    candidates = [holder for holder in holders if holder.cost is not None]
    if not is_enough(candidates):
        return None
    for dearest in sorted(candidates, key=lambda holder: holder.cost or 0)[::-1]:
        rest = [holder for holder in candidates if holder is not dearest]
        if len(candidates) > MOST_SEARCHED and is_enough(rest):
            candidates = rest
    if len(candidates) > MOST_SEARCHED:  # the loop above could spare none of these, so all must go
        return candidates
    sets = (victims for size in range(1, len(candidates) + 1) for victims in combinations(candidates, size))
    return next(list(victims) for victims in sorted(sets, key=_cost_of) if is_enough(victims))


def _cost_of(victims: Sequence[Holder]) -> float:
    return sum(victim.cost or 0 for victim in victims)
