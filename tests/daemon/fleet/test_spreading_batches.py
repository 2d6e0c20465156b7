"""A batch whose pool has equal targets, one of which takes no batch lines for now."""

import re

import pytest

from tests.rig.batches import echo, hours_that_are_closed_now, requests, submit
from tests.rig.daemon import cpu, gpu, presets
from tests.rig.fleet import started_hosts, state_of
from tests.rig.waiting import eventually

LINES = 40


def hosts_with_a_pool_of(make_daemon, *targets, **changes):
    beast, athena = started_hosts(make_daemon, pools={"any": {"use": [list(targets)]}}, **changes)
    eventually(lambda: state_of("beast", athena) == state_of("athena", beast) == "up")
    return beast, athena


def wait_for_a_heartbeat_from(beast, athena):
    """A model's state travels in the same heartbeat as all that has changed on its host before."""
    beast.chat("mi25/coder")
    eventually(lambda: athena.model("mi25/coder")["state"] == "loaded")


def completed_lines(daemon):
    return submit(daemon, requests(LINES, "any")).wait()["request_counts"]["completed"]


def why_batches_avoid(daemon):
    targets = daemon.http.get("/admin/explain", params={"name": "any"}).json()["targets"]
    return {each["target"]: each["avoided_by_batches"] for each in targets if each["avoided_by_batches"]}


def test_a_batch_avoids_its_own_hosts_cpu_during_a_session(make_daemon):
    beast, _ = hosts_with_a_pool_of(make_daemon, "xeon/big", "rx/small")
    with beast.stream("mi25/coder"):
        assert completed_lines(beast) == LINES
        assert beast.model("xeon/big")["state"] == "unloaded"
        assert list(why_batches_avoid(beast)) == ["xeon/big"]
    eventually(lambda: not why_batches_avoid(beast))


def test_explain_says_why_batches_avoid_a_card_until_its_equal_is_out_too(start, upstream):
    servers = {"gpu": gpu(presets("coder", "other")), "up": upstream(echo).server()}
    daemon = start(servers=servers, pools={"any": {"use": [["gpu/other", "up/m"]]}}, pause={"linger": "1h"})
    daemon.chat("gpu/coder")
    assert why_batches_avoid(daemon) == {"gpu/other": "a model in its way is in interactive use"}
    assert re.search(r"BATCHES AVOID +WHY\s+gpu/other +a model in its way", daemon.cli("explain", "any").stdout)

    daemon.admin("maintenance", target="up/m", on=True).raise_for_status()

    assert why_batches_avoid(daemon) == {}


@pytest.mark.slow
@pytest.mark.parametrize("obstacle", ["pause", "batch_hours", "lend"])
def test_a_batch_avoids_a_peer_that_takes_no_lines(make_daemon, obstacle):
    beast, athena = hosts_with_a_pool_of(make_daemon, "mi25/coder", "rx/small")
    if obstacle == "batch_hours":
        beast.reload(pause={"linger": "0s", "batch_hours": hours_that_are_closed_now()})
    if obstacle == "pause":
        beast.admin("pause").raise_for_status()
    wait_for_a_heartbeat_from(beast, athena)
    if obstacle == "lend":
        beast.admin("lend").raise_for_status()

    assert completed_lines(athena) == LINES


def test_lines_leave_a_load_that_a_session_has_frozen(start, upstream, load_gate):
    gate = load_gate()
    servers = {"gpu": gpu(presets("coder")), "cpu": cpu(presets(big=gate.options)), "up": upstream(echo).server()}
    daemon = start(servers=servers, pools={"any": {"use": [["cpu/big", "up/m"]]}}, pause={"linger": "1h"})
    batch = submit(daemon, requests(LINES, "any"))
    eventually(daemon.children)

    daemon.chat("gpu/coder")

    assert batch.wait()["request_counts"]["completed"] == LINES


@pytest.mark.slow
def test_a_line_that_is_dealt_again_during_a_peers_slow_load_starts_no_second_load(make_daemon, load_gate):
    gate = load_gate()
    servers = {"slow": cpu(presets(big=gate.options), host="beast"), "quick": cpu(presets("big"), host="athena")}
    beast, athena = hosts_with_a_pool_of(make_daemon, "slow/big", "quick/big", servers=servers)
    batch = submit(athena, requests(1, "any"))
    eventually(lambda: len(beast.cli_json("history")["requests"]) >= 3 or batch.done)

    gate.open()

    assert batch.wait()["request_counts"]["completed"] == 1
    assert (beast.loads(), athena.loads()) == (1, 0)


@pytest.mark.slow
def test_a_batchs_window_stands_still_while_its_targets_keep_it_out_for_different_reasons(make_daemon):
    beast, athena = hosts_with_a_pool_of(make_daemon, "mi25/other", "rx/small", pause={"linger": "1h"})
    athena.admin("pause").raise_for_status()
    beast.chat("mi25/coder")
    batch = submit(beast, requests(LINES, "any"))
    eventually(lambda: beast.status()["queue"] and athena.status()["queue"])

    expires_at = batch.get()["expires_at"]
    eventually(lambda: batch.get()["expires_at"] > expires_at + 2)

    assert batch.done == 0
