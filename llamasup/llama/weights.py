"""Turns a preset's `hf` references and paths into files that exist, or says what is missing."""

import os
import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path

from llamasup.llama import hub
from llamasup.llama.gguf_length import why_incomplete, why_not_gguf
from llamasup.llama.options import OptionTable, Values
from llamasup.llama.presets import Preset
from llamasup.llama.scoped_cache import ScopedCache
from llamasup.llama.values import is_path, paths_in
from llamasup.system.permissions import is_denied

# Each row has three options: for a repository, for a file in that repository, and for a local path to use instead.
_SOURCES = (
    ("hf-repo", "hf-file", "model"),
    ("hf-repo-draft", "", "model-draft"),
    ("hf-repo-v", "hf-file-v", "model-vocoder"),
)
_DOWNLOADS = ("model-url", "mmproj-url", "docker-repo")
_GGUF_OPTIONS = ("model", "mmproj", "model-draft")
_WRITTEN_BY_THE_CHILD = frozenset({"log-file", "log-prompts-dir", "slot-save-path", "lookup-cache-dynamic"})


@dataclass
class Weights:
    """Holds the files that a preset needs, and says which are missing."""

    options: Values  # with paths where the preset has references
    files: list[Path] = field(default_factory=list)
    # from each link in the scoped cache to its file in the hub cache
    links: dict[Path, Path] = field(default_factory=dict)
    absent: list[hub.Reference] = field(default_factory=list)  # what `llamasup pull` can fetch
    missing: dict[str, str] = field(default_factory=dict)  # a sentence for each option at fault
    references: list[hub.Reference] = field(default_factory=list)  # all the preset's references, absent or not
    # These references have their weights in the cache, but no draft of a kind that `spec-type` asks for. That does not
    # count as missing, since some models have the draft's layers in their own weights.
    without_draft: list[hub.Reference] = field(default_factory=list)
    denied: list[Path] = field(default_factory=list)  # the files and folders that this user may not read

    @property
    def source_options(self) -> Values:
        """Returns the options with each link of the scoped cache replaced by the file that it points to.

        These paths can be read at any time, whereas the links exist only once a daemon has made them.
        """
        sources = {str(place): str(source) for place, source in self.links.items()}
        return {name: sources.get(value, value) for name, value in self.options.items()}


def find_weights(preset: Preset, table: OptionTable, hub_cache: Path, scoped: ScopedCache) -> Weights:
    """Finds the files of a preset, and plans their links in the scoped cache. It changes nothing on disk."""
    weights = Weights(dict(preset.options))
    options = weights.options
    if "model" not in options and "hf-repo" not in options and hub.parse_reference(preset.name):
        options["hf-repo"] = preset.name  # llama.cpp merges such a section with the cached model of that name
    _check_local_files(weights, table)
    draft_option = table.canonical("model-draft")
    has_own_draft = draft_option in options or table.canonical("hf-repo-draft") in options
    for source in _SOURCES:
        repository, file, path = map(table.canonical, source)
        text = options.pop(repository, "")
        file_name = options.pop(file, "")
        if text and path not in options:
            wants_mmproj = path == "model" and "mmproj" not in options and options.get("mmproj-auto") != "false"
            reference = hub.parse_reference(text, file_name, wants_mmproj=wants_mmproj)
            if reference:
                if path == draft_option or (path == "model" and not has_own_draft):
                    reference = _with_drafts(reference, options, table, is_draft=path == draft_option)
                earlier_files = len(weights.files)
                _resolve(weights, reference, (repository, path, draft_option), hub_cache, scoped)
                _check_cached_files(weights, repository, weights.files[earlier_files:], preset.name)
            else:
                weights.missing[repository] = f"'{text}' is not a repository; write it as org/name:QUANT"
    for name in options.keys() & _DOWNLOADS:
        weights.missing[name] = f"{name}: routers run offline; download the file, and name it by its path"
    # A `;`, a `#` or a new line can come from a server's `args`, or from the name of a cache's folder.
    for name, value in options.items():
        if any(mark in value for mark in ";#\n"):
            weights.missing[name] = f"{name}: llama.cpp cannot read ';', '#' or a new line from a preset: {value}"
    if "model" not in options and not weights.missing:
        weights.missing[""] = "names no weights; add `model = PATH` or `hf = org/name:QUANT`"
    return weights


def _with_drafts(reference: hub.Reference, options: Values, table: OptionTable, *, is_draft: bool) -> hub.Reference:
    """Returns `reference` with the kinds of draft model that the option `spec-type` asks for.

    llama.cpp would pick such a draft from the repository itself if it were given an `hf` reference. We give it a path
    instead, so we must pick the draft ourselves. `is_draft` says that `reference` names the repository of the draft,
    and not of the main model.
    """
    asked = [kind.strip() for kind in options.get("spec-type", "").split(",")]
    kinds = [kind for kind in hub.DRAFT_PREFIXES if kind in asked]
    if is_draft and "spec-type" in table and "spec-type" not in options:  # the draft's file name then gives its kind
        kinds = [kind for kind in hub.DRAFT_PREFIXES if kind in table["spec-type"].hint]
    prefixes = tuple(dict.fromkeys(hub.DRAFT_PREFIXES[kind] for kind in kinds))
    return replace(reference, draft_prefixes=prefixes, is_draft=is_draft)


def _check_local_files(weights: Weights, table: OptionTable) -> None:
    """Adds the files that the options name by their paths to `weights`, and notes those that cannot be used."""
    options = weights.options
    for name, value in options.items():
        if name in table and is_path(table[name]) and name not in _WRITTEN_BY_THE_CHILD:
            _check_paths(weights, name, paths_in(table[name], value))
    for name in map(table.canonical, _GGUF_OPTIONS):
        if options.get(name):
            for shard in hub.shards_of(options[name]):
                _check_format(weights, name, Path(shard), "name a model's .gguf file, or download it again")


