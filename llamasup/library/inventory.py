"""Says what a host's models take on disk, and which cached weights none of them uses."""

import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from llamasup.config.target import Target
from llamasup.fleet.plan import Plan
from llamasup.llama import hub
from llamasup.programs.program import Program
from llamasup.protocol.views.library import Inventory, ModelRow, UnusedRow
from llamasup.reports.check import check_models
from llamasup.setup.survey import repositories_in
from llamasup.supervisor.measurements import Measurements
from llamasup.supervisor.sizing import Sizing


class CachedFile(NamedTuple):
    repository: str
    name: str
    link: Path  # the file's path in a snapshot folder
    blob: Path  # the file with the bytes: the link's target if that is in the repository's blobs, or else `link`
    size_bytes: int


def cached_files(hub_cache: Path) -> list[CachedFile]:
    """Returns the GGUF files of every revision in a cache."""
    files = []
    for repository in repositories_in(hub_cache):
        blobs = hub_cache / hub.repository_folder(repository) / "blobs"
        for snapshot in hub.snapshots(hub_cache, repository):
            for name in sorted(snapshot.names):
                link = snapshot.folder / name
                leads_to = Path(os.path.normpath(link.parent / link.readlink())) if link.is_symlink() else link
                blob = leads_to if leads_to.parent == blobs else link
                files.append(CachedFile(repository, name, link, blob, link.stat().st_size))
    return files


def users_of_files(plan: Plan, cached: list[CachedFile]) -> dict[Path, list[str]]:
    """Returns the targets of this host that need each file, by the file's real path."""
    users = defaultdict(list)
    for server, catalog in plan.catalogs.items():
        for name, model in catalog.models.items():
            for path in model.weights.files:
                users[path.resolve()].append(f"{server}/{name}")
    for server, program in plan.programs.items():
        for path in _files_named_by(program, cached):
            users[path].append(f"{server}/{program.server.model}")
    return users


def doubt_about_users(plan: Plan, leaving: Target | None = None) -> str | None:
    """Returns a message if an error in a preset may make `users_of_files` incomplete, and otherwise None.

    A preset's bad line is not read, and it may be the one that names the weights. Errors in the preset of `leaving`,
    the model that is being removed, do not count.
    """
    for server, catalog in plan.catalogs.items():
        for name, model in catalog.models.items():
            if model.preset.errors and Target(server, name) != leaving:
                return f"It is not known which weights {server}/{name} needs: {model.preset.errors[0]}"
    return None


def _files_named_by(program: Program, cached: list[CachedFile]) -> set[Path]:
    """Returns the real paths of the files that a program's command or environment names.

    Naming one shard of a model counts as naming all its shards, and naming a repository as naming all its cached files.
    """
    paths: set[Path] = set()
    for word in (*program.server.command, *program.server.env.values()):
        value = word.rpartition("=")[2]
        repository = value.partition(":")[0].lower()
        paths.update(program.folder / shard for shard in hub.shards_of(value))
        paths.update(file.link for file in cached if file.repository.lower() == repository)
    return {path.resolve() for path in paths}


def inventory_of(plan: Plan, last_used: Mapping[str, float]) -> Inventory:
    measurements = Measurements(plan.settings.config.state_dir, may_be_private=True)
    models = []
    for checked in check_models(Sizing(plan.model_sets.values(), measurements), with_advice=False):
        spec = plan.model_sets[checked.server].by_name[checked.model]
        target = f"{checked.server}/{checked.model}"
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
    rows = [
        UnusedRow(repository=f.repository, file=f.name, path=str(f.link), bytes=f.size_bytes) for f in unused.values()
    ]
    rows.sort(key=lambda row: -row.bytes)
    return Inventory(models=models, unused=rows, note=doubt_about_users(plan) if rows else None)
