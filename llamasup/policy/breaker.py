"""Takes a target that keeps failing out of its pools, until a probe finds it well.

An open breaker always has a probe due or running, and only probes and real answers move it. So no amount of traffic,
or lack of it, can keep a healthy target out for longer than the longest backoff and one probe.
"""

from dataclasses import dataclass
from math import inf

from llamasup.config.units import show_duration
from llamasup.policy.reason import Reason, Why, backoff_seconds

FAILURES_TO_OPEN = 3
DEFAULT_BACKOFF = (5, 60)  # the shortest and the longest wait for a probe, for a server that llamasup runs


@dataclass
class Breaker:
    backoff: tuple[float, float]
    failures: int = 0  # in a row
    openings: int = 0  # since the last real answer
    probe_at: float = inf
    opened_at: float = -inf
    cause: str = ""
    is_silent: bool = False  # whether that cause is dead air

    @property
    def is_open(self) -> bool:
        return self.probe_at < inf

    def on_answer(self, asked_at: float = inf) -> None:
        """Closes the breaker, unless the answer is to a call from before it opened, which proves nothing."""
        if asked_at >= self.opened_at:
            self.failures = 0
            self.openings = 0
            self.probe_at = inf

    def on_failure(self, cause: str, now: float, *, is_silent: bool = False) -> None:
        if not self.is_open:  # stragglers must not push the probe back
            self.failures += 1
            self.cause = cause
            self.is_silent = is_silent
            if self.failures >= FAILURES_TO_OPEN:
                self.opened_at = now
                self._open(now)

    def on_probe(self, trouble: str | None, now: float, *, is_silent: bool = False) -> None:
        """Takes the result of a probe. A good one closes the breaker, but the next failure opens it again."""
        if not self.is_open:
            return
        if trouble:
            self.cause = trouble
            self.is_silent = is_silent
            self._open(now)
        else:
            self.failures = FAILURES_TO_OPEN - 1  # since a probe does not prove that real requests work
            self.probe_at = inf

    def why(self, now: float) -> Reason | None:
        if not self.is_open:
            return None
        probe = f"next probe in {show_duration(self.probe_at - now)}" if now < self.probe_at else "being probed"
        return Reason(Why.BREAKER_OPEN, f"breaker open: {self.cause}; {probe}")

    def _open(self, now: float) -> None:
        self.openings += 1
        self.probe_at = now + backoff_seconds(self.openings, *self.backoff)
