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
    elsewhere: str | None = None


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
    out = client.convert(answer, _Out)
    state = state_after_undo(target, out.maintenance) if undo else "out for maintenance"
    text = f"On this host, {target} is {state}. But {out.elsewhere}" if out.elsewhere else f"{target} is {state}."
    report(answer, text, as_json=as_json)
