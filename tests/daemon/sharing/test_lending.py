"""`llamasup lend` and `llamasup reclaim`."""

import json
import signal
import subprocess
import sys

import psutil
import pytest

from tests.rig.batches import requests, submit
from tests.rig.daemon import LLAMASUP, NEVER_CONTINUED, cpu, error_of, gpu, is_whole, presets, served_by
from tests.rig.fleet import started_hosts
from tests.rig.program import program
from tests.rig.talk import Talk, server
from tests.rig.waiting import eventually, in_background, process_state, throughout

BACKGROUND = {"X-Llamasup-Priority": "background"}


def is_lent(daemon):
    return daemon.status()["loan"]["lent"]


@pytest.fixture
def borrow():
    """Starts `llamasup lend -- COMMAND`, and returns it and its command once that runs."""
    started = []

    def start(daemon):
        words = ["lend", "--config", daemon.config_file, "--", "sh", "-c", "echo $$; exec sleep 100"]
        lender = subprocess.Popen([*LLAMASUP, *words], stdout=subprocess.PIPE)
        command = psutil.Process(int(lender.stdout.readline()))
        started.append((lender, command))
        eventually(lambda: len(psutil.Process(lender.pid).children()) == 2)
        return lender, command

    yield start
    for lender, command in started:
        if command.is_running():
            command.kill()
        lender.communicate()


def test_a_command_has_the_card_to_itself_and_the_next_turn_reuses_its_prompt(start, borrow):
    paint = program(device="gpu", require_gpu=False, memory="10MiB", keep_loaded=["m"])
    daemon = start(servers=server() | {"paint": paint})
    talk = Talk(daemon).turn().turn()
    pid = eventually(lambda: daemon.pid("paint/m"))

    lender, command = borrow(daemon)
    daemon.assert_no_processes()
    throughout(lambda: not daemon.processes() and process_state(pid) == "gone", 0.3)
    refused = daemon.chat("a")
    assert error_of(refused) == (503, "gpu_lent")
    assert "lent to sh, for as long as that runs" in refused.text
    assert (daemon.server("gpu")["state"], daemon.admin("reload").status_code) == ("lent", 200)
    daemon.assert_no_processes()

    command.terminate()
    assert lender.wait(30) == 128 + signal.SIGTERM
    assert not is_lent(daemon)
    eventually(lambda: daemon.model("gpu/a")["state"] == daemon.model("paint/m")["state"] == "loaded")
    assert talk.turn().reused > 0.95
    assert " error " not in daemon.log


def test_meanwhile_pools_go_on_background_work_waits_and_others_are_told_the_time_left(start):
    servers = {"gpu": gpu(presets("a")), "cpu": cpu(presets("big"))}
    daemon = start(servers=servers, pools={"p": {"use": ["gpu/a", "cpu/big"]}}, pause={"linger": "0s"})
    assert daemon.cli("lend", "1h").stdout.startswith("The GPU is lent for another ")
    assert served_by(daemon.chat("p")) == served_by(daemon.chat("p", headers=BACKGROUND)) == "cpu/big"
    refused = daemon.chat("a")
    assert error_of(refused) == error_of(daemon.admin("load", model="a")) == (503, "gpu_lent")
    assert 3500 < int(refused.headers["Retry-After"]) <= 3600
    assert "llamasup_gpu_lent 1.0" in daemon.http.get("/metrics").text

    batch = submit(daemon, requests(2, "a", max_tokens=2))
    waiting = in_background(daemon.chat, "a", headers=BACKGROUND)
    assert {waiter["code"] for waiter in daemon.wait_for_queue(2)} == {"gpu_lent"}
    eventually(lambda: daemon.status()["batches"][0]["paused"])
    assert "The GPU is lent" in daemon.cli("status").stdout
    assert daemon.cli("reclaim").stdout == "The GPU is not lent.\n"
    assert served_by(waiting.result()) == "gpu/a"
    assert batch.wait()["request_counts"]["completed"] == 2


def test_running_answers_finish_or_wait_and_an_endless_one_is_cut_visibly(start):
    daemon = start(servers={"gpu": gpu(presets("a", "b"))}, drain_timeout="1s")
    with daemon.stream("a", headers=NEVER_CONTINUED) as endless:
        background = in_background(daemon.chat, "a", 1500, headers=BACKGROUND, stream=True)
        eventually(lambda: daemon.model("gpu/a")["running"] == 2)
        queued = in_background(daemon.chat, "b")
        daemon.wait_for_queue(1)
        lending = in_background(daemon.admin, "lend")
        assert error_of(queued.result()) == (503, "gpu_lent")
        assert "gpu_lent" in list(endless)[-1]
    assert lending.result().json()["memory_is_free"]
    daemon.assert_no_processes()
    assert not background.done()
    daemon.admin("reclaim")
    assert is_whole(background.result())
    assert daemon.status()["breakers"] == {}


