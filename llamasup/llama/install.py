"""Fetches conda-forge's build of llama.cpp, for a machine that has none."""

import asyncio
import shutil
from pathlib import Path

from llamasup.errors import LlamasupError

BUILD = 9222
DEFAULT_VARIANT = "cpu"  # this variant includes the Vulkan back end


def binary_in(folder: Path, build: int, variant: str) -> Path:
    return folder / f"llama.cpp-{build}-{variant}" / "bin" / "llama-server"


def fetch_llama_cpp(folder: Path, build: int = BUILD, variant: str = DEFAULT_VARIANT) -> Path:
    """Installs the build under `folder` unless it is already there, and returns the path of llama-server."""
    binary = binary_in(folder, build, variant)
    prefix = binary.parents[1]
    finished = prefix / ".complete"
    if not finished.exists():
        shutil.rmtree(prefix, ignore_errors=True)
        packages = folder / "packages"
        try:
            asyncio.run(install_from_conda_forge(f"llama.cpp =={build} {variant}*", prefix, packages))
        except Exception as error:  # rattler's errors have no common base
            shutil.rmtree(prefix, ignore_errors=True)
            raise LlamasupError(f"cannot fetch llama.cpp {build} ({variant}) from conda-forge: {error}") from None
        shutil.rmtree(packages, ignore_errors=True)
        finished.touch()
    return binary


async def install_from_conda_forge(spec: str, prefix: Path, packages: Path) -> None:
    from rattler import VirtualPackage, install, solve

    records = await solve(sources=["conda-forge"], specs=[spec], virtual_packages=VirtualPackage.detect())
    await install(records, prefix, cache_dir=packages, show_progress=True)
