"""Defines the `llamasup status` command."""

import sys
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
USUAL_HEIGHT = 24  # lines, for output that goes to no terminal


def status(
    watch: Annotated[bool, typer.Option("--watch", help="Keep the screen up to date, until Ctrl-C.")] = False,
    show_all: Annotated[bool, typer.Option("--all", help="Show everything, even beyond one screen.")] = False,
    url: Url = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Show on one screen what is wrong, what is loaded, and why requests wait."""
    if watch and as_json:
        raise typer.BadParameter("--watch draws a screen, so it does not go with --json")
    if watch and (not console().is_terminal or console().is_dumb_terminal):
        raise typer.BadParameter("--watch needs a terminal that can redraw. For a file or a pipe, leave it out")
    client = Client(url, config)
    if watch:
        _watch(client, show_all=show_all)
    elif as_json:
        print_json(client.get("/admin/status"))
    else:
        console().print(_fetch_screen(client, show_all=show_all))


def _watch(client: Client, *, show_all: bool) -> None:
    from rich.live import Live

    with suppress(KeyboardInterrupt), Live(console=console(), auto_refresh=False, screen=True) as live:
        while True:
            try:
                live.update(_fetch_screen(client, show_all=show_all), refresh=True)
            except LlamasupError as error:
                live.update(plain(error, "red"), refresh=True)
            time.sleep(WATCH_SECONDS)


def _fetch_screen(client: Client, *, show_all: bool) -> "RenderableType":
    from llamasup.cli.status_view import status_screen
    from llamasup.protocol.views.status import StatusView

    view = client.convert(client.get("/admin/status"), StatusView)
    screen = console()
    height = screen.height if sys.stdout.isatty() else USUAL_HEIGHT
    return status_screen(view, screen, None if show_all else height - 1)  # the shell's prompt takes a line
