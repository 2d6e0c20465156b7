"""Implements `Shape` for the streams of OpenAI's text and chat completions."""

from typing import ClassVar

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
    align_timings,
    align_usage,
    last_speaker,
    read_list,
)
from llamasup.protocol.json import Json


class TextCompletion(Shape):
    def read(self, event: Json) -> Piece:
        choice = event["choices"][0]
        if choice["finish_reason"]:
            return Mark("finish", is_closing=True)
        return Mark("progress") if "prompt_progress" in event else Text(Part.CONTENT, choice["text"])

    def align(self, event: Json, sent: Sent, carried: Carried, own_ids: OwnIds) -> None:
        if sent.head:
            event.update({name: sent.head[name] for name in ("id", "created", "model")})
        if "usage" in event:
            align_usage(event["usage"], carried, "prompt_tokens", "completion_tokens")
        align_timings(event, carried)

    def as_plain(self, sent: Sent, closing: list[Json]) -> Json:
        answer = closing[-1]
        answer["choices"][0]["text"] = "".join(sent.content)
        return answer


class ChatCompletion(TextCompletion):
    stream_fields: ClassVar[Json] = {"stream": True, "stream_options": {"include_usage": True}}

    def read(self, event: Json) -> Piece:
        if not event["choices"]:
            return Mark("usage", is_closing=True)
        choice = event["choices"][0]
        delta = choice["delta"]
        if delta.get("content"):
            return Text(Part.CONTENT, delta["content"])
        if delta.get("reasoning_content"):
            return Text(Part.REASONING, delta["reasoning_content"])
        if delta.get("tool_calls"):
            [call] = delta["tool_calls"]
            function = call.get("function", {})
            return CallPiece(call["index"], function.get("arguments", ""), function.get("name", ""), call.get("id", ""))
        return Mark("finish", is_closing=True) if choice["finish_reason"] else Mark("role")

    def keep_arguments(self, event: Json, arguments: str) -> None:
        delta = event["choices"][0]["delta"]
        delta["tool_calls"] = [{"index": delta["tool_calls"][0]["index"], "function": {"arguments": arguments}}]

    def as_plain(self, sent: Sent, closing: list[Json]) -> Json:
        message: Json = {"role": "assistant", "content": "".join(sent.content)}
        if sent.reasoning:
            message["reasoning_content"] = "".join(sent.reasoning)
        if sent.calls:
            message["tool_calls"] = [
                {
                    "type": "function",
                    "function": {"name": call.name, "arguments": "".join(call.arguments)},
                    "id": call.id,
                }
                for call in sent.calls
            ]
        choice = {"finish_reason": closing[0]["choices"][0]["finish_reason"], "index": 0, "message": message}
        return closing[-1] | {"choices": [choice], "object": "chat.completion"}

    def has_prefill(self, fields: Fields) -> bool:
        return last_speaker(fields["messages"]).role == "assistant"

    def with_prefill(self, fields: Fields, reasoning: str, content: str) -> Json:
        return {"messages": [*read_list(fields["messages"]), assistant_message(reasoning, content)]}


def assistant_message(reasoning: str, content: str) -> Json:
    return {"role": "assistant", "reasoning_content": reasoning, "content": content}
