"""The history and the timeline stay bounded, and the timeline outlasts a restart."""

import asyncio
import time
from contextlib import closing
from dataclasses import replace

import pytest

from llamasup.config import schema
from llamasup.history import records
from llamasup.history.database import HOUR, HistoryDatabase
from llamasup.history.history import KEPT_EVENTS_PER_KIND, Event, History
from llamasup.reports.timeline import JOIN_SECONDS, KEPT_LANES, KEPT_SPANS, TIMELINE_KINDS, Span, Timeline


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


def spans_after_a_restart(folder, *events):
    """Stores events, each as hours ago, kind, subject and state. Returns each lane's spans, in hours ago too."""
    now = time.time()
    with closing(HistoryDatabase(folder / "history.sqlite")) as database:
        database.add([], [Event(now - hours * HOUR, *rest, "") for hours, *rest in events])

    async def recall():
        stored = records.Records(folder, schema.HistorySettings(), History())
        try:
            return await stored.recall(TIMELINE_KINDS)
        finally:
            await stored.close()

    timeline = Timeline()
    for event in asyncio.run(recall()):
        timeline.on_event(replace(event, at=round((now - event.at) / HOUR)))
    lanes = [lane for lane in timeline.lanes() if lane["spans"]]
    return {lane["subject"]: lane["spans"] for lane in lanes}


@pytest.mark.parametrize("recalled_events", [records.RECALLED_EVENTS, 2])
def test_a_span_that_began_before_the_recalled_events_outlasts_a_restart(tmp_path, monkeypatch, recalled_events):
    monkeypatch.setattr(records, "RECALLED_EVENTS", recalled_events)
    spans = spans_after_a_restart(
        tmp_path,
        (50, "model", "gpu/of-an-earlier-run", "loaded"),
        (45, "daemon", "llamasup", "stopped"),
        (40, "daemon", "llamasup", "up"),
        (35, "model", "gpu/gone", "loaded"),
        (34, "model", "gpu/gone", "unloaded"),
        (31, "model", "gpu/kept", "loading"),
        (30, "model", "gpu/kept", "loaded"),
        (29, "host", "athena", "down"),
        (20, "model", "gpu/today", "loaded"),
        (2, "host", "athena", "up"),
        (1, "daemon", "llamasup", "stopped"),
    )
    assert spans == {
        "gpu/kept": [Span("loaded", 30, 1)],
        "gpu/today": [Span("loaded", 20, 1)],
        "athena": [Span("down", 29, 2)],
    }
