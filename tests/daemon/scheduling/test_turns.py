"""Holds, guesses and expected waits, on the real router with real tool calls."""

import json
import re
from contextlib import ExitStack, suppress

import httpx
import pytest

from llamasup.config.endpoints import ENDPOINT_AT
from llamasup.protocol.dialects import dialect_of
from llamasup.protocol.stream import Stream
from tests.rig.agents import CALLS_TOOLS, FORCED, SCHEMA, remember_slow_loads, slowed_loads, tool_call_body
from tests.rig.batches import requests, submit
from tests.rig.daemon import CHAT_PATH, ENDLESS, NEVER_CONTINUED, chat_body, cpu, gpu, presets, served_by
from tests.rig.fleet import started_hosts, two_hosts
from tests.rig.waiting import eventually, in_background, stopped, throughout

AGENTS = presets(a=CALLS_TOOLS, b=CALLS_TOOLS)
BACKGROUND = {"X-Llamasup-Priority": "background"}
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS_AT = {
    CHAT_PATH: tool_call_body("a", "Hello"),
    "/v1/messages": {"messages": HELLO, "tools": [{"name": "look", "input_schema": SCHEMA}]},
    "/v1/responses": {"input": "Hello", "tools": [{"type": "function", "name": "look", "parameters": SCHEMA}]},
}


def explain_the_line_of(batch, daemon):
    (output,) = batch.outputs()
    return daemon.cli_json("explain", output["response"]["request_id"])


def test_a_tool_call_is_told_from_a_finished_answer_on_every_route(start):
    daemon = start(servers={"gpu": gpu(AGENTS)})

    def calls_a_tool(path, body):
        dialect = dialect_of(ENDPOINT_AT[path])
        stream = Stream(dialect)
        stream.feed(daemon.http.post(path, json=body | {"stream": True}).raise_for_status().content)
        return dialect.calls_a_tool(daemon.http.post(path, json=body).raise_for_status().content), stream.calls_a_tool

    for path, fields in TOOLS_AT.items():
        body = {"model": "a", "max_tokens": 40, **fields}
        plain = {"tool_choice": {"type": "auto"} if path == "/v1/messages" else "auto", "logit_bias": [["!", 100]]}
        assert calls_a_tool(path, body | plain) == (False, False), path
        if path != "/v1/messages":  # which drops the bias that makes the tiny model call a tool
            forced = {**FORCED, "tool_choice": "required", "parallel_tool_calls": False}
            assert calls_a_tool(path, body | forced) == (True, True), path


def test_a_model_is_held_for_a_tool_call_and_the_waiter_is_told_for_how_long(make_daemon):
    daemon = remember_slow_loads(make_daemon(servers={"gpu": gpu(AGENTS)}, keep_alive="100ms"), 120).start()
    turn = tool_call_body("a", "A task")
    daemon.http.post(CHAT_PATH, json=turn)
    person = {"User-Agent": "a person's browser"}

    with daemon.http.stream("POST", CHAT_PATH, json=chat_body("b", stream=True), headers=person) as waiting:
        lines = waiting.iter_lines()
        assert next(lines) == ": keep-alive"
        assert 120 <= int(next(lines).removeprefix(": expected wait ").removesuffix("s")) <= 160
        assert served_by(daemon.http.post(CHAT_PATH, json=turn)) == "gpu/a"
        (waiter,) = daemon.wait_for_queue(1)
        assert re.fullmatch(
            r"a keeps its turn while its agents ask, for at most \S+ more; then b loads", waiter["reason"]
        )
        assert 120 <= waiter["expected_wait"] <= 160
        assert daemon.loads() == 1
        assert daemon.http.get("/admin/explain", params={"name": "b"}).json()["decision"]["expected_wait"] >= 120
        assert "; about 2m" in daemon.cli("explain", waiter["id"]).stdout


