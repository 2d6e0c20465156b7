import pytest

from tests.rig.batches import echo
from tests.rig.daemon import Daemon
from tests.rig.upstream import Upstream


@pytest.fixture(scope="module")
def _shared(tmp_path_factory):
    upstream = Upstream()
    with Daemon(tmp_path_factory.mktemp("shared"), servers={"up": upstream.server(parallel=4)}) as daemon:
        yield daemon, upstream
    upstream.close()
    assert "Traceback" not in daemon.log, daemon.log


@pytest.fixture
def up(_shared):
    """The upstream behind `daemon`. It answers each prompt with itself."""
    _, upstream = _shared
    upstream.behaviour = echo
    upstream.seen = []
    upstream.most_in_flight = 0
    return upstream


@pytest.fixture
def daemon(_shared, up):
    """One for a whole module, whose `up/m` takes four calls at a time."""
    daemon, _ = _shared
    yield daemon
    daemon.admin("resume")
    for batch in daemon.status()["batches"]:
        daemon.http.post(f"/v1/batches/{batch['id']}/cancel")
