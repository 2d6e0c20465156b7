"""What the relay passes on of an upstream's stream, and how it reports one that goes wrong."""

import asyncio

import pytest

from llamasup.backends.base import AttemptFailed, Discard, Exchange
from llamasup.backends.relay import Upstream, new_session, relay
from llamasup.config.endpoints import CHAT
from llamasup.history.trace import Trace
from llamasup.llama.faults import diagnose
from llamasup.policy.attempts import Fault
from llamasup.protocol.body import read_json
from llamasup.protocol.call import Call
from llamasup.system.timers import Timers

HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n"
COMMENT = b": still here\n\n"
WORD = b'data: {"choices":[{"index":0,"delta":{"content":"Hi"}}]}\n\n'
ERROR = b'data: {"error":{"code":503,"message":"overloaded"}}\n\n'
END = b"data: [DONE]\n\n"


class Client(Discard):
    def __init__(self):
        self.received = b""

    async def send_events(self, events):
        self.received += b"".join(event.raw for event in events)


@pytest.fixture
def client():
    return Client()


def relayed(client, stream, *, then_hangs=False, **timeouts):
    """Returns the relay's reply, for an upstream that sends `stream` and then closes its connection."""
    body = read_json(b'{"stream":true}', 128)

    async def answer(reader, writer):
        await reader.readuntil(body.raw)
        writer.write(HEAD + stream)
        if then_hangs:
            await reader.read()
        writer.close()

    async def main():
        async with await asyncio.start_server(answer, "127.0.0.1") as server, new_session() as http:
            _, port = server.sockets[0].getsockname()
            upstream = Upstream(http, f"http://127.0.0.1:{port}", {}, body.raw, diagnose, **timeouts)
            return await relay(upstream, Exchange(Call(CHAT, body), Trace(), client), Timers())

    return asyncio.run(main())


def test_a_whole_stream_is_passed_on_from_its_first_output(client):
    reply = relayed(client, COMMENT + WORD + END)
    assert (reply.status, reply.error, client.received) == (200, None, WORD + END)


def test_an_error_before_any_output_becomes_a_plain_reply_that_the_client_has_not_seen(client):
    reply = relayed(client, COMMENT + ERROR)
    assert (reply.status, reply.error.message, client.received) == (503, "overloaded", b"")


def test_an_error_after_output_ends_the_stream(client):
    reply = relayed(client, WORD + ERROR)
    assert (reply.body, reply.error.message, client.received) == (None, "overloaded", WORD + ERROR)


def test_a_stream_without_its_end_has_crashed_and_its_half_event_is_withheld(client):
    with pytest.raises(AttemptFailed) as failure:
        relayed(client, WORD + WORD[:20])
    assert (failure.value.fault, client.received) == (Fault.CRASHED, WORD)


@pytest.mark.parametrize(("stream", "timeout"), [(COMMENT, "first_event_seconds"), (WORD, "silence_seconds")])
def test_silence_is_dead_air(client, stream, timeout):
    with pytest.raises(AttemptFailed) as failure:
        relayed(client, stream, then_hangs=True, **{timeout: 0.05})
    assert failure.value.fault is Fault.DEAD_AIR


def test_an_upstream_that_falls_silent_after_its_end_event_has_answered(client):
    reply = relayed(client, WORD + END, then_hangs=True, silence_seconds=0.05)
    assert (reply.error, client.received) == (None, WORD + END)
