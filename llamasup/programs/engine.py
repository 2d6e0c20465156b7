"""Implements `Engine` for a `command` server. The only process that it runs is that of the server's one model."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace
from math import inf
from pathlib import Path
from weakref import WeakSet

import aiohttp

from llamasup.config.target import Target
from llamasup.engine import EngineError
from llamasup.engine.models import ModelSet, ModelSpec
from llamasup.errors import Code, Refusal
from llamasup.programs.instance import ProgramInstance
from llamasup.programs.program import Program, why_missing
from llamasup.programs.stopping import stop_leftover
from llamasup.protocol.call import Reply
from llamasup.protocol.json import Json
from llamasup.system.own_thread import in_own_thread
from llamasup.system.tasks import ChangeSignal

LOOK_FOR_DEVICES_SECONDS = 30  # how often the devices are checked again while the server is down


class ProgramEngine:
    build = ""
    build_warning = None

    def __init__(self, program: Program, state_dir: Path, http: aiohttp.ClientSession, *, is_first: bool) -> None:
        """`is_first` is false if this daemon has had an engine for the same server, which may still be finishing."""
        self.program = program
        self.down: str | None = None
        self._state_dir = state_dir
        self._http = http
        self._is_first = is_first
        # There can be several, since an instance of a kept model may finish its requests while its successor runs.
        self._instances: WeakSet[ProgramInstance] = WeakSet()
        self._why_resting: str | None = None
        self._is_settled = False  # whether `down` holds the result of the latest check of the devices
        self._must_look = True
        self._changes = ChangeSignal()

    @property
    def models(self) -> ModelSet:
        return self.program.models

    def adopt(self, program: Program) -> None:
        has_changed = program.server != self.program.server
        self.program = program
        if has_changed or self.down:
            self.restart()

    async def run(self, check_devices: Callable[[], Awaitable[str | None]], on_change: Callable[[], None]) -> None:
        if self._is_first:
            await stop_leftover(self.program, self._state_dir)
        try:
            while True:
                self._must_look = False
                self.down = self._why_resting or await check_devices()
                self._is_settled = not self._must_look
                self._changes.notify()
                on_change()
                look_at = time.monotonic() + LOOK_FOR_DEVICES_SECONDS if self.down else inf
                while not self._must_look and time.monotonic() < look_at:
                    await self._changes.wait(look_at)
        finally:
            await asyncio.gather(*(instance.stop() for instance in self._instances))

    async def wait_until_ready(self) -> None:
        await self.wait_until_at_rest()
        if self.down:
            raise EngineError(self.down)

    def restart(self) -> None:
        self.down = None
        self._must_look = True
        self._is_settled = False
        self._changes.notify()

    def rest(self, why: str | None) -> None:
        if why != self._why_resting:
            self._why_resting = why
            self.restart()

    async def wait_until_at_rest(self) -> None:
        while not self._is_settled:
            await self._changes.wait()

    async def look_at_files(self, names: Collection[str]) -> None:
        before = self.program
        if before.server.model in names:
            unavailable = await in_own_thread(lambda: why_missing(before.server, before.env))
            if self.program is before and unavailable != before.unavailable:
                self.program = replace(before, unavailable=unavailable)

    async def start(self, model: str) -> ProgramInstance:
        await self.wait_until_ready()
        if model not in self.models.available:
            raise Refusal(Code.MODEL_NOT_FOUND, f"{Target(self.program.server_name, model)} was taken out by a reload.")
        instance = ProgramInstance(self.program, self._http, self._state_dir)
        self._instances.add(instance)
        return instance

    def context_length(self, model: ModelSpec) -> int | None:
        return model.context_length

    def listing(self, model: ModelSpec) -> Json:
        return {}

    def props(self, model: ModelSpec | None) -> Json:
        return {}

    async def page(self, path: str) -> Reply:
        raise Refusal(Code.NOT_FOUND, f"{self.program.server_name} is a command server, and has no page here.")
