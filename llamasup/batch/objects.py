"""Defines a file and a batch as they are stored, and how a batch's status changes. Times are Unix seconds."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from llamasup.protocol.usage import TokenUsage

DAY = 86400
WINDOW_SECONDS = DAY
KEPT_SECONDS = 30 * DAY


class File(NamedTuple):
    id: str
    filename: str
    bytes: int
    created_at: int
    expires_at: int  # deleting a file makes it expire at once
    batch_id: str | None = None  # set for an output file, whose content is generated from this batch's results
    holds_errors: bool = False
    owner: str | None = None  # the name of the key that made it

    @property
    def purpose(self) -> str:
        return "batch_output" if self.batch_id else "batch"


class Status(StrEnum):
    VALIDATING = "validating"
    IN_PROGRESS = "in_progress"
    CANCELLING = "cancelling"
    COMPLETED = "completed"
    FAILED = "failed"
    EXPIRED = "expired"
    CANCELLED = "cancelled"

    @property
    def has_ended(self) -> bool:
        return self not in (Status.VALIDATING, Status.IN_PROGRESS, Status.CANCELLING)


class Flaw(Struct, frozen=True):
    """Says why an input file cannot run."""

    code: str
    message: str
    param: str | None = None
    line: int | None = None


class Result(NamedTuple):
    line: int
    record: bytes  # the line for the output file, including its newline
    is_error: bool
    usage: TokenUsage | None = None


class Batch(Struct, frozen=True, kw_only=True):
    """Holds a batch's state. It is stored as JSON, so a field can be added with a default, but never renamed."""

    id: str
    endpoint: str
    input_file_id: str
    filename: str
    created_at: int
    expires_at: float
    # After a restart, `expires_at` is extended by the time since this moment, so that downtime does not count.
    saved_at: float
    metadata: dict[str, str] | None = None
    keep_output_seconds: int = KEPT_SECONDS
    status: Status = Status.VALIDATING
    entered_at: dict[Status, int] = {}
    model: str | None = None
    flaws: tuple[Flaw, ...] = ()
    total: int = 0
    completed: int = 0
    failed: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    output_bytes: int = 0
    error_bytes: int = 0
    output_file_id: str | None = None
    error_file_id: str | None = None
    owner: str | None = None

    @property
    def lines_left(self) -> int:
        return self.total - self.completed - self.failed

    @property
    def ended_at(self) -> int | None:
        return self.entered_at[self.status] if self.status.has_ended else None

    def entering(self, status: Status, now: float) -> "Batch":
        """Returns a copy of the batch with this status.

        An ended batch stays as it is, and one that is being cancelled can only become cancelled.
        """
        if self.status is Status.CANCELLING and status.has_ended:
            status = Status.CANCELLED
        elif self.status.has_ended or self.status is Status.CANCELLING:
            return self
        return replace(self, status=status, entered_at={**self.entered_at, status: int(now)})

    def counting(self, results: Sequence[Result]) -> "Batch":
        """Returns a copy of the batch with these results added to its counts."""
        errors = [result for result in results if result.is_error]
        used = [result.usage for result in results if result.usage]
        return replace(
            self,
            completed=self.completed + len(results) - len(errors),
            failed=self.failed + len(errors),
            output_bytes=self.output_bytes + sum(len(result.record) for result in results if not result.is_error),
            error_bytes=self.error_bytes + sum(len(result.record) for result in errors),
            input_tokens=self.input_tokens + sum(usage.input for usage in used),
            output_tokens=self.output_tokens + sum(usage.output for usage in used),
            cached_tokens=self.cached_tokens + sum(usage.cached for usage in used),
            reasoning_tokens=self.reasoning_tokens + sum(usage.reasoning for usage in used),
        )
