"""Finds the units that run llama-server today, and works out the command that each one runs."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from glob import glob
from pathlib import Path

from llamasup.config.text import read_text
from llamasup.errors import LlamasupError
from llamasup.setup import systemctl
from llamasup.setup.account import Account, find_account
from llamasup.setup.unit_syntax import UnitSetting, parse_environment_file, service_settings, with_variables

USUAL_NAMES = ("llama.service", "llama-cpu.service")
_SYSTEM_FOLDERS = ("/etc", "/run", "/usr/local/lib", "/usr/lib", "/lib")
_SHELLS = ("sh", "bash", "dash", "zsh")
# Matches the unit settings that affect how llama-server runs, but have no equivalent in the YAML.
_TUNING = re.compile(r"Exec(StartP|Stop|Condition)|Nice|CPU|Allowed|NUMA|IO|Memory(Max|High|Swap)|LoadCredential")
# Matches the options with which llama-server fetches a model that a preset cannot name. Those such as
# --fim-qwen-7b-default also set the port and other options, which `--help` does not show.
_FETCHES_A_MODEL = re.compile(
    r"--(?!spec-)[a-z][\w.-]*-default|--fim-[\w.-]+-spec"
    r"|-mu|--model-url|LLAMA_ARG_MODEL_URL|-dr|--docker-repo|LLAMA_ARG_DOCKER_REPO"
)


@dataclass(frozen=True)
class Scope:
    """Holds one systemd manager, the system's or a user's, and the folders that it searches for units, in order."""

    manager: systemctl.Manager
    folders: tuple[Path, ...]
    user: Account | None = None  # None for the system's manager


@dataclass(frozen=True)
class Unit:
    file: Path
    scope: Scope

    @property
    def name(self) -> str:
        return self.file.name


@dataclass(frozen=True)
class Launch:
    """Describes what a unit starts, with systemd's quoting, specifiers and variables all resolved."""

    start: UnitSetting
    user: Account
    folder: Path
    environment: dict[str, str]
    program: str
    arguments: list[str]
    left_behind: list[str]


def system_scope() -> Scope:
    return Scope(systemctl.SYSTEM, tuple(Path(folder, "systemd/system") for folder in _SYSTEM_FOLDERS))


def user_scope(account: Account) -> Scope:
    is_us = account.uid == os.getuid()
    config_home = os.environ.get("XDG_CONFIG_HOME") if is_us else None
    config = Path(config_home or account.home / ".config")
    manager = systemctl.USER if is_us else systemctl.manager_of(account.name)
    return Scope(manager, (config / "systemd/user", Path("/etc/systemd/user")), account)


def find_units(named: Sequence[str], scopes: Sequence[Scope]) -> list[Unit]:
    units = []
    for name in dict.fromkeys(named or USUAL_NAMES):
        file_name = name.removesuffix(".service") + ".service"
        places = (Unit(folder / file_name, scope) for scope in scopes for folder in scope.folders)
        unit = next((place for place in places if os.path.lexists(place.file)), None)
        if unit and unit.file.is_file():  # a masked unit is a link to /dev/null
            units.append(unit)
        elif named:
            folders = ", ".join(str(scope.folders[0]) for scope in scopes)
            raise LlamasupError(f"there is no {file_name} in {folders}. Check the name given to --from-unit.")
    return units


def user_of(unit: Unit) -> Account:
    return _user(unit, _settings(unit))


def command_of(unit: Unit) -> str:
    """Returns the unit's command as it is written."""
    return " ".join(setting.value for setting in _settings(unit).get("ExecStart", []))


def read_launch(unit: Unit) -> Launch:
    if unit.name.endswith("@.service"):
        raise UnitSetting("ExecStart", "", unit.file, 0).error("is a template's. Make a plain unit of each instance")
    settings = _settings(unit)
    user = _user(unit, settings)
    specifiers = _specifiers(unit, user)
    environment = _environment(settings, specifiers)
    if not settings.get("ExecStart"):
        raise UnitSetting("ExecStart", "", unit.file, 0).error("is missing, so there is nothing to take over")
    start = settings["ExecStart"][-1]
    folder = user.home if unit.scope.user else Path("/")
    for setting in settings.get("WorkingDirectory", []):
        text = setting.expand(setting.value.removeprefix("-"), specifiers)
        folder = user.home if text == "~" else Path(text)
    variables = {"HOME": str(user.home), "USER": user.name} | environment
    try:
        wrapper, (program, *arguments) = _split_at_llama_server(_words_of(start, specifiers, variables))
    except ValueError as error:
        raise start.error(f"{error}. Write the command out there, or start without it: --no-takeover.") from None
    environment |= dict(word.split("=", 1) for word in wrapper if re.match(r"\w+=", word))
    for word in (*arguments, *environment):
        if _FETCHES_A_MODEL.fullmatch(word):
            fix = "Name the model with -hf or -m instead, and give its --port, or start without it: --no-takeover."
            raise start.error(f"{word} chooses a model in a way that a preset cannot. {fix}")
    wrapper = [word for word in wrapper if not re.match(r"\w+=", word) and Path(word).name not in ("env", "exec")]
    left_behind = [f"`{shlex.join(wrapper)}`"] if wrapper else []
    left_behind += [f"{key}=" for key, values in settings.items() if values and _TUNING.match(key)]
    return Launch(start, user, folder, environment, program, arguments, left_behind)


