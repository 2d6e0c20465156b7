"""Manages the virtual environments that install.sh makes, and the links that put one of them on PATH."""

import os
import sys
from pathlib import Path

from llamasup.errors import LlamasupError
from llamasup.llama.build import run_tool
from llamasup.llama.environment import clean_environment
from llamasup.setup.account import Account, acting_as
from llamasup.setup.changes import Changes
from llamasup.setup.layout import Layout


def running_command() -> Path:
    """Returns the path of the `llamasup` command in the running environment, whether pip or pipx installed it."""
    beside_python = Path(sys.executable).with_name("llamasup")
    return beside_python if beside_python.exists() else Path(sys.argv[0]).absolute()


def is_running_a_release(layout: Layout) -> bool:
    return Path(sys.prefix).resolve().is_relative_to(layout.releases.resolve())


def has_our_command(layout: Layout) -> bool:
    return layout.command.is_symlink() and layout.command.readlink().is_relative_to(layout.prefix)


def check_command(account: Account) -> None:
    """Raises LlamasupError if `account` cannot run `llamasup`, as happens when its Python is in root's home folder."""
    command = running_command()
    with acting_as(account):
        trouble = _why_it_fails(command)
    if trouble:
        fix = "Install it with a Python that every user can run: sudo PYTHON=/usr/bin/python3 ./install.sh"
        raise LlamasupError(f"{account.name} cannot run {command} ({trouble}). {fix}")


def still_runs(release: Path) -> bool:
    """Tells whether a release can start. It cannot once its Python is gone, or has a new minor version."""
    return _why_it_fails(release / "bin/llamasup") is None


def _why_it_fails(command: Path) -> str | None:
    try:
        result = run_tool([command, "--version"], clean_environment())
    except LlamasupError as error:
        return str(error)
    if result.returncode == 0:
        return None
    return (result.stderr.strip() or "it failed").splitlines()[-1]


def adopt(release: Path, layout: Layout, changes: Changes) -> None:
    changes.link(layout.current, release)
    changes.link(layout.command, layout.current / "bin/llamasup")
    for shell, path in layout.completions.items():
        script = run_tool([running_command()], {**os.environ, "_LLAMASUP_COMPLETE": f"source_{shell}"}).stdout
        changes.write(path, script.lstrip())
    if not layout.is_system and str(layout.command.parent) not in os.get_exec_path():
        changes.note(f"{layout.command.parent} is not on your PATH. A new login usually adds it.")


def prune(kept: set[Path], layout: Layout, changes: Changes) -> None:
    for release in sorted(layout.releases.glob("*")):
        if release.resolve() not in kept:
            changes.remove(release)
