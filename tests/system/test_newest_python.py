"""The daemon on the newest Python that conda-forge has."""

import pytest

from tests.rig.authority import Authority
from tests.rig.daemon import gpu, is_whole, presets, served_by
from tests.rig.manual import ROOT
from tests.rig.newest_python import newest_python


@pytest.mark.timeout(1200)  # the first run may have to compile dependencies
def test_it_serves_swaps_and_trusts_a_home_made_authority(start, upstream, tmp_path):
    authority = Authority(tmp_path / "authority")
    secure = upstream(tls=authority.tls())
    servers = {"gpu": gpu(presets("a", "b")), "secure": secure.server(ca_file=str(authority.certificate))}
    daemon = start(servers=servers, python=newest_python(), env={"PYTHONPATH": str(ROOT)})

    assert served_by(daemon.chat("a")) == "gpu/a"
    assert is_whole(daemon.chat("b", stream=True))
    assert served_by(daemon.chat("secure/m")) == "secure/m"
    assert daemon.stop() == 0
    daemon.assert_no_processes()
    assert "Warning" not in daemon.log
