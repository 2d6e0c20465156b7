"""Takes a target that keeps failing out of its pools, until a probe of it succeeds.

An open breaker always has a probe due or running, and only probes and real answers change its state. So whatever the
traffic, a healthy target stays out for at most the longest backoff plus the time of one probe.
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
    is_silent: bool = False  # whether `cause` is that the target sent nothing in time

    @property
    def is_open(self) -> bool:
        return self.probe_at < inf

    def on_answer(self, asked_at: float = inf) -> None:
        """Closes the breaker, unless the answered request was sent before the breaker opened."""
        if asked_at >= self.opened_at:
            self.failures = 0
            self.openings = 0
            self.probe_at = inf

    def on_failure(self, cause: str, now: float, *, is_silent: bool = False) -> None:
        if not self.is_open:  # late failures of earlier requests must not delay the probe
            self.failures += 1
            self.cause = cause
            self.is_silent = is_silent
            if self.failures >= FAILURES_TO_OPEN:
                self.opened_at = now
                self._open(now)

    def on_probe(self, trouble: str | None, now: float, *, is_silent: bool = False) -> None:
        """Records the result of a probe. `trouble` says why the probe failed, and is None if it succeeded.

        A success closes the breaker, but a single further failure opens it again. `is_silent` says that the probe
        failed because the target sent nothing in time.
        """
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
