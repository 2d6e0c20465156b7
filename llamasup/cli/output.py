"""Prints results. Names come from files and clients, so they are always shown as plain text, never as markup."""

import json
import sys
import time
from collections.abc import Iterable, Sequence
from math import ceil
from typing import TYPE_CHECKING

import msgspec

from llamasup.config.units import show_duration, show_number
from llamasup.errors import ConfigError, LlamasupError
from llamasup.system.logs import one_line

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

_COLOURS = {
    "green": ("up", "loaded", "fits", "ok"),
    "yellow": ("loading", "unloading", "frozen", "lent", "degraded", "recovering", "trimmed", "spills"),
    "red": ("down", "failed", "unavailable", "too_large"),
}
_STYLES = {word: colour for colour, words in _COLOURS.items() for word in words}
_PIPE_WIDTH = 400
_HALF_A_DAY = 12 * 3600


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2, default=msgspec.to_builtins))


def say(text: object) -> None:
    print(one_line(str(text)))


def report(data: object, text: str, *, as_json: bool) -> None:
    if as_json:
        print_json(data)
    else:
        say(text)


def fail(error: LlamasupError, *, as_json: bool = False) -> None:
    problems = error.problems if isinstance(error, ConfigError) else []
    if as_json:
        print_json({"error": str(error), "problems": [problem.as_json() for problem in problems]})
    for line in list(map(str, problems)) or [f"llamasup: {error}"]:
        print(one_line(line), file=sys.stderr)
    if isinstance(error, ConfigError) and error.outcome:
        print(one_line(f"llamasup: {error.outcome}"), file=sys.stderr)


def console() -> "Console":
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else _PIPE_WIDTH)


def plain(value: object, style: str = "") -> "Text":
    """Returns a value as one line of text. Without a style, a word that names a state gets that state's colour."""
    from rich.text import Text

    text = "" if value is None else one_line(str(value))
    return Text(text, style or _STYLES.get(text, ""))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> "Table":
    from rich.table import Table

    grid = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        grid.add_column(heading, overflow="fold")
    for row in rows:
        grid.add_row(*map(plain, row))
    return grid


def with_time_left(reason: str | None, seconds: float | None) -> str | None:
    """Returns the reason for a wait, followed by the time that is left if `seconds` gives it."""
    return f"{reason}; about {show_duration(ceil(seconds))} to go" if reason and seconds else reason


def tokens_in_and_out(input_tokens: int, output_tokens: int) -> str:
    return f"{show_number(input_tokens)} in, {show_number(output_tokens)} out"


def clock_time(unix_time: float) -> str:
    """Returns the local time of day, with the date too if `unix_time` is 12 hours or more from now."""
    is_near = abs(time.time() - unix_time) < _HALF_A_DAY
    return time.strftime("%H:%M:%S" if is_near else "%b %d %H:%M", time.localtime(unix_time))
