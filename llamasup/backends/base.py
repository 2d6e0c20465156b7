"""What dispatch needs of any server, whoever runs it, and the ways in which an attempt on one can end."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from llamasup.config.endpoints import Endpoint, ModelKind
from llamasup.config.schema import HostedServer, Price, Priority, UrlServer
from llamasup.config.target import Target
from llamasup.errors import Code, Refusal
from llamasup.history.trace import Trace
from llamasup.policy.attempts import Fault
from llamasup.policy.breaker import DEFAULT_BACKOFF
from llamasup.policy.pacer import Ceiling
from llamasup.policy.pools import Standing, State
from llamasup.policy.reason import Reason
from llamasup.protocol.answers.transcript import Transcript
from llamasup.protocol.call import Call, Reply
from llamasup.protocol.json import Json
from llamasup.protocol.peers import ServerSummary
from llamasup.protocol.stream import Event
from llamasup.protocol.views.status import ServerView


class Sink(Protocol):
    """Receives an answer that is passed on while it is being written."""

    async def send_events(self, events: Sequence[Event]) -> None: ...

    async def send_sound(self, chunk: bytes, content_type: str) -> None: ...

    async def send_ahead(self, reply: Reply) -> None:
        """May pass on a good plain answer now, so that its client does not wait while the request is wound up."""


class Discard:
    """Drops a streamed answer, for a caller that wants only whole ones."""

    async def send_events(self, events: Sequence[Event]) -> None:
        pass

    async def send_sound(self, chunk: bytes, content_type: str) -> None:
        pass

    async def send_ahead(self, reply: Reply) -> None:
        pass


@dataclass(slots=True, eq=False)
class Exchange:
    """Holds one request on its way: what was asked, what is recorded of it, and where its answer goes."""

    call: Call
    trace: Trace
    sink: Sink
    has_emitted: bool = False  # whether a part of an answer has gone to the sink
    transcript: Transcript | None = None  # of an answer that may be continued, or is put together from a stream

    @property
    def is_committed(self) -> bool:
        """Tells whether the client has a part of an answer that nothing can continue."""
        return self.has_emitted and (not self.transcript or self.transcript.why_not_continued is not None)

    @property
    def continued_weights(self) -> str | None:
        """Names the weights that alone may serve this request, once its client has a part of a stream."""
        transcript = self.transcript
        return transcript.sent.weights if transcript and transcript.has_begun and self.call.body.is_streamed else None


class AttemptFailed(Exception):
    def __init__(self, fault: Fault, text: str, code: Code = Code.UPSTREAM_FAILED, reply: Reply | None = None) -> None:
        super().__init__(text)
        self.fault = fault
        self.reason = Reason(code, text)
        self.reply = reply  # what the client gets, unchanged, if nothing else serves

    @classmethod
    def of(cls, refusal: Refusal, fault: Fault) -> "AttemptFailed":
        failure = cls(fault, refusal.message)
        failure.reason = Reason.of(refusal)
        return failure


def other_weights(target: Target) -> AttemptFailed:
    """Returns the failure for a target that is not known to have the weights that began the answer."""
    return AttemptFailed(Fault.UNSUITED, f"{target} is not known to have the weights that began it", Code.NO_TARGET)


class Reconsider(Exception):
    """The request has not started, and its target should be chosen again."""


class Trouble(NamedTuple):
    """Says what a probe found wrong with a target."""

    text: str
    is_silent: bool = False


@dataclass(frozen=True)
class ServerRules:
    """Holds the settings of a server that dispatch and reports act on, in one shape for every kind of server."""

    default_priority: Priority
    standby_for: str | None = None
    is_cloud: bool = False
    lists_its_models: bool = True  # if not, it takes any name, and all its models share its limits
    backoff: tuple[float, float] = DEFAULT_BACKOFF
    price: Price | None = None

    @classmethod
    def of_owned(cls, server: HostedServer) -> "ServerRules":
        return cls(server.default_priority, server.standby_for)

    @classmethod
    def of_url(cls, server: UrlServer) -> "ServerRules":
        return cls(
            server.default_priority,
            is_cloud=not server.private,
            lists_its_models=False,
            backoff=server.backoff,
            price=server.price,
        )


class Backend(ABC):
    """Stands for one server of the config. Only `attempt` and `probe` may load, wake or count as activity."""

    name: str
    rules: ServerRules
    continues_answers = False  # whether it can tell which weights it has

    @abstractmethod
    def standing(self, target: Target, priority: Priority, now: float) -> Standing:
        """Says whether the target could take a request of this priority now."""

    @abstractmethod
    def capacity(self, target: Target) -> int:
        """Returns about how many requests keep the target full."""

    @abstractmethod
    async def attempt(self, target: Target, exchange: Exchange, review_at: float) -> Reply:
        """Has the target answer. It raises AttemptFailed, a Refusal, or Reconsider once `review_at` has come.

        It takes its place before its first wait, so that a standing that was just read still holds.
        """

    @abstractmethod
    async def view(self) -> ServerView: ...

    async def probe(self, target: Target, endpoint: Endpoint, now: float) -> Trouble | None:
        """Says what is still wrong with a target whose breaker is open, if anything is. It must not load a model."""
        standing = self.standing(target, Priority.INTERACTIVE, now)
        return Trouble(str(standing.reason)) if standing.state is State.DOWN else None

    @property
    def real_names(self) -> Mapping[str, str]:
        """Holds the model's own name for each name and alias that the server is known to have."""
        return {}

    def resolve(self, model: str) -> Target:
        """Returns the target that a client means by `server/model`, or raises a Refusal."""
        if self.rules.is_cloud:
            text = f"{self.name} is a cloud server, which only a pool with allow_cloud: true can reach."
            raise Refusal(Code.FORBIDDEN, f"{text} Ask for such a pool.")
        return Target(self.name, model)

    def summary(self) -> ServerSummary:
        return ServerSummary()

    def kind_of(self, target: Target) -> ModelKind | None:
        """Says what the model is for, if that is known."""
        return None

    def routes_of(self, target: Target) -> Sequence[str] | None:
        """Returns the main paths of the endpoints that the model may serve, if those are known."""
        return None

    def default_priority(self, target: Target) -> Priority:
        return self.rules.default_priority

    def in_the_way_of(self, target: Target) -> list[Target]:
        """Returns the resident models that loading this one may evict."""
        residents = [name for name, model in self.summary().models.items() if model.is_resident]
        return [] if target.model in residents else [Target(self.name, name) for name in residents]

    def would_swap(self, target: Target) -> bool:
        """Tells whether a client that may cause no swap should not even ask the target."""
        return bool(self.in_the_way_of(target))

    def why_held(self, target: Target) -> Reason | None:
        """Says why background work stands still on the target, if it does."""
        return None

    def expected_wait(self, target: Target, priority: Priority) -> float | None:
        """Returns the seconds that a new request is likely to wait for the target, if this host can tell."""
        return None

    def why_slow(self, target: Target, priority: Priority) -> Reason | None:
        """Says what may hold up a request that has been handed to this server, as far as this host can see."""
        return self.why_held(target) if priority is Priority.BACKGROUND else None

    def ceiling(self, target: Target, latency: float | None) -> Ceiling | None:
        """Returns the most calls that the target can take in a minute, if this host can tell."""
        return None

    @property
    def has_no_good_key(self) -> bool:
        return False

    async def props(self, target: Target) -> Json:
        """Returns what the model's engine gives as /props, if that can be had without loading it."""
        return {}
