"""Defines what is remembered of one request and its attempts. It never holds a prompt or an answer."""

import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from random import getrandbits
from typing import NamedTuple

from llamasup.config.schema import Priority
from llamasup.config.target import Target
from llamasup.errors import Code
from llamasup.policy.attempts import Fault
from llamasup.policy.cuts import Cut
from llamasup.policy.reason import Reason
from llamasup.protocol.usage import Usage

KEPT_INTERRUPTIONS = 32


class Origin(StrEnum):
    CLIENT = "client"
    BATCH = "batch"
    PEER = "peer"  # the forwarding host counts this request too


class Outcome(StrEnum):
    """Says how a request or an attempt stands, unless it ended with an error code of ours."""

    RUNNING = "running"
    OK = "ok"
    CLIENT_ERROR = "client_error"
    CANCELLED = "cancelled"
    MOVED = "moved"  # an attempt that had not started gave way to another target


def new_request_id() -> str:
    return f"req_{getrandbits(80):020x}"


@dataclass(slots=True)
class Attempt:
    target: Target
    known_as: Target  # the name that its figures are kept under, which no client can make up
    started: float
    seconds: float | None = None
    waited: float = 0  # the part of `seconds` that it was queued, swapping or paused on this host
    outcome: Outcome | Code = Outcome.RUNNING
    fault: Fault | None = None  # unless the request was to blame
    trouble: str | None = None  # a sentence that says what went wrong

    @property
    def has_failed(self) -> bool:
        return self.fault not in (None, Fault.UNSUITED)

    @property
    def summary(self) -> str:
        """Says what went wrong, or else the outcome. It is for people to read."""
        return self.trouble or self.outcome


class Interruption(NamedTuple):
    """Records that an answer was cut, and was to go on from there."""

    cause: Cut
    target: Target  # as `Attempt.known_as`
    at: float
    tokens: int  # that it had written, about


@dataclass(slots=True, eq=False)
class Trace:
    """Holds the record of one request. Times are in seconds, and moments are on the monotonic clock."""

    id: str = field(default_factory=new_request_id)
    arrived: float = field(default_factory=time.monotonic)
    path: str = ""
    asked: str = ""  # the model or pool, as the client named it
    pool: str | None = None
    via: tuple[str, ...] = ()  # the pools that sent it on
    priority: Priority = Priority.INTERACTIVE
    client: str = ""  # its address, or its batch
    owner: str | None = None  # the name of its key
    agent: str = ""  # the program that sent it
    origin: Origin = Origin.CLIENT
    is_batch: bool = False  # here, or on the peer that sent it
    skipped: Mapping[Target, Reason] = field(default_factory=dict)  # when its target was last chosen
    attempts: list[Attempt] = field(default_factory=list)
    queued: float = 0
    swapping: float = 0
    paused: float = 0
    first_token: float | None = None
    seconds: float | None = None  # once it has ended
    outcome: Outcome | Code = Outcome.RUNNING
    error: Reason | None = None  # in our words, since a model's may quote the prompt
    usage: Usage | None = None
    calls_a_tool: bool = False  # whether its answer ended in a tool call
    interruptions: tuple[Interruption, ...] = ()
    reuse: Reason | None = None  # why no more of its prompt came from the cache
    weights: str = ""  # identifies the weights that write its stream, if they are known
    gpu_seconds: float = 0  # its share of the time for which its GPU server had any request running
    cost: float | None = None
    events_sent: int = 0  # of its stream, each about a token
    ask_peer_for_wait: Callable[[], Awaitable[float | None]] | None = None  # while another host has the request
    _waiting_since: float = 0
    _ask_why: Callable[[], Reason] | None = None

    @property
    def target(self) -> Target | None:
        return self.attempts[-1].target if self.attempts else None

    @property
    def caller(self) -> str:
        """Names its client for people: by its key, or else by its program."""
        return self.owner or self.agent or "unknown"

    @property
    def has_failed(self) -> bool:
        """Tells whether it has ended in an error. A request whose client left has not failed."""
        return self.outcome not in (Outcome.RUNNING, Outcome.OK, Outcome.CANCELLED)

    @property
    def waited(self) -> float:
        return self.queued + self.swapping + self.paused

    @property
    def tokens_per_second(self) -> float | None:
        """Returns the speed as the model timed it or, for a stream that has no timings, as we did."""
        usage = self.usage
        if not usage:
            return None
        if usage.tokens_per_second:
            return usage.tokens_per_second
        writing = self.seconds - self.first_token if self.seconds and self.first_token else 0
        return (usage.output - 1) / writing if usage.output > 1 and writing > 0 else None

    @property
    def is_waiting(self) -> bool:
        return self._ask_why is not None

    @property
    def present_wait(self) -> float:
        """Returns how long its present wait has lasted, which is not yet part of `waited`."""
        return time.monotonic() - self._waiting_since if self.is_waiting else 0

    def on_interrupted(self, cause: Cut, tokens: int) -> None:
        interruption = Interruption(cause, self.attempts[-1].known_as, time.monotonic(), tokens)
        self.interruptions = (*self.interruptions[-(KEPT_INTERRUPTIONS - 1) :], interruption)

    def why_waiting(self) -> Reason | None:
        return self._ask_why() if self._ask_why else None

    def begin_waiting(self, ask_why: Callable[[], Reason]) -> None:
        """Marks the request as waiting. The reason changes as it waits, so it is worked out whenever someone asks."""
        self._ask_why = ask_why
        self._waiting_since = time.monotonic()

    def end_waiting(self) -> None:
        self._ask_why = None
