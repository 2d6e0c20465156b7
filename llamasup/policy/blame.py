"""Decides whose fault an error is: the request's, a key's, the target's or its host's."""

from enum import Enum, auto

from llamasup.errors import Code
from llamasup.policy.attempts import Fault

RATE_LIMITED = 429
KEY_REJECTED = 401


class Diagnosis(Enum):
    """Says what the text of a model's error shows, where its status misleads."""

    NOTHING = auto()
    REQUESTS_OWN = auto()  # a mistake of the client's, answered with a 500
    OVERFLOW = auto()  # a cache that the slots share ran out, which leaves the model well


def is_targets_fault(status: int, diagnosis: Diagnosis) -> bool:
    """Tells whether a plain answer counts against the target that gave it. A 4xx never does."""
    return status >= 500 and diagnosis is Diagnosis.NOTHING


def fault_of_url_answer(status: int, diagnosis: Diagnosis) -> Fault | None:
    """Returns the fault in a `url` server's plain answer, of the kinds that only such a server has."""
    if status in (RATE_LIMITED, KEY_REJECTED):
        return Fault.KEY_REFUSED
    if diagnosis is Diagnosis.OVERFLOW:  # we cannot hold its other clients back, so running again would not help
        return Fault.UNAVAILABLE
    if 300 <= status < 400:
        return Fault.BAD_ANSWER
    return None


def fault_of_refusal(code: Code) -> Fault | None:
    """Returns the fault in a refusal by a supervisor or a peer. Without one, the client gets the refusal."""
    if code in (Code.QUEUE_FULL, Code.BAD_REQUEST, Code.BODY_TOO_LARGE):  # busy is not down
        return None
    if code in (Code.INVALID_API_KEY, Code.SHUTTING_DOWN):
        return Fault.HOST_DOWN
    if code is Code.UPSTREAM_FAILED:
        return Fault.BAD_ANSWER
    return Fault.UNAVAILABLE
