"""Each kind of error is held against the right party, and only the right ones move a request to another target."""

import json
import threading

import pytest
from aiohttp import web

from tests.rig.daemon import CHAT_PATH, chat_body, gpu, is_whole, presets, served_by
from tests.rig.upstream import answer, begin_stream, chunk, hold_until, refuse
from tests.rig.waiting import eventually, in_background

ROLE_ONLY = b'data: {"choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]}\n\n'
LATE_ERROR = b'data: {"id": "a", "choices": [], "error": {"code": 502, "message": "gone", "provider": "x"}}\n\n'


def streams(*events):
    async def behaviour(request, seen):
        response = await begin_stream(request)
        await response.write(b"".join(events) + b"data: [DONE]\n\n")
        return response

    return behaviour


@pytest.fixture
def two_tiers(start, upstream):
    """Returns a function that starts the pool `p`, whose first tier behaves as told and whose second is well."""

    def make(behaviour, keys="k1", **config):
        first = upstream(behaviour)
        servers = {"first": first.server(keys_env="KEYS"), "second": upstream().server()}
        pools = {"p": {"use": ["first/m", "second/m"]}, "alone": {"use": ["first/m"]}}
        return start(servers=servers, pools=pools, env={"KEYS": keys}, **config), first

    return make


def test_a_providers_own_troubles_fail_over_and_the_last_one_is_returned(two_tiers):
    daemon, first = two_tiers(answer)
    for behaviour in [refuse(404), refuse(200, "gone"), refuse(410), refuse(402, "no credit")]:
        first.behaviour = behaviour
        assert served_by(daemon.chat("p")) == "second/m"
    assert "has no credit" in daemon.log

    first.behaviour = refuse(200, "gone")
    daemon.reload()
    reply = daemon.chat("alone")
    assert (reply.status_code, reply.json()["error"]["message"]) == (502, "gone")


def test_an_error_in_a_stream_fails_over_until_there_has_been_output(two_tiers):
    daemon, first = two_tiers(streams(b": working\n\n", ROLE_ONLY, LATE_ERROR))
    reply = daemon.chat("p", stream=True)
    assert is_whole(reply)
    assert served_by(reply) == "second/m"
    assert "assistant" not in reply.text

    first.behaviour = streams(ROLE_ONLY, chunk("half"), LATE_ERROR)
    for _ in range(2):
        assert daemon.chat("p", stream=True).content.startswith(ROLE_ONLY + chunk("half") + LATE_ERROR)
    assert list(daemon.status()["breakers"]) == ["first/m"]


def test_a_key_that_is_refused_with_403_is_taken_out_but_not_for_moderation(two_tiers):
    async def provider(request, seen):
        if seen.key == "bad":
            return web.json_response({"status": 403, "detail": "Authorization failed"}, status=403)
        if b"rude" in seen.raw:
            return web.json_response({"error": {"metadata": {"flagged_input": "Authorization failed"}}}, status=403)
        return await answer(request, seen)

    daemon, _ = two_tiers(provider, keys="bad,good")
    assert [daemon.chat("p", prompt="rude").status_code for _ in range(4)] == [403] * 4
    assert {served_by(daemon.chat("p")) for _ in range(4)} == {"first/m"}
    assert [key["rejected"] for key in daemon.server("first")["keys"]] == [True, False]


def test_a_target_that_lacks_a_route_is_skipped_for_that_route_alone(two_tiers):
    async def chat_only(request, seen):
        return await answer(request, seen) if seen.path == CHAT_PATH else web.Response(status=404, text="Not Found")

    daemon, first = two_tiers(chat_only)
    for _ in range(4):
        assert served_by(daemon.http.post("/v1/messages", json=chat_body("p"))) == "second/m"
    assert len(first.seen) == 1
    assert served_by(daemon.chat("p")) == "first/m"
    assert daemon.http.post("/v1/messages", json=chat_body("alone")).status_code == 404
    assert "first/m does not serve /v1/messages" in daemon.cli("explain", "p").stdout


def test_a_batch_stores_no_error_as_an_answer_and_outwaits_a_provider(start, upstream, tmp_path):
    provider = upstream(refuse(200, "gone"))
    daemon = start(servers={"up": provider.server()})
    lines = [{"custom_id": str(n), "method": "POST", "url": CHAT_PATH, "body": chat_body("up/m")} for n in range(5)]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert daemon.cli("batch", "submit", tmp_path / "in.jsonl").returncode == 0

    waiting = eventually(lambda: [batch for batch in daemon.status()["batches"] if batch["reason"]])
    assert (waiting[0]["completed"], waiting[0]["failed"]) == (0, 0)

    provider.behaviour = answer
    eventually(lambda: daemon.status()["batches"][0]["completed"] == 5)


