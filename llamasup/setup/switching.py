"""Switches from hand-made units to llamasup's service, and gives the commands for switching in either direction."""

import shlex
from collections.abc import Sequence

from llamasup.setup.changes import Changes
from llamasup.setup.handmade import Unit
from llamasup.setup.layout import Layout, user_layout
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


def how_to_switch(units: Sequence[Unit], layout: Layout) -> str:
    """Returns a line with the command that switches from `units` to llamasup.

    A per-user install cannot stop system units, so its command first disables those with sudo.
    """
    if layout.is_system:
        return "To switch:  sudo llamasup init --switch"
    words = [str(layout.command) if layout.command.exists() else "llamasup", "init", "--user", "--switch"]
    if layout.config != user_layout().config:
        words += ["--config", str(layout.config)]
    of_the_system = [unit for unit in units if not unit.scope.user]
    return f"To switch:  {' && '.join(filter(None, (for_all(of_the_system, 'disable'), shlex.join(words))))}"


def how_to_go_back(units: Sequence[Unit], ours: Manager) -> str:
    """Returns a line with the commands that switch from llamasup back to `units`.

    They stop llamasup's socket unit too, so that its ports are free before the old units start.
    """
    stop = ours.command("disable", "--now", "llamasup", "llamasup.socket")
    return f"To go back: {stop} && {for_all(units, 'enable')}"


def for_all(units: Sequence[Unit], verb: str) -> str:
    managers = dict.fromkeys(unit.scope.manager for unit in units)
    names = {manager: [unit.name for unit in units if unit.scope.manager == manager] for manager in managers}
    return " && ".join(manager.command(verb, "--now", *names[manager]) for manager in managers)
