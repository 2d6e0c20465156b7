"""`llamasup explain` and `llamasup status`, against real daemons."""

import asyncio
import os
import pty
import select
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web

from llamasup.reports.findings import show_rate
from tests.rig import quick
from tests.rig.batches import requests, submit
from tests.rig.daemon import CHAT_PATH, LLAMASUP, cpu, error_of, gpu, presets, served_by
from tests.rig.fleet import started_hosts, state_of
from tests.rig.program import program
from tests.rig.reports import Scraped, explain, findings_in, targets_in
from tests.rig.upstream import answer, begin_stream, chunk, hold_until, refuse, stay_silent
from tests.rig.waiting import eventually, in_background


def test_fourteen_keys_with_a_silent_model(start, upstream):
    """At 50 times the speed: a call takes 70 s, and a key may start one every 6 s."""
    speed = 50

    async def cloud(request, seen):
        if seen.body["model"] == "big":
            await stay_silent(request, seen)
        response = await begin_stream(request)
        await response.write(chunk("a"))
        await asyncio.sleep(70 / speed)
        await response.write(b"data: [DONE]\n\n")
        return response

    limits = {"per_key": {"parallel": 1, "interval": f"{6 / speed}s"}, "first_token": "1s", "backoff": ["1h", "1h"]}
    servers = {"cloud": upstream(cloud).server(private=False, keys_env="KEYS", **limits), "lan": upstream().server()}
    pool = {"use": [{"cloud/big": 2, "cloud/nano": 1}, "lan/m"], "allow_cloud": True, "spill_after": "0s"}
    daemon = start(servers=servers, pools={"p": pool}, env={"KEYS": ",".join(f"secret{n}" for n in range(14))})
    with ThreadPoolExecutor(16) as clients:
        while targets_in(explain(daemon, "p"))["cloud/nano"]["calls"] < 14:
            assert all(clients.map(lambda _: served_by(daemon.chat("p", stream=True)), range(100)))

    explained = explain(daemon, "p")
    shown = daemon.cli("explain", "p")
    big, nano, lan = explained["targets"]
    assert findings_in(explained).keys() == {("silent", "cloud/big"), ("capped", "cloud")}
    assert (big["breaker"]["state"], big["weight_in_tier"], big["share"]) == ("open", pytest.approx(2 / 3), 0)
    assert 0 < big["breaker"]["next_probe"] <= 3600
    assert big["errors"] == big["calls"] >= 3
    assert nano["share"] + lan["share"] == pytest.approx(1)
    ceiling = nano["ceiling"]
    assert ceiling["limit"] == "per_key.parallel"
    assert ceiling["per_minute"] == pytest.approx(14 * 60 / nano["latency"]["p50"], rel=0.2)
    assert ceiling["per_minute"] / speed <= 12.05
    assert shown.returncode == 1
    assert f"cloud has a ceiling of {show_rate(ceiling['per_minute'])}, set by latency: 14 keys x 1" in shown.stdout
    assert "cloud/big is silent" in shown.stdout
    assert "secret" not in shown.stdout + str(explained)
    by_name = explain(daemon, "cloud/nano")
    assert (by_name["decision"]["code"], by_name["targets"][0]["calls"]) == ("forbidden", nano["calls"])


def test_it_foretells_each_choice_without_moving_it(start, upstream):
    pools = {"p": {"use": [{"up/a": 3, "up/b": 1}, "up/c"]}, "q": {"use": ["up/d"]}}
    daemon = start(servers={"up": upstream().server()}, pools=pools)
    for _ in range(12):
        assert (foretold := explain(daemon, "p")["decision"]) == explain(daemon, "p")["decision"]
        assert served_by(daemon.chat("p")) == foretold["target"]
    a, b, c = explain(daemon, "p")["targets"]
    assert (a["share_in_tier"], b["share_in_tier"], b["code"], c["code"]) == (0.75, 0.25, "weight", "later_tier")
    assert daemon.cli("explain", "p").returncode == 0

    daemon.admin("divert", pool="p", to="q").raise_for_status()
    assert "diverted: p -> q" in daemon.cli("explain", "p").stdout
    daemon.admin("maintenance", target="up/d").raise_for_status()
    refused = daemon.chat("p")
    decision = explain(daemon, "p")["decision"]
    assert (decision["code"], decision["reason"]) == tuple(refused.json()["error"][k] for k in ("code", "message"))
    assert explain(daemon, refused.headers["X-Request-Id"])["reason"] == decision["reason"]


