import json
import os
import pty
import re
import shlex
import subprocess
import threading

import pytest

from llamasup.cli import batch_transfer
from llamasup.errors import LlamasupError
from tests.rig import quick
from tests.rig.batches import answer_in, by_prompt, echo, ids_of, jsonl, request, requests, submit
from tests.rig.daemon import LLAMASUP, run_cli
from tests.rig.upstream import hold_until, refuse, stay_silent
from tests.rig.waiting import eventually, in_background

RESULTS = "line-1\tone\nline-2\ttwo\n"


@pytest.fixture
def submitting(tmp_path):
    """The words of a command that submits the prompts `one` and `two`, and wants their results as text."""
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("one\ntwo\n")
    return ["batch", "submit", prompts, "--model", "up/m", "--text"]


def command(daemon, *words):
    return [*LLAMASUP, *words, "--config", daemon.config_file]


def test_submit_waits_through_a_restart_and_writes_the_results_in_order(start, upstream, tmp_path):
    up = upstream(by_prompt({"one": hold_until(go := threading.Event(), echo), "bad": refuse(400, "no good")}))
    daemon = start(servers={"up": up.server()})
    prompts = tmp_path / "prompts.txt"
    out = tmp_path / "out.jsonl"
    prompts.write_text("one\ntwo\n\nbad\n")
    running = in_background(daemon.cli, "batch", "submit", prompts, "--model", "up/m", "-o", out)
    eventually(lambda: any(batch["completed"] and batch["failed"] for batch in daemon.status()["batches"]))
    daemon.stop()
    go.set()
    daemon.start()
    result = running.result(60)
    assert (result.returncode, "completed: 3/3, 1 failed" in result.stdout) == (1, True), result.stderr
    records = [json.loads(line) for line in out.read_text().splitlines()]
    assert ids_of(records) == ["line-1", "line-2", "line-4"]
    assert list(map(answer_in, records[:2])) == ["one", "two"]


def test_submit_names_the_bad_lines_and_leaves_nothing_behind(daemon, tmp_path):
    path = tmp_path / "bad.jsonl"
    out = tmp_path / "out.jsonl"
    path.write_bytes(jsonl(requests(1)) + b"\n{oops\n" + jsonl(requests(1)))
    out.write_text("earlier results")
    result = daemon.cli("batch", "submit", path, "-o", out)
    assert result.returncode == 1
    assert [line.partition(": ")[0] for line in result.stderr.splitlines()] == [f"{path}:3", f"{path}:4"]
    assert (out.read_text(), set(tmp_path.iterdir())) == ("earlier results", {path, out})
    assert "bad.jsonl" not in daemon.http.get("/v1/files").text


def test_a_linked_output_changes_only_on_success_and_keeps_its_mode_and_owner(daemon, submitting, tmp_path):
    target = tmp_path / "monday.txt"
    target.write_text("earlier results")
    target.chmod(0o640)
    owner = (1234, 1235) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(target, *owner)
    link = tmp_path / "latest.txt"
    link.symlink_to(target.name)
    assert daemon.cli("batch", "submit", tmp_path / "typo.txt", "-o", link).returncode == 1
    assert target.read_text() == "earlier results"
    for out in (link, target):
        assert quick.run(daemon, *submitting, "-o", out).exit_code == 0
        stat = target.stat()
        assert (stat.st_mode & 0o777, stat.st_uid, stat.st_gid) == (0o640, *owner)
        assert (link.is_symlink(), target.read_text()) == (True, RESULTS)


def test_results_sent_to_stdout_are_all_that_is_added_to_it(daemon, submitting, tmp_path):
    out = tmp_path / "all.txt"
    out.write_text("earlier results\n")
    with out.open("a") as file:
        words = command(daemon, *submitting, "-o", "/dev/stdout")
        result = subprocess.run(words, stdout=file, stderr=subprocess.PIPE, text=True, timeout=60)
        words = command(daemon, "batch", "submit", tmp_path / "missing.txt", "--json", "-o", "/dev/stdout")
        failed = subprocess.run(words, stdout=file, stderr=subprocess.PIPE, text=True, timeout=60)
    assert out.read_text() == "earlier results\n" + RESULTS
    assert "missing.txt" in failed.stderr
    assert "completed: 2/2" in result.stderr


