"""Defines the errors that admins and clients see."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from enum import StrEnum
from pathlib import Path
from typing import Literal


class LlamasupError(Exception):
    """Reports an expected failure. The message says what is wrong and how to fix it, so no traceback is needed."""


class DevicesUnknown(LlamasupError):
    """Reports that an engine could not say which GPUs it has, as happens when a card is too full to be opened."""


@dataclass(frozen=True)
class Problem:
    """Describes something that is wrong in a file that a person edits."""

    file: Path
    line: int | None
    message: str
    severity: Literal["error", "warning"] = "error"

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else str(self.file)
        return f"{place}: {self.severity}: {self.message}"

    def as_json(self) -> dict[str, object]:
        return {"file": str(self.file), "line": self.line, "severity": self.severity, "message": self.message}


def errors_in(problems: Iterable[Problem]) -> list[Problem]:
    return [problem for problem in problems if problem.severity == "error"]


class ConfigError(LlamasupError):
    """Reports the problems that make a file unusable.

    `outcome` is a last line for the message, which says what the command did or left undone because of them.
    """

    def __init__(self, problems: Iterable[Problem], outcome: str | None = None) -> None:
        self.problems = list(problems)
        self.outcome = outcome
        lines = [str(problem) for problem in self.problems]
        super().__init__("\n".join([*lines, outcome] if outcome else lines))


class Code(StrEnum):
    """Lists the values of `error.code` in our error responses."""

    BAD_REQUEST = "bad_request"
    INVALID_API_KEY = "invalid_api_key"
    FORBIDDEN = "forbidden"
    NOT_FOUND = "not_found"
    MODEL_NOT_FOUND = "model_not_found"
    METHOD_NOT_ALLOWED = "method_not_allowed"
    REQUEST_TIMEOUT = "request_timeout"
    BODY_TOO_LARGE = "body_too_large"
    MODEL_TOO_LARGE = "model_too_large"
    STANDBY_ONLY = "standby_only"
    INTERNAL_ERROR = "internal_error"
    LOAD_FAILED = "load_failed"
    UPSTREAM_FAILED = "upstream_failed"
    VRAM_BUSY = "vram_busy"
    QUEUE_FULL = "queue_full"
    NO_TARGET = "no_target"
    SHUTTING_DOWN = "shutting_down"
    STORE_FULL = "store_full"
    GPU_LENT = "gpu_lent"
    WOULD_SWAP = "would_swap"
    REQUEST_CANCELLED = "request_cancelled"


STATUS = {
    Code.BAD_REQUEST: 400,
    Code.INVALID_API_KEY: 401,
    Code.FORBIDDEN: 403,
    Code.NOT_FOUND: 404,
    Code.MODEL_NOT_FOUND: 404,
    Code.METHOD_NOT_ALLOWED: 405,
    Code.REQUEST_TIMEOUT: 408,
    Code.BODY_TOO_LARGE: 413,
    Code.MODEL_TOO_LARGE: 422,
    Code.STANDBY_ONLY: 422,
    Code.INTERNAL_ERROR: 500,
    Code.LOAD_FAILED: 502,
    Code.UPSTREAM_FAILED: 502,
    Code.VRAM_BUSY: 503,
    Code.QUEUE_FULL: 503,
    Code.NO_TARGET: 503,
    Code.SHUTTING_DOWN: 503,
    Code.STORE_FULL: 507,
    Code.GPU_LENT: 503,
    Code.WOULD_SWAP: 403,
    Code.REQUEST_CANCELLED: 409,
}


def known_code(text: str | None) -> Code | None:
    """Returns the Code whose value is `text`, or None.

    A peer on a later release may send codes that are unknown here.
    """
    return next((code for code in Code if code == text), None) if text else None


class Refusal(LlamasupError):
    """Ends a request with an error response from llamasup itself, rather than from an upstream server."""

    def __init__(self, code: Code, message: str, seconds_left: float | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.status = STATUS[code]
        self.seconds_left = seconds_left  # seconds until a retry can succeed, if known

    @property
    def is_retryable(self) -> bool:
        """Tells whether the client should try again.

        A failed load is not retryable, since each try would evict a working model only to fail again.
        """
        return self.status in (502, 503) and self.code is not Code.LOAD_FAILED


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Returns " Did you mean '…'?" with the nearest of the known names, or an empty string if none is near."""

    def plain(text: str) -> str:
        return text.lower().replace("_", "-")

    by_plain = {plain(candidate): candidate for candidate in known}
    nearest = get_close_matches(plain(name[:200]), by_plain, n=1)
    return f" Did you mean '{by_plain[nearest[0]]}'?" if nearest else ""


def no_such_model(server: str, name: str, real_names: Mapping[str, str]) -> Refusal:
    """Returns the error for a model that a server lacks. `real_names` maps each name and alias to a model's name."""
    models = ", ".join(dict.fromkeys(real_names.values()))
    hint = did_you_mean(name, real_names) or f" It has: {models or 'none'}."
    return Refusal(Code.MODEL_NOT_FOUND, f"{server} has no model '{name[:200]}'.{hint}")
