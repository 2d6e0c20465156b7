"""Runs short-lived programs from any thread, and can kill them all so that they do not delay the daemon's exit."""

import errno
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path


class Tools:
    """Tracks the programs that threads are waiting for, so that `end_all` can kill them.

    Python does not exit until all its threads have ended, so a running program would delay the exit.
    """

    def __init__(self) -> None:
        self._running: set[subprocess.Popen[str]] = set()
        self._is_ending = False

    def run(
        self, command: Sequence[str | Path], env: Mapping[str, str], seconds: float
    ) -> subprocess.CompletedProcess[str]:
        """Runs a program, waits for it to end, and returns its output and status.

        After `seconds` it kills the program and raises subprocess.TimeoutExpired. It raises OSError if the program
        cannot be started, or if `end_all` has been called.
        """
        self._raise_if_ending()
        with subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,  # a router may signal its whole process group
        ) as process:
            self._running.add(process)
            try:
                self._raise_if_ending()  # `end_all` may have run before this process was added
                output, errors = process.communicate(timeout=seconds)
            finally:
                self._running.discard(process)
                _kill(process)
        self._raise_if_ending()  # the output of a killed program must not be used
        return subprocess.CompletedProcess(command, process.returncode, output, errors)

    def end_all(self) -> None:
        """Kills the running programs, and makes `run` refuse new ones. A signal handler may call it."""
        self._is_ending = True
        for process in self._running.copy():
            _kill(process)

    def _raise_if_ending(self) -> None:
        if self._is_ending:
            raise OSError(errno.ECANCELED, "llamasup is stopping")


TOOLS = Tools()


def _kill(process: subprocess.Popen[str]) -> None:
    """Kills a program's whole group, since a wrapper script's child would keep the pipes open."""
    if process.returncode is None:  # once it is reaped, its pid may be reused by another group
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        with suppress(OSError):
            process.kill()
