"""Defines the `llamasup models` command.

With --url, the command is sent to that daemon, which runs it on its own host.
"""

import shlex
from contextlib import suppress
from pathlib import Path

from llamasup.cli.client import Client
from llamasup.cli.options import AsJson, ConfigFile, Host, Url
from llamasup.cli.output import clock_time, console, print_json, say, table
from llamasup.cli.own_files import OwnFiles
from llamasup.config.units import show_size
from llamasup.errors import LlamasupError
from llamasup.protocol.views.library import Inventory


def models(url: Url = None, config: ConfigFile = None, host: Host = None, as_json: AsJson = False) -> None:
    """List this host's models with their size, fit, context and last use, and the weights that none of them uses."""
    if url:
        client = Client(url, config)
        inventory = client.convert(client.get_slowly("/admin/models"), Inventory)
    else:
        from llamasup.library.inventory import inventory_of

        here = OwnFiles(config, host)
        last_used = _last_uses(here.config)
        with here.as_the_service():
            inventory = inventory_of(here.plan, last_used)
    if as_json:
        print_json(inventory)
        return
    rows = [
        (
            each.target,
            each.bytes and show_size(each.bytes),
            each.fit,
            each.context,
            each.last_used and clock_time(each.last_used),
        )
        for each in inventory.models
    ]
    console().print(table(("MODEL", "ON DISK", "FIT", "CONTEXT", "LAST USED"), rows))
    if inventory.unused:
        unused = [(each.repository, each.file, show_size(each.bytes)) for each in inventory.unused]
        console().print("", table(("NO PRESET USES", "FILE", "ON DISK"), unused))
    if inventory.note:
        say(inventory.note)
    elif inventory.unused:
        say("If no other program needs these files, delete them on their host with:")
        for each in inventory.unused:
            say(shlex.join(["rm", each.path, each.blob] if each.blob else ["rm", each.path]))


def _last_uses(config: Path) -> dict[str, float]:
    """Returns when each target was last used, from the daemon's history. It is empty if the daemon cannot be asked."""
    from llamasup.protocol.views.history import UsageView

    with suppress(LlamasupError):
        client = Client(None, config)
        return {row.name: row.last_at for row in client.convert(client.get("/admin/usage", by="model"), UsageView).rows}
    return {}
