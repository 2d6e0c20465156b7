"""Two real daemons with real routers. The client uses athena's."""

import json
from contextlib import nullcontext
from functools import partial

import pytest

from tests.rig.batches import hours_that_are_closed_now, requests, submit
from tests.rig.daemon import NEVER_CONTINUED, error_of, gpu, is_whole, presets, served_by
from tests.rig.fleet import KEY, started_hosts, state_of, two_hosts
from tests.rig.ports import free_port
from tests.rig.waiting import eventually, in_background, process_state, throughout

BACKGROUND = {"X-Llamasup-Priority": "background"}


@pytest.fixture
def fleet(make_daemon):
    return partial(started_hosts, make_daemon)


def test_athena_takes_over_from_a_killed_beast_and_gives_back(fleet):
    beast, athena = fleet(failover={"recover_after": "1h"})
    assert served_by(athena.chat("coder")) == "mi25/coder"
    assert error_of(athena.chat("coder32")) == (422, "standby_only")
    beast.kill()
    assert served_by(athena.chat("coder")) == served_by(athena.chat("coder32")) == "spare/coder32"
    assert error_of(athena.chat("other")) == (503, "no_target")
    beast.start()
    eventually(lambda: state_of("beast", athena) == "recovering")
    assert served_by(athena.chat("coder")) == "spare/coder32"
    athena.reload(failover={"recover_after": "1s"})
    eventually(lambda: state_of("beast", athena) == "up")
    assert served_by(athena.chat("coder")) == "mi25/coder"
    eventually(lambda: not athena.children())


@pytest.mark.slow
def test_a_slow_load_a_long_queue_and_a_400_never_wake_the_standby(fleet, load_gate):
    gate = load_gate()
    beast, athena = fleet(coder={"parallel": 1, **gate.options})
    queue = [in_background(athena.chat, "coder") for _ in range(12)]
    beast.wait_for_queue(12)
    throughout(lambda: state_of("beast", athena) == "up", 4)
    gate.open()
    assert {served_by(reply.result()) for reply in queue} == {"mi25/coder"}
    assert athena.chat("coder", prompt="word " * 3000).json()["error"]["type"] == "exceed_context_size_error"
    picture = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
    for mistake in [{"prompt": picture}, {"messages": [{"content": "no role"}]}] * 3:  # llama.cpp calls these a 500
        assert athena.chat("coder", **mistake).status_code >= 400
    assert served_by(athena.chat("coder")) == "mi25/coder"
    assert "spare/coder32" not in athena.log + beast.log


def test_waiting_requests_move_and_a_begun_stream_is_not_replayed(fleet):
    beast, athena = fleet(coder={"parallel": 1})
    with athena.stream("coder", headers=NEVER_CONTINUED) as lines:
        waiting = in_background(athena.chat, "coder", stream=True)
        beast.wait_for_queue(1)
        beast.kill()
        assert ['"error"' in line for line in lines].count(True) == 1
    assert is_whole(waiting.result())
    assert served_by(waiting.result()) == "spare/coder32"


def test_a_client_that_leaves_frees_its_place_on_the_other_host(fleet):
    beast, athena = fleet(coder={"parallel": 1})
    with athena.stream("coder"):
        with athena.unread_chat("coder"):
            beast.wait_for_queue(1)
        beast.wait_for_queue(0)
    eventually(lambda: beast.status()["running"] == 0)


@pytest.mark.slow
def test_a_peer_whose_queue_is_full_is_not_asked_again_and_again(fleet):
    pools = {"coder": {"use": ["mi25/coder", "rx/small"], "spill_after": "1s"}}
    beast, athena = fleet(coder={"parallel": 1}, pools=pools, limits={"queue": 1})
    with athena.stream("mi25/coder"), beast.unread_chat("mi25/coder"):
        beast.wait_for_queue(1)
        eventually(lambda: athena.model("mi25/coder")["slots"] == 1)
        reply = athena.chat("coder")
        assert served_by(reply) == "rx/small"
        assert len(athena.cli_json("explain", reply.headers["X-Request-Id"])["attempts"]) <= 3


def test_a_failed_load_takes_down_only_its_own_target(fleet, tmp_path):
    (tmp_path / "bad.gguf").write_bytes(b"GGUF, it says")
    beast, athena = fleet(coder={"model": tmp_path / "bad.gguf"})
    assert served_by(athena.chat("coder")) == "spare/coder32"
    failure = beast.model("mi25/coder")["last_failure"]
    assert failure
    eventually(lambda: athena.model("mi25/coder")["last_failure"] == failure)
    assert athena.model("mi25/other")["last_failure"] is None
    assert served_by(beast.chat("coder")) == "spare/coder32"
    assert served_by(athena.chat("other")) == "mi25/other"
    assert error_of(athena.chat("mi25/coder")) == (502, "load_failed")
    assert state_of("beast", athena) == "up"


