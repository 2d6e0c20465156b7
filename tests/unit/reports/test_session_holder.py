"""Whom status names as the one that holds the interactive session."""

from llamasup.policy.pause import Session


def test_a_request_that_has_ended_is_not_named_while_another_runs():
    for ended, running in (("ada", "sam"), ("sam", "ada")):
        session = Session(patience=1800)
        session.on_begin("ada", now=0)
        session.on_begin("sam", now=1)
        session.on_end(linger=60, now=2, holder=ended)
        assert f"is running or waiting ({running})" in session.why(now=3).text
