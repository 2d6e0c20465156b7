"""Defines the interface that dispatch uses for every kind of server, and the exceptions that can end an attempt."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from llamasup.config.endpoints import Endpoint, ModelKind
from llamasup.config.schema import CommandServer, HostedServer, Price, Priority, UrlServer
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
from llamasup.protocol.stream import StreamEvent
from llamasup.protocol.usage import TokenUsage
from llamasup.protocol.views.status import ServerView


class Sink(Protocol):
    """Receives an answer piece by piece, while the model is still writing it."""

    @property
    def has_left(self) -> bool:
        """Tells whether the answer was for a client that has since disconnected."""

    async def send_events(self, events: Sequence[StreamEvent]) -> None: ...

    async def send_sound(self, chunk: bytes, content_type: str) -> None: ...

    async def send_ahead(self, reply: Reply) -> None:
        """Offers a successful, non-streamed reply early, so that the client need not wait for the request's cleanup.

        The sink may ignore it.
        """


class Discard:
    """Acts as a `Sink` that drops everything, for a request whose stream no client reads."""

    has_left = False

    async def send_events(self, events: Sequence[StreamEvent]) -> None:
        pass

    async def send_sound(self, chunk: bytes, content_type: str) -> None:
        pass

    async def send_ahead(self, reply: Reply) -> None:
        pass


@dataclass(slots=True, eq=False)
class Exchange:
    """Holds one request in progress: the call, its trace, and the sink that receives its answer."""

    call: Call
    trace: Trace
    sink: Sink
    has_emitted: bool = False  # whether a part of an answer has gone to the sink
    # Records the answer, if it may have to be continued or is being assembled from a stream.
    transcript: Transcript | None = None
    # The token counts that the current attempt's stream had given when it was interrupted. They are kept out of the
    # trace until the attempt is over, since the supervisor assumes that counts in the trace describe a whole answer.
    partial_usage: TokenUsage | None = None
    first_sent_at: dict[Target, float] = field(default_factory=dict)  # for each target on a peer
    _events_at_last_stop: int = 0

    @property
    def client(self) -> str:
        return client_of(self.call, self.trace)

    @property
    def has_grown(self) -> bool:
        """Tells whether text or tool arguments have been added to the answer since the last call of `on_stopped`."""
        return self.transcript is not None and self.transcript.events > self._events_at_last_stop

    def on_stopped(self) -> None:
        """Notes that the answer is not being written now, as between two attempts or while it is put aside."""
        self._events_at_last_stop = self.transcript.events if self.transcript else 0

    @property
    def is_committed(self) -> bool:
        """Tells whether a failure now would be final, so that the request cannot be tried again.

        That is so once the client has received part of an answer that cannot be continued.
        """
        return self.has_emitted and (not self.transcript or self.transcript.why_not_continued is not None)

    @property
    def continued_weights(self) -> str | None:
        """Returns the id of the weights that a target must have in order to continue this answer.

        Those are the weights that began the answer. The result is "" if they are not known. It is None if there is no
        answer to continue, because the request is not streamed or no transcript of its answer has begun.
        """
        transcript = self.transcript
        return transcript.sent.weights if transcript and transcript.has_begun and self.call.body.is_streamed else None


class AttemptFailed(Exception):
    def __init__(self, fault: Fault, text: str, code: Code = Code.UPSTREAM_FAILED, reply: Reply | None = None) -> None:
        super().__init__(text)
        self.fault = fault
        self.reason = Reason(code, text)
        self.reply = reply  # the target's error reply, which the client gets unchanged if no other target serves

    @classmethod
    def of(cls, refusal: Refusal, fault: Fault) -> "AttemptFailed":
        failure = cls(fault, refusal.message)
        failure.reason = Reason.of(refusal)
        return failure


def other_weights(target: Target) -> AttemptFailed:
    """Returns the failure for a target that is not known to have the weights that began the answer."""
    return AttemptFailed(Fault.UNSUITED, f"{target} is not known to have the weights that began it", Code.NO_TARGET)


class Reconsider(Exception):
    """Signals that the request has not started yet, and that its target should be chosen again."""


class Trouble(NamedTuple):
    """Says what a probe found wrong with a target."""

    text: str
    is_silent: bool = False  # whether the trouble is that the target sent nothing in time


@dataclass(frozen=True)
class ServerRules:
    """Holds the server settings that dispatch and reports use, in the same form for every kind of server."""

    default_priority: Priority
    standby_for: str | None = None
    is_cloud: bool = False
    lists_its_models: bool = True  # if False, the server accepts any model name, and its models share its limits
    backoff: tuple[float, float] = DEFAULT_BACKOFF
    price: Price | None = None
    device: str | None = None
    has_a_routes_setting: bool = False

    @classmethod
    def of_owned(cls, server: HostedServer) -> "ServerRules":
        return cls(
            server.default_priority,
            server.standby_for,
            device=server.device,
            has_a_routes_setting=isinstance(server, CommandServer),
        )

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
    """Represents one configured server.

    Only `attempt` may load a model. Only `attempt` and `probe` may send a model a request, which wakes it if it sleeps
    and ends its idle time. The other methods only read.
    """

    name: str
    rules: ServerRules
    continues_answers = False  # only a backend that knows which weights it runs can continue an answer

    @abstractmethod
    def standing(self, target: Target, priority: Priority, now: float, client: str = "") -> Standing:
        """Says whether the target could take a request of this priority now, from `client` if that is known."""

    @abstractmethod
    def capacity(self, target: Target) -> int:
        """Returns roughly how many concurrent requests it takes to keep the target fully busy."""

    @abstractmethod
    async def attempt(self, target: Target, exchange: Exchange, review_at: float) -> Reply:
        """Sends the request to the target, and returns the reply, which may be the model's own error.

        It raises AttemptFailed or a Refusal on failure, and Reconsider if the request is still queued at `review_at`.

        An implementation must take its place in the queue, or its API key, before it first yields to the event loop.
        Otherwise the standing that the caller has just read could be out of date. Only a local server may yield
        earlier, when it must first check the model's size or weights.
        """

    @abstractmethod
    async def view(self) -> ServerView: ...

    async def probe(self, target: Target, endpoint: Endpoint, now: float) -> Trouble | None:
        """Checks a target that has failed on `endpoint`, and returns what is still wrong, or None if nothing is.

        It must not load a model. By default it sends nothing, and only looks whether the target's standing is down.
        """
        standing = self.standing(target, Priority.INTERACTIVE, now)
        return Trouble(str(standing.reason)) if standing.state is State.DOWN else None

    @property
    def real_names(self) -> Mapping[str, str]:
        """Maps every known model name and alias on this server to the model's real name."""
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
        """Returns the resident models that may be evicted if `target` is loaded."""
        residents = [name for name, model in self.summary().models.items() if model.is_resident]
        return [] if target.model in residents else [Target(self.name, name) for name in residents]

    def would_swap(self, target: Target) -> bool:
        """Tells whether a request to `target` may evict another model.

        If so, `target` is skipped for clients that are not allowed to cause a swap.
        """
        return bool(self.in_the_way_of(target))

    def why_held(self, target: Target) -> Reason | None:
        """Says why background work is paused on the target. It returns None if it is not paused."""
        return None

    def why_batch_lines_wait(self, target: Target) -> Reason | None:
        """Says why a batch line would wait at the target even if it were free, or returns None if it would not."""
        return self.why_held(target)

    def expected_wait(self, target: Target, priority: Priority) -> float | None:
        """Returns the seconds that a new request is likely to wait for the target, if this host can tell."""
        return None

    def why_slow(self, target: Target, priority: Priority) -> Reason | None:
        """Says what may be delaying a request that was sent to this server. It returns None if no cause is known."""
        return self.why_held(target) if priority is Priority.BACKGROUND else None

    def ceiling(self, target: Target, latency: float | None) -> Ceiling | None:
        """Returns the most calls that the target can take in a minute, if this host can tell.

        `latency` is the number of seconds that one call takes, or None if that is not known.
        """
        return None

    @property
    def has_no_good_key(self) -> bool:
        return False

    def may_have_key_for(self, target: Target) -> bool:
        """Tells whether the server has an API key that is not known to fail for the target."""
        return False

    async def props(self, target: Target) -> Json:
        """Returns the model's /props from its engine, or {} if they are not available without loading the model."""
        return {}


def client_of(call: Call, trace: Trace) -> str:
    """Returns a text that tells the caller from others, as far as that is possible."""
    return call.forwarded_client or f"{trace.owner} {trace.client} {call.user_agent}"
