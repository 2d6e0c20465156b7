"""Works out what to delete for a model: the lines of its preset section, and the cached files that only it needs."""

import os
import shlex
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from llamasup.config.target import Target
from llamasup.config.units import show_size
from llamasup.errors import LlamasupError, Problem, did_you_mean, errors_in
from llamasup.fleet.plan import Plan
from llamasup.library.cached import CachedFile, cached_files
from llamasup.library.inventory import doubt_about_users, users_of_files
from llamasup.llama import hub
from llamasup.llama.ini import parse_ini


@dataclass(frozen=True)
class WeightsToDelete:
    doomed: list[CachedFile]
    kept: dict[str, str]  # the reason why each file must stay, by its path
    freed_bytes: int = 0  # does not count a file if only a link to it is deleted
    note: str | None = None  # how to free the bytes that stay in the cache's shared store

    @property
    def size_bytes(self) -> int:
        return _size_of(self.doomed)


def find_removable(plan: Plan, name: str) -> Target:
    """Returns the target of this host's preset `name`.

    Raises LlamasupError if no preset or several have that name, if the config still refers to the preset, or if another
    server uses the same preset file.
    """
    targets = [Target(server, model) for server, catalog in plan.catalogs.items() for model in catalog.models]
    found = [each for each in targets if name == str(each)] or [each for each in targets if name == each.model]
    if not found:
        raise LlamasupError(f"this host has no preset '{name[:200]}'.{did_you_mean(name, (t.model for t in targets))}")
    if len(found) > 1:
        raise LlamasupError(f"several servers have {name}. Name one of {', '.join(map(str, found))}.")
    _check_file_is_not_shared(plan, found[0])
    places = list(_places_that_name(plan, found[0]))
    if places:
        raise LlamasupError(
            f"{plan.settings.document.path} names {name} in {', '.join(places)}. Take it out there first."
        )
    return found[0]


def lines_of_section(path: Path, text: str, name: str) -> set[int]:
    """Returns the line numbers of every section called `name`, each from its header to its last option.

    Comments around a section are not included. One blank line above the section is included, unless text follows the
    section directly: the blank line is then needed to keep that text apart from the text above.
    """
    lines = text.split("\n")
    numbers: set[int] = set()
    while section := parse_ini(path, "\n".join(lines)).sections.get(name):
        first = section.line or section.entries[0].line or 1
        own_lines = [entry.line for entry in section.entries] + [problem.line for problem in section.problems]
        last = max([first, *filter(None, own_lines)])
        is_followed = last < len(lines) and lines[last].strip()
        if first > 1 and not lines[first - 2].strip() and not is_followed:
            first -= 1
        numbers.update(range(first, last + 1))
        # With the section commented out, the lines keep their numbers, and the next parse finds any repeat of it.
        lines[first - 1 : last] = [";"] * (last - first + 1)
    return numbers


def only_takes_errors_out(plan: Plan, file: Path, section: Collection[int], left: Iterable[Problem]) -> bool:
    """Returns whether removing the lines `section` from `file` took an error out, and caused none.

    `plan` was read before the removal. `left` holds the errors found after it, with their old line numbers.
    """
    before = {_with_real_path(error) for error in errors_in(plan.problems)}
    after = {_with_real_path(error) for error in left}
    had_error = any(error.file == file.resolve() and error.line in section for error in before)
    return had_error and after <= before


def _with_real_path(problem: Problem) -> Problem:
    """Returns the problem with its file's path resolved, since the daemon may know that file by another path."""
    return replace(problem, file=problem.file.resolve())


