"""Defines the `llamasup pull` command."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from llamasup.cli.changing import reload_if_running
from llamasup.cli.options import AsJson, ConfigFile, Host
from llamasup.cli.output import print_json, say
from llamasup.config.locations import default_config
from llamasup.config.target import Target
from llamasup.config.units import show_size
from llamasup.errors import ConfigError, LlamasupError, did_you_mean

if TYPE_CHECKING:
    from llamasup.fleet.plan import Plan
    from llamasup.llama.catalog import Catalog, Model
    from llamasup.llama.download import RemoteFile


@dataclass
class _Found:
    """Holds the files to download, and what to tell the user about those that could not be looked up."""

    files: list["RemoteFile"] = field(default_factory=list)
    drafts: list["RemoteFile"] = field(default_factory=list)  # drafts for weights that are already downloaded
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def pull(
    models: Annotated[list[str] | None, typer.Argument(help="Default: all of this host's presets.")] = None,
    update: Annotated[bool, typer.Option("--update", help="Also fetch newer revisions, and reload.")] = False,
    config: ConfigFile = None,
    host: Host = None,
    as_json: AsJson = False,
) -> None:
    """Download the presets' missing weights from Hugging Face. A running daemon notices them without a reload."""
    from llamasup.config.loader import load_settings
    from llamasup.fleet.plan import read_plan
    from llamasup.llama.download import check_cache, download_all, in_download_order

    plan = read_plan(load_settings(config or default_config(), host))
    hub_cache = plan.settings.config.hub_cache
    wanted = _choose(list(plan.catalogs.values()), models or [])
    found = _look_up_all(wanted, hub_cache, update=update)
    broken = [model for model in wanted if model.unavailable and not model.weights.absent]
    errors = list(dict.fromkeys(found.errors)) + [f"{model.name}: {model.unavailable}" for model in broken]
    files = in_download_order([*found.files, *found.drafts])
    check_cache(files, hub_cache)
    download_all(files, hub_cache, None if as_json else _announce)
    if update and files:
        _reload_for_the_update(config or default_config())
    elif found.drafts:
        found.notes.append("A running daemon uses a new draft after `llamasup reload`.")
    if as_json:
        fetched = [{"repository": file.repository, "file": file.name, "bytes": file.size_bytes} for file in files]
        print_json({"downloaded": fetched, "errors": errors})
    else:
        for line in found.notes + (errors or [_last_line(plan)]):
            say(line)
    raise typer.Exit(1 if errors else 0)


def _reload_for_the_update(config: Path) -> None:
    try:
        reload_if_running(config)
    except ConfigError as error:
        outcome = "the update is downloaded, but not in use. Correct these errors, and run `llamasup reload`."
        raise ConfigError(error.problems, outcome) from None


def _last_line(plan: "Plan") -> str:
    """Returns what to say if nothing went wrong. A machine that is not among the hosts has seen no presets."""
    if plan.settings.is_outside_the_fleet:
        fix = f"If this machine is one of them, give --host one of {', '.join(plan.settings.config.hosts)}."
        return f"There is nothing to pull, since '{plan.settings.host}' is not among `hosts`. {fix}"
    return "All the weights are here."


def _announce(file: "RemoteFile") -> None:
    say(f"{file.repository}: {file.name} ({show_size(file.size_bytes)})")


def _look_up_all(models: list["Model"], hub_cache: Path, *, update: bool) -> _Found:
    """Asks the hub for the weights and drafts that `models` lack.

    With `update`, it also looks for newer revisions of the files that are already here.
    """
    from llamasup.llama.download import check_places, look_up

    found = _Found()
    absent = {reference for model in models for reference in model.weights.absent}
    without_draft = {reference for model in models for reference in model.weights.without_draft}
    in_use = {path.resolve() for model in models for path in model.weights.files}
    for reference in dict.fromkeys(reference for model in models for reference in model.weights.references):
        is_needed = update or reference in absent
        try:
            files = look_up(reference) if is_needed or reference in without_draft else []
            check_places(files, hub_cache)
        except LlamasupError as error:
            if is_needed:
                found.errors.append(str(error))
            else:  # this is not an error, since the draft's layers may be inside the model's own weights
                found.notes.append(f"Could not look for a draft of {reference}: {error}")
            continue
        has_news = update and any(file.blob(hub_cache).resolve() not in in_use for file in files)
        if reference in absent or has_news:
            found.files += files
        elif reference in without_draft:
            found.drafts += [file for file in files if reference.is_wanted_draft(file.name)]
    return found


def _choose(catalogs: list["Catalog"], names: list[str]) -> list["Model"]:
    known: dict[str, list[Model]] = {}
    for catalog in catalogs:
        for name, model in catalog.by_any_name.items():
            for spelling in (name, str(Target(catalog.server_name, name))):
                known.setdefault(spelling, []).append(model)
    for name in names:
        if name not in known:
            raise LlamasupError(f"no preset of this host is called '{name}'.{did_you_mean(name, known)}")
    everything = [model for catalog in catalogs for model in catalog.models.values()]
    return [model for name in names for model in known[name]] or everything
