"""Where things are when the config does not say."""

import os
import pwd
from contextlib import suppress
from pathlib import Path

SYSTEM_CONFIG = Path("/etc/llamasup/llamasup.yaml")
SYSTEM_STATE = Path("/var/lib/llamasup")


def xdg_folder(variable: str, fallback: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / fallback)


def user_config() -> Path:
    return xdg_folder("XDG_CONFIG_HOME", ".config") / "llamasup" / "llamasup.yaml"


def default_config() -> Path:
    if named := os.environ.get("LLAMASUP_CONFIG"):
        return Path(named)
    return user_config() if user_config().exists() else SYSTEM_CONFIG


def default_state_dir() -> Path:
    if from_systemd := os.environ.get("STATE_DIRECTORY"):
        return Path(from_systemd.split(":")[0])
    return xdg_folder("XDG_STATE_HOME", ".local/state") / "llamasup"


def download_cache() -> Path:
    """For the llama.cpp build and the small models that the demo and the tests fetch."""
    return xdg_folder("XDG_CACHE_HOME", ".cache") / "llamasup"


def default_hub_cache() -> Path:
    if named := os.environ.get("HF_HUB_CACHE"):
        return Path(named)
    return Path(os.environ.get("HF_HOME") or xdg_folder("XDG_CACHE_HOME", ".cache") / "huggingface") / "hub"


def beside(folder: Path, text: str) -> Path:
    """A path as typed in a file in `folder`. Links stay links: llama.cpp finds shards by the link's name."""
    if text.partition("/")[0] == "~" and folder.is_relative_to(SYSTEM_CONFIG.parent):
        with suppress(OSError, KeyError):  # the service's home, so that `sudo llamasup check` sees the same files
            return Path(pwd.getpwuid(SYSTEM_STATE.stat().st_uid).pw_dir + text[1:])
    return folder / os.path.expanduser(text)  # noqa: PTH111 - Path.expanduser raises for an unknown user
