"""`llamasup status`."""

import time
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from llamasup.cli.client import Client
from llamasup.cli.options import AsJson, ConfigFile, Url
from llamasup.cli.output import console, plain, print_json
from llamasup.errors import LlamasupError

if TYPE_CHECKING:
    from rich.console import RenderableType

WATCH_SECONDS = 1


def status(
    watch: Annotated[bool, typer.Option("--watch", help="Keep the screen up to date, until Ctrl-C.")] = False,
    url: Url = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Show hosts, servers, models, memory, batches, and why each request waits."""
    if watch and as_json:
        raise typer.BadParameter("--watch draws a screen, so it does not go with --json")
    client = Client(url, config)
    if watch:
        _watch(client)
    elif as_json:
        print_json(client.get("/admin/status"))
    else:
        console().print(_fetch_screen(client))


def _watch(client: Client) -> None:
    from rich.live import Live

    with suppress(KeyboardInterrupt), Live(console=console(), auto_refresh=False, screen=True) as live:
        while True:
            try:
                live.update(_fetch_screen(client), refresh=True)
            except LlamasupError as error:
                live.update(plain(error, "red"), refresh=True)
            time.sleep(WATCH_SECONDS)


def _fetch_screen(client: Client) -> "RenderableType":
    from llamasup.cli.status_view import status_screen
    from llamasup.protocol.views.status import StatusView

    return status_screen(client.convert(client.get("/admin/status"), StatusView))
