"""What is kept of requests, and how running ones are followed and cancelled.

tests/system/install compares the history with what clients counted, across a crash.
"""

import json
import sqlite3
from contextlib import closing
from functools import partial

import openai
import pytest

from tests.rig import quick
from tests.rig.daemon import ENDLESS, cpu, error_of, gpu, presets
from tests.rig.parts import CURRENT, usual_build
from tests.rig.waiting import eventually, in_background

SECRET = "the launch code is tangerine"


def test_history_and_usage_tell_clients_models_and_costs_after_a_restart_and_keep_no_prompt(make_daemon, upstream):
    paid = upstream().server(price={"input": 2, "output": 10})
    daemon = make_daemon(key="mine", servers={"gpu": gpu(presets("a", "b")), "paid": paid})
    daemon.configure(pools={"cloud": {"use": "paid/m"}})
    (daemon.folder / "keys").write_text("mine\nhers ada\n")
    clients = {"ada": {"Authorization": "Bearer hers"}, "aider": {"User-Agent": "aider/0.86 (linux)"}}
    daemon.start()
    answers = [
        daemon.chat(model, headers=headers, prompt=SECRET)
        for model in ("a", "cloud", "nothing", "b")
        for headers in clients.values()
    ]
    ids = [answer.headers["X-Request-Id"] for answer in answers]
    daemon.stop()
    daemon.start()

    rows = {row["name"]: row for row in quick.as_json(daemon, "usage")["rows"]}
    assert {name: (row["requests"], row["failed"]) for name, row in rows.items()} == {"ada": (4, 1), "aider": (4, 1)}
    assert (rows["ada"]["cost"], rows["ada"]["gpu_seconds"] > 0) == (pytest.approx(16e-6), True)
    by_model = daemon.http.get("/admin/usage?by=model").json()["rows"]
    assert {row["name"]: row["requests"] for row in by_model} == {"gpu/a": 2, "gpu/b": 2, "paid/m": 2, "": 2}

    assert [each["id"] for each in quick.as_json(daemon, "history")["requests"]] == ids
    failed = daemon.http.get("/admin/history?failed=1").json()["requests"]
    assert [daemon.log.count(each["id"]) for each in failed] == [1, 1]
    assert "gpu/a" in quick.run(daemon, "explain", ids[0]).stdout
    assert "aider" in quick.run(daemon, "history").stdout
    assert "aider (program)" in quick.run(daemon, "usage").stdout
    assert not any(b"tangerine" in path.read_bytes() for path in daemon.state.glob("history*"))


def test_a_damaged_file_is_set_aside(make_daemon, upstream):
    daemon = make_daemon(servers={"up": upstream().server()})
    daemon.state.mkdir()
    (daemon.state / "history.sqlite").write_bytes(b"not a database" * 1000)
    assert daemon.start().chat("up/m").is_success
    assert len(daemon.http.get("/admin/history").json()["requests"]) == 1
    assert (daemon.state / "history.damaged").read_bytes().startswith(b"not a database")

    daemon.stop()
    with closing(sqlite3.connect(daemon.state / "history.sqlite")) as sql:
        sql.execute("DROP TABLE sums")
    assert daemon.start().http.get("/admin/usage").is_success
    assert (daemon.state / "history.damaged").read_bytes().startswith(b"not a database")
    assert (daemon.state / "history.damaged-again").read_bytes().startswith(b"SQLite")


def test_status_shows_progress_and_cancel_ends_a_request_with_an_error(start):
    daemon = start(servers={"gpu": gpu(presets(a={"parallel": 1}))})
    plain = in_background(daemon.chat, "a", ENDLESS)
    [running] = eventually(lambda: [each for each in daemon.status()["requests"] if each["tokens"]])
    tells_prompt_read = usual_build() == CURRENT
    assert (running["target"], bool(running["prompt_read"])) == ("gpu/a", tells_prompt_read)
    eventually(lambda: daemon.status()["requests"][0]["tokens"] > running["tokens"])
    assert running["id"] in quick.run(daemon, "status").stdout

    waiting = in_background(daemon.chat, "a")
    [waiter] = daemon.wait_for_queue(1)
    daemon.admin("cancel", id=waiter["id"]).raise_for_status()
    assert daemon.cli("cancel", f"{running['id']}:").returncode == 0
    assert [error_of(each.result()) for each in (waiting, plain)] == [(409, "request_cancelled")] * 2
    assert error_of(daemon.admin("cancel", id=running["id"])) == (404, "not_found")
    assert running["id"] in quick.run(daemon, "explain", f"{running['id']}:").stdout
    mistyped = daemon.http.get("/admin/explain", params={"name": running["id"][:-1]})
    assert error_of(mistyped) == (404, "model_not_found")
    assert "is not a request's id" in mistyped.text

    with daemon.stream("a") as lines:
        daemon.admin("cancel", id=daemon.status()["requests"][0]["id"]).raise_for_status()
        errors = [json.loads(line.removeprefix("data: ")) for line in lines if '"error"' in line]
    assert [each["error"]["code"] for each in errors] == ["request_cancelled"]
    assert daemon.chat("a").is_success
    assert daemon.loads() == 1


def test_a_cancel_outlasts_the_sdks_next_try_after_a_keep_alive(start):
    daemon = start(servers={"cpu": cpu(presets("a"))}, keep_alive="100ms")
    daemon.admin("pause")
    sdk = openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="none")
    ask = partial(sdk.chat.completions.create, model="a", messages=[{"role": "user", "content": "Hi"}], max_tokens=1)
    cancelled = in_background(ask)
    [waiter] = daemon.wait_for_queue(1)
    eventually(lambda: daemon.status()["queue"][0]["seconds"] > 0.3)
    daemon.admin("cancel", id=waiter["id"]).raise_for_status()
    with pytest.raises(openai.ConflictError, match="this new try of it is refused"):
        cancelled.result(20)
    daemon.admin("resume")
    assert ask().usage.completion_tokens == 1
