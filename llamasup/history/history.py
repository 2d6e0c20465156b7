"""Keeps the latest requests, attempts and events in memory. Their number is bounded, and they contain no prompts.

records.py stores requests and events on disk, for longer.
"""

import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import StrEnum
from itertools import chain
from typing import TypeVar

from llamasup.config.target import Target
from llamasup.errors import Code
from llamasup.history.trace import Attempt, RequestOutcome, Trace
from llamasup.system.tasks import log_failure

log = logging.getLogger("llamasup")

KEPT_REQUESTS = 2000
KEPT_BATCH_LINES = 500
KEPT_EVENTS_PER_KIND = 200
KEPT_PER_NAME = 500

_Record = TypeVar("_Record")


class Topic(StrEnum):
    """Says what an event is about."""

    BREAKER = "breaker"
    CACHE = "cache"
    CONFIG = "config"
    DAEMON = "daemon"
    DIVERT = "divert"
    FAILOVER = "failover"
    HOST = "host"
    HOURS = "hours"
    KEY = "key"
    LOAN = "loan"
    MAINTENANCE = "maintenance"
    MODEL = "model"
    PAUSE = "pause"
    RELOAD = "reload"
    SERVER = "server"
    WAKE = "wake"
    WARM = "warm"


class Became(StrEnum):
    """Names the state that the subject of an event has entered."""

    # Models
    LOADING = "loading"
    LOADED = "loaded"
    UNLOADED = "unloaded"
    FAILED = "failed"
    OVERFLOWED = "overflowed"
    # Saved conversations
    SAVED = "saved"
    RESTORED = "restored"
    DISCARDED = "discarded"
    READ_AHEAD = "read_ahead"
    NOT_READ_AHEAD = "not_read_ahead"
    # Hosts, servers and keys
    UP = "up"
    DOWN = "down"
    RECOVERING = "recovering"
    RESTARTING = "restarting"
    REJECTED = "rejected"
    NO_CREDIT = "no_credit"
    DIFFERS = "differs"
    SENT = "sent"
    STOPPED = "stopped"
    REMOVED = "removed"
    # Breakers and failovers
    OPEN = "open"
    CLOSED = "closed"
    MOVED = "moved"
    # Background work
    RUNNING = "running"
    SESSION = "session"
    MANUAL = "manual"
    # An admin's changes
    ON = "on"
    OFF = "off"
    APPLIED = "applied"
    REFUSED = "refused"


@dataclass(frozen=True, slots=True)
class Event:
    """Records that a subject has entered a state: a model was loaded, a host went down, a session began."""

    at: float  # Unix time
    kind: Topic
    subject: str
    state: Became
    text: str


class History:
    """Holds the recent requests, attempts and events.

    Requests, batch lines and the events of each topic have separate limits, so that frequent records cannot push out
    rare ones.
    """

    def __init__(self) -> None:
        self.running: dict[str, Trace] = {}
        self.finished: deque[Trace] = deque(maxlen=KEPT_REQUESTS)
        self.batch_lines: deque[Trace] = deque(maxlen=KEPT_BATCH_LINES)
        self.events: defaultdict[Topic, deque[Event]] = defaultdict(lambda: deque(maxlen=KEPT_EVENTS_PER_KIND))
        self.attempts: defaultdict[Target, deque[Attempt]] = defaultdict(lambda: deque(maxlen=KEPT_PER_NAME))
        self.served: defaultdict[str, deque[Trace]] = defaultdict(lambda: deque(maxlen=KEPT_PER_NAME))  # by pool
        self.request_listeners: list[Callable[[Trace], None]] = []
        self.event_listeners: list[Callable[[Event], None]] = []

    def on_begin(self, trace: Trace) -> None:
        self.running[trace.id] = trace

    def on_attempt(self, attempt: Attempt) -> None:
        """Records an ended attempt if it succeeded or its target failed.

        Other outcomes say nothing about the target.
        """
        if attempt.has_failed or attempt.outcome is RequestOutcome.OK:
            self.attempts[attempt.known_as].append(attempt)

    def on_end(self, trace: Trace, outcome: RequestOutcome | Code) -> None:
        trace.outcome = outcome
        trace.seconds = time.monotonic() - trace.arrived
        trace.end_waiting()
        self.running.pop(trace.id, None)
        ended = self.batch_lines if trace.is_batch else self.finished
        ended.append(trace)
        if trace.pool and outcome is RequestOutcome.OK:
            self.served[trace.pool].append(trace)
        if trace.has_failed:
            log.warning("%s failed: %s", trace.id, _describe_failure(trace))
        _tell(self.request_listeners, trace)

    def record(self, kind: Topic, subject: Target | str, state: Became, text: str, level: int = logging.INFO) -> None:
        """Logs an event, keeps it, and tells the listeners."""
        log.log(level, "%s: %s", subject, text)
        event = Event(time.time(), kind, str(subject), state, text)
        self.events[kind].append(event)
        _tell(self.event_listeners, event)

    def find(self, request_id: str) -> Trace | None:
        ended = chain(reversed(self.finished), reversed(self.batch_lines))
        return self.running.get(request_id) or next((trace for trace in ended if trace.id == request_id), None)

    def events_of(self, subjects: Collection[str], each: int) -> list[Event]:
        """Returns the events about `subjects`, the oldest first.

        Only the last `each` events of each kind are included.
        """
        kinds = ([event for event in kind if event.subject in subjects][-each:] for kind in self.events.values())
        return sorted(chain.from_iterable(kinds), key=lambda event: event.at)


def _tell(listeners: list[Callable[[_Record], None]], record: _Record) -> None:
    """Passes `record` to every listener. A listener's bug must not stop the swap or reload that is being recorded."""
    for listener in listeners:
        try:
            listener(record)
        except Exception as error:
            log_failure("recording", error)


def _describe_failure(trace: Trace) -> str:
    where = f" on {trace.target}" if trace.target else ""
    trouble = trace.trouble or "the model refused it"
    return f"{trace.outcome}, for {trace.caller}, asking {trace.asked or 'no model'}{where}: {trouble}"