def test_a_model_that_drains_for_a_loan_shows_the_time_that_is_left_now(start):
    daemon = start(servers={"gpu": gpu(presets("a"))})
    with daemon.stream("a", headers=NEVER_CONTINUED):
        lending = in_background(daemon.admin, "lend", duration="50s")
        at_first = eventually(lambda: daemon.model("gpu/a").get("draining"))
        eventually(lambda: daemon.model("gpu/a")["draining"] != at_first)
        assert daemon.model("gpu/a")["draining"].startswith("the GPU is lent for another 4")
    lending.result().raise_for_status()


def test_a_request_that_a_loan_cuts_off_is_told_the_time_that_is_left_by_then(start):
    daemon = start(servers={"tts": program(device="gpu", require_gpu=False, memory="10MiB")}, drain_timeout="1s")
    cut = in_background(daemon.http.post, "/v1/audio/speech", json={"model": "m", "input": "60"})
    eventually(lambda: daemon.model("tts/m").get("running"))
    daemon.admin("lend", duration="60s").raise_for_status()
    assert error_of(cut.result()) == (503, "gpu_lent")
    assert 30 < int(cut.result().headers["Retry-After"]) < 60


def test_a_loan_outlasts_a_restart_and_ends_on_time(start):
    daemon = start(servers={"gpu": gpu(presets("a", "b", "small"), keep_loaded=["small"])})
    served_by(daemon.chat("b"))
    daemon.admin("lend").raise_for_status()
    daemon.kill()
    assert "until `llamasup reclaim`" in daemon.start().chat("a").text
    daemon.assert_no_processes()
    assert 3500 < daemon.admin("lend", duration="1h").json()["seconds_left"] <= 3600
    daemon.admin("lend", duration="300ms").raise_for_status()
    eventually(lambda: daemon.model("gpu/b")["state"] == daemon.model("gpu/small")["state"] == "loaded")
    daemon.stop()
    assert not is_lent(daemon.start())


def test_a_commands_loan_lasts_as_long_as_the_command_whoever_else_dies(start, borrow):
    daemon = start(servers={"gpu": gpu(presets("a"))}, key="secret")
    first, first_command = borrow(daemon)
    second, _ = borrow(daemon)
    first.kill()
    daemon.kill()
    assert daemon.start().status()["loan"]["commands"] == ["sh", "sh"]
    second.terminate()
    assert second.wait(30) == 128 + signal.SIGTERM
    assert daemon.status()["loan"]["commands"] == ["sh"]
    first_command.kill()
    eventually(lambda: not is_lent(daemon), 10)
    assert served_by(daemon.chat("a")) == "gpu/a"


@pytest.mark.slow
def test_a_loan_is_kept_by_renewing_and_lapses_without(start, borrow):
    daemon = start(servers={"gpu": gpu(presets("a"))})
    borrow(daemon)
    daemon.admin("lend", command="vanished").raise_for_status()
    eventually(lambda: daemon.status()["loan"]["commands"] == ["sh"])


def test_lend_passes_on_the_exit_status_and_refuses_what_it_cannot_do(start):
    daemon = start(servers={"gpu": gpu(presets("a"))})

    def lend(*words):
        command = [*LLAMASUP, "lend", "--config", daemon.config_file, *words]
        return subprocess.run(command, capture_output=True, text=True, input="typed", timeout=60)

    served_by(daemon.chat("a"))
    pid = daemon.pid("gpu/a")
    assert [lend(*words).returncode for words in (["--", "no-such-game"], ["sleep"], ["1h", "--", "true"])] == [
        127,
        2,
        2,
    ]
    assert daemon.pid("gpu/a") == pid
    result = lend("--", sys.executable, "-c", "import sys; print(input(), sys.argv[1:]); sys.exit(7)", "--", "--json")
    assert (result.returncode, result.stdout, is_lent(daemon)) == (7, "typed ['--', '--json']\n", False)
    daemon.reload(servers={"gpu": cpu(presets("a"))})
    assert "no GPU server" in json.loads(lend("--json").stdout)["error"]


def test_lend_returns_only_once_the_driver_has_given_the_memory_back(start, vulkan, card):
    daemon = start(servers={"gpu": vulkan(presets(a={"no-warmup": "true"}))}, env=card.env)
    daemon.admin("load", model="a").raise_for_status()
    card.hold(daemon.pid("gpu/a"), 900)
    card.set(used_mib=1100)
    lending = in_background(daemon.admin, "lend")
    eventually(lambda: not daemon.processes())
    throughout(lambda: not lending.done(), 0.5)
    card.set(used_mib=200)
    assert lending.result().json()["memory_is_free"]


def test_lend_does_not_wait_for_memory_that_was_only_declared(start, card):
    box = program(device="gpu", memory="900MiB", stop_command=["true"])
    daemon = start(servers={"box": box}, llama_server="/nonexistent/llama-server", env=card.env)
    daemon.admin("load", model="m").raise_for_status()
    card.set(used_mib=500)  # all of it the desktop's, so none comes back
    assert daemon.admin("lend").json()["memory_is_free"]


