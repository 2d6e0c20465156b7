"""Reads the error in a model server's response, whatever its JSON shape and its HTTP status, even 200."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from llamasup.protocol.json import Json

UNKNOWN_STATUS = 502  # used for an error that arrives with status 200 and names no status itself

_MAX_PARSED_BYTES = 1024 * 1024
_QUOTED_BYTES = 1000
_IDENTIFIER = re.compile(r"[A-Za-z][A-Za-z0-9_.-]{0,63}")
_ERROR_STATUS = re.compile("[45][0-9][0-9]")  # some gateways write the status as a string
_STATUS_OF_NAME = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "context_length_exceeded": 400,
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "insufficient_quota": 429,
    "overloaded_error": 503,
}
_NOTHING = msgspec.Raw()
_EMPTY = (b"", b"null", b"{}", b'""', b"false")


@dataclass(frozen=True)
class ModelError:
    status: int  # the effective status of the error, which is never 200
    message: str
    fields: Json  # the error's own object, with its type and whatever else it has

    @property
    def names(self) -> list[str]:
        """Holds the error's `code` and `type` fields, where they are strings."""
        return [name for name in (self.fields.get("code"), self.fields.get("type")) if isinstance(name, str)]

    @property
    def identifiers(self) -> list[str]:
        """Returns the distinct `names` that are single words. Free text is left out, since it may quote a prompt."""
        return [name for name in dict.fromkeys(self.names) if _IDENTIFIER.fullmatch(name)]

    def as_json(self) -> Json:
        return self.fields | {"message": self.message}


class _Part(msgspec.Struct):
    error: msgspec.Raw = _NOTHING


class _Answer(msgspec.Struct):
    error: msgspec.Raw = _NOTHING
    type: Any = None
    object: Any = None
    choices: list[_Part] | None = None
    response: _Part | None = None


_decode = msgspec.json.Decoder(_Answer).decode


def reports_an_error(data: bytes) -> bool:
    """Tells whether an event's data, or a non-streamed answer with status 200, is an error.

    Text that the model generated is never mistaken for an error.
    """
    if b'"error"' not in data:  # inside a JSON string every quote is escaped
        return False
    try:
        answer = _decode(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return False
    return "error" in (answer.type, answer.object) or _nested_error(answer) is not None


def read_error(status: int, data: bytes) -> ModelError:
    """Returns the error in `data`, which is the body of a response with this `status`.

    For an event of a stream, `status` is 200. The error's status is then taken from its own fields.
    """
    fields = _fields_of(data)
    message = fields.get("message") or fields.get("detail")
    if not isinstance(message, str):
        message = data[:_QUOTED_BYTES].decode(errors="replace").strip()
    return ModelError(_status_in(fields) if status == 200 else status, message, fields)


def _nested_error(answer: _Answer) -> msgspec.Raw | None:
    parts = [answer, *(answer.choices or ()), answer.response]
    errors = (part.error for part in parts if part)
    return next((error for error in errors if len(error) > len(b"false") or bytes(error) not in _EMPTY), None)


def _fields_of(data: bytes) -> Json:
    """Returns the fields of the answer's `error` object, or of the whole answer if it has no `error`.

    An error that is only a string becomes the field `message`. An unreadable or very large error gives no fields.
    """
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        error = _nested_error(_decode(data)) or data
        found = msgspec.json.decode(error) if len(error) <= _MAX_PARSED_BYTES else None
        if isinstance(found, str):
            return {"message": found}
        if isinstance(found, dict):
            return found
    return {}


def _status_in(fields: Json) -> int:
    for name in ("code", "status", "type"):
        value = fields.get(name)
        if isinstance(value, str) and _ERROR_STATUS.fullmatch(value):
            return int(value)
        if isinstance(value, int) and 400 <= value < 600:
            return value
        if isinstance(value, str) and value in _STATUS_OF_NAME:
            return _STATUS_OF_NAME[value]
    return UNKNOWN_STATUS
