"""An answer that makes way keeps what it has written, and computes nothing again."""

import json
import shutil
from functools import partial

import pytest

from tests.rig.batches import request, submit
from tests.rig.cuts import (
    CITY,
    FORCED_CALL,
    NOW,
    ROUTES,
    TRIP,
    Reader,
    continuations,
    is_a_city,
    is_a_trip,
    one_slot_server,
    push_in,
)
from tests.rig.daemon import CHAT_PATH, ENDLESS, chat_body, cpu, gpu, is_whole, presets, text_of
from tests.rig.parts import CHAT, TINY
from tests.rig.small_models import sliding_model
from tests.rig.talk import files, words
from tests.rig.waiting import eventually, in_background

NO_LINGER = {"linger": "0s"}
BACKGROUND = {"X-Llamasup-Priority": "background"}


def test_a_background_stream_is_put_back_and_ends_as_if_it_had_not_been(start, each_build):
    daemon = start(llama_server=each_build, servers=one_slot_server(), pause=NO_LINGER)
    reader = Reader(daemon, tokens=24)
    for route in ROUTES:
        daemon.admin("unload")
        whole = reader.read(route)
        daemon.admin("unload")
        heard = reader.read(route, partial(push_in, daemon, "cpu/plain"), after=[4])
        assert heard == whole
        assert continuations(daemon, heard) == ["put_back"]
        assert heard.cached_tokens == heard.prompt_tokens or route == "messages"  # which tells its cache at the start
    eventually(lambda: not files(daemon))


@pytest.mark.slow
def test_markup_that_no_client_sees_is_kept_across_a_swap(start, current):
    daemon = start(llama_server=current, servers=one_slot_server(), pause=NO_LINGER)
    reader = Reader(daemon, "after reasoning", tokens=40)
    whole = reader.read("chat")
    daemon.admin("unload")
    heard = reader.read("chat", partial(push_in, daemon, "cpu/plain"), after=[14])
    assert (heard, heard.cached_tokens) == (whole, whole.prompt_tokens)
    assert continuations(daemon, heard) == ["put_back"]


