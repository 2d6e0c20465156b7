"""Tells conversations apart, by a name that stays the same from turn to turn and across restarts."""

import hashlib

import msgspec

from llamasup.policy.warm import Turn
from llamasup.protocol.body import BYTES_PER_TOKEN, JSON, opening_of
from llamasup.protocol.call import Call

_PATHS = frozenset(
    {"/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/completions", "/completion", "/infill"}
)
_OPENING_BYTES = 512  # of a prompt that has no messages
_NOTHING = msgspec.Raw()


class _Request(msgspec.Struct):
    messages: msgspec.Raw = _NOTHING
    input: msgspec.Raw = _NOTHING
    input_prefix: msgspec.Raw = _NOTHING
    prompt: msgspec.Raw = _NOTHING


def turn_of(call: Call, min_tokens: int) -> Turn | None:
    """Of a request that has ended, unless it left nothing worth saving."""
    usage, raw = call.trace.usage, call.body.raw
    tokens = usage.input if usage else len(raw) // BYTES_PER_TOKEN if call.has_emitted else 0
    if tokens < min_tokens or not (conversation := conversation_of(call)):
        return None
    return Turn(conversation, tokens, usage.output if usage else None, call.path, raw)


def conversation_of(call: Call) -> str | None:
    """A batch line has no next turn."""
    if call.is_batch or call.path not in _PATHS or call.body.content_type != JSON:
        return None
    return hashlib.sha256(_opening(call.body.raw)).hexdigest()[:16]


def _opening(raw: bytes) -> bytes:
    """The messages up to the user's first."""
    request = msgspec.json.decode(raw, type=_Request)
    content = request.messages or request.input or request.input_prefix or request.prompt
    found = opening_of(content)
    return b"".join(found[0]) if found else bytes(memoryview(content)[:_OPENING_BYTES])
