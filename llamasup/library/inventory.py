"""Says what a host's models take on disk, and which cached weights none of them uses."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from llamasup.config.target import Target
from llamasup.errors import errors_in
from llamasup.fleet.plan import Plan
from llamasup.library.arriving import files_arriving_for
from llamasup.library.cached import CachedFile, cached_files
from llamasup.library.command_files import files_named_by
from llamasup.protocol.views.library import Inventory, ModelRow, UnusedRow
from llamasup.reports.check import check_models
from llamasup.supervisor.measurements import Measurements
from llamasup.supervisor.sizing import Sizing


def users_of_files(plan: Plan, cached: list[CachedFile]) -> dict[Path, list[str]]:
    """Maps the real path of each weights file to the targets of this host that need the file.

    A preset also needs the files that this user may not read, and what an unfinished download has fetched for it.
    """
    hub_cache = plan.settings.config.hub_cache
    users = defaultdict(list)
    for server, catalog in plan.catalogs.items():
        for name, model in catalog.models.items():
            arriving = [file.link for file in files_arriving_for(model.weights, cached, hub_cache)]
            for path in {path.resolve() for path in (*model.weights.files, *model.weights.denied, *arriving)}:
                users[path].append(str(Target(server, name)))
    for server, program in plan.programs.items():
        for path in files_named_by(program, cached):
            users[path].append(str(Target(server, program.server.model)))
    return users


def doubt_about_users(plan: Plan, leaving: Target | None = None) -> str | None:
    """Returns a message if `users_of_files` may be incomplete, and otherwise None.

    A machine that is not among the hosts sees no servers, although its daemon may run some under the name that --host
    gives it. And a bad line is not read, although it may be the one that names the weights. Errors in the preset of
    `leaving`, the model that is being removed, do not count.
    """
    if plan.settings.is_outside_the_fleet:
        doubt = f"It is not known which weights this machine needs, since '{plan.settings.host}' is not among `hosts`."
        return f"{doubt} If it is one of them, give --host one of {', '.join(plan.settings.config.hosts)}."
    for server, catalog in plan.catalogs.items():
        for name, model in catalog.models.items():
            if model.preset.errors and Target(server, name) != leaving:
                return f"It is not known which weights {server}/{name} needs: {model.preset.errors[0]}"
        in_presets = [error for model in catalog.models.values() for error in model.preset.errors]
        for error in errors_in(catalog.problems):
            if error not in in_presets:
                return f"It is not known which weights {server} needs: {error}"
    return None


def inventory_of(plan: Plan, last_used: Mapping[str, float]) -> Inventory:
    measurements = Measurements(plan.settings.config.state_dir, may_be_private=True)
    models = []
    for checked in check_models(Sizing(plan.model_sets.values(), measurements), with_advice=False):
        spec = plan.model_sets[checked.server].by_name[checked.model]
        target = str(Target(checked.server, checked.model))
        size = spec.size_bytes if spec.files else None
        models.append(
            ModelRow(
                target=target,
                bytes=size,
                fit=checked.verdict,
                context=spec.context_length,
                last_used=last_used.get(target),
            )
        )
    cached = cached_files(plan.settings.config.hub_cache)
    users = users_of_files(plan, cached)
    unused = {file.blob: file for file in reversed(cached) if file.link.resolve() not in users}
    rows = [_unused_row(file) for file in unused.values()]
    rows.sort(key=lambda row: -row.bytes)
    return Inventory(models=models, unused=rows, note=doubt_about_users(plan) if rows else None)


def _unused_row(file: CachedFile) -> UnusedRow:
    blob = None if file.blob == file.link else str(file.blob)
    return UnusedRow(repository=file.repository, file=file.name, path=str(file.link), bytes=file.size_bytes, blob=blob)
