"""Returns the memory of large request bodies to the operating system once they are no longer used."""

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
    """Runs the garbage collector and trims the heap once enough bytes of request bodies have been released.

    An exception's traceback can keep a failed request's body in a reference cycle. Python starts a collection by the
    number of objects, whatever their size, and glibc does not return the freed memory to the system by itself.
    """

    def __init__(self) -> None:
        self._released_bytes = 0
        self._alarm = Alarm(self._collect)
        libc = ctypes.CDLL(None)
        self._trim = getattr(libc, "malloc_trim", None)  # only glibc has it
        if self._trim:
            # Unless they are set, glibc raises both thresholds to fit the largest block that was freed. A growing body
            # is then copied, and each thread keeps up to 64 MiB that `malloc_trim` cannot release.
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
