"""What an admin can do to a running fleet by name, each checked before it changes anything."""

import asyncio

from llamasup.backends.local import LocalServer
from llamasup.config.conflicts import can_reach_cloud, find_cycle
from llamasup.dispatch.routing import find_target
from llamasup.errors import Code, Refusal, did_you_mean
from llamasup.fleet.fleet import Fleet


def own_target(fleet: Fleet, name: str) -> tuple[LocalServer, str]:
    """A pool stands for its first target on this host."""
    pool = fleet.settings.config.pools.get(name)
    targets = pool.targets if pool else [find_target(fleet, name)]
    for server, _, model in (target.partition("/") for target in targets):
        if server in fleet.local:
            return fleet.local[server], fleet.local[server].model(model).name
    peer = fleet.peer_with(targets[0].partition("/")[0])
    where = f"runs on {peer.name}. Ask that host, with --url {peer.url}" if peer else "is not run by llamasup"
    raise Refusal(Code.BAD_REQUEST, f"{targets[0]} {where}.")


async def unload(fleet: Fleet, name: str | None) -> list[str]:
    """One model, all of one server's, or with no name all of this host's. Returns those that were loaded."""
    if name is None or name in fleet.local:
        servers = [fleet.local[name]] if name else list(fleet.local.values())
        wanted = [(server, model) for server in servers for model in server.controller.scheduler.residents]
    else:
        wanted = [own_target(fleet, name)]
    loaded = [f"{s.controller.name}/{model}" for s, model in wanted if model in s.controller.scheduler.residents]
    await asyncio.gather(*(server.unload(model) for server, model in wanted))
    return loaded


async def divert(fleet: Fleet, pool: str, to: str | None) -> None:
    config = fleet.settings.config
    diverts = {name: onward for name, onward in fleet.overrides.diverts.items() if name != pool}
    is_undo = to is None and pool in fleet.overrides.diverts  # which works even for a pool that is gone
    for name in (pool, to):
        if name is not None and name not in config.pools and not is_undo:
            raise Refusal(Code.NOT_FOUND, f"There is no pool '{name[:200]}'.{did_you_mean(name, config.pools)}")
    if to is not None:
        diverts[pool] = to
        if can_reach_cloud(config, to) and not config.pools[pool].allow_cloud:
            raise Refusal(Code.FORBIDDEN, f"{to} can reach a cloud server. Set allow_cloud: true on {pool} first.")
        redirects = {name: [rule.pool for rule in each.redirect] for name, each in config.pools.items()}
        if cycle := find_cycle(redirects | {name: [onward] for name, onward in diverts.items()}):
            raise Refusal(Code.BAD_REQUEST, f"That would go round in a circle: {' -> '.join(cycle)}.")
    await fleet.change_overrides(diverts=diverts)
    fleet.history.record("divert", pool, "on" if to else "off", f"traffic goes to {to or 'its own targets again'}")


async def set_maintenance(fleet: Fleet, name: str, *, is_on: bool) -> None:
    config, current = fleet.settings.config, fleet.overrides.maintenance
    known = {*config.servers, *(target for pool in config.pools.values() for target in pool.targets), *current}
    known |= {f"{server}/{model}" for server in config.servers for model, _ in fleet.model_names(server)}
    if name not in known:
        raise Refusal(Code.NOT_FOUND, f"There is no server or target '{name[:200]}'.{did_you_mean(name, known)}")
    name = name if name in current else fleet.real_target(name)
    await fleet.change_overrides(maintenance=current | {name} if is_on else current - {name})
    fleet.history.record("maintenance", name, "on" if is_on else "off", "out for maintenance" if is_on else "back in")
