"""Converts the commands of hand-made units into llamasup servers. The units' own files are never changed."""

import os
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

from llamasup.config.keys import read_keys
from llamasup.config.locations import default_hub_cache
from llamasup.config.text import read_text
from llamasup.config.units import Address, parse_address
from llamasup.errors import LlamasupError, did_you_mean
from llamasup.llama import hub
from llamasup.llama.build import Build, find_build
from llamasup.llama.environment import SECRET_NAME, clean_environment, without_llama_settings
from llamasup.llama.ini import SHARED, parse_ini
from llamasup.llama.options import Option, OptionTable
from llamasup.llama.settings import NOT_OFFERED, RESERVED
from llamasup.setup import old_presets, survey
from llamasup.setup.account import SERVICE_PATH, Account, acting_as
from llamasup.setup.draft import MAIN_PORT, Draft, ServerDraft, Values
from llamasup.setup.handmade import Launch
from llamasup.system.permissions import can_write_in, is_denied

# llama.cpp finds its cache from the first of these variables that is set, by appending the subfolder given here.
_CACHE_VARIABLES = {
    "LLAMA_CACHE": "",
    "HF_HUB_CACHE": "",
    "HUGGINGFACE_HUB_CACHE": "",
    "HF_HOME": "hub",
    "XDG_CACHE_HOME": "huggingface/hub",
    "HOME": ".cache/huggingface/hub",
}
_ONE_MODEL = frozenset({"model", "hf-repo", "hf-file", "mmproj", "alias"})
# For these options, llama.cpp collects all the values: from each use of the option, and from its environment variable.
_LISTS = frozenset({"alias", "api-key"})
_NO_COUNTERPART = ("api-prefix", "ssl-key-file", "ssl-cert-file", *sorted(NOT_OFFERED))
_NOT_TO_WAIT = "To have them go on, give that server `priority: interactive`."
_CACHE_LEFT_BEHIND = "It is left out, with any models in it. `llamasup add` or `llamasup pull` fetches them again."
_OLD_PORT = 8080  # used if a build's --help gives no default port
_LLAMA_CPP_MODELS_MAX = 4
_NO_LIMIT = 64


@dataclass
class SortedOptions:
    """Holds a unit's options and variables, divided into those that llamasup handles, passes on, or leaves behind."""

    ours: dict[str, str] = field(default_factory=dict)
    values: dict[str, str] = field(default_factory=dict)
    args: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    left_behind: list[str] = field(default_factory=list)
    key_files: list[Path] = field(default_factory=list)

    def add_ours(self, name: str, value: str) -> None:
        """Records an option that llamasup handles itself.

        If the option is repeated, the later value replaces the earlier one. Aliases, API keys and key files add up
        instead.
        """
        if name == "api-key-file":
            self.key_files += [Path(value)] if value else []
        elif name in _LISTS and name in self.ours:
            self.ours[name] += f",{value}"
        else:
            self.ours[name] = value


@dataclass
class _Router:
    unit: str
    launch: Launch
    build: Build
    options: SortedOptions
    has_usable_cache: bool = False  # whether the service can keep links in the unit's cache, or read models from it
    unnamed: old_presets.Unnamed = field(default_factory=old_presets.Unnamed)

    @property
    def hosts(self) -> list[str]:
        """Returns the addresses and socket paths of `--host`, which is a list on llama.cpp 1.0."""
        listed = self.options.ours.get("host", "").split(",")
        return list(filter(None, map(str.strip, listed))) or ["127.0.0.1"]

    @property
    def address(self) -> Address:
        """Returns the one address that llamasup takes from this unit, or raises LlamasupError if none can be used."""
        port = self.number("port", int(self.build.options["port"].default or _OLD_PORT))
        addresses = [Address(host, port) for host in self.hosts if not host.endswith(".sock")]
        if not addresses:
            raise self.launch.start.error("llamasup listens on ports only; give --host an address")
        address = _most_reachable(addresses)
        try:
            return parse_address(address)
        except ValueError:
            raise self.launch.start.error(f"llamasup cannot listen on {address}; change --host or --port") from None

    @property
    def cache(self) -> Path:
        variables = {"HOME": str(self.launch.user.home)} | self.launch.environment
        name = next(name for name in _CACHE_VARIABLES if variables.get(name))
        return self.launch.folder / variables[name] / _CACHE_VARIABLES[name]

    @property
    def models_dir(self) -> Path | None:
        ours = self.options.ours
        return Path(ours["models-dir"]) if "models-dir" in ours else None

    @property
    def keys(self) -> list[str]:
        listed = self.options.ours.get("api-key", "").split(",")
        from_files = [key for file in self.options.key_files for key in read_keys(file)]
        return [*filter(None, map(str.strip, listed)), *from_files]

    def look_for_models(self) -> None:
        """Records in `unnamed` the models of the router's cache and models folder, as far as this process sees them."""
        self.unnamed.look_in(self.cache if self.has_usable_cache else None, self.models_dir, self.build.options)

    def number(self, option: str, default: int) -> int:
        text = self.options.ours.get(option, str(default))
        if not text.isdecimal():
            raise self.launch.start.error(f"--{option} is '{text}'; make it a number")
        return int(text)


