"""Defines the commands `llamasup history`, `llamasup usage` and `llamasup cancel`."""

from typing import Annotated

import typer

from llamasup.cli.client import Client
from llamasup.cli.options import AsJson, ConfigFile, Url, bare_request_id, check_duration
from llamasup.cli.output import clock_time, console, print_json, report, say, table, tokens_in_and_out
from llamasup.config.units import show_duration, show_number, show_share
from llamasup.protocol.views.history import By, HistoryView, UsageRow, UsageView
from llamasup.protocol.views.requests import RequestView

Row = tuple[object, ...]


def history(
    since: Annotated[str, typer.Option(metavar="DURATION", help="How far back to look.")] = "12h",
    failed: Annotated[bool, typer.Option("--failed", help="Only what went wrong.")] = False,
    client: Annotated[str | None, typer.Option(metavar="NAME", help="Only those of this key or program.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=10_000, help="How many to show, from the newest.")] = 200,
    url: Url = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Show this host's requests and events, the newest last. They outlast a restart."""
    check_duration(since, "--since")
    daemon = Client(url, config)
    answer = daemon.get("/admin/history", since=since, failed=int(failed), client=client or "", limit=limit)
    view = daemon.convert(answer, HistoryView)
    if as_json:
        print_json(answer)
        return
    rows = [(each.at, _request_row(each)) for each in view.requests]
    rows += [(each.at, ("", each.subject, each.state, "", "", each.text)) for each in view.events]
    if view.has_more:
        say(f"These are the last {show_number(limit)}. --limit shows more, and --failed or --client fewer.")
    shown = [(clock_time(at), *row) for at, row in sorted(rows, key=lambda each: each[0])]
    headings = ("WHEN", "CLIENT", "TARGET", "OUTCOME", "TOOK", "TOKENS", "")
    console().print(table(headings, shown) if rows else f"Nothing matches in the last {since}.")


def usage(
    by: Annotated[By, typer.Option(help="What each row sums.")] = By.CLIENT,
    since: Annotated[str | None, typer.Option(metavar="DURATION", help="Default: all that is kept.")] = None,
    url: Url = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Show requests, tokens, reuse, GPU time and cost."""
    check_duration(since, "--since")
    daemon = Client(url, config)
    answer = daemon.get("/admin/usage", by=by, **({"since": since} if since else {}))
    view = daemon.convert(answer, UsageView)
    if as_json:
        print_json(answer)
        return
    headings = (by.upper(), "REQUESTS", "FAILED", "TOKENS IN", "REUSED", "TOKENS OUT", "GPU TIME", "COST")
    console().print(table(headings, [_usage_row(row, by) for row in view.rows]) if view.rows else "Nothing yet.")


def cancel(
    request_id: Annotated[str, typer.Argument(help="As `status` shows it.")],
    url: Url = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """End a request that runs or waits. Its client gets the error request_cancelled."""
    request_id = bare_request_id(request_id)
    answer = Client(url, config).post("/admin/cancel", id=request_id)
    report(answer, f"{request_id} is cancelled.", as_json=as_json)


def _request_row(request: RequestView) -> Row:
    tokens = tokens_in_and_out(request.tokens.input, request.tokens.output) if request.tokens else ""
    note = f"{request.id}: {request.reason}" if request.reason else request.id
    return (
        request.caller,
        request.target or request.model,
        request.outcome,
        show_duration(request.seconds),
        tokens,
        note,
    )


def _usage_row(row: UsageRow, by: By) -> Row:
    return (
        f"{row.name} (program)" if by is By.CLIENT and not row.is_key else row.name or "(none)",
        show_number(row.requests),
        show_number(row.failed),
        show_number(row.input_tokens),
        show_share(row.cached_tokens / row.input_tokens) if row.input_tokens else "",
        show_number(row.output_tokens),
        show_duration(row.gpu_seconds) if row.gpu_seconds else "",
        f"{row.cost:.4f}" if row.cost else "",
    )
