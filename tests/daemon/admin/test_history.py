"""What is kept of requests, and how running ones are followed and cancelled."""

import json
import sqlite3
from collections import Counter
from contextlib import closing

import pytest

from tests.rig.daemon import ENDLESS, error_of, gpu, presets
from tests.rig.waiting import eventually, in_background

SECRET = "the launch code is tangerine"


def stored_ids(daemon):
    """Reads the file itself, since asking the daemon would make it write."""
    with closing(sqlite3.connect(daemon.state / "history.sqlite")) as database:
        return {f"req_{raw.hex()}" for (raw,) in database.execute("SELECT id FROM requests")}


def test_history_and_usage_match_what_the_clients_counted_across_a_crash(make_daemon, upstream):
    paid = upstream().server(price={"input": 2, "output": 10})
    daemon = make_daemon(key="mine", servers={"gpu": gpu(presets("a", "b")), "paid": paid})
    daemon.configure(pools={"cloud": {"use": "paid/m"}})
    (daemon.folder / "keys").write_text("mine\nhers ada\n")
    clients = {"ada": {"Authorization": "Bearer hers"}, "aider": {"User-Agent": "aider/0.86 (linux)"}}
    counted = {name: Counter() for name in clients}
    ids = []

    def traffic():
        for tokens, model in enumerate(["a", "cloud", "nothing", "b"], 3):
            for name, headers in clients.items():
                answer = daemon.chat(model, tokens, headers=headers, prompt=SECRET)
                usage = answer.json().get("usage", {})
                counted[name].update(requests=1, failed=int(answer.is_error))
                counted[name].update(input_tokens=usage.get("prompt_tokens", 0))
                counted[name].update(output_tokens=usage.get("completion_tokens", 0))
                ids.append(answer.headers["X-Request-Id"])

    daemon.start()
    traffic()
    eventually(lambda: stored_ids(daemon) == set(ids))
    daemon.kill()
    daemon.start()
    traffic()
    daemon.stop()
    daemon.start()

    rows = {row["name"]: row for row in daemon.cli_json("usage")["rows"]}
    assert {name: {key: rows[name][key] for key in counted[name]} for name in rows} == counted
    assert (rows["ada"]["cost"], rows["ada"]["gpu_seconds"] > 0) == (pytest.approx(2 * 16e-6), True)
    by_model = daemon.http.get("/admin/usage?by=model").json()["rows"]
    assert {row["name"]: row["requests"] for row in by_model} == {"gpu/a": 4, "gpu/b": 4, "paid/m": 4, "": 4}

    history = daemon.cli_json("history")
    assert [each["id"] for each in history["requests"]] == ids
    assert sum("without a stop" in event["text"] for event in history["events"]) == 1
    failed = daemon.http.get("/admin/history?failed=1").json()["requests"]
    assert [daemon.log.count(each["id"]) for each in failed] == [1] * 4
    assert "gpu/a" in daemon.cli("explain", ids[0]).stdout
    assert ("aider" in daemon.cli("history").stdout, "aider (program)" in daemon.cli("usage").stdout) == (True, True)
    assert not any(b"tangerine" in path.read_bytes() for path in daemon.state.glob("history*"))


def test_a_damaged_file_is_set_aside(make_daemon, upstream):
    daemon = make_daemon(servers={"up": upstream().server()})
    daemon.state.mkdir()
    (daemon.state / "history.sqlite").write_bytes(b"not a database" * 1000)
    assert daemon.start().chat("up/m").is_success
    assert len(daemon.http.get("/admin/history").json()["requests"]) == 1
    assert (daemon.state / "history.damaged").read_bytes().startswith(b"not a database")


def test_status_shows_progress_and_cancel_ends_a_request_with_an_error(start):
    daemon = start(servers={"gpu": gpu(presets(a={"parallel": 1}))})
    plain = in_background(daemon.chat, "a", ENDLESS)
    [running] = eventually(lambda: [each for each in daemon.status()["requests"] if each["tokens"]])
    assert (running["target"], running["prompt_read"] > 0) == ("gpu/a", True)
    eventually(lambda: daemon.status()["requests"][0]["tokens"] > running["tokens"])
    assert running["id"] in daemon.cli("status").stdout

    waiting = in_background(daemon.chat, "a")
    [waiter] = daemon.wait_for_queue(1)
    daemon.admin("cancel", id=waiter["id"]).raise_for_status()
    assert daemon.cli("cancel", running["id"]).returncode == 0
    assert [error_of(each.result()) for each in (waiting, plain)] == [(409, "request_cancelled")] * 2
    assert error_of(daemon.admin("cancel", id=running["id"])) == (404, "not_found")

    with daemon.stream("a") as lines:
        daemon.admin("cancel", id=daemon.status()["requests"][0]["id"]).raise_for_status()
        errors = [json.loads(line.removeprefix("data: ")) for line in lines if '"error"' in line]
    assert [each["error"]["code"] for each in errors] == ["request_cancelled"]
    assert daemon.chat("a").is_success
    assert daemon.loads() == 1
