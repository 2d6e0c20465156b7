"""Parses a stream of server-sent events, with no I/O: bytes go in, and whole events come out.

Each byte is looked at a fixed number of times, and each event is classified once, as it passes. So the time is linear,
and the result does not depend on how the bytes were split.
"""

import re
from enum import Enum, auto

import msgspec

from llamasup.protocol.dialects import Dialect
from llamasup.protocol.model_errors import reports_an_error
from llamasup.protocol.usage import TokenUsage, UsageReader

MAX_OPENING_EVENTS = 8

_BLANK_LINE = re.compile(rb"\n\r?\n")
_LONGEST_PARTIAL_BLANK_LINE = len(b"\n\r")


class EventKind(Enum):
    COMMENT = auto()  # it has no data, like a keep-alive
    OPENING = auto()  # it announces an answer, and comes before any of it
    DATA = auto()
    END = auto()  # an answer is whole
    ERROR = auto()


class StreamEvent(msgspec.Struct, frozen=True, gc=False):
    kind: EventKind
    raw: bytes  # as it came, with the blank line that ends it
    data: bytes = b""


class StreamState(Enum):
    OPEN = auto()
    ENDED = auto()
    FAILED = auto()  # this is final, even if an end event follows


class Stream:
    def __init__(self, dialect: Dialect, ends: int = 1) -> None:
        """Begins a stream that is complete after `ends` end events. Each answer in the stream has one end event."""
        self.state = StreamState.OPEN
        self.error: StreamEvent | None = None  # the first error event
        self.calls_a_tool = False
        self._dialect = dialect
        self._ends_left = ends
        self._unfinished = bytearray()
        self._usage = UsageReader()
        self._openings_left = MAX_OPENING_EVENTS

    @property
    def usage(self) -> TokenUsage | None:
        return self._usage.usage

    @property
    def unfinished_bytes(self) -> int:
        """Returns the size so far of the event that has not ended yet."""
        return len(self._unfinished)

    def feed(self, chunk: bytes) -> list[StreamEvent]:
        """Returns the events that this chunk completes."""
        if self._unfinished:
            searched = max(len(self._unfinished) - _LONGEST_PARTIAL_BLANK_LINE, 0)
            self._unfinished += chunk
            if not _BLANK_LINE.search(self._unfinished, searched):
                return []
            chunk = bytes(self._unfinished)
            self._unfinished.clear()
        events = []
        start = 0
        for blank_line in _BLANK_LINE.finditer(chunk):
            end = blank_line.end()
            events.append(self._follow(self._parse(chunk[start:end])))
            start = end
        if start < len(chunk):
            self._unfinished += chunk[start:]
        return events

    def close(self) -> list[StreamEvent]:
        """Ends the input, and returns the end or error event if one is still unfinished, or else an empty list.

        Some servers send their end event without the final blank line, so `feed` never returns it.
        """
        rest = bytes(self._unfinished).rstrip()
        self._unfinished.clear()
        if rest.startswith(b"{") and self._dialect.is_error(b"", rest):  # a plain error, under a stream's headers
            rest = b"data: " + b" ".join(rest.splitlines())
        event = self._parse(rest + b"\n\n")
        is_whole_error = event.kind is EventKind.ERROR and reports_an_error(event.data)
        return [self._follow(event)] if event.kind is EventKind.END or is_whole_error else []

    def _parse(self, raw: bytes) -> StreamEvent:
        name, data = _name_and_data(raw)
        if self._dialect.is_error(name, data or b""):
            return StreamEvent(EventKind.ERROR, raw, data or b"")
        if self._dialect.is_end(name, data or b""):
            return StreamEvent(EventKind.END, raw, data or b"")
        if data is None:
            return StreamEvent(EventKind.COMMENT, raw)
        if self._openings_left and self._dialect.is_opening(name, data):
            self._openings_left -= 1
            return StreamEvent(EventKind.OPENING, raw, data)
        self._openings_left = 0
        return StreamEvent(EventKind.DATA, raw, data)

    def _follow(self, event: StreamEvent) -> StreamEvent:
        self._usage.read(event.data)
        self.calls_a_tool |= self._dialect.calls_a_tool(event.data)
        if event.kind is EventKind.ERROR and self.state is not StreamState.FAILED:
            self.state = StreamState.FAILED
            self.error = event
        elif event.kind is EventKind.END and self.state is StreamState.OPEN:
            self._ends_left -= 1
            if not self._ends_left:
                self.state = StreamState.ENDED
        return event


def _name_and_data(raw: bytes) -> tuple[bytes, bytes | None]:
    """Returns an event's name and its joined data lines. The data is None if the event has no data line.

    Older llama.cpp builds send an error on an `error:` line. Such a line is read as data, and gives the event the name
    `error`.
    """
    if raw.startswith(b"data: ") and raw.find(b"\n") == len(raw) - 2:  # nearly every event is one such line
        return b"", raw[len(b"data: ") : -2].rstrip(b"\r")
    name = b""
    data = []
    for line in raw.split(b"\n"):
        field, _, value = line.partition(b":")
        value = value.removeprefix(b" ").rstrip(b"\r")
        if field == b"event":
            name = value
        elif field == b"data":
            data.append(value)
        elif field == b"error":
            name = field
            data.append(value)
    return name, b"\n".join(data) if data else None