@pytest.mark.slow
def test_background_work_waits_for_its_host_and_is_paused_by_that_hosts_rules(make_daemon):
    beast, athena = two_hosts(make_daemon)
    job = in_background(athena.start().chat, "overnight", 1500)
    assert athena.wait_for_queue(1)[0]["code"] == "host_down"
    beast.start()
    eventually(lambda: beast.model("xeon/big").get("running"))
    with athena.stream("mi25/coder"):
        assert process_state(beast.pid("xeon/big")) == "stopped"
        assert served_by(athena.chat("overnight", headers={"X-Llamasup-Priority": "interactive"})) == "xeon/big"
    assert served_by(job.result()) == "xeon/big"


@pytest.mark.slow
@pytest.mark.parametrize("model", ["mi25/other", "xeon/big"])
@pytest.mark.parametrize("by_hand", [True, False])
def test_a_pause_on_the_peer_does_not_use_up_a_batchs_window(fleet, model, by_hand):
    beast, athena = fleet()
    eventually(lambda: state_of("beast", athena) == "up")
    with nullcontext(beast.admin("pause").raise_for_status()) if by_hand else beast.stream("coder"):
        batch = submit(athena, requests(3, model))
        assert batch.wait_for_reason("peer_paused")["paused"]
        expires_at = batch.get()["expires_at"]
        eventually(lambda: batch.get()["expires_at"] > expires_at + 1)
        assert batch.done == 0
    beast.admin("resume").raise_for_status()
    assert batch.wait()["request_counts"]["completed"] == 3


def test_the_batch_hours_of_the_peer_do_not_use_up_a_batchs_window(fleet):
    beast, athena = fleet()
    beast.reload(pause={"batch_hours": hours_that_are_closed_now()})
    assert submit(athena, requests(3, "xeon/big")).wait_for_reason("peer_paused")["paused"]


def test_a_batch_for_a_model_that_the_peer_lacks_fails_at_once(fleet):
    _, athena = fleet()
    eventually(lambda: athena.server("mi25")["models"])
    (error,) = submit(athena, requests(3, "mi25/codr")).wait("failed", 20)["errors"]["data"]
    assert "Did you mean 'coder'" in error["message"]


def test_a_background_stream_outwaits_a_loan_of_its_peer_and_goes_on(fleet):
    beast, athena = fleet(drain_timeout="0s")
    with athena.stream("mi25/coder", 1500, headers=BACKGROUND) as lines:
        beast.admin("lend").raise_for_status()
        assert athena.wait_for_queue(1)[0]["code"] == "gpu_lent"
        beast.admin("reclaim").raise_for_status()
        assert list(lines)[-1] == "data: [DONE]"


def test_a_forwarded_request_does_not_queue_behind_one_that_waits_for_a_loan(fleet):
    beast, _ = fleet()
    beast.admin("lend").raise_for_status()
    waiting = in_background(beast.chat, "mi25/coder", headers=BACKGROUND)
    beast.wait_for_queue(1)
    forwarded = in_background(beast.chat, "coder", headers=BACKGROUND | {"X-Llamasup-Forward-To": "mi25/coder"})
    assert error_of(forwarded.result(20)) == (503, "gpu_lent")
    beast.admin("reclaim").raise_for_status()
    assert served_by(waiting.result()) == "mi25/coder"


@pytest.mark.slow
def test_a_request_that_finds_a_stopping_hosts_port_closed_cuts_no_running_answer(fleet):
    beast, athena = fleet(failover={"heartbeat": "8s"})
    eventually(lambda: athena.server("mi25")["models"] and state_of("beast", athena) == "up")
    with athena.stream("coder", 1500, headers=NEVER_CONTINUED) as lines:
        (child,) = beast.children()
        child.suspend()
        beast.process.terminate()
        eventually(lambda: "stopping, with 1 requests" in beast.log)
        assert served_by(athena.chat("coder")) == "spare/coder32"
        child.resume()
        assert list(lines)[-1] == "data: [DONE]"


@pytest.mark.slow
def test_a_host_that_is_stopping_finishes_its_streams_and_takes_no_more(fleet):
    beast, athena = fleet(failover={"heartbeat": "500ms"})
    with athena.stream("coder", 1500) as lines:
        (child,) = beast.children()
        child.suspend()
        beast.process.terminate()
        eventually(lambda: state_of("beast", athena) == "down")
        assert served_by(athena.chat("coder")) == "spare/coder32"
        child.resume()
        assert list(lines)[-1] == "data: [DONE]"


