"""Defines the `llamasup maintenance` command."""

from typing import Annotated

import typer
from msgspec import Struct

from llamasup.cli.client import Client
from llamasup.cli.options import AsJson, ConfigFile, Url
from llamasup.cli.output import report
from llamasup.policy.maintenance import state_after_undo


class _Out(Struct):
    maintenance: list[str]


def maintenance(
    target: Annotated[str, typer.Argument(help="A server, or server/model.")],
    undo: Annotated[bool, typer.Option("--undo", help="Put it back.")] = False,
    url: Url = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Stop sending new requests to a target, until --undo. Its current requests are finished."""
    client = Client(url, config)
    answer = client.post("/admin/maintenance", target=target, on=not undo)
    still_out = client.convert(answer, _Out).maintenance
    state = state_after_undo(target, still_out) if undo else "out for maintenance"
    report(answer, f"{target} is {state}.", as_json=as_json)
