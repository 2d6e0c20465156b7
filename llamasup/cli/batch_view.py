"""Lays out batches and their results for a terminal."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from llamasup.cli.batch_object import BatchObject
from llamasup.cli.output import clock_time, plain, table, tokens_in_and_out
from llamasup.config.units import show_duration, show_number, show_rate
from llamasup.protocol.json import Json
from llamasup.protocol.views.status import BatchView
from llamasup.system.logs import one_line

if TYPE_CHECKING:
    from rich.table import Table

# This escapes fewer characters than `one_line` does, so that an answer keeps its no-break spaces, and the zero-width
# joiners that some scripts and emoji need.
_ESCAPES = {code: ascii(chr(code))[1:-1] for code in (*range(0x20), ord("\\"), *range(0x7F, 0xA0), 0x2028, 0x2029)}


def batch_table(summaries: Iterable[BatchView]) -> "Table":
    rows = [(each.id, each.filename, each.model, each.status, counts(each), outlook(each)) for each in summaries]
    return table(("BATCH", "FILE", "MODEL", "STATE", "DONE", ""), rows)


def counts(summary: BatchView) -> str:
    failed = f", {show_number(summary.failed)} failed" if summary.failed else ""
    return f"{show_number(_lines_done(summary))}/{show_number(summary.total)}{failed}"


def outlook(summary: BatchView) -> str:
    """Returns the batch's speed and time left, and why it waits, as far as those apply."""
    parts = []
    if summary.lines_per_second:
        parts.append(f"{show_rate(60 * summary.lines_per_second)}, {show_duration(summary.seconds_left or 0)} left")
    if summary.reason:
        parts.append(f"{'paused' if summary.paused else 'waiting'}: {summary.reason}")
    return "; ".join(parts)


def details(batch: BatchObject) -> list[tuple[str, object]]:
    """Returns the lines of `llamasup batch show`, each as a label and a value."""
    summary = batch.summary
    lines: list[tuple[str, object]] = [
        ("batch", batch.id),
        ("file", f"{summary.filename}, for {batch.endpoint}"),
        ("model", summary.model),
        ("state", "; ".join(filter(None, (summary.status, outlook(summary))))),
        ("done", counts(summary)),
        ("tokens", tokens_in_and_out(batch.usage.input_tokens, batch.usage.output_tokens)),
        ("created", clock_time(summary.created_at)),
    ]
    if summary.ended_at is None:
        lines.append(("expires", clock_time(batch.expires_at)))
    else:
        lines.append(("ended", clock_time(summary.ended_at)))
    if summary.metadata:
        lines += [("metadata", f"{key} = {value}") for key, value in summary.metadata.items()]
    if batch.errors:
        for error in batch.errors.data:
            place = f"line {error.line}: " if error.line else ""
            lines.append(("error", place + error.message))
    return lines


def _lines_done(summary: BatchView) -> int:
    return summary.completed + summary.failed


@contextmanager
def progress_display() -> Iterator[Callable[[BatchView], None]]:
    """Yields a function that shows a batch's progress on stderr.

    On a terminal it draws a bar. Otherwise it prints a line after each 10% of the batch, and whenever the reason for
    waiting changes.
    """
    if not sys.stderr.isatty():
        yield _ProgressLog().show
        return
    from rich.console import Console
    from rich.live import Live

    with Live(console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False) as live:
        yield lambda summary: live.update(_bar(summary), refresh=True)


def _bar(summary: BatchView) -> "Table":
    from rich.progress_bar import ProgressBar
    from rich.table import Table

    grid = Table.grid(padding=(0, 1))
    grid.add_column(min_width=24)
    grid.add_column(no_wrap=True)
    bar = ProgressBar(summary.total or 1, _lines_done(summary), width=24)
    grid.add_row(bar, plain(counts(summary)), plain(outlook(summary), "yellow" if summary.reason else ""))
    return grid


class _ProgressLog:
    def __init__(self) -> None:
        self._shown: object = None

    def show(self, summary: BatchView) -> None:
        tenths_done = 10 * _lines_done(summary) // (summary.total or 1)
        state = (tenths_done, summary.code)
        if state != self._shown:
            self._shown = state
            print(one_line(f"{counts(summary)}  {outlook(summary)}".strip()), file=sys.stderr)


def answer_line(record: Json) -> str:
    """Returns a result as one line: its `custom_id`, a tab, and the answer or the error.

    Backslashes, line breaks and other control characters are escaped.
    """
    response = record["response"] or {"status_code": None, "body": record}
    body = response["body"]
    is_answer = response["status_code"] == 200
    text = json.dumps(body)
    with suppress(LookupError, TypeError, AttributeError):
        text = _answer(body) if is_answer else str(body["error"]["message"])
    if not is_answer:
        text = f"error: {text}"
    fields = (record["custom_id"], text)
    return "\t".join(field.translate(_ESCAPES) for field in fields).encode(errors="backslashreplace").decode()


def _answer(body: Json) -> str:
    if "output" in body:
        return "".join(part["text"] for item in body["output"] if item["type"] == "message" for part in item["content"])
    choice = body["choices"][0]
    if "message" not in choice:
        return str(choice["text"])
    message = choice["message"]
    if message.get("tool_calls"):
        return json.dumps(message)
    content = message["content"] or message.get("refusal") or ""
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part["type"] == "text")
    return str(content)