def take_over(launches: dict[str, Launch], account: Account, note: Callable[[str], None]) -> Draft:
    """Returns a draft config with one server for each entry of `launches`, which maps a unit's name to what it runs.

    The draft's `hub_cache` is the Hugging Face cache that holds the units' weights, or else the default one.
    `account` is the service's, and `note` is called with each message for the admin.
    """
    with acting_as(account):
        routers = [_read_router(unit, launch) for unit, launch in launches.items()]
    # The models are looked for again with the caller's rights. One that the service cannot read must get a preset too,
    # or nothing would warn that the switch loses it. The first look still counts, since NFS may shut root out.
    for router in routers:
        router.look_for_models()
    with acting_as(account):
        return _draft_of(routers, note)


def _draft_of(routers: list[_Router], note: Callable[[str], None]) -> Draft:
    addresses = [router.address for router in routers]
    for router, other in combinations(routers, 2):
        if router.address.port == other.address.port:
            clash = f"{router.unit} and {other.unit} both use port {router.address.port}"
            raise LlamasupError(f"{clash}. Name the units to take over, each with --from-unit.")
    host = _most_reachable(addresses).host
    port = next(port for port in range(MAIN_PORT, 65536) if port not in {address.port for address in addresses})
    keys = list(dict.fromkeys(key for router in routers for key in router.keys))
    hub_cache = _find_hub_cache([router for router in routers if router.has_usable_cache]) or default_hub_cache()
    draft = Draft(routers[0].build.binary, hub_cache, [], Address(host, port), keys)
    for router in routers:
        draft.servers.append(_server(router, draft))
        note(f"Taking over {router.unit}: {router.build.binary} on port {router.address.port}.")
        left_behind = [*router.launch.left_behind, *router.options.left_behind]
        if left_behind:
            note(f"Not taken over from {router.unit}: {', '.join(left_behind)}. See docs/install.md.")
        if not router.has_usable_cache:
            note(f"The service's user cannot use {router.cache}, the cache of {router.unit}. {_CACHE_LEFT_BEHIND}")
        if draft.servers[-1].settings["device"] == "cpu":
            note(f"The clients of port {router.address.port} now wait while a GPU is in use. {_NOT_TO_WAIT}")
        if router.hosts != [host]:
            note(f"Port {router.address.port} was on {', '.join(router.hosts)}. All of llamasup's ports are on {host}.")
    return draft


def sort_options(launch: Launch, table: OptionTable) -> SortedOptions:
    result = SortedOptions()
    for name, value in launch.environment.items():
        if name in table and table[name].name in RESERVED | _ONE_MODEL:
            result.add_ours(table[name].name, old_presets.absolute(table[name], value, launch.folder))
        elif name in table and name.startswith("LLAMA_ARG_"):
            result.env[name] = result.values[table[name].name] = old_presets.absolute(table[name], value, launch.folder)
        elif name not in _CACHE_VARIABLES and (name.startswith("LLAMA_") or SECRET_NAME.search(name)):
            result.left_behind.append(f"${name}")  # it may be a secret, and anyone can read the YAML
        elif name not in _CACHE_VARIABLES:
            result.env[name] = value
    _sort_arguments(launch, table, result)
    result.left_behind += [f"--{name}" for name in _NO_COUNTERPART if name in result.ours]
    return result


def _most_reachable(addresses: Sequence[Address]) -> Address:
    """Returns the first address that other machines can reach, or else the first of all."""
    return next((address for address in addresses if not address.is_loopback), addresses[0])


def _sort_arguments(launch: Launch, table: OptionTable, result: SortedOptions) -> None:
    words = list(launch.arguments)
    while words:
        flag = words.pop(0)
        key = flag.lstrip("-").replace("_", "-")
        if not flag.startswith("-") or key not in table:
            hint = did_you_mean(flag.lstrip("-"), table)
            raise launch.start.error(f"this llama-server has no option {flag.partition('=')[0]}.{hint}")
        option = table[key]
        count = _value_count(option)
        if len(words) < count:
            raise launch.start.error(f"{flag} needs a value")
        values = [old_presets.absolute(option, word, launch.folder) for word in words[:count]]
        words = words[count:]
        if option.name in RESERVED | _ONE_MODEL:
            result.add_ours(option.name, ",".join(values))
        elif option.takes_two_values:
            result.left_behind.append(flag)
        else:
            result.args += [flag, *values]
            result.values[option.name] = "".join(values)