def _settings(unit: Unit) -> dict[str, list[UnitSetting]]:
    """Returns the [Service] settings of a unit and its drop-ins, by key.

    Drop-ins apply in the order of their names, and an empty value clears the earlier values of its key.
    """
    drop_ins = {
        file.name: file for folder in reversed(unit.scope.folders) for file in folder.glob(f"{unit.name}.d/*.conf")
    }
    settings: dict[str, list[UnitSetting]] = {}
    for file in (unit.file, *(drop_ins[name] for name in sorted(drop_ins))):
        for setting in service_settings(file, read_text(file)):
            settings[setting.key] = [*settings.get(setting.key, []), setting] if setting.value else []
    return settings


def _user(unit: Unit, settings: dict[str, list[UnitSetting]]) -> Account:
    return unit.scope.user or find_account(settings["User"][-1].value if settings.get("User") else "root")


def _specifiers(unit: Unit, user: Account) -> dict[str, str]:
    """Returns what each % specifier stands for in this unit, by its letter.

    %h becomes the home of the unit's user. systemd expands it to /root in every system unit, but the author of a unit
    that runs as another user cannot have meant /root.
    """
    folders = ["/etc", "/var/cache", "/var/lib", "/var/log", "/run"]
    if unit.scope.user:
        at_home = (".config", ".cache", ".local/state", ".local/state/log")
        folders = [*(str(user.home / folder) for folder in at_home), f"/run/user/{user.uid}"]
    stem = unit.name.removesuffix(".service")
    host = os.uname().nodename
    names = {"h": str(user.home), "u": user.name, "U": str(user.uid), "n": unit.name, "N": stem, "p": stem, "H": host}
    return names | dict(zip("ECSLt", folders, strict=True))


def _environment(settings: dict[str, list[UnitSetting]], specifiers: dict[str, str]) -> dict[str, str]:
    """Returns the variables that a unit sets.

    As in systemd, `EnvironmentFile=` overrides `Environment=`, whichever of the two comes first in the unit.
    """
    environment: dict[str, str] = {}
    for setting in settings.get("Environment", []):
        environment |= dict(word.split("=", 1) for word in setting.words(specifiers) if "=" in word)
    for setting in settings.get("EnvironmentFile", []):
        pattern = setting.expand(setting.value.removeprefix("-"), specifiers)
        files = sorted(glob(pattern))  # noqa: PTH207 - the pattern is absolute
        if not files and not setting.value.startswith("-"):
            raise setting.error(f"{pattern} does not exist, or this user cannot see it")
        for file in files:
            environment |= parse_environment_file(read_text(Path(file)))
    return environment


def _words_of(start: UnitSetting, specifiers: dict[str, str], variables: dict[str, str]) -> list[str]:
    first, *rest = start.words(specifiers)
    program = first.lstrip("@-:+!")
    marks = first.removesuffix(program)
    # With the `@` prefix, the second word is the process's argv[0], and not an argument.
    rest = rest[1:] if "@" in marks else rest
    words = [program, *(rest if ":" in marks else with_variables(rest, variables))]
    if Path(program).name in _SHELLS and len(words) > 2 and re.fullmatch(r"-\w*c", words[1]):
        return _words_of_script(words[2], variables)
    return words


def _words_of_script(script: str, variables: dict[str, str]) -> list[str]:
    """Returns the words of a shell script that is one plain command, and raises a ValueError for any other."""
    script = re.sub(r"\$(\w+)", lambda match: variables.get(match[1], ""), script)
    if re.search(r"[;&|<>`]|\$[({]", re.sub(r"""'[^']*'|"[^"$`]*\"""", "", script)):
        raise ValueError("this shell script does more than run one command")
    return [re.sub(r"^(\w+=)?~(?=/)", lambda m: f"{m[1] or ''}{variables['HOME']}", w) for w in shlex.split(script)]


def _split_at_llama_server(words: list[str]) -> tuple[list[str], list[str]]:
    """Returns the words that wrap the llama-server command, such as `env` or `numactl`, and those of the command."""
    for index, word in enumerate(words):
        is_unified = Path(word).name == "llama" and words[index + 1 : index + 2] in (["serve"], ["server"])
        if (is_unified or Path(word).name.startswith("llama-server")) and not re.match(r"\w+=|-", word):
            if any(Path(outer).name in ("docker", "podman") for outer in words[:index]):
                raise ValueError("llamasup cannot run a llama-server that is inside a container")
            arguments = words[index + 2 :] if is_unified else words[index + 1 :]
            return words[:index], [word, *arguments]
    if any(word.startswith("--models-") for word in words) and words[1].startswith("-"):
        return [], words  # a llama-server binary with another name, recognised by its router options
    raise ValueError("found no llama-server in this command, and no `llama serve`")
