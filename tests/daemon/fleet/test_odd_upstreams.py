"""Providers that answer in odd but legal ways, and what the client and the reports then say."""

import asyncio
import json

import anthropic
import openai
import pytest
from aiohttp import web

from tests.rig.daemon import chat_body, served_by
from tests.rig.reports import Scraped
from tests.rig.upstream import answer, begin_stream, chunk, refuse, stay_silent

MESSAGES = [{"role": "user", "content": "Hi"}]
AFTER_A_KEEP_ALIVE = 0.4  # seconds, with `keep_alive` at 100 ms


def data(value):
    return f"data: {json.dumps(value)}\n\n".encode()


def event(kind, **fields):
    return f"event: {kind}\n".encode() + data({"type": kind, **fields})


def streams(*events, then=None):
    async def behaviour(request, seen):
        response = await begin_stream(request)
        await response.write(b"".join(events))
        return await then(request, seen) if then else response

    return behaviour


def message_start(tokens=3):
    usage = {"input_tokens": tokens, "output_tokens": 1}
    return event("message_start", message={"id": "m", "role": "assistant", "content": [], "usage": usage})


EMPTY_BLOCK = event("content_block_start", index=0, content_block={"type": "text", "text": ""})
TEXT = event("content_block_delta", index=0, delta={"type": "text_delta", "text": "fine"})
OVERLOADED = event("error", error={"type": "overloaded_error", "message": "Overloaded"})
WHOLE_MESSAGE = (message_start(), EMPTY_BLOCK, TEXT, event("content_block_stop", index=0), event("message_stop"))
GONE = data({"error": {"code": 502, "message": "gone"}})


def whole_response(answer_id):
    response = {"id": answer_id, "object": "response", "output": []}
    return event("response.created", response=response), event("response.completed", response=response)


@pytest.fixture
def two_tiers(start, upstream):
    def make(behaviour, fallback=answer, keys="k1", a=None, b=None, **config):
        first, second = upstream(behaviour), upstream(fallback)
        servers = {"a": first.server(keys_env="KEYS", **(a or {})), "b": second.server(**(b or {}))}
        pools = {"p": {"use": ["a/m", "b/m"]}, "alone": {"use": "a/m"}, "other": {"use": "b/m"}}
        return start(servers=servers, pools=pools, env={"KEYS": keys}, **config), first, second

    return make


def client_of(daemon):
    return openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="none", max_retries=0)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("body", [b"", b"\n\n\n"])
def test_an_empty_200_goes_to_the_next_target(two_tiers, body, stream):
    async def empty(request, seen):
        return web.Response(body=body, content_type="application/json")

    daemon, _, _ = two_tiers(empty)
    replies = [daemon.chat("p", stream=stream) for _ in range(3)]
    seen = [served_by(reply) for reply in replies], list(daemon.status()["breakers"])
    assert seen == (["b/m"] * 3, ["a/m"])


def test_a_plain_answer_that_is_cut_goes_to_the_next_target(two_tiers):
    async def dies_in_mid_answer(request, seen):  # with no length, the end of the connection ends the body
        head = b"HTTP/1.0 200 OK\r\nContent-Type: application/json\r\n\r\n"
        request.transport.write(head + b'{"choices": [{"message": {"content": "ha')
        request.transport.close()
        return await stay_silent(request, seen)

    daemon, _, _ = two_tiers(dies_in_mid_answer)
    assert served_by(daemon.chat("p")) == "b/m"


@pytest.mark.parametrize(
    "opening",
    [
        pytest.param(data({"id": "", "choices": [], "prompt_filter_results": [{"prompt_index": 0}]}), id="no_choices"),
        pytest.param(chunk(""), id="empty_content"),
    ],
)
def test_an_error_before_any_output_fails_over_in_chat(two_tiers, opening):
    daemon, _, _ = two_tiers(streams(opening, GONE))
    chunks = client_of(daemon).chat.completions.create(model="p", messages=MESSAGES, stream=True)
    assert [each.choices[0].delta.content for each in chunks if each.choices] == ["fine"]


def test_an_error_before_any_output_fails_over_in_messages(two_tiers):
    daemon, _, _ = two_tiers(streams(message_start(), EMPTY_BLOCK, event("ping"), OVERLOADED), streams(*WHOLE_MESSAGE))
    client = anthropic.Anthropic(base_url=daemon.url, api_key="none", max_retries=0)
    with client.messages.stream(model="p", messages=MESSAGES, max_tokens=4) as stream:
        assert stream.get_final_text() == "fine"


def test_an_error_before_any_output_fails_over_in_responses_without_event_names(two_tiers):
    created = data({"type": "response.created", "response": {"id": "resp_a", "output": []}})
    failed = data({"type": "response.failed", "response": {"id": "resp_a", "error": {"code": "server_error"}}})
    daemon, _, _ = two_tiers(streams(created, failed), streams(*whole_response("resp_b")))
    with client_of(daemon).responses.stream(model="p", input="Hi") as stream:
        assert stream.get_final_response().id == "resp_b"


