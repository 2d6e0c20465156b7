"""The YAML file and this host's presets, read together and checked against each other. It changes nothing."""

import ssl
from collections.abc import Iterator
from dataclasses import dataclass, field

from llamasup.config.loader import Settings
from llamasup.config.schema import UrlServer
from llamasup.errors import ConfigError, Problem, did_you_mean
from llamasup.llama.catalog import Catalog, read_catalog


@dataclass(frozen=True)
class Plan:
    settings: Settings
    catalogs: dict[str, Catalog]  # of this host's servers
    problems: list[Problem] = field(default_factory=list)  # none stops a start; an error among them stops a reload


def read_plan(settings: Settings) -> Plan:
    """Reads the presets. It blocks, and raises ConfigError if the daemon could not start with these settings."""
    catalogs = {}
    fatal = list(_unreadable_certificates(settings))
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
    problems += _dangling_names(settings, catalogs)
    return Plan(settings, catalogs, list(dict.fromkeys(problems)))


def _dangling_names(settings: Settings, catalogs: dict[str, Catalog]) -> Iterator[Problem]:
    document = settings.document
    for pool, tiers in settings.tiers.items():
        for index, tier in enumerate(tiers):
            for server, model in tier:
                if server in catalogs and model not in catalogs[server].by_any_name:
                    text = f"{server} has no preset '{model}'.{did_you_mean(model, catalogs[server].by_any_name)}"
                    yield document.problem(["pools", pool, "use", index], text)
    for server, catalog in catalogs.items():
        wanted = catalog.server.idle_load
        if wanted and wanted not in catalog.by_any_name:
            text = f"{server} has no preset '{wanted}'.{did_you_mean(wanted, catalog.by_any_name)}"
            yield document.problem(["servers", server, "idle_load"], text)
        elif wanted and catalog.server.standby_for:
            text = f"servers.{server}.idle_load: is ignored, since a standby loads only on demand. Take it out."
            yield Problem(document.path, document.line_of(["servers", server, "idle_load"]), text, "warning")
    hosts = settings.config.hosts
    if hosts and settings.host not in hosts:
        text = f"hosts: this machine, '{settings.host}', is not among them and runs no servers."
        yield Problem(document.path, document.line_of(["hosts"]), f"{text} If it is one, use --host.", "warning")


def _unreadable_certificates(settings: Settings) -> Iterator[Problem]:
    for name, server in settings.config.servers.items():
        if isinstance(server, UrlServer) and server.ca_file:
            try:
                ssl.create_default_context(cafile=server.ca_file)
            except OSError as error:
                text = f"cannot read PEM certificates from {server.ca_file}: {error.strerror}"
                yield settings.document.problem(["servers", name, "ca_file"], text)