@pytest.mark.parametrize(("open_ends", "unbuffered"), [(pty.openpty, ""), (pty.openpty, "1"), (os.pipe, "")])
def test_submit_writes_the_results_after_its_reader_has_gone(daemon, up, submitting, tmp_path, open_ends, unbuffered):
    up.behaviour = hold_until(go := threading.Event(), echo)
    out = tmp_path / "out.txt"
    ours, theirs = open_ends()
    words = command(daemon, *submitting, "-o", out)
    env = os.environ | {"TERM": "xterm", "PYTHONUNBUFFERED": unbuffered}
    with subprocess.Popen(words, stdout=theirs, stderr=theirs, env=env, start_new_session=True) as process:
        os.close(theirs)
        shown = b""
        while b"0/2" not in shown:
            piece = os.read(ours, 4096)
            assert piece, shown
            shown += piece
        os.close(ours)
        go.set()
    assert (process.returncode, out.read_text()) == (0, RESULTS)


def before_next_poll(monkeypatch, action):
    """Has `action` happen before a command's next poll. The first poll of `submit` is for the batch's validation."""
    fetch_batch = batch_transfer.fetch_batch

    def act_and_fetch(*args):
        monkeypatch.setattr(batch_transfer, "fetch_batch", fetch_batch)
        action()
        return fetch_batch(*args)

    monkeypatch.setattr(batch_transfer, "fetch_batch", act_and_fetch)


def test_submit_outlasts_a_restart_in_validation_and_names_a_batch_it_loses(start, upstream, submitting, monkeypatch):
    daemon = start(key="k" * 24, servers={"up": upstream(echo).server()})
    out = daemon.folder / "out.txt"

    def restart():
        daemon.stop()
        daemon.start()

    monkeypatch.setattr(batch_transfer, "OUTAGE_SECONDS", 20)
    before_next_poll(monkeypatch, restart)
    result = quick.run(daemon, *submitting, "-o", out)
    assert out.read_text() == RESULTS
    assert f"{daemon.status()['batches'][0]['id']}: waiting: " in result.stderr
    monkeypatch.setattr(batch_transfer, "OUTAGE_SECONDS", 0)
    before_next_poll(monkeypatch, daemon.stop)
    with pytest.raises(LlamasupError, match=r"no answer .* `llamasup batch show batch_\w+ --wait"):
        quick.run(daemon, *submitting, "-o", out)


def test_the_commands_suggested_after_ctrl_c_finish_the_job(daemon, submitting, tmp_path, monkeypatch):
    def press_ctrl_c():
        raise KeyboardInterrupt

    out = tmp_path / "my results.txt"
    before_next_poll(monkeypatch, press_ctrl_c)
    with pytest.raises(LlamasupError, match="goes on") as interruption:
        quick.run(daemon, *submitting, "-o", out)
    for suggestion in re.findall("`llamasup (.*?)`", str(interruption.value)):
        assert run_cli(*shlex.split(suggestion)).returncode == 0
    assert out.read_text() == RESULTS


def test_a_failure_to_write_the_results_names_the_batch(daemon, submitting):
    with pytest.raises(LlamasupError, match=r"No space left on device\. .*`llamasup batch results batch_"):
        quick.run(daemon, *submitting, "-o", "/dev/full")


@pytest.mark.slow
def test_a_running_batch_can_be_seen_read_cancelled_and_deleted(daemon, up):
    up.behaviour = by_prompt({"slow": stay_silent})
    batch = submit(daemon, [request("a\x1b[2J"), request("slow"), request("b\nc\xa0d")], metadata={"note": "\x1b[31m"})
    eventually(lambda: batch.done == 2)
    daemon.admin("pause")
    for words in (["status"], ["batch", "list"], ["batch", "show", batch.id]):
        shown = quick.run(daemon, *words).stdout
        assert all(part in shown for part in (batch.id, "2/3", " left; paused: paused by hand")), shown
        assert "\x1b" not in shown
    so_far = quick.run(daemon, "batch", "results", batch.id, "--text")
    assert (so_far.stdout, "2 of 3" in so_far.stderr) == ("a\\x1b[2J\ta\\x1b[2J\nb\\nc\xa0d\tb\\nc\xa0d\n", True)
    assert quick.as_json(daemon, "batch", "cancel", batch.id)["status"] == "cancelled"
    assert quick.as_json(daemon, "batch", "results", batch.id) == batch.outputs()
    assert len(quick.as_json(daemon, "batch", "delete", batch.id)["deleted"]) == 2
    assert "no file" in daemon.cli_json("batch", "results", batch.id)["error"]
