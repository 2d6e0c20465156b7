"""Decides who is to blame for an error: the request, an API key, the target or the target's host.

An error response is first given a `Diagnosis`, from its status and its message. llama/faults.py does that for
llama.cpp, and protocol/provider_errors.py for any other server. `BLAME` then maps the diagnosis to a party and a fault,
and attempts.py decides what happens to the request.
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
    OVERFLOW = auto()  # the cache that the slots share ran out; the model itself is healthy
    NO_ROUTE = auto()  # this target never serves this endpoint
    UNSUITED = auto()  # this target will not take this request, though it takes others
    BAD_KEY = auto()
    RATE_LIMITED = auto()
    NO_CREDIT = auto()
    NOT_FOR_THIS_KEY = auto()  # the key's account may not use this model
    NO_MODEL = auto()  # the server does not know the model, or has retired it
    BROKEN = auto()


class Blame(NamedTuple):
    party: Party
    fault: Fault | None  # if None, the client gets the error and nothing else is tried


BLAME = {
    Diagnosis.BAD_REQUEST: Blame(Party.REQUEST, None),
    # An overflow gets here only after running the request again on the same target has not helped.
    Diagnosis.OVERFLOW: Blame(Party.NOBODY, Fault.UNAVAILABLE),
    Diagnosis.NO_ROUTE: Blame(Party.NOBODY, Fault.UNSUITED),
    Diagnosis.UNSUITED: Blame(Party.NOBODY, Fault.UNSUITED),
    Diagnosis.BAD_KEY: Blame(Party.KEY, Fault.KEY_REFUSED),
    Diagnosis.RATE_LIMITED: Blame(Party.KEY, Fault.KEY_REFUSED),
    Diagnosis.NO_CREDIT: Blame(Party.KEY, Fault.KEY_REFUSED),
    Diagnosis.NOT_FOR_THIS_KEY: Blame(Party.KEY, Fault.KEY_LACKS_MODEL),
    Diagnosis.NO_MODEL: Blame(Party.TARGET, Fault.BAD_ANSWER),
    Diagnosis.BROKEN: Blame(Party.TARGET, Fault.BAD_ANSWER),
}

# The blame for a refusal by this host's supervisor or by a peer. Any other code counts as `Fault.UNAVAILABLE`.
_BLAME_OF_REFUSAL = {
    Code.BAD_REQUEST: Blame(Party.REQUEST, None),
    Code.BODY_TOO_LARGE: Blame(Party.REQUEST, None),
    Code.QUEUE_FULL: Blame(Party.NOBODY, None),  # a busy target has not failed, so there is no failover
    Code.INVALID_API_KEY: Blame(Party.HOST, Fault.HOST_DOWN),
    Code.SHUTTING_DOWN: Blame(Party.HOST, Fault.HOST_DOWN),
    Code.REQUEST_CANCELLED: Blame(Party.NOBODY, None),
    Code.WOULD_SWAP: Blame(Party.NOBODY, Fault.UNSUITED),
    Code.GPU_LENT: Blame(Party.NOBODY, Fault.LENT),
    Code.UPSTREAM_FAILED: Blame(Party.TARGET, Fault.BAD_ANSWER),
}


def fault_of_refusal(code: Code) -> Fault | None:
    """Returns the fault for a refusal by a supervisor or a peer, or None if the client should get the refusal."""
    return _BLAME_OF_REFUSAL.get(code, Blame(Party.TARGET, Fault.UNAVAILABLE)).fault
