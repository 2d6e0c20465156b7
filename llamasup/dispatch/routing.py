"""Resolves the model or pool name in a request to the targets that may serve it."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import takewhile

import msgspec

from llamasup.config.schema import Config, Pool, Priority
from llamasup.config.target import Target
from llamasup.errors import Code, Refusal, did_you_mean
from llamasup.fleet.fleet import Fleet
from llamasup.fleet.names import diverted_to, find_target, may_use_pool, may_use_target, name_on_own_port
from llamasup.policy.pools import Traits, matches
from llamasup.policy.priority import linger_of_route, priority_of_route
from llamasup.policy.rights import Rights
from llamasup.protocol.call import Call


class Route(msgspec.Struct, frozen=True):
    """Holds the targets that may serve a request, and the request's default priority and linger.

    The linger is the seconds for which an interactive request keeps background work held after it has ended.
    """

    tiers: Sequence[Mapping[Target, float]]
    priority: Priority
    linger: float
    pool: str | None = None
    spill_after: float | None = None
    via: tuple[str, ...] = ()  # the pools that redirected or diverted the request to `pool`
    prefers_loaded: bool = False
    pool_settings: Sequence[Pool] = ()  # the settings of each of `pools`, as they were when the request was routed
    has_begun: bool = False  # whether the client has received a part of the answer

    @property
    def first_target(self) -> Target:
        return next(iter(self.tiers[0]))

    @property
    def targets(self) -> list[Target]:
        return [target for tier in self.tiers for target in tier]

    @property
    def pools(self) -> tuple[str, ...]:
        """Returns the names of all the pools that the request passes through, in order."""
        return (*self.via, self.pool) if self.pool else ()

    @property
    def name(self) -> str:
        return self.pool or str(self.first_target)

    def has_the_pools_of(self, other: "Route") -> bool:
        """Tells whether both routes pass through the same pools, and no reload has changed any of those."""
        return self.pools == other.pools and self.pool_settings == other.pool_settings


class ForbiddenForNow(Refusal):
    """Refuses a request for lack of rights, but for a cause that may pass. So a batch waits instead of failing."""


class DivertedOutOfRights(ForbiddenForNow):
    """Refuses a request because an admin's divert sends it to a pool that its key may not use."""


def find_route(fleet: Fleet, call: Call) -> Route:
    """Returns the request's route if its client may use it, or else raises a Refusal."""
    rights = call.rights
    if rights.models is None:
        return _route_of(fleet, call)
    try:
        route = _route_of(fleet, call)
    except Refusal as refusal:  # replaced, since its text could name models that this key may not see
        name = call.pool or call.body.model.strip()
        if refusal.code is Code.MODEL_NOT_FOUND and name in rights.models:
            raise Refusal(Code.MODEL_NOT_FOUND, f"There is no model or pool '{name}'.") from None
        raise ForbiddenForNow(Code.FORBIDDEN, _models_of(rights)) from None  # its model may come back to the config
    if route.pool and all(may_use_pool(rights, pool) for pool in route.pools):
        return route
    if not route.pool and may_use_target(fleet, rights, route.first_target):
        return route
    allowed_pools = list(takewhile(partial(may_use_pool, rights), route.via))
    if not allowed_pools:
        raise Refusal(Code.FORBIDDEN, _models_of(rights))
    text = f"{_models_of(rights)} {route.via[0]} sends this request on to {route.pool}."
    if any(diverted_to(fleet, pool, allowed_pools[:index]) for index, pool in enumerate(allowed_pools)):
        raise DivertedOutOfRights(Code.FORBIDDEN, text)
    raise Refusal(Code.FORBIDDEN, text)


def find_route_again(fleet: Fleet, call: Call, before: Route) -> Route:
    """Returns the present route of a request that had the route `before`, or raises a Refusal.

    An answer that has begun needs the weights that began it. So it keeps its targets, ahead of any new ones, if its
    pool has been diverted or taken out since.
    """
    if not before.has_begun:
        return find_route(fleet, call)
    try:
        present = find_route(fleet, call)
    except Refusal:
        return before
    if present.pools == before.pools:
        return msgspec.structs.replace(present, has_begun=True)
    new_tiers = [tier for tier in present.tiers if tier not in before.tiers]
    return msgspec.structs.replace(before, tiers=[*before.tiers, *new_tiers])


