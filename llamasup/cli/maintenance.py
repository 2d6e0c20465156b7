"""Defines the `llamasup maintenance` command."""

from typing import Annotated

import typer

from llamasup.cli.client import Client
from llamasup.cli.options import AsJson, ConfigFile, Url
from llamasup.cli.output import report


def maintenance(
    target: Annotated[str, typer.Argument(help="A server, or server/model.")],
    undo: Annotated[bool, typer.Option("--undo", help="Put it back.")] = False,
    url: Url = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Stop sending new requests to a target, until --undo. Its current requests are finished."""
    result = Client(url, config).post("/admin/maintenance", target=target, on=not undo)
    report(result, f"{target} is {'back in' if undo else 'out for maintenance'}.", as_json=as_json)
