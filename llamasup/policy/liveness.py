"""Decides whether a child that has requests but gives no output is hung, or only slow."""

from enum import Enum, auto

STOPPED_SECONDS = 10
# llama.cpp notices that the client of a non-streaming request has left only after a second in which it sends no
# response at all, not even to /slots. So checks must be further apart than that.
SHORTEST_PERIOD = 1.5
# A child that is computing gets this many times `stall_timeout`. There is a limit because a hung GPU driver can also
# use the CPU.
WORKING_ALLOWANCE = 15


class Sign(Enum):
    ALIVE = auto()  # it answered, or has nothing to answer
    WORKING = auto()  # no answer, but it computes or reads: a large model on a long prompt
    STILL = auto()
    STOPPED = auto()  # it was stopped by a signal that we did not send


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
        """Records the result of one check of the child, and tells whether the child now counts as hung."""
        # The step is capped, so that a suspend of the whole machine does not count as the child's silence.
        step = self.period if self._last_look is None else min(now - self._last_look, 3 * self.period)
        self._last_look = now
        if sign is Sign.ALIVE:
            self._used_up = 0
            self.silent_for = 0
        else:
            self._used_up += step / self._allowed[sign]
            self.silent_for += step
        return self._used_up >= 1
