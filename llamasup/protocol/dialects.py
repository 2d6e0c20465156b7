"""Defines how each family of endpoints ends a stream, reports an error and sends a keep-alive."""

import json
import re
import time
from contextlib import suppress
from math import ceil

import msgspec

from llamasup.config.endpoints import DialectName, Endpoint
from llamasup.errors import Refusal
from llamasup.protocol.json import Json
from llamasup.protocol.model_errors import ModelError, reports_an_error

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
_ERROR_NAMES = (b"error", b"response.failed")
_RESPONSES_OPENING_NAMES = (b"response.created", b"response.queued", b"response.in_progress")
_LONGEST_OPENING_BYTES = 4096
# Inside a JSON string every quote is escaped, so an answer's own text can match none of these.
_NATIVE_END = re.compile(rb'"stop": ?true')
_TRANSCRIPTION_END = re.compile(rb'"type": ?"transcript\.text\.done"')
_SPEECH_END = re.compile(rb'"type": ?"speech\.audio\.done"')
_IMAGES_END = re.compile(rb'"type": ?"image_(?:generation|edit)\.completed"')
_RESPONSES_END = re.compile(rb'"type": ?"response\.(?:completed|incomplete)')
_RESPONSES_OPENING = re.compile(rb'"type": ?"response\.(?:created|queued|in_progress)"')
_EMPTY_BLOCK = re.compile(rb'"(?:text|thinking)": ?""')
_CHAT_TOOL_CALL = re.compile(rb'"finish_reason": ?"tool_calls"')
_RESPONSES_TOOL_CALL = re.compile(rb'"type": ?"(?:function|custom_tool)_call"')
_RESPONSES_ITEM_ADDED = re.compile(rb'"type": ?"response\.output_item\.added"')
_MESSAGES_TOOL_CALL = re.compile(rb'"stop_reason": ?"tool_use"')
_RESPONSE_ID = re.compile(rb'"response": ?\{[^{]*?"id": ?"([\w.:=+/-]+)"')


def _event(data: object, name: str | None = None) -> bytes:
    name_line = f"event: {name}\n" if name else ""
    return f"{name_line}data: {json.dumps(data)}\n\n".encode()


def _wait_comment(seconds_left: float | None) -> bytes:
    return b"" if seconds_left is None else f": expected wait {ceil(seconds_left)}s\n".encode()


def _has_at_most_a_role(choice: Json) -> bool:
    filled = {field for field, value in choice["delta"].items() if value}
    return filled <= {"role"} and not choice.get("finish_reason")


