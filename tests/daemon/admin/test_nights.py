"""`batch_hours`, and hosts that sleep."""

import socket
import time

import pytest

from tests.rig import batches
from tests.rig.daemon import ENDLESS, cpu, error_of, presets, served_by
from tests.rig.fleet import state_of, two_hosts
from tests.rig.waiting import eventually

MAC = "aa:bb:cc:00:11:22"
MAGIC_PACKET = b"\xff" * 6 + bytes.fromhex(MAC.replace(":", "")) * 16


def zone_in_which_it_is(hour, minute, second):
    """Returns a value of TZ whose clocks now show this time."""
    behind = int(time.time() - (hour * 3600 + minute * 60 + second)) % 86400
    return f"ZZZ{behind // 3600}:{behind // 60 % 60:02}:{behind % 60:02}"


def test_batch_lines_wait_for_their_hours_and_other_background_requests_do_not(start):
    pause = {"batch_hours": "23:00-06:00"}
    daemon = start(servers={"cpu": cpu(presets("a"))}, pause=pause, env={"TZ": zone_in_which_it_is(12, 0, 0)})
    batch = batches.submit(daemon, batches.requests(3, "a"))
    assert "23:00-06:00" in batch.wait_for_reason("batch_hours")["reason"]
    expires_at = batch.get()["expires_at"]
    assert served_by(daemon.chat("a", headers={"X-Llamasup-Priority": "background"})) == "cpu/a"
    eventually(lambda: batch.get()["expires_at"] > expires_at)
    assert batch.done == 0

    daemon.stop()
    daemon.env["TZ"] = zone_in_which_it_is(22, 59, 54)
    daemon.start()
    assert batch.wait()["request_counts"]["completed"] == 3


def test_a_timed_pause_does_not_end_a_standing_one(start):
    daemon = start(servers={"cpu": cpu(presets("a"))})
    standing = daemon.admin("pause").json()
    assert daemon.admin("pause", duration="1s").json() == standing


@pytest.fixture
def lan():
    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.settimeout(30)
        yield listener


def test_a_sleeping_host_is_woken_while_the_standby_answers_and_its_models_stay_known(make_daemon, lan):
    beast, athena = two_hosts(make_daemon)
    wake = {"mac": MAC, "to": f"127.0.0.1:{lan.getsockname()[1]}"}
    for daemon in (beast, athena):
        daemon.configure(hosts={"beast": {"url": beast.url, "wake": wake}, "athena": athena.url})
        daemon.start()
    eventually(lambda: state_of("beast", athena) == "up" and (athena.state / "peers.json").exists())
    beast.stop()
    athena.stop()
    athena.start()
    eventually(lambda: state_of("beast", athena) == "down")
    assert served_by(athena.chat("complete")) == "rx/small"
    lan.setblocking(False)
    with pytest.raises(BlockingIOError):
        lan.recv(200)

    began = time.monotonic()
    assert [served_by(athena.chat("coder")) for _ in range(20)] == ["spare/coder32"] * 20
    assert error_of(athena.chat("other")) == (503, "no_target")
    assert "other" in [entry["id"] for entry in athena.http.get("/v1/models").json()["data"]]
    packets = packets_on(lan)
    assert set(packets) == {MAGIC_PACKET}
    assert len(packets) <= 1 + (time.monotonic() - began) / 10

    eventually(lambda: athena.cli_json("wake", "beast")["sent"])
    assert packets_on(lan) == [MAGIC_PACKET]
    assert "has no `wake`" in athena.cli("wake", "athena").stderr


@pytest.mark.slow
def test_lines_that_wait_for_the_night_neither_delay_a_hosts_stop_nor_wake_it(make_daemon, lan):
    beast, athena = two_hosts(make_daemon, drain_timeout="10m")
    wake = {"mac": MAC, "to": f"127.0.0.1:{lan.getsockname()[1]}"}
    for daemon in (beast, athena):
        daemon.configure(hosts={"beast": {"url": beast.url, "wake": wake}, "athena": athena.url})
        daemon.env["TZ"] = zone_in_which_it_is(12, 0, 0)
        daemon.start()
    batch = batches.submit(athena, batches.requests(3, "overnight", tokens=ENDLESS))
    eventually(lambda: beast.model("xeon/big").get("running") == 3)
    for daemon in (athena, beast):
        daemon.reload(pause={"batch_hours": "23:00-06:00"})
    beast.wait_for_queue(3)
    assert beast.stop() == 0
    eventually(lambda: [each["code"] for each in athena.status()["queue"]] == ["host_down"] * 3)
    lan.setblocking(False)
    with pytest.raises(BlockingIOError):
        lan.recv(200)
    assert batch.done == 0

    athena.reload(pause={})
    assert set(packets_on(lan)) == {MAGIC_PACKET}


def packets_on(listener):
    """Waits for one packet, and returns it with all the others that have come."""
    listener.settimeout(30)
    packets = [listener.recv(200)]
    listener.setblocking(False)
    while True:
        try:
            packets.append(listener.recv(200))
        except BlockingIOError:
            return packets
