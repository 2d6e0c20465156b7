"""Counts requests and events for /metrics as they end.

Every label is a name from the config or the presets, or one of a fixed set of words.
"""

import collections
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics

from llamasup.config.target import Target
from llamasup.fleet.fleet import Fleet
from llamasup.history.history import Became, Event, Topic
from llamasup.history.trace import Trace

BUCKET_SECONDS = (0.01, 0.05, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600)
REQUEST_LABELS = ("pool", "target", "priority", "origin")

_COUNTED_TOPICS = (Topic.MODEL, Topic.FAILOVER, Topic.BREAKER)


@dataclass(frozen=True, slots=True)
class _Series:
    """Holds the metrics of one set of labels, since looking those up costs more than counting."""

    labels: tuple[str, ...]
    outcomes: dict[str, Counter]
    queue: Histogram
    first_token: Histogram
    duration: Histogram
    input_tokens: Counter
    cached_tokens: Counter
    output_tokens: Counter


class Tally:
    def __init__(self, fleet: Fleet) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self.failed_attempts: collections.Counter[Target] = collections.Counter()
        self.events: collections.Counter[tuple[Topic, Became, str]] = collections.Counter()
        self._series: dict[tuple[object, ...], _Series] = {}
        self._requests = self._counter("requests", "Requests that ended.", "outcome")
        self._queue = self._histogram("queue", "Time queued or waiting for a swap.")
        self._first_token = self._histogram("first_token", "From arrival to a stream's first token.")
        self._duration = self._histogram("request", "From arrival to the end.")
        self._input_tokens = self._counter("input_tokens", "Prompt tokens, cached or not.")
        self._cached_tokens = self._counter("cached_tokens", "Prompt tokens that were reused.")
        self._output_tokens = self._counter("output_tokens", "Generated tokens.")
        self._cost = self._counter("cost", "Tokens times their server's price.")
        self._continuations = Counter(
            "llamasup_continuations", "Answers that were cut, to go on.", ("target", "cause"), registry=self.registry
        )
        fleet.history.request_listeners.append(self._on_request)
        fleet.history.event_listeners.append(self._on_event)

    def _counter(self, name: str, meaning: str, *more_labels: str) -> Counter:
        return Counter(f"llamasup_{name}", meaning, (*REQUEST_LABELS, *more_labels), registry=self.registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        name = f"llamasup_{name}_seconds"
        return Histogram(name, meaning, REQUEST_LABELS, registry=self.registry, buckets=BUCKET_SECONDS)

    def _on_request(self, trace: Trace) -> None:
        for attempt in trace.attempts:
            if attempt.has_failed:
                self.failed_attempts[attempt.known_as] += 1
        for cut in trace.interruptions:
            self._continuations.labels(str(cut.target), cut.cause).inc()
        target = trace.attempts[-1].known_as if trace.attempts else None
        series = self._series_of(trace, target)
        if trace.outcome not in series.outcomes:
            series.outcomes[trace.outcome] = self._requests.labels(*series.labels, trace.outcome)
        series.outcomes[trace.outcome].inc()
        series.queue.observe(trace.queued + trace.swapping)
        series.duration.observe(trace.seconds or 0)
        if trace.first_token is not None:
            series.first_token.observe(trace.first_token)
        if trace.usage and target:
            series.input_tokens.inc(trace.usage.input)
            series.cached_tokens.inc(trace.usage.cached)
            series.output_tokens.inc(trace.usage.output)
        if trace.cost is not None:
            self._cost.labels(*series.labels).inc(trace.cost)

    def _series_of(self, trace: Trace, target: Target | None) -> _Series:
        key = trace.pool, target, trace.priority, trace.origin
        if key not in self._series:
            labels = tuple(str(part or "") for part in key)
            self._series[key] = _Series(
                labels,
                outcomes={},
                queue=self._queue.labels(*labels),
                first_token=self._first_token.labels(*labels),
                duration=self._duration.labels(*labels),
                input_tokens=self._input_tokens.labels(*labels),
                cached_tokens=self._cached_tokens.labels(*labels),
                output_tokens=self._output_tokens.labels(*labels),
            )
        return self._series[key]

    def _on_event(self, event: Event) -> None:
        if event.kind in _COUNTED_TOPICS:
            self.events[event.kind, event.state, event.subject] += 1
