"""Predicts the side effects of probing a target, without causing any.

The possible effects are a load, an eviction, a call to a cloud server, and the waking of a standby.
"""

import time

from llamasup.config.target import Target
from llamasup.dispatch.picker import Picker
from llamasup.fleet.fleet import Fleet
from llamasup.fleet.names import find_target, targets_reached_from
from llamasup.policy.pools import State
from llamasup.protocol.views.probe import Effect, OutlookView, SurveyView
from llamasup.reports.kinds import assumed_kind


def survey(fleet: Fleet, picker: Picker, name: str | None) -> SurveyView:
    """Describes the targets that a request for `name` can reach, or all targets if `name` is None."""
    pools = fleet.settings.config.pools
    if name is None:
        listed = [Target(server, model) for server, each in fleet.backends.items() for model in each.summary().models]
        targets = [*map(fleet.real_target, fleet.settings.pooled_targets), *listed]
    elif name in pools:
        targets = targets_reached_from(fleet, name)
    else:
        targets = [probed_target(fleet, name)]
    return SurveyView(
        targets=[_outlook(fleet, picker, target) for target in dict.fromkeys(targets)],
        pools={pool: list(map(str, targets_reached_from(fleet, pool))) for pool in pools},
        default_for={path: pool for pool, each in pools.items() for path in each.default_for},
    )


def probed_target(fleet: Fleet, name: str) -> Target:
    """Returns the target to probe for `name`.

    A cloud target that a pool lists may be probed directly, although clients may not request it directly.
    """
    target = Target.parse(name)
    return fleet.real_target(target if target in fleet.settings.pooled_targets else find_target(fleet, name))


def effects_of(fleet: Fleet, target: Target) -> set[Effect]:
    backend = fleet.backends[target.server]
    model = backend.summary().models.get(target.model)
    effects = set()
    if backend.rules.is_cloud:
        effects.add(Effect.CLOUD)
    if backend.rules.standby_for:
        effects.add(Effect.STANDBY)
    if backend.rules.lists_its_models and not (model and model.is_resident):
        effects.add(Effect.LOAD)
    if backend.in_the_way_of(target):
        effects.add(Effect.EVICT)
    return effects


def _outlook(fleet: Fleet, picker: Picker, target: Target) -> OutlookView:
    effects = effects_of(fleet, target)
    # A probe of a target that is down is refused before anything is loaded or evicted.
    if picker.standing(target, time.monotonic()).state is State.DOWN:
        effects -= {Effect.LOAD, Effect.EVICT}
    backend = fleet.backends[target.server]
    return OutlookView(
        target=str(target),
        kind=assumed_kind(fleet, target),
        effects=sorted(effects),
        in_the_way=list(map(str, backend.in_the_way_of(target))),
    )
