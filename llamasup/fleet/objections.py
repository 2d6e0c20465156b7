"""Compares a new config with the running one, to find changes that are valid but unsafe to apply by a reload.

Most such changes would stop a model or a server that works now.
"""

from collections.abc import Collection, Iterator

from llamasup.errors import Problem, Refusal
from llamasup.fleet.plan import Plan
from llamasup.llama.catalog import Catalog
from llamasup.supervisor.measurements import Measurements
from llamasup.supervisor.sizing import Sizing


def objections_to_reload(
    running: Plan, new: Plan, *, is_lent: bool = False, emptied: Collection[str] = ()
) -> Iterator[Problem]:
    """Yields the problems with going from the plan `running` to `new`. An error among them stops the reload.

    This function blocks. Checking that models fit opens the GPUs, so that check is skipped while the GPUs are lent
    (`is_lent`). `emptied` names the servers whose last model was removed on purpose, which is then not an error.
    """
    document = new.settings.document
    for key in ("listen", "state_dir"):
        if getattr(running.settings.config, key) != getattr(new.settings.config, key):
            fix = "Stop `llamasup serve` and start it again or, if it is a service, run `llamasup init --service`."
            yield document.problem([key], f"changing this takes a restart. {fix}")
    if running.settings.document.data and not document.data:
        yield Problem(document.path, None, "is empty; your editor may have failed to save it")
    for name, catalog in new.catalogs.items():
        old = running.catalogs.get(name)
        if old and old.available and (catalog.models or name not in emptied):
            yield from _no_longer_there(old, catalog, new)
        complaint = catalog.build.complaint_about_presets(catalog.router_presets)
        if complaint:
            yield Problem(catalog.server.presets, None, f"the router refuses this file: {complaint}")
    for name, program in new.programs.items():
        if program.unavailable and name in running.programs and not running.programs[name].unavailable:
            yield _would_stop(new, name, program.server.model, program.unavailable)
    if not is_lent:
        yield from _not_fitting(running, new)


def _no_longer_there(old: Catalog, new: Catalog, plan: Plan) -> Iterator[Problem]:
    if not new.models:
        fix = f"if it is meant to be empty, take servers.{new.server_name} out of the config"
        yield Problem(new.server.presets, None, f"has no model left. Your editor may have failed to save it; {fix}")
    for name, model in new.models.items():
        if model.weights.missing and name in old.available:
            yield _would_stop(plan, new.server_name, name, model.unavailable)


def _not_fitting(running: Plan, new: Plan) -> Iterator[Problem]:
    """Yields the problems of models that do not fit in memory under the `new` plan.

    Such a model gives an error if it fits under `running`, since the reload would stop it. If it is new, or did not fit
    before either, it gives a warning, but only if it is a llama.cpp model that the reload adds or affects.

    The models of a server that would be down cannot be sized. That gives an error if the server is up now, and
    otherwise a warning.
    """
    measurements = Measurements(new.settings.config.state_dir)
    before = Sizing(running.model_sets.values(), measurements)
    after = Sizing(new.model_sets.values(), measurements)
    keeps_the_same = _kept_in(running) == _kept_in(new)
    for server, models in new.model_sets.items():
        old = running.model_sets.get(server)
        known = old.available if old else {}
        for name in () if server in new.programs else models.available:
            refusal = name not in known and not after.why_down(server) and _why_too_large(after, server, name)
            if refusal:
                yield _cannot_fit(new, server, name, refusal)
        if not old:
            continue
        doubtful = [name for name in models.available if name in old.available]
        if keeps_the_same and old.server == models.server:
            doubtful = [name for name in doubtful if old.fingerprints[name] != models.fingerprints[name]]
        down = after.why_down(server) if doubtful else None
        if down and not before.why_down(server):
            yield new.settings.document.problem(["servers", server], f"serves now, and would be down: {down}")
        elif down:
            yield new.settings.document.warning(["servers", server], f"its models' fit could not be checked: {down}")
        for name in () if down else doubtful:
            refusal = _why_too_large(after, server, name)
            if refusal and not before.why_down(server) and not _why_too_large(before, server, name):
                yield _would_stop(new, server, name, refusal)
            elif refusal and server in new.catalogs:
                yield _cannot_fit(new, server, name, refusal)


def _kept_in(plan: Plan) -> list[str]:
    return [model.fingerprint for models in plan.model_sets.values() for model in models.kept.values()]


def _why_too_large(sizing: Sizing, server: str, name: str) -> Refusal | None:
    model = sizing.model_sets[server].available[name]
    return sizing.sizer(server).refusal_for(model, sizing.verdict(server, model))


def _cannot_fit(plan: Plan, server: str, name: str, refusal: Refusal) -> Problem:
    catalog = plan.catalogs[server]
    return Problem(catalog.server.presets, catalog.models[name].preset.line, str(refusal), "warning")


def _would_stop(plan: Plan, server: str, name: str, why: object) -> Problem:
    if server in plan.programs:
        return plan.settings.document.problem(["servers", server], f"serves now, and would stop: {why}")
    catalog = plan.catalogs[server]
    return Problem(
        catalog.server.presets, catalog.models[name].preset.line, f"[{name}] serves now, and would stop: {why}"
    )
