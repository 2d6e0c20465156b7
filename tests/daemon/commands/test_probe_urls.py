"""Probes of `url` servers: each kind of fault, the cloud rule, the figures and the comparison."""

import json
import os
import pty
import signal
import subprocess
import threading

import pytest
from aiohttp import web

from llamasup.errors import LlamasupError
from tests.rig.daemon import LLAMASUP, Daemon, error_of
from tests.rig.quick import probe, run
from tests.rig.upstream import Upstream, answer, begin_stream, chunk, cut_stream, hold_until, refuse, stay_silent
from tests.rig.waiting import eventually, in_background

pytestmark = pytest.mark.xdist_group("probe_urls")
TRANSCRIPTIONS = "/v1/audio/transcriptions"


async def echo(request, seen):
    response = await begin_stream(request)
    text = f"{seen.body['model']} heard\n[bold]\x1b[2J{seen.body['messages'][0]['content']}"
    await response.write(chunk(text) + b"data: [DONE]\n\n")
    return response


async def web_page(request, seen):
    return web.Response(text="<h1>Sign in</h1>", content_type="text/html")


BY_MODEL = {
    "page": web_page,
    "silent": stay_silent,
    "limited": refuse(429, **{"Retry-After": "600"}),
    "unknown": refuse(404, "no such model"),
    "cut": cut_stream,
    "echo": echo,
    "parrot": echo,
}


async def by_model(request, seen):
    if seen.path.endswith(TRANSCRIPTIONS):
        return web.json_response({"text": ""})
    if seen.key == "stale":
        return await refuse(401)(request, seen)
    return await BY_MODEL.get(seen.body["model"], answer)(request, seen)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    lan = Upstream(by_model)
    far = Upstream()
    servers = {
        "lan": lan.server(),
        "hasty": lan.server(first_token="200ms"),
        "limit": lan.server(),
        "narrow": lan.server(parallel=1),
        "locked": lan.server(keys_env="STALE"),
        "mixed": lan.server(keys_env="MIXED"),
        "far": far.server(private=False),
    }
    faults = ["lan/fine", "lan/silent", "hasty/silent", "limit/limited", "locked/fine", "mixed/fine", "lan/unknown"]
    pools = {
        "faults": {"use": [*faults, "lan/cut", "lan/page"]},
        "weighted": {"use": {"lan/one": 1, "lan/three": 3}},
        "hardest": {"use": ["far/huge"], "allow_cloud": True},
        "spills": {"use": ["narrow/fine", "far/huge"], "allow_cloud": True, "spill_after": "0s"},
        "short": {"use": ["lan/echo"], "redirect": {"when": {"prompt_over": 100}, "pool": "long"}},
        "long": {"use": ["lan/parrot"]},
        "ears": {"use": ["lan/whisper"], "default_for": [TRANSCRIPTIONS]},
    }
    env = {"STALE": "stale", "MIXED": "stale,good"}
    with Daemon(tmp_path_factory.mktemp("probe"), servers=servers, pools=pools, env=env) as daemon:
        daemon.lan = lan
        daemon.far = far
        yield daemon
    lan.close()
    far.close()
    assert "Traceback" not in daemon.log


@pytest.fixture(autouse=True)
def _fresh_upstreams(daemon):
    for upstream, behaviour in ((daemon.lan, by_model), (daemon.far, answer)):
        upstream.seen = []
        upstream.behaviour = behaviour
        upstream.most_in_flight = 0


def test_each_fault_has_its_own_name(daemon):
    result = daemon.cli("probe", "faults", "--timeout", "1500ms", "--json")
    rows = {row["target"]: row for row in json.loads(result.stdout)["targets"]}
    assert {target: row["outcome"] for target, row in rows.items()} == {
        "lan/fine": "alive",
        "lan/silent": "dead_air",
        "hasty/silent": "dead_air",
        "limit/limited": "rate_limited",
        "locked/fine": "bad_key",
        "mixed/fine": "alive",
        "lan/unknown": "failed",
        "lan/cut": "failed",
        "lan/page": "failed",
    }
    assert result.returncode == 1
    assert "no such model" in rows["lan/unknown"]["reason"]
    assert "key 1 was refused" in rows["mixed/fine"]["retried"][0]
    assert "stale" not in result.stdout
    eventually(lambda: daemon.lan.in_flight == 0)

    asked = len(daemon.lan.seen)
    again = probe(daemon, "limit/limited", "locked/fine")["targets"]
    assert [row["outcome"] for row in again] == ["rate_limited", "bad_key"]
    assert len(daemon.lan.seen) == asked


def test_a_transcription_server_is_probed_with_sound_and_offered_to_no_one_for_chat(daemon):
    assert [row["outcome"] for row in probe(daemon, "ears")["targets"]] == ["alive"]
    assert [(seen.path, b"RIFF" in seen.raw) for seen in daemon.lan.seen] == [(TRANSCRIPTIONS, True)]
    chat_models = run(daemon, "connect", "llm").stdout
    assert "llamasup/weighted" in chat_models
    assert "llamasup/ears" not in chat_models
    assert "export AUDIO_STT_MODEL=ears" in run(daemon, "connect", "open-webui").stdout


@pytest.mark.parametrize("command", ["probe", "load", "maintenance", "explain"])
def test_a_name_that_is_not_utf8_gets_an_error_and_no_traceback(daemon, command):
    with pytest.raises(LlamasupError, match=r"There is no .* 'caf\?'"):
        run(daemon, command, os.fsdecode(b"caf\xe9"))


