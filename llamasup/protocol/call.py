"""Defines a request for a model as it came in, and the answer that a target gave."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf

from llamasup.config.endpoints import Endpoint
from llamasup.config.schema import Priority
from llamasup.config.target import Target
from llamasup.policy.blame import BLAME, Diagnosis, Party
from llamasup.policy.rights import ANYTHING, Rights
from llamasup.protocol.answers.shape import Sent
from llamasup.protocol.body import Body
from llamasup.protocol.model_errors import ModelError


@dataclass(slots=True, eq=False)
class Call:
    """Holds all that the client, a peer or a batch has said about one request."""

    endpoint: Endpoint
    body: Body
    headers: Mapping[str, str] = field(default_factory=dict)  # only the headers that may be passed upstream
    pool: str | None = None  # named by the pool header
    server: str | None = None  # set if the request came in through this server's own port
    forwarded_to: Target | None = None  # the one target that a peer chose
    priority: Priority | None = None
    linger: float | None = None
    session: str | None = None  # from one of the headers in which agents name their session
    user_agent: str = ""
    give_up_at: float = inf  # if the request has not started by this time, it goes back to the peer that forwarded it
    is_batch: bool = False
    may_continue: bool = True  # whether its answer may be continued from its text after an interruption
    sent: Sent | None = None  # the answer so far, if a peer wants it continued
    rights: Rights = ANYTHING
    asked_body: Body | None = None  # as the client sent it, if a pool's `set` or `defaults` have changed `body`
    forwarded_client: str = ""  # how the peer that forwarded it tells its clients apart
    waited_before: float = 0  # the seconds since a peer first sent it here, if it has been handed back meanwhile
    awaited_target: Target | None = None  # where a batch line has been waiting only for its model's load
    unsent_lines: int | None = None  # for a batch line, how many lines its batch has yet to send, if that is known
    admitted_to: str | None = None  # the pool or the server in whose queue it last got a place
    sub_agent: str | None = None  # which of its session's agents it comes from, if a header says so


@dataclass(slots=True)
class Reply:
    """Holds a target's answer or error. For a stream `body` is None, since its events have already been passed on."""

    status: int  # never 200 for an error in a non-streamed answer, even if the target sent 200
    headers: dict[str, str]
    body: bytes | None
    error: ModelError | None = None  # in its body, or in the event that ended its stream
    diagnosis: Diagnosis | None = None  # of that error

    @property
    def party(self) -> Party | None:
        """Says which party is to blame for the reply's error. It is None if there is no error."""
        return BLAME[self.diagnosis].party if self.diagnosis else None

    @property
    def has_overflowed(self) -> bool:
        return self.diagnosis is Diagnosis.OVERFLOW