@pytest.mark.slow
def test_an_answer_whose_tokens_a_schema_has_forced_ends_as_if_it_had_not_been_put_back(start, current):
    daemon = start(llama_server=current, servers=one_slot_server(), pause=NO_LINGER)
    reader = Reader(daemon, "schema", tokens=90)
    whole = reader.read("chat")
    daemon.admin("unload")
    heard = reader.read("chat", partial(push_in, daemon, "cpu/plain"), after=[whole.events // 2])
    assert heard == whole
    assert heard.cached_tokens >= whole.prompt_tokens - 1  # a slot cannot go on without computing a token
    assert continuations(daemon, heard) == ["put_back"]

    # This sampler leaves out likely tokens at random, even at temperature 0, so the answer does not come again.
    fickle = Reader(daemon, "schema", tokens=200, extra_body={"xtc_probability": 0.7, "xtc_threshold": 0.01})
    heard = fickle.read("chat", partial(push_in, daemon, "cpu/plain"), after=[16])
    assert is_a_city(heard.content)
    assert continuations(daemon, heard) == ["put_back"]


@pytest.mark.slow
def test_a_tool_call_is_never_interrupted(start, current):
    daemon = start(llama_server=current, servers=one_slot_server(), pause=NO_LINGER)
    pushed = []
    heard = Reader(daemon, "tool", tokens=120).read("chat", lambda: pushed.append(push_in(daemon, "cpu/calls")), [4])
    assert is_a_trip(heard.arguments)
    assert continuations(daemon, heard) == []
    pushed[0].result(60)


def test_a_batch_line_keeps_what_it_has_written(start, each_build):
    daemon = start(llama_server=each_build, servers=one_slot_server(), pause=NO_LINGER)
    body = chat_body("plain", 60, "Tell me about rivers.")
    whole = daemon.http.post(CHAT_PATH, json=body).json()
    daemon.admin("unload")
    batch = submit(daemon, [request("line", body=body)])
    eventually(lambda: tokens_written(daemon, "plain") > 8)
    push_in(daemon, "cpu/plain").result(60)
    batch.wait()
    [line] = batch.outputs()
    answer = line["response"]["body"]
    assert answer["choices"] == whole["choices"]
    assert answer["usage"]["completion_tokens"] == 60
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == whole["usage"]["prompt_tokens"]
    assert 'llamasup_continuations_total{cause="put_back",target="cpu/plain"} 1.0' in daemon.http.get("/metrics").text


def tokens_written(daemon, model):
    """Returns how far the model's first slot has got, by asking its child."""
    for child in daemon.children():
        command = child.cmdline()
        url = f"http://127.0.0.1:{command[command.index('--port') + 1]}/slots"
        if daemon.model(f"cpu/{model}")["state"] == "loaded":
            slots = daemon.http.get(url, headers={"Authorization": f"Bearer {child.environ()['LLAMA_API_KEY']}"}).json()
            return slots[0].get("next_token", [{}])[0].get("n_decoded", 0)
    return 0


def test_a_line_that_is_put_back_frees_its_slot_beside_a_stream(start, each_build):
    """Build 9222 misses the disconnect of a plain request for as long as it streams to another."""
    daemon = start(llama_server=each_build, servers={"cpu": cpu(presets(big={"parallel": 2}))}, pause=NO_LINGER)
    batch = submit(daemon, [request(f"line-{number}", "big", tokens=ENDLESS) for number in range(2)])
    eventually(lambda: batch.summary["running"] == 2)
    with daemon.stream("big", headers=NOW):
        assert text_of(daemon.chat("big", headers=NOW))


def without_what_varies(answer):
    varying = ("id", "call_id", "created", "created_at", "completed_at", "timings", "prompt_tokens_details")
    varying += ("input_tokens_details",)
    return json.loads(answer.text, object_hook=lambda each: each | {name: "" for name in varying if name in each})


@pytest.mark.slow
def test_a_plain_answer_that_was_put_together_from_a_stream_is_the_same(start, each_build):
    # The tool calls are forced, so the tiny model can write them. It reads their long prompts far sooner.
    servers = one_slot_server(calling_model=TINY, **{"cache-prompt": "false"})
    daemon = start(llama_server=each_build, servers=servers, pause=NO_LINGER)
    messages = [{"role": "user", "content": "Name a city. Not 東京."}]
    thinking = {"model": "thinks", "thinking_budget_tokens": 4, "thinking": {"type": "enabled", "budget_tokens": 4}}
    calling = {
        "model": "calls",
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "max_tokens": 90,
        **FORCED_CALL,
    }
    asks = [
        (CHAT_PATH, {"messages": messages, "stop": [" is"]}),
        (CHAT_PATH, {"messages": messages, "json_schema": CITY}),
        ("/v1/completions", {"prompt": "東京"}),
        (CHAT_PATH, {"messages": messages, **thinking}),
        ("/v1/messages", {"messages": messages, **thinking}),
        ("/v1/responses", {"input": messages, **thinking}),
        (
            CHAT_PATH,
            {
                "messages": messages,
                "tools": [{"type": "function", "function": {"name": "visit", "parameters": TRIP}}],
                **calling,
            },
        ),
        (
            "/v1/responses",
            {"input": messages, "tools": [{"type": "function", "name": "visit", "parameters": TRIP}], **calling},
        ),
    ]
    for path, fields in asks:
        body = {"model": "plain", "max_tokens": 14, "temperature": 0, **fields}
        plain, assembled = (daemon.http.post(path, json=body, headers=headers) for headers in (NOW, BACKGROUND))
        assert (assembled.status_code, assembled.headers["Content-Type"]) == (200, plain.headers["Content-Type"])
        assert without_what_varies(assembled) == without_what_varies(plain)
        assert ("old mill" in assembled.text.partition('"arguments"')[2]) == ("tools" in fields)


def test_a_short_plain_answer_keeps_an_end_that_could_begin_a_stop_string(start, each_build):
    daemon = start(llama_server=each_build, servers=one_slot_server(), pause=NO_LINGER)
    ask = {"model": "plain", "tokens": 1, "logit_bias": [["A", 100]], "stop": ["Q:", "A:"]}
    assert [text_of(daemon.chat(headers=headers, **ask)) for headers in (NOW, BACKGROUND)] == ["A", "A"]


def test_the_youngest_steps_aside_before_a_shared_cache_overflows(start, each_build):
    shared = {
        "model": sliding_model(),
        "swa-full": "true",
        "parallel": 4,
        "kv-unified": "true",
        "context-shift": "false",
    }
    daemon = start(llama_server=each_build, servers={"gpu": gpu(presets(a=shared))})
    streams = [in_background(daemon.chat, "a", 1200, prompt=words(20, seed), stream=True) for seed in range(3)]
    for stream in streams:
        answer = stream.result(90)
        assert is_whole(answer)
        assert answer.text.count('"content":"') == 1200
    assert 'cause="cache_full"' in daemon.http.get("/metrics").text
    assert not daemon.status()["breakers"]


@pytest.mark.slow
def test_a_very_long_answer_steps_aside_for_a_person_who_is_overdue(start):
    daemon = start(servers={"gpu": gpu(presets("b", a={"model": CHAT, "c": 8192}), max_wait="1s")})
    with daemon.stream("a") as lines:
        first = json.loads(next(lines).removeprefix("data: "))
        person = in_background(daemon.chat, "b")
        while not person.done():
            assert json.loads(next(lines).removeprefix("data: "))["id"] == first["id"]
        assert text_of(person.result())
        eventually(lambda: daemon.model("gpu/a")["state"] == "loaded")
        assert json.loads(next(lines).removeprefix("data: "))["choices"][0]["delta"]["content"]
    assert "gpu/a: restored" in daemon.log
    eventually(lambda: 'cause="overdue"' in daemon.http.get("/metrics").text)


def test_an_answer_does_not_step_aside_for_a_swap_once_its_weights_are_gone(start, tmp_path):
    weights = shutil.copy(TINY, tmp_path / "weights.gguf")
    daemon = start(servers={"cpu": cpu(presets("b", a={"model": weights, "c": 8192}))}, pause=NO_LINGER)
    with daemon.stream("a", 4000) as lines:
        weights.unlink()
        pushed = push_in(daemon, "cpu/b")
        assert list(lines)[-1] == "data: [DONE]"
    assert pushed.result(60)


@pytest.mark.parametrize(("new_preset", "ends_whole"), [({}, False), ({"alias": "a"}, True)])
def test_a_reload_while_an_answer_is_put_aside_is_no_crash(start, load_gate, new_preset, ends_whole):
    gate = load_gate()
    roomy = {"c": 8192}
    daemon = start(servers={"cpu": cpu(presets(a=roomy, b=gate.options))}, pause=NO_LINGER)
    with daemon.stream("a", 4000) as lines:
        pushed = push_in(daemon, "cpu/b")
        eventually(lambda: daemon.model("cpu/b")["state"] == "loading")
        daemon.reload(servers={"cpu": cpu(presets(renamed=roomy | new_preset, b=gate.options))})
        gate.open()
        assert (list(lines)[-1] == "data: [DONE]") == ends_whole
    assert pushed.result(60)
    eventually(lambda: 'cause="put_back"' in daemon.http.get("/metrics").text)
    assert 'cause="crash"' not in daemon.http.get("/metrics").text


def test_a_plain_request_whose_client_has_left_frees_its_slot_beside_a_batch(start, each_build):
    daemon = start(llama_server=each_build, servers={"cpu": cpu(presets(a={"parallel": 2}))})
    submit(daemon, [request("endless", "a", tokens=ENDLESS)])
    eventually(lambda: daemon.model("cpu/a").get("running"))
    body = json.dumps(chat_body("a", ENDLESS)).encode()
    with daemon.connect(
        f"POST {CHAT_PATH} HTTP/1.1\r\nX-Llamasup-Priority: interactive\r\nContent-Length: {len(body)}", body
    ):
        eventually(lambda: [bool(each["tokens"]) for each in daemon.status()["requests"]] == [True, True])
    assert daemon.http.post(CHAT_PATH, json=chat_body("a"), headers=NOW, timeout=20).is_success
