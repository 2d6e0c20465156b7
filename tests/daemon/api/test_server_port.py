"""A server's own port gives what a bare router gives, and the main port has the same fields."""

import asyncio
import json
import signal
import subprocess
import threading

import pytest
from aiohttp import web

from llamasup.api.model_events import MAX_LISTENERS
from llamasup.errors import LlamasupError
from tests.rig import quick
from tests.rig.daemon import CHAT_PATH, LLAMASUP, chat_body, error_of, gpu, presets, served_by
from tests.rig.fleet import started_hosts
from tests.rig.parts import VOCABULARY
from tests.rig.ports import free_port
from tests.rig.waiting import eventually, in_background, throughout


@pytest.fixture
def serve(start):
    def serve(models, llama_server, **config):
        port = free_port()
        daemon = start(llama_server=llama_server, servers={"gpu": gpu(models, port=port)}, **config)
        daemon.own_url = f"http://127.0.0.1:{port}"
        return daemon

    return serve


def events_in(response):
    return (json.loads(line.removeprefix("data: ")) for line in response.iter_lines() if line.startswith("data: "))


def next_status(events):
    event = next(events)
    return event["model"], event["data"]["status"]


def test_model_events_follow_a_swap_and_start_with_what_is_loaded(serve, each_build):
    daemon = serve(presets("a", "b"), each_build, drain_timeout="10m")
    served_by(daemon.chat("a"))
    with daemon.http.stream("GET", f"{daemon.own_url}/models/sse") as response:
        events = events_in(response)
        assert next_status(events) == ("a", "loaded")
        served_by(daemon.chat("b"))
        assert [next_status(events) for _ in range(3)] == [("a", "unloaded"), ("b", "loading"), ("b", "loaded")]
        assert daemon.stop() == 0, "a listener must not delay a stop"


def test_too_many_listeners_are_refused_at_once(serve, older):
    daemon = serve(presets("a"), older)
    address = f"{daemon.own_url}/models/sse"
    listeners = [daemon.http.send(daemon.http.build_request("GET", address), stream=True) for _ in range(MAX_LISTENERS)]
    assert error_of(daemon.http.get(address)) == (503, "queue_full")
    for listener in listeners:
        listener.close()


def test_slots_and_metrics_hold_no_text_and_load_nothing(serve, each_build):
    daemon = serve(presets("a", "b"), each_build)
    assert daemon.http.get(f"{daemon.own_url}/slots?model=a").status_code == 400
    served_by(daemon.chat("a", prompt="swordfish", stop=["marlin"], grammar='root ::= "tuna " root', ignore_eos=False))
    slots = daemon.http.get(f"{daemon.own_url}/slots?model=a")
    assert [slot["n_ctx"] for slot in slots.json()] == [2048] * 4
    assert not any(word in slots.text for word in ("swordfish", "marlin", "tuna"))
    assert "llamacpp:tokens_predicted_total 4" in daemon.http.get(f"{daemon.own_url}/metrics").text
    assert daemon.http.get(f"{daemon.own_url}/metrics?model=b").status_code == 400
    assert daemon.loads() == 1


def test_polling_neither_keeps_a_child_awake_nor_wakes_it(serve, each_build):
    daemon = serve(presets(a={"sleep-idle-seconds": 1}), each_build)
    served_by(daemon.chat("a"))

    def sleeps_while_polled():
        for path in ("slots", "metrics"):
            assert daemon.http.get(f"{daemon.own_url}/{path}?model=a").status_code in (200, 503)
        return daemon.http.get(f"{daemon.own_url}/props?model=a").json()["is_sleeping"]

    eventually(sleeps_while_polled)
    throughout(sleeps_while_polled, 0.5)
    assert served_by(daemon.chat("a")) == "gpu/a"


def test_the_model_list_and_props_describe_the_model_that_was_asked_for(serve, each_build):
    pools = {"either": {"use": ["gpu/a", "gpu/short"]}}
    daemon = serve(presets("a", short={"c": 1024, "parallel": 2}), each_build, pools=pools)

    def contexts(url):
        listed = {entry["id"]: entry["meta"]["n_ctx"] for entry in daemon.http.get(f"{url}/models").json()["data"]}
        for name, tokens in listed.items():
            props = daemon.http.get(f"{url}/props", params={"model": name}).json()
            assert (props["model_alias"], props["default_generation_settings"]["n_ctx"]) == (name, tokens)
        return listed

    for _ in ("before a load", "after it"):
        assert contexts(daemon.own_url) == {"a": 2048, "short": 512}
        assert contexts(daemon.url) == {"either": 512, "a": 2048, "short": 512}
        served_by(daemon.chat("a"))
    entry = daemon.http.get("/v1/models/a").json()
    assert (entry["source"], entry["meta"]["n_vocab"]) == ("preset", VOCABULARY)
    assert daemon.loads() == 1


def test_a_peers_model_has_its_own_fields_too(make_daemon):
    beast, athena = started_hosts(make_daemon, coder={"c": 1024, "parallel": 2})
    eventually(lambda: athena.http.get("/v1/models/mi25/coder").is_success)
    assert athena.http.get("/v1/models/mi25/coder").json()["meta"]["n_ctx"] == 512
    assert athena.http.get("/props?model=mi25/coder").json()["total_slots"] == 2
    assert beast.loads() == 0


def test_the_main_port_loads_and_unloads_like_a_router(serve, older):
    daemon = serve(presets("a"), older)
    for action, state in (("load", "loaded"), ("unload", "unloaded")):
        assert daemon.http.post(f"/models/{action}", json={"model": "a"}).json() == {"success": True}
        assert daemon.model("gpu/a")["state"] == state
    assert error_of(daemon.http.post("/models/load", json={"model": "z"})) == (404, "model_not_found")


