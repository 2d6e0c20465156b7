"""Defines the `llamasup divert` command."""

from typing import Annotated

import typer

from llamasup.cli.client import Client
from llamasup.cli.options import AsJson, ConfigFile, Url
from llamasup.cli.output import report


def divert(
    pool: Annotated[str, typer.Argument(help="The pool that clients ask for.")],
    to: Annotated[str | None, typer.Argument(help="The pool that serves them from now on.")] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Let the pool serve its own traffic again.")] = False,
    url: Url = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Send a pool's traffic to another pool, until undone."""
    if undo == bool(to):
        raise typer.BadParameter("give either a second pool, or --undo")
    result = Client(url, config).post("/admin/divert", pool=pool, to=to)
    report(result, f"Requests for {pool} go to {to or 'its own targets'}.", as_json=as_json)
