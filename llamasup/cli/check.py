"""Defines the `llamasup check` command."""

from typing import TYPE_CHECKING

import msgspec
import typer

from llamasup.cli.options import AsJson, ConfigFile, Host
from llamasup.cli.output import console, print_json, say, table
from llamasup.config.locations import default_config
from llamasup.config.target import Target
from llamasup.config.units import show_size
from llamasup.errors import errors_in
from llamasup.policy.vram import EstimateSource, Fit
from llamasup.protocol.views.check import DOWN, UNAVAILABLE, CheckedBuild, CheckedModel

if TYPE_CHECKING:
    from llamasup.llama.catalog import Catalog

_HEADINGS = ("MODEL", "WEIGHTS", "CACHE", "COMPUTE", "USABLE", "VERDICT", "CONTEXT", "COULD BE", "")
_BAD_VERDICTS = (Fit.TOO_LARGE, UNAVAILABLE, DOWN)


def check(config: ConfigFile = None, host: Host = None, as_json: AsJson = False) -> None:
    """Check the config and this host's presets, and whether each model fits. Nothing is loaded or changed."""
    from llamasup.config.loader import load_settings
    from llamasup.fleet.plan import read_plan
    from llamasup.reports.check import check_models, hindered_searchers
    from llamasup.setup.sandbox import sandbox_problems
    from llamasup.supervisor.measurements import Measurements
    from llamasup.supervisor.sizing import Sizing

    plan = read_plan(load_settings(config or default_config(), host))
    measurements = Measurements(plan.settings.config.state_dir, may_be_private=True)
    catalogs = plan.catalogs.values()
    sizing = Sizing(plan.model_sets.values(), measurements)
    models = list(check_models(sizing))
    problems = [*plan.problems, *hindered_searchers(sizing, plan.settings), *sandbox_problems(plan)]
    strays = [str(path) for catalog in catalogs for path in catalog.strays()]
    builds = [_build_of(catalog) for catalog in catalogs]
    is_fine = not errors_in(problems) and all(model.verdict not in _BAD_VERDICTS for model in models)
    if as_json:
        listed = [problem.as_json() for problem in problems]
        result = {"ok": is_fine, "models": models, "builds": builds, "strays": strays, "problems": listed}
        print_json(msgspec.to_builtins(result))
    else:
        _show(models, builds)
        for problem in problems:
            say(problem)
        for path in strays:
            say(f"{path}: no preset names it, so it is not served")
        say("All is well." if is_fine else "Not everything can serve.")
    raise typer.Exit(0 if is_fine else 1)


def _build_of(catalog: "Catalog") -> CheckedBuild:
    from llamasup.llama.vectors import vector_warning

    build = catalog.build
    warning = vector_warning(build)
    return CheckedBuild(server=catalog.server_name, build=build.name, path=str(build.binary), warning=warning)


def _show(models: list[CheckedModel], builds: list[CheckedBuild]) -> None:
    if models:
        console().print(table(_HEADINGS, map(_cells, models)))
    for build in builds:
        say(f"{build.server} runs llama.cpp {build.build}, from {build.path}.")
    for warning in dict.fromkeys(build.warning for build in builds if build.warning):
        say(f"warning: {warning}")


def _cells(model: CheckedModel) -> tuple[object, ...]:
    sizes = (model.weights_bytes, model.context_bytes, model.compute_bytes, model.usable_bytes)
    return (
        str(Target(model.server, model.model)),
        *("" if size is None else show_size(size) for size in sizes),
        model.verdict,
        model.context_length,
        model.largest_context,
        "; ".join(_notes(model)),
    )


def _notes(model: CheckedModel) -> list[str]:
    notes = ["stays loaded"] if model.kept else []
    if model.verdict != Fit.FITS:
        notes.append(model.reason)
    if model.would_fit:
        notes.append(f"would fit with {', or '.join(model.would_fit)}")
    if model.advice:
        notes.append(model.advice)
    if model.source == EstimateSource.MEASURED:
        notes.append("corrected by measured use")
    if model.source == EstimateSource.DECLARED:
        notes.append("as declared")
    if model.source == EstimateSource.FILE_SIZES:
        notes.append("by file sizes only")
    return notes
