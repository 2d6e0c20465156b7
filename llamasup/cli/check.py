from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import typer

from llamasup.cli.options import AsJson, ConfigFile, Host
from llamasup.cli.output import console, print_json, say, table
from llamasup.config.locations import default_config
from llamasup.config.units import show_size
from llamasup.errors import errors_in

if TYPE_CHECKING:
    from llamasup.llama.catalog import Catalog, Model
    from llamasup.supervisor._guard import Guard

Json = dict[str, Any]
_SIZES = ("weights_bytes", "context_bytes", "compute_bytes", "usable_bytes")
_TOKENS = ("context_length", "largest_context", "largest_c", "trained_context", "slots", "shares_context")
_HEADINGS = ("MODEL", "WEIGHTS", "CONTEXT", "COMPUTE", "USABLE", "VERDICT", "TOKENS", "COULD BE", "")
_BAD_VERDICTS = ("too_large", "unavailable", "down")


def check(config: ConfigFile = None, host: Host = None, as_json: AsJson = False) -> None:
    """Check the config and this host's presets, and whether each model fits. Nothing is loaded or changed."""
    from llamasup.config.loader import load_settings
    from llamasup.fleet.plan import read_plan
    from llamasup.supervisor._guard import Guard
    from llamasup.supervisor.measurements import Measurements

    plan = read_plan(load_settings(config or default_config(), host))
    measurements = Measurements(plan.settings.config.state_dir, may_be_private=True)
    rows = [row for catalog in plan.catalogs.values() for row in _rows(Guard(catalog, measurements))]
    strays = [str(path) for catalog in plan.catalogs.values() for path in catalog.strays()]
    builds = [_build(catalog) for catalog in plan.catalogs.values()]
    is_fine = not errors_in(plan.problems) and all(row["verdict"] not in _BAD_VERDICTS for row in rows)
    if as_json:
        problems = [problem.as_json() for problem in plan.problems]
        print_json({"ok": is_fine, "models": rows, "builds": builds, "strays": strays, "problems": problems})
    else:
        if rows:
            console().print(table(_HEADINGS, map(_cells, rows)))
        for build in builds:
            say(f"{build['server']} runs llama.cpp {build['build']}, from {build['path']}.")
        for warning in dict.fromkeys(build["warning"] for build in builds if build["warning"]):
            say(f"warning: {warning}")
        for line in (*plan.problems, *(f"{path}: no preset names it, so it is not served" for path in strays)):
            say(line)
        say("All is well." if is_fine else "Not everything can serve.")
    raise typer.Exit(0 if is_fine else 1)


def _build(catalog: "Catalog") -> Json:
    from llamasup.llama.vectors import vector_warning

    build = catalog.build
    warning = vector_warning(build)
    return {"server": catalog.server_name, "build": build.name, "path": str(build.binary), "warning": warning}


def _rows(guard: "Guard") -> Iterator[Json]:
    catalog = guard.catalog
    down = guard.find_devices()
    for model in catalog.models.values():
        row: Json = {"server": catalog.server_name, "model": model.name, "would_fit": []}
        row |= dict.fromkeys((*_SIZES, *_TOKENS))
        if model.unavailable or down:
            yield row | {"verdict": "unavailable" if model.unavailable else "down", "reason": model.unavailable or down}
        else:
            yield row | _judge(guard, model)


def _judge(guard: "Guard", model: "Model") -> Json:
    from llamasup.policy.vram import Fit

    verdict = guard.judge(model)
    estimate = verdict.estimate
    shown = estimate.asked if verdict.fit is Fit.FITS else estimate.trimmed or estimate.asked
    would_fit = guard.what_would_fit(model) if verdict.fit in (Fit.TOO_LARGE, Fit.SPILLS) else []
    sizes = dict(zip(_SIZES, (shown.weights, shown.context, shown.compute, verdict.usable_bytes), strict=True))
    judged = {"verdict": verdict.fit, "reason": verdict.text, "source": estimate.source, "would_fit": would_fit}
    return sizes | judged | _tokens(guard, model, is_trimmed=shown is not estimate.asked)


def _tokens(guard: "Guard", model: "Model", *, is_trimmed: bool) -> Json:
    """Returns what one request gets, and the most that it could get with a larger `c`."""
    context = model.context
    largest_cache = guard.largest_cache(model)
    cache = max(largest_cache, context.least_cache_tokens) if is_trimmed else context.cache_tokens
    return {
        "context_length": context.request_tokens_with(cache) or None,
        "largest_context": context.request_tokens_with(largest_cache) or None,
        "largest_c": largest_cache or None,
        "trained_context": context.trained_tokens or None,
        "slots": context.slots,
        "shares_context": context.is_shared,
    }


def _cells(row: Json) -> tuple[object, ...]:
    is_divided = row["context_length"] and not row["shares_context"] and row["slots"] > 1
    notes = [
        row["verdict"] != "fits" and row["reason"],
        row["would_fit"] and f"would fit with {', or '.join(row['would_fit'])}",
        is_divided and f"parallel = {row['slots']} divides c, which kv-unified = true would share",
        {"measured": "corrected by measured use", "file sizes": "by file sizes only"}.get(row.get("source", "")),
    ]
    sizes = ("" if row[key] is None else show_size(row[key]) for key in _SIZES)
    name = f"{row['server']}/{row['model']}"
    tokens = (row["context_length"], row["largest_context"])
    return name, *sizes, row["verdict"], *tokens, "; ".join(note for note in notes if note)
