"""Defines the `llamasup probe` command."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from llamasup.cli.client import Client
from llamasup.cli.options import AsJson, ConfigFile, Url
from llamasup.cli.output import print_json, say
from llamasup.cli.timeouts import read_timeout
from llamasup.config.endpoints import ModelKind
from llamasup.errors import LlamasupError
from llamasup.system.logs import one_line

if TYPE_CHECKING:
    from llamasup.cli.probes.agreement import Agreement
    from llamasup.cli.probes.jobs import ProbeJob, Result
    from llamasup.protocol.views.probe import SurveyView

MAX_NAMES = 4
LONGEST_TIMEOUT = 3600
CHECK_TIMEOUT = "30s"
WORK_TIMEOUT = "10m"  # a CPU can take minutes to read a long prompt, and sends nothing meanwhile
SIZE = 256
REPS = 10
MEASURED_TOKENS = 128
COMPARED_TOKENS = 1024

_WHOLE_FLEET = ""  # the key in `Surveys` when the user named no pool or target

Surveys = Mapping[str, "SurveyView"]  # by the name that was asked about


def _count(most: int, text: str) -> Any:
    return typer.Option(min=1, max=most, metavar="N", help=text)


def probe(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[POOL|TARGET]...", help="Default: every target.", show_default=False)
    ] = None,
    size: Annotated[int | None, _count(200_000, f"Measure, with prompts of about N tokens. Default: {SIZE}.")] = None,
    reps: Annotated[
        int | None, _count(10_000, f"Measure N requests. Default: {REPS}, or twice --concurrency if that is more.")
    ] = None,
    concurrency: Annotated[int | None, _count(256, "Measure, with N requests at a time. Default: 1.")] = None,
    prompts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Show the answers to these prompts, one a line, side by side.")
    ] = None,
    max_tokens: Annotated[
        int | None, _count(32_768, f"Of an answer. Default: {MEASURED_TOKENS}, or {COMPARED_TOKENS} with --prompts.")
    ] = None,
    timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="The longest silence. Default: 30s, or 10m for real work.")
    ] = None,
    kind: Annotated[
        ModelKind | None, typer.Option(help="The request to send. Default: what the preset is for.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Allow the evictions and cloud calls it names.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what the probe would set off.")] = False,
    url: Url = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Check that targets answer, measure them, or compare their answers."""
    from llamasup.cli.probes.jobs import Check, Compare, Measure
    from llamasup.cli.probes.prompts import read_prompts

    names = list(dict.fromkeys(names or ()))
    measures = bool(size or reps or concurrency or (max_tokens and not prompts))
    if prompts and (measures or kind):
        raise typer.BadParameter("--prompts does not go with --size, --reps, --concurrency or --kind")
    if len(names) > MAX_NAMES or ((measures or prompts) and not names):
        raise typer.BadParameter(f"name between 1 and {MAX_NAMES} pools or targets")
    default_timeout = WORK_TIMEOUT if measures or prompts else CHECK_TIMEOUT
    timeout_seconds = read_timeout(timeout or default_timeout, LONGEST_TIMEOUT)
    job: ProbeJob[Any] = (
        Compare(names, read_prompts(prompts), max_tokens or COMPARED_TOKENS) if prompts else Check(kind)
    )

    client = Client(url, config)
    surveys = _fetch_surveys(client, names)
    agreement = _agree(surveys, is_given=yes, may_ask=not (dry_run or as_json))
    if dry_run:
        _show_dry_run(agreement, as_json=as_json)
        return
    if measures or prompts:
        _report_left_out(agreement, surveys)
    if measures:
        kinds = {name: kind or survey.targets[0].kind for name, survey in surveys.items()}
        reps = reps or max(REPS, 2 * (concurrency or 1))
        job = Measure(kinds, size or SIZE, max_tokens or MEASURED_TOKENS, reps, min(concurrency or 1, reps))
    raise typer.Exit(0 if _run(job, client, agreement, timeout_seconds, as_json=as_json) else 1)


def _fetch_surveys(client: Client, names: list[str]) -> Surveys:
    from llamasup.protocol.views.probe import SurveyView

    if not names:
        return {_WHOLE_FLEET: client.convert(client.get("/admin/probe"), SurveyView)}
    return {name: client.convert(client.get("/admin/probe", name=name), SurveyView) for name in names}


def _agree(surveys: Surveys, *, is_given: bool, may_ask: bool) -> "Agreement":
    """Prints the side effects that the probe may have, and returns which targets may be probed.

    `is_given` says that the user has already consented, with --yes. Otherwise, if an effect needs consent, the user is
    prompted for it, provided that `may_ask` is set and there is a terminal.
    """
    from llamasup.cli.probes.agreement import Outlook, propose

    outlooks = [Outlook.from_view(target) for survey in surveys.values() for target in survey.targets]
    if not outlooks:
        raise LlamasupError("this daemon has no model and no pool to probe")
    named = {survey.targets[0].target for name, survey in surveys.items() if name and name not in survey.pools}
    agreement = propose(outlooks, named=named, may_load=_WHOLE_FLEET not in surveys)
    for notice in agreement.notices:
        _print_notice(notice)
    if agreement.costly and may_ask and not is_given and sys.stdin.isatty() and sys.stderr.isatty():
        is_given = typer.confirm("Allow that? Otherwise those targets are left out", err=True)
    return replace(agreement, is_given=is_given)


def _show_dry_run(agreement: "Agreement", *, as_json: bool) -> None:
    if as_json:
        print_json({"would_ask": agreement.terms, **_agreement_fields(agreement)})
        return
    for target in agreement.terms:
        say(f"{target} would be asked.")
    for target, why in agreement.left_out.items():
        say(f"{target} would be left out: {why}.")


def _report_left_out(agreement: "Agreement", surveys: Surveys) -> None:
    """Prints the targets that the probe leaves out, each with the reason.

    Raises LlamasupError instead if the user named a pool or a model, and all of its targets are left out.
    """
    left_out = agreement.left_out
    for name, survey in surveys.items():
        if all(each.target in left_out for each in survey.targets):
            reasons = "; ".join(f"{each.target}: {left_out[each.target]}" for each in survey.targets)
            raise LlamasupError(f"nothing of {name} may be asked ({reasons})")
    for target, why in left_out.items():
        _print_notice(f"{target} is left out: {why}.")


def _run(
    job: "ProbeJob[Result]", client: Client, agreement: "Agreement", timeout_seconds: float, *, as_json: bool
) -> bool:
    """Runs the probe, prints its results, and tells whether they are fine."""
    import asyncio

    from llamasup.cli.probes.asking import asking

    async def work() -> list["Result"]:
        async with asking(client, agreement, timeout_seconds) as ask:
            return await job.run(ask, agreement)

    results = asyncio.run(work())
    if as_json:
        print_json({"ok": job.is_fine(results), **_agreement_fields(agreement), job.key: msgspec.to_builtins(results)})
    else:
        job.show(results)
    return job.is_fine(results)


def _agreement_fields(agreement: "Agreement") -> dict[str, object]:
    return {"notices": agreement.notices, "left_out": agreement.left_out}


def _print_notice(text: str) -> None:
    print(one_line(text), file=sys.stderr)
