"""Reads this host's presets and checks them against the YAML config, without changing anything."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from llamasup.config.allow_lists import allow_list_warnings
from llamasup.config.blanks import blank_warnings
from llamasup.config.loader import Settings
from llamasup.config.schema import CommandServer, UrlServer
from llamasup.config.slips import slip_warnings
from llamasup.config.target import Target
from llamasup.config.text import encoding_warnings
from llamasup.engine.models import ModelSet
from llamasup.errors import ConfigError, LlamasupError, Problem, did_you_mean
from llamasup.llama.build_faults import fault_warnings
from llamasup.llama.catalog import Catalog, read_catalog
from llamasup.llama.spec import model_set_of
from llamasup.policy.rights import key_for_peers
from llamasup.programs.program import Program, read_program
from llamasup.system.certificates import read_certificates

_WORDS_FOR_ALL = ("all", "(all)", "any", "*")


@dataclass(frozen=True)
class Plan:
    settings: Settings
    catalogs: dict[str, Catalog]  # of this host's routers
    # These problems never stop the daemon's start, but an error among them stops a reload.
    problems: list[Problem] = field(default_factory=list)
    programs: dict[str, Program] = field(default_factory=dict)  # of this host's command servers

    @cached_property
    def model_sets(self) -> dict[str, ModelSet]:
        """Holds the models of each of this host's servers, in the order of the config."""
        sets = {name: model_set_of(catalog) for name, catalog in self.catalogs.items()}
        sets |= {name: program.models for name, program in self.programs.items()}
        return {name: sets[name] for name in self.settings.hosted_servers}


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
    problems += [warning for catalog in catalogs.values() for warning in fault_warnings(catalog)]
    if not settings.document.data:
        text = "is empty, so nothing is served. Add `servers`."
        problems.append(Problem(settings.document.path, None, text, "warning"))
    for path in (settings.document.path, *(catalog.server.presets for catalog in catalogs.values())):
        problems += encoding_warnings(path)
    problems += blank_warnings(settings.document)
    problems += allow_list_warnings(settings)
    problems += slip_warnings(settings)
    hosted = settings.hosted_servers.items()
    programs = {name: read_program(settings, name, each) for name, each in hosted if isinstance(each, CommandServer)}
    for name, program in programs.items():
        if program.unavailable:
            problems.append(settings.document.warning(["servers", name, "command"], program.unavailable))
    model_sets = Plan(settings, catalogs, [], programs).model_sets
    problems += _dangling_names(settings, model_sets)
    problems += _client_problems(settings, model_sets)
    return Plan(settings, catalogs, list(dict.fromkeys(problems)), programs)


def _dangling_names(settings: Settings, model_sets: dict[str, ModelSet]) -> Iterator[Problem]:
    document = settings.document
    for pool, tiers in settings.tiers.items():
        for index, tier in enumerate(tiers):
            for server, model in tier:
                if server in model_sets and model not in model_sets[server].real_names:
                    yield document.problem(["pools", pool, "use", index], _lacks(model_sets[server], model))
    for server, models in model_sets.items():
        idle_load = models.server.idle_load
        for key, names in (("idle_load", [idle_load] if idle_load else []), ("keep_loaded", models.server.keep_loaded)):
            unknown = [name for name in names if name not in models.real_names]
            yield from (document.problem(["servers", server, key], _lacks(models, name)) for name in unknown)
            if names and not unknown and models.server.standby_for:
                text = "is ignored, since a standby loads only on demand. Take it out."
                yield document.warning(["servers", server, key], text)
    for server, router in settings.own_servers.items():
        name = router.default_model
        if name and server in model_sets and name not in model_sets[server].real_names:
            yield document.problem(["servers", server, "default_model"], _lacks(model_sets[server], name))
    if settings.is_outside_the_fleet:
        text = f"hosts: this machine, '{settings.host}', is not among them and runs no servers."
        fix = f"If it is one, give --host one of {', '.join(settings.config.hosts)}."
        yield Problem(document.path, document.line_of(["hosts"]), f"{text} {fix}", "warning")


def _client_problems(settings: Settings, model_sets: dict[str, ModelSet]) -> Iterator[Problem]:
    document = settings.document
    config = settings.config
    key_names = set(settings.key_names.values())
    # A client's `models` may name a model of a peer or a `url` server, which only a running daemon knows. So the names
    # are checked only if this host runs all the servers.
    known = {*config.pools, *(name for models in model_sets.values() for name in models.real_names)}
    knows_all = model_sets.keys() == config.servers.keys()
    for name, client in config.clients.items():
        if name not in key_names:
            hint = did_you_mean(name, key_names) or f" Run `llamasup key add {name}`."
            yield document.warning(["clients", name], f"no key has this name, so it holds for nobody.{hint}")
        for model in client.models or ():
            if model.lower() in _WORDS_FOR_ALL and model not in known:
                text = f"'{model}' is read as the name of one pool or model. To allow every model, leave `models` out."
                yield document.warning(["clients", name, "models"], text)
            elif knows_all and model not in known and Target.parse(model).model not in known:
                text = f"there is no pool or model '{model}'.{did_you_mean(model, known)}"
                yield document.warning(["clients", name, "models"], text)
    if len(config.hosts) > 1 and settings.api_keys and not key_for_peers(settings):
        yield document.problem(["api_keys_file"], "the hosts need a key to call each other with; add one with no name")


def _lacks(models: ModelSet, name: str) -> str:
    return f"{models.server_name} has no {models.noun} '{name}'.{did_you_mean(name, models.real_names)}"


def _unreadable_certificates(settings: Settings) -> Iterator[Problem]:
    for name, server in settings.config.servers.items():
        if isinstance(server, UrlServer) and server.ca_file:
            try:
                read_certificates(server.ca_file)
            except LlamasupError as error:
                yield settings.document.problem(["servers", name, "ca_file"], str(error))
