"""From the name that a request gives to the targets that may serve it."""

from collections.abc import Mapping, Sequence

import msgspec

from llamasup.config.conflicts import can_reach_cloud
from llamasup.config.schema import Config, OwnedServer, Pool, Priority, UrlServer
from llamasup.errors import Code, Refusal, did_you_mean
from llamasup.fleet.fleet import Fleet
from llamasup.policy.hosts import Health
from llamasup.policy.pools import Traits, matches
from llamasup.protocol.call import Call


class Route(msgspec.Struct, frozen=True):
    tiers: Sequence[Mapping[str, float]]
    priority: Priority
    linger: float
    pool: str | None = None
    spill_after: float | None = None
    via: tuple[str, ...] = ()  # the pools that sent it on

    @property
    def name(self) -> str:
        return self.pool or next(iter(self.tiers[0]))


def find_route(fleet: Fleet, call: Call) -> Route:
    config, name = fleet.settings.config, call.body.model.strip()
    if call.forwarded_to:
        if call.forwarded_to.partition("/")[0] not in fleet.local:
            text = f"{fleet.settings.host} does not run {call.forwarded_to[:200]}. Give all hosts the same config."
            raise Refusal(Code.MODEL_NOT_FOUND, text)
        return route_to(config, call.forwarded_to)
    if call.server:
        return route_to(config, _on_own_port(fleet, call.server, name, call.path))
    if call.pool and call.pool not in config.pools:
        raise Refusal(
            Code.MODEL_NOT_FOUND, f"There is no pool '{call.pool[:200]}'.{did_you_mean(call.pool, config.pools)}"
        )
    name = call.pool or name or _default_pool(config, call.path)
    if name in config.pools:
        return _through_pools(fleet, name, call)
    return route_to(config, find_target(fleet, name))


def route_to(config: Config, target: str) -> Route:
    return Route(({target: 1},), config.servers[target.partition("/")[0]].default_priority, config.pause.linger)


def find_target(fleet: Fleet, name: str) -> str:
    """For a model's name, an alias or a target. Of several servers with that name: ours first, and standbys last."""
    servers = fleet.settings.config.servers
    owned = [(n, server) for n, server in servers.items() if isinstance(server, OwnedServer)]
    for server_name, _ in sorted(owned, key=lambda pair: (bool(pair[1].standby_for), pair[0] not in fleet.local)):
        if real := next((real for spelling, real in fleet.model_names(server_name) if spelling == name), None):
            return f"{server_name}/{real}"
    server_name, _, model = name.partition("/")
    if not model or server_name not in servers or len(name) > 500:
        raise _not_found(fleet, name)
    if server_name in fleet.local:
        return f"{server_name}/{fleet.local[server_name].model(model).name}"
    if isinstance(server := servers[server_name], UrlServer) and not server.private:
        text = (
            f"{server_name} is a cloud server, which only a pool with allow_cloud: true can reach. Ask for such a pool."
        )
        raise Refusal(Code.FORBIDDEN, text)
    return name


def known_as(fleet: Fleet, target: str, *, is_pooled: bool = False) -> str:
    """The name to keep figures under. A `url` server takes any model name, so those in no pool share `server/*`."""
    config, server = fleet.settings.config, target.partition("/")[0]
    if not isinstance(config.servers.get(server), UrlServer) and fleet.has_model(target):
        return fleet.real_target(target)
    return target if is_pooled or is_in_a_pool(config, target) else f"{server}/*"


def is_in_a_pool(config: Config, target: str) -> bool:
    return any(target in tier for pool in config.pools.values() for tier in pool.use)


def diverted(fleet: Fleet, name: str) -> str | None:
    """Where an admin sent this pool's traffic, if the config still allows that."""
    config, to = fleet.settings.config, fleet.overrides.diverts.get(name)
    if to not in config.pools or (can_reach_cloud(config, to) and not config.pools[name].allow_cloud):
        return None
    return to


def _through_pools(fleet: Fleet, name: str, call: Call) -> Route:
    config, path = fleet.settings.config, [name]
    traits: Traits | None = None
    while True:
        pool = config.pools[path[-1]]
        if pool.redirect:
            traits = traits or call.body.traits(call.path)
        redirects = (rule.pool for rule in pool.redirect if traits and matches(rule.when, traits))
        onward = diverted(fleet, path[-1]) or next(redirects, None)
        if not onward or onward in path:
            return _pool_route(config, path, pool)
        path.append(onward)


def _pool_route(config: Config, path: list[str], pool: Pool) -> Route:
    """The pool that the client named has the first say on priority and linger."""
    priority, linger = None, None
    for name in reversed(path):
        each = config.pools[name]
        priority, linger = each.priority or priority, linger if each.linger is None else each.linger
    priority = priority or config.servers[next(iter(pool.use[0])).partition("/")[0]].default_priority
    linger = config.pause.linger if linger is None else linger
    return Route(pool.use, priority, linger, path[-1], pool.spill_after, tuple(path[:-1]))


def _default_pool(config: Config, path: str) -> str:
    for name, pool in config.pools.items():
        if path in pool.default_for:
            return name
    raise Refusal(Code.BAD_REQUEST, f"The request names no `model`. Name one, or give a pool default_for: [{path}].")


def _on_own_port(fleet: Fleet, server: str, name: str, path: str) -> str:
    config = fleet.settings.config
    local = fleet.own_server(server)
    if not name:
        targets = config.pools[_default_pool(config, path)].targets
        name = next((target for target in targets if target.startswith(f"{server}/")), targets[0])
    if name not in local.controller.catalog.by_any_name:
        name = name.removeprefix(f"{server}/")
    return f"{server}/{local.model(name).name}"


def _not_found(fleet: Fleet, name: str) -> Refusal:
    config = fleet.settings.config
    known = [*config.pools, *(spelling for server in config.servers for spelling, _ in fleet.model_names(server))]
    text = f"There is no model or pool '{name[:200]}'.{did_you_mean(name, known) or ' /v1/models lists them.'}"
    if unseen := [peer.name for peer in fleet.peers.values() if not peer.news and peer.health.state is Health.DOWN]:
        text += f" The models of {', '.join(unseen)} are unknown, as it has not answered since this daemon started."
    return Refusal(Code.MODEL_NOT_FOUND, text)
