"""Divides the time for which a device works among the requests that share it, so that their parts add up to it."""


class TimeShare:
    def __init__(self) -> None:
        self._users = 0
        self._seconds_each = 0.0  # what a user that had always been there would have had
        self._changed_at = 0.0

    def on_begin(self, now: float) -> float:
        """Returns a mark, which `on_end` takes."""
        self._advance(now)
        self._users += 1
        return self._seconds_each

    def on_end(self, mark: float, now: float) -> float:
        """Returns the user's share of the seconds since its mark."""
        self._advance(now)
        self._users -= 1
        return self._seconds_each - mark

    def _advance(self, now: float) -> None:
        if self._users:
            self._seconds_each += (now - self._changed_at) / self._users
        self._changed_at = now