def test_waiting_for_a_slot_is_busy_and_not_dead_air(daemon):
    daemon.lan.behaviour = hold_until(release := threading.Event())
    holder = in_background(daemon.chat, "narrow/fine")
    eventually(lambda: daemon.lan.in_flight)
    (row,) = probe(daemon, "narrow/fine", "--timeout", "300ms")["targets"]
    release.set()
    assert (row["outcome"], holder.result().status_code) == ("busy", 200)


def test_a_cloud_is_named_first_and_called_only_after_a_yes(daemon):
    refused = run(daemon, "probe", "hardest")
    assert "far/huge may call a cloud server" in refused.stderr
    assert (refused.exit_code, daemon.far.seen) == (1, [])
    assert probe(daemon, "hardest", "--yes", "--dry-run")["would_ask"] == {"far/huge": ["cloud"]}
    assert not daemon.far.seen
    assert run(daemon, "probe", "far/huge", "--yes").exit_code == 0
    assert [seen.body["max_tokens"] for seen in daemon.far.seen] == [1]


@pytest.mark.parametrize(("typed", "calls"), [(b"y\n", 1), (b"\n", 0)])
def test_at_a_terminal_it_asks(daemon, typed, calls):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, typed)
    command = [*LLAMASUP, "probe", "hardest", "--url", daemon.url]
    subprocess.run(command, stdin=terminal, stderr=terminal, stdout=subprocess.DEVNULL, timeout=60)
    assert b"Allow that?" in os.read(keyboard, 4096)
    assert len(daemon.far.seen) == calls
    os.close(keyboard)
    os.close(terminal)


def test_a_cloud_model_that_no_pool_lists_is_refused_even_with_a_yes(daemon):
    assert "allow_cloud" in daemon.cli("probe", "far/other", "--yes").stderr
    assert error_of(daemon.admin("probe", name="far/other", agreed={"far/other": ["cloud"]})) == (403, "forbidden")
    assert daemon.admin("probe", name="far/huge", agreed={"far/huge": []}).json()["outcome"] == "skipped"
    assert not daemon.far.seen


def test_a_busy_pool_does_not_spill_into_a_cloud_that_was_left_out(daemon):
    daemon.lan.behaviour = hold_until(release := threading.Event())
    probing = in_background(probe, daemon, "spills", "--reps", "6", "--concurrency", "3")
    daemon.wait_for_queue(2)
    release.set()
    assert [(each["target"], each["answers"]) for each in probing.result()["runs"][0]["targets"]] == [
        ("narrow/fine", 6)
    ]
    assert not daemon.far.seen


def test_a_measurement_shows_the_mix_and_keeps_to_its_concurrency(daemon):
    daemon.lan.behaviour = hold_until(release := threading.Event())
    probing = in_background(probe, daemon, "weighted", "--reps", "40", "--concurrency", "5")
    eventually(lambda: daemon.lan.in_flight == 5)
    release.set()
    (figures,) = probing.result()["runs"]
    assert {each["target"]: each["share"] for each in figures["targets"]} == {"lan/three": 0.75, "lan/one": 0.25}
    assert daemon.lan.most_in_flight == 5
    assert len({seen.raw for seen in daemon.lan.seen}) == 40
    assert figures["tokens_per_second"] is None  # this server counts none, and a guess would look like a measurement


def test_a_measurement_gives_up_on_a_target_that_only_fails(daemon):
    result = daemon.cli("probe", "lan/unknown", "--reps", "500")
    assert (result.returncode, len(daemon.lan.seen)) == (1, 10)
    assert "0 of 10 requests" in result.stdout and "no such model" in result.stdout


def test_ctrl_c_ends_the_work_upstream(daemon):
    command = [*LLAMASUP, "probe", "lan/silent", "--concurrency", "3", "--url", daemon.url]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        try:
            eventually(lambda: daemon.lan.in_flight == 3)
            process.send_signal(signal.SIGINT)
            assert b"Traceback" not in process.communicate(timeout=45)[1]
        finally:
            process.kill()
    eventually(lambda: daemon.lan.in_flight == 0)
    assert [seen.was_abandoned for seen in daemon.lan.seen] == [True] * 3


def test_answers_stand_side_by_side_as_plain_text_and_show_a_redirect(daemon, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("a private question\n\n" + "long " * 200)
    result = daemon.cli("probe", "short", "long", "--prompts", prompts)
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert result.returncode == 0
    assert "echo heard parrot heard" in lines
    assert any(line.startswith("lan/parrot (by long)") for line in lines)
    assert "[bold]\\x1b[2Ja private question" in result.stdout and "\x1b" not in result.stdout
    assert [seen.body["model"] for seen in daemon.lan.seen] == ["echo", "parrot", "parrot", "parrot"]
    assert "private" not in daemon.log


@pytest.mark.parametrize(
    ("words", "status", "hint"),
    [
        (["--reps", "5"], 2, "name between 1 and 4"),
        (["short", "--prompts", "p.txt", "--size", "9"], 2, "does not go with"),
        (["shrot"], 1, "Did you mean 'short'"),
    ],
)
def test_a_mistake_is_named(daemon, words, status, hint):
    result = daemon.cli("probe", *words)
    assert (result.returncode, result.stdout) == (status, "")
    assert hint in result.stderr
