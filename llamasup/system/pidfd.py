"""Provides Linux's pidfd calls even on a Python that was built with old kernel headers, such as conda-forge's."""

import ctypes
import os
import signal

# These numbers are the same on every architecture that llama.cpp runs on.
_PIDFD_SEND_SIGNAL = 424
_PIDFD_OPEN = 434


def pidfd_open(pid: int) -> int:
    if hasattr(os, "pidfd_open"):
        return os.pidfd_open(pid)
    return _system_call(_PIDFD_OPEN, pid, 0)


def pidfd_send_signal(pidfd: int, number: signal.Signals) -> None:
    if hasattr(signal, "pidfd_send_signal"):
        signal.pidfd_send_signal(pidfd, number)
    else:
        _system_call(_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0)


def _system_call(*arguments: int) -> int:
    result: int = ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, arguments))
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result
