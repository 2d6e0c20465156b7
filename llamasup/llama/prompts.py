"""Estimates from a request's body alone how many tokens llama.cpp will read and write for it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from llamasup.config.endpoints import CHAT, RERANK, Endpoint
from llamasup.policy.demand import Basis, Demand
from llamasup.policy.waiting import Size
from llamasup.protocol.answer_limits import answer_limit
from llamasup.protocol.body import EXTRA_PARAMS, JSON, Body

# A chat template may add text that is not in the request, such as a default system prompt or a preamble for tools.
TEMPLATE_TOKENS = 128
# This many tokens are assumed for each picture or sound that cannot be counted. No common projector produces more.
MEDIA_TOKENS = 4096
UPLOAD_BYTES_PER_TOKEN = 100  # of an audio file, at the lowest common bit rates
# Decoded into Python objects, JSON can take fifty times its size, so a larger request is not decoded. Each of its bytes
# counts as a token, which usually makes it run alone.
MAX_TAKEN_APART_BYTES = 1024 * 1024
SHORT_BODY_BYTES = 16 * 1024
SHORT_ANSWER_TOKENS = 1024

_CHOICES = ("n_cmpl", "n")
_MEDIA_LIST = re.compile(rb'"multimodal_data"\s*:\s*\[([^\]]*)')
_MEDIA_KEYS = frozenset(
    {"image_url", "input_audio", "input_video", "video_url", "multimodal_data", "images", "speaker_ref_b64"}
)
_NUMBER_START = re.compile(rb"[-\d]")

_read_list = msgspec.json.Decoder(list[msgspec.Raw]).decode


@dataclass(eq=False, slots=True)
class PromptDemand(Demand):
    """Extends `Demand` with the request's endpoint and body.

    They are kept because the prompt's tokens may have to be counted later, even after the client has left.
    """

    endpoint: Endpoint = CHAT
    body: Body = field(default_factory=lambda: Body(b""))


def demand_of(endpoint: Endpoint, body: Body, slots: int, *, takes_media: bool) -> PromptDemand:
    """Returns the request's demand on a cache that `slots` slots share.

    The prompt's size is an upper bound: a token for each byte, and an allowance for the template. With `takes_media`,
    each picture, sound or video adds `MEDIA_TOKENS`.
    """
    prompts = _listed_prompts(endpoint, body, slots)
    size = sum(map(len, prompts)) if prompts else len(body.raw)
    bound = size + TEMPLATE_TOKENS * max(len(prompts), 1)
    if takes_media:
        bound += media_in(body) * MEDIA_TOKENS
    limit = answer_limit(endpoint, body) if endpoint.generates else 0
    choices = max(body.first_integer(_CHOICES) or 1, body.first_integer(_CHOICES, inside=EXTRA_PARAMS) or 1, 1)
    sequences = min(choices * max(len(prompts), 1), slots)
    return PromptDemand(bound, limit, sequences, endpoint=endpoint, body=body)


def size_if_short(endpoint: Endpoint, body: Body) -> Size | None:
    """Returns the most tokens that a short request can read and write, or None if the request is not short.

    A short request has a small body without media, asks for one answer, and sets a low limit on that answer.
    """
    if len(body.raw) > SHORT_BODY_BYTES or body.content_type != JSON or not endpoint.generates:
        return None
    limit = answer_limit(endpoint, body)
    if limit is None or limit > SHORT_ANSWER_TOKENS or not _asks_for_one_answer(body):
        return None
    has_more_to_read = media_in(body) or len(_listed_prompts(endpoint, body, 2)) > 1
    return None if has_more_to_read else Size(len(body.raw) + TEMPLATE_TOKENS, limit)


def demand_of_upload(body: bytes) -> Demand:
    """Returns a rough demand for a form with a sound file, from its size. llama.cpp cannot count its tokens."""
    return Demand(len(body) // UPLOAD_BYTES_PER_TOKEN + TEMPLATE_TOKENS, basis=Basis.ROUGH)


def media_in(body: Body) -> int:
    """Returns the number of pictures, sounds and videos in a request, in its messages or beside a plain prompt."""
    lists = _MEDIA_LIST.finditer(body.raw) if "prompt" in body.fields or "content" in body.fields else ()
    return sum(body.media.values()) + sum(body.raw.count(b'"', *found.span(1)) // 2 for found in lists)


def prompts_in(endpoint: Endpoint, body: Body, slots: int) -> list[list[str | int]]:
    """Returns the request's prompts that may run at the same time, each as a list of texts and token ids.

    A request may list more prompts than there are slots, so only the `slots` longest are returned. On a route without a
    list of prompts, the whole body counts as one prompt. It is slow for a large body.
    """
    prompts = _listed_prompts(endpoint, body, slots)
    if prompts:
        return [list(_pieces(msgspec.json.decode(prompt))) for prompt in prompts]
    # JSON keys are counted as text too, since a template may write out tools or a state as JSON.
    return [list(_pieces(msgspec.json.decode(body.raw), has_tokens=False))]


def _listed_prompts(endpoint: Endpoint, body: Body, slots: int) -> list[bytes]:
    """Returns the request's longest prompts as JSON, at most `slots` of them, on a route that takes a list of prompts.

    It returns an empty list for any other route, for a request without a prompt field, and for a body over
    `MAX_TAKEN_APART_BYTES`. For reranking, each prompt is the query together with one document.
    """
    fields = body.fields
    if len(body.raw) > MAX_TAKEN_APART_BYTES:
        return []
    given = next((bytes(fields[name]) for name in endpoint.prompt_lists if name in fields), None)
    if given is None:
        return []
    items = _read_list(given) if given.startswith(b"[") else []
    is_one_prompt = not items or any(_NUMBER_START.match(item) for item in items)
    longest = [given] if is_one_prompt else [bytes(item) for item in sorted(items, key=len)[-slots:]]
    if endpoint is RERANK and "query" in fields:
        return [b"[%b,%b]" % (bytes(fields["query"]), document) for document in longest]
    return longest


def _pieces(value: Any, *, has_tokens: bool = True) -> Iterator[str | int]:
    """Yields the keys and values in a JSON value as texts, without its media.

    With `has_tokens`, an integer that is not inside an object is yielded as a token id.
    """
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield f'"{key}": '
            if key not in _MEDIA_KEYS:
                yield from _pieces(inner, has_tokens=False)
    elif isinstance(value, list):
        for inner in value:
            yield from _pieces(inner, has_tokens=has_tokens)
    elif has_tokens and isinstance(value, int):
        yield value
    else:
        yield f"{value}, "


def _asks_for_one_answer(body: Body) -> bool:
    places = (body.fields, body.fields_inside(EXTRA_PARAMS))
    counts = (bytes(fields[name]) for fields in places for name in _CHOICES if name in fields)
    return all(count in (b"1", b"null") for count in counts)
