import json

import pytest

from llamasup.config.endpoints import COMPLETIONS, MESSAGES, RESPONSES
from llamasup.llama.as_chat import as_chat
from llamasup.llama.prompts import MAX_TAKEN_APART_BYTES
from llamasup.protocol.body import read_json

HI = {"role": "user", "content": "Hi"}


def restated(endpoint, **fields):
    chat = as_chat(endpoint, read_json(json.dumps({"model": "a", **fields}).encode(), max_depth=100))
    return chat and json.loads(chat)


@pytest.mark.parametrize(
    ("endpoint", "fields"),
    [
        (MESSAGES, {"messages": [HI, {"role": "assistant", "content": "Yes?"}, HI]}),
        (RESPONSES, {"input": [HI, {"type": "function_call", "name": "f", "call_id": "1", "arguments": "{}"}]}),
        (MESSAGES, {"messages": [{"role": "user", "content": 7}]}),
        (MESSAGES, {"messages": [HI], "system": "word " * MAX_TAKEN_APART_BYTES}),
        (RESPONSES, {"input": "Hi", "tools": "all"}),
        (RESPONSES, {}),
        (COMPLETIONS, {"prompt": "Hi"}),
    ],
)
def test_later_turns_and_odd_or_huge_requests_are_not_restated(endpoint, fields):
    assert restated(endpoint, **fields) is None


def test_a_message_ends_at_its_first_picture():
    before = {"type": "text", "text": "Look"}
    content = [before, {"type": "image", "source": {}}, {"type": "text", "text": "there"}]
    chat = restated(MESSAGES, messages=[{"role": "user", "content": content}])
    assert chat["messages"] == [{"role": "user", "content": [before]}]


def test_what_changes_the_template_is_carried_over():
    chat = restated(RESPONSES, input="Hi", reasoning={"effort": "low"}, chat_template_kwargs={"enable_thinking": False})
    assert chat["reasoning_effort"] == "low"
    assert chat["chat_template_kwargs"] == {"enable_thinking": False}
