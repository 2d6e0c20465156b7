"""Swaps, holds and loads that would serve nobody."""

import os
import re
import signal

import pytest

from tests.rig.agents import CALLS_TOOLS, remember_slow_loads, tool_call_body
from tests.rig.daemon import CHAT_PATH, NEVER_CONTINUED, gpu, presets, served_by
from tests.rig.waiting import eventually, in_background

AGENTS = {"gpu": gpu(presets(a=CALLS_TOOLS, b=CALLS_TOOLS))}
CHAT_STEP = [
    {
        "role": "assistant",
        "tool_calls": [{"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}],
    },
    {"role": "tool", "tool_call_id": "c", "content": "Done"},
]
RESPONSES_STEP = [
    {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c", "output": "Done"},
]


@pytest.mark.parametrize(
    ("path", "field", "step"), [(CHAT_PATH, "messages", CHAT_STEP), ("/v1/responses", "input", RESPONSES_STEP)]
)
def test_an_agent_without_a_session_stays_with_its_prompt_cache(start, path, field, step):
    daemon = start(servers=AGENTS, pools={"any": {"use": [["gpu/a", "gpu/b"]]}})
    for steps in range(3):
        turn = [{"role": "user", "content": "A task"}, *step * steps]
        body = {"model": "any", field: turn, "max_tokens": 2, "max_output_tokens": 2}
        assert served_by(daemon.http.post(path, json=body)) == "gpu/a"


@pytest.fixture
def behind_a_hold(make_daemon):
    """Gives a daemon that holds `a` for a tool call, and the future answer to an agent that waits for `b`."""
    daemon = remember_slow_loads(make_daemon(servers=AGENTS, drain_timeout="10s"), 60).start()
    daemon.http.post(CHAT_PATH, json=tool_call_body("a", "A task")).raise_for_status()
    turn = tool_call_body("b", "Another task")
    turn["messages"] += CHAT_STEP
    answer = in_background(daemon.http.post, CHAT_PATH, json=turn, headers={"User-Agent": "another agent"})
    assert daemon.wait_for_queue(1)[0]["expected_wait"] > 60
    return daemon, answer


def test_a_model_in_maintenance_is_not_held(behind_a_hold):
    daemon, answer = behind_a_hold
    daemon.admin("maintenance", target="gpu/a", on=True).raise_for_status()
    assert served_by(answer.result(12)) == "gpu/b"


def test_a_stopping_daemon_does_not_hold_an_idle_card_until_its_waiter_is_cut_off(behind_a_hold):
    daemon, answer = behind_a_hold
    daemon.stop()
    assert served_by(answer.result()) == "gpu/b"


def test_maintenance_calls_off_a_guess_that_is_loading(start, load_gate):
    daemon = start(servers={"gpu": gpu(presets(a=load_gate().options), idle_load="a")})
    eventually(lambda: daemon.model("gpu/a")["state"] == "loading")
    daemon.admin("maintenance", target="gpu", on=True).raise_for_status()
    eventually(lambda: "its load was called off" in daemon.log)
    eventually(lambda: not daemon.children())


def test_the_expected_wait_includes_the_backoff_after_crashes(start):
    def crash(count):
        with daemon.stream("a", headers=NEVER_CONTINUED):
            os.kill(daemon.pid("gpu/a"), signal.SIGKILL)
            eventually(lambda: daemon.log.count("gpu/a: unloaded") == count)

    daemon = start(servers={"gpu": gpu(presets("a"))})
    for count in range(1, 5):
        crash(count)
    with daemon.unread_chat("a"):
        [waiter] = daemon.wait_for_queue(1)
    seconds = float(re.search(r"is tried again in ([\d.]+)s", waiter["reason"])[1])
    assert waiter["expected_wait"] >= seconds - 0.5
