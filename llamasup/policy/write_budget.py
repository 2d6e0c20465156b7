"""Limits how many bytes a day are written to save conversations, since writes wear out an SSD."""

from collections import Counter

_HOUR_SECONDS = 3600
_DAY_HOURS = 24


class WriteBudget:
    def __init__(self) -> None:
        self._by_hour: Counter[int] = Counter()

    def on_written(self, size_bytes: int, now: float) -> None:
        self._by_hour = Counter(self._of_the_last_day(now))
        self._by_hour[int(now // _HOUR_SECONDS)] += size_bytes

    def left(self, daily_bytes: int, now: float, *, is_urgent: bool = True) -> int:
        """Returns how many bytes may still be written, given the writes of the last day.

        Half of `daily_bytes` is reserved for saves that are urgent: a save before an unload, and the save of an answer
        that is put aside.
        """
        allowed = daily_bytes if is_urgent else daily_bytes // 2
        return max(allowed - self.written(now), 0)

    def written(self, now: float) -> int:
        """Returns how many bytes were written in the last day."""
        return sum(self._of_the_last_day(now).values())

    def _of_the_last_day(self, now: float) -> dict[int, int]:
        return {hour: size for hour, size in self._by_hour.items() if hour >= now // _HOUR_SECONDS - _DAY_HOURS}
