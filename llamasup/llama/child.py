"""Runs one model's llama-server process. The router starts it, and from then on we use its pid and port directly."""

import asyncio
import signal
import time
from contextlib import closing, suppress
from itertools import pairwise
from typing import Any

import aiohttp

from llamasup.config.units import show_duration
from llamasup.engine import EngineError
from llamasup.errors import LlamasupError
from llamasup.llama.catalog import Model
from llamasup.llama.router import CONTROL_SECONDS, Router, RouterError
from llamasup.policy.liveness import Sign, StallMeter
from llamasup.policy.shared_cache import CacheSize
from llamasup.system.freezable import Freezable
from llamasup.system.patient_call import PatientCall
from llamasup.system.processes import Process

STOP_SECONDS = 5
KILL_SECONDS = 30  # a process in the GPU driver may take long to die
_ASK_ROUTER_SECONDS = 1
_LAST_LINES_SECONDS = 0.5


class ChildError(LlamasupError):
    """Reports that the model failed to load, or stopped working."""


class LoadKilled(ChildError, EngineError):
    """Reports that a child exited during its load without an error of its own, lost its port, or lost its router.

    Nothing shows that the model is at fault, so another try may work.
    """


class ChildRefusal(LlamasupError):
    """Reports that one of llamasup's own calls to a child failed.

    The message never includes the child's response, which may quote a prompt.
    """

    def __init__(self, text: str, status: int | None = None) -> None:
        super().__init__(text)
        self.status = status


def context_in(props: dict[str, Any]) -> int | None:
    """Returns the context length of one request from a child's /props, or None if `props` does not give it."""
    return int(props.get("default_generation_settings", {}).get("n_ctx", 0)) or None


