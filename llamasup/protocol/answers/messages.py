"""Implements `Shape` for the streams of Anthropic's Messages API."""

from contextlib import suppress

import msgspec

from llamasup.protocol.answers.shape import (
    CallPiece,
    Carried,
    Fields,
    Mark,
    OwnIds,
    Part,
    Piece,
    Sent,
    Shape,
    Text,
    ToolCall,
    last_speaker,
    read_list,
)
from llamasup.protocol.json import Json

_OPENING_EVENTS = ("message_start", "content_block_start", "ping")


class Message(Shape):
    def read(self, event: Json) -> Piece:
        match event:
            case {"delta": {"type": "text_delta", "text": text}}:
                return Text(Part.CONTENT, text)
            case {"delta": {"type": "thinking_delta", "thinking": text}}:
                return Text(Part.REASONING, text)
            case {"delta": {"type": "input_json_delta", "partial_json": arguments}}:
                return CallPiece(event["index"], arguments)
            case {"content_block": {"type": "tool_use", "name": name, "id": call_id}}:
                return CallPiece(event["index"], "", name, call_id)
        return Mark(f"{event['type']} {event.get('index')}", is_closing=event["type"] not in _OPENING_EVENTS)

    def align(self, event: Json, sent: Sent, carried: Carried, own_ids: OwnIds) -> None:
        if event["type"] == "message_start":
            usage = event["message"]["usage"]
            cached_tokens = usage["cache_read_input_tokens"]
            prompt_tokens, cached_tokens = carried.split_prompt(usage["input_tokens"] + cached_tokens, cached_tokens)
            usage["input_tokens"] = prompt_tokens - cached_tokens
            usage["cache_read_input_tokens"] = cached_tokens
        elif event["type"] == "message_delta":
            event["usage"]["output_tokens"] = carried.answer_total(event["usage"]["output_tokens"])

    def move_call(self, event: Json, position: int) -> None:
        event["index"] = position

    def keep_arguments(self, event: Json, arguments: str) -> None:
        event["delta"]["partial_json"] = arguments

    def as_plain(self, sent: Sent, closing: list[Json]) -> Json:
        # llama.cpp leaves message_start out when the first token is only a part of a character.
        message = (sent.head or {}).get("message") or {"type": "message", "role": "assistant", "usage": {}}
        end = next(event for event in closing if event["type"] == "message_delta")
        blocks = [*_text_blocks("".join(sent.reasoning), "".join(sent.content)), *map(_tool_use, sent.calls)]
        return {**message, **end["delta"], "content": blocks, "usage": message["usage"] | end["usage"]}

    def has_prefill(self, fields: Fields) -> bool:
        return last_speaker(fields["messages"]).role == "assistant"

    def with_prefill(self, fields: Fields, reasoning: str, content: str) -> Json:
        prefill = {"role": "assistant", "content": _text_blocks(reasoning, content)}
        return {"messages": [*read_list(fields["messages"]), prefill]}


def _text_blocks(reasoning: str, content: str) -> list[Json]:
    blocks: list[Json] = []
    if reasoning:
        blocks.append({"type": "thinking", "thinking": reasoning, "signature": ""})
    if content:
        blocks.append({"type": "text", "text": content})
    return blocks


def _tool_use(call: ToolCall) -> Json:
    arguments = {}  # llama.cpp also gives empty arguments for a call that `max_tokens` has cut short
    with suppress(msgspec.DecodeError, RecursionError):
        arguments = msgspec.json.decode("".join(call.arguments))
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
