"""Decides from the daemon's survey which targets a probe may ask, and what must be said first."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

Json = dict[str, Any]


@dataclass(frozen=True)
class Outlook:
    """What asking one target would set off."""

    target: str
    kind: str = "chat"
    effects: frozenset[str] = frozenset()
    in_the_way: tuple[str, ...] = ()

    @classmethod
    def from_json(cls, data: Json) -> Self:
        return cls(data["target"], data["kind"], frozenset(data["effects"]), tuple(data["in_the_way"]))

    @property
    def server(self) -> str:
        return self.target.partition("/")[0]

    @property
    def deeds(self) -> str:
        words = {
            "standby": "wake a standby",
            "load": "load the model",
            "evict": f"evict {' or '.join(self.in_the_way)}",
            "cloud": "call a cloud server",
        }
        return " and ".join(text for effect, text in words.items() if effect in self.effects)


@dataclass(frozen=True)
class Agreement:
    free: tuple[Outlook, ...]
    costly: tuple[Outlook, ...]  # these need a yes
    standbys: tuple[Outlook, ...]  # which nobody named, so no yes covers them
    is_given: bool = False

    @property
    def asked(self) -> list[Outlook]:
        """Residents come first, before another probe can evict them."""
        outlooks = self.free + self.costly if self.is_given else self.free
        return sorted(outlooks, key=lambda outlook: "load" in outlook.effects)

    @property
    def notices(self) -> list[str]:
        return [f"Asking {each.target} may {each.deeds}." for each in (*self.free, *self.costly) if each.effects]

    @property
    def left_out(self) -> dict[str, str]:
        refused = () if self.is_given else self.costly
        reasons = {each.target: f"it may {each.deeds}; --yes allows that" for each in refused}
        return reasons | {each.target: "a standby is probed only by its own name" for each in self.standbys}

    @property
    def terms(self) -> dict[str, list[str]]:
        """For the daemon, which holds every request to them."""
        evicted = {target for outlook in self.asked for target in outlook.in_the_way}
        coming_back = frozenset({"load", "evict"})  # for a resident that the probe itself pushes out
        return {
            each.target: sorted(each.effects | coming_back if each.target in evicted else each.effects)
            for each in self.asked
        }


def propose(outlooks: Iterable[Outlook], *, named: Collection[str], may_load: bool) -> Agreement:
    """`named` holds the targets that were asked for by themselves, and not as part of a pool or the fleet."""
    costs = {"evict", "cloud", "standby"} if may_load else {"evict", "cloud", "standby", "load"}
    unique = {outlook.target: outlook for outlook in outlooks}.values()
    standbys = tuple(each for each in unique if "standby" in each.effects and each.target not in named)
    wanted = _in_each_others_way([each for each in unique if each not in standbys])
    free = tuple(each for each in wanted if costs.isdisjoint(each.effects))
    return Agreement(free, tuple(each for each in wanted if each not in free), standbys)


def _in_each_others_way(outlooks: list[Outlook]) -> list[Outlook]:
    """The survey sees each target alone, but a model that this probe loads can be in the way of its next."""
    loaded: defaultdict[str, list[str]] = defaultdict(list)
    foreseen = []
    for outlook in outlooks:
        if "load" in outlook.effects:
            earlier = tuple(loaded[outlook.server])
            loaded[outlook.server].append(outlook.target)
            if earlier:
                outlook = replace(outlook, effects=outlook.effects | {"evict"}, in_the_way=outlook.in_the_way + earlier)
        foreseen.append(outlook)
    return foreseen
