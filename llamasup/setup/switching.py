"""Switches from hand-made units to ours, and says how to switch in either direction."""

from collections.abc import Sequence

from llamasup.setup.changes import Changes
from llamasup.setup.handmade import Unit
from llamasup.setup.systemctl import Manager


def in_use(units: Sequence[Unit]) -> list[Unit]:
    return [u for u in units if u.scope.manager.is_enabled(u.name) or u.scope.manager.is_running(u.name)]


def retire(units: Sequence[Unit], changes: Changes) -> None:
    for unit in units:
        manager = unit.scope.manager
        if manager.is_enabled(unit.name):
            changes.systemctl(manager, "disable", unit.name, undo="enable")
        if manager.is_running(unit.name):
            changes.systemctl(manager, "stop", unit.name, undo="start")


def how_to_switch(units: Sequence[Unit], ours: Manager) -> str:
    return f"To switch:  {for_all(units, 'disable')} && {ours.command('enable', '--now', 'llamasup')}"


def how_to_go_back(units: Sequence[Unit], ours: Manager) -> str:
    """Returns the commands for going back. They name the socket too, so that its ports are free in time."""
    stop = ours.command("disable", "--now", "llamasup", "llamasup.socket")
    return f"To go back: {stop} && {for_all(units, 'enable')}"


def for_all(units: Sequence[Unit], verb: str) -> str:
    managers = dict.fromkeys(unit.scope.manager for unit in units)
    names = {manager: [unit.name for unit in units if unit.scope.manager == manager] for manager in managers}
    return " && ".join(manager.command(verb, "--now", *names[manager]) for manager in managers)
