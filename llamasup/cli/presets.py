"""Defines the `llamasup presets` command."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from llamasup.cli.options import AsJson, ConfigFile, Host
from llamasup.cli.output import print_json, say
from llamasup.config.locations import default_config, default_hub_cache
from llamasup.errors import Problem, errors_in

if TYPE_CHECKING:
    from llamasup.config.loader import Settings
    from llamasup.llama.catalog import Model


def presets(
    file: Annotated[Path, typer.Argument(help="A llama.cpp preset file.")],
    config: ConfigFile = None,
    host: Host = None,
    as_json: AsJson = False,
) -> None:
    """Show the models of a preset file, with their effective options, and all that is wrong with it."""
    from llamasup.config.loader import load_settings

    path = config or default_config()
    settings = load_settings(path, host) if config or os.access(path, os.R_OK) else None
    models, problems = _read(file.absolute(), settings)
    if as_json:
        listed = {name: _as_json(model) for name, model in models.items()}
        print_json({"models": listed, "problems": [problem.as_json() for problem in problems]})
    else:
        for model in models.values():
            _show(model)
        for problem in problems:
            say(problem)
    raise typer.Exit(1 if errors_in(problems) else 0)


def _read(file: Path, settings: "Settings | None") -> tuple[dict[str, "Model"], list[Problem]]:
    """Returns the models and problems of a preset file.

    If one of this host's servers in `settings` names the file, it is read with that server's binary, `env` and `args`.
    """
    from llamasup.llama.build import find_build
    from llamasup.llama.catalog import read_catalog, resolve_models
    from llamasup.llama.config_ini import read_defaults
    from llamasup.llama.environment import clean_environment
    from llamasup.llama.presets import read_presets
    from llamasup.llama.scoped_cache import ScopedCache

    if settings:
        for name, server in settings.own_servers.items():
            if server.presets.resolve() == file.resolve():
                catalog = read_catalog(settings, name)
                return catalog.models, catalog.problems
    build = find_build(settings.config.llama_server if settings else "llama-server", clean_environment())
    hub_cache = settings.config.hub_cache if settings else default_hub_cache()
    defaults = read_defaults(build)
    read = read_presets(file, build, defaults.options)
    return resolve_models(read, build, hub_cache, ScopedCache(hub_cache)), [*defaults.problems, *read.problems]


def _as_json(model: "Model") -> dict[str, object]:
    preset = model.preset
    return {
        "line": preset.line,
        "options": preset.options,
        "aliases": preset.aliases,
        "load_on_startup": preset.load_on_startup,
        "files": [str(path) for path in model.weights.files],
        "available": not model.unavailable,
        "reason": model.unavailable,
    }


def _show(model: "Model") -> None:
    preset = model.preset
    ours = {"alias": ", ".join(preset.aliases), "load-on-startup": "true" if preset.load_on_startup else ""}
    say(f"[{model.name}]" + ("  ; unavailable" if model.unavailable else ""))
    for name, value in sorted((preset.options | {name: value for name, value in ours.items() if value}).items()):
        say(f"{name} = {value}")
    say("")
