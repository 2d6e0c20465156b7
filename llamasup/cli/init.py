"""Defines the `llamasup init` command."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from llamasup.cli.options import AsJson, read_listen
from llamasup.cli.output import print_json, say

_INTERRUPTIONS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_WHERE = "Default: /etc/llamasup/llamasup.yaml for root, else ~/.config/llamasup/llamasup.yaml."


def init(
    config: Annotated[Path | None, Option(metavar="FILE", help=f"The YAML file to write. {_WHERE}")] = None,
    fleet: Annotated[bool, Option("--fleet", help="Start from the shipped files for two hosts.")] = False,
    listen: Annotated[str | None, Option(metavar="ADDR", help="HOST:PORT. Off loopback, a key is made.")] = None,
    allow_anonymous: Annotated[bool, Option("--allow-anonymous", help="Ask for no key, even off loopback.")] = False,
    llama_server: Annotated[str | None, Option(metavar="PATH", help="Default: found, or else fetched.")] = None,
    from_unit: Annotated[
        list[str] | None, Option(metavar="NAME", help="A unit to take over. Default: all that run llama.cpp.")
    ] = None,
    no_takeover: Annotated[bool, Option("--no-takeover", help="Take nothing from hand-made units.")] = False,
    service: Annotated[bool, Option("--service", help="Also install the systemd units, or update them.")] = False,
    switch: Annotated[bool, Option("--switch", help="Also disable the hand-made units, and start ours.")] = False,
    run_as: Annotated[str | None, Option(metavar="USER", help="Default: as before, or who called sudo.")] = None,
    user: Annotated[bool, Option("--user", help="For this user alone. Without root, that is the default.")] = False,
    uninstall: Annotated[bool, Option("--uninstall", help="Remove the service. Config and batches stay.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Say what would be done, and change nothing.")] = False,
    release: Annotated[Path | None, Option(hidden=True, help="The environment that install.sh has made.")] = None,
    as_json: AsJson = False,
) -> None:
    """Write a first config and presets, from this machine or its hand-made units. An existing config is kept."""
    from llamasup.setup.changes import Changes
    from llamasup.setup.first_config import ConfigOptions
    from llamasup.setup.job import InitJob, choose_layout

    address = read_listen(listen)
    layout = choose_layout(config, per_user=user)
    service = service or switch
    for hint, is_wrong, text in (
        ("--config", config and (service or uninstall), f"the service has its config in a fixed place. {_WHERE}"),
        ("--run-as", run_as and not layout.is_system, "only a system install can choose its user; use sudo"),
        ("--uninstall", uninstall and service, "it cannot go with --service or --switch"),
        ("--no-takeover", no_takeover and from_unit, "it cannot go with --from-unit"),
    ):
        if is_wrong:
            raise typer.BadParameter(text, param_hint=hint)

    os.umask(0o022)  # the service's user must be able to read what root writes
    for number in _INTERRUPTIONS:
        signal.signal(number, _interrupt_once)
    changes = Changes(show=(lambda _: None) if as_json else _show, is_dry_run=dry_run)
    options = ConfigOptions(fleet, address, llama_server, allow_anonymous)
    job = InitJob(layout, changes, options, run_as, from_unit or (), may_take_over=not no_takeover)
    plan = None
    if uninstall:
        job.uninstall()
    else:
        plan = job.install(release, switch=switch) if service else job.configure()
    if as_json:
        problems = [problem.as_json() for problem in plan.problems] if plan else []
        report = {"config": str(layout.config), "dry_run": dry_run, "steps": changes.steps, "notes": changes.notes}
        print_json(report | {"problems": problems})


def _interrupt_once(*_: object) -> None:
    """Raises KeyboardInterrupt, which undoes the install, and ignores later signals so that the undo can finish."""
    for number in _INTERRUPTIONS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _show(line: str) -> None:
    """Prints a line at once, even into a pipe. Errors are ignored, so that a closed terminal cannot stop an undo."""
    with suppress(OSError):
        say(line)
        sys.stdout.flush()
