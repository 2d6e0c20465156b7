"""Whether a request returns a tool's result, on each route and however its JSON is spelt."""

import json

import pytest

from llamasup.protocol.body import read_json
from llamasup.protocol.closing import ends_with_a_tool_result

QUOTING = 'It says {"role": "tool"}, "tool_result", "function_call_output", "assistant" and "user".'
ASKS = {"role": "user", "content": QUOTING}
ANSWERS = {"role": "assistant", "content": QUOTING}
ROUNDS = {
    "chat": ("messages", [{"role": "assistant", "tool_calls": []}, {"role": "tool", "content": "user"}]),
    "messages": (
        "messages",
        [
            {"role": "assistant", "content": [{"type": "tool_use", "input": {"role": "tool"}}]},
            {"role": "user", "content": [{"type": "tool_result", "content": QUOTING}, {"type": "text", "text": "A"}]},
        ],
    ),
    "responses": ("input", [{"type": "function_call"}, {"type": "function_call_output", "output": QUOTING}]),
}


@pytest.mark.parametrize("spelling", [{}, {"sort_keys": True}, {"indent": 2}, {"separators": (",", ":")}])
@pytest.mark.parametrize("route", ROUNDS)
def test_only_a_result_at_the_end_counts(route, spelling):
    field, round_of_a_tool = ROUNDS[route]

    def counts(*messages):
        raw = json.dumps({field: messages, "tools": [{"type": "tool"}]}, **spelling).encode()
        return ends_with_a_tool_result(read_json(raw, max_depth=20).fields)

    assert counts(ASKS, *round_of_a_tool)
    assert counts(ASKS, ANSWERS, ASKS, *round_of_a_tool, *round_of_a_tool)
    assert not counts(ASKS)
    assert not counts({"role": "user", "content": "tool"})
    assert not counts(ASKS, *round_of_a_tool, ASKS)
    assert not counts(ASKS, *round_of_a_tool, ANSWERS, ASKS)


@pytest.mark.parametrize("raw", [b"{}", b'{"messages": null}', b'{"input": "Hello"}', b'{"prompt": "tool"}'])
def test_a_request_without_messages_returns_no_result(raw):
    assert not ends_with_a_tool_result(read_json(raw, max_depth=20).fields)


def test_what_a_person_types_after_stopping_a_tool_is_no_result():
    call, result = ROUNDS["messages"][1]
    marker = {"type": "text", "text": "[Request interrupted by user for tool use]"}
    stopped = {"role": "user", "content": [*result["content"], marker, {"type": "text", "text": "No, the other"}]}
    for messages, counts in (([ASKS, call, stopped], False), ([ASKS, call, stopped, call, result], True)):
        fields = read_json(json.dumps({"messages": messages}).encode(), max_depth=20).fields
        assert ends_with_a_tool_result(fields) == counts


PICTURE = {"type": "image", "data": "iVBO" * 100_000}
WITH_A_PICTURE = {
    "messages": [ANSWERS, {"role": "user", "content": [{"type": "tool_result", "content": [PICTURE]}]}],
    "responses": [{"type": "function_call"}, {"type": "function_call_output", "output": [PICTURE]}],
    "chat": [
        *ROUNDS["chat"][1],
        {"role": "user", "content": [{"type": "text", "text": "Attached media from tool result:"}, PICTURE]},
    ],
}


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("route", WITH_A_PICTURE)
def test_a_picture_counts_as_a_result_if_a_tool_has_returned_it(route, is_sorted):
    def counts(*messages):
        raw = json.dumps({ROUNDS[route][0]: messages}, sort_keys=is_sorted).encode()
        return ends_with_a_tool_result(read_json(raw, max_depth=20).fields)

    from_a_person = {"role": "user", "content": [PICTURE]}
    assert counts(ASKS, *WITH_A_PICTURE[route])
    assert not counts(ASKS, *WITH_A_PICTURE[route], ASKS)
    assert not counts(ASKS, *ROUNDS[route][1], from_a_person)
