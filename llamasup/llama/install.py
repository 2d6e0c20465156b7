"""Fetches conda-forge's build of llama.cpp, for a machine that has none."""

import asyncio
import shutil
from pathlib import Path

from llamasup.errors import LlamasupError
from llamasup.system.files import alone_with

BUILD = 9222
DEFAULT_VARIANT = "cpu"  # this variant includes the Vulkan back end


def binary_in(folder: Path, build: int, variant: str) -> Path:
    return folder / f"llama.cpp-{build}-{variant}" / "bin" / "llama-server"


def packages_in(folder: Path) -> Path:
    """Returns where a fetch of any build keeps its downloads until it has succeeded."""
    return folder / "packages"


def fetch_llama_cpp(folder: Path, build: int = BUILD, variant: str = DEFAULT_VARIANT) -> Path:
    """Installs the build under `folder` unless it is already there, and returns the path of llama-server."""
    binary = binary_in(folder, build, variant)
    try:
        install_once(f"llama.cpp =={build} {variant}*", prefix=binary.parents[1])
    except Exception as error:  # rattler's errors have no common base
        raise LlamasupError(f"cannot fetch llama.cpp {build} ({variant}) from conda-forge: {error}") from None
    return binary


def install_once(spec: str, prefix: Path) -> None:
    """Installs a package of conda-forge's into `prefix`, unless an earlier install there has finished."""
    finished = prefix / ".complete"
    if finished.exists():
        return
    packages = packages_in(prefix.parent)
    with alone_with(packages):
        if not finished.exists():  # another process may have fetched it while this one waited
            _install_afresh(spec, prefix, packages)
            finished.touch()


def _install_afresh(spec: str, prefix: Path, packages: Path) -> None:
    shutil.rmtree(prefix, ignore_errors=True)
    try:
        asyncio.run(install_from_conda_forge(spec, prefix, packages))
    except Exception:
        shutil.rmtree(prefix, ignore_errors=True)
        raise
    shutil.rmtree(packages, ignore_errors=True)


async def install_from_conda_forge(spec: str, prefix: Path, packages: Path) -> None:
    from rattler import VirtualPackage, install, solve

    records = await solve(sources=["conda-forge"], specs=[spec], virtual_packages=VirtualPackage.detect())
    await install(records, prefix, cache_dir=packages, show_progress=True)