def weights_of(plan: Plan, target: Target) -> WeightsToDelete:
    """Divides a model's files into those that can be deleted and those that must stay.

    Older cached revisions of the same files are included. It raises LlamasupError if any file would be deleted while
    another preset has an error, since the bad line may name that file.
    """
    cached = cached_files(plan.settings.config.hub_cache)
    users = users_of_files(plan, cached)
    own = plan.catalogs[target.server].models[target.model].weights.files
    names = {(file.repository, file.name) for file in cached if file.link in own}
    blobs = {file.blob for file in cached if (file.repository, file.name) in names}
    kept = {str(path): "it is not in hub_cache" for path in own if path not in {file.link for file in cached}}
    doomed = []
    for file in (file for file in cached if file.blob in blobs):
        others = [each for each in users.get(file.link.resolve(), ()) if each != str(target)]
        if others:
            kept[str(file.link)] = f"{', '.join(others)} {'needs' if len(others) == 1 else 'need'} it"
        else:
            doomed.append(file)
    doubt = doubt_about_users(plan, leaving=target) if doomed else None
    if doubt:
        raise LlamasupError(f"nothing is changed. Correct the other preset, or leave out --weights. {doubt}")
    freed_bytes = _size_of(file for file in doomed if not file.blob.is_symlink())
    return WeightsToDelete(doomed, kept, freed_bytes, _note_on_shared_store(doomed, plan.settings.config.hub_cache))


def check_can_delete(weights: WeightsToDelete) -> None:
    for folder in {path.parent for file in weights.doomed for path in (file.link, file.blob)}:
        if not os.access(folder, os.W_OK):
            raise LlamasupError(f"this user may not delete files in {folder}. Nothing is changed.")


def delete(weights: WeightsToDelete, hub_cache: Path) -> None:
    """Deletes the files in `weights.doomed`, and the folders of the cache that this leaves empty.

    A repository's whole folder is deleted if nothing but `refs/main` is left in it.
    """
    for file in weights.doomed:
        for path in (file.link, file.blob):
            path.unlink(missing_ok=True)
            with suppress(OSError):
                for folder in path.relative_to(hub_cache).parents[:-1]:
                    (hub_cache / folder).rmdir()
    for root in {file.blob.parents[1] for file in weights.doomed if file.blob != file.link}:
        with suppress(OSError):
            if {path.name for path in root.iterdir()} == {"refs"}:
                (root / "refs/main").unlink()
                (root / "refs").rmdir()
                root.rmdir()


def _size_of(files: Iterable[CachedFile]) -> int:
    return sum({file.blob: file.size_bytes for file in files}.values())


def _note_on_shared_store(doomed: list[CachedFile], hub_cache: Path) -> str | None:
    """Returns advice on freeing the space that deleting `doomed` will not free, or None if there is no such space.

    A file's bytes may lie in a store that all repositories of the cache share. Only Hugging Face's library can delete
    from that store safely, since a download may link to its content at any time.
    """
    shared_bytes = _size_of(file for file in doomed if hub.is_in_shared_store(file.blob.resolve(), hub_cache))
    if not shared_bytes:
        return None
    return (
        f"{show_size(shared_bytes)} stays in the store that the cache's repositories share."
        f" `hf cache prune --cache-dir {shlex.quote(str(hub_cache))}` frees what none of them uses."
        " Try it with --dry-run first, since it also deletes older revisions that a preset may need."
    )


def _check_file_is_not_shared(plan: Plan, target: Target) -> None:
    path = plan.catalogs[target.server].server.presets
    for server, catalog in plan.catalogs.items():
        if server != target.server and catalog.server.presets.resolve() == path.resolve():
            fix = "Give each server a file of its own, or take the section out by hand."
            raise LlamasupError(f"{server} also uses {path}, so {server}/{target.model} would go too. {fix}")


def _places_that_name(plan: Plan, target: Target) -> Iterator[str]:
    settings = plan.settings
    models = plan.model_sets[target.server]
    names = {name for name, real in models.real_names.items() if real == target.model}
    for pool in settings.config.pools:
        if any(each.server == target.server and each.model in names for each in settings.targets_of(pool)):
            yield f"pools.{pool}"
    if names.intersection(models.server.keep_loaded):
        yield f"servers.{target.server}.keep_loaded"
    if models.server.idle_load in names:
        yield f"servers.{target.server}.idle_load"
    if plan.catalogs[target.server].server.default_model in names:
        yield f"servers.{target.server}.default_model"
