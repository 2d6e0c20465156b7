"""Watches and signals processes, and starts process groups that cannot outlive us."""

import asyncio
import os
import signal
import socket
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import psutil

from llamasup.system.pidfd import pidfd_open, pidfd_send_signal

MAX_LINE_BYTES = 16 * 1024
_READ_PAUSE_SECONDS = 0.02
_WARDEN = "llamasup-warden"

# This script starts a warden process in the new process group, and then execs the program. The warden waits for EOF on
# a pipe that only we hold open, and then kills the group. PR_SET_PDEATHSIG is not enough, since it would reach neither
# a grandchild nor a stopped process.
_LAUNCHER = f"""
exec 3<&0 </dev/null
(/bin/sh -c 'trap "" HUP INT TERM; read _; kill -KILL 0' {_WARDEN} <&3 >/dev/null 2>&1 &)
exec "$@" 3<&-
"""


class _Pipe(Enum):
    HAD_DATA = auto()
    EMPTY = auto()
    CLOSED = auto()


class Effort(NamedTuple):
    """Holds counters that grow while a process works."""

    cpu_seconds: float = 0
    read_bytes: int = 0

    def is_beyond(self, earlier: "Effort") -> bool:
        """Tells whether these counters exceed `earlier` by more than 0.1 s of CPU time, or by any bytes read."""
        return self.cpu_seconds > earlier.cpu_seconds + 0.1 or self.read_bytes > earlier.read_bytes


def effort_of(pid: int) -> Effort:
    try:
        process = psutil.Process(pid)
        cpu = process.cpu_times()
    except (psutil.Error, OSError):
        return Effort()
    try:
        return Effort(cpu.user + cpu.system, process.io_counters().read_bytes)
    except (psutil.Error, OSError, AttributeError):  # kernels without I/O accounting
        return Effort(cpu.user + cpu.system)


class Process:
    """Holds one process by a pidfd, so that a reused pid is never mistaken for it. A zombie counts as exited."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.exited = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._pidfd = pidfd_open(pid)
        self._loop.add_reader(self._pidfd, self._on_exit)

    def _on_exit(self) -> None:
        self._loop.remove_reader(self._pidfd)
        os.close(self._pidfd)
        self.exited.set()

    def send(self, number: signal.Signals) -> None:
        """Sends a signal, and never raises."""
        if self.exited.is_set():
            return
        try:
            pidfd_send_signal(self._pidfd, number)
        except ProcessLookupError:
            pass
        except OSError:  # a sandbox may forbid that call
            with suppress(OSError):
                os.kill(self.pid, number)

    async def exits_within(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.exited.wait()
        return self.exited.is_set()

    def is_stopped(self) -> bool:
        """Tells whether a signal such as SIGSTOP has suspended the process."""
        try:
            return psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        except (psutil.Error, OSError):
            return False

    def effort(self) -> Effort:
        return effort_of(self.pid)

    def children(self) -> dict[int, list[str]]:
        """Returns the command line of each living descendant, by pid. It raises OSError if /proc cannot be read."""
        found = {}
        with suppress(psutil.Error):
            for child in psutil.Process(self.pid).children(recursive=True):
                with suppress(psutil.Error):
                    found[child.pid] = child.cmdline()
        return found


class ProcessGroup:
    """Runs a program in a session and a process group of its own. The program's process is the group's leader.

    The whole group is killed when the leader exits, and also when the daemon ends, even by SIGKILL. The one exception
    is that other members may outlive the leader while `terminate` waits for them.
    """

    def __init__(self, command: Sequence[str], env: Mapping[str, str], cwd: Path, on_line: Callable[[str], None]):
        self._loop = asyncio.get_running_loop()
        self._on_line = on_line
        self._partial_line = b""
        self._terminating = asyncio.Lock()
        self._output, child_output = os.pipe()
        try:
            self._popen = subprocess.Popen(
                ["/bin/sh", "-c", _LAUNCHER, "sh", *command],
                stdin=subprocess.PIPE,
                stdout=child_output,
                stderr=child_output,
                env=env,
                cwd=cwd,
                start_new_session=True,
            )
        except OSError:
            os.close(self._output)
            raise
        finally:
            os.close(child_output)
        try:
            os.set_blocking(self._output, False)
            self.leader = Process(self._popen.pid)
        except OSError:  # a process that cannot be watched must not run
            self.kill()
            self._close()
            raise
        self._next_read = self._loop.call_soon(self._loop.add_reader, self._output, self._on_readable)
        self.ended = asyncio.create_task(self._clean_up_after_leader())

    async def terminate(self, processes: Sequence[Process], seconds: float) -> None:
        """Sends SIGTERM to these processes, and waits for up to `seconds` until all have exited.

        During this wait, the leader's exit does not kill the group. The leader may be a wrapper script that exits at
        once, while the real program still needs time to stop.
        """
        async with self._terminating:
            for process in processes:
                process.send(signal.SIGTERM)
            await asyncio.gather(*(process.exits_within(seconds) for process in processes))

    def kill(self) -> None:
        # Once the leader has been reaped, its pid may be reused by another process group.
        if self._popen.returncode is not None:
            return
        try:
            os.killpg(self._popen.pid, signal.SIGKILL)
        except OSError:
            assert self._popen.stdin
            self._popen.stdin.close()  # this makes the warden kill the group

    async def _clean_up_after_leader(self) -> int:
        """Waits for the leader to exit, kills the rest of the group, and returns the leader's exit status."""
        await self.leader.exited.wait()
        async with self._terminating:
            self.kill()
        while self._read_output() is _Pipe.HAD_DATA:
            pass
        self._next_read.cancel()
        self._loop.remove_reader(self._output)
        return self._close()

    def _close(self) -> int:
        os.close(self._output)
        assert self._popen.stdin
        self._popen.stdin.close()
        return self._popen.wait()

    def _on_readable(self) -> None:
        """Reads the program's output, and then stops watching the pipe for a moment.

        Each request logs a dozen lines, and waking up for each line would take CPU time from generating the answer.
        """
        self._loop.remove_reader(self._output)
        if self._read_output() is not _Pipe.CLOSED:
            self._next_read = self._loop.call_later(
                _READ_PAUSE_SECONDS, self._loop.add_reader, self._output, self._on_readable
            )

    def _read_output(self) -> _Pipe:
        """Passes on the whole lines that have arrived, and says what it found in the pipe."""
        try:
            chunk = os.read(self._output, 65536)
        except OSError:
            return _Pipe.EMPTY
        *lines, rest = (self._partial_line + (chunk or b"\n")).split(b"\n")
        self._partial_line = rest[:MAX_LINE_BYTES]
        for line in filter(None, lines):
            self._on_line(line[:MAX_LINE_BYTES].decode(errors="replace"))
        return _Pipe.HAD_DATA if chunk else _Pipe.CLOSED


