"""A death is blamed on its own cause."""

import asyncio

import pytest

from llamasup.llama import router_log


def log_of_a_serving_child():
    log = router_log.RouterLog("gpu")
    log.on_spawn("a")
    log.on_line("spawning server instance with name=a on port 5")
    log.on_loaded("a")
    return log


def test_an_error_that_a_child_outlived_is_not_the_cause_of_its_death(monkeypatch):
    log = log_of_a_serving_child()
    log.on_line("[5] 0.01.000.000 E srv  send_error: request (9 tokens) exceeds the available context size (8 tokens)")
    assert log.errors("a") == ""

    log.on_line("[5] 0.01.000.000 E srv  decode: Compute error")
    assert log.errors("a") == "Compute error"

    monkeypatch.setattr(router_log, "_FATAL_WITHIN_SECONDS", -1)
    assert log.errors("a") == ""


def test_an_abort_just_after_a_warning_is_reported_without_its_text():
    log = log_of_a_serving_child()
    log.on_line("[5] 0.01.000.000 W srv  parse: a warning, which may quote a prompt")
    for _ in range(5):
        log.on_line("[5] /secret/llama.cpp:12: GGML_ASSERT(a secret) failed")
    assert log.errors("a") == "it seems to have aborted (text withheld)"

    log.on_line("[5] 0.01.000.000 I slot launch_slot_: a routine line, which ends the warning")
    log.on_line("[5] common/common.cpp:2108: checkpoint size mismatch")
    assert log.errors("a").endswith(" | common/common.cpp:2108")


@pytest.mark.parametrize(
    ("begun", "cause"),
    [
        ("0.02.363.916 ", "/work/common/common.cpp:2108"),
        ("0.02.363.916 I ", "it seems to have aborted (text withheld)"),
        ("0.02.363.916 W ", "it seems to have aborted (text withheld)"),
    ],
)
def test_an_abort_in_the_middle_of_a_log_line_is_noticed(begun, cause):
    log = log_of_a_serving_child()
    log.on_line(f"[5] {begun}/work/common/common.cpp:2108: checkpoint size mismatch: expected 667792, got 0")
    assert log.errors("a") == cause


@pytest.mark.parametrize("begun", ["", "0.02.363.916 ", "0.02.363.916 I ", "0.02.363.916 W "])
def test_an_abort_during_a_load_is_an_error_wherever_it_begins(begun):
    log = router_log.RouterLog("gpu")
    log.on_line("spawning server instance with name=a on port 5")
    log.on_line(f"[5] {begun}/work/src/llama-model.cpp:21: unknown architecture")
    assert log.errors("a") == "/work/src/llama-model.cpp:21: unknown architecture"


def test_the_wait_for_a_dead_childs_output_lasts_until_the_router_reports_that_childs_end():
    async def follow():
        log = router_log.RouterLog("gpu")
        log.on_spawn("a", "org/a:Q8_0")
        log.on_line("0.01.000.000 I srv    operator(): instance name=org/a:Q8_0 exited with status 0")  # an earlier one
        log.on_line("spawning server instance with name=org/a:Q8_0 on port 5")
        waiting = asyncio.create_task(log.wait_for_the_end("a", 3600))
        log.on_line("0.02.000.000 I srv    operator(): instance name=b exited with status 1")
        log.on_line("[5] 0.02.000.000 I srv    operator(): instance name=org/a:Q8_0 exited with status 1")
        await log.wait_for_the_end("a", 0.01)
        assert not waiting.done()
        log.on_line("0.02.433.682 I srv    operator(): instance name=org/a:Q8_0 exited with status 1")
        await asyncio.wait_for(waiting, 30)

    asyncio.run(follow())
