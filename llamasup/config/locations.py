"""Gives the default locations of files and folders, and resolves the paths that are written in a config."""

import os
import pwd
from contextlib import suppress
from pathlib import Path

SYSTEM_CONFIG = Path("/etc/llamasup/llamasup.yaml")
SYSTEM_STATE = Path("/var/lib/llamasup")


def xdg_folder(variable: str, fallback: str) -> Path:
    """Returns the folder that an XDG variable names, or else `fallback` in the home folder."""
    return Path(os.environ.get(variable) or Path.home() / fallback)


def user_config() -> Path:
    return xdg_folder("XDG_CONFIG_HOME", ".config") / "llamasup" / "llamasup.yaml"


def default_config() -> Path:
    named = os.environ.get("LLAMASUP_CONFIG")
    if named:
        return Path(named)
    return user_config() if user_config().exists() else SYSTEM_CONFIG


def default_state_dir() -> Path:
    from_systemd = os.environ.get("STATE_DIRECTORY")
    if from_systemd:
        return Path(from_systemd.split(":")[0])
    return xdg_folder("XDG_STATE_HOME", ".local/state") / "llamasup"


def download_cache() -> Path:
    """Returns the folder for the llama.cpp build and the small models that the demo and the tests fetch."""
    return xdg_folder("XDG_CACHE_HOME", ".cache") / "llamasup"


def default_hub_cache() -> Path:
    """Returns the cache that huggingface_hub would use, without the cost of importing it."""
    home = Path(os.environ.get("HF_HOME") or xdg_folder("XDG_CACHE_HOME", ".cache") / "huggingface")
    cache = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or str(home / "hub")
    return Path(os.path.expandvars(os.path.expanduser(cache)))  # noqa: PTH111 - as in `beside`


def beside(folder: Path, text: str) -> Path:
    """Returns the path that `text` means in a file that lies in `folder`. A relative path starts from `folder`.

    A leading `~` is expanded. Symbolic links are not followed, because llama.cpp finds a model's shards by the link's
    name.
    """
    if text.partition("/")[0] == "~" and folder.is_relative_to(SYSTEM_CONFIG.parent):
        # In the system's config, `~` means the home of the service's user, so that `sudo llamasup check` sees the same
        # files as the service.
        with suppress(OSError, KeyError):
            return Path(pwd.getpwuid(SYSTEM_STATE.stat().st_uid).pw_dir + text[1:])
    return folder / os.path.expanduser(text)  # noqa: PTH111 - Path.expanduser raises for an unknown user
