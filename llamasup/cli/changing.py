"""Provides the steps of the commands that edit the host's files: taking turns, asking, and reloading the daemon."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import typer

from llamasup.cli.client import Client
from llamasup.cli.reload import ReloadResult
from llamasup.errors import ConfigError, LlamasupError, Problem, errors_in
from llamasup.system.files import alone_in

NOT_RUNNING = "No daemon answers, so this holds from its next start or reload."
_WAITING = "Waiting for another llamasup command, which is changing the same files."


class _ReloadInterrupted(KeyboardInterrupt):
    """Reports that Ctrl-C came during a reload, which the daemon completes all the same."""


@contextmanager
def changing_files(config: Path, *, added_to: str | None = None) -> Iterator[None]:
    """Surrounds a block that reads the files of `config`, changes them, reloads, and undoes its change if it raises.

    Only one command at a time is in such a block, so the block must not ask the user anything. If Ctrl-C ends it during
    its reload, the daemon is reloaded once more, so that it does not run a change that has been undone. `added_to`
    names the server to which the block adds a model, which the undoing may leave empty.
    """
    with alone_in(Path(os.path.realpath(config)).parent, lambda: typer.echo(_WAITING, err=True)):
        try:
            yield
        except _ReloadInterrupted:
            typer.echo("The files are put back. Reloading the daemon with them.", err=True)
            reload_if_running(config, emptied=added_to)
            raise


def reload_if_running(config: Path, *, emptied: str | None = None) -> bool:
    """Reloads the daemon of `config` if it is running, and returns whether it is running.

    Raises ConfigError if the daemon refuses the reload. `emptied` names a server from which a model was removed on
    purpose, so that the daemon accepts the reload even if that server has no model left.
    """
    return warnings_of_a_reload(config, emptied=emptied) is not None


def warnings_of_a_reload(config: Path, *, emptied: str | None = None) -> list[Problem] | None:
    """Does what `reload_if_running` does, but returns the daemon's warnings, or None if it is not running."""
    import httpx

    client = Client(None, config)
    with client.reaching(), suppress(httpx.ConnectError):
        try:
            answer = client.read(client.http.post("/admin/reload", params={"emptied": emptied} if emptied else None))
        except KeyboardInterrupt:
            raise _ReloadInterrupted from None
        result = client.convert(answer, ReloadResult)
        if not result.applied:
            raise ConfigError(errors_in(result.as_problems()))
        return result.as_problems()
    return None


def ask_first(question: str, *, is_given: bool) -> None:
    """Asks the user `question`, unless `is_given` says that they have already agreed.

    Raises LlamasupError if the user declines, or if there is no terminal to ask on.
    """
    if is_given:
        return
    if not sys.stdin.isatty():
        raise LlamasupError(f"{question} Nothing is changed, since there is no terminal to ask on. Agree with --yes.")
    if not typer.confirm(question, err=True):
        raise LlamasupError("nothing is changed.")
