"""Turns events into the lanes of the dashboard's timeline. It reads no clock."""

from collections import deque
from dataclasses import dataclass, field
from typing import TypedDict

from llamasup.history.history import Became, Event, Topic
from llamasup.policy.recent import Recent

KEPT_LANES = 64
KEPT_SPANS = 200  # in each lane
# Spans of one state are merged across gaps shorter than this, so that a burst of requests cannot push out older spans.
JOIN_SECONDS = 2

# The topics that have lanes, in display order, each with the states that start a span. Any other state only ends one.
_LASTING = {
    Topic.MODEL: (Became.LOADING, Became.LOADED, Became.FAILED),
    Topic.PAUSE: (Became.SESSION, Became.MANUAL),
    Topic.HOST: (Became.DOWN, Became.RECOVERING),
    Topic.BREAKER: (Became.OPEN,),
    Topic.FAILOVER: (),
}
TIMELINE_KINDS = [*_LASTING, Topic.DAEMON]


@dataclass(slots=True)
class Span:
    state: str
    start: float
    end: float | None = None


class LaneView(TypedDict):
    kind: Topic
    subject: str
    spans: list[Span]


@dataclass
class _Lane:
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
        self._lanes: Recent[tuple[Topic, str], _Lane] = Recent(KEPT_LANES)

    def on_event(self, event: Event) -> None:
        # When the daemon stops, all open spans end, since nothing is known about the time after that.
        if event.kind is Topic.DAEMON and event.state is not Became.UP:
            for each in self._lanes.values():
                each.end(event.at)
        if event.kind not in _LASTING:
            return
        key = event.kind, event.subject
        lane = self._lanes.touch(key, _Lane)
        lane.end(event.at)
        if event.state in _LASTING[event.kind]:
            lane.begin(event.state, event.at)
        # A failover happens at one moment, so its span ends as soon as it begins.
        elif event.kind == Topic.FAILOVER:
            lane.begin(event.state, event.at)
            lane.end(event.at)

    def lanes(self) -> list[LaneView]:
        views = [
            LaneView(kind=kind, subject=name, spans=list(lane.spans)) for (kind, name), lane in self._lanes.items()
        ]
        order = list(_LASTING)
        return sorted(views, key=lambda view: (order.index(view["kind"]), view["subject"]))