def test_a_name_that_serves_no_chat_is_explained_for_a_route_that_it_serves(start, upstream):
    speech = "/v1/audio/speech"
    servers = {"tts": program(routes=[speech]), "gpu": gpu(presets("a")), "up": upstream().server()}
    pools = {"voice": ["tts/m"], "backed": ["tts/m", "up/m"], "both": ["tts/m", "gpu/a"]}
    daemon = start(servers=servers, pools={name: {"use": targets} for name, targets in pools.items()})
    for name in ("voice", "backed", "tts/m"):
        explained = quick.run(daemon, "explain", name)
        assert explained.exit_code == 0
        assert f"A request to {speech} now goes to tts/m" in explained.stdout
    decision = explain(daemon, "both")["decision"]
    assert (decision["path"], decision["target"]) == (CHAT_PATH, "gpu/a")

    daemon.admin("maintenance", target="tts").raise_for_status()
    assert quick.run(daemon, "explain", "voice").exit_code == 1


def test_a_request_shows_each_attempt_and_no_prompt(start, upstream):
    servers = {"bad": upstream(refuse(500, "my secret prompt")).server(), "good": upstream().server()}
    daemon = start(servers=servers, pools={"p": {"use": ["bad/m", "good/m"]}})
    request_id = daemon.chat("p", prompt="my secret prompt").headers["X-Request-Id"]
    explained = explain(daemon, request_id)
    shown = daemon.cli("explain", request_id)
    attempts = [(attempt["target"], attempt["outcome"]) for attempt in explained["attempts"]]
    assert attempts == [("bad/m", "bad/m answered 500"), ("good/m", "ok")]
    assert (shown.returncode, "bad/m answered 500" in shown.stdout) == (0, True)
    daemon.chat("p")
    assert ("failing", "bad/m") in findings_in(pool := explain(daemon, "p"))
    assert "secret" not in f"{explained} {pool}"


def test_a_request_that_a_model_refused_shows_the_status_and_the_type_but_not_the_message(start, upstream):
    async def quotes_the_prompt(request, seen):
        error = {"message": "my secret prompt", "type": "my secret prompt", "code": "invalid_prompt"}
        return web.json_response({"error": error}, status=400)

    models = presets(a={"c": 256, "context-shift": "false"})
    daemon = start(servers={"gpu": gpu(models), "far": upstream(quotes_the_prompt).server()})
    too_long = daemon.chat("a", prompt="word " * 600).headers["X-Request-Id"]
    daemon.chat("far/m")
    reasons = ["gpu/a answered 400 (exceed_context_size_error)", "far/m answered 400 (invalid_prompt)"]
    assert [each["reason"] for each in quick.as_json(daemon, "history", "--failed")["requests"]] == reasons
    [attempt] = explain(daemon, too_long)["attempts"]
    assert (attempt["outcome"], attempt["trouble"], attempt["failed"]) == ("client_error", reasons[0], False)
    assert f"client_error: {reasons[0]}" in quick.run(daemon, "explain", too_long).stdout
    assert "secret" not in daemon.log


def test_names_that_are_wrong_or_hostile(start, upstream):
    daemon = start(servers={"up": upstream().server()}, pools={"coder": {"use": ["up/m"]}})
    misspelt = daemon.cli("explain", "codr")
    assert (misspelt.returncode, "Did you mean 'coder'?" in misspelt.stderr) == (1, True)
    assert error_of(daemon.http.get("/admin/explain")) == (400, "bad_request")
    assert error_of(daemon.http.get("/admin/explain?name=%ff%00")) == (404, "model_not_found")
    assert error_of(daemon.http.get(f"/admin/explain?name=req_{'0' * 20}")) == (404, "not_found")
    shown = daemon.cli("explain", daemon.chat("up/[bold]\x1b[2J").headers["X-Request-Id"]).stdout
    assert "up/[bold]\\x1b[2J" in shown
    assert "\x1b" not in shown


