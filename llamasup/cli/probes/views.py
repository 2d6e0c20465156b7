"""Lays out the results of a probe for a terminal."""

from collections.abc import Callable, Iterator, Sequence

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from llamasup.cli.output import console, plain, table
from llamasup.cli.probes.results import CheckedTarget, Comparison, NamedSample, Percentiles, RunFigures, TargetFigures
from llamasup.config.units import show_count, show_duration, show_number, show_share
from llamasup.protocol.views.probe import ProbeOutcome, SampleView
from llamasup.system.logs import one_line

SHOWN_CAUSES = 10
WIDEST_COMPARISON = 160

_COLOURS: dict[str, str] = {ProbeOutcome.ALIVE: "green", ProbeOutcome.BUSY: "yellow", ProbeOutcome.SKIPPED: "dim"}
# Replaces special spaces with plain ones, and drops invisible characters. Models write these often, and showing them as
# escapes would only add noise.
_TYPOGRAPHY = str.maketrans("\u00a0\u2002\u2003\u2009\u202f\u3000", " " * 6, "\u00ad\u200b\u200d")


def show_checks(rows: Sequence[CheckedTarget]) -> None:
    grid = table(("TARGET", "RESULT", "TOOK", ""), ())
    for row in rows:
        took = ""
        notes = [row.reason]
        if isinstance(row, SampleView):
            if row.outcome == ProbeOutcome.ALIVE:
                took = show_duration(row.seconds)
            if row.swapping:
                notes.append(f"{show_duration(row.swapping)} of that was the load")
            notes += row.retried
        grid.add_row(plain(row.target), _outcome(row.outcome), plain(took), plain("; ".join(filter(None, notes))))
    console().print(grid)


def show_runs(runs: Sequence[RunFigures]) -> None:
    parts = [part for run in runs for section in _run_sections(run) for part in ("", section)]
    for part in parts[1:]:
        console().print(part)


def show_comparison(comparisons: Sequence[Comparison]) -> None:
    screen = console()
    screen.width = min(screen.width, WIDEST_COMPARISON)
    for number, comparison in enumerate(comparisons, 1):
        grid = Table(box=None, pad_edge=False, padding=(0, 2), expand=True, header_style="bold")
        for answer in comparison.answers:
            grid.add_column(plain(answer.name), ratio=1, overflow="fold")
        grid.add_row(*map(_answer_heading, comparison.answers))
        grid.add_row(*(_paragraphs(answer.text or answer.reason or "(no text)") for answer in comparison.answers))
        screen.print(_paragraphs(f"{number}. {comparison.prompt}", "bold cyan"), grid, "", sep="\n")


def _run_sections(run: RunFigures) -> Iterator[RenderableType]:
    answered = f"{show_number(run.answers)} of {show_count(run.requests, 'request')} answered"
    title = f"{run.name}: {answered} in {show_duration(run.wall_seconds)}"
    yield plain(f"{title}, {run.concurrency} at a time", "bold")
    if run.answers:
        yield _percentile_table(run)
        yield table(("TARGET", "ANSWERS", "SHARE", "P50", "P90", "TOKENS/S"), map(_target_row, run.targets))
        tokens = run.output_tokens_per_second
        in_all = f", {show_number(tokens)} tokens/s in all" if tokens else ""
        yield plain(f"Throughput: {show_number(run.answers_per_minute)} answers a minute{in_all}.")
    if run.waited_for_a_load:
        yield plain(f"{show_number(run.waited_for_a_load)} of these waited for a model to load.", "yellow")
    troubles = [(show_number(each.count), each.outcome.replace("_", " "), each.reason) for each in run.failures]
    troubles += [(show_number(count), "retried", cause) for cause, count in run.retried.items()]
    if troubles:
        yield table(("COUNT", "TROUBLE", ""), troubles[:SHOWN_CAUSES])
    if len(troubles) > SHOWN_CAUSES:
        yield plain(f"And {len(troubles) - SHOWN_CAUSES} more causes; --json has them all.")


def _percentile_table(run: RunFigures) -> Table:
    measures: list[tuple[str, Percentiles | None, Callable[[float], str]]] = [
        ("first token", run.first_token, show_duration),
        ("whole answer", run.seconds, show_duration),
        ("tokens/s", run.tokens_per_second, show_number),
        ("prompt tokens", run.prompt_tokens, show_number),
        ("answer tokens", run.output_tokens, show_number),
    ]
    rows = [(label, *map(show, spread.values())) for label, spread, show in measures if spread]
    return table(("", "MIN", "P50", "P90", "P99", "MAX"), rows)


def _target_row(figures: TargetFigures) -> tuple[object, ...]:
    return (
        figures.target,
        show_number(figures.answers),
        show_share(figures.share),
        show_duration(figures.seconds["p50"]) if figures.seconds else "",
        show_duration(figures.seconds["p90"]) if figures.seconds else "",
        show_number(figures.tokens_per_second["p50"]) if figures.tokens_per_second else "",
    )


def _answer_heading(answer: NamedSample) -> Text:
    """Returns which target answered and how fast, or the outcome if there was no answer."""
    if answer.outcome != ProbeOutcome.ALIVE:
        return _outcome(answer.outcome)
    route = str(answer.target)
    if answer.pool not in (None, answer.name):
        route += f" (by {answer.pool})"
    parts = [route, show_duration(answer.seconds)]
    if answer.output_tokens:
        parts.append(show_count(answer.output_tokens, "token"))
    if answer.finish_reason == "length":
        parts.append("cut off by --max-tokens")
    return plain(", ".join(parts), "dim")


def _paragraphs(text: str, style: str = "") -> Text:
    """Returns a model's text for the terminal, with its line breaks kept.

    Tabs and special spaces become plain spaces, invisible typography is dropped, and other control characters are
    escaped.
    """
    lines = text.translate(_TYPOGRAPHY).strip().splitlines()
    return Text("\n".join(one_line(line.expandtabs(4)) for line in lines), style)


def _outcome(outcome: str) -> Text:
    return plain(outcome.replace("_", " "), _COLOURS.get(outcome, "red"))