class Dialect:
    """Implements the format of OpenAI's chat and text completions. Other dialects override what differs."""

    def is_end(self, name: bytes, data: bytes) -> bool:
        """Tells whether an event with this name and data ends a whole answer."""
        return data.startswith(b"[DONE]")

    def calls_a_tool(self, data: bytes) -> bool:
        """Tells whether a non-streamed answer, or one event of a stream, says that the answer ends in a tool call."""
        return _CHAT_TOOL_CALL.search(data) is not None

    def is_error(self, name: bytes, data: bytes) -> bool:
        return name in _ERROR_NAMES or reports_an_error(data)

    def is_opening(self, name: bytes, data: bytes) -> bool:
        """Tells whether an event only announces an answer, and holds nothing of it yet."""
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError, LookupError, TypeError, AttributeError):
            chunk = msgspec.json.decode(data) if len(data) < _LONGEST_OPENING_BYTES else {}
            # Azure's first chunk only reports on the prompt, and has no choices.
            return "prompt_progress" not in chunk and all(map(_has_at_most_a_role, chunk["choices"]))
        return False

    def as_events(self, answer: Json) -> bytes:
        """Converts a non-streamed answer into a complete stream of events."""
        for choice in answer.get("choices", ()):
            if "message" in choice:
                answer["object"] = "chat.completion.chunk"
                choice["delta"] = choice.pop("message")
                for index, tool_call in enumerate(choice["delta"].get("tool_calls") or ()):
                    tool_call["index"] = index
        return _event(answer) + b"data: [DONE]\n\n"

    def answer_id_in(self, first_data: bytes) -> str | None:
        """Returns the answer's id from the data of a stream's first event.

        The id is for the keep-alives and errors that we add to the stream. The result is None if the event has no id,
        or if those events need none in this dialect.
        """
        return None

    def wrap_error(self, error: dict[str, object]) -> dict[str, object]:
        """Returns the body of a non-streamed response that reports `error`."""
        return {"error": error}

    def error_body(self, refusal: Refusal) -> dict[str, object]:
        return self.wrap_error(self._error(refusal, refusal.message))

    def error_event(self, refusal: Refusal, answer_id: str, theirs: ModelError | None = None) -> bytes:
        """Returns the event that ends a stream with `refusal`.

        `theirs` is the model's own error, if such an error caused the refusal. Its fields are included in the event,
        except for its message.
        """
        return _event({"error": self._stream_error(refusal, theirs)})

    def keep_alive(self, answer_id: str, model: str, *, is_first: bool, seconds_left: float | None = None) -> bytes:
        # The comment must not be ": ping", since the Continue client stops reading there.
        return b": keep-alive\n" + _wait_comment(seconds_left) + b"\n"

    def keep_alive_after(self, first_data: bytes) -> bytes | None:
        """Returns a special keep-alive for a stream whose first event had the data `first_data`.

        The result is None if the stream can take the usual keep-alive, which `keep_alive` returns.
        """
        return None

    def _error(self, refusal: Refusal, message: str) -> dict[str, object]:
        kind = "server_error" if refusal.status >= 500 else _ERROR_TYPES.get(refusal.status, "invalid_request_error")
        return {"message": message, "type": kind, "param": None, "code": refusal.code}

    def _stream_error(self, refusal: Refusal, theirs: ModelError | None) -> dict[str, object]:
        """Returns the error object for a stream whose status 200 has already been sent.

        A retryable error says "503" in its message, since the DSH agent decides from that text whether to retry.
        """
        advice = " (503: try again)" if refusal.is_retryable else ""
        their_fields = {name: value for name, value in theirs.fields.items() if name != "message"} if theirs else {}
        return self._error(refusal, refusal.message + advice) | their_fields


class Native(Dialect):
    """Implements the format of llama.cpp's /completion and /infill."""

    def is_end(self, name: bytes, data: bytes) -> bool:
        return _NATIVE_END.search(data) is not None

    def as_events(self, answer: Json) -> bytes:
        return _event(answer)


class Transcription(Dialect):
    def is_end(self, name: bytes, data: bytes) -> bool:
        return super().is_end(name, data) or _TRANSCRIPTION_END.search(data) is not None


class Speech(Dialect):
    def is_end(self, name: bytes, data: bytes) -> bool:
        return super().is_end(name, data) or _SPEECH_END.search(data) is not None


class Images(Dialect):
    def is_end(self, name: bytes, data: bytes) -> bool:
        return super().is_end(name, data) or _IMAGES_END.search(data) is not None


