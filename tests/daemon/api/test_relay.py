"""What passes between a client and an upstream: bytes, keep-alives, cut streams and limits."""

import asyncio
import gzip
import json
import threading

import anthropic
import httpx
import openai
import pytest

from tests.rig.daemon import CHAT_PATH, NEVER_CONTINUED, Daemon, chat_body, error_of, gpu, is_whole, presets, served_by
from tests.rig.parts import CHAT
from tests.rig.reports import explain
from tests.rig.upstream import Upstream, answer, begin_stream, chunk, cut_stream, hold_until, refuse, stay_silent
from tests.rig.waiting import eventually, in_background

pytestmark = pytest.mark.xdist_group("relay")
MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
USAGE = b'data: {"choices": [], "usage": {"prompt_tokens": 1000, "completion_tokens": 100}}\n\n'
DONE = b"data: [DONE]\n\n"


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    upstream = Upstream()
    limits = {"body": "1MiB", "queued_bytes": "2MiB", "json_depth": 20}
    servers = {"up": upstream.server(price={"input": 3, "output": 15}), "hasty": upstream.server(timeout="2s")}
    with Daemon(tmp_path_factory.mktemp("relay"), servers=servers, limits=limits) as daemon:
        yield daemon, upstream
        assert "Traceback" not in daemon.log
    upstream.close()


@pytest.fixture
def daemon(rig):
    return rig[0]


@pytest.fixture
def up(rig):
    rig[1].behaviour = answer
    rig[1].seen = []
    return rig[1]


def test_tools_and_images_pass_untouched_and_our_query_and_key_do_not(daemon, up):
    rest = '"tools":[{"type":"function","function":{"name":"f","parameters":{"b":1.10,"a":1e400}}}],'
    rest += '"x":"data:image/png;base64,AA\\/A=\\u00e9"'
    headers = {"Authorization": "Bearer clients-key", "x-api-key": "clients-key", "Cookie": "a=b"}
    daemon.http.post(f"{CHAT_PATH}?autoload=true", content=f'{{"model":"up/m",{rest}}}', headers=headers)
    (seen,) = up.seen
    assert (seen.path, seen.raw.decode()) == (CHAT_PATH, f'{{"model":"m",{rest}}}')
    assert headers.keys().isdisjoint(seen.headers)


def test_the_client_has_the_first_chunk_before_the_second_is_sent(daemon, up):
    first_arrived = threading.Event()

    async def in_two_parts(request, seen):
        async def rest(request, seen):
            await response.write(chunk("two")[10:] + b"data: [DONE]\n\n")
            return response

        response = await begin_stream(request)
        await response.write(chunk("one") + chunk("two")[:10])
        return await hold_until(first_arrived, rest)(request, seen)

    up.behaviour = in_two_parts
    with daemon.stream("up/m") as lines:
        first_arrived.set()
        assert list(lines) == [chunk("two").decode().strip(), "data: [DONE]"]


def test_a_stream_without_its_terminator_raises_in_each_sdk(daemon, up):
    up.behaviour = cut_stream
    client = openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="none")
    with pytest.raises(openai.APIError, match="broke off"):
        list(client.chat.completions.create(model="up/m", messages=MESSAGES, stream=True))
    with pytest.raises(openai.APIError, match="broke off"):
        list(client.responses.create(model="up/m", input="Hi", stream=True))
    with pytest.raises(anthropic.APIError, match="broke off"):
        messages = anthropic.Anthropic(base_url=daemon.url, api_key="none").messages
        list(messages.create(model="up/m", messages=MESSAGES, max_tokens=1, stream=True))
    assert len(up.seen) == 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_closes_the_upstream(daemon, up, stream):
    up.behaviour = stay_silent
    with daemon.unread_chat("up/m", stream=stream):
        eventually(lambda: up.seen)
    eventually(lambda: up.seen[0].was_abandoned)


def ended(daemon, reply):
    """The explanation of a request, once the daemon has recorded its end."""
    request_id = reply.headers["X-Request-Id"]
    return eventually(lambda: (found := explain(daemon, request_id))["outcome"] != "running" and found)


def send_and_linger(events, released, ports=None):
    """An upstream that ends its transfer only once `released` is set. `ports` collects where its calls came from."""

    async def behaviour(request, seen):
        if ports is not None:
            ports.append(request.transport.get_extra_info("peername")[1])
        response = await begin_stream(request)
        await response.write(events)
        return await hold_until(released, lambda *_: asyncio.sleep(0, response))(request, seen)

    return behaviour


def test_a_client_that_leaves_at_the_end_event_was_answered_and_the_connection_is_used_again(daemon, up):
    ports = []
    for _ in range(2):
        up.behaviour = send_and_linger(chunk("a") + USAGE + DONE, released := threading.Event(), ports)
        with daemon.http.stream("POST", CHAT_PATH, json=chat_body("up/m", stream=True)) as reply:
            assert "data: [DONE]" in reply.iter_lines()
        request = ended(daemon, reply)
        assert (request["outcome"], request["attempts"][0]["outcome"]) == ("ok", "ok")
        assert (request["tokens"]["output"], request["cost"]) == (100, pytest.approx(0.0045))
        released.set()
        eventually(lambda: not up.in_flight)
        daemon.status()  # the daemon reads the end of the transfer before it answers this
    assert ports[0] == ports[1]


