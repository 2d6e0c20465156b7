"""A stream whose child, router or host dies goes on from what was sent, or ends in an error that says why not."""

import json
import shutil
from functools import partial

import psutil
import pytest

from llamasup.policy.cuts import MAX_CRASHES
from tests.rig.cuts import (
    MODEL_FOR,
    ROUTES,
    Reader,
    continuations,
    cuts_of,
    is_a_city,
    is_a_trip,
    kill_child,
    one_slot_server,
)
from tests.rig.daemon import chat_body, cpu, gpu, presets
from tests.rig.fleet import started_hosts
from tests.rig.parts import CHAT
from tests.rig.small_models import sliding_model
from tests.rig.upstream import begin_stream, chunk
from tests.rig.waiting import eventually, in_background

CHAT_ROUTES = [route for route in ROUTES if route != "completions"]


def killing(daemon, kind):
    return partial(kill_child, daemon, f"cpu/{MODEL_FOR[kind]}")


def killing_twice(daemon, reader):
    """Returns a cut that kills the child at once, and the next child once the reader has heard something of its."""
    kill = killing(daemon, reader.kind)
    kills = 0

    def cut():
        nonlocal kills
        cuts = cuts_of(daemon, reader.heard) if kills == 1 else []
        if not kills or (cuts and reader.heard.events > cuts[0]["tokens"]):
            kill()
            kills += 1

    return cut


def test_text_goes_on_as_one_answer_on_every_route(start, each_build):
    daemon = start(llama_server=each_build, servers=one_slot_server())
    reader = Reader(daemon, prompt="Count from 1 to 50: 1, 2, 3, 4,", tokens=20)
    for route in ROUTES:
        whole = reader.read(route)
        heard = reader.read(route, killing(daemon, "text"), after=[5])
        assert heard == whole
        assert (len(heard.ids), heard.events, continuations(daemon, heard)) == (1, whole.events, ["crash"])
    assert 'llamasup_continuations_total{cause="crash",target="cpu/plain"} 4.0' in daemon.http.get("/metrics").text
    assert "CUT AND CONTINUED" in daemon.cli("explain", heard.request_id).stdout
    assert "Count from" not in daemon.log


@pytest.mark.slow
def test_an_answer_goes_on_from_inside_its_reasoning_and_from_after_it(start, each_build):
    daemon = start(llama_server=each_build, servers=one_slot_server())
    for route in CHAT_ROUTES:
        Reader(daemon, "after reasoning", tokens=16).read(route)  # an SDK is slow over its first events of each kind
        reader = Reader(daemon, "after reasoning", tokens=96)
        heard = reader.read(route, killing_twice(daemon, reader), after=[3, *range(16, 96)])
        assert (heard.error, heard.answer_tokens, len(heard.ids)) == ("", 96, 1)
        assert heard.reasoning
        assert heard.content
        assert continuations(daemon, heard) == ["crash", "crash"]


@pytest.mark.slow
def test_a_schema_still_holds_after_a_cut(start, current):
    daemon = start(llama_server=current, servers=one_slot_server())
    for route in CHAT_ROUTES:
        reader = Reader(daemon, "schema", tokens=120)
        assert is_a_city(reader.read(route).content)
        heard = reader.read(route, killing(daemon, "schema"), after=[8])
        assert is_a_city(heard.content)
        assert continuations(daemon, heard) == ["crash"]


@pytest.mark.slow
def test_a_cut_tool_call_goes_on_whole_or_ends_in_an_error(start, current):
    daemon = start(llama_server=current, servers=one_slot_server())
    for route in CHAT_ROUTES:
        reader = Reader(daemon, "tool", tokens=120)
        assert is_a_trip(reader.read(route).arguments)
        heard = reader.read(route, killing(daemon, "tool"), after=[9])
        assert (heard.error, heard.content) == ("", "Well")
        assert is_a_trip(heard.arguments)
        assert continuations(daemon, heard) == ["crash"]

    def kill_and_change_the_seed():
        child = psutil.Process(daemon.pid("cpu/calls"))
        child.suspend()  # or it could finish its answer during the reload
        daemon.reload(servers=one_slot_server(seed=2))
        child.kill()

    daemon.reload(servers=one_slot_server(seed=1))
    at_random = Reader(daemon, "tool", tokens=300, extra_body={"temperature": 3, "top_k": 0, "top_p": 1, "min_p": 0})
    heard = at_random.read("chat", kill_and_change_the_seed, after=[30])
    assert "its tool call came out differently" in heard.error


