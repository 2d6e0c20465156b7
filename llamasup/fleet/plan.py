"""The YAML file and this host's presets, read together and checked against each other. It changes nothing."""

import ssl
from collections.abc import Iterator
from dataclasses import dataclass, field

from llamasup.config.loader import Settings
from llamasup.config.schema import UrlServer
from llamasup.errors import ConfigError, Problem, did_you_mean
from llamasup.llama.catalog import Catalog, read_catalog
from llamasup.llama.presets import render_presets
from llamasup.policy.vram import Fit
from llamasup.supervisor._guard import Guard
from llamasup.supervisor.measurements import Measurements


@dataclass(frozen=True)
class Plan:
    settings: Settings
    catalogs: dict[str, Catalog]
    problems: list[Problem] = field(default_factory=list)  # none stops a start; an error among them stops a reload


def read_plan(settings: Settings) -> Plan:
    catalogs, fatal = {}, list(_unreadable_certificates(settings))
    for name in settings.own_servers:
        try:
            catalogs[name] = read_catalog(settings, name)
        except ConfigError as error:
            fatal += error.problems
    if fatal:
        raise ConfigError(dict.fromkeys(fatal))
    problems = [problem for catalog in catalogs.values() for problem in catalog.problems]
    if not settings.document.data:
        text = "is empty, so nothing is served. Add `servers`."
        problems.append(Problem(settings.document.path, None, text, "warning"))
    return Plan(settings, catalogs, list(dict.fromkeys([*problems, *_dangling_names(settings, catalogs)])))


def objections_to_reload(running: Plan, new: Plan) -> Iterator[Problem]:
    """What is wrong with a change, beyond what is wrong with the new files."""
    for key in ("listen", "state_dir"):
        if getattr(running.settings.config, key) != getattr(new.settings.config, key):
            yield new.settings.document.problem(
                [key], "changing this takes a restart: `llamasup init --service`, if installed"
            )
    if running.settings.document.data and not new.settings.document.data:
        yield Problem(new.settings.document.path, None, "is empty, as after a failed save")
    for name, catalog in new.catalogs.items():
        serving = running.catalogs[name].available if name in running.catalogs else {}
        if serving and not catalog.models:
            text = f"has no model left, as after a failed save; if that is meant, take servers.{name} out of the config"
            yield Problem(catalog.server.presets, None, text)
        for model in catalog.models.values():
            if model.weights.missing and model.name in serving:
                text = f"[{model.name}] serves now, and would stop: {model.unavailable}"
                yield Problem(catalog.server.presets, model.preset.line, text)
        if serving:
            yield from _no_longer_fitting(running.catalogs[name], catalog, new.settings)
        clean_copy = render_presets((model.name, model.options) for model in catalog.available.values())
        if complaint := catalog.build.complaint_about_presets(clean_copy):
            yield Problem(catalog.server.presets, None, f"the router refuses this file: {complaint}")


def _no_longer_fitting(old: Catalog, new: Catalog, settings: Settings) -> Iterator[Problem]:
    changed = [
        model
        for name, model in new.available.items()
        if name in old.available and (old.fingerprints[name], old.server) != (model.fingerprint, new.server)
    ]
    if not changed:
        return
    measurements = Measurements(settings.config.state_dir)
    before, after = Guard(old, measurements), Guard(new, measurements)
    if trouble := after.find_devices():
        if not before.find_devices():
            yield settings.document.problem(["servers", new.server_name], f"serves now, and would be down: {trouble}")
        return
    for model in changed:
        refusal = after.too_large(model, after.judge(model))
        if refusal and not before.find_devices() and before.judge(old.available[model.name]).fit is not Fit.TOO_LARGE:
            yield Problem(
                new.server.presets, model.preset.line, f"[{model.name}] serves now, and would stop: {refusal}"
            )


def _dangling_names(settings: Settings, catalogs: dict[str, Catalog]) -> Iterator[Problem]:
    config, document = settings.config, settings.document
    for name, pool in config.pools.items():
        for index, tier in enumerate(pool.use):
            for server, _, model in (target.partition("/") for target in tier):
                if server in catalogs and model not in (known := catalogs[server].by_any_name):
                    text = f"{server} has no preset '{model}'.{did_you_mean(model, known)}"
                    yield document.problem(["pools", name, "use", index], text)
    if config.hosts and settings.host not in config.hosts:
        text = (
            f"hosts: this machine, '{settings.host}', is not among them and runs no servers. If it is one, use --host."
        )
        yield Problem(document.path, document.line_of(["hosts"]), text, "warning")


def _unreadable_certificates(settings: Settings) -> Iterator[Problem]:
    for name, server in settings.config.servers.items():
        if isinstance(server, UrlServer) and server.ca_file:
            try:
                ssl.create_default_context(cafile=server.ca_file)
            except OSError as error:
                text = f"cannot read PEM certificates from {server.ca_file}: {error.strerror}"
                yield settings.document.problem(["servers", name, "ca_file"], text)
