from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import typer

from llamasup.cli.options import AsJson, ConfigFile, Host
from llamasup.cli.output import console, print_json, say, table
from llamasup.config.locations import default_config
from llamasup.config.units import show_size
from llamasup.errors import errors_in

if TYPE_CHECKING:
    from llamasup.dispatch.guard import Guard
    from llamasup.llama.catalog import Model

Json = dict[str, Any]
_SIZES = ("weights_bytes", "context_bytes", "compute_bytes", "usable_bytes")
_BAD_VERDICTS = ("too_large", "unavailable", "down")


def check(config: ConfigFile = None, host: Host = None, as_json: AsJson = False) -> None:
    """Check the config and this host's presets, and whether each model fits. Nothing is loaded or changed."""
    from llamasup.config.loader import load_settings
    from llamasup.dispatch.guard import Guard
    from llamasup.dispatch.measurements import Measurements
    from llamasup.dispatch.plan import read_plan

    plan = read_plan(load_settings(config or default_config(), host))
    measurements = Measurements(plan.settings.config.state_dir, may_be_private=True)
    rows = [row for catalog in plan.catalogs.values() for row in _rows(Guard(catalog, measurements))]
    strays = [str(path) for catalog in plan.catalogs.values() for path in catalog.strays()]
    is_fine = not errors_in(plan.problems) and all(row["verdict"] not in _BAD_VERDICTS for row in rows)
    if as_json:
        print_json({"ok": is_fine, "models": rows, "strays": strays, "problems": [p.as_json() for p in plan.problems]})
    else:
        if rows:
            headings = ("MODEL", "WEIGHTS", "CONTEXT", "COMPUTE", "USABLE", "VERDICT", "")
            console().print(table(headings, map(_cells, rows)))
        for line in (*plan.problems, *(f"{path}: no preset names it, so it is not served" for path in strays)):
            say(line)
        say("All is well." if is_fine else "Not everything can serve.")
    raise typer.Exit(0 if is_fine else 1)


def _rows(guard: "Guard") -> Iterator[Json]:
    catalog, down = guard.catalog, guard.find_devices()
    for model in catalog.models.values():
        row: Json = {"server": catalog.server_name, "model": model.name, **dict.fromkeys(_SIZES), "would_fit": []}
        if model.unavailable or down:
            yield row | {"verdict": "unavailable" if model.unavailable else "down", "reason": model.unavailable or down}
        else:
            yield row | _judge(guard, model)


def _judge(guard: "Guard", model: "Model") -> Json:
    from llamasup.llama.fit import what_would_fit
    from llamasup.policy.vram import Fit

    verdict, would_fit = guard.judge(model), []
    estimate = verdict.estimate
    shown = estimate.asked if verdict.fit is Fit.FITS else estimate.trimmed or estimate.asked
    if verdict.fit in (Fit.TOO_LARGE, Fit.SPILLS):
        on_gpu = bool(guard.memory.used_by(model.options).devices)
        would_fit = list(what_would_fit(guard.catalog.build, model.options, verdict.usable_bytes, on_gpu=on_gpu))
    sizes = dict(zip(_SIZES, (shown.weights, shown.context, shown.compute, verdict.usable_bytes), strict=True))
    return sizes | {"verdict": verdict.fit, "reason": verdict.text, "source": estimate.source, "would_fit": would_fit}


def _cells(row: Json) -> tuple[object, ...]:
    notes = [
        row["verdict"] != "fits" and row["reason"],
        row["would_fit"] and f"would fit with {', or '.join(row['would_fit'])}",
        {"measured": "corrected by measured use", "file sizes": "by file sizes only"}.get(row.get("source", "")),
    ]
    sizes = ("" if row[key] is None else show_size(row[key]) for key in _SIZES)
    return f"{row['server']}/{row['model']}", *sizes, row["verdict"], "; ".join(filter(None, notes))
