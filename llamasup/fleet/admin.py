"""Implements the admin actions that change the overrides. Each action is validated before it changes anything."""

from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from math import inf

from llamasup.config.conflicts import can_reach_cloud
from llamasup.config.schema import Config
from llamasup.config.target import Target
from llamasup.errors import Code, Refusal, did_you_mean
from llamasup.fleet.fleet import Fleet
from llamasup.fleet.overrides import Overrides
from llamasup.history.history import Became, Topic
from llamasup.policy.maintenance import state_after_undo


async def pause(fleet: Fleet, until: float) -> None:
    """Pauses background work until the Unix time `until`, and waits up to a second for its processes to freeze.

    An existing indefinite pause is kept, so that a timed pause from a script cannot end it.
    """

    def change(overrides: Overrides) -> Overrides:
        return overrides if overrides.paused_until == inf else replace(overrides, paused_until=until)

    await fleet.change_overrides(change)
    await fleet.pauser.wait_until_frozen()


async def resume(fleet: Fleet) -> None:
    await fleet.change_overrides(lambda overrides: replace(overrides, paused_until=0))


async def divert(fleet: Fleet, pool: str, to: str | None) -> None:
    """Sends the traffic of `pool` to the pool `to`. If `to` is None, it removes the divert."""
    has_changed = await fleet.change_overrides(lambda old: _with_divert(fleet.settings.config, old, pool, to))
    if has_changed:
        text = f"traffic goes to {to or 'its own targets again'}"
        fleet.history.record(Topic.DIVERT, pool, Became.ON if to else Became.OFF, text)


async def set_maintenance(fleet: Fleet, name: str, *, is_on: bool) -> None:
    """Takes a server or a target out of service, or puts it back."""
    # A name that is in maintenance is not validated, so that it can be put back even after it has left the config.
    if name not in fleet.overrides.maintenance:
        name = _server_or_target(fleet, name)
    server = Target.parse(name).server
    stored_names = fleet.maintenance_names_of(Target.parse(name))
    if not is_on and not stored_names and server in fleet.overrides.maintenance:
        raise Refusal(Code.BAD_REQUEST, f"{name} cannot come back alone, since all of {server} is out. Undo that.")
    out_as = stored_names or {name}

    def change(overrides: Overrides) -> Overrides:
        names = overrides.maintenance | out_as if is_on else overrides.maintenance - out_as
        return replace(overrides, maintenance=names)

    has_changed = await fleet.change_overrides(change)
    if not has_changed:
        return
    if is_on:
        fleet.history.record(Topic.MAINTENANCE, name, Became.ON, "out for maintenance")
    else:
        fleet.history.record(Topic.MAINTENANCE, name, Became.OFF, state_after_undo(name, fleet.overrides.maintenance))


def maintenance_elsewhere(fleet: Fleet, name: str) -> str | None:
    """Returns a message if a peer has put the target `name`, or models of the server `name`, in maintenance.

    This host cannot end a peer's maintenance, so the message tells the admin to do so on the peer. The result is None
    if the peer reports no such maintenance, if it is down, or if `name` is not on a peer.
    """
    named = Target.parse(name)
    peer = fleet.peer_of.get(named.server)
    if not peer or peer.is_down:
        return None
    models = fleet.backends[named.server].summary().models
    wanted = [fleet.real_target(named).model] if named.model else models
    out = [str(Target(named.server, model)) for model in wanted if model in models and models[model].is_in_maintenance]
    return f"{peer.name} still has {', '.join(out)} out. Undo that there, with --url {peer.url}" if out else None


def _with_divert(config: Config, overrides: Overrides, pool: str, to: str | None) -> Overrides:
    others = {name: onward for name, onward in overrides.diverts.items() if name != pool}
    # A divert can be removed even if its pool has left the config.
    if to is None and pool in overrides.diverts:
        return replace(overrides, diverts=others)
    for name in (pool, to):
        if name is not None and name not in config.pools:
            raise Refusal(Code.NOT_FOUND, f"There is no pool '{name[:200]}'.{did_you_mean(name, config.pools)}")
    if to is None:
        return overrides
    if can_reach_cloud(config, to) and not config.pools[pool].allow_cloud:
        raise Refusal(Code.FORBIDDEN, f"{to} can reach a cloud server. Set allow_cloud: true on {pool} first.")
    diverts = others | {pool: to}
    redirects = {name: [rule.pool for rule in each.redirect] for name, each in config.pools.items()}
    # Only a cycle through `pool` counts. A reload may have made a cycle among other pools, which is no reason to refuse
    # this divert.
    cycle = _cycle_through(pool, redirects | {name: [onward] for name, onward in diverts.items()})
    if cycle:
        raise Refusal(Code.BAD_REQUEST, f"That would go round in a circle: {' -> '.join(cycle)}.")
    return replace(overrides, diverts=diverts)


def _cycle_through(start: str, successors: Mapping[str, list[str]]) -> list[str] | None:
    """Returns the names along the shortest way from `start` back to itself, or None if there is no such way."""
    paths = deque([[start]])
    reached = set()
    while paths:
        path = paths.popleft()
        for name in successors.get(path[-1], []):
            if name == start:
                return [*path, name]
            if name not in reached:
                reached.add(name)
                paths.append([*path, name])
    return None


def _server_or_target(fleet: Fleet, name: str) -> str:
    """Returns the canonical form of a server's or a target's name, or raises a Refusal if `name` is neither.

    A server's name is returned unchanged. In a target's name, an alias is replaced by the model's real name.
    """
    if name in fleet.backends:
        return name
    listed = (Target(server, model) for server, backend in fleet.backends.items() for model in backend.real_names)
    known = {*fleet.backends, *map(str, fleet.settings.pooled_targets), *map(str, listed), *fleet.overrides.maintenance}
    if name not in known:
        raise Refusal(Code.NOT_FOUND, f"There is no server or target '{name[:200]}'.{did_you_mean(name, known)}")
    return str(fleet.real_target(Target.parse(name)))
