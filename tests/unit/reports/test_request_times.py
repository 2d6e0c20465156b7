"""A request keeps the time of its arrival through a suspend, during which only the wall clock runs."""

import time

import pytest

from llamasup.history.history import History
from llamasup.history.stored_trace import decode_trace, encode_trace
from llamasup.history.trace import RequestOutcome, Trace
from llamasup.reports.requests import request_view


def test_a_suspend_does_not_move_earlier_requests(monkeypatch):
    now = time.time()
    ended = Trace()
    History().on_end(ended, RequestOutcome.OK)
    stored = decode_trace(ended.id, now - 100, encode_trace(Trace(seconds=20, outcome=RequestOutcome.OK)))
    monkeypatch.setattr(time, "time", lambda: now + 8 * 3600)
    assert request_view(None, ended).at == pytest.approx(now, abs=5)
    assert request_view(None, stored).at == pytest.approx(now - 120, abs=0.1)
