"""Defines the options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from llamasup.config.units import Address, parse_address, parse_duration
from llamasup.protocol.headers import REQUEST_ID

ConfigFile = Annotated[
    Path | None,
    typer.Option(
        "--config",
        metavar="FILE",
        help="The YAML file. Default: $LLAMASUP_CONFIG, ~/.config/llamasup/llamasup.yaml, /etc/llamasup/llamasup.yaml.",
    ),
]
Host = Annotated[
    str | None, typer.Option("--host", metavar="NAME", help="This machine's name under `hosts`. Default: the hostname.")
]
Url = Annotated[
    str | None,
    typer.Option(
        "--url",
        metavar="URL",
        envvar="LLAMASUP_URL",
        help="The daemon. Default: the one that the config describes. Give its key in $LLAMASUP_API_KEY.",
    ),
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def read_listen(text: str | None) -> Address | None:
    try:
        return parse_address(text) if text else None
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--listen") from None


def check_duration(text: str | None, hint: str) -> None:
    try:
        parse_duration(text or 0)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=hint) from None


def bare_request_id(text: str) -> str:
    """Strips the punctuation that `status` prints around a request's id. Any other text is returned as it is."""
    bare = text.strip(" ():")
    return bare if REQUEST_ID.fullmatch(bare) else text
