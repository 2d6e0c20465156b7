"""Two real daemons in network namespaces, with a link that can be cut."""

import os
import shutil

import pytest

from tests.rig.daemon import NEVER_CONTINUED, served_by
from tests.rig.fleet import started_on
from tests.rig.network import Lan
from tests.rig.waiting import eventually


def test_a_host_that_drops_every_packet_loses_its_requests_and_gets_its_traffic_back(make_daemon):
    if os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("nft")):
        pytest.skip("needs root, iproute2 and nftables")
    with Lan() as lan, lan.inside(1):
        _, athena = started_on(lan, make_daemon)
        with athena.stream("coder", headers=NEVER_CONTINUED) as lines, lan.cut():
            assert served_by(athena.chat("coder")) == "spare/coder32"
            assert "beast is down: 3 heartbeats missed" in list(lines)[-1]
            assert served_by(athena.chat("coder")) == "spare/coder32"
        assert athena.log.count("goes to spare/coder32") == 1  # the host was remembered
        eventually(lambda: served_by(athena.chat("coder")) == "mi25/coder")
