"""Defines the commands `llamasup pause` and `llamasup resume`."""

from typing import TYPE_CHECKING, Annotated

import typer

from llamasup.cli.client import Client
from llamasup.cli.options import AsJson, ConfigFile, Url, check_duration
from llamasup.cli.output import report

if TYPE_CHECKING:
    from llamasup.protocol.views.status import PauseView


def pause(
    duration: Annotated[str | None, typer.Argument(help="Such as 30m or 2h. Default: until `resume`.")] = None,
    url: Url = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Hold all background work on this host. The pause survives a restart."""
    check_duration(duration, "DURATION")
    client = Client(url, config)
    _report(client, client.post("/admin/pause", duration=duration or None), as_json=as_json)


def resume(url: Url = None, config: ConfigFile = None, as_json: AsJson = False) -> None:
    """End the pause that `llamasup pause` began."""
    client = Client(url, config)
    _report(client, client.post("/admin/resume"), as_json=as_json)


def describe_pause(state: "PauseView") -> str:
    return f"Background work is held: {state.reason}." if state.paused else "Background work may run."


def _report(client: Client, answer: object, *, as_json: bool) -> None:
    from llamasup.protocol.views.status import PauseView

    report(answer, describe_pause(client.convert(answer, PauseView)), as_json=as_json)