def test_a_standby_serves_while_its_hosts_gpu_is_lent(make_daemon):
    beast, athena = started_hosts(make_daemon)
    for daemon in (beast, athena):
        eventually(lambda daemon=daemon: served_by(daemon.chat("coder")) == "mi25/coder")
    beast.admin("lend", duration="1h").raise_for_status()
    assert served_by(athena.chat("coder")) == served_by(beast.chat("coder")) == "spare/coder32"
    assert error_of(athena.chat("mi25/coder")) == (503, "gpu_lent")
    waiting = in_background(athena.chat, "mi25/coder", headers=BACKGROUND)
    assert athena.wait_for_queue(1)[0]["code"] == "gpu_lent"
    eventually(lambda: athena.server("mi25")["state"] == "lent")
    beast.admin("reclaim")
    assert served_by(waiting.result()) == "mi25/coder"


@pytest.mark.slow
def test_a_loan_pauses_a_batch_that_had_trouble_just_before(start, tmp_path):
    (tmp_path / "bad.gguf").write_bytes(b"GGUF, it says")
    daemon = start(servers={"gpu": gpu(presets(bad={"model": tmp_path / "bad.gguf"}))})
    batch = submit(daemon, requests(3, "bad"))
    batch.wait_for_reason("load_failed")
    daemon.admin("lend").raise_for_status()
    eventually(lambda: daemon.status()["waiting"])
    throughout(lambda: (batch.summary["code"], batch.summary["paused"]) == ("gpu_lent", True), 2)


def test_a_second_loan_right_after_the_first_still_brings_the_model_back(start):
    daemon = start(servers={"gpu": gpu(presets("a", "kept"), keep_loaded=["kept"], vram_wait="0s")})
    served_by(daemon.chat("a"))
    for action in ("lend", "reclaim", "lend", "reclaim"):
        daemon.admin(action).raise_for_status()
    eventually(lambda: daemon.model("gpu/a")["state"] == "loaded")


def test_a_server_that_replaced_a_draining_namesake_keeps_its_name_in_what_is_stored(start):
    daemon = start(servers={"x": cpu(presets("m"))})
    with daemon.stream("m"):
        daemon.reload(servers={"x": program(device="gpu", require_gpu=False, memory="10MiB")})
        daemon.admin("load", model="x/m").raise_for_status()
    eventually(lambda: "x/m: unloaded" in daemon.log)
    daemon.admin("lend").raise_for_status()
    assert json.loads((daemon.state / "loan.json").read_text())["was_loaded"] == ["x/m"]
    assert list(json.loads((daemon.state / "swap_costs.json").read_text())["models"]) == ["x/m"]
    daemon.admin("reclaim").raise_for_status()
    eventually(lambda: daemon.model("x/m")["state"] == "loaded")


def test_status_still_says_what_is_wrong_with_a_model_during_a_loan(start, tmp_path):
    (tmp_path / "bad.gguf").write_bytes(b"GGUF, it says")
    models = presets("fine", bad={"model": tmp_path / "bad.gguf"}, gone={"model": tmp_path / "gone.gguf"})
    daemon = start(servers={"gpu": gpu(models)})
    assert error_of(daemon.chat("bad")) == (502, "load_failed")
    daemon.admin("lend").raise_for_status()
    said = " ".join(daemon.cli("status").stdout.split())
    assert "gpu/bad failed to load" in said
    assert "does not exist" in said
    assert "Not loaded on gpu (1): fine" in said


def test_a_loan_waits_for_a_model_that_still_drains_on_the_card_after_its_server_moved_to_the_cpu(start):
    daemon = start(servers={"one": gpu(presets("a"))}, drain_timeout="500ms", pause={"linger": "0s"})
    with daemon.stream("a", headers=NEVER_CONTINUED):
        old_child = daemon.pid("one/a")
        daemon.reload(servers={"one": cpu(presets("a"))})
        assert daemon.admin("lend").json()["memory_is_free"]
        assert process_state(old_child) == "gone"
    assert served_by(daemon.chat("a")) == "one/a"


@pytest.mark.parametrize("answer_seconds", [None, "1"], ids=["idle", "answering"])
def test_a_loan_waits_for_the_slow_stop_of_a_server_that_a_reload_took_out(start, answer_seconds):
    paint = program(device="gpu", require_gpu=False, memory="10MiB", stop_command=["sleep", "1"])
    others = {"gpu": gpu(presets("a"))}
    daemon = start(servers=others | {"paint": paint})
    daemon.admin("load", model="paint/m").raise_for_status()
    pid = daemon.pid("paint/m")
    if answer_seconds:
        in_background(daemon.http.post, "/v1/audio/speech", json={"model": "m", "input": answer_seconds})
        eventually(lambda: daemon.model("paint/m")["running"])
    daemon.reload(servers=others)
    assert daemon.admin("lend").json()["memory_is_free"]
    assert process_state(pid) == "gone"