def test_a_stream_that_waits_on_another_host_is_told_that_hosts_estimate(make_daemon):
    beast, athena = two_hosts(make_daemon, coder=CALLS_TOOLS, keep_alive="500ms")
    remember_slow_loads(beast, 120, ("mi25/coder", "mi25/other")).start()
    athena.start()
    beast.http.post(CHAT_PATH, json=tool_call_body("mi25/coder", "A task")).raise_for_status()

    with athena.http.stream("POST", CHAT_PATH, json=chat_body("mi25/other", stream=True)) as waiting:
        lines = waiting.iter_lines()
        comment = next(line for line in lines if line not in ("", ": keep-alive"))
        assert athena.cli_json("explain", "mi25/other")["decision"]["expected_wait"] >= 120
        assert athena.cli_json("explain", waiting.headers["X-Request-Id"])["expected_wait"] >= 120
    assert 120 <= int(comment.removeprefix(": expected wait ").removesuffix("s")) <= 160


@pytest.mark.parametrize("sender", ["beast", "athena"])
def test_a_batch_behind_a_nearly_done_batch_is_not_told_of_a_whole_turn(make_daemon, sender):
    beast, athena = two_hosts(make_daemon)
    remember_slow_loads(beast, 120, ("mi25/coder", "mi25/other")).start()
    athena.start()
    beast.chat("mi25/coder")
    endless = requests(8, "mi25/coder", tokens=ENDLESS)
    submit(beast if sender == "beast" else athena, endless)
    beast.wait_for_queue(1)

    submit(beast, requests(1, "mi25/other"))

    (waiter,) = [each for each in beast.wait_for_queue(2) if "other" in each["model"]]
    assert 120 <= waiter["expected_wait"] <= 200, "a whole turn would be ten loads"


def test_a_model_is_held_for_a_peers_agent_against_another_client_of_that_peer(make_daemon):
    beast, athena = two_hosts(make_daemon, coder=CALLS_TOOLS, keep_alive="100ms")
    remember_slow_loads(beast, 120, ("mi25/coder", "mi25/other")).start()
    athena.start()
    athena.http.post(CHAT_PATH, json=tool_call_body("mi25/coder", "A task")).raise_for_status()
    person = {"User-Agent": "a person's browser"}

    with athena.http.stream("POST", CHAT_PATH, json=chat_body("mi25/other", stream=True), headers=person):
        (waiter,) = beast.wait_for_queue(1)
    assert waiter["reason"] == "coder is kept briefly for a next turn; then other loads"


def test_what_a_load_took_is_known_after_a_restart(start):
    daemon = start(servers={"gpu": gpu(AGENTS)})
    with slowed_loads(daemon.process.pid, 1):
        daemon.chat("a")
    eventually((daemon.state / "swap_costs.json").exists)
    daemon.stop()
    assert daemon.start().cli_json("explain", "a")["decision"]["expected_wait"] >= 1


def test_what_the_last_unload_took_is_stored(start):
    daemon = start(servers={"gpu": gpu(AGENTS)})
    daemon.chat("a")
    daemon.admin("unload", model="a").raise_for_status()
    file = daemon.state / "swap_costs.json"
    eventually(lambda: file.exists() and json.loads(file.read_text())["models"]["gpu/a"]["unloads"])


@pytest.mark.slow
def test_a_short_request_passes_a_long_answer_although_its_route_reports_no_speeds(start):
    daemon = start(servers={"gpu": gpu(presets("b", a={"c": 4096, "np": 2, "kv-unified": "false"}), max_wait=0)})

    def ask_briefly(**options):
        body = {"model": "a", "max_tokens": 300, "temperature": 0, "messages": [{"role": "user", "content": "Hi"}]}
        return daemon.http.post("/v1/messages", json=body, **options)

    def is_answered():
        with suppress(httpx.TimeoutException):
            return ask_briefly(timeout=2).is_success

    assert ask_briefly().json()["usage"]["output_tokens"] == 300
    with daemon.stream("a", headers=NEVER_CONTINUED) as lines, daemon.unread_chat("b"):
        daemon.wait_for_queue(1)
        reader = in_background(list, lines)
        eventually(is_answered)
        assert not reader.done()
        assert daemon.loads() == 1


@pytest.mark.slow
def test_idle_load_is_loaded_at_the_start_and_again_once_all_is_quiet(start):
    daemon = start(servers={"gpu": gpu(presets("b", a={"alias": "home"}), idle_load="home")})
    eventually(lambda: daemon.model("gpu/a")["state"] == "loaded")
    assert served_by(daemon.chat("b")) == "gpu/b"
    eventually(lambda: daemon.model("gpu/a")["state"] == "loaded", 90)
    assert "unloaded: going back to a, which is idle_load" in daemon.log
    assert daemon.log.count("gpu/a: loading, before anyone has asked for it") == 2


