"""Defines the pieces of a streamed answer, and `Shape`, the interface that reads and rewrites them for one route."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from enum import Enum, auto
from typing import ClassVar, NamedTuple

import msgspec

from llamasup.protocol.json import Json

Fields = Mapping[str, msgspec.Raw]  # of a request
OwnIds = dict[str, list[str]]  # the ids in a stream's events, by kind, in the order in which they appeared

read_list = msgspec.json.Decoder(list[msgspec.Raw]).decode


class Part(Enum):
    REASONING = auto()
    CONTENT = auto()


class Text(NamedTuple):
    part: Part
    text: str


class CallPiece(NamedTuple):
    """Holds what one event adds to a tool call. The first piece of a call has the tool's name."""

    key: object  # the same for all pieces of one call
    arguments: str
    name: str = ""
    id: str = ""


class Mark(NamedTuple):
    """Stands for an event that a client must get only once, such as the start or the end of a block."""

    key: str
    is_closing: bool = False


Piece = Text | CallPiece | Mark


class ToolCall(msgspec.Struct):
    id: str
    name: str
    arguments: list[str] = []


class Sent(msgspec.Struct):
    """Holds all that an answer has said so far. Its lists of text have one string for each event of the stream.

    When a peer is to continue the answer, this record is sent along with the forwarded request.
    """

    weights: str = ""  # identifies the weights that wrote the answer
    head: Json | None = None  # the first event
    reasoning: list[str] = []
    content: list[str] = []
    calls: list[ToolCall] = []
    marks: set[str] = set()
    ids: OwnIds = {}
    is_closing: bool = False
    before_content: str | None = None  # all that the model wrote before its content, with markup, if that is known
    tokens: list[int] = []  # the token ids that the model chose, as far as they were read from a saved slot

    @property
    def text_events(self) -> int:
        return len(self.reasoning) + len(self.content)

    @property
    def text_blocks(self) -> int:
        """Returns how many text blocks (reasoning and content) come before the first tool call."""
        return len([pieces for pieces in (self.reasoning, self.content) if any(pieces)])

    def up_to(self, events: int) -> "Sent":
        """Returns a copy with only the text of the first `events` text events. Reasoning comes before content."""
        content_events = max(events - len(self.reasoning), 0)
        earlier = Sent(self.weights, reasoning=self.reasoning[:events], content=self.content[:content_events])
        earlier.before_content = self.before_content
        earlier.tokens = self.tokens
        return earlier


class Written(NamedTuple):
    """Holds an answer as it was read from a saved slot, including markup that the client never saw."""

    text: str = ""
    tokens: tuple[int, ...] = ()


class Carried(NamedTuple):
    """Holds the counts needed to join a continuation to the part of the answer that was written before it."""

    answer_tokens: int = 0  # the tokens that were generated before the continuation
    prompt_tokens: int = 0  # the tokens that the answer so far adds to the client's own prompt
    is_spent: bool = False  # nothing more may be written, so the request only fetches the closing events
    repeated_events: int = 0  # how many of the last text events the continuation generates again

    def answer_total(self, new_tokens: int) -> int:
        return self.answer_tokens if self.is_spent else self.answer_tokens + new_tokens

    def split_prompt(self, prompt_tokens: int, cached_tokens: int) -> tuple[int, int]:
        """Returns the number of tokens in the client's own prompt, and how many of those came from the cache.

        `prompt_tokens` and `cached_tokens` are the counts reported for the continuation. They may be larger, because
        the continuation's prompt also includes the answer so far.
        """
        own_tokens = max(prompt_tokens - self.prompt_tokens, 0)
        return own_tokens, min(cached_tokens, own_tokens)


class Shape(ABC):
    """Reads and rewrites the requests and the events of one route, in the format that llama.cpp uses.

    A method that is given an event in another format raises LookupError, TypeError or AttributeError.
    """

    # the request fields that make a stream hold all that a non-streamed answer does
    stream_fields: ClassVar[Json] = {"stream": True}

    @abstractmethod
    def read(self, event: Json) -> Piece:
        """Says what the event adds to the answer."""

    @abstractmethod
    def align(self, event: Json, sent: Sent, carried: Carried, own_ids: OwnIds) -> None:
        """Rewrites a continuation's `event` so that its ids, full texts and token counts fit the whole answer.

        `sent` is the answer so far. `own_ids` collects the ids that the continuation's stream uses, so that each can be
        replaced with the id that the client already knows.
        """

    @abstractmethod
    def as_plain(self, sent: Sent, closing: list[Json]) -> Json:
        """Returns the answer as it would have been without `stream`. `closing` holds the stream's closing events."""

    def note_ids(self, event: Json, own_ids: OwnIds) -> None:  # noqa: B027
        """Adds the event's ids to `own_ids`. Only a route whose later events refer to earlier ids needs this."""

    def move_call(self, event: Json, position: int) -> None:  # noqa: B027
        """Rewrites a tool call's `event` to make the call block number `position` of the answer.

        It does nothing on a route that does not number the blocks of an answer.
        """

    def keep_arguments(self, event: Json, arguments: str) -> None:
        """Rewrites a tool call's `event` to carry only `arguments`, and nothing that the client already has."""
        raise TypeError("this route has no tool calls")

    def has_prefill(self, fields: Fields) -> bool:
        """Tells whether the client's own request ends with the beginning of an answer (a prefill)."""
        return False

    def with_prefill(self, fields: Fields, reasoning: str, content: str) -> Json:
        """Returns the request fields that append `reasoning` and `content` as the beginning of an answer.

        Only the routes that have messages override this. On any other route it raises TypeError.
        """
        raise TypeError("this route has no messages")


def ends_in_a_word(text: str) -> bool:
    return bool(text[-1:].strip())


def first_character(value: msgspec.Raw) -> bytes:
    """Returns the character that shows a JSON value's type, without copying the value."""
    return bytes(memoryview(value)[:1])


class _Speaker(msgspec.Struct):
    role: str = ""
    type: str = ""


def last_speaker(items: msgspec.Raw) -> _Speaker:
    """Returns the role and the type of the last item in a request's list of messages."""
    return msgspec.json.decode(read_list(items)[-1], type=_Speaker)


def align_timings(event: Json, carried: Carried) -> None:
    """Makes llama.cpp's `timings` count the whole answer. The speeds in it remain those of the continuation."""
    timings = event.get("timings")
    if not timings:
        return
    prompt_tokens, cached_tokens = carried.split_prompt(timings["cache_n"] + timings["prompt_n"], timings["cache_n"])
    timings["cache_n"] = cached_tokens
    timings["prompt_n"] = prompt_tokens - cached_tokens
    timings["predicted_n"] = carried.answer_total(timings["predicted_n"])
    timings["predicted_ms"] = timings["predicted_n"] * (timings.get("predicted_per_token_ms") or 0)


def align_usage(usage: Json, carried: Carried, prompt_name: str, answer_name: str) -> None:
    """Makes OpenAI's `usage` count the whole answer. `prompt_name` and `answer_name` are the route's field names."""
    details = usage.get(f"{prompt_name}_details", {})
    usage[prompt_name], details["cached_tokens"] = carried.split_prompt(
        usage[prompt_name], details.get("cached_tokens", 0)
    )
    usage[answer_name] = carried.answer_total(usage[answer_name])
    usage["total_tokens"] = usage[prompt_name] + usage[answer_name]
