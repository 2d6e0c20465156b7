"""A request as dispatch sees it, and the ways in which one attempt at it can end."""

import re
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from math import inf
from random import getrandbits
from typing import Protocol

from llamasup.config.schema import Priority
from llamasup.errors import Code, Refusal
from llamasup.llama.faults import blames_request, is_overflow
from llamasup.policy.pools import Standing
from llamasup.policy.reason import Reason
from llamasup.protocol.body import Body
from llamasup.protocol.usage import Usage

REQUEST_ID = re.compile(r"req_[0-9a-f]{20}")

# Receives whole events of a stream. After the first, the request cannot be tried again.
Emit = Callable[[bytes], Awaitable[None]]


class Origin(StrEnum):
    CLIENT = "client"
    BATCH = "batch"
    PEER = "peer"  # which has counted it too


@dataclass(slots=True)
class Attempt:
    target: str
    started: float
    known_as: str = ""  # the target, in a spelling that no client can make up
    seconds: float | None = None
    waited: float = 0  # the part of `seconds` that it was queued, swapping or paused on this host
    outcome: str = "running"  # then ok, client_error, moved, cancelled, or what went wrong
    has_failed: bool = False  # by the target's fault


@dataclass(slots=True, eq=False)
class Trace:
    """What is remembered of a request. It never holds a prompt or an answer."""

    id: str = field(default_factory=lambda: f"req_{getrandbits(80):020x}")
    arrived: float = field(default_factory=time.monotonic)
    path: str = ""
    asked: str = ""
    pool: str | None = None
    via: tuple[str, ...] = ()  # the pools that sent it on
    priority: Priority = Priority.INTERACTIVE
    client: str = ""
    origin: Origin = Origin.CLIENT
    is_batch: bool = False  # here, or on the peer that sent it
    skipped: Mapping[str, Reason] = field(default_factory=dict)  # when its target was last chosen
    attempts: list[Attempt] = field(default_factory=list)
    why_waiting: Callable[[], Reason] | None = None
    queued: float = 0
    swapping: float = 0
    paused: float = 0
    first_token: float | None = None
    seconds: float | None = None
    outcome: str = "running"  # then ok, cancelled, client_error, or an error code
    error: str | None = None  # in our words, since a model's may quote the prompt
    usage: Usage | None = None

    @property
    def waited(self) -> float:
        return self.queued + self.swapping + self.paused

    @property
    def tokens_per_second(self) -> float | None:
        """As llama.cpp timed it or, for a stream from another server, as we did."""
        if not (usage := self.usage):
            return None
        writing = self.seconds - self.first_token if self.seconds and self.first_token else 0
        return usage.tokens_per_second or ((usage.output - 1) / writing if usage.output > 1 and writing > 0 else None)

    @property
    def target(self) -> str | None:
        return self.attempts[-1].target if self.attempts else None


@dataclass(slots=True, eq=False)
class Call:
    path: str
    body: Body
    trace: Trace = field(default_factory=Trace)
    headers: Mapping[str, str] = field(default_factory=dict)  # those that an upstream may see
    pool: str | None = None  # named by the pool header
    server: str | None = None  # it came through this server's own port
    forwarded_to: str | None = None  # the one target that a peer chose
    priority: Priority | None = None
    linger: float | None = None
    conversation: str | None = None
    give_up_at: float = inf  # a peer would rather have it back than have it wait longer
    is_batch: bool = False
    has_emitted: bool = False
    audio_type: str | None = None  # of an answer that is emitted as sound, and not as events

    @property
    def origin(self) -> Origin:
        return Origin.PEER if self.forwarded_to else Origin.BATCH if self.is_batch else Origin.CLIENT


@dataclass(slots=True)
class Reply:
    status: int
    headers: dict[str, str]
    body: bytes | None  # a stream has been emitted instead
    last_events: bytes | None = None  # of a stream that ended in the upstream's own error

    @property
    def is_servers_fault(self) -> bool:
        return self.status >= 500 and not blames_request(self.body) and not self.has_overflowed

    @property
    def has_overflowed(self) -> bool:
        return is_overflow(self.body if self.status >= 500 else self.last_events)


class Fault(Enum):
    CRASHED = auto()  # the process or the connection broke; the same target may well work now
    HOST_DOWN = auto()
    UNAVAILABLE = auto()  # this target cannot serve, and says why
    BAD_ANSWER = auto()  # a 5xx, a cut answer or dead air, which count on the breaker
    KEY_REFUSED = auto()  # a 429 or a 401, so another key may do


class AttemptFailed(Exception):
    def __init__(self, fault: Fault, text: str, code: Code = Code.UPSTREAM_FAILED, reply: Reply | None = None) -> None:
        super().__init__(text)
        self.fault = fault
        self.refusal = Refusal(code, text)
        self.reply = reply  # what the client gets, unchanged, if nothing else serves


class Reconsider(Exception):
    """The request has not started, and its target should be chosen again."""


class Backend(Protocol):
    """A server, or a peer with its servers."""

    def standing(self, target: str, now: float) -> Standing: ...

    def capacity(self, target: str) -> int:
        """About how many requests keep the target full."""

    async def attempt(self, target: str, call: Call, emit: Emit, review_at: float) -> Reply:
        """Takes its place before its first wait, so that a standing just read still holds."""

    async def probe(self, target: str, path: str) -> str | None:
        """What is still wrong with a target whose breaker is open, if anything. It must not load a model."""