def test_time_is_put_down_to_a_swap_a_queue_or_a_pause(start, load_gate):
    gate = load_gate()
    daemon = start(servers={"gpu": gpu(presets(a={"parallel": 1, **gate.options})), "cpu": cpu(presets("big"))})

    def after(release, model, code):
        reply = in_background(daemon.chat, model, stream=True)
        waiter = eventually(lambda: next((each for each in daemon.status()["queue"] if each["code"] == code), None))
        now = explain(daemon, waiter["id"])
        assert (now["outcome"], now["code"]) == ("waiting", code)
        assert [attempt["outcome"] for attempt in now["attempts"]] == ["running"]
        release()
        assert reply.result().headers["X-Request-Id"] == waiter["id"]
        return eventually(lambda: (done := explain(daemon, waiter["id"]))["outcome"] == "ok" and done)

    daemon.admin("pause")
    assert explain(daemon, "big")["decision"]["code"] == "paused_by_hand"
    assert after(lambda: daemon.admin("resume"), "big", "paused_by_hand")["paused"] > 0
    assert explain(daemon, "a")["decision"]["code"] == "load"
    swapped = after(gate.open, "a", "swapping")
    assert swapped["seconds"] > swapped["first_token"] > swapped["swapping"] > swapped["paused"] == 0
    assert (swapped["tokens"]["output"], swapped["tokens_per_second"] > 0) == (4, True)
    with daemon.unread_chat("a", 100_000, stream=True) as hog:
        hog.recv(1)
        queued = after(hog.close, "a", "slots_busy")
    assert queued["queued"] > queued["swapping"] == 0
    assert explain(daemon, "a")["targets"][0]["ceiling"]["cause"].startswith("latency: 1 in flight")


def test_a_forwarded_request_is_explained_by_both_hosts(make_daemon):
    beast, athena = started_hosts(make_daemon)
    forwarded, direct = (daemon.chat("coder").headers["X-Request-Id"] for daemon in (athena, beast))
    explained = explain(athena, forwarded)
    assert (explained["host"], explained["swapping"], explained["peer"]["host"]) == ("athena", 0, "beast")
    assert explained["peer"]["swapping"] == explain(beast, forwarded)["swapping"] > 0
    assert "On beast" in athena.cli("explain", forwarded).stdout
    assert explain(athena, direct)["host"] == "beast"
    ours, theirs = (targets_in(explain(daemon, "coder")) for daemon in (athena, beast))
    assert ours["mi25/coder"]["ceiling"] == theirs["mi25/coder"]["ceiling"] is not None
    assert ours["spare/coder32"]["code"] == "standby"
    assert Scraped(beast)("requests_total", origin="peer") == Scraped(athena)("requests_total", origin="client") == 1

    beast.kill()
    eventually(lambda: state_of("beast", athena) == "down")
    assert explain(athena, forwarded)["peer"] == {"host": "beast"}
    pool = explain(athena, "coder")
    assert (pool["decision"]["target"], list(findings_in(pool))) == ("spare/coder32", [("host_down", "mi25/coder")])
    assert Scraped(athena)("peer_up", peer="beast") == 0


def test_a_spill_away_from_a_peer_is_no_failure_there(make_daemon):
    pools = {"p": {"use": ["mi25/coder", "rx/small"], "spill_after": "200ms"}}
    beast, athena = started_hosts(make_daemon, coder={"parallel": 1}, pools=pools)
    served_by(beast.chat("mi25/coder"))
    eventually(lambda: athena.model("mi25/coder")["state"] == "loaded")
    with beast.stream("mi25/coder"):  # which athena hears of only with the next heartbeat
        reply = athena.chat("p")
    request_id = reply.headers["X-Request-Id"]
    assert served_by(reply) == "rx/small"
    assert Scraped(beast)("requests_total", origin="peer", outcome="moved") >= 1
    assert f"{request_id} failed" not in beast.log
    assert quick.as_json(beast, "history", "--failed")["requests"] == []
    explained = explain(beast, request_id)
    assert (explained["host"], explained["outcome"], explained["target"]) == ("athena", "ok", "rx/small")

    refused_id = athena.chat("mi25/missing").headers["X-Request-Id"]
    explained = explain(beast, refused_id)
    assert (explained["host"], explained["peer"]["outcome"]) == ("athena", "model_not_found")

    athena.kill()
    alone = quick.run(beast, "explain", request_id)
    assert (alone.exit_code, f"{request_id}: moved" in alone.stdout) == (0, True)


