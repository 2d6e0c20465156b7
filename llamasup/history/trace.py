"""Defines what is remembered of one request and its attempts. It never holds a prompt or an answer."""

import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from random import getrandbits
from typing import NamedTuple

from llamasup.config.schema import Price, Priority
from llamasup.config.target import Target
from llamasup.errors import Code
from llamasup.policy.attempts import Fault
from llamasup.policy.blame import Diagnosis
from llamasup.policy.cuts import Cut
from llamasup.policy.reason import Reason
from llamasup.policy.stopwatch import Stopwatch
from llamasup.protocol.usage import TokenUsage

KEPT_INTERRUPTIONS = 32


class Origin(StrEnum):
    CLIENT = "client"
    BATCH = "batch"
    PEER = "peer"  # the forwarding host counts this request too


class RequestOutcome(StrEnum):
    """Names the state of a request or an attempt.

    A request or an attempt that ended with one of llamasup's errors has that error's `Code` instead.
    """

    RUNNING = "running"
    OK = "ok"
    CLIENT_ERROR = "client_error"
    CANCELLED = "cancelled"
    # The attempt, or the request that a peer forwarded, was given up before it started, so that a target could be
    # chosen again.
    MOVED = "moved"


def new_request_id() -> str:
    return f"req_{getrandbits(80):020x}"


@dataclass(slots=True)
class Attempt:
    target: Target
    known_as: Target  # the target that statistics are recorded under; unlike `target`, clients cannot make it up
    started: float
    seconds: float | None = None
    waited: float = 0  # the part of `seconds` that it was queued, swapping or paused on this host
    outcome: RequestOutcome | Code = RequestOutcome.RUNNING
    # None if the attempt did not fail, or if the request itself was to blame
    fault: Fault | None = None
    trouble: str | None = None  # a sentence that says what went wrong
    # A reload may change the next two, so they are recorded as the attempt begins.
    host: str | None = None  # the peer that it was forwarded to, or else this host; None if that was not recorded
    price: Price | None = None
    status: int | None = None  # of the target's reply, if there was one
    diagnosis: Diagnosis | None = None  # what that reply means, if it is an error

    @property
    def has_failed(self) -> bool:
        return self.fault not in (None, Fault.UNSUITED)

    @property
    def summary(self) -> str:
        """Says what went wrong, or else the outcome. It is for people to read."""
        return self.trouble or self.outcome


class Interruption(NamedTuple):
    """Records that an answer was interrupted, to be continued from that point."""

    cause: Cut
    target: Target  # the `known_as` of the interrupted attempt
    at: float
    tokens: int  # roughly how many tokens the answer had by then


