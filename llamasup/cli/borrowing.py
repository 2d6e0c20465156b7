"""Runs a command that has borrowed the GPU, and keeps its loan going for exactly as long as it runs.

A detached process does the renewing, so the loan lasts even if this one is killed, and lapses if everything is.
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

_CANNOT_RUN = 126  # as a shell has it
_KILLED = 128  # plus the signal's number
_ASK_SECONDS = 5


def run_as_borrower(command: list[str], borrower: str, connect: Callable[[], Client]) -> int:
    """Returns the command's exit status, once the loan has been ended."""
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
        for stream in range(3):  # or a pipe that the command writes to would stay open
            os.dup2(nowhere, stream)
        while not select.select([pidfd], [], [], RENEW_SECONDS)[0]:
            _tell("/admin/renew", borrower, connect)
        _tell("/admin/reclaim", borrower, connect)
    finally:
        os._exit(0)


def _tell(path: str, borrower: str, connect: Callable[[], Client]) -> None:
    """Connects afresh, since a daemon that has restarted has a new key. One that is down lets the loan lapse later."""
    with suppress(LlamasupError):
        client = connect()
        with client.http, client.reaching():
            client.http.post(path, json={"borrower": borrower}, timeout=_ASK_SECONDS)
