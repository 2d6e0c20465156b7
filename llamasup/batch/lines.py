"""Splits a batch's input file into lines, and parses the request in a line. Only one line is in memory at a time."""

import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from llamasup.batch.objects import Flaw
from llamasup.config.units import MIB, show_size
from llamasup.protocol.nesting import is_deeper_than

MAX_LINE_BYTES = 8 * MIB
MAX_CUSTOM_ID = 512
MAX_DEPTH = 501  # the largest allowed `limits.json_depth`, plus one for the object that wraps the body
SHAPE = '{"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {…}}'
LINE_TOO_LONG = "line_too_long"

_STEP_LINES = 128
_STEP_BYTES = MIB


class Line(NamedTuple):
    """Says where a line lies in the input file."""

    number: int
    offset: int
    size: int
    is_blank: bool = False


START = Line(0, 0, 0)


class Request(msgspec.Struct):
    custom_id: str
    method: str
    url: str
    body: msgspec.Raw


class BadLine(Exception):
    """Reports why a line is not a valid request."""

    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.param = param

    def at(self, line: int) -> Flaw:
        """Returns this error as a `Flaw` of the input file, at line number `line`."""
        return Flaw(self.code, str(self), self.param, line)


_read_request = msgspec.json.Decoder(Request).decode


def lines_after(path: Path, last: Line) -> Iterator[tuple[Line, bytes]]:
    """Yields the next few lines after `last`, each with its bytes. Yielding only a few keeps each call quick.

    Nothing is yielded at the end of the file. A line that is too long is cut one byte past `MAX_LINE_BYTES`, and the
    remainder counts as the next line.
    """
    start = last.offset + last.size
    offset = start
    with path.open("rb") as file:
        file.seek(start)
        for number in range(last.number + 1, last.number + 1 + _STEP_LINES):
            if offset - start >= _STEP_BYTES:
                return
            raw = file.readline(MAX_LINE_BYTES + 1)
            if not raw:
                return
            content = raw.removeprefix(codecs.BOM_UTF8)
            is_blank = len(raw) <= MAX_LINE_BYTES and (not content or content.isspace())
            yield Line(number, offset, len(raw), is_blank), raw
            offset += len(raw)


def read_line(path: Path, line: Line) -> bytes:
    with path.open("rb") as file:
        file.seek(line.offset)
        return file.read(line.size)


def parse(raw: bytes) -> Request:
    """Returns the request in a line, or raises BadLine."""
    if len(raw) > MAX_LINE_BYTES:
        text = f"The line is longer than {show_size(MAX_LINE_BYTES)}. Shorten it; each request has a line of its own."
        raise BadLine(LINE_TOO_LONG, text)
    # Any line may start with a byte order mark, if files were joined with `cat`.
    raw = raw.removeprefix(codecs.BOM_UTF8)
    try:
        if not raw.isascii():
            raw.decode()  # checks the UTF-8, since msgspec does not validate strings that it skips
        if is_deeper_than(raw, MAX_DEPTH):
            raise msgspec.DecodeError("it is cut short, or nests too deeply")
        request = _read_request(raw)
    except UnicodeDecodeError as error:
        raise BadLine("invalid_encoding", f"Byte {error.start + 1} is not UTF-8. Save the file as UTF-8.") from None
    except msgspec.ValidationError as error:
        raise BadLine("invalid_request", f"{error}. Write each line as {SHAPE}.") from None
    except msgspec.DecodeError as error:
        text = f"The line is not one JSON object ({error}). Write each request on one line, with no comma after it."
        raise BadLine("invalid_json_line", text) from None
    if not 0 < len(request.custom_id) <= MAX_CUSTOM_ID:
        raise BadLine("invalid_request", f"custom_id must have 1 to {MAX_CUSTOM_ID} characters.", "custom_id")
    return request
