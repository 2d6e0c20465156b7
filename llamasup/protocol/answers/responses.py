"""Implements `Shape` for the streams of OpenAI's Responses API."""

from collections.abc import Iterator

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
    first_character,
    last_speaker,
    read_list,
)
from llamasup.protocol.json import Json

_CLOSING_ENDS = (".done", ".completed", ".incomplete")  # the suffixes of the types of closing events


class Response(Shape):
    def read(self, event: Json) -> Piece:
        match event:
            case {"type": "response.output_text.delta"}:
                return Text(Part.CONTENT, event["delta"])
            case {"type": "response.reasoning_text.delta"}:
                return Text(Part.REASONING, event["delta"])
            case {"type": "response.function_call_arguments.delta"}:
                return CallPiece(event["item_id"], event["delta"])
            case {"type": "response.output_item.added", "item": {"type": "function_call"} as item}:
                return CallPiece(_id_of(item), "", item["name"], item["call_id"])
        subject = _id_of(event["item"]) if "item" in event else event.get("item_id")
        return Mark(f"{event['type']} {subject}", is_closing=event["type"].endswith(_CLOSING_ENDS))

    def note_ids(self, event: Json, own_ids: OwnIds) -> None:
        for holder, name in _ids_in(event):
            known = own_ids.setdefault(_kind_of(holder[name]), [])
            if holder[name] not in known:
                known.append(holder[name])

    def align(self, event: Json, sent: Sent, carried: Carried, own_ids: OwnIds) -> None:
        self.note_ids(event, own_ids)
        for holder, name in _ids_in(event):
            kind = _kind_of(holder[name])
            number = own_ids[kind].index(holder[name])
            if number < len(sent.ids.get(kind, ())):
                holder[name] = sent.ids[kind][number]
        if event["type"].endswith(_CLOSING_ENDS):
            _repeat_what_was_sent(event, sent)
        if "usage" in event.get("response", ()):
            align_usage(event["response"]["usage"], carried, "input_tokens", "output_tokens")
        align_timings(event, carried)

    def move_call(self, event: Json, position: int) -> None:
        if "output_index" in event:
            event["output_index"] = position

    def keep_arguments(self, event: Json, arguments: str) -> None:
        event["delta"] = arguments

    def as_plain(self, sent: Sent, closing: list[Json]) -> Json:
        response: Json = closing[-1]["response"]
        for item in response["output"]:
            item.setdefault("status", "completed")
        return {"completed_at": response["created_at"], **response}

    def has_prefill(self, fields: Fields) -> bool:
        if _is_text(fields):
            return False
        last = last_speaker(fields["input"])
        return last.role == "assistant" or last.type in ("reasoning", "function_call")

    def with_prefill(self, fields: Fields, reasoning: str, content: str) -> Json:
        items: list[object] = []
        items += [{"role": "user", "content": fields["input"]}] if _is_text(fields) else read_list(fields["input"])
        if reasoning:
            items.append(
                {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": reasoning}]}
            )
        if content:
            items.append(
                {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": content}]}
            )
        return {"input": items}


def _is_text(fields: Fields) -> bool:
    return first_character(fields["input"]) == b'"'


def _id_of(item: Json) -> str:
    """Returns the id by which other events refer to an output item.

    On build 9222 a tool call has no `id`, so its `call_id` is used.
    """
    return str(item.get("id") or item["call_id"])


def _kind_of(own_id: str) -> str:
    return own_id.partition("_")[0]


def _items_in(event: Json) -> list[Json]:
    return [event["item"]] if "item" in event else event.get("response", {}).get("output", [])


def _ids_in(event: Json) -> Iterator[tuple[Json, str]]:
    """Yields a pair for each id in the event: the object that holds the id, and the name of the id's field."""
    for holder in (event, event.get("response", {}), *_items_in(event)):
        for name in ("id", "item_id", "call_id"):
            if name in holder:
                yield holder, name


def _repeat_what_was_sent(event: Json, sent: Sent) -> None:
    """Replaces the full texts in a closing event with the text that the client was sent in deltas.

    The two can differ in whitespace after a prefill.
    """
    content = "".join(sent.content)
    for holder in (event, event.get("part", {})):
        if "text" in holder:
            holder["text"] = content
    for item in _items_in(event):
        for part in item.get("content", ()):
            part["text"] = "".join(sent.reasoning) if item["type"] == "reasoning" else content