@pytest.mark.parametrize(
    ("fields", "headers", "why"),
    [
        ({"n": 2}, {}, "it asks for several answers"),
        ({"grammar": "root ::= [a-z]{2000}", "ignore_eos": False}, {}, "cannot take up `grammar`"),
        ({"model": "no-prefill"}, {}, "template takes no prefill"),
        ({}, {"X-Llamasup-Continue": "never"}, "broke off its answer"),
    ],
)
def test_what_cannot_be_continued_rightly_ends_in_an_error(start, fields, headers, why):
    daemon = start(servers={"gpu": gpu(presets("a", **{"no-prefill": {"prefill-assistant": "false"}}))})
    model = fields.pop("model", "a")
    with daemon.stream(model, headers=headers, **fields) as lines:
        next(lines)
        kill_child(daemon, f"gpu/{model}")
        error = json.loads(list(lines)[-1].removeprefix("data: "))["error"]
    assert error["code"] == "upstream_failed"
    assert why in error["message"]


def test_the_setting_switches_it_off_and_the_header_takes_only_never(start):
    daemon = start(servers={"gpu": gpu(presets("a"))}, continue_streams=False)
    with daemon.stream("a") as lines:
        kill_child(daemon, "gpu/a")
        assert "upstream_failed" in list(lines)[-1]
    assert daemon.chat("a", headers={"X-Llamasup-Continue": "always"}).status_code == 400


@pytest.mark.slow
def test_an_answer_that_keeps_killing_its_child_is_given_up(start):
    daemon = start(servers=one_slot_server())

    def kill_a_child_that_has_proved_itself():
        daemon.http.post("/tokenize", json={"model": "plain", "content": "a"})  # an answer, which ends its backoff
        kill_child(daemon, "cpu/plain")

    reader = Reader(daemon, tokens=500, extra_body={"ignore_eos": True})
    heard = reader.read("chat", kill_a_child_that_has_proved_itself, after=range(1, 500, 8))
    assert f"cut more than {MAX_CRASHES} times" in heard.error
    assert continuations(daemon, heard) == ["crash"] * MAX_CRASHES


@pytest.mark.slow
def test_a_dead_router_costs_no_answer_while_it_serves_or_while_it_loads(start):
    daemon = start(servers=one_slot_server())
    heard = Reader(daemon).read("chat", lambda: daemon.routers()[0].kill(), after=[4])
    assert (heard.error, heard.answer_tokens, continuations(daemon, heard)) == ("", 32, ["crash"])

    daemon.admin("unload")
    with daemon.unread_chat("plain") as waiter:
        eventually(daemon.children)
        daemon.routers()[0].kill()
        assert waiter.recv(12) == b"HTTP/1.1 200"


