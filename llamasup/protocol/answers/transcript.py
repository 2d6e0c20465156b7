"""Records what one answer has said. The record is only in memory, and only lasts until the answer ends."""

from functools import cached_property

import msgspec

from llamasup.config.endpoints import Endpoint
from llamasup.config.units import show_size
from llamasup.protocol.answers.requests import MAX_TEXT_BYTES, SHAPES, why_not_continued
from llamasup.protocol.answers.shape import CallPiece, Mark, Part, Sent, Text, ToolCall, Written, ends_in_a_word
from llamasup.protocol.body import Body
from llamasup.protocol.json import Json
from llamasup.protocol.stream import EventKind, StreamEvent
from llamasup.protocol.usage import TokenUsage, UsageReader

# These are raised by reading an event that is not in llama.cpp's format.
UNEXPECTED = (msgspec.DecodeError, LookupError, TypeError, AttributeError, ValueError, RecursionError)
UNEXPECTED_EVENT = "its stream holds an event that llamasup does not know"
MAX_EVENTS_TO_A_CLEAN_POINT = 16
MAX_MARKUP_CHARACTERS = 80  # the most that is expected before the reasoning, or between the reasoning and the content

read_event = msgspec.json.Decoder(Json).decode


def is_part_of_the_answer(event: StreamEvent) -> bool:
    return event.kind not in (EventKind.COMMENT, EventKind.ERROR) and event.data.startswith(b"{")


class Transcript:
    def __init__(self, endpoint: Endpoint, body: Body, sent: Sent | None = None) -> None:
        self.shape = SHAPES[endpoint]
        self.sent = sent or Sent()
        self._endpoint = endpoint
        self._body = body
        self._obstacle: str | None = None
        self._closing: list[Json] = []
        self._call_key: object = None
        self._characters = 0
        self._usage = UsageReader()

    @property
    def has_begun(self) -> bool:
        return bool(self.sent.head or self.sent.text_events)

    @property
    def events(self) -> int:
        """Returns how many events have added text or arguments."""
        return self.sent.text_events + sum(len(call.arguments) for call in self.sent.calls)

    @property
    def usage(self) -> TokenUsage | None:
        """Returns the token counts of the whole answer, which may have been written by several targets."""
        return self._usage.usage

    @property
    def why_not_continued(self) -> str | None:
        if not self.sent.weights:
            return "the weights that wrote it are not known"
        return self._obstacle or self._why_not_for_its_request

    @property
    def may_be_interrupted(self) -> bool:
        """Tells whether the answer can safely be interrupted now.

        That is so if the answer can be continued, has no tool call, and has not begun its closing events. A
        continuation must generate a tool call again, and the answer is lost if the call comes out differently.
        """
        return not (self.sent.calls or self.sent.is_closing or self.why_not_continued)

    @property
    def is_at_a_clean_point(self) -> bool:
        """Tells whether the text so far is empty, or ends in a character other than whitespace.

        That is a good point at which to interrupt. A prefill that ends in whitespace would be tokenized differently
        from how the model wrote it.
        """
        pieces = self.sent.content or self.sent.reasoning
        return not pieces or ends_in_a_word(pieces[-1])

    def give_up(self, why: str) -> None:
        """Notes that the answer cannot be continued any more."""
        self._obstacle = self._obstacle or why

    def record(self, event: StreamEvent) -> None:
        """Records an event, in the form in which the client gets it."""
        if event.kind is EventKind.ERROR:
            self.give_up("its client has been sent an error")
        if not is_part_of_the_answer(event):
            return
        self._usage.read(event.data)
        try:
            self._record(read_event(event.data))
        except UNEXPECTED:
            self.give_up(UNEXPECTED_EVENT)

    def learn_from(self, written: Written) -> None:
        """Records in `sent` what the client never saw: the model's tokens, and markup such as a code fence.

        `written` is the answer as read from a saved slot. Nothing is recorded if its text does not match what was sent.
        """
        sent = self.sent
        text = written.text
        # The last token that was generated never enters the cache, so the last event is left out of the search.
        reasoning = "".join(sent.reasoning if sent.content else sent.reasoning[:-1]).strip()
        content = "".join(sent.content[:-1] or sent.content)
        reasoning_start = text.find(reasoning, 0, MAX_MARKUP_CHARACTERS + len(reasoning))
        if reasoning_start < 0 or not (reasoning or content):
            return
        reasoning_end = reasoning_start + len(reasoning)
        content_start = text.find(content, reasoning_end, reasoning_end + MAX_MARKUP_CHARACTERS + len(content))
        if content_start < 0:
            return
        sent.tokens = list(written.tokens)
        if content:
            sent.before_content = text[:content_start]

    def as_plain(self) -> Json | None:
        """Returns the whole answer in non-streamed form, or None if its stream was too long or not understood."""
        try:
            return self.shape.as_plain(self.sent, self._closing) if self._characters <= MAX_TEXT_BYTES else None
        except (*UNEXPECTED, StopIteration):
            return None

    def for_a_new_try(self) -> "Transcript":
        """Returns a transcript from which to retry an answer that no client has seen.

        The new transcript keeps the text, but not the tool calls. While its last event ends in whitespace, that event
        is dropped, up to `MAX_EVENTS_TO_A_CLEAN_POINT` times. If the answer cannot be continued, the new transcript is
        empty.
        """
        sent = self.sent.up_to(self.sent.text_events)
        for _ in range(MAX_EVENTS_TO_A_CLEAN_POINT):
            pieces = sent.content or sent.reasoning
            if pieces and not ends_in_a_word(pieces[-1]):
                pieces.pop()
        return Transcript(self._endpoint, self._body, None if self.why_not_continued else sent)

    @cached_property
    def _why_not_for_its_request(self) -> str | None:
        return why_not_continued(self._endpoint, self._body)

    def _record(self, event: Json) -> None:
        sent = self.sent
        sent.head = sent.head or event
        match self.shape.read(event):
            case Text(part, text):
                self._add(sent.content if part is Part.CONTENT else sent.reasoning, text)
            case CallPiece() as piece:
                self.shape.note_ids(event, sent.ids)
                self._add(self._call_of(piece).arguments, piece.arguments)
            case Mark(key, is_closing):
                self.shape.note_ids(event, sent.ids)
                sent.marks.add(key)
                sent.is_closing |= is_closing
                if is_closing:
                    self._closing.append(event)

    def _call_of(self, piece: CallPiece) -> ToolCall:
        """Returns the tool call that `piece` belongs to. llama.cpp finishes each call before it starts the next."""
        calls = self.sent.calls
        if piece.name and piece.key != self._call_key:
            calls.append(ToolCall(piece.id, piece.name))
        self._call_key = piece.key
        calls[-1].name = piece.name or calls[-1].name
        return calls[-1]

    def _add(self, pieces: list[str], text: str) -> None:
        self._characters += len(text) or 1
        if self._characters > MAX_TEXT_BYTES:
            self.give_up(f"it is longer than {show_size(MAX_TEXT_BYTES)}")
        else:
            pieces.append(text)
