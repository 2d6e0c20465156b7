"""Loads and unloads models of this host for an admin. A name is validated before anything changes."""

import asyncio
from typing import NamedTuple

from llamasup.config.target import Target
from llamasup.errors import Code, Refusal
from llamasup.fleet.actions import Action
from llamasup.fleet.fleet import Fleet
from llamasup.fleet.names import find_target
from llamasup.history.trace import Trace
from llamasup.supervisor.supervisor import Supervisor


class _OwnModel(NamedTuple):
    """Names a model with its supervisor, since a replaced server shares its name with its successor."""

    supervisor: Supervisor
    name: str

    @property
    def target(self) -> Target:
        return Target(self.supervisor.name, self.name)

    @property
    def is_resident(self) -> bool:
        return self.supervisor.phase_of(self.name) is not None

    @property
    def is_taken_out(self) -> bool:
        return self.name not in self.supervisor.models.by_name


def own_target(fleet: Fleet, name: str) -> Target:
    """Returns the target on this host that `name` refers to, or raises a Refusal.

    For a pool, that is the first of the pool's targets that is on this host.
    """
    targets = fleet.settings.targets_of(name) if name in fleet.settings.config.pools else [find_target(fleet, name)]
    for target in targets:
        if target.server in fleet.supervisors:
            return fleet.backends[target.server].resolve(target.model)
    peer = fleet.peer_of.get(targets[0].server)
    where = f"runs on {peer.name}. Ask that host, with --url {peer.url}" if peer else "is not run by llamasup"
    raise Refusal(Code.BAD_REQUEST, f"{targets[0]} {where}.")


async def load(fleet: Fleet, name: str) -> Target:
    action = _loading(fleet, name)
    await fleet.actions.run(action)
    return action.target


async def start_load(fleet: Fleet, name: str) -> str:
    """Starts a load in the background, and returns the id of its action."""
    return await fleet.actions.start(_loading(fleet, name))


async def unload(fleet: Fleet, name: str | None) -> list[Target]:
    """Unloads the models that `name` selects, waits until they are gone, and returns those that had been resident.

    `name` may be one model, a server (all its resident models), or None (all resident models on this host).
    """
    models = _selected_by(fleet, name)
    _call_off_startup_loads(fleet, name, models)
    residents = [model.target for model in models if model.is_resident]
    await asyncio.gather(*(fleet.actions.run(_unloading(model)) for model in models))
    return list(dict.fromkeys(residents))


async def start_unloads(fleet: Fleet, name: str | None) -> list[str]:
    """Starts in the background what `unload` would do, and returns the ids of the actions."""
    models = _selected_by(fleet, name)
    _call_off_startup_loads(fleet, name, models)
    # A server that winds down unloads by itself. It gets no action, since its successor may need one of the same name.
    present = (model for model in models if model.supervisor not in fleet.winding_down)
    return [await fleet.actions.start(_unloading(model)) for model in present]


def _loading(fleet: Fleet, name: str) -> Action:
    target = own_target(fleet, name)

    async def work(trace: Trace) -> None:
        supervisor = fleet.supervisor(target.server)
        try:
            await supervisor.load(target.model, trace=trace)
        except Refusal:
            if fleet.supervisors.get(target.server) in (supervisor, None):
                raise
            await work(trace)  # a reload has replaced the server

    return Action("load", target, work)


def _selected_by(fleet: Fleet, name: str | None) -> list[_OwnModel]:
    """Returns the models that an unload of `name` is about, or raises a Refusal if `name` is unknown.

    That includes the models that a reload has taken out, while they still finish their answers.
    """
    supervisors = [*fleet.supervisors.values(), *fleet.winding_down]
    residents = [_OwnModel(supervisor, model) for supervisor in supervisors for model in supervisor.residents()]
    if name is None:
        return residents
    if any(supervisor.name == name for supervisor in supervisors):
        return [model for model in residents if model.supervisor.name == name]
    taken_out = [model for model in residents if model.is_taken_out and name in (model.name, str(model.target))]
    try:
        target = own_target(fleet, name)
    except Refusal:
        if not taken_out:
            raise
        return taken_out
    return [_OwnModel(fleet.supervisor(target.server), target.model), *taken_out]


def _call_off_startup_loads(fleet: Fleet, name: str | None, models: list[_OwnModel]) -> None:
    """Calls off `load-on-startup` on each server that an unload is about, since the admin wants its memory free."""
    servers_with_models = {model.supervisor.name for model in models}
    for server in fleet.supervisors:
        if name in (None, server) or server in servers_with_models:
            fleet.startup_loads.call_off_all_on(server)


def _unloading(model: _OwnModel) -> Action:
    async def work(trace: Trace) -> None:
        if model.is_resident or not model.is_taken_out:
            await model.supervisor.unload(model.name)

    return Action("unload", model.target, work, undo=lambda: model.supervisor.call_off_unload(model.name))