def test_the_wait_before_a_spill_is_put_down_to_the_tier_that_was_full(start, upstream):
    async def slowly(request, seen):
        await asyncio.sleep(0.05)
        return await answer(request, seen)

    lan = upstream()
    servers = {"gpu": gpu(presets(a={"parallel": 1})), "lan": lan.server(parallel=1)}
    servers |= {"wide": upstream().server(parallel=50), "narrow": upstream(slowly).server(parallel=1)}
    tiers = {"own": ["gpu/a", "wide/m"], "url": ["lan/m", "wide/m"], "both": ["lan/m", "narrow/m"]}
    daemon = start(servers=servers, pools={name: {"use": use, "spill_after": "50ms"} for name, use in tiers.items()})
    daemon.chat("lan/m").raise_for_status()
    lan.behaviour = stay_silent

    def capped_in(pool):
        with ThreadPoolExecutor(12) as clients:
            assert set(clients.map(lambda _: served_by(daemon.chat(pool)), range(12))) == {tiers[pool][1]}
        return {subject for code, subject in findings_in(explain(daemon, pool)) if code == "capped"}

    with daemon.stream("gpu/a"), daemon.unread_chat("lan/m"):
        eventually(lambda: lan.in_flight)
        assert [capped_in(pool) for pool in tiers] == [set(), {"lan"}, {"lan", "narrow"}]


def test_status_of_a_busy_host_fits_one_screen(start, upstream):
    gate = threading.Event()
    servers = {
        "cpu": cpu(presets(*(f"model{n}" for n in range(20)))),
        "up": upstream(hold_until(gate)).server(parallel=1),
    }
    daemon = start(servers=servers)
    daemon.admin("load", model="model7").raise_for_status()
    batch = submit(daemon, requests(10))
    waiting = [daemon.unread_chat("up/m", service_tier="flex") for _ in range(60)]
    daemon.wait_for_queue(61)
    waiting.append(daemon.unread_chat("up/mine"))
    daemon.wait_for_queue(62)
    assert [(each["oldest"]["model"], each["count"]) for each in daemon.status()["queues"]] == [
        ("up/mine", 1),
        ("up/m", 61),
    ]

    piped = daemon.cli("status", "--watch")
    assert (piped.returncode, piped.stdout) == (2, "")
    assert "needs a terminal" in piped.stderr

    ours, theirs = pty.openpty()
    command = [*LLAMASUP, "status", "--watch", "--config", daemon.config_file]
    size = {"COLUMNS": "80", "LINES": "24", "TERM": "xterm"}
    screen = bytearray()

    def has_shown(*texts):
        screen.extend(os.read(ours, 65536) if select.select([ours], [], [], 0)[0] else b"")
        return all(text.encode() in screen for text in texts)

    watching = subprocess.Popen(command, stdout=theirs, env=os.environ | size)
    try:
        eventually(lambda: has_shown("62 waiting", "cpu/model7", "system RAM", "up/mine", batch.id))
        daemon.kill()
        eventually(lambda: has_shown("no answer from"))
        watching.send_signal(signal.SIGINT)
        eventually(lambda: has_shown() and watching.poll() is not None)
        assert watching.returncode == 0
    finally:
        watching.kill()
        os.close(ours)
        os.close(theirs)


def test_the_first_token_is_not_an_event_of_progress(start, upstream):
    async def slowly(request, seen):
        response = await begin_stream(request)
        await response.write(b'data: {"choices": [{"delta": {"role": "assistant"}}], "prompt_progress": {}}\n\n')
        await asyncio.sleep(0.3)
        await response.write(chunk("fine") + b"data: [DONE]\n\n")
        return response

    daemon = start(servers={"up": upstream(slowly).server()})
    request_id = daemon.chat("up/m", stream=True).headers["X-Request-Id"]
    assert daemon.http.get("/admin/explain", params={"name": request_id}).json()["first_token"] >= 0.29