class Responses(Dialect):
    def is_end(self, name: bytes, data: bytes) -> bool:
        return name in (b"response.completed", b"response.incomplete") or _RESPONSES_END.search(data) is not None

    def calls_a_tool(self, data: bytes) -> bool:
        # The event that only opens a call does not count, since the answer may be stopped before the call is whole.
        return _RESPONSES_TOOL_CALL.search(data) is not None and not _RESPONSES_ITEM_ADDED.search(data)

    def is_opening(self, name: bytes, data: bytes) -> bool:
        is_announcement = name in _RESPONSES_OPENING_NAMES if name else _RESPONSES_OPENING.search(data) is not None
        return is_announcement and b'"prompt_progress"' not in data

    def as_events(self, answer: Json) -> bytes:
        return _event({"type": "response.completed", "sequence_number": 1, "response": answer}, "response.completed")

    def answer_id_in(self, first_data: bytes) -> str | None:
        found = _RESPONSE_ID.search(first_data)
        return found[1].decode() if found else None

    def error_event(self, refusal: Refusal, answer_id: str, theirs: ModelError | None = None) -> bytes:
        """Returns both a `response.failed` event and an `error` event.

        Codex reads only `response.failed`, and the OpenAI SDK raises an exception only for `error`.
        """
        error = self._stream_error(refusal, theirs)
        failed = {"type": "response.failed", "response": self._response(answer_id, "", "failed") | {"error": error}}
        return _event(failed, "response.failed") + _event({**error, "type": "error", "error": error}, "error")

    def keep_alive(self, answer_id: str, model: str, *, is_first: bool, seconds_left: float | None = None) -> bytes:
        """Returns a keep-alive that is made of real events, because Codex ignores comments.

        With `is_first` it begins with `response.created`, which the OpenAI SDK requires as a stream's first event.
        """
        names = ["response.created", "response.in_progress"] if is_first else ["response.in_progress"]
        response = self._response(answer_id, model, "in_progress")
        events = [_event({"type": name, "sequence_number": 0, "response": response}, name) for name in names]
        return _wait_comment(seconds_left) + b"".join(events)

    def keep_alive_after(self, first_data: bytes) -> bytes | None:
        """Returns a bare `keepalive` event if the stream's first event has an `output` list, and otherwise None.

        OpenAI's own streams have that list, and its Node SDK collects the answer in it. Our usual keep-alive holds a
        response with an empty `output`, which would make the SDK discard what it has collected.
        """
        return _event({"type": "keepalive", "sequence_number": 0}, "keepalive") if b'"output"' in first_data else None

    def _response(self, answer_id: str, model: str, status: str) -> dict[str, object]:
        head = {"id": answer_id, "object": "response", "created_at": int(time.time()), "model": model}
        return {**head, "status": status, "output": []}


class Messages(Dialect):
    """Implements the format of Anthropic's Messages API."""

    def is_end(self, name: bytes, data: bytes) -> bool:
        return name == b"message_stop"

    def calls_a_tool(self, data: bytes) -> bool:
        return _MESSAGES_TOOL_CALL.search(data) is not None

    def is_opening(self, name: bytes, data: bytes) -> bool:
        is_empty_block = name == b"content_block_start" and _EMPTY_BLOCK.search(data) is not None
        return is_empty_block or name in (b"message_start", b"ping")

    def as_events(self, answer: Json) -> bytes:
        start = _event({"type": "message_start", "message": answer}, "message_start")
        return start + _event({"type": "message_stop"}, "message_stop")

    def wrap_error(self, error: dict[str, object]) -> dict[str, object]:
        return {"type": "error", "error": error}

    def error_event(self, refusal: Refusal, answer_id: str, theirs: ModelError | None = None) -> bytes:
        return _event({"type": "error", "error": self._stream_error(refusal, theirs)}, "error")

    def _error(self, refusal: Refusal, message: str) -> dict[str, object]:
        types = {**_ERROR_TYPES, 413: "request_too_large", 503: "overloaded_error"}
        kind = types.get(refusal.status, "api_error" if refusal.status >= 500 else "invalid_request_error")
        return {"type": kind, "message": message, "code": refusal.code}


_DIALECTS = {
    DialectName.OPENAI: Dialect(),
    DialectName.RESPONSES: Responses(),
    DialectName.MESSAGES: Messages(),
    DialectName.NATIVE: Native(),
    DialectName.TRANSCRIPTION: Transcription(),
    DialectName.SPEECH: Speech(),
    DialectName.IMAGES: Images(),
}


def dialect_of(endpoint: Endpoint | None) -> Dialect:
    """Returns the endpoint's dialect. Routes that take no model report their errors as OpenAI does."""
    return _DIALECTS[endpoint.dialect if endpoint else DialectName.OPENAI]
