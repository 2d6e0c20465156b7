"""What a request's own fields say about the room that it needs."""

import json

import pytest

from llamasup.config.endpoints import ENDPOINT_AT
from llamasup.llama.prompts import TEMPLATE_TOKENS, demand_of, media_in, prompts_in, size_if_short
from llamasup.protocol.body import read_json
from tests.rig.daemon import CHAT_PATH


@pytest.mark.parametrize(
    ("path", "fields", "limit", "sequences"),
    [
        (CHAT_PATH, {"max_tokens": 9, "max_completion_tokens": 7, "n": 2}, 7, 2),
        (CHAT_PATH, {"max_output_tokens": 5, "max_tokens": 30_000}, 30_000, 1),
        ("/v1/responses", {"max_output_tokens": 5}, 5, 1),
        ("/v1/responses", {"max_output_tokens": 5, "extra_params": {"n_predict": -1}}, None, 1),
        ("/v1/messages", {"max_tokens": 5, "extra_params": {"n_predict": 9000, "n": 2}}, 9000, 2),
        ("/v1/messages", {"max_tokens": 9000, "extra_params": {"max_tokens": 5}}, 9000, 1),
        (CHAT_PATH, {"max_tokens": -1, "n": 99}, None, 4),
        (CHAT_PATH, {"max_tokens": "many", "n": None}, None, 1),
        ("/completion", {"prompt": ["a", "b", [1, 2]], "n_predict": 0}, 0, 3),
        ("/completion", {"prompt": [1, "mixed", 2]}, None, 1),
        ("/v1/embeddings", {"input": ["a"] * 1000}, 0, 4),
        ("/v1/rerank", {"query": "q", "documents": ["a", "b"]}, 0, 2),
    ],
)
def test_limits_and_choices_are_read_from_each_routes_own_fields(path, fields, limit, sequences):
    demand = demand_of(ENDPOINT_AT[path], read_json(json.dumps(fields).encode(), 128), 4, takes_media=False)
    assert (demand.answer_limit, demand.sequences) == (limit, sequences)
    assert demand.prompt_tokens < 5 * TEMPLATE_TOKENS


@pytest.mark.parametrize("kind", ["input_video", "video_url"])
def test_a_video_counts_as_media_and_not_as_text(kind):
    part = {"type": kind, kind: {"url": "file://clip.mp4"}}
    body = read_json(json.dumps({"messages": [{"role": "user", "content": [part]}]}).encode(), 128)
    assert media_in(body) == 1
    assert "file://clip.mp4" not in prompts_in(ENDPOINT_AT[CHAT_PATH], body, 1)[0]


@pytest.mark.parametrize(
    ("fields", "is_short"),
    [
        ({}, True),
        ({"n": 1}, True),
        ({"n": None, "n_cmpl": 1}, True),
        ({"extra_params": {"n": 1}}, True),
        ({"n": 2}, False),
        ({"n": 2.0}, False),
        ({"n": 1, "n_cmpl": 3}, False),
        ({"n": 1, "extra_params": {"n": 2}}, False),
        ({"max_tokens": 1025}, False),
        ({"max_tokens": None}, False),
        ({"prompt": ["a", "b"]}, False),
        ({"prompt": "a" * 17_000}, False),
    ],
)
def test_a_request_is_short_if_it_is_small_and_asks_for_one_brief_answer(fields, is_short):
    raw = json.dumps({"prompt": "Hello", "max_tokens": 9, **fields}, indent=1).encode()
    size = size_if_short(ENDPOINT_AT["/v1/completions"], read_json(raw, 128))
    assert size == ((len(raw) + TEMPLATE_TOKENS, 9) if is_short else None)
