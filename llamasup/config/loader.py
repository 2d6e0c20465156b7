"""Reads the YAML file into settings, or reports the problems that it finds in the file."""

import hashlib
import json
import re
import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from llamasup.config.conflicts import find_conflicts
from llamasup.config.document import Document, KeyPath, read_document
from llamasup.config.keys import read_key_lines
from llamasup.config.schema import CONFIG_VERSION, CommandServer, Config, OwnedServer, RunServer, Section, UrlServer
from llamasup.config.target import Target
from llamasup.config.units import Address
from llamasup.errors import ConfigError, Problem, did_you_mean

_PLAIN_WORDS = {
    "missing": "this setting is required",
    "dict_type": "expected `key: value` pairs",
    "model_type": "expected `key: value` pairs",
    "tuple_type": "expected a list, such as [a, b]",
    "too_short": "needs at least one entry",
    "string_type": "expected one piece of text",
    "string_pattern_mismatch": "expected a name: letters, digits and '_'",
    "bool_parsing": "expected true or false",
    "int_parsing": "expected a whole number",
    "float_parsing": "expected a number",
}
# These settings accept no word for "never", "always" or "no limit". Each entry says what to write instead.
_INSTEAD_OF_A_WORD = {
    "idle_unload": "To keep idle models loaded, leave the setting out; on a standby or a command server, write 365d.",
    "spill_after": "To wait for a busy tier without end, leave the setting out.",
    "batch_hours": "To run batches at any hour, leave the setting out.",
    "parallel": "For no limit on a `url` server, leave the setting out.",
    "first_token": "To wait as long as `timeout`, leave the setting out.",
}
_HOW_TO_TURN_OFF = {
    "warm_return": "It is on by default. To turn it off, write warm_return: {enabled: false}",
    "history": "It is on by default. To store none, write history: {disk: 0}",
}
_PYDANTIC_MARKS = ("[key]", "[owned]", "[command]", "[url]")
_SECTIONS_OF_MARKS: dict[object, type[Section]] = {"[url]": UrlServer, "[command]": CommandServer}


@dataclass(frozen=True)
class Settings:
    """Holds the config as one host sees it."""

    config: Config
    document: Document
    host: str
    api_keys: tuple[str, ...] = ()
    admin_keys: tuple[str, ...] = ()
    key_names: Mapping[str, str] = field(default_factory=dict, repr=False)  # the name of each named key, by the key

    @property
    def is_outside_the_fleet(self) -> bool:
        """Tells whether the config lists `hosts`, and this host is not among them."""
        return bool(self.config.hosts) and self.host not in self.config.hosts

    @cached_property
    def own_servers(self) -> dict[str, OwnedServer]:
        """Holds the llama.cpp routers that this host runs."""
        return {name: server for name, server in self.hosted_servers.items() if isinstance(server, OwnedServer)}

    @cached_property
    def hosted_servers(self) -> dict[str, RunServer]:
        """Holds all the servers that this host runs."""
        return {
            name: server
            for name, server in self.config.servers.items()
            if not isinstance(server, UrlServer) and server.host in (None, self.host)
        }

    @cached_property
    def tiers(self) -> dict[str, tuple[dict[Target, float], ...]]:
        """Holds the tiers of each pool, each with the weights of its targets."""
        return {name: tuple(map(_with_targets, pool.use)) for name, pool in self.config.pools.items()}

    @cached_property
    def pooled_targets(self) -> dict[Target, None]:
        """Holds every target that a pool lists, in the order of the file."""
        return dict.fromkeys(target for pool in self.tiers for target in self.targets_of(pool))

    def targets_of(self, pool: str) -> list[Target]:
        return [target for tier in self.tiers[pool] for target in tier]

    @cached_property
    def digest(self) -> str:
        """Holds a hash of `hosts`, `servers` and `pools`. Hosts compare it to notice that their configs differ."""
        shared = {key: self.document.data.get(key) for key in ("hosts", "servers", "pools")}
        return hashlib.sha256(json.dumps(shared, sort_keys=True, default=str).encode()).hexdigest()[:12]


def read_config(path: Path, listen: Address | None = None) -> tuple[Config, Document]:
    """Reads and validates the config file, but not the files that it names. Raises ConfigError if it is invalid.

    `listen`, if given, replaces the file's setting of that name.
    """
    document = read_document(path.absolute())
    try:
        config = Config.model_validate(document.data, context={"folder": document.path.parent})
    except ValidationError as failure:
        problems = [_explain(document, error) for error in failure.errors() if not _is_a_consequence(error, failure)]
    else:
        config = config.model_copy(update={"listen": listen or config.listen})
        problems = [document.problem(keys, message) for keys, message in find_conflicts(config)]
    if problems:
        raise ConfigError(sorted(problems, key=lambda problem: problem.line or 0))
    return config, document


