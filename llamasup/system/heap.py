"""Gives memory back to the operating system after the requests that used it have ended."""

import ctypes
import gc
import time

from llamasup.config.units import MIB
from llamasup.system.tasks import Alarm

DELAY_SECONDS = 1
AT_ONCE_BYTES = 32 * MIB
OWN_MAPPING_BYTES = MIB
KEPT_FREE_BYTES = 2 * MIB

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


class Heap:
    """Returns free heap memory to the operating system, a moment after any request has ended.

    glibc does not return freed memory from the middle of its heap by itself. Even a small request, such as one that
    adds a model, can leave megabytes there.

    After a request with a large body, the garbage collector is run first, because a traceback can keep a failed
    request's body in a reference cycle. Python might not collect that cycle for a long time, since it starts
    collections by the number of objects, not by their size.
    """

    def __init__(self, large_body_bytes: int) -> None:
        self._large_body_bytes = large_body_bytes
        self._uncollected_bytes = 0
        self._collects_again = False
        self._alarm = Alarm(self._tidy)
        libc = ctypes.CDLL(None)
        self._trim = getattr(libc, "malloc_trim", None)  # only glibc has it
        if self._trim:
            # Unless these thresholds are set, glibc raises both to fit the largest block that was freed. A growing body
            # is then copied, and each thread keeps up to 64 MiB that `malloc_trim` cannot release.
            libc.mallopt(_M_MMAP_THRESHOLD, OWN_MAPPING_BYTES)
            libc.mallopt(_M_TRIM_THRESHOLD, KEPT_FREE_BYTES)

    def on_released(self, body_bytes: int, now: float) -> None:
        """Takes note that a request's body is no longer needed."""
        self._tidy_soon(now)
        if body_bytes > self._large_body_bytes:
            self._uncollected_bytes += body_bytes
            if self._uncollected_bytes >= AT_ONCE_BYTES:
                self._alarm.set(now)

    def _tidy_soon(self, now: float) -> None:
        if not self._alarm.is_set:
            self._alarm.set(now + DELAY_SECONDS)

    def _tidy(self) -> None:
        if self._uncollected_bytes or self._collects_again:
            gc.collect()
        if self._trim:
            self._trim(0)
        # A cancelled task or a thread may hold a body for a moment after its release, so one more collection follows.
        self._collects_again = self._uncollected_bytes > 0
        self._uncollected_bytes = 0
        if self._collects_again:
            self._tidy_soon(time.monotonic())
