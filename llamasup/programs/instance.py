"""Implements the supervisor's `Instance` for one run of a program."""

import asyncio
import logging
import re
import signal
from collections import deque
from contextlib import closing, suppress
from pathlib import Path

import aiohttp

from llamasup.config.endpoints import TRANSCRIPTIONS
from llamasup.config.units import show_duration
from llamasup.engine import AnswerProgress, Continuation, EngineError
from llamasup.engine.models import ModelSpec, TokenCount
from llamasup.errors import LlamasupError
from llamasup.llama.faults import known_diagnosis
from llamasup.policy.blame import BLAME, Diagnosis, Party
from llamasup.policy.demand import Demand
from llamasup.policy.liveness import Sign, StallMeter
from llamasup.programs.program import Program, with_port
from llamasup.programs.stopping import StopCommand
from llamasup.protocol.answers.shape import Sent
from llamasup.protocol.answers.splice import CannotContinue
from llamasup.protocol.body import Body
from llamasup.protocol.call import Call
from llamasup.protocol.json import Json
from llamasup.protocol.model_errors import ModelError
from llamasup.protocol.provider_errors import diagnose_provider
from llamasup.system.freezable import Freezable
from llamasup.system.patient_call import PatientCall
from llamasup.system.processes import Effort, Family, Process, ProcessGroup, effort_of, free_port

log = logging.getLogger("llamasup.programs")

STOP_SECONDS = 5
KILL_SECONDS = 30  # a process in the GPU driver may take long to die
LOGGED_LINES = 200  # the most lines of output that are logged for one start
_ASK_SECONDS = 2
_HEALTH_SECONDS = 10  # a check is then made afresh, since a program that is starting may never answer it
_LOOK_FOR_HELPERS_SECONDS = 1  # during a load
_KEPT_CHARACTERS = 300
_LIKE_AN_ERROR = re.compile(r"(error|exception|failed|fatal|cannot|no such file|out of memory)\b", re.IGNORECASE)
_PORT_TAKEN = re.compile(r"address already in use|couldn't bind", re.IGNORECASE)
_WHISPERS_PATH = "/inference"  # whisper.cpp's default path for transcriptions


