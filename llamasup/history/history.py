"""What happened lately: requests, attempts and events. All of it is bounded, in memory, and free of prompts."""

import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import chain

from llamasup.protocol.call import Attempt, Trace

log = logging.getLogger("llamasup")

KEPT_REQUESTS = 2000
KEPT_BATCH_LINES = 500
KEPT_EVENTS_PER_KIND = 200
KEPT_PER_NAME = 500


@dataclass(frozen=True, slots=True)
class Event:
    """`subject` entered `state`: a model was loaded, a host went down, a session began."""

    at: float
    kind: str
    subject: str
    state: str
    text: str


class History:
    """What is frequent has a limit of its own, so that it cannot push out what is rare."""

    def __init__(self) -> None:
        self.running: dict[str, Trace] = {}
        self.finished: deque[Trace] = deque(maxlen=KEPT_REQUESTS)
        self.batch_lines: deque[Trace] = deque(maxlen=KEPT_BATCH_LINES)
        self.events: defaultdict[str, deque[Event]] = defaultdict(lambda: deque(maxlen=KEPT_EVENTS_PER_KIND))
        self.attempts: defaultdict[str, deque[Attempt]] = defaultdict(lambda: deque(maxlen=KEPT_PER_NAME))
        self.served: defaultdict[str, deque[Trace]] = defaultdict(lambda: deque(maxlen=KEPT_PER_NAME))  # by pool
        self.request_listeners: list[Callable[[Trace], None]] = []
        self.event_listeners: list[Callable[[Event], None]] = []

    def on_begin(self, trace: Trace) -> None:
        self.running[trace.id] = trace

    def on_attempt(self, attempt: Attempt) -> None:
        """Only those that say something about their target are kept."""
        if attempt.has_failed or attempt.outcome == "ok":
            self.attempts[attempt.known_as].append(attempt)

    def on_end(self, trace: Trace, outcome: str) -> None:
        trace.outcome, trace.seconds, trace.why_waiting = outcome, time.monotonic() - trace.arrived, None
        self.running.pop(trace.id, None)
        (self.batch_lines if trace.is_batch else self.finished).append(trace)
        if trace.pool and outcome == "ok":
            self.served[trace.pool].append(trace)
        for listener in self.request_listeners:
            listener(trace)

    def record(self, kind: str, subject: str, state: str, text: str, level: int = logging.INFO) -> None:
        log.log(level, "%s: %s", subject, text)
        event = Event(time.time(), kind, subject, state, text)
        self.events[kind].append(event)
        for listener in self.event_listeners:
            listener(event)

    def find(self, request_id: str) -> Trace | None:
        ended = chain(reversed(self.finished), reversed(self.batch_lines))
        return self.running.get(request_id) or next((trace for trace in ended if trace.id == request_id), None)

    def events_of(self, subjects: Collection[str], each: int) -> list[Event]:
        """The last few of each kind, oldest first."""
        kinds = ([event for event in kind if event.subject in subjects][-each:] for kind in self.events.values())
        return sorted(chain.from_iterable(kinds), key=lambda event: event.at)
