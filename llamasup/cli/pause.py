from typing import Annotated, Any

import typer

from llamasup.cli.client import Client
from llamasup.cli.options import AsJson, ConfigFile, Url
from llamasup.cli.output import report
from llamasup.config.units import parse_duration


def pause(
    duration: Annotated[str | None, typer.Argument(help="Such as 30m or 2h. Default: until `resume`.")] = None,
    url: Url = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Hold all background work on this host. The pause survives a restart."""
    try:
        parse_duration(duration or 0)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="DURATION") from None
    result = Client(url, config).post("/admin/pause", duration=duration or None)
    report(result, describe_pause(result), as_json=as_json)


def resume(url: Url = None, config: ConfigFile = None, as_json: AsJson = False) -> None:
    """End a pause by hand."""
    result = Client(url, config).post("/admin/resume")
    report(result, describe_pause(result), as_json=as_json)


def describe_pause(state: dict[str, Any]) -> str:
    return f"Background work is held: {state['reason']}." if state["paused"] else "Background work may run."
