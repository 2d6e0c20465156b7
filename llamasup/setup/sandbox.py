"""Finds what the system service's sandbox would deny a model or a `command` server, though it works in a shell."""

import grp
import os
import pwd
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from llamasup.config.locations import SYSTEM_CONFIG
from llamasup.errors import Problem
from llamasup.fleet.plan import Plan
from llamasup.setup import reach, systemctl
from llamasup.setup.account import SERVICE_PATH, find_account, gpu_groups
from llamasup.setup.unit_files import SERVICE

_ASKED = (
    "ExecStart",
    "Environment",
    "NoNewPrivileges",
    "PrivateTmp",
    "RestrictNamespaces",
    "SupplementaryGroups",
    "User",
)
_GAIN_PRIVILEGES = ("sudo", "su", "doas", "pkexec", "snap")
_MAKE_NAMESPACES = ("podman", "bwrap", "apptainer", "singularity", "unshare", "flatpak")
_IN_TMP = re.compile(r"(?:^|=)((?:/var)?/tmp/.+)")


def sandbox_problems(plan: Plan) -> Iterator[Problem]:
    """Yields an error for each part of a `command` server that the sandbox would block, and for unreadable models.

    It yields nothing unless the installed system service uses this config. The models are checked only if the caller is
    root, since the check reads them as the service's user.
    """
    document = plan.settings.document
    can_try_models = os.geteuid() == 0 and document.path == SYSTEM_CONFIG
    unit = systemctl.SYSTEM.settings_of(SERVICE, *_ASKED) if plan.programs or can_try_models else {}
    if f"--config {document.path} " not in unit.get("ExecStart", ""):
        return
    # A group that a drop-in adds may open files that the account alone cannot read.
    if can_try_models and set(unit.get("SupplementaryGroups", "").split()) <= gpu_groups().keys():
        account = reach.in_the_sandbox(find_account(unit.get("User") or "root"))
        for text in reach.unreadable_models(plan, account, is_system=True):
            yield Problem(document.path, None, text)
    for name, program in plan.programs.items():
        for key, command in (("command", program.server.command), ("stop_command", program.server.stop_command)):
            if command and not program.unavailable:
                texts = what_is_denied(command, program.server.env, unit)
                yield from (document.problem(["servers", name, key], text) for text in texts)


def what_is_denied(command: Sequence[str], env: Mapping[str, str], unit: Mapping[str, str]) -> Iterator[str]:
    """Yields a message, with a fix, for each known reason why `command` would fail inside the service.

    `unit` holds the service's systemd settings.
    """
    program = command[0]
    name = Path(program).name
    units_env = dict(entry.partition("=")[::2] for entry in shlex.split(unit.get("Environment", "")))
    found = shutil.which(program, path=env.get("PATH") or units_env.get("PATH") or SERVICE_PATH)
    if not found:
        yield f"{program} is not on the service's PATH. Write {shutil.which(program) or 'its full path'}."
    if unit.get("NoNewPrivileges") == "yes" and Path(os.path.realpath(found or program)).name in _GAIN_PRIVILEGES:
        yield f"{name} needs privileges that the service cannot gain. Use a program that its user can run directly."
    if unit.get("RestrictNamespaces") == "yes" and name in _MAKE_NAMESPACES and "--remote" not in command:
        yield f"{name} makes namespaces, which the service may not. Use docker, `podman --remote`, or a user's service."
    if name == "docker" and "DOCKER_HOST" not in env and not _is_in_group("docker", unit):
        yield "the service's user may not reach Docker. Add SupplementaryGroups=docker with `systemctl edit llamasup`."
    # Docker is exempt, because its daemon makes the mounts outside of the service and sees the real /tmp.
    if unit.get("PrivateTmp") == "yes" and name != "docker":
        for in_tmp in filter(None, map(_IN_TMP.search, command)):
            if os.path.lexists(in_tmp[1]):
                yield f"the service has a /tmp of its own, and cannot see {in_tmp[1]}. Move that elsewhere."


def _is_in_group(name: str, unit: Mapping[str, str]) -> bool:
    user = unit.get("User") or "root"
    if user == "root" or name in unit.get("SupplementaryGroups", "").split():
        return True
    with suppress(KeyError):
        return grp.getgrnam(name).gr_gid in os.getgrouplist(user, pwd.getpwnam(user).pw_gid)
    return False
