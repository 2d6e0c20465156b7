"""Finds a llama-server, or fetches one that suits the hardware."""

import os
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

from llamasup.errors import LlamasupError
from llamasup.llama.build import find_build
from llamasup.llama.environment import clean_environment
from llamasup.llama.install import BUILD, DEFAULT_VARIANT, binary_in, fetch_llama_cpp
from llamasup.llama.releases import Download, find_release, release_at, unpack_release
from llamasup.setup.account import Account, acting_as
from llamasup.setup.changes import Changes
from llamasup.system.memory import sysfs
from llamasup.system.nvidia import nvidia_cards

_VENDORS = {"0x1002": "AMD", "0x10de": "NVIDIA", "0x8086": "Intel"}
_PROGRAMS = ("llama-server", "llama")
_FOLDERS_AT_HOME = (".local/bin", "bin", "llama.cpp/build/bin", "src/llama.cpp/build/bin")
_OTHER_FOLDERS = ("/opt/llama.cpp/build/bin", "/opt/llama.cpp/bin", "/opt/llama.cpp", "/home/linuxbrew/.linuxbrew/bin")
_KINDS = {"cuda": "CUDA", DEFAULT_VARIANT: "Vulkan and CPU"}


def gpu_vendors() -> set[str]:
    """Returns the makers of the GPUs that the kernel knows of, even those that no program can use yet."""
    vendors = {"NVIDIA"} if nvidia_cards() else set()
    for file in sysfs().glob("class/drm/card*/device/vendor"):
        with suppress(OSError, KeyError):
            vendors.add(_VENDORS[file.read_text().strip()])
    return vendors


def variants_for(vendors: set[str]) -> list[str]:
    """Returns the conda-forge variants to try, the best first.

    Vulkan also drives an NVIDIA card whose driver is too old for CUDA.
    """
    return ["cuda", DEFAULT_VARIANT] if "NVIDIA" in vendors else [DEFAULT_VARIANT]


def releases_for(vendors: set[str]) -> list[str]:
    """Returns the variants of llama.cpp's own releases to try, the best first.

    AMD cards get Vulkan, since the ROCm release needs ROCm installed, and leaves out older cards such as the MI25.
    """
    if "NVIDIA" in vendors:
        return ["cuda", "vulkan"]
    return ["vulkan"] if vendors else ["cpu"]


def find_or_fetch(named: str | None, account: Account, prefix: Path, changes: Changes) -> Path:
    if named:
        program = Path(shutil.which(named) or named).absolute()
        with acting_as(account):
            return find_build(str(program), clean_environment()).binary
    # The user's usual folders are searched too, because under sudo PATH is not the user's own.
    folders = [*os.get_exec_path(), *(str(account.home / folder) for folder in _FOLDERS_AT_HOME), *_OTHER_FOLDERS]
    with acting_as(account):
        programs = (shutil.which(name, path=folder) for name in _PROGRAMS for folder in folders)
        for found in dict.fromkeys(filter(None, programs)):
            try:
                return find_build(found, clean_environment()).binary
            except LlamasupError as error:
                changes.note(f"Passing over a {Path(found).name}: {error}")
    return _fetch(account, prefix, changes)


def fetch_again(program: str, account: Account, prefix: Path, changes: Changes) -> bool:
    """Fetches a missing llama-server again, if its path, `program`, is one where llamasup puts a build that it fetches.

    Returns whether a fetch was needed. The config can name a missing build if the config was kept after an uninstall,
    or was copied from another host.
    """
    if Path(program).exists():
        return False
    release = release_at(Path(program), prefix)
    if release:
        tag, variant = release
        _fetch_release(variant, tag, "which the config names", account, prefix, changes)
        return True
    for variant in _KINDS:
        if Path(program) == binary_in(prefix, BUILD, variant):
            _fetch_variant(variant, "which the config names", prefix, changes)
            return True
    return False


def _fetch(account: Account, prefix: Path, changes: Changes) -> Path:
    vendors = gpu_vendors()
    why = f"for the {' and '.join(sorted(vendors))} GPU" if vendors else "for a machine with no GPU"
    ways = [partial(_fetch_release, variant, None, why, account, prefix, changes) for variant in releases_for(vendors)]
    ways += [partial(_fetch_variant, variant, why, prefix, changes) for variant in variants_for(vendors)]
    *better, last = ways
    for way in better:
        try:
            return way()
        except LlamasupError as error:
            changes.note(f"Trying another build: {error}")
    try:
        return last()
    except LlamasupError as error:
        raise LlamasupError(f"{error}. Name a llama-server of your own with --llama-server.") from None


def _fetch_release(variant: str, tag: str | None, why: str, account: Account, prefix: Path, changes: Changes) -> Path:
    binary = Download(tag or "NEWEST", variant, ()).binary_in(prefix)  # a placeholder, so a dry run needs no lookup

    def fetch() -> None:
        nonlocal binary
        binary = unpack_release(find_release(variant, tag), prefix)
        try:
            with acting_as(account):
                _check_release_works(binary, needs_cuda=variant == "cuda" and not tag)
        except LlamasupError:
            shutil.rmtree(binary.parents[1])
            raise

    changes.do(f"fetch llama.cpp's own {variant} release{f' {tag}' if tag else ''}, {why}, into {prefix}", fetch)
    return binary


def _check_release_works(binary: Path, *, needs_cuda: bool) -> None:
    """Raises LlamasupError if `binary`, from one of llama.cpp's own releases, does not work on this machine.

    It must be able to load a model and, if `needs_cuda` is set, must find a CUDA device. Starting it is not enough of a
    test: releases are built on Ubuntu, and where a library or a driver is too old, their back ends silently fail to
    load.
    """
    build = find_build(str(binary), clean_environment())
    if not build.can_load_a_model():
        raise LlamasupError(f"{binary} starts, but cannot load a model. On Debian it needs the package libgomp1.")
    if needs_cuda and not any(device.back_end == "CUDA" for device in build.list_gpus()):
        raise LlamasupError(f"{binary} lists no CUDA device, so the NVIDIA driver may be too old for it")


def _fetch_variant(variant: str, why: str, prefix: Path, changes: Changes) -> Path:
    step = f"fetch conda-forge's {_KINDS[variant]} build of llama.cpp {BUILD}, {why}, into {prefix}"
    changes.do(step, lambda: fetch_llama_cpp(prefix, BUILD, variant))
    return binary_in(prefix, BUILD, variant)