def test_an_upstream_that_never_ends_its_transfer_has_answered_all_the_same(daemon, up):
    up.behaviour = send_and_linger(chunk("a") + DONE, threading.Event())
    reply = daemon.chat("hasty/m", stream=True)
    assert (is_whole(reply), ended(daemon, reply)["outcome"]) == (True, "ok")
    eventually(lambda: up.seen[0].was_abandoned)


@pytest.mark.parametrize(
    ("last", "outcome"),
    [(chunk("last"), "cancelled"), (b'data: {"error": {"message": "last"}}\n\n', "upstream_failed")],
    ids=["midway", "at its error"],
)
def test_a_client_that_leaves_a_stream_that_is_not_whole_keeps_its_tokens_and_its_error(daemon, up, last, outcome):
    up.behaviour = send_and_linger(chunk("a") + USAGE + last, threading.Event())
    with daemon.http.stream("POST", CHAT_PATH, json=chat_body(f"up/{outcome}", stream=True)) as reply:
        assert any("last" in line for line in reply.iter_lines())
    request = ended(daemon, reply)
    assert (request["outcome"], request["tokens"]["input"], request["tokens_per_second"]) == (outcome, 1000, None)
    assert len(up.seen) == 1


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"null", b'{"model": 1}', b"{}", b'{"model": "up/m"} x', b'{"model": "up/m", "a": "\xff"}'],
)
def test_bad_json_is_a_400(daemon, up, body):
    assert error_of(daemon.http.post(CHAT_PATH, content=body)) == (400, "bad_request")
    assert not up.seen


def test_nesting_is_limited_but_brackets_in_text_are_not_nesting(daemon, up):
    def nested(depth):
        return b'{"model": "up/m", "a": ' + b"[" * depth + b"]" * depth + b"}"

    assert daemon.http.post(CHAT_PATH, content=nested(19)).status_code == 200
    for depth in (20, 400_000):
        assert "json_depth" in daemon.http.post(CHAT_PATH, content=nested(depth)).json()["error"]["message"]
    assert daemon.chat("up/m", prompt='\\"[{' * 500 + "\\").status_code == 200


def test_a_large_body_is_refused_before_it_is_sent(daemon):
    with daemon.connect(f"POST {CHAT_PATH} HTTP/1.1\r\nContent-Length: 2000000") as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")


def test_a_client_that_waits_for_100_continue_as_curl_does_gets_its_error(daemon):
    with daemon.connect(f"POST {CHAT_PATH} HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 1") as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 100")
        connection.sendall(b"{")
        assert connection.recv(4096).startswith(b"HTTP/1.1 400")


def test_a_body_is_measured_as_it_arrives_and_as_it_unpacks(daemon):
    big = json.dumps(chat_body("up/m", prompt="x" * 2**20)).encode()
    assert error_of(daemon.http.post(CHAT_PATH, content=iter([big]))) == (413, "body_too_large")
    packed = {"headers": {"Content-Encoding": "gzip"}}
    assert error_of(daemon.http.post(CHAT_PATH, content=gzip.compress(big), **packed)) == (413, "body_too_large")
    assert daemon.http.post(CHAT_PATH, content=b"not gzip", **packed).status_code == 400


def test_the_bytes_held_by_all_requests_are_limited(daemon, up):
    up.behaviour = hold_until(released := threading.Event())
    large = {"model": "up/m", "prompt": "x" * 900_000}
    held = [in_background(daemon.chat, **large) for _ in range(2)]
    eventually(lambda: len(up.seen) == 2)
    assert error_of(daemon.chat(**large)) == (503, "queue_full")
    released.set()
    assert all(served_by(future.result()) for future in held)
    assert served_by(daemon.chat(**large)) == "up/m"


def test_a_clients_text_stays_text_in_headers_and_in_the_log(daemon, up):
    up.behaviour = refuse(500)
    reply = daemon.chat("up/a\r\nX-Evil: é")
    assert reply.headers["X-Llamasup-Target"] == "up/a%0D%0AX-Evil: %C3%A9"
    assert "\nX-Evil" not in daemon.log
    assert error_of(daemon.chat("up/m", headers={"X-Llamasup-Priority": "urgent"})) == (400, "bad_request")
    assert daemon.http.post(CHAT_PATH, content=rb'{"model": "\ud800"}').status_code == 400


