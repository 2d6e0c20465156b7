"""Finds what is wrong with a reload as a change: the new files may be valid, and still stop something that serves."""

from collections.abc import Iterator

from llamasup.config.loader import Settings
from llamasup.engine import ModelSet, ModelSpec
from llamasup.errors import LlamasupError, Problem, Refusal
from llamasup.fleet.plan import Plan
from llamasup.llama.catalog import Catalog
from llamasup.llama.presets import render_presets
from llamasup.llama.spec import model_set_of
from llamasup.supervisor.measurements import Measurements
from llamasup.supervisor.sizer import Sizer


def objections_to_reload(running: Plan, new: Plan) -> Iterator[Problem]:
    """Yields errors, each of which stops the reload. It blocks."""
    document = new.settings.document
    for key in ("listen", "state_dir"):
        if getattr(running.settings.config, key) != getattr(new.settings.config, key):
            yield document.problem([key], "changing this takes a restart: `llamasup init --service`, if installed")
    if running.settings.document.data and not document.data:
        yield Problem(document.path, None, "is empty, as after a failed save")
    for name, catalog in new.catalogs.items():
        old = running.catalogs.get(name)
        if old and old.available:
            yield from _no_longer_there(old, catalog)
            yield from _no_longer_fitting(old, catalog, new.settings)
        clean_copy = render_presets((model.name, model.options) for model in catalog.available.values())
        complaint = catalog.build.complaint_about_presets(clean_copy)
        if complaint:
            yield Problem(catalog.server.presets, None, f"the router refuses this file: {complaint}")


def _no_longer_there(old: Catalog, new: Catalog) -> Iterator[Problem]:
    if not new.models:
        fix = f"if that is meant, take servers.{new.server_name} out of the config"
        yield Problem(new.server.presets, None, f"has no model left, as after a failed save; {fix}")
    for name, model in new.models.items():
        if model.weights.missing and name in old.available:
            yield _would_stop(new, name, model.unavailable)


def _no_longer_fitting(old: Catalog, new: Catalog, settings: Settings) -> Iterator[Problem]:
    kept = [name for name in new.available if name in old.available]
    changed = [name for name in kept if (old.fingerprints[name], old.server) != (new.fingerprints[name], new.server)]
    if not changed:
        return
    measurements = Measurements(settings.config.state_dir)
    try:
        after = Sizer.with_devices_found(model_set_of(new), measurements)
    except LlamasupError as error:
        if _sizer_if_up(model_set_of(old), measurements):
            yield settings.document.problem(["servers", new.server_name], f"serves now, and would be down: {error}")
        return
    for name in changed:
        refusal = _why_too_large(after, after.models.available[name])
        before = _sizer_if_up(model_set_of(old), measurements) if refusal else None
        if before and not _why_too_large(before, before.models.available[name]):
            yield _would_stop(new, name, refusal)


def _sizer_if_up(models: ModelSet, measurements: Measurements) -> Sizer | None:
    try:
        return Sizer.with_devices_found(models, measurements)
    except LlamasupError:
        return None


def _why_too_large(sizer: Sizer, model: ModelSpec) -> Refusal | None:
    return sizer.refusal_for(model, sizer.judge(model, sizer.estimate(model)))


def _would_stop(catalog: Catalog, name: str, why: object) -> Problem:
    line = catalog.models[name].preset.line
    return Problem(catalog.server.presets, line, f"[{name}] serves now, and would stop: {why}")
