"""What a service tells systemd, and takes from it. Without systemd all of this does nothing."""

import os
import socket

import sdnotify

_FIRST_GIVEN_FD = 3


class Notifier:
    def __init__(self) -> None:
        self._socket = sdnotify.SystemdNotifier()
        is_ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self.is_heard = "NOTIFY_SOCKET" in os.environ
        self.watchdog_seconds = int(os.environ.get("WATCHDOG_USEC", 0)) / 1e6 if is_ours else 0

    def send(self, state: str, status: str = "") -> None:
        """sdnotify drops what is not Latin-1 without a word, and a newline would start another field."""
        line = " ".join(status.encode("ascii", errors="replace").decode().split())[:300]
        self._socket.notify(f"{state}\nSTATUS={line}" if line else state)


def given_sockets() -> list[socket.socket]:
    """Those of a socket unit."""
    count = int(os.environ.get("LISTEN_FDS", 0)) if os.environ.get("LISTEN_PID") == str(os.getpid()) else 0
    sockets = [socket.socket(fileno=fd) for fd in range(_FIRST_GIVEN_FD, _FIRST_GIVEN_FD + count)]
    for sock in sockets:
        sock.set_inheritable(False)
    return [sock for sock in sockets if sock.family in (socket.AF_INET, socket.AF_INET6)]
