"""Converts the first turn of a Messages or Responses conversation to a chat completions request.

llama.cpp shows the rendered prompt only for a chat request. It converts the other two formats to a chat before it
applies the template, and this module follows the same rules. If the two conversions differ, their prompts share a
shorter prefix. That only reduces cache reuse, since the client's own request is the one that gets answered.
"""

from itertools import takewhile

import msgspec

from llamasup.config.endpoints import CHAT, MESSAGES, RESPONSES, Endpoint
from llamasup.llama.prompts import MAX_TAKEN_APART_BYTES
from llamasup.protocol.body import EXTRA_PARAMS, Body
from llamasup.protocol.json import Json
from llamasup.protocol.spellings import EFFORT, NESTED

_ARGUMENTS = "chat_template_kwargs"
_OPENING_ROLES = ("system", "developer", "user")
_TEXT_TYPES = ("text", "input_text")


class _Part(msgspec.Struct):
    type: str = ""
    text: str = ""


class _Item(msgspec.Struct):
    role: str = ""
    content: str | list[_Part] | None = None


class _MessagesTool(msgspec.Struct):
    name: str = ""
    description: str = ""
    input_schema: msgspec.Raw = msgspec.Raw(b"{}")
    defer_loading: bool = False


class _MessagesRequest(msgspec.Struct):
    messages: list[_Item]
    system: str | list[_Part] | None = None
    tools: list[_MessagesTool] = []


class _ResponsesRequest(msgspec.Struct):
    input: str | list[_Item]
    instructions: str | None = None
    tools: list[Json] = []


def as_chat(endpoint: Endpoint, body: Body) -> bytes | None:
    """Returns a chat request whose prompt begins like this request's prompt, or None if it cannot be converted."""
    if endpoint is CHAT:
        return body.raw
    if endpoint not in (MESSAGES, RESPONSES) or body.text_bytes > MAX_TAKEN_APART_BYTES:
        return None
    try:
        chat = _from_messages(body.raw) if endpoint is MESSAGES else _from_responses(body.raw)
    except msgspec.DecodeError:
        return None
    if any(message["role"] not in _OPENING_ROLES for message in chat["messages"]):
        return None  # this is a later turn, and its answers and tool calls are not converted
    return msgspec.json.encode(template_settings(body, endpoint) | chat)


def template_settings(body: Body, endpoint: Endpoint = CHAT) -> Json:
    """Returns the request's settings that affect how the chat template begins an answer.

    These are `chat_template_kwargs` and the reasoning effort, under the names that a chat completions request uses. As
    in llama.cpp, a value in `extra_params` wins over the route's own field for the setting, and that field wins over a
    top-level field with the chat completions name.
    """
    extra = {} if endpoint is CHAT else body.fields_inside(EXTRA_PARAMS)
    settings: Json = {_ARGUMENTS: extra.get(_ARGUMENTS, body.fields_inside(_ARGUMENTS))}
    nested = NESTED.get((endpoint.dialect, EFFORT))
    effort = body.setting(EFFORT, str, inside=EXTRA_PARAMS) if EFFORT in extra else None
    if nested and not effort:
        effort = body.setting(nested.name, str, inside=nested.holder)
    if endpoint is not MESSAGES and not effort:  # llama.cpp drops it from the top level of a Messages request
        effort = body.setting(EFFORT, str)
    return settings | {EFFORT: effort} if effort else settings


def _from_messages(raw: bytes) -> Json:
    request = msgspec.json.decode(raw, type=_MessagesRequest)
    system = request.system
    if isinstance(system, list):
        system = "".join(part.text for part in system)
    tools = []
    for tool in request.tools:
        function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
        deferral = {"defer_loading": True} if tool.defer_loading else {}
        tools.append({"type": "function", "function": function, **deferral})
    return {"messages": _messages(system, request.messages), "tools": tools}


def _from_responses(raw: bytes) -> Json:
    request = msgspec.json.decode(raw, type=_ResponsesRequest)
    items = [_Item("user", request.input)] if isinstance(request.input, str) else request.input
    tools = []
    for tool in request.tools:
        if tool.pop("type", None) == "function":
            tools.append({"type": "function", "function": tool})
    return {"messages": _messages(request.instructions, items), "tools": tools}


def _messages(system: str | None, items: list[_Item]) -> list[Json]:
    messages: list[Json] = [] if system is None else [{"role": "system", "content": system}]
    for item in items:
        messages.append({"role": item.role, "content": _text_of(item)})
    return messages


def _text_of(item: _Item) -> str | list[Json]:
    """Returns a message's content, up to its first part that is not text, such as a picture."""
    if not isinstance(item.content, list):
        return item.content or ""
    texts = takewhile(lambda part: part.type in _TEXT_TYPES, item.content)
    return [{"type": "text", "text": part.text} for part in texts]
