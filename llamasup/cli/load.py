from typing import Annotated

import typer

from llamasup.cli.client import Client
from llamasup.cli.options import AsJson, ConfigFile, Url
from llamasup.cli.output import report


def load(
    model: Annotated[str, typer.Argument(help="A model, alias, target or pool.")],
    url: Url = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Load a model, in its turn, and wait until it is ready."""
    result = Client(url, config).post("/admin/load", model=model)
    report(result, f"{result['loaded']} is loaded.", as_json=as_json)


def unload(
    model: Annotated[str | None, typer.Argument(help="A model, or a server. Default: all on this host.")] = None,
    url: Url = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Unload a model, once it has finished its answers."""
    result = Client(url, config).post("/admin/unload", model=model)
    names = ", ".join(result["unloaded"])
    report(result, f"Unloaded {names}." if names else "There was nothing to unload.", as_json=as_json)
