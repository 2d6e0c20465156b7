"""Watching and signalling processes, and process groups that cannot outlive us."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

MAX_LINE_BYTES = 16 * 1024
_REST_SECONDS = 0.02

# Leaves a warden in the new process group, then becomes the program. The warden waits for the end of a pipe that only
# we hold, and kills the group. PR_SET_PDEATHSIG would reach neither a grandchild nor a stopped one.
_LAUNCHER = """
exec 3<&0 </dev/null
(/bin/sh -c 'trap "" HUP INT TERM; read _; kill -KILL 0' llamasup-warden <&3 >/dev/null 2>&1 &)
exec "$@" 3<&-
"""


class Effort(NamedTuple):
    """Counters that grow while a process works."""

    cpu_seconds: float = 0
    read_bytes: int = 0

    def is_beyond(self, earlier: "Effort") -> bool:
        return self.cpu_seconds > earlier.cpu_seconds + 0.1 or self.read_bytes > earlier.read_bytes


class Process:
    """One process, held by a pidfd, so that a reused pid is never mistaken for it. A zombie counts as exited."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.exited = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._pidfd = os.pidfd_open(pid)
        self._loop.add_reader(self._pidfd, self._on_exit)

    def _on_exit(self) -> None:
        self._loop.remove_reader(self._pidfd)
        os.close(self._pidfd)
        self.exited.set()

    def send(self, number: signal.Signals) -> None:
        if not self.exited.is_set():
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._pidfd, number)

    async def exits_within(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.exited.wait()
        return self.exited.is_set()

    def is_stopped(self) -> bool:
        try:
            return psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        except psutil.Error:
            return False

    def effort(self) -> Effort:
        try:
            process = psutil.Process(self.pid)
            cpu = process.cpu_times()
        except psutil.Error:
            return Effort()
        try:
            return Effort(cpu.user + cpu.system, process.io_counters().read_bytes)
        except (psutil.Error, AttributeError):  # kernels without I/O accounting
            return Effort(cpu.user + cpu.system)

    def children(self) -> dict[int, list[str]]:
        """The command line of each living descendant, by pid."""
        found = {}
        with suppress(psutil.Error):
            for child in psutil.Process(self.pid).children(recursive=True):
                with suppress(psutil.Error):
                    found[child.pid] = child.cmdline()
        return found


class ProcessGroup:
    """A program in a session of its own. All of it ends when its leader does, or when we do, however we die."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], cwd: Path, on_line: Callable[[str], None]):
        self._loop = asyncio.get_running_loop()
        self._on_line = on_line
        self._partial_line = b""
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
        os.set_blocking(self._output, False)
        self._resting = self._loop.call_soon(self._loop.add_reader, self._output, self._on_readable)
        self.leader = Process(self._popen.pid)
        self.ended = asyncio.create_task(self._clean_up_after_leader())

    def kill(self) -> None:
        if self._popen.returncode is None:  # until it is reaped, the leader's pid cannot name another group
            with suppress(ProcessLookupError):
                os.killpg(self._popen.pid, signal.SIGKILL)

    async def _clean_up_after_leader(self) -> int:
        await self.leader.exited.wait()
        self.kill()
        while self._read_output():
            pass
        self._resting.cancel()
        self._loop.remove_reader(self._output)
        os.close(self._output)
        assert self._popen.stdin
        self._popen.stdin.close()
        return self._popen.wait()

    def _on_readable(self) -> None:
        """Each request makes a dozen lines. Waking for each would take a core from the answer."""
        self._loop.remove_reader(self._output)
        if self._read_output() is not None:
            self._resting = self._loop.call_later(_REST_SECONDS, self._loop.add_reader, self._output, self._on_readable)

    def _read_output(self) -> bool | None:
        """Whether there was any; nothing at its end."""
        try:
            chunk = os.read(self._output, 65536)
        except BlockingIOError:
            return False
        *lines, rest = (self._partial_line + (chunk or b"\n")).split(b"\n")
        self._partial_line = rest[:MAX_LINE_BYTES]
        for line in filter(None, lines):
            self._on_line(line[:MAX_LINE_BYTES].decode(errors="replace"))
        return True if chunk else None