def _models_of(rights: Rights) -> str:
    """Returns a sentence that says what a restricted key may use."""
    allowed = f"only {', '.join(rights.models)}" if rights.models else "no model"
    return f"The key of {rights.name} may use {allowed}."


def _route_of(fleet: Fleet, call: Call) -> Route:
    """Returns the request's route, or raises a Refusal. The route comes from the first of these that applies:

    1. The target that a peer has chosen.
    2. The server whose own port the request came through.
    3. The pool header.
    4. The request's `model`, which names a pool if there is one of that name, and else a model.
    5. The pool that is the default for its endpoint.
    """
    config = fleet.settings.config
    if call.forwarded_to:
        if call.forwarded_to.server not in fleet.supervisors:
            text = f"{fleet.settings.host} does not run {str(call.forwarded_to)[:200]}. Give all hosts the same config."
            raise Refusal(Code.MODEL_NOT_FOUND, text)
        return route_to(fleet, call.forwarded_to)
    if call.server:
        return route_to(fleet, _target_on_own_port(fleet, call.server, call))
    if call.pool and call.pool not in config.pools:
        hint = did_you_mean(call.pool, config.pools)
        raise Refusal(Code.MODEL_NOT_FOUND, f"There is no pool '{call.pool[:200]}'.{hint}")
    name = call.pool or call.body.model.strip() or _default_pool(config, call)
    if name in config.pools:
        return _route_through(fleet, _pools_from(fleet, name, call))
    return route_to(fleet, find_target(fleet, name))


def route_to(fleet: Fleet, target: Target) -> Route:
    """Returns the route that has only this target."""
    priority = fleet.backends[target.server].default_priority(target)
    return Route(({target: 1},), priority, fleet.settings.config.pause.linger)


def _pools_from(fleet: Fleet, name: str, call: Call) -> list[str]:
    """Returns the chain of pools that the request passes through, starting with `name`.

    At each pool, an admin's divert takes precedence over the pool's own redirects.
    """
    names = [name]
    traits: Traits | None = None
    while True:
        onward = diverted_to(fleet, names[-1], names[:-1])
        redirects = fleet.settings.config.pools[names[-1]].redirect
        if redirects and not onward:
            traits = traits or (call.asked_body or call.body).traits(call.endpoint.path)
            onward = next((redirect.pool for redirect in redirects if matches(redirect.when, traits)), None)
        if not onward or onward in names:
            return names
        names.append(onward)


def _route_through(fleet: Fleet, names: list[str]) -> Route:
    settings = fleet.settings
    pools = [settings.config.pools[name] for name in names]
    tiers = settings.tiers[names[-1]]
    first = next(iter(tiers[0]))
    return Route(
        tiers,
        priority=priority_of_route(pools, fleet.backends[first.server].default_priority(first)),
        linger=linger_of_route(pools, settings.config.pause.linger),
        pool=names[-1],
        spill_after=pools[-1].spill_after,
        via=tuple(names[:-1]),
        prefers_loaded=pools[-1].prefer == "loaded",
        pool_settings=pools,
    )


def _default_pool(config: Config, call: Call) -> str:
    path = call.endpoint.path
    for name, pool in config.pools.items():
        if path in pool.default_for:
            return name
    raise Refusal(Code.BAD_REQUEST, f"The request names no `model`. Name one, or give a pool default_for: [{path}].")


def _target_on_own_port(fleet: Fleet, server: str, call: Call) -> Target:
    """Returns the target for a request that came through the server's own port.

    The target is the model that the request names, if the server has it, and otherwise the server's `default_model`.

    Without a `default_model`, an unknown name is refused. A request that names no model then goes to this server's
    target in the pool that is the default for the endpoint.
    """
    supervisor = fleet.supervisor(server)
    name = name_on_own_port(fleet, server, call.body.model.strip())
    if not name:
        targets = fleet.settings.targets_of(_default_pool(fleet.settings.config, call))
        name = str(next((target for target in targets if target.server == server), targets[0]))
    if name not in supervisor.models.real_names:
        name = name.removeprefix(f"{server}/")
    return Target(server, supervisor.find(name).name)
