"""Reads all the models of one server, ready to hand to a router. Reading a catalog changes nothing on disk."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from llamasup.config.loader import Settings
from llamasup.config.schema import DEFAULT_VRAM_RESERVE as DEFAULT_VRAM_RESERVE
from llamasup.config.schema import OwnedServer
from llamasup.errors import ConfigError, LlamasupError, Problem
from llamasup.llama.build import Build, find_build
from llamasup.llama.config_ini import read_defaults
from llamasup.llama.context import Context, context_of, header_of
from llamasup.llama.environment import server_environment, without_llama_settings
from llamasup.llama.gguf_header import Header
from llamasup.llama.options import Values
from llamasup.llama.presets import Preset, PresetFile, read_presets, render_presets
from llamasup.llama.ram_cache import options_that_keep_idle_slots
from llamasup.llama.scoped_cache import ScopedCache
from llamasup.llama.server_options import read_server_options
from llamasup.llama.weights import Weights, find_weights


@dataclass(frozen=True)
class Model:
    """Holds one preset, with the files and the context that it resolves to."""

    preset: Preset
    weights: Weights
    fingerprint: str  # changes with anything that would change the running child
    unavailable: str | None
    header: Header
    context: Context = field(default_factory=Context)
    size_bytes: int = 0  # of its files
    # These are options that llamasup adds. They change neither the model's memory nor its saved slots.
    added_options: Values = field(default_factory=dict)
    measured_as: str = ""  # the fingerprint without the reserve, which does not change the size of a whole model

    @property
    def name(self) -> str:
        return self.preset.name

    @property
    def options(self) -> Values:
        return self.weights.options

    @property
    def launch_options(self) -> Values:
        return self.options | self.added_options

    @property
    def takes_media(self) -> bool:
        return "mmproj" in self.options

    @property
    def shares_context(self) -> bool:
        return self.context.is_shared

    @property
    def context_length(self) -> int | None:
        """Returns one request's context in tokens, before --fit trims it. The result is None if it is not known."""
        return self.context.request_tokens or None


@dataclass(frozen=True)
class Catalog:
    """Holds one server's models, its build, and the problems found in its presets."""

    server_name: str
    server: OwnedServer
    build: Build
    cache: ScopedCache
    models: dict[str, Model] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    hub_cache: Path | None = None

    @cached_property
    def by_any_name(self) -> dict[str, Model]:
        """Holds each model under its name and under each of its aliases."""
        return {alias: model for model in self.models.values() for alias in model.preset.aliases} | self.models

    @cached_property
    def available(self) -> dict[str, Model]:
        return {name: model for name, model in self.models.items() if not model.unavailable}

    @property
    def fingerprints(self) -> dict[str, str]:
        return {name: model.fingerprint for name, model in self.available.items()}

    @property
    def links(self) -> dict[Path, Path]:
        """Returns the links that the available models need in the scoped cache, each with the file it points to."""
        return {place: source for model in self.available.values() for place, source in model.weights.links.items()}

    @property
    def router_presets(self) -> str:
        """Returns the text of the preset file that a router gets, which has only the available models."""
        return render_presets((name, model.launch_options) for name, model in self.available.items())

    @property
    def reserve_bytes(self) -> int:
        return self.server.reserve_bytes

    def strays(self) -> list[Path]:
        """Returns the GGUF files that someone else put in the scoped cache, and that no preset names."""
        named = [path for model in self.models.values() for path in (*model.weights.links, *model.weights.files)]
        return self.cache.strays(frozenset(named))


