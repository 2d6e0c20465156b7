"""Defines the `llamasup wake` command."""

from typing import Annotated

import typer

from llamasup.cli.client import Client
from llamasup.cli.options import AsJson, ConfigFile, Url
from llamasup.cli.output import report


def wake(
    host: Annotated[str, typer.Argument(help="A name under `hosts` that has `wake`.")],
    url: Url = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Wake another host. The daemon sends it a Wake-on-LAN packet."""
    answer = Client(url, config).post("/admin/wake", host=host)
    report(answer, f"A wake packet has gone to {host}. `llamasup status` shows when it is up.", as_json=as_json)
