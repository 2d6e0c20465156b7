import os
import shutil
import sys

import pytest

from llamasup.system.files import alone_with
from tests.rig import box
from tests.rig.published import copy_checkout, fetch_wheels


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    return copy_checkout(tmp_path_factory.mktemp("checkout"))


@pytest.fixture(scope="session")
def wheels():
    return fetch_wheels()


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
        print(machine.attempt("journalctl --no-pager --lines 80").stdout)
        machine.close()
