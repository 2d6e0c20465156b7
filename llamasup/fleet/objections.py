"""Compares a new config with the running one, to find changes that are valid but unsafe to apply by a reload.

Most such changes would stop a model or a server that works now.
"""

from collections.abc import Collection, Iterator

from llamasup.engine.models import ModelSet
from llamasup.errors import Problem, Refusal
from llamasup.fleet.plan import Plan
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
    for server, models in new.model_sets.items():
        old = running.model_sets.get(server)
        if old and old.available and (models.by_name or server not in emptied):
            yield from _no_longer_there(old, models)
        yield from models.find_errors()
    if not is_lent:
        yield from _not_fitting(running, new)


def _no_longer_there(old: ModelSet, new: ModelSet) -> Iterator[Problem]:
    if not new.by_name:
        fix = f"if it is meant to be empty, take servers.{new.server_name} out of the config"
        yield Problem(new.file, None, f"has no model left. Your editor may have failed to save it; {fix}")
    for name, model in new.by_name.items():
        replaces_a_working_model = name in old.available or new.has_one_model
        if model.lacks_a_file and replaces_a_working_model:
            yield _would_stop(new, name, model.unavailable)


def _not_fitting(running: Plan, new: Plan) -> Iterator[Problem]:
    """Yields the problems of models that do not fit in memory under the `new` plan.

    Such a model gives an error if it fits under `running`, since the reload would stop it. If it is new, or did not fit
    before either, it gives a warning, but only if the reload adds or affects it.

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
        for name in models.available:
            refusal = name not in known and not after.why_down(server) and _why_too_large(after, server, name)
            if refusal:
                yield _cannot_fit(models, name, refusal)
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
                yield _would_stop(models, name, refusal)
            elif refusal:
                yield _cannot_fit(models, name, refusal)


def _kept_in(plan: Plan) -> list[str]:
    return [model.fingerprint for models in plan.model_sets.values() for model in models.kept.values()]


def _why_too_large(sizing: Sizing, server: str, name: str) -> Refusal | None:
    model = sizing.model_sets[server].available[name]
    return sizing.sizer(server).refusal_for(model, sizing.verdict(server, model))


def _cannot_fit(models: ModelSet, name: str, refusal: Refusal) -> Problem:
    return Problem(models.file, models.by_name[name].line, str(refusal), "warning")


def _would_stop(models: ModelSet, name: str, why: object) -> Problem:
    model = models.by_name[name]
    return Problem(models.file, model.line, f"{model.label} serves now, and would stop: {why}")
