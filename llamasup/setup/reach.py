"""Finds the files that the service will not be able to read, and a way to let it read them."""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from llamasup.fleet.plan import Plan
from llamasup.setup import systemctl
from llamasup.setup.account import Account, acting_as, find_account, owner_of
from llamasup.setup.unit_files import SERVICE
from llamasup.system.permissions import is_denied

_PRIVATE_FOLDERS = (Path("/tmp"), Path("/var/tmp"))
_READ_ANY_FILE = frozenset({"cap_dac_override", "cap_dac_read_search"})


def is_service_installed() -> bool:
    """Tells whether systemd knows the system service. In a container it usually does not."""
    return _installed_setting("LoadState") is not None


def in_the_sandbox(account: Account) -> Account:
    """Returns `account` with the rights that it has in the system service.

    There file permissions apply to root too, unless a drop-in of the admin's gives it a capability to read any file.
    """
    if account.uid != 0:
        return account
    capabilities = (_installed_setting("CapabilityBoundingSet") or "").split()
    return replace(account, lacks_capabilities=_READ_ANY_FILE.isdisjoint(capabilities))


def unreadable_models(plan: Plan, account: Account, *, is_system: bool) -> list[str]:
    """Returns a message, with a fix, for each reason why the service could not read the models in `plan`."""
    needed = _needed_paths(plan)
    hidden = [path for path in needed if _is_in_tmp(path)] if is_system else []
    messages = []
    if hidden and _installed_setting("PrivateTmp") != "no":
        messages.append(f"the service has a /tmp of its own, and cannot see {_some_of(hidden)}. Move that elsewhere.")
    denial = explain_denial(needed, account, is_system=is_system)
    return [*messages, denial] if denial else messages


def unreadable_caches(plan: Plan, account: Account) -> list[str]:
    """Returns a message, with a fix, for each cache in the config that `account` may not read."""
    config = plan.settings.config
    settings = {server.hf_cache: "hf_cache" for server in plan.settings.own_servers.values() if server.hf_cache}
    settings[config.hub_cache] = "hub_cache"
    fix = f"in {plan.settings.document.path} to a folder that {account.name} can use"
    return [f"{account.name} cannot read {path}. Set {settings[path]} {fix}." for path in _denied_to(account, settings)]


def explain_denial(needed: Collection[Path], account: Account, *, is_system: bool) -> str | None:
    """Returns a message, with a fix, if `account` may not read all of `needed`, and otherwise None."""
    denied = _denied_to(account, needed)
    if not denied:
        return None
    who = "root, which has no privileges in the service," if account.lacks_capabilities else account.name
    reader = _owner_who_reads_all(needed, denied) if is_system else None
    if reader:
        fix = f"Install with `--run-as {reader}`, or let {account.name} read it."
    else:
        fix = f"Let {account.name} read it and enter the folders above it, or move it."
    return f"{who} cannot read {_some_of(denied)}. {fix}"


def _needed_paths(plan: Plan) -> list[Path]:
    """Returns the files of all the models, and the hub cache if a model is missing for no known reason."""
    paths = []
    for catalog in plan.catalogs.values():
        for weights in (model.weights for model in catalog.models.values()):
            paths += [*weights.files, *weights.denied]
            paths += [plan.settings.config.hub_cache] if weights.absent and not weights.denied else []
    return list(dict.fromkeys(paths))


def _denied_to(account: Account, paths: Collection[Path]) -> list[Path]:
    with acting_as(account):
        return list(filter(is_denied, paths))


def _owner_who_reads_all(needed: Collection[Path], denied: Collection[Path]) -> str | None:
    """Returns a user who owns one of `denied` or a folder above it, and who can read all of `needed` in the service."""
    real_paths = [Path(os.path.realpath(path)) for path in denied]
    owners = (owner_of(each) for path in (*denied, *real_paths) for each in (path, *path.parents))
    for name in dict.fromkeys(filter(None, owners)):
        if not _denied_to(in_the_sandbox(find_account(name)), needed):
            return name
    return None


def _is_in_tmp(path: Path) -> bool:
    spellings = (path, Path(os.path.realpath(path)))
    return any(spelling.is_relative_to(folder) for spelling in spellings for folder in _PRIVATE_FOLDERS)


def _installed_setting(name: str) -> str | None:
    """Returns a setting of the system service, with its drop-ins applied, or None if systemd does not know the unit."""
    unit = systemctl.SYSTEM.settings_of(SERVICE, "LoadState", name)
    return unit.get(name) if unit.get("LoadState") == "loaded" else None


def _some_of(paths: list[Path]) -> str:
    return f"{paths[0]} and {len(paths) - 1} more" if len(paths) > 1 else str(paths[0])
