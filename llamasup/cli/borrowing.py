"""Runs a command that has borrowed the GPU, and renews the loan for exactly as long as the command runs.

A detached process does the renewing, so the loan continues even if this process is killed. If the detached process is
killed too, the loan expires.
"""

import os
import select
import signal
import subprocess
from collections.abc import Callable
from contextlib import suppress

from llamasup.cli.client import Client
from llamasup.cli.output import fail
from llamasup.errors import LlamasupError
from llamasup.policy.loans import RENEW_SECONDS
from llamasup.system.pidfd import pidfd_open

_CANNOT_RUN = 126  # a shell's exit status for a command that cannot be executed
_KILLED = 128  # the exit status of a killed command is this plus the signal's number
_ASK_SECONDS = 5


def run_as_borrower(command: list[str], borrower: str, connect: Callable[[], Client]) -> int:
    """Runs `command`, ends the loan of `borrower`, and returns the command's exit status."""
    try:
        with subprocess.Popen(command, close_fds=False) as process:
            for number in (signal.SIGINT, signal.SIGQUIT):  # the terminal sends these to the command as well
                signal.signal(number, signal.SIG_IGN)
            _start_renewing(pidfd_open(process.pid), borrower, connect)
            for number in (signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, lambda received, _: process.send_signal(received))
            status = process.wait()
    except OSError as error:
        fail(LlamasupError(f"cannot run {command[0]}: {error.strerror}"))
        return _CANNOT_RUN
    finally:
        _tell("/admin/reclaim", borrower, connect)
    return status if status >= 0 else _KILLED - status


def _start_renewing(pidfd: int, borrower: str, connect: Callable[[], Client]) -> None:
    if os.fork():
        return
    try:
        os.setsid()
        nowhere = os.open(os.devnull, os.O_RDWR)
        # The standard streams are redirected, or else this process would hold open a pipe that the command writes to.
        for stream in range(3):
            os.dup2(nowhere, stream)
        while not select.select([pidfd], [], [], RENEW_SECONDS)[0]:
            _tell("/admin/renew", borrower, connect)
        _tell("/admin/reclaim", borrower, connect)
    finally:
        os._exit(0)


def _tell(path: str, borrower: str, connect: Callable[[], Client]) -> None:
    """Posts `borrower` to the daemon's route `path`, and ignores any failure.

    Each call makes a new client, since a daemon that has restarted has a new key. If the daemon is down, the loan
    expires later by itself.
    """
    with suppress(LlamasupError):
        client = connect()
        with client.http, client.reaching():
            client.http.post(path, json={"borrower": borrower}, timeout=_ASK_SECONDS)