def test_the_clients_mistakes_send_nothing_to_the_cloud(start, upstream, each_build):
    cloud = upstream()
    embedder = {"embeddings": "true", "pooling": "mean", "b": 64, "ub": 64}
    servers = {"gpu": gpu(presets("a", e=embedder), models_max=2), "cloud": cloud.server()}
    pools = {"vectors": {"use": ["gpu/e", "cloud/m"]}, "chat": {"use": ["gpu/a", "cloud/m"]}}
    daemon = start(servers=servers, pools=pools, llama_server=each_build)
    picture = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
    mistakes = [
        ("/v1/embeddings", {"model": "vectors", "input": "word " * 200}),
        (CHAT_PATH, chat_body("chat", prompt=picture)),
        (CHAT_PATH, chat_body("chat", grammar="root ::= (")),
        (CHAT_PATH, chat_body("chat", tools=[{"type": "nonsense"}])),
        (CHAT_PATH, {"model": "chat", "messages": [{"content": 5}]}),
        ("/v1/completions", {"model": "chat", "prompt": "a", "echo": True, "n": "two", "lora": 5}),
        ("/v1/messages", {"model": "chat"}),
        ("/v1/responses", {"model": "chat"}),
    ]
    for path, body in mistakes * 2:
        assert daemon.http.post(path, json=body).headers["X-Llamasup-Target"].startswith("gpu/"), body
    assert not cloud.seen
    assert daemon.status()["breakers"] == {}


def test_parked_background_work_makes_no_pool_spill(start, upstream):
    pool = {"use": ["gpu/a", "cloud/m"], "spill_after": "0s"}
    daemon = start(servers={"gpu": gpu(presets("a", "b")), "cloud": upstream().server()}, pools={"p": pool})
    assert served_by(daemon.chat("p")) == "gpu/a"
    with daemon.unread_chat("b", service_tier="flex"):
        daemon.wait_for_queue(1)
        assert served_by(daemon.chat("p")) == "gpu/a"


def test_a_models_error_keeps_its_type_and_fields_after_a_keep_alive(start):
    daemon = start(servers={"gpu": gpu(presets(a={"c": 256, "context-shift": "false"}))}, keep_alive="10ms")
    late = daemon.chat("a", prompt="word " * 600, stream=True)
    assert late.status_code == 200
    error = json.loads(late.text.rpartition("data: ")[2])["error"]
    assert (error["type"], error["n_ctx"]) == ("exceed_context_size_error", 256)


def test_a_plain_answer_to_a_streamed_request_becomes_a_whole_stream_after_a_keep_alive(two_tiers):
    async def never_streams(request, seen):
        return web.json_response({"choices": [{"message": {"content": "fine"}}]})

    release = threading.Event()
    daemon, _ = two_tiers(hold_until(release, then=never_streams), keep_alive="10ms")
    with daemon.stream("alone") as lines:
        release.set()
        events = [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]
    assert json.loads(events[0])["choices"][0]["delta"] == {"content": "fine"}
    assert events[1:] == ["[DONE]"]


def test_a_probe_uses_the_limit_that_a_reasoning_model_takes(two_tiers):
    async def reasoner(request, seen):
        if "max_tokens" in seen.body:
            return await refuse(400, "Use 'max_completion_tokens' instead.")(request, seen)
        if seen.body["max_completion_tokens"] < 16 or seen.body["model"] == "ponders":
            text = "Could not finish the message because max_tokens or model output limit was reached."
            return await refuse(400, text)(request, seen)
        return await answer(request, seen)

    daemon, _ = two_tiers(reasoner)
    for name, text in (("first/m", "fine"), ("first/ponders", "")):
        sample = daemon.admin("probe", name=name, agreed={name: []}).json()
        assert (sample["outcome"], sample["text"]) == ("alive", text)


def test_background_requests_leave_room_for_an_interactive_body(start, upstream):
    release = threading.Event()
    slow = upstream(hold_until(release))
    servers = {"slow": slow.server(priority="background"), "quick": upstream().server()}
    daemon = start(servers=servers, limits={"body": "1MiB", "queued_bytes": "1MiB"})
    held = []
    for count in range(1, 8):
        held.append(in_background(daemon.chat, "slow/m", prompt="a" * 100_000))
        eventually(lambda count=count: slow.in_flight == count)

    assert daemon.chat("slow/m", prompt="a" * 100_000).json()["error"]["code"] == "queue_full"
    assert served_by(daemon.chat("quick/m", prompt="a" * 200_000)) == "quick/m"
    release.set()
    assert {request.result().status_code for request in held} == {200}
