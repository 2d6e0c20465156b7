"""Notifies systemd, and takes sockets from it. Without systemd all of this does nothing."""

import asyncio
import faulthandler
import os
import socket
from collections.abc import Callable

import sdnotify

STATUS_SECONDS = 2
_FIRST_GIVEN_FD = 3
_SHARE_OF_WATCHDOG_BEFORE_STACKS = 0.8


class Notifier:
    def __init__(self) -> None:
        self._socket = sdnotify.SystemdNotifier()
        is_ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self._watchdog_seconds = int(os.environ.get("WATCHDOG_USEC", 0)) / 1e6 if is_ours else 0

    def send(self, state: str, status: str = "") -> None:
        """Sends systemd a state, and a status if there is one.

        The status becomes one line of ASCII, because sdnotify silently drops a message that is not Latin-1, and a
        newline would start another field.
        """
        line = " ".join(status.encode("ascii", errors="replace").decode().split())[:300]
        self._socket.notify(f"{state}\nSTATUS={line}" if line else state)

    async def keep_informed(self, status: Callable[[], str]) -> None:
        """Sends systemd watchdog pings and the status periodically, from the event loop.

        If the event loop hangs, the stacks of all threads are logged before systemd's watchdog kills the process.
        """
        try:
            while "NOTIFY_SOCKET" in os.environ:
                if self._watchdog_seconds:
                    faulthandler.dump_traceback_later(self._watchdog_seconds * _SHARE_OF_WATCHDOG_BEFORE_STACKS)
                await asyncio.sleep(min(STATUS_SECONDS, self._watchdog_seconds / 3 or STATUS_SECONDS))
                self.send("WATCHDOG=1", status())
        finally:
            faulthandler.cancel_dump_traceback_later()


def given_sockets() -> list[socket.socket]:
    """Returns the internet sockets that a systemd socket unit has passed to this process."""
    count = int(os.environ.get("LISTEN_FDS", 0)) if os.environ.get("LISTEN_PID") == str(os.getpid()) else 0
    sockets = [socket.socket(fileno=fd) for fd in range(_FIRST_GIVEN_FD, _FIRST_GIVEN_FD + count)]
    for sock in sockets:
        sock.set_inheritable(False)
    return [sock for sock in sockets if sock.family in (socket.AF_INET, socket.AF_INET6)]
