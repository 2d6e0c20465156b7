"""The stream parser, in every dialect and however the bytes are split."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamasup.config.endpoints import ENDPOINT_AT
from llamasup.protocol.dialects import dialect_of
from llamasup.protocol.stream import EventKind, Stream, StreamState
from llamasup.protocol.usage import TokenUsage, usage_in


def event(data, name=None):
    name_line = f"event: {name}\n" if name else ""
    return f"{name_line}data: {json.dumps(data)}\n\n".encode()


def parse(path, *chunks):
    stream = Stream(dialect_of(ENDPOINT_AT[path]))
    events = [each for chunk in chunks for each in stream.feed(chunk)]
    return stream, events + stream.close()


def whole_streams(text):
    """Returns a whole answer with this text for each path, all with 7 tokens in and 2 out."""
    counts = {"input_tokens": 7, "output_tokens": 2}
    completed = {"type": "response.completed", "response": {"output": [text], "usage": counts}}
    return {
        "/v1/chat/completions": b": hello\n\n"
        + event({"choices": [{"delta": {"content": text}}]})
        + event({"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 2}})
        + b"data: [DONE]\n\n",
        "/v1/responses": event({"delta": text}, "response.output_text.delta")
        + event(completed, "response.completed")
        + b"data: [DONE]\n\n",
        "/v1/messages": event({"message": {"usage": {"input_tokens": 7, "output_tokens": 1}}}, "message_start")
        + event({"delta": {"text": text}}, "content_block_delta")
        + event({"usage": {"output_tokens": 2}}, "message_delta")
        + event({"type": "message_stop"}, "message_stop"),
        "/completion": event({"content": text, "stop": False})
        + event({"content": "", "stop": True, "timings": {"prompt_n": 7, "predicted_n": 2}}),
    }


PATHS = list(whole_streams(""))
MISLEADING = ['"stop":true', "data: [DONE]\n\n", "\nerror: no\n\n", '{"error":1}', '"type":"response.completed"']
TEXTS = st.lists(st.sampled_from([*MISLEADING, "x" * 3000, "é"]), max_size=4).map("".join)


@given(st.sampled_from(PATHS), TEXTS, st.sampled_from([b"\n", b"\r\n"]), st.data())
def test_a_whole_stream_reads_the_same_however_it_is_split(path, text, newline, data):
    raw = whole_streams(text)[path].replace(b"\n", newline)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(raw)), max_size=12)))

    stream, events = parse(path, *(raw[start:end] for start, end in pairwise([0, *cuts, len(raw)])))

    assert events == parse(path, raw)[1]
    assert b"".join(each.raw for each in events) == raw
    assert stream.state is StreamState.ENDED
    assert stream.usage[:2] == (7, 2)


@pytest.mark.parametrize("path", PATHS)
def test_a_stream_can_come_byte_by_byte(path):
    raw = whole_streams("hello")[path].replace(b"\n", b"\r\n")
    assert parse(path, *(bytes([byte]) for byte in raw))[1] == parse(path, raw)[1]


@given(st.sampled_from(PATHS), TEXTS)
def test_no_text_of_an_answer_can_end_or_fail_its_stream(path, text):
    _, events = parse(path, whole_streams(text)[path])
    end = [each.kind for each in events].index(EventKind.END)
    stream, _ = parse(path, *(each.raw for each in events[:end]))
    assert end > 0
    assert stream.state is StreamState.OPEN


@pytest.mark.parametrize(
    ("path", "error"),
    [
        ("/v1/chat/completions", event({"error": {"message": "no"}})),
        ("/v1/chat/completions", b'error: {"message":"no"}\n\n'),
        ("/v1/messages", event({"type": "error"}, "error")),
        ("/v1/responses", event({"type": "response.failed"}, "response.failed")),
    ],
)
def test_a_terminator_does_not_undo_an_error(path, error):
    stream, _ = parse(path, error, whole_streams("")[path])
    assert stream.state is StreamState.FAILED
    assert stream.error.raw == error


def test_only_a_terminator_may_lack_its_blank_line():
    assert parse("/v1/chat/completions", b"data: [DONE]")[0].state is StreamState.ENDED
    assert parse("/v1/chat/completions", b'data: {"choices"')[1] == []


def test_counts_are_read_wherever_they_stand_in_a_long_answer():
    usage = {"prompt_tokens": 123456, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 99}}
    answer = {"id": "x" * 375, "usage": usage, "choices": [{"text": '"prompt_tokens": 5 ' * 999}]}
    assert usage_in(json.dumps(answer).encode()) == TokenUsage(input=123456, output=2, cached=99)


@pytest.mark.parametrize("body", [b"", b"[]", b'{"usage": 5}', b'{"usage": {"prompt_tokens": -1}}', b'{"usage"'])
def test_an_answer_of_any_other_shape_has_no_counts(body):
    assert usage_in(body) is None


def test_a_responses_stream_calls_a_tool_only_once_the_call_is_whole():
    stream = Stream(dialect_of(ENDPOINT_AT["/v1/responses"]))
    item = {"type": "function_call", "name": "look"}
    stream.feed(event({"type": "response.output_item.added", "item": item}, "response.output_item.added"))
    assert not stream.calls_a_tool
    stream.feed(event({"type": "response.output_item.done", "item": item}, "response.output_item.done"))
    assert stream.calls_a_tool