@dataclass(slots=True, eq=False)
class Trace:
    """Holds the record of one request. Durations are in seconds.

    Timestamps are on the monotonic clock, except for `arrived_unix_time`.
    """

    id: str = field(default_factory=new_request_id)
    arrived: float = field(default_factory=time.monotonic)
    # This cannot be derived from `arrived`, since the monotonic clock stands still in a suspend.
    arrived_unix_time: float = field(default_factory=time.time)
    path: str = ""
    asked: str = ""  # the model or pool, as the client named it
    pool: str | None = None
    via: tuple[str, ...] = ()  # the pools that redirected or diverted the request to `pool`
    priority: Priority = Priority.INTERACTIVE
    client: str = ""  # the client's address, the id of the batch, or "probe"
    owner: str | None = None  # the name of its key
    agent: str = ""  # the program that sent it
    origin: Origin = Origin.CLIENT
    is_batch: bool = False  # whether it is a batch line, of this host or of the peer that forwarded it
    # The targets that were passed over when a target was last chosen, with the reason for each.
    skipped: Mapping[Target, Reason] = field(default_factory=dict)
    queued_for: frozenset[Target] = frozenset()  # the targets that it waited for because they were full
    attempts: list[Attempt] = field(default_factory=list)
    queued: float = 0
    swapping: float = 0
    paused: float = 0
    first_token: float | None = None
    seconds: float | None = None  # the total duration, set when the request ends
    outcome: RequestOutcome | Code = RequestOutcome.RUNNING
    error: Reason | None = None  # in our own words, since a model's error message may quote the prompt
    usage: TokenUsage | None = None
    calls_a_tool: bool = False  # whether its answer ended in a tool call
    interruptions: tuple[Interruption, ...] = ()
    reuse: Reason | None = None  # explains why the prompt cache did not cover more of the prompt
    weights: str = ""  # identifies the weights that write its stream, if they are known
    replaced_answer_id: str | None = None  # the upstream's id of a Responses stream, if its client got `id` instead
    gpu_seconds: float = 0  # its share of the time for which its server's cards had any request running
    cost: float | None = None
    events_sent: int = 0  # the number of stream events sent, each roughly one token
    ask_peer_for_wait: Callable[[], Awaitable[float | None]] | None = None  # set while it is forwarded to a peer
    _waiting_since: float = 0
    _ask_why: Callable[[], Reason] | None = None
    _model_frozen: Stopwatch | None = None  # of the model that it runs on, if that may be frozen under it
    _model_frozen_before: float = 0

    @property
    def target(self) -> Target | None:
        return self.attempts[-1].target if self.attempts else None

    @property
    def caller(self) -> str:
        """Returns a display name for the client: the name of its key, or else of its program."""
        return self.owner or self.agent or "unknown"

    @property
    def has_failed(self) -> bool:
        """Tells whether the request has ended in an error.

        A request has not failed if its client left, or if it was given up before it started so that another target
        could be chosen.
        """
        return self.outcome not in (
            RequestOutcome.RUNNING,
            RequestOutcome.OK,
            RequestOutcome.CANCELLED,
            RequestOutcome.MOVED,
        )

    @property
    def trouble(self) -> str | None:
        """Says why the request has failed: the text of its `error`, or else what went wrong in one of its attempts.

        The result is None if the request has not failed, or if no cause was recorded.
        """
        if not self.has_failed:
            return None
        if self.error:
            return self.error.text
        troubled = [attempt for attempt in self.attempts if attempt.trouble]
        # If one target failed and a later one merely did not suit the request, the client gets the earlier failure. So
        # that is the one to report.
        telling = [attempt for attempt in troubled if attempt.fault is not Fault.UNSUITED] or troubled
        return telling[-1].trouble if telling else None

    @property
    def waited(self) -> float:
        return self.queued + self.swapping + self.paused

    @property
    def tokens_per_second(self) -> float | None:
        """Returns the generation speed that the model reported.

        If the model reported none, the speed of a successful stream is computed from our own timing. Otherwise the
        result is None.
        """
        usage = self.usage
        if not usage:
            return None
        if usage.tokens_per_second:
            return usage.tokens_per_second
        if self.outcome is not RequestOutcome.OK:  # its count of tokens may be from long before its end
            return None
        writing = self.seconds - self.first_token if self.seconds and self.first_token else 0
        return (usage.output - 1) / writing if usage.output > 1 and writing > 0 else None

    @property
    def is_waiting(self) -> bool:
        return self._ask_why is not None

    @property
    def present_wait(self) -> float:
        """Returns how long the request's current wait has lasted. `waited` does not include that time yet."""
        return time.monotonic() - self._waiting_since if self.is_waiting else 0

    @property
    def paused_so_far(self) -> float:
        """Returns `paused`, plus the time for which its model has been frozen during its present lease."""
        if not self._model_frozen:
            return self.paused
        return self.paused + (self._model_frozen.total(time.monotonic()) - self._model_frozen_before)

    def begin_counting_freezes(self, model_frozen: Stopwatch) -> None:
        """Starts to count the time for which the request's model is frozen as time that the request is paused.

        `model_frozen` is a stopwatch that runs while the model is frozen. The count stops at `end_counting_freezes`.
        """
        self._model_frozen = model_frozen
        self._model_frozen_before = model_frozen.total(time.monotonic())

    def end_counting_freezes(self) -> None:
        self.paused = self.paused_so_far
        self._model_frozen = None

    def on_interrupted(self, cause: Cut, tokens: int) -> None:
        interruption = Interruption(cause, self.attempts[-1].known_as, time.monotonic(), tokens)
        self.interruptions = (*self.interruptions[-(KEPT_INTERRUPTIONS - 1) :], interruption)

    def why_waiting(self) -> Reason | None:
        return self._ask_why() if self._ask_why else None

    def begin_waiting(self, ask_why: Callable[[], Reason]) -> None:
        """Marks the request as waiting.

        `ask_why` returns the reason for the wait. The reason can change, so `why_waiting` calls `ask_why` afresh each
        time.
        """
        self._ask_why = ask_why
        self._waiting_since = time.monotonic()

    def end_waiting(self) -> None:
        self._ask_why = None
