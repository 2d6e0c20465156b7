"""What happened lately: requests, attempts and events. All of it is bounded, in memory, and free of prompts."""

import logging
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass

from llamasup.dispatch.call import Attempt, Trace

log = logging.getLogger("llamasup")

KEPT_REQUESTS = 2000
KEPT_EVENTS = 1000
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
    def __init__(self) -> None:
        self.running: dict[str, Trace] = {}
        self.finished: deque[Trace] = deque(maxlen=KEPT_REQUESTS)
        self.events: deque[Event] = deque(maxlen=KEPT_EVENTS)
        self.attempts: defaultdict[str, deque[Attempt]] = defaultdict(lambda: deque(maxlen=KEPT_PER_NAME))
        self._served: defaultdict[str, deque[str]] = defaultdict(lambda: deque(maxlen=KEPT_PER_NAME))
        self.request_listeners: list[Callable[[Trace], None]] = []
        self.event_listeners: list[Callable[[Event], None]] = []

    def on_begin(self, trace: Trace) -> None:
        self.running[trace.id] = trace

    def on_end(self, trace: Trace, outcome: str) -> None:
        trace.outcome, trace.seconds, trace.why_waiting = outcome, time.monotonic() - trace.arrived, None
        self.running.pop(trace.id, None)
        self.finished.append(trace)
        if trace.pool and trace.target and outcome == "ok":
            self._served[trace.pool].append(trace.target)
        for listener in self.request_listeners:
            listener(trace)

    def record(self, kind: str, subject: str, state: str, text: str, level: int = logging.INFO) -> None:
        log.log(level, "%s: %s", subject, text)
        event = Event(time.time(), kind, subject, state, text)
        self.events.append(event)
        for listener in self.event_listeners:
            listener(event)

    def find(self, request_id: str) -> Trace | None:
        return self.running.get(request_id) or next((t for t in reversed(self.finished) if t.id == request_id), None)

    def served_by(self, pool: str) -> Counter[str]:
        return Counter(self._served.get(pool, ()))