def _check_paths(weights: Weights, option: str, paths: list[Path]) -> None:
    """Adds the readable files among `paths`, and their other shards, to `weights.files`.

    The first file that is unreadable or incomplete is noted in `weights.missing`, under `option`.
    """
    for path in (Path(shard) for first in paths for shard in hub.shards_of(str(first))):
        if os.access(path, os.R_OK):
            weights.files.append(path)
            _check_length(weights, option, path, "copy or download it again")
        elif is_denied(path):
            _note_denied(weights, option, path)
        else:
            weights.missing.setdefault(option, f"{path} does not exist")


def _note_denied(weights: Weights, option: str, path: Path) -> None:
    weights.denied.append(path)
    weights.missing.setdefault(option, f"{path} cannot be read by this user")


def _check_cached_files(weights: Weights, option: str, paths: list[Path], preset_name: str) -> None:
    """Notes the first of these files of the hub cache that is unreadable, or is damaged and must be fetched again."""
    for path in paths:
        if is_denied(path):
            _note_denied(weights, option, path)
        # A preset counts as complete without its projector or draft, so only an update is sure to fetch one again.
        command = "pull" if hub.is_weights(path.name) else f"pull --update {shlex.quote(preset_name)}"
        for check in (_check_length, _check_format):
            check(weights, option, path.resolve(), f"delete it, and run `llamasup {command}`")


def _check_length(weights: Weights, option: str, path: Path, fix: str) -> None:
    """Notes the file as missing if it is a GGUF file that ends too soon."""
    why = why_incomplete(path)
    if why:
        weights.missing.setdefault(option, f"{path} is incomplete: {why}; {fix}")


def _check_format(weights: Weights, option: str, path: Path, fix: str) -> None:
    """Notes the file as missing if it is a folder, or a file of another format than GGUF."""
    why = why_not_gguf(path)
    if why:
        weights.missing.setdefault(option, f"{path} is not a GGUF file: {why}; {fix}")


def _resolve(
    weights: Weights, reference: hub.Reference, options: tuple[str, str, str], hub_cache: Path, scoped: ScopedCache
) -> None:
    """Finds the files of `reference` in the caches and adds them to `weights`, or notes that they are missing.

    `options` holds the names of three options. The first is the option that gave the reference. The second gets the
    path of the model's file, and the third gets the path of a draft model, if one is found.
    """
    repository_option, path_option, draft_option = options
    weights.references.append(reference)
    caches = (hub_cache, scoped.folder)
    snapshots = [*hub.snapshots(hub_cache, reference.repository), *scoped.snapshots_made_by_hand(reference.repository)]
    chosen = reference.choose_cached(snapshots)
    if not chosen:
        for cache in caches:
            for path in hub.denied_in(cache, reference):
                _note_denied(weights, repository_option, path)
        tags = sorted({hub.tag_of(name) for snapshot in snapshots for name in hub.weights_among(snapshot.names)})
        has = f" (it has files of {', '.join(tags)})" if tags else ""
        text = f"{reference} is not all in {hub_cache}{has}; run `llamasup pull`"
        weights.missing.setdefault(repository_option, text)
        weights.absent.append(reference)
        return
    snapshot, shards = chosen
    weights.options[path_option] = str(_link(weights, snapshot, shards, scoped))
    for other in (snapshot, *snapshots):
        mmproj = reference.choose_mmproj(other.names, shards[0])
        if mmproj:
            weights.options["mmproj"] = str(_link(weights, other, [mmproj], scoped))
            break
    for other in () if reference.is_draft else (snapshot, *snapshots):
        draft = reference.choose_draft(other.whole_names, shards[0])
        if draft:
            weights.options[draft_option] = str(_link(weights, other, hub.shards_of(draft), scoped))
            break
    denied = [path for cache in caches for path in hub.denied_in(cache, reference)]
    for other in snapshots:
        for name in _denied_side_files(other.names_of(denied), reference, shards[0], weights.options, draft_option):
            _note_denied(weights, repository_option, other.folder / name)
    if reference.is_draft and "spec-type" not in weights.options:
        _name_kind_of_draft(weights.options, Path(shards[0]).name)
    elif reference.draft_prefixes and not reference.is_wanted_draft(weights.options.get(draft_option, "")):
        weights.without_draft.append(reference)


def _denied_side_files(
    denied: list[str], reference: hub.Reference, weights_name: str, options: Values, draft_option: str
) -> list[str]:
    """Returns the names of the projector and the draft that `options` lack only because they lie in a closed folder."""
    name_for = {
        "mmproj": reference.choose_mmproj(denied, weights_name),
        draft_option: reference.choose_draft(denied, weights_name),
    }
    return [name for option, name in name_for.items() if name and option not in options]


def _name_kind_of_draft(options: Values, file_name: str) -> None:
    """Sets `spec-type` from the name of the draft's file."""
    for kind, prefix in hub.DRAFT_PREFIXES.items():
        if file_name.startswith(prefix):
            options.setdefault("spec-type", kind)


def _link(weights: Weights, snapshot: hub.Snapshot, names: list[str], scoped: ScopedCache) -> Path:
    """Adds these files and their links to `weights`, and returns the path at which to open the first file.

    llama.cpp looks for the other shards beside the first, so either all are linked or none is.
    """
    sources = [snapshot.folder / name for name in names]
    weights.files += sources
    places = [scoped.place_for(source, snapshot.cache) for source in sources]
    if any(place == source for place, source in zip(places, sources, strict=True)):
        return sources[0]
    weights.links |= dict(zip(places, sources, strict=True))
    return places[0]
