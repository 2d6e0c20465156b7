"""Keeps the account of each card and of system RAM, and chooses what to evict for a model."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from math import inf
from typing import NamedTuple

RAM = "RAM"  # the one device that is no card
# With more candidates than this, the dearest that can stay are spared first, and only the rest are searched.
MOST_SEARCHED = 8


class Charge(NamedTuple):
    """Holds the bytes that a model takes of one device."""

    device: str
    bytes: int
    shared_as: str = ""  # names mapped weights, which lie in memory once however many models map them


@dataclass(frozen=True)
class Need:
    """Says what a model takes, and how much of each of those devices all our models may have together."""

    charges: tuple[Charge, ...]
    rooms: Mapping[str, int]


NO_NEED = Need((), {})


class Holder(NamedTuple):
    """Describes a model that may be in the way of another."""

    name: str
    charges: tuple[Charge, ...]
    has_a_place: bool = False  # it counts in the other's `models_max`
    cost: float | None = None  # of bringing it back; without one it must stay


def used_bytes(charges: Iterable[Charge]) -> Counter[str]:
    """Returns what these charges take of each device."""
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
    """Tells whether a model could load with all of these staying. `places` is its server's `models_max`."""
    if len([holder for holder in holders if holder.has_a_place]) >= places:
        return False
    used = used_bytes([*need.charges, *(charge for holder in holders for charge in holder.charges)])
    return all(used[charge.device] <= need.rooms[charge.device] for charge in need.charges if charge.bytes)


def evictions_for(need: Need, holders: Sequence[Holder], places: float = inf) -> list[Holder] | None:
    """Returns the cheapest set of holders whose going lets a model load, or nothing if no set would.

    No member of the set could be spared. Of equally cheap sets, the one whose members come first is chosen.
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
    if len(candidates) > MOST_SEARCHED:  # so each of them is needed
        return candidates
    sets = (victims for size in range(1, len(candidates) + 1) for victims in combinations(candidates, size))
    return next(list(victims) for victims in sorted(sets, key=_cost_of) if is_enough(victims))


def _cost_of(victims: Sequence[Holder]) -> float:
    return sum(victim.cost or 0 for victim in victims)
