"""Finds the opening of a request's prompt, without decoding all of its messages.

The opening is the messages up to and including the first user message, or else the start of a plain prompt. It is the
same in every turn, so it identifies a conversation.
"""

import hashlib
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec

from llamasup.policy.starts import FIRST_MARK_BYTES, MARKS, Start
from llamasup.protocol.scanning import find_all

_SYSTEM_FIELDS = ("system", "instructions")
_PROMPT_FIELDS = ("messages", "input", "input_prefix", "prompt")
_OPENING_BYTES = 512  # of a prompt that has no messages
_SYSTEM_BYTES = 256 * 1024  # of a system prompt that is a field of its own
_READ_MESSAGES = 64
# Agents put this marker on their newest message, so the user's first message has it only in the first turns.
_MARKER = rb'"cache_control"\s*:\s*\{[^{}]{0,200}\}'
_MARKER_WITH_A_COMMA = re.compile(rb",\s*%s|%s\s*,\s*" % (_MARKER, _MARKER))
# Claude Code begins its system prompt with this line, and changes the line at every turn.
_BILLING_LINE = re.compile(rb'x-anthropic-billing-header:[^"\\]{0,300}')


class Opening(NamedTuple):
    digest: str  # a hash of the messages up to and including the first user message, or of a plain prompt's start
    has_an_answer: bool = False  # whether this is a later turn
    texts: tuple[msgspec.Raw, ...] = ()  # the content of each of those messages, or the whole plain prompt
    former_digest: str | None = None  # what earlier releases gave instead of `digest`, if that differs


class _Message(msgspec.Struct):
    role: str = ""
    content: msgspec.Raw = msgspec.Raw()


# This reads the first items of a list, and passes over the rest.
_FirstMessages = msgspec.defstruct(
    "_FirstMessages", [(f"message_{n}", _Message | None, None) for n in range(_READ_MESSAGES)], array_like=True
)
_read_first_messages = msgspec.json.Decoder(_FirstMessages).decode


def opening_of(fields: Mapping[str, msgspec.Raw]) -> Opening:
    prompt = next((fields[name] for name in _PROMPT_FIELDS if name in fields), msgspec.Raw())
    try:
        messages = list(filter(None, msgspec.structs.astuple(_read_first_messages(prompt))))
        end = [message.role for message in messages].index("user") + 1
    except (msgspec.DecodeError, ValueError):
        return Opening(digest_of(memoryview(prompt)[:_OPENING_BYTES]), texts=(prompt,))
    # In a Responses request, the tool calls and the reasoning of an answer are items without a role.
    has_an_answer = any(message.role in ("assistant", "") for message in messages[end:])
    texts = tuple(message.content for message in messages[:end])
    *earlier, users = (memoryview(text) for text in texts)
    unmarked = list(_without_markers(users))
    former_digest = digest_of(*earlier, users) if len(unmarked) > 1 else None
    return Opening(digest_of(*earlier, *unmarked), has_an_answer, texts, former_digest)


def digest_of_the_system_prompt(fields: Mapping[str, msgspec.Raw]) -> str | None:
    """Returns a hash of the system prompt that stands outside the messages, or None if the request has none."""
    prompts = [memoryview(fields[name])[:_SYSTEM_BYTES] for name in _SYSTEM_FIELDS if name in fields]
    return digest_of(*(_BILLING_LINE.sub(b"", prompt, count=1) for prompt in prompts)) if prompts else None


def start_of(fields: Mapping[str, msgspec.Raw], opening: Opening) -> Start:
    longest = FIRST_MARK_BYTES * 2 ** (MARKS - 1)
    tools = memoryview(fields.get("tools", b""))
    texts = (*(fields[name] for name in _SYSTEM_FIELDS if name in fields), *opening.texts)
    text = memoryview(b"".join(memoryview(each)[:longest] for each in texts))
    lengths = (FIRST_MARK_BYTES * 2**number for number in range(MARKS))
    marks = tuple(zlib.crc32(text[:length]) for length in lengths if length <= len(text))
    return Start(zlib.crc32(tools[:longest]), len(tools), marks)


def digest_of(*parts: bytes | memoryview) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:16]


def _without_markers(content: memoryview) -> Iterator[memoryview]:
    """Yields the pieces of a message's content that lie before, between and after its `cache_control` fields."""
    position = 0
    is_a_list_of_blocks = bytes(content[:1]) == b"["
    for found in find_all(_MARKER_WITH_A_COMMA, content) if is_a_list_of_blocks else ():
        yield content[position : found.start()]
        position = found.end()
    yield content[position:]
