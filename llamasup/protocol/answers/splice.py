"""Joins a continuation to the answer that it continues, so that the client sees one answer.

A continuation's request ends with a prefill: text of the answer so far, which llama.cpp continues and does not stream
again. Tool calls cannot be prefilled, and neither can text that a prefill would tokenize differently. The model
generates those parts again. The continuation is accepted only if they come out as the client already has them,
character for character.
"""

import msgspec

from llamasup.protocol.answers.shape import CallPiece, Carried, Mark, OwnIds, Part, Text, ToolCall
from llamasup.protocol.answers.transcript import (
    UNEXPECTED,
    UNEXPECTED_EVENT,
    Transcript,
    is_part_of_the_answer,
    read_event,
)
from llamasup.protocol.json import Json
from llamasup.protocol.stream import StreamEvent

_DIFFERS = "its tool call came out differently when it was generated again"


class CannotContinue(Exception):
    """Reports that an answer cannot be continued correctly. The message says why, and never quotes the answer."""


class NotRepeated(Exception):
    """Reports that text came out differently when it was generated again.

    The client has not seen the differing text, so the answer can still be continued by prefilling all that was sent.
    """


class Splice:
    def __init__(self, transcript: Transcript, carried: Carried) -> None:
        self._shape = transcript.shape
        self._sent = transcript.sent  # this grows as the events from `pass_on` are recorded
        self._carried = carried
        self._own_ids: OwnIds = {}
        self._call_keys: list[object] = []
        # The calls that the client has, each with the arguments that the continuation has yet to repeat.
        self._to_repeat = [ToolCall(call.id, call.name, ["".join(call.arguments)]) for call in self._sent.calls]
        prefill = self._sent.up_to(self._sent.text_events - carried.repeated_events)
        self._text_to_repeat = {
            Part.REASONING: "".join(self._sent.reasoning[len(prefill.reasoning) :]),
            Part.CONTENT: "".join(self._sent.content[len(prefill.content) :]),
        }

    def pass_on(self, event: StreamEvent) -> StreamEvent | None:
        """Returns the event as the client should get it, or None if the client should not get it.

        It raises NotRepeated if regenerated text differs, and CannotContinue for a differing tool call or an unknown
        event.
        """
        if not is_part_of_the_answer(event):
            return event
        try:
            data = read_event(event.data)
            self._shape.align(data, self._sent, self._carried, self._own_ids)
            if not self._is_new(data):
                return None
        except UNEXPECTED:
            raise CannotContinue(UNEXPECTED_EVENT) from None
        encoded = msgspec.json.encode(data)
        return StreamEvent(event.kind, event.raw.replace(event.data, encoded, 1), encoded)

    def _is_new(self, event: Json) -> bool:
        is_behind = any(self._text_to_repeat.values())
        match self._shape.read(event):
            case Text(part, text) if is_behind and self._text_to_repeat[part].startswith(text):
                self._text_to_repeat[part] = self._text_to_repeat[part].removeprefix(text)
                return False
            case Text() | CallPiece() | Mark(is_closing=True) if is_behind:
                raise NotRepeated
            case Text(_, text) if self._to_repeat and not self._call_keys:
                if text.strip():
                    raise CannotContinue(_DIFFERS)
                return False
            case Text():
                return not self._carried.is_spent
            case CallPiece() as piece:
                return self._is_new_in_its_call(event, piece)
            case Mark(key, is_closing):
                if is_closing:
                    self._check_repeated(len(self._to_repeat))
                is_a_block_of_dropped_text = bool(self._to_repeat) and not is_closing
                return key not in self._sent.marks and not is_a_block_of_dropped_text

    def _is_new_in_its_call(self, event: Json, piece: CallPiece) -> bool:
        if piece.key not in self._call_keys:
            self._check_repeated(len(self._call_keys))
            self._call_keys.append(piece.key)
        number = self._call_keys.index(piece.key)
        self._shape.move_call(event, self._sent.text_blocks + number)
        if number >= len(self._to_repeat):
            return True
        call = self._to_repeat[number]
        [left] = call.arguments
        is_the_same = left.startswith(piece.arguments) or piece.arguments.startswith(left)
        surplus = piece.arguments[len(left) :]
        had_ended = number < len(self._to_repeat) - 1
        if piece.name not in ("", call.name) or not is_the_same or (surplus and had_ended):
            raise CannotContinue(_DIFFERS)
        call.arguments = [left[len(piece.arguments) :]]
        if surplus:
            self._shape.keep_arguments(event, surplus)
        return bool(surplus)

    def _check_repeated(self, count: int) -> None:
        """Raises CannotContinue unless the first `count` tool calls that the client has were repeated in full."""
        calls = self._to_repeat[:count]
        if len(self._call_keys) < len(calls) or any(call.arguments != [""] for call in calls):
            raise CannotContinue(_DIFFERS)
