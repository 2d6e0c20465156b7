"""Decides whether another host counts as up.

A host is marked down quickly, but is marked up again only after it has stayed healthy for `recover_after` seconds.
"""

from dataclasses import dataclass
from enum import StrEnum

from llamasup.config.units import show_duration
from llamasup.policy.reason import Reason, Why

MISSED_BEATS = 3


class Health(StrEnum):
    UP = "up"
    DOWN = "down"
    RECOVERING = "recovering"


@dataclass
class HostHealth:
    name: str
    recover_after: float
    # A host is assumed to be up at first, so that a daemon that has just started does not use a standby needlessly.
    state: Health = Health.UP
    cause: str = ""
    _missed: int = 0
    _well_since: float = 0
    is_stopping: bool = False  # the host takes no new requests, but finishes its running ones

    def on_beat(self, now: float) -> None:
        if self.state is Health.DOWN or self._missed:
            self._well_since = now
        self._missed = 0
        self.is_stopping = False
        if self.state is not Health.UP:
            self.state = Health.UP if now - self._well_since >= self.recover_after else Health.RECOVERING

    def on_missed_beat(self) -> None:
        self._missed += 1
        if self._missed >= MISSED_BEATS:
            self.on_unreachable(f"{MISSED_BEATS} heartbeats missed")

    def on_unreachable(self, cause: str) -> None:
        self.state = Health.DOWN
        self.cause = cause
        self.is_stopping = False

    def on_stopping(self) -> None:
        self.on_unreachable("its daemon is stopping")
        self.is_stopping = True

    def describe(self, now: float) -> str:
        """Returns the host's state in words, without its name."""
        if self.state is Health.DOWN:
            return f"down: {self.cause}"
        if self.state is Health.RECOVERING:
            return f"back, and takes traffic again in {show_duration(self._well_since + self.recover_after - now)}"
        return "up"

    def why_not_up(self, now: float) -> Reason | None:
        if self.state is Health.UP:
            return None
        code = Why.HOST_DOWN if self.state is Health.DOWN else Why.HOST_RECOVERING
        return Reason(code, f"{self.name} is {self.describe(now)}")
