"""Decides whether a request's answer can be continued, or assembled from a stream, and how its stream must end."""

from collections.abc import Mapping
from typing import TypeVar

import msgspec

from llamasup.config.endpoints import CHAT, COMPLETIONS, MESSAGES, RESPONSES, DialectName, Endpoint
from llamasup.config.units import MIB, show_size
from llamasup.protocol.answer_limits import USUAL_LIMIT_NAMES, may_be_limited_to
from llamasup.protocol.answers.completions import ChatCompletion, TextCompletion
from llamasup.protocol.answers.messages import Message
from llamasup.protocol.answers.responses import Response
from llamasup.protocol.answers.shape import Fields, Shape, first_character, read_list
from llamasup.protocol.body import EXTRA_PARAMS, MAX_SETTING_BYTES, Body
from llamasup.protocol.json import Json

SHAPES: Mapping[Endpoint, Shape] = {
    CHAT: ChatCompletion(),
    COMPLETIONS: TextCompletion(),
    MESSAGES: Message(),
    RESPONSES: Response(),
}
SENT_FIELD = "llamasup_sent"  # carries the answer so far in a forwarded request that a peer is to continue
# This limits the text of a request (without its media) and of an answer. It is about a million tokens.
MAX_TEXT_BYTES = 4 * MIB
REASONING_IN_CONTENT = ("none", "deepseek-legacy")  # values of reasoning_format
FEW_TOKENS = 32  # an answer of this length loses little if it must start again

_Value = TypeVar("_Value")

_UNSET = (b"null", b"false", b"0", b'""')
_OWN_PREFILL = "it has a prefill of its own"
_SEVERAL = "it asks for several answers"
_UNREADABLE = "it is not a request that llamasup can read"
# These fields keep state during an answer, and llama.cpp would reset that state in a continuation.
_STATEFUL_FIELDS = ("grammar", "n_indent", "t_max_predict_ms")
_STATEFUL_WITHOUT_A_TEMPLATE = ("json_schema", "response_format")
_NOT_IN_A_STREAM = ("logprobs", "n_probs", "verbose")


def why_not_continued(endpoint: Endpoint, body: Body) -> str | None:
    """Says why an interrupted answer to this request could not be continued. It returns None if it could."""
    why = _why_not_one_fresh_answer(endpoint, body)
    if why:
        return why
    fields = _with_extra_params(body)
    stateful = (*_STATEFUL_FIELDS, *_STATEFUL_WITHOUT_A_TEMPLATE) if endpoint is COMPLETIONS else _STATEFUL_FIELDS
    for name in stateful:
        if _is_set(fields, name):
            return f"llama.cpp cannot take up `{name}` in the middle of an answer"
    if any(fields.get(name) is not body.fields.get(name) for name in USUAL_LIMIT_NAMES):
        return "its limit is in `extra_params`"
    if _setting(body, "reasoning_format", str) in REASONING_IN_CONTENT:
        return "its reasoning is mixed into its content"
    return None


def can_be_assembled(endpoint: Endpoint, body: Body) -> bool:
    """Tells whether the non-streamed answer to this request can be rebuilt in full from a stream."""
    if endpoint not in SHAPES or _why_not_one_fresh_answer(endpoint, body):
        return False
    fields = _with_extra_params(body)
    if any(_is_set(fields, name) for name in _NOT_IN_A_STREAM):
        return False
    # A stream holds back text that could begin a stop string, and never sends that text if the token limit ends the
    # answer. A short answer could lose all its text that way, so it is not assembled. A long answer is assembled
    # despite the risk, since it could not be put back otherwise.
    return not (may_be_limited_to(FEW_TOKENS, endpoint, body) and _may_hold_text_back(body))


def ends_in_the_stream(endpoint: Endpoint, body: Body) -> int:
    """Returns how many end events the complete stream of this request's answer has.

    llama.cpp's native routes send an end event for each choice of each prompt, and all other routes send only one. A
    list of prompts that is larger than `MAX_TEXT_BYTES` counts as one prompt, since reading the list would take too
    much memory.
    """
    if endpoint.dialect is not DialectName.NATIVE:
        return 1
    choices = body.setting("n_cmpl", int) or body.setting("n", int) or 1
    prompt = body.fields.get("prompt")
    prompts = _prompts_in(prompt) if prompt is not None and len(prompt) <= MAX_TEXT_BYTES else 1
    return max(prompts * choices, 1)


def sampling_number(body: Body, name: str) -> float | None:
    """Returns the sampler setting `name` of the request, or None if it is missing or is not a number."""
    return _setting(body, name, float)


def with_fields(body: Body, changes: Json) -> bytes:
    """Returns the request's body with the fields in `changes` set. `SENT_FIELD` is removed, unless `changes` has it."""
    fields = {name: value for name, value in body.fields.items() if name != SENT_FIELD}
    return msgspec.json.encode(fields | changes)


def _why_not_one_fresh_answer(endpoint: Endpoint, body: Body) -> str | None:
    if len(body.raw) > MAX_TEXT_BYTES and body.text_bytes > MAX_TEXT_BYTES:
        return f"it has more than {show_size(MAX_TEXT_BYTES)} of text"
    fields = _with_extra_params(body)
    if any(_is_set(fields, name) and bytes(fields[name]) != b"1" for name in ("n", "n_cmpl")):
        return _SEVERAL
    if _is_set(fields, "echo") or _is_set(fields, "continue_final_message"):
        return _OWN_PREFILL
    if _setting(body, "add_generation_prompt", bool) is False:
        return _OWN_PREFILL
    try:
        if endpoint is COMPLETIONS and _prompts_in(fields["prompt"]) > 1:
            return _SEVERAL
        return _OWN_PREFILL if SHAPES[endpoint].has_prefill(fields) else None
    except (msgspec.DecodeError, LookupError):
        return _UNREADABLE


def _may_hold_text_back(body: Body) -> bool:
    """Tells whether a stream may hold text back, because that text could be the beginning of a stop string.

    That can happen if the request has a stop string of more than one character.
    """
    stops: list[str] = []
    for name in ("stop", "stop_sequences"):
        stops += _setting(body, name, list[str]) or [_setting(body, name, str) or ""]
    return any(len(stop) > 1 for stop in stops)


def _prompts_in(prompt: msgspec.Raw) -> int:
    """Returns how many prompts `prompt` holds. To llama.cpp, a list that holds a token id is one prompt."""
    if first_character(prompt) != b"[":
        return 1
    items = read_list(prompt)
    return 1 if any(first_character(item).isdigit() for item in items) else len(items)


def _with_extra_params(body: Body) -> Fields:
    """Returns the request's top-level fields, overridden by the fields in its `extra_params`.

    This is how llama.cpp reads a Messages or Responses request.
    """
    return {**body.fields, **body.fields_inside(EXTRA_PARAMS)}


def _setting(body: Body, name: str, kind: type[_Value]) -> _Value | None:
    """Returns the field `name` as `Body.setting` does, but from `extra_params` if it is there."""
    return body.setting(name, kind, inside=EXTRA_PARAMS if name in body.fields_inside(EXTRA_PARAMS) else None)


def _is_set(fields: Fields, name: str) -> bool:
    return name in fields and (len(fields[name]) > MAX_SETTING_BYTES or bytes(fields[name]) not in _UNSET)
