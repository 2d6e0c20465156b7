"""Gives back the memory of large bodies that nothing uses any more."""

import ctypes
import gc

from llamasup.config.units import MIB
from llamasup.system.tasks import Alarm

AT_ONCE_BYTES = 32 * MIB
WHEN_QUIET_BYTES = 4 * MIB
QUIET_SECONDS = 1
OWN_MAPPING_BYTES = MIB
KEPT_FREE_BYTES = 2 * MIB

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


class Heap:
    """Collects garbage by its size.

    An exception's traceback can tie a failed request's body into a cycle. Python collects those by their number, which
    says nothing of their size, and glibc then keeps the freed memory for itself.
    """

    def __init__(self) -> None:
        self._released_bytes = 0
        self._alarm = Alarm(self._collect)
        libc = ctypes.CDLL(None)
        self._trim = getattr(libc, "malloc_trim", None)  # only glibc has it
        if self._trim:
            # Left alone, glibc raises both limits to fit the largest block that was freed. A growing body is then
            # copied, and each thread keeps up to 64 MiB that no trim gives back.
            libc.mallopt(_M_MMAP_THRESHOLD, OWN_MAPPING_BYTES)
            libc.mallopt(_M_TRIM_THRESHOLD, KEPT_FREE_BYTES)

    def on_released(self, size: int, now: float) -> None:
        self._released_bytes += size
        if self._released_bytes >= WHEN_QUIET_BYTES:
            self._alarm.set(now if self._released_bytes >= AT_ONCE_BYTES else now + QUIET_SECONDS)

    def _collect(self) -> None:
        self._released_bytes = 0
        gc.collect()
        if self._trim:
            self._trim(0)
