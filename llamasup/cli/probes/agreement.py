"""Decides which targets a probe may send requests to, and which side effects the user must be told of.

It works from the *survey*, which is the daemon's prediction of what probing each target would cause.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Self

import msgspec

from llamasup.config.endpoints import ModelKind
from llamasup.config.target import Target
from llamasup.protocol.views.probe import Effect, OutlookView


@dataclass(frozen=True)
class Outlook:
    """Describes the side effects of probing one target, such as a load or an eviction."""

    target: str
    kind: str = ModelKind.CHAT
    effects: frozenset[str] = frozenset()  # each an Effect
    in_the_way: tuple[str, ...] = ()

    @classmethod
    def from_json(cls, data: object) -> Self:
        return cls.from_view(msgspec.convert(data, OutlookView))

    @classmethod
    def from_view(cls, view: OutlookView) -> Self:
        return cls(view.target, view.kind, frozenset(view.effects), tuple(view.in_the_way))

    @property
    def server(self) -> str:
        return Target.parse(self.target).server

    @property
    def deeds(self) -> str:
        """Returns the side effects in words, such as `load the model and evict gpu/chat`."""
        words = {
            Effect.STANDBY: "wake a standby",
            Effect.LOAD: "load the model",
            Effect.EVICT: f"evict {' or '.join(self.in_the_way)}",
            Effect.CLOUD: "call a cloud server",
        }
        return " and ".join(text for effect, text in words.items() if effect in self.effects)


@dataclass(frozen=True)
class Agreement:
    """Holds the targets of a probe, grouped by whether probing them needs the user's consent.

    `is_given` says that the user has consented.
    """

    free: tuple[Outlook, ...]
    costly: tuple[Outlook, ...]  # these are asked only if the user agrees
    standbys: tuple[Outlook, ...]  # the user did not name these, so even --yes leaves them out
    is_given: bool = False

    @property
    def asked(self) -> list[Outlook]:
        """Returns the targets to ask. Loaded models come first, since asking an unloaded model could evict them."""
        outlooks = self.free + self.costly if self.is_given else self.free
        return sorted(outlooks, key=lambda outlook: Effect.LOAD in outlook.effects)

    @property
    def notices(self) -> list[str]:
        outlooks = self.free + self.costly
        return [f"Asking {each.target} may {each.deeds}." for each in outlooks if each.effects]

    @property
    def left_out(self) -> dict[str, str]:
        refused = () if self.is_given else self.costly
        reasons = {each.target: f"it may {each.deeds}; --yes allows that" for each in refused}
        return reasons | {each.target: "a standby is probed only by its own name" for each in self.standbys}

    @property
    def terms(self) -> dict[str, list[str]]:
        """Maps each target that will be probed to the side effects that its probe may have. The daemon enforces it."""
        evicted = {target for outlook in self.asked for target in outlook.in_the_way}
        # A model that the probe itself evicts may have to be loaded again, which may evict another.
        reloading = frozenset({Effect.LOAD, Effect.EVICT})
        return {
            each.target: sorted(each.effects | reloading if each.target in evicted else each.effects)
            for each in self.asked
        }


def propose(outlooks: Iterable[Outlook], *, named: Collection[str], may_load: bool) -> Agreement:
    """Sorts the targets into those that need no consent, those that need the user's consent, and standbys to skip.

    `named` holds the targets that the user named directly, and not as part of a pool or the fleet. A standby is skipped
    unless it is in `named`. An eviction, a call to a cloud server and waking a standby always need consent. If
    `may_load` is false, so does loading a model.
    """
    costs = {Effect.EVICT, Effect.CLOUD, Effect.STANDBY}
    if not may_load:
        costs.add(Effect.LOAD)
    unique = {outlook.target: outlook for outlook in outlooks}.values()
    standbys = tuple(each for each in unique if Effect.STANDBY in each.effects and each.target not in named)
    wanted = _with_own_evictions([each for each in unique if each not in standbys])
    free = tuple(each for each in wanted if costs.isdisjoint(each.effects))
    return Agreement(free, tuple(each for each in wanted if each not in free), standbys)


def _with_own_evictions(outlooks: list[Outlook]) -> list[Outlook]:
    """Returns `outlooks` with the evictions added that the probe's own loads may cause.

    If the probe loads two models on one server, the second may evict the first. The daemon's survey misses this,
    because it looks at each target alone.
    """
    loaded: defaultdict[str, list[str]] = defaultdict(list)
    foreseen = []
    for outlook in outlooks:
        if Effect.LOAD in outlook.effects:
            earlier = tuple(loaded[outlook.server])
            loaded[outlook.server].append(outlook.target)
            if earlier:
                outlook = replace(
                    outlook, effects=outlook.effects | {Effect.EVICT}, in_the_way=outlook.in_the_way + earlier
                )
        foreseen.append(outlook)
    return foreseen
