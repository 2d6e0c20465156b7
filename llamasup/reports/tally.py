"""Counts requests and events for /metrics, at the cost of a few additions each.

Every label is a name from the config or the presets, or one of a fixed set of words.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from llamasup.config.schema import UrlServer
from llamasup.fleet.fleet import Fleet
from llamasup.history.history import Event
from llamasup.protocol.call import Trace

BUCKET_SECONDS = (0.01, 0.05, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600)
REQUEST_LABELS = ("pool", "target", "priority", "origin")

_COUNTED_KINDS = ("model", "failover", "breaker")


@dataclass(slots=True)
class Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKET_SECONDS) + 1))
    seconds: float = 0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKET_SECONDS, seconds)] += 1
        self.seconds += seconds


@dataclass(slots=True)
class Series:
    """The requests with one set of labels."""

    outcomes: Counter[str] = field(default_factory=Counter)
    queue: Histogram = field(default_factory=Histogram)
    first_token: Histogram = field(default_factory=Histogram)
    duration: Histogram = field(default_factory=Histogram)
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None


class Tally:
    def __init__(self, fleet: Fleet) -> None:
        self.series: defaultdict[tuple[str, ...], Series] = defaultdict(Series)
        self.failed_attempts: Counter[str] = Counter()
        self.events: Counter[tuple[str, str, str]] = Counter()
        self.was_reload_refused = False
        self._fleet = fleet
        fleet.history.request_listeners.append(self._on_request)
        fleet.history.event_listeners.append(self._on_event)

    def _on_request(self, trace: Trace) -> None:
        target = ""
        for attempt in trace.attempts:
            target = attempt.known_as
            if attempt.has_failed:
                self.failed_attempts[target] += 1
        series = self.series[trace.pool or "", target, trace.priority, trace.origin]
        series.outcomes[trace.outcome] += 1
        series.queue.observe(trace.queued + trace.swapping)
        series.duration.observe(trace.seconds or 0)
        if trace.first_token is not None:
            series.first_token.observe(trace.first_token)
        if usage := trace.usage:
            series.input_tokens += usage.input
            series.cached_tokens += usage.cached
            series.output_tokens += usage.output
            server = self._fleet.settings.config.servers.get(target.partition("/")[0])
            if isinstance(server, UrlServer) and (price := server.price):  # today's price, which a reload may change
                series.cost = (series.cost or 0) + (usage.input * price.input + usage.output * price.output) / 1e6

    def _on_event(self, event: Event) -> None:
        if event.kind in _COUNTED_KINDS:
            self.events[event.kind, event.state, event.subject] += 1
        elif event.kind == "reload":
            self.was_reload_refused = event.state == "refused"