def test_a_status_that_is_written_as_a_string_is_the_requests(two_tiers):
    daemon, _, second = two_tiers(streams(data({"error": {"message": "too long", "type": "None", "code": "400"}})))
    statuses = [daemon.chat("p", stream=True).status_code for _ in range(3)]
    assert (statuses, len(second.seen), daemon.status()["breakers"]) == ([400] * 3, 0, {})


def test_a_status_that_is_written_as_a_string_rests_the_key(two_tiers):
    async def limits_one_key(request, seen):
        limited = streams(data({"error": {"message": "slow down", "code": "429"}}))
        return await (limited if seen.key == "k1" else answer)(request, seen)

    daemon, first, _ = two_tiers(limits_one_key, keys="k1,k2")
    assert [daemon.chat("alone", stream=True).status_code for _ in range(4)] == [200] * 4
    assert [seen.key for seen in first.seen].count("k1") == 1


@pytest.mark.parametrize("form", ["data: %s\n", "%s"], ids=["no_blank_line", "bare_json"])
def test_an_error_that_ends_a_stream_without_a_blank_line_is_read(two_tiers, form):
    error = json.dumps({"error": {"message": "too long", "code": 400}})
    daemon, first, _ = two_tiers(streams((form % error).encode()))
    reply = daemon.chat("alone", stream=True)
    assert (reply.status_code, reply.json()["error"]["message"], len(first.seen)) == (400, "too long", 1)


@pytest.mark.parametrize("trouble", ["no_route", "open_breaker"])
def test_the_third_attempt_takes_a_good_key_if_the_other_server_is_of_no_use(two_tiers, trouble):
    async def only_the_third_key(request, seen):
        return await (answer if seen.key == "k3" else refuse(429))(request, seen)

    async def lacks_the_route(request, seen):
        return web.Response(status=404, text="Not Found")

    fallback = lacks_the_route if trouble == "no_route" else refuse(500)
    daemon, first, _ = two_tiers(only_the_third_key, fallback, keys="k1,k2,k3")
    for _ in range(3):
        daemon.http.post("/v1/messages", json=chat_body("other"))
    reply = daemon.http.post("/v1/messages", json=chat_body("p"))
    assert (reply.status_code, [seen.key for seen in first.seen]) == (200, ["k1", "k2", "k3"])


def test_a_target_is_not_billed_for_the_tokens_of_an_earlier_one(two_tiers):
    price = {"price": {"input": 10, "output": 10}}
    daemon, _, _ = two_tiers(streams(message_start(100_000)), refuse(500), b=price)
    assert daemon.http.post("/v1/messages", json=chat_body("p", stream=True)).status_code == 500
    assert not [sample for sample in Scraped(daemon).samples if sample.name == "llamasup_cost_total" and sample.value]


@pytest.mark.parametrize("ending", [None, stay_silent], ids=["cut", "dead_air"])
def test_a_stream_that_fails_keeps_its_tokens(two_tiers, ending):
    settings = {"price": {"input": 10, "output": 0}, "timeout": "1s"}
    daemon, _, _ = two_tiers(streams(message_start(100_000), EMPTY_BLOCK, TEXT, then=ending), a=settings)
    assert "upstream_failed" in daemon.http.post("/v1/messages", json=chat_body("p", stream=True)).text
    assert Scraped(daemon)("cost_total") == 1


def slow_responses(answer_id):
    async def behaviour(request, seen):
        if seen.body.get("previous_response_id", answer_id) != answer_id:
            return await refuse(400, "The previous response was not found.")(request, seen)
        await asyncio.sleep(AFTER_A_KEEP_ALIVE)
        return await streams(*whole_response(answer_id))(request, seen)

    return behaviour


@pytest.mark.parametrize("answer_id", ["resp_1", "resp_bGl0+ZW/xsbQ=="])
def test_a_responses_stream_has_one_id_after_a_keep_alive(two_tiers, answer_id):
    daemon, _, _ = two_tiers(slow_responses(answer_id), keep_alive="100ms")
    with client_of(daemon).responses.stream(model="alone", input="Hi") as stream:
        assert stream.get_final_response().id.startswith("req_")


def test_a_response_that_had_a_keep_alive_can_be_followed_up(two_tiers):
    daemon, _, _ = two_tiers(slow_responses("resp_1"), keep_alive="100ms")
    client = client_of(daemon)
    with client.responses.stream(model="alone", input="Hi") as stream:
        first = stream.get_final_response()
    with client.responses.stream(model="alone", input="And?", previous_response_id=first.id) as stream:
        assert stream.get_final_response().id != first.id


def test_a_late_400_of_another_llamasup_is_the_requests(start, upstream):
    async def late_400(request, seen):
        await asyncio.sleep(AFTER_A_KEEP_ALIVE)
        return web.json_response({"error": {"code": 400, "message": "too long"}}, status=400)

    model, fallback = upstream(late_400), upstream()
    inner = start(servers={"up": model.server()}, pools={"m": {"use": "up/m"}}, keep_alive="100ms")
    servers = {"a": {"url": f"{inner.url}/v1", "private": True}, "b": fallback.server()}
    daemon = start(servers=servers, pools={"p": {"use": ["a/m", "b/m"]}})
    statuses = [daemon.chat("p").status_code for _ in range(2)]
    assert (statuses, len(model.seen), len(fallback.seen), daemon.status()["breakers"]) == ([400, 400], 2, 0, {})
