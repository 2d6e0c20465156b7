"""A minute of the soak: traffic on two hosts, while their processes are killed and frozen."""

import subprocess
import sys

import pytest

from tests.rig.manual import ROOT


@pytest.mark.timeout(400)
def test_a_minute_of_faults_loses_no_request_and_leaks_nothing():
    soak = subprocess.run([sys.executable, "-m", "bench.soak", "--minutes", "1"], cwd=ROOT)
    assert soak.returncode == 0