@pytest.mark.slow
def test_a_dead_peers_answer_goes_on_where_the_same_weights_are_and_nowhere_else(make_daemon, upstream, tmp_path):
    cloud = upstream()
    copy = shutil.copy(CHAT, tmp_path / "another-name.gguf")
    servers = {
        "mi25": gpu(presets(coder={"model": CHAT}), host="beast"),
        "cloud": cloud.server(),
        "rx": gpu(presets(other={"model": sliding_model()}, same={"model": copy}), host="athena"),
    }
    pools = {
        "coder": {"use": ["mi25/coder", "cloud/m", "rx/other", "rx/same"]},
        "last": {"use": ["mi25/coder", "rx/other"]},
    }
    beast, athena = started_hosts(make_daemon, servers=servers, pools=pools)

    def once_beast_is_up(pool):
        eventually(lambda: athena.chat(pool).headers.get("X-Llamasup-Target") == "mi25/coder")
        return Reader(athena, prompt="Count from 1 to 50: 1, 2, 3, 4,", model=pool)

    reader = once_beast_is_up("coder")
    whole = reader.read("messages")
    asked_before = len(cloud.seen)
    heard = reader.read("messages", beast.kill, after=[5])
    assert heard == whole
    assert (athena.model("rx/same")["state"], len(cloud.seen)) == ("loaded", asked_before)
    assert "rx/other: loading" not in athena.log

    beast.start()
    once_beast_is_up("coder")  # asked before that, the pool "last" would itself load the other model
    assert once_beast_is_up("last").read("chat", beast.kill, after=[5]).error
    assert "rx/other: loading" not in athena.log


@pytest.mark.slow
def test_a_peer_continues_what_this_host_began(make_daemon):
    servers = {
        "mi25": gpu(presets(coder={"model": CHAT}), host="beast"),
        "rx": gpu(presets(coder={"model": CHAT}), host="athena"),
    }
    pools = {"coder": {"use": ["rx/coder", "mi25/coder"]}}
    beast, athena = started_hosts(make_daemon, servers=servers, pools=pools)
    eventually(lambda: athena.http.post("/v1/chat/completions", json=chat_body("mi25/coder")).status_code == 200)

    def lose_this_hosts_model():
        athena.admin("maintenance", target="rx/coder", on=True).raise_for_status()
        kill_child(athena, "rx/coder")

    reader = Reader(athena, prompt="Count from 1 to 50: 1, 2, 3, 4,", model="coder")
    for route in ROUTES:
        athena.admin("maintenance", target="rx/coder", on=False)
        whole = reader.read(route)
        heard = reader.read(route, lose_this_hosts_model, after=[5])
        assert (heard, len(heard.ids)) == (whole, 1)
        # The client has its last event a moment before the peer has closed the request.
        query = {"name": heard.request_id}
        eventually(lambda query=query: beast.http.get("/admin/explain", params=query).json()["outcome"] != "running")
        assert beast.http.get("/admin/explain", params=query).json()["outcome"] == "ok"


@pytest.mark.slow
def test_a_peer_continues_its_own_stream_after_the_time_to_spill_has_passed(make_daemon):
    pools = {"p": {"use": ["mi25/coder", "rx/small"], "spill_after": "1s"}}
    beast, athena = started_hosts(make_daemon, coder={"model": CHAT}, pools=pools)
    reader = Reader(athena, prompt="Count from 1 to 50: 1, 2, 3, 4,", model="p")
    whole = reader.read("chat")
    eventually(lambda: athena.model("mi25/coder")["state"] == "loaded")

    def hang_and_then_die():
        psutil.Process(beast.pid("mi25/coder")).suspend()
        eventually(lambda: beast.status()["requests"][0]["seconds"] > 1.2)
        kill_child(beast, "mi25/coder")

    assert reader.read("chat", hang_and_then_die, after=[5]) == whole


def test_a_cut_stream_of_a_url_server_is_not_started_again_after_an_earlier_target_has_failed(start, upstream):
    async def break_off(request, seen):
        response = await begin_stream(request)
        await response.write(chunk("half"))
        return response

    servers = {"gpu": gpu(presets("a")), "up": upstream(break_off).server(), "cpu": cpu(presets("a"))}
    daemon = start(servers=servers, pools={"p": {"use": ["gpu/a", "up/m", "cpu/a"]}}, drain_timeout="0s")
    daemon.chat("gpu/a")
    daemon.children()[0].suspend()
    answer = in_background(daemon.chat, "p", stream=True)
    eventually(lambda: daemon.model("gpu/a")["running"])
    in_background(daemon.admin, "lend")
    text = answer.result().text
    assert ("half" in text, "upstream_failed" in text, "[DONE]" in text) == (True, True, False)
