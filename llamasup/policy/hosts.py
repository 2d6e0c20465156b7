"""Whether another host counts as up. It goes down quickly, and comes back only after it has stayed well."""

from dataclasses import dataclass
from enum import StrEnum

from llamasup.config.units import show_duration
from llamasup.policy.reason import Reason

MISSED_BEATS = 3


class Health(StrEnum):
    UP = "up"
    DOWN = "down"
    RECOVERING = "recovering"


@dataclass
class HostHealth:
    name: str
    recover_after: float
    state: Health = Health.UP  # until shown otherwise, so that a fresh daemon does not wake a standby
    cause: str = ""
    _missed: int = 0
    _well_since: float = 0

    def on_beat(self, now: float) -> None:
        if self.state is Health.DOWN or self._missed:
            self._well_since = now
        self._missed = 0
        if self.state is not Health.UP:
            self.state = Health.UP if now - self._well_since >= self.recover_after else Health.RECOVERING

    def on_missed_beat(self) -> None:
        self._missed += 1
        if self._missed >= MISSED_BEATS:
            self.on_unreachable(f"{MISSED_BEATS} heartbeats missed")

    def on_unreachable(self, cause: str) -> None:
        self.state, self.cause = Health.DOWN, cause

    def why_not_up(self, now: float) -> Reason | None:
        if self.state is Health.DOWN:
            return Reason("host_down", f"{self.name} is down: {self.cause}")
        if self.state is Health.RECOVERING:
            wait = show_duration(self._well_since + self.recover_after - now)
            return Reason("host_recovering", f"{self.name} is back, and takes traffic again in {wait}")
        return None
