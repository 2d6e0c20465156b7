"""Divides a device's busy time among the requests that run on it at once, so that their shares add up to the total."""


class TimeShare:
    def __init__(self) -> None:
        self._users = 0
        self._seconds_each = 0.0  # the share of a request that had been running from the very start
        self._changed_at = 0.0

    def on_begin(self, now: float) -> float:
        """Records that a request has begun, and returns a mark to pass to `on_end`."""
        self._advance(now)
        self._users += 1
        return self._seconds_each

    def on_end(self, mark: float, now: float) -> float:
        """Records that a request has ended, and returns its share of the seconds since `on_begin` returned `mark`."""
        self._advance(now)
        self._users -= 1
        return self._seconds_each - mark

    def _advance(self, now: float) -> None:
        if self._users:
            self._seconds_each += (now - self._changed_at) / self._users
        self._changed_at = now
