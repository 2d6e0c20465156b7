"""Defines the commands `llamasup load` and `llamasup unload`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer
from msgspec import Struct

from llamasup.cli.client import Client
from llamasup.cli.options import AsJson, ConfigFile, Url
from llamasup.cli.output import report


class _Loaded(Struct):
    loaded: str


class _Unloaded(Struct):
    unloaded: list[str]


def load(
    model: Annotated[str, typer.Argument(help="A model, alias or target, or a pool for its first target here.")],
    url: Url = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Load a model, and wait until it is ready. The load is queued like a request."""
    client = Client(url, config)
    with _saying_on_ctrl_c("The load is called off if it was still waiting. One that has begun goes on."):
        answer = client.post("/admin/load", model=model)
    target = client.convert(answer, _Loaded).loaded
    report(answer, f"{target} is loaded.", as_json=as_json)


def unload(
    model: Annotated[str | None, typer.Argument(help="A model, or a server. Default: all on this host.")] = None,
    url: Url = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Unload a model, once it has finished its answers."""
    client = Client(url, config)
    with _saying_on_ctrl_c("The unload goes on, once the running answers have ended. `llamasup status` shows them."):
        answer = client.post("/admin/unload", model=model)
    names = ", ".join(client.convert(answer, _Unloaded).unloaded)
    report(answer, f"Unloaded {names}." if names else "There was nothing to unload.", as_json=as_json)


@contextmanager
def _saying_on_ctrl_c(text: str) -> Iterator[None]:
    """Prints `text` if Ctrl-C ends the block, to tell the user what the daemon does next."""
    try:
        yield
    except KeyboardInterrupt:
        typer.echo(text, err=True)
        raise
