"""The one table of whose fault an error is: the request's, a key's, the target's or its host's.

An error answer is first given a `Diagnosis`, from its status and its words: by llama/faults.py for llama.cpp, and by
protocol/provider_errors.py for any other server. `BLAME` then says whose fault that is, and attempts.py what follows.
"""

from enum import Enum, auto
from typing import NamedTuple

from llamasup.errors import Code
from llamasup.policy.attempts import Fault


class Party(Enum):
    REQUEST = auto()
    KEY = auto()
    TARGET = auto()
    HOST = auto()
    NOBODY = auto()


class Diagnosis(Enum):
    """Says what an error answer means, which its status alone often does not."""

    BAD_REQUEST = auto()  # it is malformed, too long, or flagged by moderation
    OVERFLOW = auto()  # a cache that the slots share ran out, which leaves the model well
    NO_ROUTE = auto()  # this target never serves this endpoint
    UNSUITED = auto()  # this target will not take this request, though it takes others
    BAD_KEY = auto()
    RATE_LIMITED = auto()
    NO_CREDIT = auto()
    NOT_FOR_THIS_KEY = auto()  # the key's account may not use this model
    NO_MODEL = auto()  # it is unknown there, or retired
    BROKEN = auto()


class Blame(NamedTuple):
    party: Party
    fault: Fault | None  # without one the client gets the error, and nothing else is tried


BLAME = {
    Diagnosis.BAD_REQUEST: Blame(Party.REQUEST, None),
    Diagnosis.OVERFLOW: Blame(Party.NOBODY, Fault.UNAVAILABLE),  # once running it again there has not helped
    Diagnosis.NO_ROUTE: Blame(Party.NOBODY, Fault.UNSUITED),
    Diagnosis.UNSUITED: Blame(Party.NOBODY, Fault.UNSUITED),
    Diagnosis.BAD_KEY: Blame(Party.KEY, Fault.KEY_REFUSED),
    Diagnosis.RATE_LIMITED: Blame(Party.KEY, Fault.KEY_REFUSED),
    Diagnosis.NO_CREDIT: Blame(Party.KEY, Fault.KEY_REFUSED),
    Diagnosis.NOT_FOR_THIS_KEY: Blame(Party.KEY, Fault.KEY_LACKS_MODEL),
    Diagnosis.NO_MODEL: Blame(Party.TARGET, Fault.BAD_ANSWER),
    Diagnosis.BROKEN: Blame(Party.TARGET, Fault.BAD_ANSWER),
}

# For a refusal by this host's supervisor or by a peer. With any other code, the target cannot serve and says why.
_BLAME_OF_REFUSAL = {
    Code.BAD_REQUEST: Blame(Party.REQUEST, None),
    Code.BODY_TOO_LARGE: Blame(Party.REQUEST, None),
    Code.QUEUE_FULL: Blame(Party.NOBODY, None),  # busy is not down
    Code.INVALID_API_KEY: Blame(Party.HOST, Fault.HOST_DOWN),
    Code.SHUTTING_DOWN: Blame(Party.HOST, Fault.HOST_DOWN),
    Code.REQUEST_CANCELLED: Blame(Party.NOBODY, None),
    Code.WOULD_SWAP: Blame(Party.NOBODY, Fault.UNSUITED),
    Code.GPU_LENT: Blame(Party.NOBODY, Fault.LENT),
    Code.UPSTREAM_FAILED: Blame(Party.TARGET, Fault.BAD_ANSWER),
}


def fault_of_refusal(code: Code) -> Fault | None:
    """Returns the fault in a refusal by a supervisor or a peer. Without one, the client gets the refusal."""
    return _BLAME_OF_REFUSAL.get(code, Blame(Party.TARGET, Fault.UNAVAILABLE)).fault