class Child(Freezable):
    """Controls one llama-server process. Creating it asks the router to start the process."""

    def __init__(self, router: Router, model: Model) -> None:
        super().__init__()
        self.router = router
        self.model = model
        self.url = ""
        self.props: dict[str, Any] = {}
        self.listed: dict[str, Any] = {}  # the entry that the child itself gives in /v1/models
        self.missing_routes: set[str] = set()
        self.in_flight = 0
        self.requests = 0  # how many requests it has been given in all
        self.has_spoken = False  # whether it has sent output since `watch` last looked
        # This says whether the child may still work on a request whose client has left. It is True from the start of a
        # reading of /slots until a reading finds every slot idle, or until `watch` sees the decoding loop answer.
        self.may_hold_abandoned = False
        self.is_condemned = False  # whether it has been marked as failed, and must be killed
        self._spawning = asyncio.create_task(self._spawn())
        router.tenants.add(model.name)
        router.log.on_spawn(model.name, router.ids.get(model.name))

    @property
    def slots(self) -> int:
        return int(self.props.get("total_slots", 1))

    @property
    def context_length(self) -> int | None:
        return context_in(self.props)

    @property
    def shared_cache(self) -> CacheSize | None:
        """Returns the size of the cache that the slots compete for, or None if they do not compete.

        They do not compete if each slot has its own cache, or if the shared cache has room for a full context in every
        slot. The result is also None until the child has loaded.
        """
        context = self.context_length
        if not context or not self.model.shares_context:
            return None
        planned = self.model.context
        tokens = context if planned.is_left_to_fit else max(planned.cache_tokens, context)
        return CacheSize(tokens, context) if tokens < context * self.slots else None

    @property
    def may_sleep(self) -> bool:
        return self.model.options.get("sleep-idle-seconds", "-1") != "-1"  # -1 means never

    @property
    def is_well(self) -> bool:
        """Tells whether the child has loaded, still runs, and has not been marked as failed."""
        return bool(self.props and self.process and not self.process.exited.is_set() and not self.is_condemned)

    async def wait_until_spawned(self) -> None:
        # If the spawn were cancelled half-way, it would leave a process that we do not know of.
        await asyncio.shield(self._spawning)

    async def _spawn(self) -> None:
        name = self.model.name
        if name not in self.router.ids:
            raise ChildError("the router does not list this preset; rename its section")
        await self.router.load(name)
        deadline = time.monotonic() + CONTROL_SECONDS
        while not await self._find_process_patiently():
            if (await self.router.state_of(name)).get("value") == "unloaded" or time.monotonic() > deadline:
                raise await self._failure_of_load()
            if self.router.log.errors(name):  # the router may list a dead child as "loading" for ever
                deadline = min(deadline, time.monotonic() + 0.2)
            await asyncio.sleep(0.005)

    async def wait_until_loaded(self, load_timeout: float) -> None:
        """Waits until the child serves.

        It raises a ChildError if the child exits, is kept stopped by another program, or needs more than `load_timeout`
        seconds. Time during which we have frozen the child does not count.
        """
        assert self.process
        stall_timeout = self.router.catalog.server.stall_timeout
        started = self._clock()
        last_seen_running = started
        while True:
            props = None if self.frozen.is_running else await self.get("/props")
            if props:
                break
            elapsed = self._clock() - started
            if await self.process.exits_within(min(max(elapsed / 50, 0.005), 0.25)):
                raise await self._failure_of_load()
            if self.frozen.is_running or not self.process.is_stopped():
                last_seen_running = self._clock()
            elif self._clock() - last_seen_running > stall_timeout:
                raise ChildError(f"another program has kept it stopped for over {show_duration(stall_timeout)}")
            if elapsed > load_timeout:
                raise ChildError(f"still loading after {show_duration(load_timeout)}; raise load_timeout if need be")
        models = await self.get("/v1/models") or {}
        self.listed = next(iter(models.get("data", ())), {})
        self.props = props
        self.router.log.on_loaded(self.model.name)

    async def watch(self, stall_timeout: float) -> str:
        """Waits until the child is dead or stalled, and returns a sentence that says what happened.

        A child that is idle or frozen never counts as stalled. But a child is not idle while it may still be working on
        a request whose client has left. Such a request takes room in the cache, and other requests may be waiting for
        that room.
        """
        assert self.process
        meter = StallMeter(stall_timeout)
        effort = self.process.effort()
        # This route answers only when the decoding loop runs, so it shows a stall. /health does not wait for that loop,
        # and since llama.cpp 1.0 neither does /slots.
        # During a long prompt, the decoding loop answers only between two batches. A call that was closed and made
        # again could miss that moment many times in a row.
        with closing(PatientCall(lambda: self.get("/lora-adapters", None))) as decoding_loop:
            while not await self.process.exits_within(meter.period):
                has_spoken = self.has_spoken
                self.has_spoken = False
                is_idle = not (self.in_flight or self.may_hold_abandoned)
                if has_spoken or is_idle or self.frozen.is_running:
                    decoding_loop.close()
                    meter.on_sign(Sign.ALIVE, self._clock())
                    continue
                answered = await decoding_loop.answer_within(meter.period) is not None
                if answered:
                    self.may_hold_abandoned = False
                before = effort
                effort = self.process.effort()
                if answered or self.has_spoken or self.frozen.is_running:
                    sign = Sign.ALIVE
                elif self.process.is_stopped():
                    sign = Sign.STOPPED
                else:
                    sign = Sign.WORKING if effort.is_beyond(before) else Sign.STILL
                if meter.on_sign(sign, self._clock()):
                    return f"it was alive, but made no progress for {show_duration(meter.silent_for)}"
        return await self.cause_of_death()

    async def cause_of_death(self) -> str:
        if self.router.group.leader.exited.is_set():
            return "its router died"
        await self._exit_message()
        return f"its process died: {self.router.log.errors(self.model.name) or 'killed, perhaps for lack of memory'}"

    def on_output(self) -> None:
        """Notes that the child has sent part of an answer, which shows that it is alive."""
        self.has_spoken = True

    async def get(self, path: str, seconds: float | None = 2) -> Any:
        """Returns the JSON that the child serves at this path, or None if the call fails."""
        timeout = aiohttp.ClientTimeout(total=seconds)
        with suppress(aiohttp.ClientError, TimeoutError, ValueError):
            async with self.router.http.get(self.url + path, headers=self.router.auth, timeout=timeout) as reply:
                return await reply.json(content_type=None) if reply.status == 200 else None
        return None

    async def post(self, path: str, body: bytes | None = None) -> Any:
        return await self.call("POST", path, body)

    async def call(self, method: str, path: str, body: bytes | None = None) -> Any:
        """Returns the JSON of the answer, or raises ChildRefusal. The caller sets the deadline."""
        headers = self.router.auth | {"Content-Type": "application/json", "Connection": "close"}
        try:
            async with self.router.http.request(method, self.url + path, data=body, headers=headers) as reply:
                if reply.status != 200:
                    raise ChildRefusal(f"llama.cpp answered {path} with {reply.status}", reply.status)
                return await reply.json(content_type=None)
        except (aiohttp.ClientError, ValueError) as error:
            raise ChildRefusal(f"llama.cpp did not answer {path} ({type(error).__name__})") from None

    async def is_asleep(self) -> bool:
        """Tells whether the child has gone to sleep after `sleep-idle-seconds`.

        A sleeping child has no slots, and asking for its slots would load its model again.
        """
        return self.may_sleep and bool((await self.get("/props") or {}).get("is_sleeping"))

    async def is_asleep_or_waking(self) -> bool:
        """Tells whether a child that has loaded is asleep, or is loading its model again after a sleep.

        It asks the router, because a child of llama.cpp 1.0 does not answer /props while it wakes.
        """
        if not self.may_sleep:
            return False
        with suppress(RouterError, TimeoutError):
            async with asyncio.timeout(_ASK_ROUTER_SECONDS):
                return (await self.router.state_of(self.model.name)).get("value") in ("sleeping", "loading")
        return False

    async def stop(self) -> None:
        """Ends the process, even while it spawns or loads.

        If the child cannot be unloaded cleanly, it is killed and its router is retired.
        """
        await asyncio.gather(self._spawning, return_exceptions=True)
        self.thaw()
        process = self.process or await self._find_process_patiently()
        is_clean = self.is_well and await self._unload()
        if not is_clean:
            self.router.retire()
            if process:
                process.send(signal.SIGKILL)
                await process.exits_within(KILL_SECONDS)
        self.router.vacate(self.model.name)

    async def _unload(self) -> bool:
        """Asks the router to unload the model, and tells whether that ended cleanly and in time."""
        assert self.process
        try:
            async with asyncio.timeout(STOP_SECONDS):
                await self.router.unload(self.model.name)
                await self.process.exited.wait()
        except (RouterError, TimeoutError):
            return False
        return True

    async def _find_process_patiently(self) -> Process | None:
        """Returns the child's process, or None if it is not found.

        It retries while the system lacks a resource such as file descriptors. After `KILL_SECONDS` of that, it kills
        the router and all its children.
        """
        deadline = time.monotonic() + KILL_SECONDS
        while time.monotonic() < deadline:
            with suppress(OSError):
                return self._find_process()
            await asyncio.sleep(0.1)
        self.router.group.kill()  # the child cannot be found, so the router is killed with all its children
        return None

    def _find_process(self) -> Process | None:
        """Returns the child's process among the router's descendants, or None. It also sets `process` and `url`."""
        for pid, command in self.router.group.leader.children().items():
            flags = dict(pairwise(command))
            if "--port" in flags and flags.get("--alias", "") == self.router.ids.get(self.model.name):
                with suppress(ProcessLookupError):
                    self.process = Process(pid)
                    self.url = f"http://127.0.0.1:{flags['--port']}"
        return self.process

    async def _failure_of_load(self) -> ChildError:
        last_words = await self._exit_message()
        if self.router.group.leader.exited.is_set():
            return LoadKilled("its router died")
        if self.router.log.found_its_port_taken(self.model.name):
            return LoadKilled(last_words)
        if self.router.log.errors(self.model.name):
            return ChildError(last_words)
        return LoadKilled(
            f"it ended with no error, as when it is killed for lack of memory. It last said: {last_words}"
        )

    async def _exit_message(self) -> str:
        """Returns the errors that the process logged before it exited, or else its last lines."""
        name = self.model.name
        await asyncio.sleep(0.05)  # its last lines reach us through the router, a moment after the exit
        if not self.router.log.errors(name) and not self.router.group.leader.exited.is_set():
            # On a busy machine the lines come later, and a child that had an error would seem to have been killed.
            await self.router.log.wait_for_the_end(name, _LAST_LINES_SECONDS)
        return self.router.log.last_words(name)
