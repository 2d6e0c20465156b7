"""The decisions about lines, with no I/O."""

import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamasup.batch.backlog import LONGEST_BACKOFF, Backlog
from llamasup.batch.budget import BUDGET_BYTES, SMALL_BYTES, Budget
from llamasup.batch.lines import MAX_LINE_BYTES, Line
from llamasup.batch.objects import Result
from llamasup.batch.outcomes import LineVerdict, Outcome
from llamasup.batch.pace import Pace
from llamasup.batch.validation import MAX_FLAWS, MAX_REQUESTS, Validator
from llamasup.policy.reason import Reason
from tests.rig.batches import request
from tests.rig.daemon import CHAT_PATH


@given(
    poisons=st.lists(st.booleans(), min_size=1, max_size=25),
    window=st.integers(1, 6),
    weather=st.lists(st.sampled_from(["fine", "down", "busy"]), max_size=60),
    random=st.randoms(use_true_random=False),
)
def test_each_line_ends_once_and_only_poison_fails(poisons, window, weather, random):
    backlog = Backlog()
    results = []
    now = 0
    backlog.add([Line(number, 0, 1) for number in range(len(poisons))])
    for step in range(len(weather) + 6 * len(poisons)):
        now = now + LONGEST_BACKOFF
        state = weather[step] if step < len(weather) else "fine"
        while job := backlog.next(window, now):
            backlog.on_start(job)
        flying = sorted(backlog.in_flight, key=lambda job: job.line)
        assert len(flying) <= (1 if any(job.broke for job in flying) else window)
        breaks = state == "down" or any(poisons[job.line.number] for job in flying)
        verdict = LineVerdict.SUSPECT if breaks else LineVerdict.FINAL
        if state == "busy":
            verdict = LineVerdict.LATER
        for job in random.sample(flying, len(flying) if breaks else min(1, len(flying))):
            outcome = Outcome(verdict, Reason(state, state), Result(job.line.number, b"", breaks))
            results += filter(None, [backlog.on_end(job, outcome, "up/m", now, was_well=state != "down")])
    assert sorted((result.line, result.is_error) for result in results) == list(enumerate(poisons))


def test_lines_that_meet_trouble_together_are_one_setback():
    backlog = Backlog()
    backlog.add([Line(number, 0, 1) for number in range(9)])
    while job := backlog.next(5, 0):
        backlog.on_start(job)
    for job in list(backlog.in_flight):
        backlog.on_end(job, Outcome(LineVerdict.LATER, Reason("queue_full", "full")), None, 0, was_well=False)
    assert not backlog.next(5, 0.9)
    backlog.on_start(backlog.next(5, 1))
    assert not backlog.next(5, 1)


@given(st.lists(st.sampled_from([100, SMALL_BYTES, 2**20, MAX_LINE_BYTES]), min_size=1, max_size=12))
def test_the_budget_holds_and_no_batch_starves(sizes):
    budget = Budget()
    flying = []
    started = Counter()
    for _ in range(6):
        for batch, size in enumerate(sizes):
            while budget.take(batch, size, is_idle=batch not in flying):
                flying.append(batch)
                started[batch] += 1
            assert budget.used_bytes <= BUDGET_BYTES + len(sizes) * 2 * SMALL_BYTES
        while flying:
            budget.give_back(sizes[flying.pop()])
    for _ in sizes:
        batch = budget.first_waiting
        assert budget.take(batch, sizes[batch], is_idle=False)
        budget.give_back(sizes[batch])
        started[batch] += 1
    assert (len(started), budget.used_bytes, budget.first_waiting) == (len(sizes), 0, None)


def test_the_rate_leaves_paused_time_out():
    pace = Pace(done=100, now=0)
    assert pace.lines_per_second(5) is None
    pace.on_progress(110, 5)
    pace.paused.set(True, 5)
    assert pace.lines_per_second(1000) == 2


def flaws_in(*lines):
    validator = Validator(CHAT_PATH, max_depth=128)
    for number, line in enumerate(lines, 1):
        raw = line if isinstance(line, bytes) else json.dumps(line).encode()
        if not validator.has_given_up:
            validator.on_line(Line(number, 0, len(raw)), raw)
    validator.on_end()
    return validator.flaws


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        (b'{"custom_id": "b"', "invalid_json_line", "one line"),
        (b"[" * 100_000, "invalid_json_line", "nests"),
        (b'{"custom_id": "caf\xe9"}', "invalid_encoding", "Byte 19"),
        (b" " * (MAX_LINE_BYTES + 1), "line_too_long", "8 MiB"),
        ([], "invalid_request", "object"),
        (request("b") | {"custom_id": 7}, "invalid_request", "custom_id"),
        (request("b" * 513), "invalid_request", "512"),
        (request("a"), "duplicate_custom_id", "line 1"),
        (request("b") | {"method": "GET"}, "invalid_method", "POST"),
        (request("b", url="/v1/embeddings"), "mismatched_url", CHAT_PATH),
        (request("b", "other"), "mismatched_model", "'up/m' on line 1"),
        (request("b", ""), "invalid_request", "body.model"),
        (request("b", stream=True), "invalid_request", "stream"),
        (request("b", body={"model": "up/m"}), "invalid_request", "body.messages"),
        (request("b", body="Hello"), "invalid_request", "JSON object"),
    ],
    ids=range(15),
)
def test_a_bad_line_is_named_with_its_cause(line, code, words):
    (flaw,) = flaws_in(request("a"), line, request("c"))
    assert (flaw.line, flaw.code, words in flaw.message) == (2, code, True)


def test_a_file_that_is_wrong_as_a_whole_gets_a_bounded_answer():
    assert [flaw.code for flaw in flaws_in()] == ["empty_file"]
    assert [flaw.code for flaw in flaws_in("{}".encode("utf-16"), b"\0")] == ["invalid_encoding"]
    assert ["array" in flaw.message for flaw in flaws_in(b"[\n", b" {\n")] == [True]
    assert len(flaws_in(*[b"?"] * 1000)) == MAX_FLAWS + 1
    (flaw,) = flaws_in(*(request(str(number)) for number in range(MAX_REQUESTS + 5)))
    assert (flaw.code, flaw.line) == ("too_many_requests", MAX_REQUESTS + 1)


@given(st.lists(st.binary(max_size=40) | st.text(max_size=40).map(lambda text: b'{"body": "%b"}' % text.encode())))
def test_any_bytes_get_a_flaw_and_no_crash(lines):
    assert flaws_in(*lines)
