"""Lends this host's GPUs to something else, and takes them back. A loan is stored, so that a restart keeps it."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Literal, Protocol

import msgspec

from llamasup.errors import Code, LlamasupError, Refusal
from llamasup.history.history import Became, History, Topic
from llamasup.policy.loans import GRACE_SECONDS, MAX_BORROWERS, Loan
from llamasup.policy.reason import Reason
from llamasup.protocol.views.status import LoanView
from llamasup.system.tasks import ChangeSignal
from llamasup.system.versioned import read_typed, write_versioned

log = logging.getLogger(__name__)

VERSION = 1
# How often the wall clock is checked for the end of a loan, since the monotonic clock stops while the machine sleeps.
_LOOK_SECONDS = 5


class LendableServer(Protocol):
    """Defines what the lender needs from one GPU server."""

    async def prepare(self) -> None:
        """Measures and remembers how much memory should be free once the server's models are unloaded.

        It is called just before a loan begins. `wait_until_vacated` later waits for that much to be free.
        """

    def loaded(self) -> list[str]: ...

    def on_loan(self, reason: Reason | None, was_loaded: list[str]) -> None:
        """Starts to unload the server's models for a loan, or puts the server back into service if `reason` is None.

        `was_loaded` names the models that come back when the loan ends.
        """

    async def wait_until_vacated(self) -> bool:
        """Waits until the server has no process left, and tells whether the driver has released its memory."""


class _Stored(msgspec.Struct):
    until: float | Literal["reclaim"] = 0
    borrowers: dict[str, str] = {}
    was_loaded: tuple[str, ...] = ()


class Lender:
    def __init__(self, state_dir: Path, history: History, changes: ChangeSignal) -> None:
        self._path = state_dir / "loan.json"
        stored = read_typed(self._path, VERSION, _Stored)
        loan = Loan(inf if stored.until == "reclaim" else stored.until, stored.borrowers, stored.was_loaded)
        self._loan = loan if loan.is_on(time.time()) else None
        self._lapses_at: dict[str, float] = {}  # when each borrower's part ends unless renewed, on the monotonic clock
        self._servers: list[LendableServer] = []
        self._history = history
        self._changes = changes
        self._changing = asyncio.Lock()
        self._terms_changed = ChangeSignal()

    def join(self, server: LendableServer) -> None:
        self._servers.append(server)
        if self._loan:
            server.on_loan(self.why(), [])

    def leave(self, server: LendableServer) -> None:
        if server in self._servers:
            self._servers.remove(server)

    def why(self) -> Reason | None:
        return self._loan.why(time.time()) if self._loan else None

    def view(self) -> LoanView:
        reason = self.why()
        if not (self._loan and reason):
            return LoanView(lent=False)
        seconds_left = None if reason.seconds_left is None else round(reason.seconds_left, 1)
        programs = list(self._loan.borrowers.values())
        return LoanView(lent=True, reason=reason.text, seconds_left=seconds_left, commands=programs)

    async def lend(self, until: float, program: str | None = None) -> LoanView:
        """Lends the GPUs until the Unix time `until`, or if `program` is given, for as long as that command runs.

        It returns once none of our processes is left on the cards.
        """
        if not self._servers:
            raise Refusal(Code.BAD_REQUEST, "This host has no GPU server, so it has nothing to lend.")
        borrower = secrets.token_hex(8)

        def with_terms(loan: Loan) -> Loan:
            if program is None:
                return replace(loan, until=until)
            if len(loan.borrowers) >= MAX_BORROWERS:
                raise Refusal(Code.QUEUE_FULL, f"The GPU is lent to {MAX_BORROWERS} commands, which is the limit.")
            return replace(loan, borrowers={**loan.borrowers, borrower: program})

        self._lapses_at[borrower] = inf  # the borrower cannot renew until this call has returned
        lapses_in = 0  # if the client disconnects during the wait below, its part ends at once
        try:
            await self._change(with_terms)
            released = await asyncio.gather(*(server.wait_until_vacated() for server in self._servers))
            lapses_in = GRACE_SECONDS if program else 0
        finally:
            self._lapses_at[borrower] = time.monotonic() + lapses_in
            self._terms_changed.notify()
        view = self.view()
        view.borrower = borrower if self._loan and borrower in self._loan.borrowers else None
        view.memory_is_free = view.lent and all(released)
        return view

    def renew(self, borrower: str) -> None:
        if not self._loan or borrower not in self._loan.borrowers:
            raise Refusal(Code.NOT_FOUND, "That loan has ended.")
        self._lapses_at[borrower] = time.monotonic() + GRACE_SECONDS

    async def reclaim(self, borrower: str | None = None) -> None:
        """Ends one borrower's part of the loan, or the whole loan if `borrower` is None."""
        await self._change(lambda loan: _without(loan, {borrower}) if borrower else Loan(was_loaded=loan.was_loaded))

    async def keep_watching(self) -> None:
        """Runs for ever, and ends a timed loan when its time is up, and a command's loan when it is not renewed."""
        for borrower in self._loan.borrowers if self._loan else ():
            self._lapses_at.setdefault(borrower, time.monotonic() + GRACE_SECONDS)
        while True:
            now = time.monotonic()
            lapsed = {borrower for borrower, moment in self._lapses_at.items() if moment <= now}
            if lapsed or (self._loan and not self._loan.is_on(time.time())):
                await self._end(lapsed)
                continue
            seconds_left = self._loan.seconds_left(time.time()) if self._loan else None
            look_at = inf if seconds_left is None else now + min(seconds_left, _LOOK_SECONDS)
            await self._terms_changed.wait(min([look_at, *self._lapses_at.values()]))

    async def _end(self, lapsed: set[str]) -> None:
        await self._change(lambda loan: _without(loan, lapsed))
        for borrower in lapsed:
            self._lapses_at.pop(borrower, None)

    async def _change(self, change: Callable[[Loan], Loan]) -> None:
        await asyncio.shield(self._apply(change))  # a client's disconnect must not stop the change half-way

    async def _apply(self, change: Callable[[Loan], Loan]) -> None:
        async with self._changing:
            before = self._loan or Loan(was_loaded=tuple(name for each in self._servers for name in each.loaded()))
            loan = change(before)
            is_on = loan.is_on(time.time())
            if (self._loan and is_on and loan == before) or not (self._loan or is_on):
                return
            await self._store(loan if is_on else Loan(), is_new=not self._loan)
            if not self._loan:
                await asyncio.gather(*(server.prepare() for server in self._servers))
            self._loan = loan if is_on else None
            reason = self.why()
            self._history.record(Topic.LOAN, "gpu", Became.ON if is_on else Became.OFF, str(reason or "it is back"))
            for server in self._servers:
                server.on_loan(reason, list(loan.was_loaded))
            self._terms_changed.notify()
            self._changes.notify()

    async def _store(self, loan: Loan, *, is_new: bool) -> None:
        """Stores the loan. If that fails, a new loan is refused, but a change to an existing one still takes effect."""
        stored = _Stored("reclaim" if loan.until == inf else loan.until, dict(loan.borrowers), loan.was_loaded)
        try:
            await asyncio.to_thread(write_versioned, self._path, VERSION, msgspec.to_builtins(stored))
        except LlamasupError as error:
            if is_new:
                raise
            log.warning("%s; a restart would bring back the loan as it was", error)


def _without(loan: Loan, borrowers: set[str]) -> Loan:
    return replace(loan, borrowers={key: name for key, name in loan.borrowers.items() if key not in borrowers})
