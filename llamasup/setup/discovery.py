"""Finds the systemd units that run llama.cpp, whatever they are called."""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from itertools import pairwise

from llamasup.errors import LlamasupError
from llamasup.setup import switching
from llamasup.setup.handmade import Launch, Scope, Unit, command_of, find_units, read_launch

_RUNS_LLAMA_CPP = re.compile(r"llama-server|\bllama serve|llama\.cpp")
_DEFAULT_PORTS = (8080, 9931)  # llama-server's default port in build 9222, and in version 1.0


def units_to_take_over(scopes: Sequence[Scope], note: Callable[[str], None]) -> list[Unit]:
    """Returns the units that are named in `USUAL_NAMES`, and the other llama.cpp units whose command can be read.

    A unit is *in use* if it is enabled or running. One that has an unusual name and is not in use is skipped in two
    cases: a package installed it, or another llama.cpp unit is in use, so that this one is probably a leftover. `note`
    is called with the reason for each skipped unit.
    """
    usual = find_units((), scopes)
    others = _of_other_names(scopes, usual)
    in_use = switching.in_use([*usual, *others]) if others else []
    found = []
    for unit in others:
        is_a_packages = unit.file.is_relative_to("/usr/lib") or unit.file.is_relative_to("/lib")
        if unit not in in_use and (in_use or is_a_packages):
            note(f"{unit.name} runs llama.cpp too, but is not in use. --from-unit names the units to take over.")
            continue
        try:
            read_launch(unit)
        except LlamasupError as error:
            note(f"{unit.name} is left alone, and may want the same GPU. {error}")
        else:
            found.append(unit)
    return [*usual, *found]


def units_on_ports(scopes: Sequence[Scope], ports: Collection[int]) -> list[Unit]:
    """Returns the units that llamasup replaces: those in `USUAL_NAMES`, and other llama.cpp units on `ports`."""
    found = find_units((), scopes)
    for unit in _of_other_names(scopes, found):
        with suppress(LlamasupError):
            if any(port in ports for port in _ports_of(read_launch(unit))):
                found.append(unit)
    return found


def _of_other_names(scopes: Sequence[Scope], known: Sequence[Unit]) -> list[Unit]:
    names = {file.name for scope in scopes for folder in scope.folders for file in folder.glob("*.service")}
    units = []
    for name in sorted(names - {unit.name for unit in known}):
        with suppress(LlamasupError):  # the unit is masked, or this user may not read it
            [unit] = find_units([name], scopes)
            is_an_alias = unit.file.resolve().name != name
            if not (is_an_alias or name.startswith("llamasup")) and _RUNS_LLAMA_CPP.search(command_of(unit)):
                units.append(unit)
    return units


def _ports_of(launch: Launch) -> Collection[int]:
    given = [value for flag, value in pairwise(launch.arguments) if flag == "--port"]
    port = given[-1] if given else launch.environment.get("LLAMA_ARG_PORT", "")
    return [int(port)] if port.isdecimal() else _DEFAULT_PORTS
