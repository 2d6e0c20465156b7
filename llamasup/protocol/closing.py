"""Tells from the end of a request's messages whether it returns a tool's result, without decoding the messages."""

import re
from collections.abc import Mapping
from itertools import takewhile

import msgspec

_FIRST_SEARCHED_BYTES = 256 * 1024
_MOST_SEARCHED_BYTES = 4 * 1024 * 1024  # a longer result goes unnoticed
_SIGNS_OF_THE_LAST_ROUND = (b'"assistant"', b'"tool"', b'"tool_result"', b'_call_output"')
# A message's text cannot match this, since its quotes are escaped.
_ROLE_OR_TYPE = re.compile(rb'"(?:role|type)"\s{0,16}:\s{0,16}"(user|assistant|tool|tool_result|\w{1,30}_call_output)"')
# Claude Code writes this between a tool's result and what its user has typed, all in one message.
_INTERRUPTED = b'"[Request interrupted by user'
# In chat, a tool's result cannot hold a picture. So opencode and others send it in a user message with these words.
_ATTACHED = b' from tool result:"'


def ends_with_a_tool_result(fields: Mapping[str, msgspec.Raw]) -> bool:
    """Tells whether a chat, Messages or Responses request ends with the result of a tool call."""
    messages = memoryview(fields.get("messages") or fields.get("input") or b"")
    end = bytes(messages[-_FIRST_SEARCHED_BYTES:])
    if len(messages) > len(end) and not any(sign in end for sign in _SIGNS_OF_THE_LAST_ROUND):
        end = bytes(messages[-_MOST_SEARCHED_BYTES:])  # a picture may fill all that was searched
    if b'"tool' not in end and b'_call_output"' not in end:  # this is far quicker than the search below
        return False
    latest_first = reversed(_ROLE_OR_TYPE.findall(end))
    since_the_answer = list(takewhile(lambda mark: mark != b"assistant", latest_first))
    # Messages puts results into a message of the user's, whereas the others give each an item of its own.
    if b"tool_result" in since_the_answer:
        was_interrupted = end.rfind(_INTERRUPTED) > end.rfind(b'"assistant"')
        return since_the_answer.count(b"user") <= 1 and not was_interrupted
    if since_the_answer[:2] == [b"user", b"tool"]:
        return end.rfind(_ATTACHED) > end.rfind(b'"tool"')
    return bool(since_the_answer) and since_the_answer[0] != b"user"