def test_a_reload_that_takes_a_model_out_still_loads_idle_load(start):
    daemon = start(servers={"gpu": gpu(presets("old"))})
    daemon.reload(servers={"gpu": gpu(presets("new"), idle_load="new")})
    eventually(lambda: daemon.model("gpu/new")["state"] == "loaded")


def test_a_real_request_calls_off_a_guess_that_is_still_loading(start):
    daemon = start(servers={"gpu": gpu(AGENTS)})
    with slowed_loads(daemon.process.pid, 600) as loads:
        daemon.reload(servers={"gpu": gpu(AGENTS, idle_load="a")})
        eventually(lambda: loads)
        answer = in_background(daemon.chat, "b")
        eventually(lambda: "its load was called off to make room for b" in daemon.log)
    assert served_by(answer.result()) == "gpu/b"


def test_check_names_an_idle_load_that_is_no_preset(make_daemon):
    result = make_daemon(servers={"gpu": gpu(presets("coder"), idle_load="codr")}).cli("check")
    assert result.returncode == 1
    assert "servers.gpu.idle_load: gpu has no preset 'codr'. Did you mean" in " ".join(result.stdout.split())


def test_a_pool_that_prefers_what_is_loaded_causes_no_swap(start):
    pools = {"any": {"use": [["gpu/a", "gpu/b"]], "prefer": "loaded"}}
    daemon = start(servers={"gpu": gpu(AGENTS)}, pools=pools)
    for model in "ba":
        daemon.chat(model)
        answers = [in_background(daemon.chat, "any") for _ in range(8)]
        assert {served_by(answer.result()) for answer in answers} == {f"gpu/{model}"}
    assert daemon.loads() == 2
    # So quick a client is taken for a script, and b counts as busy while a is held for its next request.
    eventually(lambda: [each["code"] for each in daemon.cli_json("explain", "any")["targets"]] == [None, "not_loaded"])


def test_a_burst_agrees_on_one_model_while_background_work_is_being_frozen(start):
    servers = {"gpu": gpu(presets("a", "b")), "cpu": cpu(presets("big"))}
    pools = {"any": {"use": [["gpu/a", "gpu/b"]], "prefer": "loaded"}}
    daemon = start(servers=servers, pools=pools, pause={"linger": "0s"})
    daemon.chat("a"), daemon.chat("b")
    with daemon.stream("big"):
        for _ in range(4):
            daemon.admin("unload", model="gpu")
            loads = daemon.loads()
            with ExitStack() as stack:
                with stopped(daemon.process.pid):  # so that it finds all the requests at once
                    burst = [stack.enter_context(daemon.unread_chat("any", prompt=str(n))) for n in range(4)]
                assert [connection.recv(12) for connection in burst] == [b"HTTP/1.1 200"] * 4
            assert daemon.loads() == loads + 1


@pytest.mark.parametrize("preference", [{}, {"prefer": "loaded"}], ids=["by weight", "prefer loaded"])
def test_a_batch_is_not_stranded_on_a_host_whose_card_is_in_interactive_use(make_daemon, preference):
    pools = {"any": {"use": [["mi25/other", "rx/small"]], **preference}}
    beast, athena = started_hosts(make_daemon, pools=pools)
    with beast.stream("mi25/coder"):
        eventually(lambda: athena.model("mi25/coder")["state"] == "loaded")
        submit(athena, requests(1, "mi25/other"))
        beast.wait_for_queue(1)
        batch = submit(athena, requests(40, "any"))
        batch.wait()
        assert len(batch.outputs()) == 40
        assert beast.loads() == 1


def test_a_batch_line_that_has_queued_for_a_slot_leaves_a_card_when_a_session_takes_it(start):
    one_slot = {"parallel": 1}
    servers = {"gpu": gpu(presets("chat", work=one_slot)), "spare": gpu(presets(work=one_slot))}
    pools = {"any": {"use": [{"gpu/work": 9, "spare/work": 1}]}}
    daemon = start(servers=servers, pools=pools, pause={"linger": "1h"})

    with daemon.stream("spare/work", headers=BACKGROUND):
        with daemon.stream("gpu/work", headers=BACKGROUND):
            batch = submit(daemon, requests(1, "any"))
            daemon.wait_for_queue(1)
            question = in_background(daemon.chat, "gpu/chat")
            daemon.wait_for_queue(2)
        assert served_by(question.result()) == "gpu/chat"
    batch.wait()
    assert explain_the_line_of(batch, daemon)["target"] == "spare/work"


