"""Adds up the time during which a condition is true."""


class Stopwatch:
    def __init__(self) -> None:
        self._since: float | None = None
        self._before = 0.0

    @property
    def is_running(self) -> bool:
        return self._since is not None

    def set(self, running: bool, now: float) -> None:
        if running != self.is_running:
            self._before = self.total(now)
            self._since = now if running else None

    def lap(self, now: float) -> float:
        """Returns the seconds since the stopwatch was last started, or zero while it is stopped."""
        return 0 if self._since is None else now - self._since

    def total(self, now: float) -> float:
        return self._before + self.lap(now)
