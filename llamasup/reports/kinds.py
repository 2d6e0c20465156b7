"""Works out what a model is for, also where its server does not say."""

from llamasup.config.endpoints import ENDPOINT_AT, ModelKind
from llamasup.config.target import Target
from llamasup.fleet.fleet import Fleet


def assumed_kind(fleet: Fleet, target: Target) -> ModelKind:
    """Returns the kind of the target's model, such as chat or embedding.

    If the target's server does not report a kind, it is guessed from the `default_for` of the pools that list the
    target. If those give no hint either, the result is chat.
    """
    known = fleet.backends[target.server].kind_of(target)
    if known:
        return known
    settings = fleet.settings
    paths: set[str] = set()
    for name, pool in settings.config.pools.items():
        if pool.default_for and target in map(fleet.real_target, settings.targets_of(name)):
            paths.update(pool.default_for)
    # A route that takes no slot, such as /tokenize, works with a model of any kind.
    kinds = {ENDPOINT_AT[path].kind for path in paths if ENDPOINT_AT[path].needs_slot}
    return next((kind for kind in ModelKind if kind in kinds), ModelKind.CHAT)
