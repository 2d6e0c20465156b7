"""Tells a wedged child from a slow one, while it has requests and gives no output."""

from enum import Enum, auto

STOPPED_SECONDS = 10
# llama.cpp notices that a plain request's client has left only in a second without any answer, to /slots included.
SHORTEST_PERIOD = 1.5
# A hung GPU driver can spin, so work alone does not prove life for ever.
WORKING_ALLOWANCE = 15


class Sign(Enum):
    ALIVE = auto()  # it answered, or has nothing to answer
    WORKING = auto()  # no answer, but it computes or reads: a large model on a long prompt
    STILL = auto()
    STOPPED = auto()  # by a signal that was not ours


class StallMeter:
    def __init__(self, stall_timeout: float) -> None:
        self.period = min(max(stall_timeout / 4, SHORTEST_PERIOD), 5)
        self.silent_for = 0.0
        self._allowed = {
            Sign.WORKING: stall_timeout * WORKING_ALLOWANCE,
            Sign.STILL: stall_timeout,
            Sign.STOPPED: min(stall_timeout, STOPPED_SECONDS),
        }
        self._used_up = 0.0
        self._last_look: float | None = None

    def on_sign(self, sign: Sign, now: float) -> bool:
        """Takes note of one look at the child, and tells whether it now counts as wedged."""
        # Capped, so that a suspend of the whole machine is not held against the child.
        step = self.period if self._last_look is None else min(now - self._last_look, 3 * self.period)
        self._last_look = now
        if sign is Sign.ALIVE:
            self._used_up = 0
            self.silent_for = 0
        else:
            self._used_up += step / self._allowed[sign]
            self.silent_for += step
        return self._used_up >= 1
