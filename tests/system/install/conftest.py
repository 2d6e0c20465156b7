import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path

import pytest

from llamasup.config.locations import download_cache
from tests.rig import box

REPOSITORY = Path(__file__).parents[3]
_PUBLISHED = ("install.sh", "scripts", "pyproject.toml", "README.md", "LICENSE", "llamasup", "presets", "units")


@contextmanager
def alone_with(folder):
    """Other workers, and other runs of the tests, share the download cache."""
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    """What a clone would hold, with the edits that are not committed yet."""
    folder = tmp_path_factory.mktemp("checkout")
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", *_PUBLISHED]
    for name in subprocess.check_output(listing, cwd=REPOSITORY, text=True).split("\0")[:-1]:
        if os.path.lexists(REPOSITORY / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, folder / name, follow_symlinks=False)
    folder.chmod(0o755)
    return folder


@pytest.fixture(scope="session")
def wheels():
    """All that an install needs, fetched once, so that the installs themselves need no network."""
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    wanted = [*project["project"]["dependencies"], *project["build-system"]["requires"]]
    folder = download_cache() / f"wheels-{hashlib.sha256(repr([wanted, sys.version]).encode()).hexdigest()[:12]}"
    with alone_with(folder):
        if not (folder / "complete").exists():
            subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--wheel-dir", folder, *wanted], check=True)
            (folder / "complete").touch()
    return folder


@pytest.fixture(scope="session")
def boot(checkout, wheels):
    if os.geteuid() != 0 or not shutil.which("mmdebstrap"):
        pytest.skip("booting a systemd needs root, and Debian's mmdebstrap")
    with alone_with(box.FOLDER):
        yield lambda: box.Box(checkout, wheels)


@pytest.fixture(scope="module")
def machine(boot):
    """Fresh for each file, whose tests share it."""
    machine = boot()
    try:
        if machine.run("python3 -c 'import sys; print(sys.version_info[:2])'") != str(sys.version_info[:2]):
            pytest.skip("the wheels are for this Python, so it must be of the same version as Debian's")
        yield machine
    finally:
        machine.close()
