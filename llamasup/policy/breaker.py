"""Takes a target that keeps failing out of its pools, until a probe finds it well.

An open breaker always has a probe due or running, and only probes and real answers move it. So no amount of traffic,
or lack of it, can keep a healthy target out for longer than the longest backoff and one probe.
"""

from dataclasses import dataclass
from math import inf

from llamasup.config.units import show_duration
from llamasup.policy.reason import Reason, backoff_seconds

FAILURES_TO_OPEN = 3


@dataclass
class Breaker:
    backoff: tuple[float, float]
    failures: int = 0  # in a row
    openings: int = 0  # since the last real answer
    probe_at: float = inf
    opened_at: float = -inf
    cause: str = ""

    @property
    def is_open(self) -> bool:
        return self.probe_at < inf

    def on_answer(self, asked_at: float = inf) -> None:
        """A slow answer to a call from before the trouble says nothing about the target as it is now."""
        if asked_at >= self.opened_at:
            self.failures, self.openings, self.probe_at = 0, 0, inf

    def on_failure(self, cause: str, now: float) -> None:
        if not self.is_open:  # stragglers must not push the probe back
            self.failures += 1
            self.cause = cause
            if self.failures >= FAILURES_TO_OPEN:
                self.opened_at = now
                self._open(now)

    def on_probe(self, trouble: str | None, now: float) -> None:
        """A probe does not prove that real requests work, so after a good one a single failure opens it again."""
        if not self.is_open:
            return
        if trouble:
            self.cause = trouble
            self._open(now)
        else:
            self.failures, self.probe_at = FAILURES_TO_OPEN - 1, inf

    def why(self, now: float) -> Reason | None:
        if not self.is_open:
            return None
        probe = f"next probe in {show_duration(self.probe_at - now)}" if now < self.probe_at else "being probed"
        return Reason("breaker_open", f"breaker open: {self.cause}; {probe}")

    def _open(self, now: float) -> None:
        self.openings += 1
        self.probe_at = now + backoff_seconds(self.openings, *self.backoff)
