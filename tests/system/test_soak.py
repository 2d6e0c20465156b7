"""A minute of the soak: traffic on two hosts, while their processes are killed and frozen."""

import subprocess
import sys

import pytest

from tests.rig.manual import ROOT


@pytest.mark.timeout(400)
def test_a_minute_of_faults_loses_no_request_and_leaks_nothing():
    command = [sys.executable, "-m", "bench.soak", "--minutes", "1"]
    soak = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    print(soak.stdout, soak.stderr)
    # The last line names a fault or an exception, so pytest's summary shows what went wrong.
    assert soak.returncode == 0, (soak.stderr or soak.stdout).splitlines()[-1]
