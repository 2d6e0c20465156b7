"""What an install starts from: a copy of this checkout, and the wheels of its dependencies."""

import hashlib
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from llamasup.config.locations import download_cache
from llamasup.system.files import alone_with

REPOSITORY = Path(__file__).parents[2]
_PUBLISHED = ("install.sh", "scripts", "pyproject.toml", "README.md", "LICENSE", "llamasup", "presets", "units")


def copy_checkout(folder):
    """Fills a folder with what a clone would hold, and the edits that are not committed yet."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", *_PUBLISHED]
    for name in subprocess.check_output(listing, cwd=REPOSITORY, text=True).split("\0")[:-1]:
        if os.path.lexists(REPOSITORY / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, folder / name, follow_symlinks=False)
    folder.chmod(0o755)
    return folder


def fetch_wheels():
    """Returns all that an install needs. It is fetched once, so that the installs themselves need no network."""
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    wanted = [*project["project"]["dependencies"], *project["build-system"]["requires"]]
    folder = download_cache() / f"wheels-{hashlib.sha256(repr([wanted, sys.version]).encode()).hexdigest()[:12]}"
    with alone_with(folder):
        if not (folder / "complete").exists():
            # Without the flag, Debian 12's pip builds a source package with `wheel`, which a new venv lacks.
            command = [sys.executable, "-m", "pip", "wheel", "--quiet", "--use-pep517"]
            subprocess.run([*command, "--wheel-dir", folder, *wanted], check=True)
            (folder / "complete").touch()
    return folder