def read_catalog(settings: Settings, name: str, text: str | None = None) -> Catalog:
    """Reads the presets of the server with this name, and finds their weights.

    It raises a ConfigError only when the server cannot run at all. A bad preset just makes its model unavailable. If
    `text` is given, it is used in place of the preset file's contents.
    """
    config = settings.config
    server = settings.own_servers[name]
    # These variables hold only paths, numbers and names, so white space round one is a slip.
    env = {key: value.strip() for key, value in without_llama_settings(server_environment(server)).items()}
    try:
        build = find_build(server.llama_server or config.llama_server, env)
    except LlamasupError as error:
        keys = ["servers", name, "llama_server"] if server.llama_server else ["llama_server"]
        raise ConfigError([settings.document.problem(keys, str(error))]) from None
    defaults = read_defaults(build)
    own = read_server_options(settings, name, build, server.reserve_bytes)
    cache = ScopedCache(server.hf_cache or config.state_dir / "hf" / name)
    file = read_presets(server.presets, build, defaults.options | own.under, own.over, text)
    models = resolve_models(file, build, config.hub_cache, cache)
    problems = [*defaults.problems, *own.problems, *file.problems]
    return Catalog(name, server, build, cache, models, problems, config.hub_cache)


# The daemon no longer uses this. It stays for programs that were written against earlier releases.
def with_found_weights(catalog: Catalog, hub_cache: Path) -> Catalog:
    """Returns the catalog after searching again for the weights that were missing.

    The preset file is not read again, since someone may be in the middle of editing it.
    """
    lacking = [name for name, model in catalog.models.items() if model.weights.missing]
    return with_current_weights(replace(catalog, hub_cache=hub_cache), lacking)


def with_current_weights(catalog: Catalog, names: Iterable[str]) -> Catalog:
    """Returns the catalog updated with the current files of the models in `names`. It blocks.

    If nothing has changed, it returns the same object.
    """
    assert catalog.hub_cache
    models = (catalog.models[name] for name in names if name in catalog.models)
    doubtful = [m for m in models if m.weights.missing or _fingerprint(m.weights, catalog.build) != m.fingerprint]
    file = PresetFile(catalog.server.presets, {model.name: model.preset for model in doubtful}, [])
    fresh = resolve_models(file, catalog.build, catalog.hub_cache, catalog.cache)
    if all((fresh[m.name].fingerprint, fresh[m.name].unavailable) == (m.fingerprint, m.unavailable) for m in doubtful):
        return catalog
    return replace(catalog, models=catalog.models | fresh)


def resolve_models(file: PresetFile, build: Build, hub_cache: Path, cache: ScopedCache) -> dict[str, Model]:
    """Returns a model for each preset, and adds a warning to `file.problems` for each missing file."""
    models = {}
    for name, preset in file.presets.items():
        weights = find_weights(preset, build.options, hub_cache, cache)
        missing = [
            Problem(file.path, preset.lines.get(option, preset.line), f"[{name}] is unavailable: {text}", "warning")
            for option, text in weights.missing.items()
        ]
        file.problems += missing
        reasons = [f"{file.path.name}:{problem.line}: {problem.message}" for problem in preset.errors]
        unavailable = "; ".join([*reasons, *weights.missing.values()]) or None
        header = Header() if unavailable else header_of(weights.source_options)
        context = context_of(weights.options, header, build)
        size = sum(path.stat().st_size for path in weights.files if path.is_file())
        added = options_that_keep_idle_slots(weights.options, build) if context.is_shared else {}
        fingerprint = _fingerprint(weights, build)
        measured_as = _fingerprint(weights, build, without="fit-target")
        models[name] = Model(preset, weights, fingerprint, unavailable, header, context, size, added, measured_as)
    file.problems.sort(key=lambda problem: problem.line or 0)
    return models


def identity_now(model: Model, build: Build) -> str:
    """Returns a hash that identifies what a child of `model` would run if it started now. It blocks.

    The hash covers the model's fingerprint, and the present size and modification time of the model's files and of the
    build's binary. The files are looked at again because they may have changed since the fingerprint was taken. The
    result is "" if a file cannot be found.
    """
    try:
        stats = [path.stat() for path in (build.binary, *model.weights.files)]
    except OSError:
        return ""
    facts = (model.fingerprint, [(stat.st_size, stat.st_mtime_ns) for stat in stats])
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


def _fingerprint(weights: Weights, build: Build, without: str = "") -> str:
    stats = [path.stat() for path in weights.files if path.is_file()]
    files = [(stat.st_size, stat.st_mtime_ns) for stat in stats]
    options = sorted(item for item in weights.options.items() if item[0] != without)
    facts = (options, files, str(build.binary), build.stamp, sorted(build.env.items()))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]
