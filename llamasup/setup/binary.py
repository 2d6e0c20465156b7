"""Finds a llama-server, or fetches one that suits the hardware."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from llamasup.errors import LlamasupError
from llamasup.llama.build import find_build
from llamasup.llama.environment import clean_environment
from llamasup.llama.install import BUILD, DEFAULT_VARIANT, binary_in, fetch_llama_cpp
from llamasup.setup.account import Account, acting_as
from llamasup.setup.changes import Changes
from llamasup.system.memory import sysfs
from llamasup.system.nvidia import nvidia_cards

_VENDORS = {"0x1002": "AMD", "0x10de": "NVIDIA", "0x8086": "Intel"}
_FOLDERS_AT_HOME = (".local/bin", "bin", "llama.cpp/build/bin", "src/llama.cpp/build/bin")
_OTHER_FOLDERS = ("/opt/llama.cpp/build/bin", "/opt/llama.cpp/bin", "/opt/llama.cpp", "/home/linuxbrew/.linuxbrew/bin")
_KINDS = {"cuda": "CUDA", DEFAULT_VARIANT: "Vulkan and CPU"}


def gpu_vendors() -> set[str]:
    """By the kernel's word, which holds even where no program can use the card yet."""
    vendors = {"NVIDIA"} if nvidia_cards() else set()
    for file in sysfs().glob("class/drm/card*/device/vendor"):
        with suppress(OSError, KeyError):
            vendors.add(_VENDORS[file.read_text().strip()])
    return vendors


def variants_for(vendors: set[str]) -> list[str]:
    """The best first. Vulkan also drives an NVIDIA card whose driver is too old for the CUDA build."""
    return ["cuda", DEFAULT_VARIANT] if "NVIDIA" in vendors else [DEFAULT_VARIANT]


def find_or_fetch(named: str | None, account: Account, prefix: Path, changes: Changes) -> Path:
    if named:
        program = Path(shutil.which(named) or named).absolute()
        with acting_as(account):
            return find_build(str(program), clean_environment()).binary
    # Under sudo, PATH is not the user's.
    folders = [*os.get_exec_path(), *(str(account.home / folder) for folder in _FOLDERS_AT_HOME), *_OTHER_FOLDERS]
    with acting_as(account):
        for found in dict.fromkeys(filter(None, (shutil.which("llama-server", path=folder) for folder in folders))):
            try:
                return find_build(found, clean_environment()).binary
            except LlamasupError as error:
                changes.note(f"Passing over a llama-server: {error}")
    return _fetch(prefix, changes)


def fetch_again(program: str, prefix: Path, changes: Changes) -> bool:
    """For a config that outlived an uninstall, or came from another host. Returns whether that was needed."""
    for variant in _KINDS:
        if Path(program) == binary_in(prefix, BUILD, variant) and not Path(program).exists():
            _fetch_variant(variant, "which the config names", prefix, changes)
            return True
    return False


def _fetch(prefix: Path, changes: Changes) -> Path:
    vendors = gpu_vendors()
    why = f"for the {' and '.join(sorted(vendors))} GPU" if vendors else "for a machine with no GPU"
    *better, last = variants_for(vendors)
    for variant in better:
        try:
            return _fetch_variant(variant, why, prefix, changes)
        except LlamasupError as error:
            changes.note(f"Trying another build: {error}")
    try:
        return _fetch_variant(last, why, prefix, changes)
    except LlamasupError as error:
        raise LlamasupError(f"{error}. Name a llama-server of your own with --llama-server.") from None


def _fetch_variant(variant: str, why: str, prefix: Path, changes: Changes) -> Path:
    step = f"fetch conda-forge's {_KINDS[variant]} build of llama.cpp {BUILD}, {why}, into {prefix}"
    changes.do(step, lambda: fetch_llama_cpp(prefix, BUILD, variant))
    return binary_in(prefix, BUILD, variant)