def test_keep_alives_carry_every_sdk_through_a_wait_longer_than_its_timeout(start, load_gate):
    gate = load_gate()
    daemon = start(servers={"gpu": gpu(presets(chat={"model": CHAT, "c": 1024, **gate.options}))}, keep_alive="100ms")
    impatient = {"api_key": "none", "max_retries": 0, "timeout": 2}
    client = openai.OpenAI(base_url=f"{daemon.url}/v1", **impatient)
    messages = anthropic.Anthropic(base_url=daemon.url, **impatient).messages
    ask = {"model": "chat", "messages": MESSAGES, "max_tokens": 2, "extra_body": {"ignore_eos": True}}

    def responses():
        events = list(client.responses.create(model="chat", input="1, 2, 3,", max_output_tokens=2, stream=True))
        assert events[0].type == "response.created"
        assert [event.type for event in events].count("response.in_progress") > 2
        assert len({event.response.id for event in events if hasattr(event, "response")}) == 1
        return events[-1].response.usage.output_tokens

    def anthropic_stream():
        with messages.stream(**ask) as stream:
            return stream.get_final_message().usage.output_tokens

    answers = [
        in_background(lambda: client.chat.completions.create(**ask).choices),
        in_background(lambda: list(client.chat.completions.create(stream=True, **ask))),
        in_background(lambda: messages.create(**ask).usage.output_tokens),
        in_background(anthropic_stream),
        in_background(responses),
    ]
    eventually(lambda: all(waiter["seconds"] > 2.5 for waiter in daemon.wait_for_queue(5)))
    gate.open()
    assert all(future.result() for future in answers)


def test_a_keep_alive_does_not_empty_the_output_of_a_providers_responses_stream(start, upstream):
    async def begin_and_stay_silent(request, seen):
        response = await begin_stream(request)
        for event in (
            {"type": "response.created", "response": {"id": "resp_1", "output": []}},
            {"type": "response.output_text.delta", "delta": "Paris"},
        ):
            await response.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())
        return await stay_silent(request, seen)

    daemon = start(servers={"up": upstream(begin_and_stay_silent).server()}, keep_alive="50ms")
    with daemon.http.stream("POST", "/v1/responses", json={"model": "up/m", "input": "Hi", "stream": True}) as reply:
        names = (line.removeprefix("event: ") for line in reply.iter_lines() if line.startswith("event: "))
        assert "response.output_text.delta" in names
        assert next(names) == "keepalive"


def test_events_that_we_add_to_a_responses_stream_carry_its_id(start):
    daemon = start(servers={"gpu": gpu(presets("a"))}, keep_alive="50ms")
    daemon.chat("a")
    client = openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="none", max_retries=0, default_headers=NEVER_CONTINUED)
    with client.responses.create(
        model="a", input="Hi", temperature=0, stream=True, extra_body={"ignore_eos": True}
    ) as stream:
        answer_id = next(stream).response.id
        next(event for event in stream if event.type == "response.output_text.delta")
        (child,) = daemon.children()
        child.suspend()
        assert next(event for event in stream if event.type == "response.in_progress").response.id == answer_id
        child.kill()
        assert next(event for event in stream if event.type == "response.failed").response.id == answer_id
        with pytest.raises(openai.APIError, match="broke off"):
            list(stream)


def test_a_stream_of_several_completions_is_whole_only_after_the_last(start, each_build):
    daemon = start(llama_server=each_build, servers={"gpu": gpu(presets(a={"parallel": 2}))})
    ask = {"model": "a", "stream": True, "temperature": 0, "ignore_eos": True}
    shapes = [([5, "a", 6], 1, 1), (["a", [5, 6], "b"], 1, 3), ("a", 2, 2), (["a", "b"], 2, 4)]
    for prompt, choices, answers in shapes:
        text = daemon.http.post("/completion", json=ask | {"prompt": prompt, "n_cmpl": choices, "n_predict": 2}).text
        assert (text.count('"stop":true'), '"error"' in text) == (answers, False)

    # Two slots write the first two answers, so most of the others are still to come when one has ended.
    with daemon.http.stream("POST", "/completion", json=ask | {"prompt": ["a"] * 500, "n_predict": 50}) as response:
        lines = filter(None, response.iter_lines())
        next(line for line in lines if '"stop":true' in line)
        (child,) = daemon.children()
        child.kill()
        assert "broke off" in list(lines)[-1]


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_after_a_keep_alive_does_not_look_like_an_answer(start, upstream, stream):
    up = upstream(hold_until(has_begun := threading.Event(), refuse(400, "exceeds the available context size")))
    daemon = start(servers={"up": up.server()}, keep_alive="50ms")
    with daemon.http.stream("POST", CHAT_PATH, json=chat_body("up/m", stream=stream)) as reply:
        assert reply.status_code == 200
        has_begun.set()
        if stream:
            last_event = json.loads(reply.read().split(b"data: ")[-1])
            assert last_event["error"]["message"] == "exceeds the available context size"
        else:
            with pytest.raises(httpx.TransportError):
                reply.read()


def test_a_wrong_method_is_told_from_a_wrong_path(daemon):
    wrong_method = daemon.http.get(CHAT_PATH)
    assert error_of(wrong_method) == (405, "method_not_allowed")
    assert "takes POST." in wrong_method.text
    assert error_of(daemon.http.post("/")) == (405, "method_not_allowed")
    assert error_of(daemon.http.post("/v1/v1/chat/completions")) == (404, "not_found")
