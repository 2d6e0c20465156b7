"""Reads the --timeout option of `connect` and `probe`."""

import typer

from llamasup.config.units import parse_duration, show_duration
from llamasup.system.logs import one_line


def read_timeout(text: str, longest: float) -> float:
    try:
        seconds = parse_duration(text)
        if 0 < seconds <= longest:
            return seconds
        raise ValueError(f"it must be above 0 and at most {show_duration(longest)}")
    except ValueError as error:
        raise typer.BadParameter(one_line(str(error)), param_hint="--timeout") from None