@pytest.mark.slow
def test_a_laptop_with_no_servers_starts_alone_and_then_lists_every_host(make_daemon):
    beast, athena = two_hosts(make_daemon)
    shared = {key: beast.config[key] for key in ("hosts", "servers", "pools", "failover")}
    laptop = make_daemon(host="laptop", key=KEY, llama_server="none", **shared).start()

    def listed():
        return [entry["id"] for entry in laptop.http.get("/v1/models").json()["data"]]

    assert listed() == ["coder", "complete", "overnight"]
    assert error_of(laptop.chat("coder")) == (503, "no_target")
    beast.start()
    athena.start()
    eventually(lambda: listed()[3:] == ["other", "mi25/coder", "big", "small", "coder32"])
    for body in ({}, {"model": ""}):
        assert served_by(laptop.http.post("/completion", json={"prompt": "a", "n_predict": 1, **body})) == "rx/small"
    assert not any(host["config_differs"] for host in laptop.status()["hosts"])
    beast.reload(pools={})
    eventually(lambda: "its config differs" in laptop.cli("status").stdout)


@pytest.mark.slow
def test_a_peer_with_another_key_is_down_and_says_why(fleet):
    beast, athena = fleet()
    (beast.folder / "keys").write_text("another\n")
    assert beast.cli("reload").returncode == 0
    assert served_by(athena.chat("coder")) == "spare/coder32"
    assert "refuses our key" in athena.status()["hosts"][0]["reason"]


def test_a_forwarded_request_is_never_routed_again_and_a_servers_port_never_fails_over(start, upstream):
    other = upstream()
    port = free_port()
    servers = {"gpu": gpu(presets(a={"model": "gone.gguf"}), port=port), "up": other.server()}
    daemon = start(servers=servers, pools={"a": {"use": ["gpu/a", "up/m"]}})
    assert error_of(daemon.chat("a", url=f"http://127.0.0.1:{port}")) == (502, "load_failed")
    assert error_of(daemon.chat("a", headers={"X-Llamasup-Forward-To": "gpu/a"})) == (502, "load_failed")
    assert error_of(daemon.chat("a", headers={"X-Llamasup-Forward-To": "up/m"})) == (404, "model_not_found")
    assert not other.seen
    assert served_by(daemon.chat("a")) == "up/m"


@pytest.mark.slow
def test_a_batch_for_another_host_outwaits_its_death(fleet, tmp_path):
    beast, athena = fleet()
    prompts = tmp_path / "prompts.txt"
    results = tmp_path / "results.jsonl"
    prompts.write_text("".join(f"Question {number}\n" for number in range(40)))
    options = ("--model", "overnight", "--max-tokens", 100, "--wait", "-o", results)
    submitted = in_background(athena.cli, "batch", "submit", prompts, *options)
    eventually(lambda: beast.model("xeon/big").get("running"))
    beast.kill()
    eventually(lambda: state_of("beast", athena) == "down")
    beast.start()
    assert submitted.result().returncode == 0
    assert [json.loads(line)["response"]["status_code"] for line in results.read_bytes().splitlines()] == [200] * 40


def test_a_peer_that_seems_ready_but_is_at_a_limit_refuses_at_once(make_daemon):
    pools = {"p": {"use": ["mi25/coder", "rx/small"], "spill_after": "1h"}}
    limits = {"body": "1MiB", "queued_bytes": "1MiB"}
    beast, athena = started_hosts(make_daemon, coder={"parallel": 4}, limits=limits, pools=pools)
    with beast.stream("mi25/coder", headers=BACKGROUND, padding="x" * 700_000):
        eventually(lambda: athena.model("mi25/coder")["state"] == "loaded")
        reply = in_background(athena.chat, "p", headers=BACKGROUND, padding="x" * 150_000)
        assert error_of(reply.result(20)) == (503, "queue_full")


def test_a_host_points_out_a_model_that_its_peer_lacks_or_still_has_out(fleet):
    beast, athena = fleet(failover={"recover_after": "0s"})
    beast.reload(pools={"coder": {"use": ["mi25/coder", "spare/coder23"]}})
    (finding,) = eventually(lambda: beast.http.get("/admin/explain", params={"name": "coder"}).json()["findings"])
    assert finding["code"] == "model_not_found"
    assert "Did you mean 'coder32'?" in finding["text"]

    beast.admin("maintenance", target="mi25/coder").raise_for_status()
    eventually(lambda: athena.model("mi25/coder")["in_maintenance"])
    advice = f"beast still has mi25/coder out. Undo that there, with --url {beast.url}"
    assert advice in athena.cli("maintenance", "mi25", "--undo").stdout
    assert athena.admin("maintenance", target="mi25/coder", on=False).json()["elsewhere"] == advice
    assert "elsewhere" not in athena.admin("maintenance", target="mi25/other", on=False).json()