def test_a_load_that_waits_on_a_servers_port_shows_in_status_and_can_be_called_off(serve, older):
    daemon = serve(presets("a", b={"alias": "bee"}), older)
    with daemon.stream("a"):
        loading = in_background(daemon.http.post, f"{daemon.own_url}/models/load", json={"model": "bee"})
        (action,) = eventually(lambda: daemon.status()["actions"])
        assert (action["action"], action["target"]) == ("load", "gpu/b")
        daemon.admin("cancel", id=action["id"]).raise_for_status()
        assert error_of(loading.result()) == (409, "request_cancelled")


def test_ctrl_c_calls_off_a_waiting_load_but_not_an_unload_and_says_so(serve, current):
    daemon = serve(presets("a", "b"), current)

    def interrupted(*words):
        command = [*LLAMASUP, *words, "--config", daemon.config_file]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                eventually(lambda: daemon.status()["actions"])
            finally:
                process.send_signal(signal.SIGINT)
            said = process.stderr.read()
        assert process.returncode == 130
        eventually(lambda: not daemon.status()["actions"])
        return said

    with daemon.stream("a"):
        assert "The load is called off" in interrupted("load", "b")
        assert "The unload goes on" in interrupted("unload", "a")
    eventually(lambda: daemon.model("gpu/a")["state"] == "unloaded")
    assert (daemon.model("gpu/b")["state"], daemon.loads()) == ("unloaded", 1)


def test_a_command_on_a_servers_port_is_sent_to_the_main_port(serve, current):
    daemon = serve(presets("a"), current)
    for words in (["status"], ["batch", "list"]):
        with pytest.raises(LlamasupError, match=f"port of the server gpu. Use the main port, {daemon.port}"):
            quick.run(daemon, *words, "--url", daemon.own_url)
    assert "/v1" not in daemon.http.get("/admin/nothing").text


def test_calling_off_one_of_two_unloads_of_a_model_ends_both(serve, current):
    daemon = serve(presets("a"), current)
    with daemon.stream("a"):
        unloads = [in_background(daemon.admin, "unload", model="a") for _ in range(2)]
        eventually(lambda: len(daemon.status()["actions"]) == 2)
        daemon.admin("cancel", id=daemon.status()["actions"][0]["id"]).raise_for_status()
        assert [error_of(each.result(30)) for each in unloads] == [(409, "request_cancelled")] * 2


def test_the_chat_page_evicts_nothing_for_a_model_in_maintenance_even_with_an_admins_key(serve, current):
    daemon = serve(presets("a", "b"), current)
    daemon.chat("a")
    daemon.admin("maintenance", target="gpu/b", on=True).raise_for_status()
    picked = daemon.http.post(f"{daemon.own_url}/models/load", json={"model": "b"}, headers={"Origin": daemon.own_url})
    assert (error_of(picked), daemon.model("gpu/a")["state"]) == ((503, "no_target"), "loaded")


def test_tokens_are_counted_while_every_slot_is_busy(serve, current):
    daemon = serve(presets(a={"parallel": 1}), current)
    tokens = daemon.chat("a").json()["usage"]["prompt_tokens"]
    with daemon.stream("a"):
        assert daemon.http.post(f"{CHAT_PATH}/input_tokens", json=chat_body("a")).json()["input_tokens"] == tokens
        counted = daemon.http.post("/responses/input_tokens", json={"model": "a", "input": "Hello"})
        assert counted.json()["input_tokens"] == tokens


def test_control_reaches_a_running_answer_past_a_waiting_swap_and_loads_nothing(serve, current):
    daemon = serve(presets("a", "b"), current)

    def control(answer_id):
        body = {"model": "a", "id": answer_id, "action": "reasoning_end"}
        return daemon.http.post(f"{CHAT_PATH}/control", json=body).json()

    assert "no active completion" in control("none")["message"]
    assert daemon.loads() == 0
    with daemon.stream("a") as lines, daemon.unread_chat("b"):
        daemon.wait_for_queue(1)
        answer = control(json.loads(next(lines).removeprefix("data: "))["id"])
        assert "reasoning control not enabled" in answer["message"]


@pytest.mark.parametrize("path", ["/v1/audio/speech", "/tts", "/v1/systemone"])
def test_speech_and_systemone_get_the_childs_own_answer(serve, current, path):
    daemon = serve(presets("a"), current)
    reply = daemon.http.post(path, json={"model": "a", "input": "Hello"})
    assert reply.status_code in (400, 501)
    assert isinstance(reply.json()["error"]["code"], int), "our own codes are words"
    assert (daemon.loads(), daemon.status()["breakers"]) == (1, {})


def test_streamed_sound_passes_as_it_comes_with_nothing_added(start, upstream):
    has_first = threading.Event()

    async def speak(request, seen):
        response = web.StreamResponse(headers={"Content-Type": "audio/pcm"})
        await response.prepare(request)
        await response.write(b"\x00\x01\n\n")
        await asyncio.to_thread(has_first.wait, 45)
        await response.write(b"\xff")
        return response

    daemon = start(servers={"far": upstream(speak).server()}, keep_alive="10ms")
    asks = [
        {"json": {"model": "far/m", "stream": True}},
        {"json": {"model": "far/m", "stream_format": "audio"}},
        {"files": {"model": (None, "far/m"), "stream_format": (None, "audio")}},
    ]
    for ask in asks:
        has_first.clear()
        with daemon.http.stream("POST", "/v1/audio/speech", timeout=20, **ask) as response:
            chunks = response.iter_raw()
            assert (response.headers["Content-Type"], next(chunks)) == ("audio/pcm", b"\x00\x01\n\n")
            has_first.set()
            assert b"".join(chunks) == b"\xff"
