"""Translates the fields of a chat completions request that the Messages and Responses APIs write differently."""

from collections.abc import Mapping
from typing import NamedTuple

from llamasup.config.endpoints import RESPONSES, DialectName, Endpoint

EFFORT = "reasoning_effort"
BUDGET = "thinking_budget_tokens"
FORMAT = "response_format"
TOOL_CHOICE = "tool_choice"


class Nested(NamedTuple):
    """Names a field that lies inside one of a request's top-level objects."""

    holder: str
    name: str


NESTED: Mapping[tuple[DialectName, str], Nested] = {
    (DialectName.RESPONSES, EFFORT): Nested("reasoning", "effort"),
    (DialectName.RESPONSES, FORMAT): Nested("text", "format"),
    (DialectName.MESSAGES, EFFORT): Nested("output_config", "effort"),
    (DialectName.MESSAGES, FORMAT): Nested("output_config", "format"),
    (DialectName.MESSAGES, BUDGET): Nested("thinking", "budget_tokens"),
}
# llama.cpp drops any other top-level field of a Messages request.
KNOWN_TO_MESSAGES = frozenset(
    {"max_tokens", "stop_sequences", "temperature", "top_p", "top_k", "chat_template_kwargs", "thinking", "system"}
    | {"output_config", "metadata", "tools", "tool_choice"}
)
_TOOL_CHOICES_OF_MESSAGES = {"auto": "auto", "required": "any", "none": "none"}


def request_dialect(endpoint: Endpoint) -> DialectName:
    """Returns the dialect in which requests to `endpoint` are written.

    That is `endpoint.dialect`, with one exception. The endpoint that counts the tokens of a Responses request takes
    requests in the Responses dialect, although it answers in another.
    """
    return DialectName.RESPONSES if endpoint.path == RESPONSES.counted_at else endpoint.dialect


def own_format(dialect: DialectName, chat_format: object) -> object:
    """Returns a `response_format` as Messages or Responses writes it, or None if that API has no such format."""
    match dialect, chat_format:
        case DialectName.MESSAGES, {"type": "json_schema", "json_schema": {"schema": schema}}:
            return {"type": "json_schema", "schema": schema}
        case DialectName.RESPONSES, {"type": "json_schema", "json_schema": dict(wrapper)}:
            return {"type": "json_schema", **wrapper}
        case DialectName.RESPONSES, {"type": "json_object" | "text"}:
            return chat_format
    return None


def own_tool_choice(dialect: DialectName, chat_choice: object) -> object:
    """Returns a `tool_choice` as this dialect writes it. A value that is not in chat's form is returned unchanged."""
    match dialect, chat_choice:
        case DialectName.MESSAGES, str(word) if word in _TOOL_CHOICES_OF_MESSAGES:
            return {"type": _TOOL_CHOICES_OF_MESSAGES[word]}
        case DialectName.MESSAGES, {"type": "function", "function": {"name": name}}:
            return {"type": "tool", "name": name}
        case DialectName.RESPONSES, {"type": "function", "function": {"name": name}}:
            return {"type": "function", "name": name}
    return chat_choice
