"""How batches are shown, from the daemon's summary of each."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from llamasup.cli.output import plain, table
from llamasup.config.units import show_duration
from llamasup.system.logs import one_line

if TYPE_CHECKING:
    from rich.table import Table

Json = dict[str, Any]

# Fewer than `one_line` escapes: an answer keeps its no-break spaces, and the joiners of scripts and emoji.
_ESCAPES = {code: ascii(chr(code))[1:-1] for code in (*range(0x20), ord("\\"), *range(0x7F, 0xA0), 0x2028, 0x2029)}


def batch_table(summaries: Iterable[Json]) -> "Table":
    rows = [(s["id"], s["filename"], s["model"], s["status"], counts(s), outlook(s)) for s in summaries]
    return table(("BATCH", "FILE", "MODEL", "STATE", "DONE", ""), rows)


def counts(summary: Json) -> str:
    failed = f", {summary['failed']} failed" if summary["failed"] else ""
    return f"{summary['completed'] + summary['failed']}/{summary['total']}{failed}"


def outlook(summary: Json) -> str:
    parts = []
    if rate := summary["lines_per_second"]:
        amount, unit = (rate, "s") if rate >= 1 else (rate * 60, "min") if rate >= 1 / 60 else (rate * 3600, "h")
        parts.append(f"{amount:.1f} lines/{unit}, {show_duration(summary['seconds_left'])} left")
    if summary["reason"]:
        parts.append(f"{'paused' if summary['paused'] else 'waiting'}: {summary['reason']}")
    return "; ".join(parts)


@contextmanager
def progress_display() -> Iterator[Callable[[Json], None]]:
    """A bar on a terminal. Elsewhere, a line for each tenth and each change of state. Both go to stderr."""
    if not sys.stderr.isatty():
        yield _ProgressLog().show
        return
    from rich.console import Console
    from rich.live import Live

    with Live(console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False) as live:
        yield lambda summary: live.update(_bar(summary), refresh=True)


def _bar(summary: Json) -> "Table":
    from rich.progress_bar import ProgressBar
    from rich.table import Table

    grid = Table.grid(padding=(0, 1))
    grid.add_column(min_width=24)
    grid.add_column(no_wrap=True)
    bar = ProgressBar(summary["total"] or 1, summary["completed"] + summary["failed"], width=24)
    grid.add_row(bar, plain(counts(summary)), plain(outlook(summary), "yellow" if summary["reason"] else ""))
    return grid


class _ProgressLog:
    def __init__(self) -> None:
        self._shown: object = None

    def show(self, summary: Json) -> None:
        state = 10 * (summary["completed"] + summary["failed"]) // (summary["total"] or 1), summary["code"]
        if state != self._shown:
            self._shown = state
            print(one_line(f"{counts(summary)}  {outlook(summary)}".strip()), file=sys.stderr)


def answer_line(record: Json) -> str:
    """`custom_id`, a tab, and the answer or the error, with backslashes, line breaks and controls escaped."""
    response = record["response"] or {"status_code": None, "body": record}
    body, is_answer = response["body"], response["status_code"] == 200
    text = json.dumps(body)
    with suppress(LookupError, TypeError, AttributeError):
        text = _answer(body) if is_answer else str(body["error"]["message"])
    fields = record["custom_id"], text if is_answer else f"error: {text}"
    return "\t".join(field.translate(_ESCAPES) for field in fields).encode(errors="backslashreplace").decode()


def _answer(body: Json) -> str:
    if "output" in body:
        return "".join(part["text"] for item in body["output"] if item["type"] == "message" for part in item["content"])
    choice = body["choices"][0]
    if "text" in choice:
        return str(choice["text"])
    message = choice["message"]
    return json.dumps(message) if message.get("tool_calls") else str(message["content"] or "")
