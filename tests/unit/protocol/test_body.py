"""Reading a body in small steps gives what reading it whole would, in memory that is bounded by its size."""

import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamasup.config.endpoints import CHAT, EMBEDDINGS
from llamasup.config.units import MIB
from llamasup.errors import Refusal
from llamasup.llama.prompts import demand_of
from llamasup.protocol import nesting, scanning
from llamasup.protocol.body import MAX_FIELDS, read_form, read_json

TRICKY_TEXT = st.text('[]{}"\\ é\U0001f600', max_size=6)
JSON = st.recursive(TRICKY_TEXT, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TRICKY_TEXT, inner))


def depth_of(value):
    if isinstance(value, str):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


@given(JSON, st.integers(1, 9))
def test_depth_is_exact_wherever_the_pieces_are_cut(value, piece_bytes):
    raw = json.dumps([value], ensure_ascii=False).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nesting, "_PIECE_BYTES", piece_bytes)
        assert nesting.is_deeper_than(raw, depth_of(value))
        assert not nesting.is_deeper_than(raw, depth_of(value) + 1)


@given(TRICKY_TEXT, st.sampled_from([b"", b"\xff", b"\xc3"]), st.sampled_from(["", "abc"]), st.integers(4, 9))
def test_the_first_bad_byte_is_found_wherever_the_steps_are_cut(before, bad, after, step_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scanning, "_STEP_BYTES", step_bytes)
        found = scanning.first_byte_not_utf8(before.encode() + bad + after.encode())
    assert found == (len(before.encode()) if bad else None)


def user(content):
    return {"role": "user", "content": content}


def image(size):
    return {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * size}}


SIZE = 4 * MIB
SHAPES = {
    "image": lambda: {"messages": [user([image(SIZE)])]},
    "emoji": lambda: {"messages": [user("\U0001f600" + "a" * SIZE)]},
    "code": lambda: {"messages": [user('f("[{")\n' * (SIZE // 11))]},
    "tools": lambda: {"messages": [user("a")], "tools": [{"function": {"parameters": {}}}] * (SIZE // 35)},
    "many messages": lambda: {"messages": [user("a")] * (SIZE // 34)},
    "tokens": lambda: {"input": [1] * (SIZE // 3)},
    "a long setting": lambda: {"stream": [[]] * (SIZE // 4)},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_all_that_is_done_with_a_body_takes_less_than_twice_its_size_again(shape):
    raw = json.dumps({"model": "a", **SHAPES[shape]()}, ensure_ascii=False).encode()
    tracemalloc.start()
    try:
        body = read_json(raw, 128)
        body.traits(CHAT.path)
        demand_of(EMBEDDINGS if shape == "tokens" else CHAT, body, 4, takes_media=True)
        renamed = body.with_model("b")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2 * len(raw)
    assert json.loads(renamed) == json.loads(raw) | {"model": "b"}


def test_a_picture_is_no_part_of_the_prompts_length():
    traits = read_json(json.dumps({"messages": [user([image(SIZE), image(SIZE)])]}).encode(), 128).traits(CHAT.path)
    assert traits.has == {"images"}
    assert traits.prompt_tokens < 100


@pytest.mark.parametrize("inside", [None, "extra_params", "chat_template_kwargs"])
def test_a_large_body_of_very_many_fields_is_refused(inside):
    fields = {str(number): "a" * 100 for number in range(MAX_FIELDS + 1)}
    raw = json.dumps({inside: fields} if inside else fields).encode()
    with pytest.raises(Refusal, match="more than 10,000 fields"):
        read_json(raw, 128)


@pytest.mark.parametrize("file_bytes", [10, MIB - 80, 3 * MIB])
def test_a_forms_model_is_found_behind_a_file_of_any_size(file_bytes):
    head = b'--b\r\nContent-Disposition: form-data; name="%b"\r\n\r\n'
    raw = head % b"file" + bytes(file_bytes) + b"\r\n" + head % b"model" + b"small\r\n--b--\r\n"
    body = read_form(raw, "multipart/form-data; boundary=b")
    assert body.model == "small"
    assert body.with_model("large") == raw.replace(b"small", b"large")
