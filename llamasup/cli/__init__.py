"""Defines the `llamasup` command.

Each subcommand imports what it needs only when it runs, so that its imports do not slow the start of the others.
"""

import io
import sys
from typing import Annotated

import typer

from llamasup import __version__
from llamasup.cli import (
    add,
    batch,
    check,
    connect,
    divert,
    explain,
    history,
    init,
    key,
    lend,
    load,
    maintenance,
    models,
    pause,
    presets,
    probe,
    pull,
    reload,
    remove,
    schema,
    serve,
    status,
    wake,
)
from llamasup.cli.output import fail
from llamasup.errors import LlamasupError

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"llamasup {__version__}")
        raise typer.Exit


@app.callback()
def _llamasup(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """One OpenAI-compatible endpoint in front of llama.cpp.

    Exit status: 0 is fine, 1 a problem was found, 2 the call was wrong.
    """


for _command in (
    init.init,
    serve.serve,
    check.check,
    presets.presets,
    models.models,
    add.add,
    remove.remove,
    pull.pull,
    status.status,
    explain.explain,
    history.history,
    history.usage,
    history.cancel,
    connect.connect,
    probe.probe,
    reload.reload,
    load.load,
    load.unload,
    pause.pause,
    pause.resume,
    lend.lend,
    lend.reclaim,
    divert.divert,
    maintenance.maintenance,
    wake.wake,
    schema.schema,
):
    app.command()(_command)
app.add_typer(batch.app, name="batch")
app.add_typer(key.app, name="key")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may not encode every name or answer
    try:
        app(prog_name="llamasup")
    except LlamasupError as error:
        fail(error, as_json="--json" in sys.argv)
        sys.exit(1)
