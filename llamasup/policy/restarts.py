"""Decides when a server's router is started again, and when the server counts as down meanwhile."""

from llamasup.policy.reason import backoff_seconds

SETTLED_SECONDS = 5  # a router that lived this long was not failing at its start
QUICK_DEATHS_ALLOWED = 3
FIRST_BACKOFF = 0.5
LONGEST_BACKOFF = 30


class Restarts:
    """Counts a router's failures.

    Each method returns the seconds to wait before the router is started again. If the wait is more than zero, the
    server counts as down until then.
    """

    def __init__(self) -> None:
        self._failures = 0  # in a row

    def on_failed_to_start(self) -> float:
        self._failures += 1
        return self._backoff()

    def on_died(self, lived_seconds: float) -> float:
        self._failures = self._failures + 1 if lived_seconds < SETTLED_SECONDS else 0
        return self._backoff() if self._failures > QUICK_DEATHS_ALLOWED else 0

    def on_replaced(self) -> float:
        self._failures = 0
        return 0

    def _backoff(self) -> float:
        return backoff_seconds(self._failures, FIRST_BACKOFF, LONGEST_BACKOFF)
