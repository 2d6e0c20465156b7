"""Classifies the outcome of one try of a batch line, and builds the line's record for the output files."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import msgspec

from llamasup.batch.objects import Result
from llamasup.config.target import Target
from llamasup.dispatch.routing import ForbiddenForNow
from llamasup.errors import Code, Refusal
from llamasup.history.trace import Attempt, RequestOutcome, Trace
from llamasup.policy.attempts import Fault
from llamasup.policy.blame import Diagnosis, Party
from llamasup.policy.reason import Reason
from llamasup.protocol.call import Reply

_NOT_NOW = (408, 503)
_FINAL_CODES = (Code.BAD_REQUEST, Code.BODY_TOO_LARGE, Code.FORBIDDEN, Code.REQUEST_CANCELLED)
# A line may be the cause of these faults. An answer that is not JSON has the fault None.
_FAULTS_OF_A_LINE = (None, Fault.CRASHED, Fault.BAD_ANSWER, Fault.DEAD_AIR)
_QUOTED_BYTES = 1000
# These characters are valid in a JSON string, but many JSONL readers treat them as line ends, so they are escaped.
_LINE_BREAKS = {character.encode(): b"\\u%04x" % ord(character) for character in "\x85\u2028\u2029"}


class LineVerdict(Enum):
    """Says what one try of a batch line means for that line."""

    FINAL = auto()  # an answer, or an error that the line would get every time
    LATER = auto()  # trouble that has nothing to do with the line
    SUSPECT = auto()  # the model broke, and this line may or may not be the cause


Verdict = LineVerdict  # its name in earlier releases


@dataclass(frozen=True, slots=True)
class Outcome:
    verdict: LineVerdict
    reason: Reason | None = None
    result: Result | None = None  # what is recorded if the line is not tried again


def judge(line: int, custom_id: str, trace: Trace, answer: Reply | Refusal) -> Outcome:
    if isinstance(answer, Refusal):
        result = error_result(line, custom_id, trace.id, answer.code, answer.message)
        if answer.code in _FINAL_CODES and not isinstance(answer, ForbiddenForNow):
            return Outcome(LineVerdict.FINAL, result=result)
        verdict = LineVerdict.SUSPECT if answer.code is Code.UPSTREAM_FAILED else LineVerdict.LATER
        return Outcome(verdict, Reason.of(answer), result)
    reason = Reason(Code.UPSTREAM_FAILED, f"{_source_of_the_answer(trace)} answered {answer.status}")
    if answer.party is Party.KEY or answer.status in _NOT_NOW:
        return Outcome(LineVerdict.LATER, reason)
    body = _as_one_line(answer.body or b"")
    if body is None and answer.status == 200:
        return judge(line, custom_id, trace, Refusal(Code.UPSTREAM_FAILED, f"the answer of {trace.target} is not JSON"))
    quoted = {"error": {"message": (answer.body or b"")[:_QUOTED_BYTES].decode(errors="replace")}}
    response = {"status_code": answer.status, "request_id": trace.id, "body": quoted if body is None else body}
    result = Result(line, _record(custom_id, trace.id, response, None), answer.status != 200, trace.usage)
    if answer.party is Party.TARGET or answer.diagnosis in (Diagnosis.OVERFLOW, Diagnosis.UNSUITED):
        return Outcome(LineVerdict.SUSPECT, reason, result)
    return Outcome(LineVerdict.FINAL, result=result)


def targets_broken_in(trace: Trace, targets: Sequence[Target]) -> list[Target]:
    """Returns the targets that a line may have broken in this try, in a fixed order.

    `targets` are those of the line's pool, in the pool's order. An open breaker can make attempts go in another order.
    If the line can have broken no target, the one that was tried last is returned.
    """
    ended = [attempt for attempt in trace.attempts if attempt.outcome is not RequestOutcome.MOVED]
    tried = {attempt.target for attempt in ended}
    last_resort = next((target for target in reversed(targets) if target in tried), None)
    broken = [each for each in ended if _may_be_due_to_the_line(each, is_last_resort=each.target == last_resort)]
    return sorted({attempt.target for attempt in broken or ended[-1:]}, key=str)


def _may_be_due_to_the_line(attempt: Attempt, *, is_last_resort: bool) -> bool:
    """Tells whether an attempt counts against its line.

    A target that merely turns the line down does not count. It would pass every probe, and so get the line blamed for
    another target's outage. But a line that is too large even for its pool's last resort must fail in the end.
    """
    if attempt.diagnosis is Diagnosis.NO_ROUTE or attempt.status in _NOT_NOW or attempt.outcome is Code.WOULD_SWAP:
        return False
    if attempt.fault is Fault.UNSUITED or attempt.diagnosis is Diagnosis.OVERFLOW:
        return is_last_resort
    return attempt.fault in _FAULTS_OF_A_LINE


def _source_of_the_answer(trace: Trace) -> Target | None:
    """Returns the target whose reply the line got.

    That is the last one tried, unless it was only unsuited to the line and an earlier target had really failed.
    """
    suited = (attempt.target for attempt in reversed(trace.attempts) if attempt.fault is not Fault.UNSUITED)
    return next(suited, trace.target)


def error_result(line: int, custom_id: str, request_id: str, code: str, message: str) -> Result:
    error = {"code": code, "message": message.encode(errors="replace").decode()}
    return Result(line, _record(custom_id, request_id, None, error), is_error=True)


def _as_one_line(body: bytes) -> msgspec.Raw | None:
    try:
        return msgspec.Raw(msgspec.json.format(body.decode(errors="replace").encode(), indent=-1))
    except (msgspec.DecodeError, RecursionError):
        return None


def _record(custom_id: str, request_id: str, response: object, error: object) -> bytes:
    fields = {"id": f"batch_{request_id}", "custom_id": custom_id, "response": response, "error": error}
    record = msgspec.json.encode(fields) + b"\n"
    for character, escape in _LINE_BREAKS.items():
        record = record.replace(character, escape)
    return record