class ProgramInstance(Freezable):
    # A program's answers are never continued, and its conversations never saved.
    weights = ""
    shared_cache = None
    slot_files = None

    def __init__(self, program: Program, http: aiohttp.ClientSession, state_dir: Path) -> None:
        super().__init__()
        self.spec: ModelSpec = program.models.by_name[program.server.model]
        self.slots = program.server.parallel
        self.context_length = program.server.context
        self.listed: Json = {}
        self.in_flight = 0
        self.requests = 0
        self._program = program
        self._http = http
        self._state_dir = state_dir
        self._url = ""
        self._paths: dict[str, str] = {}  # the program's own path for each endpoint that it serves at another path
        self._group: ProcessGroup | None = None
        self._family: Family | None = None
        self._stop_command: StopCommand | None = None
        self._stopping: asyncio.Task[None] | None = None
        self._last_lines: deque[str] = deque(maxlen=2)
        self._first_error: str | None = None
        self._found_a_port_taken = False
        self._lines_logged = 0
        self._is_serving = False
        self._is_condemned = False
        self._has_spoken = False

    @property
    def is_well(self) -> bool:
        return bool(self._is_serving and self.process and not self.process.exited.is_set() and not self._is_condemned)

    def pids(self) -> list[int]:
        return [process.pid for process in self._find_processes()]

    def url_of(self, path: str) -> str:
        return self._url + self._paths.get(path, path)

    def headers(self, *, is_streamed: bool) -> dict[str, str]:
        return {"Connection": "close"}  # programs close idle connections without notice, each after its own delay

    # Starting, watching and stopping

    async def wait_until_spawned(self) -> None:
        program = self._program
        port = free_port()
        self._url = f"http://127.0.0.1:{port}"
        if program.server.stop_command:
            self._stop_command = StopCommand(program, port, self._state_dir)
            await self._stop_command.leave_note()
        command = with_port(program.server.command, port)
        self._group = ProcessGroup(command, program.env_for(port), program.folder, self._on_line)
        self.process = self._group.leader
        self._family = Family(self.process)

    async def wait_until_loaded(self, load_timeout: float) -> None:
        with closing(self._health_check()) as check:
            await self._wait_until_healthy(check, load_timeout)
        if TRANSCRIPTIONS.path in self.spec.routes and await self._status_of("OPTIONS", _WHISPERS_PATH) == 200:
            is_served = await self._status_of("OPTIONS", TRANSCRIPTIONS.path) != 404
            self._paths = {} if is_served else {TRANSCRIPTIONS.path: _WHISPERS_PATH}
        self._is_serving = True

    async def _wait_until_healthy(self, check: PatientCall[int | None], load_timeout: float) -> None:
        assert self.process
        started = self._clock()
        health = self._program.server.health
        looked_at = started
        while (status := None if self.is_frozen else await check.answer_within(_LOOK_FOR_HELPERS_SECONDS)) != 200:
            elapsed = self._clock() - started
            if await self.process.exits_within(min(max(elapsed / 50, 0.01), 0.25)):
                text = f"{await self._exit()}: {self._last_words()}"
                # Another program may have taken the port since it was chosen, and a second try gets a new one.
                raise EngineError(text) if self._found_a_port_taken else LlamasupError(text)
            if self._clock() > looked_at + _LOOK_FOR_HELPERS_SECONDS:
                looked_at = self._clock()
                self._find_processes()
            if status in (404, 405):
                raise LlamasupError(f"it answers {health} with {status}; set `health` to a path that it serves")
            if elapsed > load_timeout:
                raise LlamasupError(f"{health} gave no 200 in {show_duration(load_timeout)}; see load_timeout")

    async def watch(self, stall_timeout: float) -> str:
        """Waits until the program has died or keeps failing its health check, and returns the reason.

        A program that fails the check gets more time than `stall_timeout` if it has had a request and is still
        computing or reading.
        """
        assert self.process
        meter = StallMeter(stall_timeout)
        health = self._program.server.health
        effort = self._effort()
        with closing(self._health_check()) as check:
            while not await self.process.exits_within(meter.period):
                self._find_processes()
                is_alive = self._has_spoken or self.is_frozen or await check.answer_within(meter.period) == 200
                if is_alive:
                    check.close()  # the answer to a request that is still open would be stale by the next look
                self._has_spoken = False
                sign = Sign.ALIVE
                if not (is_alive or self.is_frozen):
                    before = effort
                    effort = self._effort()
                    sign = Sign.WORKING if self.requests and effort.is_beyond(before) else Sign.STILL
                if meter.on_sign(sign, self._clock()):
                    return f"it was alive, but {health} gave no 200 for {show_duration(meter.silent_for)}"
        return await self._exit()

    def on_output(self) -> None:
        self._has_spoken = True

    async def why_dead(self, seconds: float) -> str | None:
        return await self._exit() if self.process and await self.process.exits_within(seconds) else None

    def mark_failed(self) -> None:
        self._is_condemned = True

    async def stop(self) -> None:
        self._stopping = self._stopping or asyncio.create_task(self._stop())
        await asyncio.shield(self._stopping)

    async def wait_until_gone(self) -> None:
        await self.stop()

    def kill(self) -> None:
        if self._stop_command:
            self._stop_command.errand.begin()
        if self._group:
            self._group.kill()
        self._send(signal.SIGKILL)

    # Errors, counts and readings

    def diagnose(self, error: ModelError) -> Diagnosis:
        diagnosis = known_diagnosis(error) or diagnose_provider(error)  # the program may well be a fork of llama.cpp
        # A program has no other API key to try, so an error that blames the key only marks the target as unsuited.
        return Diagnosis.UNSUITED if BLAME[diagnosis].party is Party.KEY else diagnosis

    def why_broken(self, error: ModelError, request: Body) -> str | None:
        return None

    async def count_prompt(self, demand: Demand) -> TokenCount | None:
        return None

    async def continuation_of(self, call: Call, sent: Sent) -> Continuation:
        raise CannotContinue("a command server cannot continue an answer")

    async def check_can_be_put_aside(self, call: Call, sent: Sent) -> None:
        await self.continuation_of(call, sent)

    async def read_progress(self) -> list[AnswerProgress]:
        return []

    async def busy_slots(self) -> int | None:
        return None

    async def read_props(self) -> Json | None:
        return None

    async def read_slots(self) -> list[Json]:
        raise LlamasupError("a command server has no slots to show")

    async def read_metrics(self) -> bytes | None:
        try:
            timeout = aiohttp.ClientTimeout(total=_ASK_SECONDS)
            async with self._http.get(f"{self._url}/metrics", timeout=timeout, raise_for_status=True) as reply:
                return await reply.read()
        except (aiohttp.ClientError, TimeoutError):
            raise LlamasupError("it gives no /metrics") from None

    async def _stop(self) -> None:
        """Ends the program and all that it started: first with `stop_command` and SIGTERM, and then with SIGKILL.

        A program that has been marked as failed gets no SIGTERM.
        """
        self.thaw()
        is_running = self.process in self._find_processes()
        if self._stop_command:
            status = await self._stop_command.run()
            if status and is_running:
                log.warning("%s: its stop_command ended with status %d", self._program.server_name, status)
        if not self._group:
            return
        if not self._is_condemned:
            await self._group.terminate(self._find_processes(), STOP_SECONDS)
        family = self._find_processes()
        self._group.kill()
        for process in family:  # a process may have left the process group
            process.send(signal.SIGKILL)
        await asyncio.gather(*(process.exits_within(KILL_SECONDS) for process in family))

    def _find_processes(self) -> list[Process]:
        """Returns the program's living processes, and remembers them, so that they can be ended after it crashes."""
        return self._family.find_members() if self._family else []

    def _send(self, number: signal.Signals) -> None:
        """Sends a signal to each of the program's processes.

        The process group is not signalled as a whole, because it includes the warden, a helper that kills the program
        if the daemon dies. The warden must never be frozen.
        """
        for process in self._find_processes():
            process.send(number)

    def _effort(self) -> Effort:
        efforts = [effort_of(pid) for pid in self.pids()]
        return Effort(sum(each.cpu_seconds for each in efforts), sum(each.read_bytes for each in efforts))

    async def _exit(self) -> str:
        assert self._group
        status = await asyncio.shield(self._group.ended)
        return f"it was killed by signal {-status}" if status < 0 else f"it exited with status {status}"

    def _last_words(self) -> str:
        """Returns the last lines that the program wrote while it started, joined into one line.

        The first line that looked like an error is put before them, since it often names the cause.
        """
        lines = list(self._last_lines)
        if self._first_error and self._first_error not in lines:
            lines.insert(0, self._first_error)
        return " | ".join(lines) or "it left no message"

    def _health_check(self) -> PatientCall[int | None]:
        return PatientCall(lambda: self._status_of("GET", self._program.server.health, _HEALTH_SECONDS))

    async def _status_of(self, method: str, path: str, seconds: float = _ASK_SECONDS) -> int | None:
        timeout = aiohttp.ClientTimeout(total=seconds)
        headers = self.headers(is_streamed=False)
        with suppress(aiohttp.ClientError, TimeoutError):
            async with self._http.request(
                method, self._url + path, headers=headers, timeout=timeout, allow_redirects=False
            ) as reply:
                return reply.status
        return None

    def _on_line(self, line: str) -> None:
        """Logs a line of the program's output while it starts. Later lines may quote a prompt, and are dropped."""
        if self._is_serving:
            return
        kept = line[:_KEPT_CHARACTERS]
        self._last_lines.append(kept)
        if not self._first_error and _LIKE_AN_ERROR.search(kept):
            self._first_error = kept
        if _PORT_TAKEN.search(kept):
            self._found_a_port_taken = True
        self._lines_logged += 1
        if self._lines_logged <= LOGGED_LINES:
            log.info("[%s/%s] %s", self._program.server_name, self.spec.name, line)
