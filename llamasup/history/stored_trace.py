"""Encodes the trace of a finished request for storage, and decodes it again.

Fields are stored by position, not by name. So a field with a default can be added at the end, but none can be moved.
"""

import time

import msgspec

from llamasup.config.schema import Priority
from llamasup.config.target import Target
from llamasup.errors import Code, known_code
from llamasup.history.trace import Attempt, Interruption, Origin, RequestOutcome, Trace
from llamasup.policy.attempts import Fault
from llamasup.policy.cuts import Cut
from llamasup.policy.reason import Reason, Why
from llamasup.protocol.usage import TokenUsage


class _Reason(msgspec.Struct, array_like=True):
    code: str
    text: str


class _Attempt(msgspec.Struct, array_like=True):
    target: str
    after_ms: int  # from the request's arrival
    took_ms: int
    outcome: str
    fault: str | None  # the name of the `Fault` member
    trouble: str | None
    host: str | None = None


class _Cut(msgspec.Struct, array_like=True):
    cause: Cut
    target: str
    after_ms: int
    tokens: int


class _Stored(msgspec.Struct, array_like=True):
    path: str
    asked: str
    pool: str | None
    via: tuple[str, ...]
    is_interactive: bool
    client: str
    owner: str | None
    agent: str
    origin: Origin
    outcome: str
    error: _Reason | None
    took_ms: int
    queued_ms: int
    swapping_ms: int
    paused_ms: int
    first_token_ms: int | None
    gpu_ms: int
    cost: float | None
    usage: TokenUsage | None
    reuse: _Reason | None
    attempts: list[_Attempt]
    skipped: dict[str, _Reason]
    cuts: list[_Cut]
    is_batch: bool = False

    @property
    def is_batch_line(self) -> bool:
        return self.is_batch or self.origin is Origin.BATCH  # a row of an older release has only the origin


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(_Stored).decode


def encode_trace(trace: Trace) -> bytes:
    attempts = [
        _Attempt(
            str(each.target),
            _ms(each.started - trace.arrived),
            _ms(each.seconds or 0),
            each.outcome,
            each.fault.name if each.fault else None,
            each.trouble,
            each.host,
        )
        for each in trace.attempts
    ]
    stored = _Stored(
        path=trace.path,
        asked=trace.asked,
        pool=trace.pool,
        via=trace.via,
        is_interactive=trace.priority is Priority.INTERACTIVE,
        client=trace.client,
        owner=trace.owner,
        agent=trace.agent,
        origin=trace.origin,
        outcome=trace.outcome,
        error=_Reason(trace.error.code, trace.error.text) if trace.error else None,
        took_ms=_ms(trace.seconds or 0),
        queued_ms=_ms(trace.queued),
        swapping_ms=_ms(trace.swapping),
        paused_ms=_ms(trace.paused),
        first_token_ms=None if trace.first_token is None else _ms(trace.first_token),
        gpu_ms=_ms(trace.gpu_seconds),
        cost=trace.cost,
        usage=trace.usage,
        reuse=_Reason(trace.reuse.code, trace.reuse.text) if trace.reuse else None,
        attempts=attempts,
        skipped={str(target): _Reason(reason.code, reason.text) for target, reason in trace.skipped.items()},
        cuts=[_Cut(cut.cause, str(cut.target), _ms(cut.at - trace.arrived), cut.tokens) for cut in trace.interruptions],
        is_batch=trace.is_batch,
    )
    return _encode(stored)


def decode_trace(request_id: str, ended_at: float, data: bytes) -> Trace:
    """Decodes a stored trace, and converts its timestamps to this process's monotonic clock.

    `ended_at` is the Unix time at which the request ended. It raises ValueError or one of msgspec's errors if `data` is
    damaged.
    """
    stored = _decode(data)
    arrived_unix_time = ended_at - stored.took_ms / 1000
    arrived = time.monotonic() - (time.time() - arrived_unix_time)
    return Trace(
        id=request_id,
        arrived=arrived,
        arrived_unix_time=arrived_unix_time,
        path=stored.path,
        asked=stored.asked,
        pool=stored.pool,
        via=stored.via,
        priority=Priority.INTERACTIVE if stored.is_interactive else Priority.BACKGROUND,
        client=stored.client,
        owner=stored.owner,
        agent=stored.agent,
        origin=stored.origin,
        is_batch=stored.is_batch_line,
        outcome=_outcome(stored.outcome),
        error=_reason(stored.error) if stored.error else None,
        seconds=stored.took_ms / 1000,
        queued=stored.queued_ms / 1000,
        swapping=stored.swapping_ms / 1000,
        paused=stored.paused_ms / 1000,
        first_token=None if stored.first_token_ms is None else stored.first_token_ms / 1000,
        gpu_seconds=stored.gpu_ms / 1000,
        cost=stored.cost,
        usage=stored.usage,
        reuse=_reason(stored.reuse) if stored.reuse else None,
        attempts=[_attempt(each, arrived) for each in stored.attempts],
        skipped={Target.parse(target): _reason(reason) for target, reason in stored.skipped.items()},
        interruptions=tuple(
            Interruption(cut.cause, Target.parse(cut.target), arrived + cut.after_ms / 1000, cut.tokens)
            for cut in stored.cuts
        ),
    )


def is_batch_line(data: bytes) -> bool:
    """Tells whether a stored trace is that of a batch line. It returns False if `data` is damaged.

    This is much faster than finding out with `decode_trace`.
    """
    try:
        return _decode(data).is_batch_line
    except (msgspec.DecodeError, ValueError):
        return False


def _attempt(stored: _Attempt, arrived: float) -> Attempt:
    target = Target.parse(stored.target)
    return Attempt(
        target,
        target,
        started=arrived + stored.after_ms / 1000,
        seconds=stored.took_ms / 1000,
        outcome=_outcome(stored.outcome),
        fault=Fault.__members__.get(stored.fault or ""),
        trouble=stored.trouble,
        host=stored.host,
    )


def _reason(stored: _Reason) -> Reason:
    return Reason(known_code(stored.code) or Why(stored.code), stored.text)


def _outcome(text: str) -> RequestOutcome | Code:
    return known_code(text) or RequestOutcome(text)


def _ms(seconds: float) -> int:
    return round(seconds * 1000)
