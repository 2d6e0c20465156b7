"""How each family of routes ends a stream, reports an error and shows that it is alive."""

import json
import re
import time

from llamasup.errors import Refusal

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
_ERROR_EVENT = re.compile(
    rb'^(?:event: ?(?:error|response\.failed)|data: ?\{\s*"error"(?!: ?null)|error:)', re.MULTILINE
)


def _event(data: object, name: str | None = None) -> bytes:
    return ((f"event: {name}\n" if name else "") + f"data: {json.dumps(data)}\n\n").encode()


class Dialect:
    """OpenAI's chat and text completions."""

    terminator = re.compile(rb"^data: ?\[DONE\]", re.MULTILINE)

    def has_ended(self, last_events: bytes) -> bool:
        return bool(self.terminator.search(last_events))

    def has_failed(self, last_events: bytes) -> bool:
        return bool(_ERROR_EVENT.search(last_events))

    def answer_id_in(self, first_events: bytes) -> str | None:
        """Where the events that we add to a stream must carry the id of its answer."""
        return None

    def error_body(self, refusal: Refusal) -> dict[str, object]:
        return {"error": self._error(refusal, refusal.message)}

    def error_event(self, refusal: Refusal, answer_id: str) -> bytes:
        return _event({"error": self._stream_error(refusal)})

    def keep_alive(self, answer_id: str, model: str, *, is_first: bool) -> bytes:
        return b": keep-alive\n\n"  # never ": ping", where Continue stops reading

    def _error(self, refusal: Refusal, message: str) -> dict[str, object]:
        kind = "server_error" if refusal.status >= 500 else _ERROR_TYPES.get(refusal.status, "invalid_request_error")
        return {"message": message, "type": kind, "param": None, "code": refusal.code}

    def _stream_error(self, refusal: Refusal) -> dict[str, object]:
        """The status is already 200, and DSH decides on a retry by the text."""
        return self._error(refusal, refusal.message + (" (503: try again)" if refusal.is_retryable else ""))


class Native(Dialect):
    """llama.cpp's /completion and /infill."""

    terminator = re.compile(rb'"stop": ?true')


class Transcription(Dialect):
    terminator = re.compile(rb'^data: ?\[DONE\]|"type": ?"transcript\.text\.done"', re.MULTILINE)


class Speech(Dialect):
    terminator = re.compile(rb'^data: ?\[DONE\]|"type": ?"speech\.audio\.done"', re.MULTILINE)


class Responses(Dialect):
    terminator = re.compile(rb'(?:^event: ?|"type": ?")response\.(?:completed|incomplete)', re.MULTILINE)

    def answer_id_in(self, first_events: bytes) -> str | None:
        found = re.search(rb'"response": ?\{[^{]*?"id": ?"([\w.:=-]+)"', first_events)
        return found[1].decode() if found else None

    def error_event(self, refusal: Refusal, answer_id: str) -> bytes:
        """Codex reads the first of these events, and the OpenAI SDK raises on the second."""
        error = self._stream_error(refusal)
        failed = {"type": "response.failed", "response": self._response(answer_id, "", "failed") | {"error": error}}
        return _event(failed, "response.failed") + _event({**error, "type": "error", "error": error}, "error")

    def keep_alive(self, answer_id: str, model: str, *, is_first: bool) -> bytes:
        """Codex ignores comments, and the OpenAI SDK accepts nothing before response.created."""
        name = "response.created" if is_first else "response.in_progress"
        response = self._response(answer_id, model, "in_progress")
        event = _event({"type": name, "sequence_number": 0, "response": response}, name)
        return event + self.keep_alive(answer_id, model, is_first=False) if is_first else event

    def _response(self, answer_id: str, model: str, status: str) -> dict[str, object]:
        head = {"id": answer_id, "object": "response", "created_at": int(time.time()), "model": model}
        return {**head, "status": status, "output": []}


class Messages(Dialect):
    """Anthropic's."""

    terminator = re.compile(rb"^event: ?message_stop", re.MULTILINE)

    def error_body(self, refusal: Refusal) -> dict[str, object]:
        return {"type": "error", "error": self._error(refusal, refusal.message)}

    def error_event(self, refusal: Refusal, answer_id: str) -> bytes:
        return _event({"type": "error", "error": self._stream_error(refusal)}, "error")

    def _error(self, refusal: Refusal, message: str) -> dict[str, object]:
        types = {**_ERROR_TYPES, 413: "request_too_large", 503: "overloaded_error"}
        kind = types.get(refusal.status, "api_error" if refusal.status >= 500 else "invalid_request_error")
        return {"type": kind, "message": message, "code": refusal.code}


_OPENAI = Dialect()
_BY_PATH = {
    "/v1/responses": Responses(),
    "/responses": Responses(),
    "/v1/messages": Messages(),
    "/v1/messages/count_tokens": Messages(),
    "/v1/audio/transcriptions": Transcription(),
    "/v1/audio/speech": Speech(),
    "/completion": Native(),
    "/infill": Native(),
}


def dialect_of(path: str) -> Dialect:
    return _BY_PATH.get(path, _OPENAI)