def _value_count(option: Option) -> int:
    if option.is_flag:
        return 0
    return 2 if option.takes_two_values else 1


def _read_router(unit: str, launch: Launch) -> _Router:
    program = launch.folder / launch.program if "/" in launch.program else launch.program
    found = shutil.which(program, path=launch.environment.get("PATH", SERVICE_PATH))
    environment = without_llama_settings(launch.environment)
    try:
        build = find_build(str(found or program), clean_environment() | environment)
    except LlamasupError as error:
        raise launch.start.error(f"{error} To start without this unit: --no-takeover.") from None
    router = _Router(unit, launch, build, sort_options(launch, build.options))
    router.has_usable_cache = _is_usable(router.cache)
    router.look_for_models()
    return router


def _is_usable(cache: Path) -> bool:
    """Tells whether this user can keep links in `cache`, or at least can read models from it."""
    return not is_denied(cache) and (can_write_in(cache) or bool(survey.repositories_in(cache)))


def _server(router: _Router, draft: Draft) -> ServerDraft:
    ours = router.options.ours
    table = router.build.options
    default_model = None
    if ours.keys() & {"model", "hf-repo"}:
        default_model = old_presets.name_of_one_model(ours)
        presets = old_presets.for_one_model({k: v for k, v in ours.items() if k in _ONE_MODEL})
        models_max = 1
    else:
        file = Path(ours["models-preset"]) if "models-preset" in ours else None
        folder = router.models_dir
        if folder and is_denied(folder):
            raise router.launch.start.error(f"cannot list the models in {folder}: Permission denied")
        presets = old_presets.copy_of(file, read_text(file), table, router.launch.folder) if file else ""
        presets = old_presets.with_the_unnamed(presets, table, router.unnamed)
        models_max = router.number("models-max", _LLAMA_CPP_MODELS_MAX) or _NO_LIMIT
    device = _device(router, presets)
    settings: Values = {
        "device": device,
        "port": router.address.port,
        "default_model": default_model,
        "llama_server": str(router.build.binary) if router.build.binary != draft.llama_server else None,
        "hf_cache": str(router.cache) if router.has_usable_cache and _is_scoped(router.cache, draft) else None,
        "models_max": models_max if models_max != 1 else None,
        "args": router.options.args,
        "env": router.options.env,
    }
    settings = {key: value for key, value in settings.items() if value}
    if device == "gpu" and not router.build.list_gpus():
        settings["require_gpu"] = False
    is_taken = any(server.name == device for server in draft.servers)
    name = re.sub(r"[^A-Za-z0-9_.-]", "-", router.unit.removesuffix(".service")) if is_taken else device
    return ServerDraft(name, f"taken over from {router.unit}", settings, presets)


def _device(router: _Router, presets: str) -> str:
    """Returns `cpu` if every model stays off the GPU, and else `gpu`.

    A model that does not set its GPU layers counts as off the GPU if the unit has `cpu` in its name.
    """
    table = router.build.options
    sections = parse_ini(Path(), presets).sections
    own = {name: {table.canonical(e.key): e.value for e in section.entries} for name, section in sections.items()}
    shared = own.pop(SHARED, {})
    layers = table.canonical("ngl")
    device = table.canonical("device")
    models = [shared | options | router.options.values for options in own.values() or [{}]]
    default_layers = "0" if "cpu" in router.unit else "auto"
    return "cpu" if all(m.get(layers, default_layers) == "0" or m.get(device) == "none" for m in models) else "gpu"


def _is_scoped(cache: Path, draft: Draft) -> bool:
    is_taken = any(server.settings.get("hf_cache") == str(cache) for server in draft.servers)
    return not is_taken and os.path.realpath(cache) != os.path.realpath(draft.hub_cache)


def _find_hub_cache(routers: Sequence[_Router]) -> Path | None:
    """Returns the Hugging Face cache that holds the units' weights, or None if none is found.

    If several units all use the same cache, that is the result. Otherwise it is the cache that the symbolic links in
    their caches point into.
    """
    caches = [router.cache for router in routers]
    if len(caches) > 1 and len(set(caches)) == 1:
        return caches[0]
    files = (found.files[0].resolve() for router in routers for found in router.unnamed.cached)
    return next(filter(None, map(_cache_that_holds, files)), None)


def _cache_that_holds(real_path: Path) -> Path | None:
    """Returns the Hugging Face cache that holds the file at `real_path`, or None if the file is in no cache.

    The file may lie in a repository's folder, or in the store that the cache's repositories share.
    """
    for folder in real_path.parents:
        if folder.name.startswith("models--"):
            return folder.parent
        if hub.is_in_shared_store(real_path, folder) and survey.repositories_in(folder):
            return folder
    return None
