"""A request for a model as it came in, and the answer that a target gave."""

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
    headers: Mapping[str, str] = field(default_factory=dict)  # those that an upstream may see
    pool: str | None = None  # named by the pool header
    server: str | None = None  # it came through this server's own port
    forwarded_to: Target | None = None  # the one target that a peer chose
    priority: Priority | None = None
    linger: float | None = None
    session: str | None = None  # from one of the headers in which agents name their session
    user_agent: str = ""
    give_up_at: float = inf  # a peer would rather have it back than have it wait longer
    is_batch: bool = False
    may_continue: bool = True  # whether its answer may go on from its own text after a cut
    sent: Sent | None = None  # the answer so far, if a peer wants it continued
    rights: Rights = ANYTHING


@dataclass(slots=True)
class Reply:
    """Holds a target's answer, good or bad. A stream has already been passed on, and so has no body."""

    status: int  # never 200 for a plain error, whatever status the target gave it
    headers: dict[str, str]
    body: bytes | None
    error: ModelError | None = None  # in its body, or in the event that ended its stream
    diagnosis: Diagnosis | None = None  # of that error

    @property
    def party(self) -> Party | None:
        """Says whose fault its error is, if it has one."""
        return BLAME[self.diagnosis].party if self.diagnosis else None

    @property
    def has_overflowed(self) -> bool:
        return self.diagnosis is Diagnosis.OVERFLOW
