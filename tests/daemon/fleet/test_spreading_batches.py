"""A batch whose pool has equal targets on two hosts, one of which takes no batch lines for now."""

import time

import pytest

from tests.rig.batches import requests, submit
from tests.rig.fleet import started_hosts, state_of
from tests.rig.waiting import eventually

LINES = 40


def hosts_with_a_pool_of(make_daemon, *targets):
    beast, athena = started_hosts(make_daemon, pools={"any": {"use": [list(targets)]}})
    eventually(lambda: state_of("beast", athena) == state_of("athena", beast) == "up")
    return beast, athena


def wait_for_a_heartbeat_from(beast, athena):
    """A model's state travels in the same heartbeat as all that has changed on its host before."""
    beast.chat("mi25/coder")
    eventually(lambda: athena.model("mi25/coder")["state"] == "loaded")


def completed_lines(daemon):
    return submit(daemon, requests(LINES, "any")).wait()["request_counts"]["completed"]


def test_a_batch_goes_round_its_own_hosts_cpu_during_a_session(make_daemon):
    beast, _ = hosts_with_a_pool_of(make_daemon, "xeon/big", "rx/small")
    with beast.stream("mi25/coder"):
        assert completed_lines(beast) == LINES
        assert beast.model("xeon/big")["state"] == "unloaded"


@pytest.mark.slow
@pytest.mark.parametrize("obstacle", ["pause", "batch_hours", "lend"])
def test_a_batch_goes_round_a_peer_that_takes_no_lines(make_daemon, obstacle):
    beast, athena = hosts_with_a_pool_of(make_daemon, "mi25/coder", "rx/small")
    if obstacle == "batch_hours":
        closed_now = "-".join(f"{(time.localtime().tm_hour + hours) % 24:02}:00" for hours in (3, 4))
        beast.reload(pause={"linger": "0s", "batch_hours": closed_now})
    if obstacle == "pause":
        beast.admin("pause").raise_for_status()
    wait_for_a_heartbeat_from(beast, athena)
    if obstacle == "lend":
        beast.admin("lend").raise_for_status()

    assert completed_lines(athena) == LINES