def load_settings(path: Path, host: str | None = None, listen: Address | None = None) -> Settings:
    """Reads the config and the key files that it names. Raises ConfigError if any of them is invalid.

    If given, `host` is used in place of the machine's host name, and `listen` in place of the file's setting.
    """
    config, document = read_config(path, listen)
    api_lines = read_key_lines(config.api_keys_file)
    admin_lines = read_key_lines(config.admin_keys_file)
    api_keys = tuple(line.key for line in api_lines)
    admin_keys = tuple(line.key for line in admin_lines)
    names = {line.key: line.name for line in (*api_lines, *admin_lines) if line.name}
    return Settings(config, document, this_host(config, host), api_keys, admin_keys, names)


def this_host(config: Config, named: str | None) -> str:
    """Returns this machine's name as `hosts` spells it.

    `named`, if given, is used in place of the machine's host name. A name that `hosts` does not list, such as a
    laptop's, is returned unchanged.
    """
    name = named or socket.gethostname()
    spellings = (name.lower(), name.lower().partition(".")[0])
    return next((host for spelling in spellings for host in config.hosts if host.lower() == spelling), name)


def _with_targets(tier: dict[str, float]) -> dict[Target, float]:
    return {Target.parse(text): weight for text, weight in tier.items()}


def _is_a_consequence(error: ErrorDetails, failure: ValidationError) -> bool:
    """Tells whether `error` is only a side effect of another error in `failure`.

    When the only entry of a list is invalid, pydantic also reports that the list is too short.
    """
    depth = len(error["loc"])
    inside = (other for other in failure.errors() if len(other["loc"]) > depth)
    return error["type"] == "too_short" and any(other["loc"][:depth] == error["loc"] for other in inside)


def _explain(document: Document, error: ErrorDetails) -> Problem:
    """Turns one of pydantic's errors into a problem with a line number and plain words."""
    keys = [key for key in error["loc"] if key not in _PYDANTIC_MARKS]
    if error["type"] == "extra_forbidden":
        hint = _hint_for_unknown(str(keys[-1]), _settings_at(error["loc"][:-1]))
        return document.problem(keys, f"unknown setting.{hint}")
    if keys == ["version"]:
        return document.problem(keys, f"this llamasup reads version {CONFIG_VERSION}; a later one needs an upgrade")
    message = error["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    message = _PLAIN_WORDS.get(error["type"], message)
    advice = _advice_for(keys, error)
    return document.problem(keys, f"{message}. {advice}" if advice else message)


def _hint_for_unknown(name: str, known: list[str]) -> str:
    """Returns a sentence that helps to correct the setting `name`, which is not among the `known` ones."""
    section, _, inner = name.partition(".")
    if inner and section in known:
        return f" Write it as {section}: {{{inner}: ...}}."
    return did_you_mean(name, known) or f" The settings here are {', '.join(known)}."


def _advice_for(keys: KeyPath, error: ErrorDetails) -> str | None:
    """Returns advice for two common mistakes in the setting at the path `keys`, or None for any other `error`.

    One mistake is a single value where a whole section belongs, as in `history: false`. The other is a word or a zero
    where an amount belongs, as in `idle_unload: never`.
    """
    value = error["input"]
    if not keys or not isinstance(value, str | int | float):
        return None
    name = str(keys[-1])
    if error["type"] != "model_type":
        return None if re.search("[1-9]", str(value)) else _INSTEAD_OF_A_WORD.get(name)
    if len(keys) == 1 and name in _HOW_TO_TURN_OFF:
        return _HOW_TO_TURN_OFF[name]
    return f"The settings here are {', '.join(_settings_at(error['loc']))}."


def _settings_at(keys: KeyPath) -> list[str]:
    """Returns the names of the settings that are allowed in the section at the path `keys`."""
    section: type[Section] = Config
    is_name = False  # whether the next key is a name that the user chose, such as a server's
    for key in keys:
        section = _SECTIONS_OF_MARKS.get(key, section)
        if not is_name and isinstance(key, str) and key in section.setting_names():
            annotation = section.model_fields[section.setting_names()[key]].annotation
            is_name = getattr(annotation, "__origin__", None) is dict
            section = next(_sections_in(annotation), section)
        else:
            is_name = False
    return list(section.setting_names())


def _sections_in(annotation: object) -> Iterator[type[Section]]:
    """Yields the section classes that a type annotation mentions, at any depth."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections_in(argument)
