"""Counts events, and requests that have ended, for /metrics.

Every label is a name from the config or the presets, or one of a fixed set of words.
"""

from collections import Counter
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry, Histogram, disable_created_metrics

from llamasup.config.target import Target
from llamasup.fleet.fleet import Fleet
from llamasup.history.history import Became, Event, Topic
from llamasup.history.trace import Trace
from llamasup.policy.cuts import Cut

BUCKET_SECONDS = (0.01, 0.05, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600)
REQUEST_LABELS = ("pool", "target", "priority", "origin")

_COUNTED_TOPICS = (Topic.MODEL, Topic.FAILOVER, Topic.BREAKER)


@dataclass(slots=True)
class Series:
    """Holds the metrics of one set of labels.

    The counts are plain numbers, because those are much faster to update than Prometheus counters.
    """

    labels: tuple[str, ...]
    queue: Histogram
    first_token: Histogram
    duration: Histogram
    outcomes: Counter[str] = field(default_factory=Counter)
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None  # None until a request with a price has been counted


class Tally:
    def __init__(self, fleet: Fleet) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self.failed_attempts: Counter[Target] = Counter()
        self.continuations: Counter[tuple[str, Cut]] = Counter()  # by target and cause
        self.events: Counter[tuple[Topic, Became, str]] = Counter()
        self._series: dict[tuple[object, ...], Series] = {}
        self._queue = self._histogram("queue", "Time queued or waiting for a swap.")
        self._first_token = self._histogram("first_token", "From arrival to a stream's first token.")
        self._duration = self._histogram("request", "From arrival to the end.")
        fleet.history.request_listeners.append(self._on_request)
        fleet.history.event_listeners.append(self._on_event)

    @property
    def series(self) -> list[Series]:
        return list(self._series.values())

    def _histogram(self, name: str, meaning: str) -> Histogram:
        name = f"llamasup_{name}_seconds"
        return Histogram(name, meaning, REQUEST_LABELS, registry=self.registry, buckets=BUCKET_SECONDS)

    def _on_request(self, trace: Trace) -> None:
        for attempt in trace.attempts:
            if attempt.has_failed:
                self.failed_attempts[attempt.known_as] += 1
        for cut in trace.interruptions:
            self.continuations[str(cut.target), cut.cause] += 1
        target = trace.attempts[-1].known_as if trace.attempts else None
        series = self._series_of(trace, target)
        series.outcomes[trace.outcome] += 1
        series.queue.observe(trace.queued + trace.swapping)
        series.duration.observe(trace.seconds or 0)
        if trace.first_token is not None:
            series.first_token.observe(trace.first_token)
        if trace.usage and target:
            series.input_tokens += trace.usage.input
            series.cached_tokens += trace.usage.cached
            series.output_tokens += trace.usage.output
        if trace.cost is not None:
            series.cost = (series.cost or 0) + trace.cost

    def _series_of(self, trace: Trace, target: Target | None) -> Series:
        key = trace.pool, target, trace.priority, trace.origin
        if key not in self._series:
            labels = tuple(str(part or "") for part in key)
            self._series[key] = Series(
                labels,
                queue=self._queue.labels(*labels),
                first_token=self._first_token.labels(*labels),
                duration=self._duration.labels(*labels),
            )
        return self._series[key]

    def _on_event(self, event: Event) -> None:
        if event.kind in _COUNTED_TOPICS:
            self.events[event.kind, event.state, event.subject] += 1
