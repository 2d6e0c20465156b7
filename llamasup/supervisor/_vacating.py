"""Frees one GPU server's cards for a loan, and puts the server back into service when the loan ends."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from llamasup.config.target import Target
from llamasup.engine import Engine
from llamasup.policy.reason import Reason
from llamasup.policy.swap_state import Phase, Server
from llamasup.supervisor._claims import Claims
from llamasup.supervisor._guard import Guard
from llamasup.supervisor.host import OwnHost
from llamasup.supervisor.schedule import target_of
from llamasup.system.tasks import Tasks

_RESTING = "its GPU is lent"


class Vacating:
    def __init__(
        self, server: Server, engine: Engine, guard: Guard, claims: Claims, host: OwnHost, tasks: Tasks
    ) -> None:
        self.drain_seconds = 0.0
        self._server = server
        self._engine = engine
        self._guard = guard
        self._claims = claims
        self._schedule = host.schedule
        self._changes = host.changes
        self._lender = host.lender
        self._tasks = tasks
        self._level_bytes = 0
        self._vacating: asyncio.Task[None] | None = None
        self._is_released = False
        self._is_stopping = False
        self._has_stopped = asyncio.Event()

    @contextmanager
    def stopping(self) -> Iterator[None]:
        """Wraps the server's stop. A loan then leaves the server's processes to that stop, and waits for its end."""
        self._is_stopping = True
        try:
            yield
        finally:
            self._lender.leave(self)
            self._has_stopped.set()

    async def prepare(self) -> None:
        self._level_bytes = await self._guard.level_once_released()

    def loaded(self) -> list[str]:
        """Returns the server's models that are to be loaded again after a loan that begins now.

        These are the models that are loading or loaded, and those that are still to be loaded again after the previous
        loan.
        """
        scheduler = self._schedule.scheduler
        residents = scheduler.residents_of(self._server)
        present = [resident.model for resident in residents if resident.phase is not Phase.UNLOADING]
        expected = [model for model in self._server.comes_back if scheduler.seat_of(model).server is self._server]
        return [str(target_of(key)) for key in dict.fromkeys([*present, *expected])]

    def on_loan(self, reason: Reason | None, was_loaded: list[str]) -> None:
        if self._is_stopping:
            return
        scheduler = self._schedule.scheduler
        if reason and not self._vacating:
            # Rest the engine at once, so that a daemon that starts during a loan never touches the card.
            if not scheduler.residents_of(self._server):
                self._engine.rest(_RESTING)
            self._is_released = False  # it stays so if vacating fails
            self._vacating = self._tasks.start(self._vacate(reason))
        if not reason and self._vacating:
            self._vacating.cancel()
            self._vacating = None
            self._level_bytes = 0
            self._engine.rest(None)
            self._server.comes_back = [self._schedule.key_of(Target.parse(target)) for target in was_loaded]
        self._schedule.send(scheduler.on_closed, self._server, reason, time.monotonic())

    async def wait_until_vacated(self) -> bool:
        if self._vacating:
            await asyncio.wait([self._vacating])
        if self._is_stopping:
            await self._has_stopped.wait()
            return await self._guard.wait_until_released(self._level_bytes)
        return self._is_released or not self._vacating

    async def _vacate(self, reason: Reason) -> None:
        deadline = time.monotonic() + self.drain_seconds
        while len(self._claims) and time.monotonic() < deadline:
            await self._changes.wait(deadline)
        reason = self._lender.why() or reason  # less time is left by now, and the terms may have changed
        self._claims.end_all(reason.as_refusal())
        while self._schedule.scheduler.residents_of(self._server):
            await self._changes.wait()
        self._engine.rest(_RESTING)
        await self._engine.wait_until_at_rest()
        self._is_released = await self._guard.wait_until_released(self._level_bytes)
