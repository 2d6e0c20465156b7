"""A stream that is put aside loses nothing that its client still needs."""

import asyncio
import json

import pytest

from llamasup.backends.base import Discard, Exchange
from llamasup.backends.followers import SteppingAside
from llamasup.config.endpoints import CHAT
from llamasup.history.trace import Trace
from llamasup.policy.cuts import Cut
from llamasup.protocol.answers.shape import Sent
from llamasup.protocol.answers.transcript import Transcript
from llamasup.protocol.body import read_json
from llamasup.protocol.call import Call
from llamasup.protocol.dialects import dialect_of
from llamasup.protocol.stream import Stream


class WillingLease:
    """Stands in for a lease on an instance that can put any answer aside."""

    def __init__(self):
        self.instance = self
        self.was_checked = asyncio.Event()
        self.was_interrupted = False

    async def check_can_be_put_aside(self, call, sent):
        self.was_checked.set()

    def interrupt(self, cause):
        self.was_interrupted = True


def text_event(text):
    return f"data: {json.dumps({'id': 'a', 'choices': [{'delta': {'content': text}}]})}\n\n"


@pytest.mark.parametrize(("end", "is_interrupted"), [("", True), ("data: [DONE]\n\n", False)])
def test_a_stream_is_put_aside_at_the_next_word_unless_its_end_has_come_with_that_word(end, is_interrupted):
    call = Call(CHAT, read_json(b'{"messages": [{"role": "user", "content": "Hi"}], "stream": true}', 10))
    stream = Stream(dialect_of(CHAT))
    lease = WillingLease()
    follower = SteppingAside(
        Transcript(CHAT, call.body, Sent("weights")), None, lease, Exchange(call, Trace(), Discard())
    )

    async def put_back_between_two_words():
        follower.pass_on(stream.feed(text_event("One ").encode()))
        follower.on_put_back(Cut.OVERDUE)
        await lease.was_checked.wait()

    asyncio.run(put_back_between_two_words())
    events = stream.feed(f"{text_event('two')}{text_event(' three')}{end}".encode())
    assert follower.pass_on(events) == (events[:1] if is_interrupted else events)
    assert lease.was_interrupted == is_interrupted
