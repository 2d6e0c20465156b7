"""The newest Python that conda-forge has, with llamasup's dependencies. Each version is fetched once."""

import asyncio
import shutil
import subprocess
import tempfile
import tomllib
from pathlib import Path

from rattler import VirtualPackage, install, solve

from llamasup.config.locations import download_cache
from llamasup.system.files import alone_with
from tests.rig.manual import ROOT


def newest_python():
    """Returns the path of its program. llamasup itself is not installed there, so it needs the checkout on its path."""
    solving = solve(sources=["conda-forge"], specs=["python", "pip"], virtual_packages=VirtualPackage.detect())
    records = asyncio.run(solving)
    version = next(record.version for record in records if record.name.normalized == "python")
    prefix = download_cache() / f"python-{version}"
    python = prefix / "bin/python"
    finished = prefix / ".complete"
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    with alone_with(prefix), tempfile.TemporaryDirectory() as packages:
        if not finished.exists() or finished.read_text().splitlines() != dependencies:
            shutil.rmtree(prefix, ignore_errors=True)
            asyncio.run(install(records, prefix, cache_dir=Path(packages), show_progress=False))
            pip = [python, "-I", "-m", "pip", "install", "--quiet", "--root-user-action=ignore"]
            subprocess.run([*pip, *dependencies], check=True)
            finished.write_text("\n".join(dependencies))
    return python
