"""Requests that each fit a shared cache all finish, however many come at once."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from llamasup.config.endpoints import ENDPOINT_AT
from llamasup.llama.prompts import demand_of
from llamasup.protocol.body import read_json
from tests.rig.batches import requests, submit
from tests.rig.daemon import CHAT_PATH, chat_body, gpu, is_whole, served_by
from tests.rig.parts import CHAT, TINY
from tests.rig.upstream import answer, begin_stream, refuse
from tests.rig.waiting import eventually, in_background

OVERFLOW = "Context size has been exceeded."
# For each route that writes, a body with this prompt and limit, and how a whole stream of it ends.
ROUTES = {
    CHAT_PATH: (lambda text, n: {"messages": [{"role": "user", "content": text}], "max_tokens": n}, "[DONE]"),
    "/v1/messages": (
        lambda text, n: {"messages": [{"role": "user", "content": text}], "max_tokens": n},
        "message_stop",
    ),
    "/v1/responses": (lambda text, n: {"input": text, "max_output_tokens": n}, "response.completed"),
    "/v1/completions": (lambda text, n: {"prompt": text, "max_tokens": n}, "[DONE]"),
    "/completion": (lambda text, n: {"prompt": text, "n_predict": n}, '"stop":true'),
}


def shipped_shape(context, model=TINY, **options):
    lines = {"threads": 1, "parallel": 4, "kv-unified": "true", "c": context, "model": model, **options}
    return {"gpu": gpu("[a]\n" + "".join(f"{key} = {value}\n" for key, value in lines.items()))}


def text(tokens, name=0):
    return f"{name} " + "word " * tokens


def all_at_once(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def reserved(daemon):
    return daemon.model("gpu/a")["shared_cache"]["reserved_tokens"]


@pytest.mark.slow
def test_twelve_agents_beside_a_batch_all_get_whole_answers(start, each_build, upstream):
    far = upstream()
    servers = shipped_shape(4096) | {"far": far.server()}
    daemon = start(llama_server=each_build, servers=servers, pools={"p": {"use": ["gpu/a", "far/m"]}})
    batch = submit(daemon, requests(8, "gpu/a", prompt=text(900), tokens=100))
    eventually(lambda: batch.done)

    def agent(number):
        share = 0.1 + 0.6 * number / 11
        return daemon.chat("p", 200, prompt=text(int(4096 * share), number), stream=number % 3 > 0)

    for number, reply in enumerate(all_at_once(agent, [5, 11, 0, 7, 2, 9, 4, 1, 10, 3, 8, 6])):
        assert served_by(reply) == "gpu/a", number
        assert is_whole(reply) or reply.json()["usage"]["completion_tokens"] == 200
    assert batch.wait()["request_counts"] == {"total": 8, "completed": 8, "failed": 0}
    assert (daemon.status()["breakers"], far.seen, daemon.loads()) == ({}, [], 1)
    assert "overflowed" not in daemon.log


def test_small_requests_run_side_by_side_though_each_asks_for_the_whole_context(start, each_build):
    daemon = start(llama_server=each_build, servers=shipped_shape(4096, CHAT))
    waiting = [daemon.unread_chat("a", 4000, prompt=text(20, number)) for number in range(4)]
    eventually(lambda: daemon.model("gpu/a").get("running") == 4)
    for connection in waiting:
        connection.close()
    eventually(lambda: reserved(daemon) == 0)


@pytest.mark.parametrize("path", ROUTES)
def test_every_route_that_writes_is_admitted_by_its_tokens(start, each_build, path):
    daemon = start(llama_server=each_build, servers=shipped_shape(2048))
    body, ending = ROUTES[path]

    def ask(number):
        fields = {"model": "a", "temperature": 0, "stream": True, "ignore_eos": True}
        return daemon.http.post(path, json=body(text(800, number), 100) | fields)

    for reply in all_at_once(ask, range(4)):
        assert (reply.status_code, ending in reply.text, OVERFLOW in reply.text) == (200, True, False)
    assert "overflowed" not in daemon.log


def test_lists_of_inputs_to_embed_are_admitted_by_their_tokens(start, each_build):
    daemon = start(llama_server=each_build, servers=shipped_shape(1024, embeddings="true", pooling="last", ub=256))

    def ask(number):
        return daemon.http.post("/v1/embeddings", json={"model": "a", "input": [text(440, number), text(430, number)]})

    assert [len(reply.json()["data"]) for reply in all_at_once(ask, range(4))] == [2] * 4
    assert "overflowed" not in daemon.log


@pytest.mark.slow
def test_a_waiting_request_is_told_the_models_own_count_of_its_prompt(start, each_build):
    daemon = start(llama_server=each_build, servers=shipped_shape(768, CHAT))
    with daemon.stream("a", 380):
        waiting = in_background(daemon.chat, "a", 1, prompt=text(400))
        reason = eventually(lambda: next((w for w in daemon.status()["queue"] if "of prompt" in w["reason"]), None))
    tokens = waiting.result().json()["usage"]["prompt_tokens"]
    assert reason["code"] == "cache_full"
    assert reason["reason"].startswith(f"it needs {tokens + 1} tokens ({tokens} of prompt, 1 kept for the answer), and")
    assert "of the 768 that the slots of a share" in reason["reason"]


def test_what_llama_cpp_will_refuse_gets_its_error_without_waiting_for_the_cache(start, each_build):
    daemon = start(llama_server=each_build, servers=shipped_shape(4096, CHAT))
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 20_000}}
    with daemon.stream("a", 4000):
        assert daemon.chat("a", prompt=[picture]).status_code == 500
        assert daemon.http.post("/completion", json={"model": "a", "prompt": text(5000)}).status_code == 400
        assert daemon.model("gpu/a")["running"] == 1


def test_a_batch_line_gives_its_tokens_to_an_interactive_request(start, each_build):
    daemon = start(llama_server=each_build, servers=shipped_shape(1280, CHAT))
    batch = submit(daemon, requests(1, "gpu/a", tokens=640))
    eventually(lambda: daemon.model("gpu/a").get("running"))
    assert served_by(daemon.chat("a", 600, prompt=text(50), stop=[" "])) == "gpu/a"
    assert batch.done == 0
    assert "overflowed" not in daemon.log


@pytest.mark.slow
def test_after_an_overflow_what_has_sent_nothing_runs_again_and_no_breaker_counts(start, each_build):
    """Each answer is far longer than any that the model has given, so all four are admitted."""
    daemon = start(llama_server=each_build, servers=shipped_shape(1024), pools={"p": {"use": ["gpu/a"]}})
    replies = all_at_once(lambda number: daemon.chat("p", 900, prompt=text(5, number)), range(4))
    assert [reply.json()["usage"]["completion_tokens"] for reply in replies] == [900] * 4
    assert "overflowed; req_" in daemon.log
    assert (daemon.status()["breakers"], daemon.loads()) == ({}, 1)

    overflows = daemon.log.count("overflowed")
    assert all(map(is_whole, all_at_once(lambda n: daemon.chat("p", 900, prompt=text(5, n), stream=True), range(4))))
    assert daemon.log.count("overflowed") == overflows, "it has not learned how long the answers are"


@pytest.mark.slow
def test_streams_that_overflow_and_may_not_continue_end_visibly_and_open_no_breaker(start, each_build):
    pools = {"p": {"use": ["gpu/a"]}}
    daemon = start(llama_server=each_build, servers=shipped_shape(1024), pools=pools, continue_streams=False)
    replies = all_at_once(lambda number: daemon.chat("p", 900, prompt=text(5, number), stream=True), range(4))
    assert all(is_whole(reply) != (OVERFLOW in reply.text) for reply in replies)
    assert any(OVERFLOW in reply.text for reply in replies)
    assert 'llamasup_failed_attempts_total{target="gpu/a"} 0.0' in daemon.http.get("/metrics").text


def test_a_request_that_overflows_the_cache_by_itself_gets_the_error_after_three_runs(start, each_build):
    daemon = start(llama_server=each_build, servers=shipped_shape(512), pools={"p": {"use": ["gpu/a"]}})
    reply = daemon.chat("p", 400, n=4)
    assert (reply.status_code, reply.json()["error"]["message"]) == (500, OVERFLOW)
    assert (daemon.log.count("runs again"), daemon.log.count("has failed")) == (2, 1)
    assert daemon.status()["breakers"] == {}


def test_another_llama_cpps_overflow_fails_over_and_opens_no_breaker(start, upstream):
    async def overflow_as_first_event(request, seen):
        if not seen.body.get("stream"):
            return await refuse(500, OVERFLOW)(request, seen)
        response = await begin_stream(request)
        await response.write(b":\n\ndata: %b\n\n" % json.dumps({"error": {"message": OVERFLOW}}).encode())
        return response

    servers = {"full": upstream(overflow_as_first_event).server(), "next": upstream().server()}
    daemon = start(servers=servers, pools={"p": {"use": ["full/m", "next/m"]}})
    assert {served_by(daemon.chat("p", stream=number % 2 == 0)) for number in range(8)} == {"next/m"}
    assert daemon.status()["breakers"] == {}


def test_the_bound_holds_for_text_of_one_token_a_byte(start):
    daemon = start(servers=shipped_shape(2048))
    for prompt in ("7" * 900, "\u4e2d\u6587" * 150, "\U0001f999" * 200, "a"):
        body = json.dumps(chat_body("a", 1, prompt), ensure_ascii=False).encode()
        usage = daemon.http.post(CHAT_PATH, content=body).json()["usage"]
        assert (
            usage["prompt_tokens"]
            <= demand_of(ENDPOINT_AT[CHAT_PATH], read_json(body, 128), 4, takes_media=False).prompt_tokens
        )


def test_a_batch_line_that_overflows_another_llama_cpp_is_run_again(start, upstream):
    async def overflow_once(request, seen):
        return await (refuse(500, OVERFLOW) if len(far.seen) == 1 else answer)(request, seen)

    far = upstream(overflow_once)
    batch = submit(start(servers={"up": far.server()}), requests(1))
    assert batch.wait()["request_counts"] == {"total": 1, "completed": 1, "failed": 0}
