"""Lets root give up its privileges for a while, so that file permissions apply to it as to any other user."""

import ctypes
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

THREADS_END_SECONDS = 5

_VERSION_3 = 0x20080522
_PR_GET_SECUREBITS = 27
_PR_SET_SECUREBITS = 28
_SECBIT_NOROOT = 1  # a program that root starts gets no capabilities
_SECBIT_NO_SETUID_FIXUP = 4  # access(2) goes by the effective capabilities, and not by the permitted ones


class _Sets(ctypes.Structure):
    """Holds 32 of a thread's capabilities. The kernel takes two of these."""

    _fields_ = (("effective", ctypes.c_uint32), ("permitted", ctypes.c_uint32), ("inheritable", ctypes.c_uint32))


@contextmanager
def without_capabilities() -> Iterator[None]:
    """Runs the block, and the programs that it starts, with no capabilities. Other threads keep theirs.

    Where the kernel refuses this, as it does in a container without CAP_SETPCAP, the block runs with nothing changed.
    """
    libc = ctypes.CDLL(None)
    header = (ctypes.c_uint32 * 2)(_VERSION_3, 0)
    before = (_Sets * 2)()
    bits = _prctl(libc, _PR_GET_SECUREBITS, 0)
    if libc.capget(header, before) or _prctl(libc, _PR_SET_SECUREBITS, bits | _SECBIT_NOROOT | _SECBIT_NO_SETUID_FIXUP):
        yield
        return
    try:
        # The permitted set stays, so that the capabilities can be taken back.
        libc.capset(header, (_Sets * 2)(*(_Sets(0, half.permitted, 0) for half in before)))
        yield
    finally:
        libc.capset(header, before)
        _prctl(libc, _PR_SET_SECUREBITS, bits)


def wait_for_unlike_threads() -> bool:
    """Waits until every thread has this thread's capabilities, and returns False if that takes too long.

    Call this before changing the user or groups, since glibc aborts the process if that change works in one thread and
    fails in another. It would fail in a thread that was started inside `without_capabilities`, and such a thread lives
    on for a moment after it has been joined.
    """
    deadline = time.monotonic() + THREADS_END_SECONDS
    own = _effective_capabilities_of(0)
    while any(_effective_capabilities_of(thread.id) not in (own, None) for thread in psutil.Process().threads()):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def _effective_capabilities_of(thread_id: int) -> int | None:
    """Returns the first 32 of a thread's effective capabilities, or None if it has ended. 0 names this thread."""
    sets = (_Sets * 2)()
    has_failed = ctypes.CDLL(None).capget((ctypes.c_uint32 * 2)(_VERSION_3, thread_id), sets)
    return None if has_failed else int(sets[0].effective)


def _prctl(libc: ctypes.CDLL, option: int, value: int) -> int:
    result: int = libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
    return result