class Family:
    """Remembers a process and its descendants.

    They must be remembered, because a descendant can no longer be found through its parent once that parent has exited.
    """

    def __init__(self, leader: Process) -> None:
        self._members = {leader.pid: leader}

    def find_members(self) -> list[Process]:
        """Looks for new descendants of the known members, and returns all the living members, the oldest first."""
        self._members = {pid: member for pid, member in self._members.items() if not member.exited.is_set()}
        descendants: dict[int, list[str]] = {}
        for member in self._members.values():
            if member.pid not in descendants:
                with suppress(OSError):
                    descendants |= member.children()
        for pid, command in descendants.items():
            if pid not in self._members and not _may_be_a_warden(command):
                with suppress(OSError):
                    self._members[pid] = Process(pid)
        return list(self._members.values())


def _may_be_a_warden(command: list[str]) -> bool:
    """Tells whether `command` may be the command line of a warden, the process that kills a group if the daemon dies.

    While a warden starts, it is briefly a descendant of the group's leader, and could be mistaken for a part of the
    program. Before its exec it has the command line of `_LAUNCHER`, and during its exec it has an empty one.
    """
    return not command or _LAUNCHER in command or _WARDEN in command


class Errand:
    """Holds a command that runs once: when `begin` or `run` is called, or else when the daemon dies."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], cwd: Path) -> None:
        self._popen = subprocess.Popen(
            ["/bin/sh", "-c", 'read _; exec "$@"', "llamasup-errand", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=env,
            cwd=cwd,
            start_new_session=True,
        )

    def begin(self) -> None:
        assert self._popen.stdin
        self._popen.stdin.close()

    async def run(self, seconds: float) -> int:
        """Runs the command and returns its exit status. The command is killed if it takes longer than `seconds`."""
        self.begin()
        with suppress(subprocess.TimeoutExpired):
            return await asyncio.to_thread(self._popen.wait, seconds)
        with suppress(OSError):
            os.killpg(self._popen.pid, signal.SIGKILL)
        return await asyncio.to_thread(self._popen.wait)


def free_port() -> int:
    """Returns a port on loopback for a process to listen on."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
