"""The results of a probe, for a terminal."""

from collections.abc import Iterator, Mapping, Sequence

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from llamasup.cli.output import console, plain, table
from llamasup.cli.probes.agreement import Json
from llamasup.config.units import show_duration
from llamasup.system.logs import one_line

SHOWN_CAUSES = 10
WIDEST_COMPARISON = 160

_COLOURS = {"alive": "green", "busy": "yellow", "skipped": "dim"}
# Models write these often, and as escapes they would only be noise.
_TYPOGRAPHY = str.maketrans("\u00a0\u2002\u2003\u2009\u202f\u3000", " " * 6, "\u00ad\u200b\u200d")


def show_checks(rows: Sequence[Json]) -> None:
    grid = table(("TARGET", "RESULT", "TOOK", ""), ())
    for row in rows:
        loading = row.get("swapping") and f"{_time(row['swapping'])} of that was the load"
        notes = "; ".join(filter(None, (row["reason"], loading, *row.get("retried", ()))))
        took = _time(row["seconds"]) if row["outcome"] == "alive" else ""
        grid.add_row(plain(row["target"]), _outcome(row["outcome"]), plain(took), plain(notes))
    console().print(grid)


def show_runs(runs: Sequence[Json]) -> None:
    parts = [part for run in runs for section in _run_sections(run) for part in ("", section)]
    for part in parts[1:]:
        console().print(part)


def show_comparison(pairs: Sequence[Json]) -> None:
    screen = console()
    screen.width = min(screen.width, WIDEST_COMPARISON)
    for number, pair in enumerate(pairs, 1):
        grid = Table(box=None, pad_edge=False, padding=(0, 2), expand=True, header_style="bold")
        for answer in pair["answers"]:
            grid.add_column(plain(answer["name"]), ratio=1, overflow="fold")
        grid.add_row(*map(_byline, pair["answers"]))
        grid.add_row(*(_paragraphs(answer["text"] or answer["reason"] or "(no text)") for answer in pair["answers"]))
        screen.print(_paragraphs(f"{number}. {pair['prompt']}", "bold cyan"), grid, "", sep="\n")


def _run_sections(run: Json) -> Iterator[RenderableType]:
    title = f"{run['name']}: {run['answers']} of {run['requests']} requests answered in {_time(run['wall_seconds'])}"
    yield plain(f"{title}, {run['concurrency']} at a time", "bold")
    if run["answers"]:
        rows = [
            ("first token", *_spread(run["first_token"], is_time=True)),
            ("whole answer", *_spread(run["seconds"], is_time=True)),
            ("tokens/s", *_spread(run["tokens_per_second"])),
            ("prompt tokens", *_spread(run["prompt_tokens"])),
            ("answer tokens", *_spread(run["output_tokens"])),
        ]
        yield table(("", "MIN", "P50", "P90", "P99", "MAX"), (row for row in rows if row[1:]))
        yield table(("TARGET", "ANSWERS", "SHARE", "P50", "P90", "TOKENS/S"), map(_target_row, run["targets"]))
        tokens = run["output_tokens_per_second"]
        in_all = f", {_number(tokens)} tokens/s in all" if tokens else ""
        yield plain(f"Throughput: {_number(run['answers_per_minute'])} answers a minute{in_all}.")
    if count := run["waited_for_a_load"]:
        yield plain(f"{count} of these waited for a model to load.", "yellow")
    troubles = [(each["count"], each["outcome"].replace("_", " "), each["reason"]) for each in run["failures"]]
    troubles += [(count, "retried", cause) for cause, count in run["retried"].items()]
    if troubles:
        yield table(("COUNT", "TROUBLE", ""), troubles[:SHOWN_CAUSES])
    if len(troubles) > SHOWN_CAUSES:
        yield plain(f"And {len(troubles) - SHOWN_CAUSES} more causes; --json has them all.")


def _target_row(each: Json) -> tuple[object, ...]:
    times = (_time(each["seconds"][rank]) for rank in ("p50", "p90"))
    speed = each["tokens_per_second"] and _number(each["tokens_per_second"]["p50"])
    return each["target"], each["answers"], f"{each['share']:.0%}", *times, speed


def _spread(spread: Mapping[str, float] | None, *, is_time: bool = False) -> list[str]:
    return [_time(value) if is_time else _number(value) for value in (spread or {}).values()]


def _byline(answer: Json) -> Text:
    if answer["outcome"] != "alive":
        return _outcome(answer["outcome"])
    route = answer["target"] + (f" (by {answer['pool']})" if answer["pool"] not in (None, answer["name"]) else "")
    tokens = answer["output_tokens"] and f"{answer['output_tokens']} tokens"
    ending = answer["finish_reason"] == "length" and "cut off by --max-tokens"
    return plain(", ".join(filter(None, (route, _time(answer["seconds"]), tokens, ending))), "dim")


def _paragraphs(text: str, style: str = "") -> Text:
    """Keeps the line breaks of a model's text, and none of its other control characters."""
    lines = text.translate(_TYPOGRAPHY).strip().splitlines()
    return Text("\n".join(one_line(line.expandtabs(4)) for line in lines), style)


def _outcome(outcome: str) -> Text:
    return plain(outcome.replace("_", " "), _COLOURS.get(outcome, "red"))


def _time(seconds: float) -> str:
    return f"{seconds * 1000:.0f}ms" if seconds < 1 else show_duration(seconds)


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}".removesuffix(".0")
