"""Turns events into the lanes of the dashboard's timeline. It reads no clock."""

from collections import deque
from dataclasses import dataclass, field

from llamasup.history.history import Event
from llamasup.reports.status import Json

KEPT_LANES = 64
KEPT_SPANS = 200  # in each lane
JOIN_SECONDS = 2  # a burst of completions is one span, and so cannot push out the morning

# For each kind of event, the states that last. Any other ends the span.
_LASTING = {
    "model": ("loading", "loaded", "failed"),
    "pause": ("session", "manual"),
    "host": ("down", "recovering"),
    "breaker": ("open",),
    "failover": (),
}


@dataclass(slots=True)
class Span:
    state: str
    start: float
    end: float | None = None


@dataclass
class Lane:
    spans: deque[Span] = field(default_factory=lambda: deque(maxlen=KEPT_SPANS))

    def end(self, at: float) -> None:
        if self.spans and self.spans[-1].end is None:
            self.spans[-1].end = at

    def begin(self, state: str, at: float) -> None:
        last = self.spans[-1] if self.spans else None
        if last and last.state == state and at - (last.end or at) < JOIN_SECONDS:
            last.end = None
        else:
            self.spans.append(Span(state, at))


class Timeline:
    def __init__(self) -> None:
        self._lanes: dict[tuple[str, str], Lane] = {}  # the one that changed longest ago is first

    def on_event(self, event: Event) -> None:
        if event.kind not in _LASTING:
            return
        key = event.kind, event.subject
        lane = self._lanes[key] = self._lanes.pop(key) if key in self._lanes else Lane()
        if len(self._lanes) > KEPT_LANES:
            del self._lanes[next(iter(self._lanes))]
        lane.end(event.at)
        if event.state in _LASTING[event.kind]:
            lane.begin(event.state, event.at)
        elif event.kind == "failover":
            lane.begin(event.state, event.at)
            lane.end(event.at)

    def lanes(self) -> list[Json]:
        kinds = list(_LASTING)
        ordered = sorted(self._lanes.items(), key=lambda item: (kinds.index(item[0][0]), item[0][1]))
        return [{"kind": kind, "subject": name, "spans": list(lane.spans)} for (kind, name), lane in ordered]