@pytest.mark.slow
def test_a_batch_line_that_a_peer_hands_back_keeps_the_time_that_it_has_waited_there(make_daemon):
    pools = {"any": {"use": [["mi25/other", "rx/small"]]}}
    beast, athena = started_hosts(make_daemon, pools=pools, pause={"linger": "1h", "patience": "9s"})
    athena.admin("maintenance", target="rx/small", on=True).raise_for_status()
    beast.chat("mi25/coder")
    eventually(lambda: athena.model("mi25/coder")["state"] == "loaded")

    batch = submit(athena, requests(1, "any"))
    batch.wait()

    attempts = explain_the_line_of(batch, athena)["attempts"]
    # It is dealt after 0, 1, 2, 4 and 8 s. If its patience began anew each time, it would be dealt once more.
    assert 1 < len(attempts) <= 5


def test_a_tool_result_in_an_unknown_conversation_waits_as_an_agent_and_not_as_a_person(make_daemon):
    daemon = remember_slow_loads(make_daemon(servers={"gpu": gpu(AGENTS)}, keep_alive="100ms"), 120).start()
    first = tool_call_body("a", "A task")
    call = daemon.http.post(CHAT_PATH, json=first).json()["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": call["tool_calls"][0]["id"], "content": "Done"}
    turn = tool_call_body("b", "Another task") | {"stream": True}
    turn["messages"] = [*turn["messages"], call, result]

    with daemon.http.stream("POST", CHAT_PATH, json=turn, headers={"User-Agent": "another agent"}):
        daemon.wait_for_queue(1)
        assert daemon.model("gpu/a")["turn_seconds_left"] > 10 * 120


def test_a_reload_that_lowers_models_max_unloads_the_model_that_was_used_first(start):
    daemon = start(servers={"gpu": gpu(AGENTS, models_max=2)})
    daemon.chat("a")
    daemon.chat("b")
    daemon.reload(servers={"gpu": gpu(AGENTS, models_max=1)})
    eventually(lambda: "gpu/a: unloaded: models_max is 1" in daemon.log)
    assert daemon.model("gpu/b")["state"] == "loaded"


@pytest.mark.parametrize(("client", "target"), [("a person's browser", "cpu/spare"), ("the agent", "gpu/b")])
def test_a_pool_spills_from_a_card_that_is_held_for_another_client(make_daemon, client, target):
    servers = {"gpu": gpu(AGENTS), "cpu": cpu(presets("spare"))}
    pools = {"chat": {"use": ["gpu/b", "cpu/spare"], "spill_after": "0s"}}
    daemon = remember_slow_loads(make_daemon(servers=servers, pools=pools), 120).start()
    turn = tool_call_body("a", "A task")
    daemon.http.post(CHAT_PATH, json=turn, headers={"User-Agent": "the agent"}).raise_for_status()

    assert served_by(daemon.chat("chat", headers={"User-Agent": client})) == target


def test_a_model_is_held_for_a_client_that_stops_reading_at_its_tool_call(make_daemon):
    daemon = remember_slow_loads(make_daemon(servers={"gpu": gpu(AGENTS)}), 120).start()
    body = json.dumps(tool_call_body("a", "A task", stream=True)).encode()
    head = f"POST {CHAT_PATH} HTTP/1.1\r\nUser-Agent: an agent\r\nContent-Length: {len(body)}"
    daemon.http.post(CHAT_PATH, json=tool_call_body("a", "A task"), headers={"User-Agent": "an agent"})
    with daemon.unread_chat("b"):
        daemon.wait_for_queue(1)
        for _ in range(12):  # leaving races with the stream's last event
            with daemon.connect(head, body) as connection, connection.makefile("rb") as lines:
                assert any(b'"finish_reason":"tool_calls"' in line for line in lines)
            throughout(lambda: daemon.loads() == 1, 0.1)
