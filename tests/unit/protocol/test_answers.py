"""Which answers may be continued, and what a continuation must repeat of a tool call."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamasup.config.endpoints import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from llamasup.protocol.answers.requests import can_be_assembled, why_not_continued
from llamasup.protocol.answers.shape import Carried, Sent, Written
from llamasup.protocol.answers.splice import CannotContinue, NotRepeated, Splice
from llamasup.protocol.answers.transcript import Transcript
from llamasup.protocol.body import read_json
from llamasup.protocol.dialects import dialect_of
from llamasup.protocol.stream import Stream

USER = {"role": "user", "content": "Hi"}
ASSISTANT = {"role": "assistant", "content": "So"}


def body_of(fields):
    return read_json(json.dumps(fields).encode(), 100)


@pytest.mark.parametrize(
    ("endpoint", "fields", "is_continued", "is_assembled"),
    [
        (CHAT, {"messages": [ASSISTANT, USER], "n": 1, "echo": False, "json_schema": {}}, True, True),
        (CHAT, {"messages": [USER], "logprobs": True}, True, False),
        (CHAT, {"messages": [USER], "grammar": "root ::= [a-z]+"}, False, True),
        (CHAT, {"messages": [USER], "reasoning_format": "none"}, False, True),
        (CHAT, {"messages": [USER], "n": 2}, False, False),
        (CHAT, {"messages": [USER], "max_tokens": 32, "stop": "A:"}, True, False),
        (CHAT, {"messages": [USER], "max_tokens": 33, "stop": "A:"}, True, True),
        (CHAT, {"messages": [USER], "max_tokens": 1, "n_predict": -1, "stop": "A:"}, True, True),
        (CHAT, {"messages": [USER], "max_tokens": 1, "stop": ["\n", "."]}, True, True),
        (MESSAGES, {"messages": [USER], "max_tokens": 1, "stop_sequences": ["\n", "A:"]}, True, False),
        (RESPONSES, {"input": "Hi", "max_output_tokens": 1, "extra_params": {"stop": ["A:"]}}, True, False),
        (CHAT, {"messages": [USER, ASSISTANT]}, False, False),
        (CHAT, {"messages": []}, False, False),
        (CHAT, {"messages": "Hi"}, False, False),
        (MESSAGES, {"messages": [USER], "extra_params": {"n_predict": 5}}, False, True),
        (MESSAGES, {"messages": [USER], "extra_params": {"n": 3}}, False, False),
        (MESSAGES, {"messages": [USER], "extra_params": {"reasoning_format": "none"}}, False, True),
        (RESPONSES, {"input": "Hi", "extra_params": {"add_generation_prompt": False}}, False, False),
        (MESSAGES, {"messages": [USER], "extra_params": {"grammar": "a" * 70_000}}, False, True),
        (RESPONSES, {"input": [ASSISTANT, {"type": "function_call_output"}]}, True, True),
        (RESPONSES, {"input": [USER, {"type": "reasoning"}]}, False, False),
        (COMPLETIONS, {"prompt": [1, 2, "a"]}, True, True),
        (COMPLETIONS, {"prompt": "a", "json_schema": {}}, False, True),
        (COMPLETIONS, {"prompt": ["a", "b"]}, False, False),
    ],
)
def test_only_requests_that_can_be_taken_up_again_are(endpoint, fields, is_continued, is_assembled):
    body = body_of(fields)
    assert (why_not_continued(endpoint, body) is None, can_be_assembled(endpoint, body)) == (is_continued, is_assembled)


def events_of(answer_id, *deltas, finish=None):
    choices = [{"delta": delta, "finish_reason": None} for delta in deltas]
    choices += [{"delta": {}, "finish_reason": finish}] if finish else []
    chunks = ({"id": answer_id, "created": 1, "model": "m", "choices": [choice]} for choice in choices)
    return Stream(dialect_of(CHAT)).feed("".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode())


def call_deltas(calls):
    """Returns the deltas of tool calls, each of which is a list of the pieces of its arguments."""
    for index, pieces in enumerate(calls):
        yield {"tool_calls": [{"index": index, "id": f"call{index}", "function": {"name": "look"}}]}
        yield from ({"tool_calls": [{"index": index, "function": {"arguments": piece}}]} for piece in pieces)


def transcript_of(*deltas):
    transcript = Transcript(CHAT, body_of({"messages": [USER]}), Sent("weights"))
    for event in events_of("first", *deltas):
        transcript.record(event)
    return transcript


def continued(transcript, events, carried=None):
    splice = Splice(transcript, carried or Carried())
    for event in events:
        spliced = splice.pass_on(event)
        if spliced:
            transcript.record(spliced)
    return transcript.as_plain()


PIECES = st.lists(st.text("ab", min_size=1, max_size=3), max_size=3)


@given(st.lists(PIECES, min_size=1, max_size=3), st.lists(PIECES, max_size=3), st.booleans())
def test_a_tool_call_ends_as_it_was_generated_again_or_not_at_all(sent_calls, other_calls, repeats):
    texts = ["".join(pieces) for pieces in sent_calls]
    new_calls = [*map(list, texts[:-1]), [*texts[-1], "ba"], *other_calls] if repeats else other_calls
    new_texts = ["".join(pieces) for pieces in new_calls]
    last = len(texts) - 1
    agrees = len(new_texts) > last and new_texts[:last] == texts[:last] and new_texts[last].startswith(texts[last])
    transcript = transcript_of(*call_deltas(sent_calls))
    events = events_of("second", *call_deltas(new_calls), finish="tool_calls")
    if not agrees:
        with pytest.raises(CannotContinue):
            continued(transcript, events)
        return
    answer = continued(transcript, events)
    assert [call["function"]["arguments"] for call in answer["choices"][0]["message"]["tool_calls"]] == new_texts
    assert answer["id"] == "first"


def test_text_in_place_of_a_begun_call_is_an_error():
    with pytest.raises(CannotContinue):
        continued(transcript_of(*call_deltas([["{"]])), events_of("second", {"content": "Or rather"}))


def test_an_answer_that_has_reached_its_limit_only_gets_its_end():
    events = events_of("second", {"content": " more"}, finish="length")
    answer = continued(transcript_of({"content": "All"}), events, Carried(1, 1, is_spent=True))
    assert answer["choices"] == [{"finish_reason": "length", "index": 0, "message": ASSISTANT | {"content": "All"}}]


@pytest.mark.parametrize(
    ("written", "before"),
    [
        ("Hm.\n</think>\n```json\n{ a b c", "Hm.\n</think>\n```json\n"),
        ("another answer", None),
        ("Hm." + "x" * 99 + "{ a", None),
    ],
)
def test_markup_and_tokens_are_taken_only_from_a_slot_that_holds_this_answer(written, before):
    transcript = transcript_of({"reasoning_content": "Hm.\n"}, {"content": "{"}, {"content": " a"}, {"content": " b"})
    transcript.learn_from(Written(written, (7, 8)))
    assert transcript.sent.before_content == before
    assert transcript.sent.tokens == ([7, 8] if before else [])


THOUGHT_AND_SAID = ({"reasoning_content": "So"}, {"reasoning_content": " far"}, {"content": "{"}, {"content": " a"})


def test_text_that_is_written_again_reaches_the_client_once():
    events = events_of("second", *THOUGHT_AND_SAID[1:], {"content": " a"}, finish="stop")
    answer = continued(transcript_of(*THOUGHT_AND_SAID), events, Carried(1, 1, repeated_events=3))
    assert answer["choices"][0]["message"] == ASSISTANT | {"reasoning_content": "So far", "content": "{ a a"}


@pytest.mark.parametrize("instead", [[{"content": " b"}], [{"reasoning_content": " a"}], [*call_deltas([[]])], []])
def test_nothing_is_passed_on_of_text_that_comes_out_differently(instead):
    transcript = transcript_of(*THOUGHT_AND_SAID)
    events = events_of("second", {"content": "{"}, *instead, finish="stop")
    with pytest.raises(NotRepeated):
        continued(transcript, events, Carried(2, 2, repeated_events=2))
    assert transcript.sent == transcript_of(*THOUGHT_AND_SAID).sent
