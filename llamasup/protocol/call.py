"""A request for a model as it came in, and the answer that a target gave."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf

from llamasup.config.endpoints import Endpoint
from llamasup.config.schema import Priority
from llamasup.config.target import Target
from llamasup.policy.blame import Diagnosis, is_targets_fault
from llamasup.protocol.body import Body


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
    give_up_at: float = inf  # a peer would rather have it back than have it wait longer
    is_batch: bool = False


@dataclass(slots=True)
class Reply:
    """Holds a target's answer, good or bad. A stream has already been passed on, and so has no body."""

    status: int
    headers: dict[str, str]
    body: bytes | None
    stream_error: bytes | None = None  # the data of the event in which a stream reported its failure
    diagnosis: Diagnosis = Diagnosis.NOTHING

    @property
    def error(self) -> bytes | None:
        """Is the text in which the target reported a failure of its own, as a 5xx or in a stream."""
        return self.body if self.status >= 500 else self.stream_error

    @property
    def is_servers_fault(self) -> bool:
        return is_targets_fault(self.status, self.diagnosis)

    @property
    def has_overflowed(self) -> bool:
        return self.diagnosis is Diagnosis.OVERFLOW
