"""Defines the `llamasup serve` command."""

import gc
import os
from typing import Annotated

import typer

from llamasup.cli.options import ConfigFile, Host, read_listen
from llamasup.config.locations import default_config
from llamasup.errors import ConfigError
from llamasup.system.logs import start_logging

EX_CONFIG = 78


def serve(
    config: ConfigFile = None,
    host: Host = None,
    listen: Annotated[str | None, typer.Option(metavar="ADDR", help="HOST:PORT, in place of `listen`.")] = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Also log llama.cpp's lines about each request.")] = False,
) -> None:
    """Run the daemon, in the foreground."""
    gc.disable()  # speeds up the imports, which leave no garbage; the daemon enables it again
    from llamasup import daemon
    from llamasup.api.ports import PortError
    from llamasup.cli.output import fail
    from llamasup.config.loader import load_settings

    address = read_listen(listen)
    path = (config or default_config()).absolute()
    start_logging(verbose=verbose)
    try:
        daemon.run(lambda: load_settings(path, host, address))
    except ConfigError as error:
        fail(error)
        # The systemd unit does not restart after EX_CONFIG, since a restart cannot fix a mistake in the config.
        is_for_systemd = "NOTIFY_SOCKET" in os.environ and not isinstance(error, PortError)
        raise typer.Exit(EX_CONFIG if is_for_systemd else 1) from None
