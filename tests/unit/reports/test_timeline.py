"""The history and the timeline stay bounded."""

from llamasup.history.history import KEPT_EVENTS_PER_KIND, Event, History
from llamasup.reports.timeline import JOIN_SECONDS, KEPT_LANES, KEPT_SPANS, Span, Timeline


def test_frequent_events_do_not_push_out_rare_ones():
    history = History()
    timeline = Timeline()
    history.record("model", "gpu/a", "loaded", "loaded")
    timeline.on_event(Event(0, "model", "gpu/a", "loaded", ""))
    for number in range(5000):
        history.record("failover", "p", "moved", "moved")
        timeline.on_event(Event(number * 2 * JOIN_SECONDS, "failover", "p", "moved", ""))
    assert len(history.events_of({"p", "gpu/a"}, 5000)) == KEPT_EVENTS_PER_KIND + 1
    model, failovers = timeline.lanes()
    assert (model["spans"], len(failovers["spans"])) == ([Span("loaded", 0)], KEPT_SPANS)
    for number in range(2 * KEPT_LANES):
        timeline.on_event(Event(0, "model", f"gpu/{number}", "loaded", ""))
    assert len(timeline.lanes()) == KEPT_LANES


def test_a_burst_of_sessions_is_one_span():
    timeline = Timeline()
    for at, state in [(0, "session"), (1, "running"), (1.5, "session"), (3, "running"), (9, "session"), (10, "manual")]:
        timeline.on_event(Event(at, "pause", "background", state, ""))
    assert timeline.lanes()[0]["spans"] == [Span("session", 0, 3), Span("session", 9, 10), Span("manual", 10)]
