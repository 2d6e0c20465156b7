"""Carries out the pause policy on this host's servers."""

import asyncio
import logging
import time
from collections.abc import Callable
from math import inf
from typing import Protocol

from llamasup.history.history import Became, History, Topic
from llamasup.policy.pause import MANUAL, Session
from llamasup.policy.reason import Reason, Why
from llamasup.protocol.views.status import PauseView
from llamasup.system.tasks import Alarm

LOOK_SECONDS = 5  # how often a timed pause is compared with the wall clock


class Pausable(Protocol):
    @property
    def has_work_that_yields(self) -> bool:
        """Tells whether the server has background work that an interactive session would hold."""

    def on_hold(self, hold: Why | None) -> None: ...

    async def wait_until_frozen(self) -> None: ...


class Pauser:
    def __init__(self, patience: float, history: History, on_change: Callable[[], None]) -> None:
        self.servers: list[Pausable] = []
        self.hold: Why | None = None
        self._session = Session(patience)
        self._history = history
        self._on_change = on_change
        self._alarm = Alarm(self._review)
        self._is_lifted = False
        self._paused_until = -inf  # in Unix time, which goes on while the machine sleeps

    def adopt(self, patience: float) -> None:
        self._session.patience = patience

    def on_begin(self, holder: str, client: str) -> None:
        """Takes note that an interactive GPU request has come from `client`, for the target `holder`."""
        self._session.on_begin(holder, time.monotonic(), client)
        self._review()

    def on_end(self, linger: float, holder: str, client: str) -> None:
        self._session.on_end(linger, time.monotonic(), holder, client)
        self._review()

    def on_work_changed(self) -> None:
        asyncio.get_running_loop().call_soon(self._review)

    def pause_until(self, unix_time: float) -> None:
        changes_a_pause = self.hold == MANUAL and unix_time != self._paused_until
        self._paused_until = unix_time
        self._review()
        if changes_a_pause and self.hold == MANUAL:
            self._record(Became.MANUAL, str(self.why()))

    def lift_for_good(self) -> None:
        """Ends all holds permanently, because the daemon is stopping and frozen requests must be able to finish."""
        self._is_lifted = True
        self._review()

    async def wait_until_frozen(self) -> None:
        for server in self.servers:
            await server.wait_until_frozen()

    def why(self) -> Reason | None:
        """Says why background work is held, if it is. The text names no client, since any client may get to see it."""
        return self._session.why(time.monotonic()) if self.hold else None

    def view(self) -> PauseView:
        now = time.monotonic()
        reason = self._why_for_admins()
        if not reason:
            return PauseView(paused=False, code=None, reason=None, resumes_in=None)
        resumes_at = self._session.resumes_at(now)
        resumes_in = None if resumes_at == inf else round(resumes_at - now, 1)
        return PauseView(paused=True, code=reason.code, reason=reason.text, resumes_in=resumes_in)

    def _why_for_admins(self) -> Reason | None:
        return self._session.why(time.monotonic(), names_the_client=True) if self.hold else None

    def _review(self) -> None:
        now = time.monotonic()
        self._session.on_work(any(server.has_work_that_yields for server in self.servers), now)
        self._session.manual_until = now + self._paused_until - time.time()
        is_timed = now < self._session.manual_until < inf
        self._alarm.set(min(self._session.wake_at(now), now + LOOK_SECONDS if is_timed else inf))
        before = self.hold
        self.hold = None if self._is_lifted else self._session.hold(now)
        if self.hold == before:
            return
        for server in self.servers:
            server.on_hold(self.hold)
        if _state_of(self.hold) is _state_of(before):
            return
        if before == MANUAL and not self._is_lifted:  # a stop does not end the pause, which the next start takes up
            self._record(Became.OFF, "the pause by hand has ended")
        level = logging.INFO if MANUAL in (before, self.hold) else logging.DEBUG
        self._record(_state_of(self.hold), str(self._why_for_admins() or "background work may run"), level)
        self._on_change()

    def _record(self, state: Became, text: str, level: int = logging.INFO) -> None:
        self._history.record(Topic.PAUSE, "background", state, text, level)


def _state_of(hold: Why | None) -> Became:
    if not hold:
        return Became.RUNNING
    return Became.MANUAL if hold == MANUAL else Became.SESSION
