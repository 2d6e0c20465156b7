"""Turns files and batches into JSON: OpenAI's objects, and the summary that status shows."""

from typing import NamedTuple

import msgspec

from llamasup.batch.objects import Batch, File, Status
from llamasup.policy.reason import Reason
from llamasup.protocol.json import Json
from llamasup.protocol.views.status import BatchView


class Progress(NamedTuple):
    """Holds the live state of a batch, which only the running daemon knows."""

    expires_at: float
    running: int = 0
    lines_per_second: float | None = None
    paused: Reason | None = None  # paused time does not count toward the completion window
    waiting: Reason | None = None


def file_object(file: File) -> Json:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.bytes,
        "created_at": file.created_at,
        "expires_at": file.expires_at,
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
        "status_details": None,
    }


def batch_object(batch: Batch, progress: Progress) -> Json:
    return {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "model": batch.model,
        "input_file_id": batch.input_file_id,
        "output_file_id": batch.output_file_id,
        "error_file_id": batch.error_file_id,
        "completion_window": "24h",
        "status": batch.status,
        "errors": {"object": "list", "data": msgspec.to_builtins(batch.flaws)} if batch.flaws else None,
        "created_at": batch.created_at,
        "expires_at": int(progress.expires_at),
        **{f"{status}_at": batch.entered_at.get(status) for status in Status if status is not Status.VALIDATING},
        # There is no finalizing phase, since the output files need not be written.
        "finalizing_at": batch.entered_at.get(Status.COMPLETED),
        "request_counts": {"total": batch.total, "completed": batch.completed, "failed": batch.failed},
        "usage": {
            "input_tokens": batch.input_tokens,
            "input_tokens_details": {"cached_tokens": batch.cached_tokens},
            "output_tokens": batch.output_tokens,
            "output_tokens_details": {"reasoning_tokens": batch.reasoning_tokens},
            "total_tokens": batch.input_tokens + batch.output_tokens,
        },
        "metadata": batch.metadata,
        "llamasup": batch_view(batch, progress),
    }


def batch_view(batch: Batch, progress: Progress) -> BatchView:
    rate = progress.lines_per_second
    reason = progress.paused or progress.waiting
    return BatchView(
        id=batch.id,
        filename=batch.filename,
        metadata=batch.metadata,
        model=batch.model,
        status=batch.status,
        total=batch.total,
        completed=batch.completed,
        failed=batch.failed,
        running=progress.running,
        lines_per_second=float(f"{rate:.4g}") if rate else None,
        seconds_left=round(batch.lines_left / rate) if rate else None,
        paused=bool(progress.paused),
        code=reason.code if reason else None,
        reason=reason.text if reason else None,
        flaw=_first_flaw(batch),
        created_at=batch.created_at,
        ended_at=batch.ended_at,
    )


def _first_flaw(batch: Batch) -> str | None:
    if not batch.flaws:
        return None
    flaw = batch.flaws[0]
    return f"line {flaw.line}: {flaw.message}" if flaw.line else flaw.message
