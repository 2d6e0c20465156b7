"""Tells from the end of a request's messages whether it returns a tool's result, without decoding the messages."""

from collections.abc import Mapping

import msgspec

_SEARCHED_BYTES = 256 * 1024  # a longer result goes unnoticed


def ends_with_a_tool_result(fields: Mapping[str, msgspec.Raw]) -> bool:
    """Tells whether a chat, Messages or Responses request ends with the result of a tool call.

    It looks for roles and types as whole JSON strings. A message's text cannot contain those, since its quotes are
    escaped.
    """
    messages = fields.get("messages") or fields.get("input") or b""
    end = bytes(memoryview(messages)[-_SEARCHED_BYTES:])
    # Messages puts a result into a message of the user's, whereas the others give it an item of its own.
    inner_result_at = end.rfind(b'"tool_result"')
    own_result_at = max(end.rfind(b'"tool"'), end.rfind(b'_call_output"'))
    if max(inner_result_at, own_result_at) < 0:
        return False
    answer_at = end.rfind(b'"assistant"')
    return inner_result_at > answer_at or own_result_at > max(answer_at, end.rfind(b'"user"'))
