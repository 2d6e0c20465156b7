"""A death is blamed on its own cause."""

from llamasup.llama import router_log


def test_an_error_that_a_child_outlived_is_not_the_cause_of_its_death(monkeypatch):
    log = router_log.RouterLog("gpu")
    log.on_spawn("a")
    log.on_line("spawning server instance with name=a on port 5")
    log.on_loaded("a")
    log.on_line("[5] 0.01.000.000 E srv  send_error: request (9 tokens) exceeds the available context size (8 tokens)")
    assert log.errors("a") == ""

    log.on_line("[5] 0.01.000.000 E srv  decode: Compute error")
    assert log.errors("a") == "Compute error"

    monkeypatch.setattr(router_log, "_FATAL_WITHIN_SECONDS", -1)
    assert log.errors("a") == ""
