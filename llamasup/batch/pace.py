"""Measures how fast a batch goes, and how long it has been paused. It does no I/O and reads no clock."""

from collections import deque

from llamasup.policy.stopwatch import Stopwatch

SAMPLES = 120
SAMPLE_SECONDS = 1


class Pace:
    """Measures a batch's rate over the last two minutes, or the last 120 lines if they take longer.

    Paused time does not count.
    """

    def __init__(self, done: int, now: float) -> None:
        self.paused = Stopwatch()
        self._done = done
        self._samples = deque([(now, done)], maxlen=SAMPLES)

    def on_progress(self, done: int, now: float) -> None:
        active = now - self.paused.total(now)
        if done > self._done and active - self._samples[-1][0] >= SAMPLE_SECONDS:
            self._samples.append((active, done))
        self._done = done

    def lines_per_second(self, now: float) -> float | None:
        since, done_before = self._samples[0]
        seconds = now - self.paused.total(now) - since
        return (self._done - done_before) / seconds if self._done > done_before and seconds > 0 else None
