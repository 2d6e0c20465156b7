"""Carries one server's conversations from each child to the next child of the same model.

Nothing here fails a load, an unload or a request: the worst that can happen is that a prompt is computed again.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from llamasup.config.units import show_duration, show_size
from llamasup.errors import LlamasupError
from llamasup.history.history import History
from llamasup.llama.build import Build
from llamasup.llama.catalog import Model, identity_now
from llamasup.llama.child import Child
from llamasup.llama.saver import Saved, Saver
from llamasup.llama.slots import Slots, holds_one_window, keeps_only_a_window, why_unsupported
from llamasup.policy.reason import Reason
from llamasup.policy.warm import RESTORE_FAILED, SAVE_FAILED, Ledger, Turn, with_turn
from llamasup.protocol.call import Call
from llamasup.protocol.conversation import conversation_of, turn_of
from llamasup.supervisor._guard import Guard
from llamasup.supervisor._restorer import Restorer
from llamasup.supervisor.saved_slots import Snapshot, Store
from llamasup.system.big_files import checksum
from llamasup.system.tasks import Tasks

_MOST_ASKED_FOR = 16


@dataclass
class Stay:
    """What is known of one child's cache."""

    identity: str = ""
    restored: list[Snapshot] = field(default_factory=list)
    awaited: dict[str, Snapshot] = field(default_factory=dict)  # by conversation, until it goes on
    turns: list[Turn] = field(default_factory=list)
    saving: asyncio.Task[None] | None = None


class Warmth:
    def __init__(self, guard: Guard, store: Store, history: History) -> None:
        self._guard, self._store, self._history = guard, store, history
        self._stays: dict[Child, Stay] = {}
        self._ledgers: defaultdict[tuple[str, str], Ledger] = defaultdict(Ledger)
        self._fits_swa_full: dict[str, bool] = {}  # by fingerprint
        self._asked_for: defaultdict[str, set[str]] = defaultdict(set)  # by model: conversations that wait for its load
        self._filing: dict[str, asyncio.Task[None]] = {}  # by model
        self._build_without_media: Build | None = None  # one that has refused to save a model with a projector
        self._tasks = Tasks()

    def ledger(self, model: Model) -> Ledger:
        return self._ledgers[model.name, model.fingerprint]

    def snapshots(self, model: Model) -> list[Snapshot]:
        return self._store.of(self._target(model))

    def why_not(self, model: Model) -> Reason | None:
        """Why this model's conversations are not saved."""
        if not self._store.settings.enabled:
            return Reason("disabled", "warm_return.enabled is false")
        build = self._guard.catalog.build
        saves_media = build is not self._build_without_media
        if text := self._store.trouble or why_unsupported(model, build, saves_media=saves_media):
            return Reason("unsupported", text)
        return self.ledger(model).why_not(time.monotonic())

    def advice(self, model: Model) -> str | None:
        """Only once the model has lost a conversation for want of it, since it takes memory."""
        is_worth_it = self._fits_swa_full.get(model.fingerprint)
        return "swa-full = true in its preset would fit, and bring more conversations back" if is_worth_it else None

    def on_reload(self) -> None:
        current = self._guard.catalog.fingerprints.items()
        self._fits_swa_full.clear()
        for key in self._ledgers.keys() - current:
            del self._ledgers[key]

    @asynccontextmanager
    async def restoring(self, child: Child) -> AsyncIterator[None]:
        """Checks the files while the block loads the model, and then restores them."""
        stay = self._stays[child] = Stay()
        restorer = Restorer(child, self._store, self.ledger(child.model))
        checking = self._tasks.start(self._check(child.model, stay, restorer))
        try:
            yield
            if child.model.takes_media:
                await child.within(self._store.settings.timeout, self._ask_about_media(child))
            await self._restore(child, stay, restorer)
        finally:
            checking.cancel()
            self._asked_for.pop(child.model.name, None)

    def on_request_waits(self, model: Model, call: Call) -> None:
        """Where not all conversations fit, those that the model is loaded for go first."""
        asked_for, settings = self._asked_for[model.name], self._store.settings
        could_be_saved = settings.enabled and len(call.body.raw) > settings.min_tokens
        if could_be_saved and len(asked_for) < _MOST_ASKED_FOR and (conversation := conversation_of(call)):
            asked_for.add(conversation)

    def on_request_ended(self, child: Child, call: Call) -> None:
        settings, usage = self._store.settings, call.trace.usage
        if not (settings.enabled and (turn := turn_of(call, settings.min_tokens)) and (stay := self._stays.get(child))):
            return
        stay.turns = with_turn(stay.turns, turn, child.slots)
        model, awaited = child.model, stay.awaited.pop(turn.conversation, None)
        if not usage:
            return
        ledger = self.ledger(model)
        ledger.on_prompt(usage.input - usage.cached, usage.prompt_tokens_per_second)
        if awaited and not ledger.on_return(awaited.tokens, usage.input, usage.cached, time.monotonic()):
            self._discard(model, [awaited])
            self._consider_swa_full(model)

    async def save(self, child: Child, *, may_compute: bool = True) -> None:
        """Returns once the child may be stopped. A second caller waits for the same save."""
        if not (stay := self._stays.get(child)):
            return
        if not stay.saving and child.is_well and stay.turns and stay.identity and self._is_wanted(child.model):
            child.thaw()
            stay.saving = self._tasks.start(self._save(child, stay, may_compute))
        elif not stay.saving and not child.is_well:
            self._discard(child.model, stay.restored)  # they may be what killed it
        if stay.saving:
            await asyncio.wait([stay.saving])
        self._stays.pop(child, None)

    async def close(self) -> None:
        """What is not in the index in time is deleted at the next start."""
        if self._filing:
            await asyncio.wait(self._filing.values(), timeout=self._store.settings.timeout)
        await self._tasks.cancel()

    async def _ask_about_media(self, child: Child) -> None:
        if not await Slots(child).can_be_saved():
            self._build_without_media = child.router.catalog.build

    def _is_wanted(self, model: Model) -> bool:
        return self._guard.catalog.fingerprints.get(model.name) == model.fingerprint and not self.why_not(model)

    async def _check(self, model: Model, stay: Stay, restorer: Restorer) -> None:
        stay.identity = await asyncio.to_thread(identity_now, model, self._guard.catalog.build)
        if filing := self._filing.get(model.name):
            await asyncio.wait([filing])
        asked_for = self._asked_for[model.name]
        snapshots = sorted(self.snapshots(model), key=lambda snapshot: snapshot.conversation not in asked_for)
        await restorer.check(snapshots, stay.identity)

    async def _restore(self, child: Child, stay: Stay, restorer: Restorer) -> None:
        model, started, seconds = child.model, time.monotonic(), self._store.settings.timeout
        is_done = await child.within(seconds, restorer.restore())
        stay.restored, stay.awaited = restorer.restored, {s.conversation: s for s in restorer.restored}
        for why in restorer.rejected.values():
            self._record(model, "discarded", f"could not restore a conversation: {why}")
        self._discard(model, list(restorer.rejected))
        if holds_one_window(model) and len(self.snapshots(model)) > 1:
            self._consider_swa_full(model)
        if not is_done:  # and the next load would fare no better
            text = f"restoring was given up after {show_duration(seconds)} (warm_return.timeout)"
            self._record(model, "failed", text, logging.WARNING)
            self.ledger(model).on_loss(Reason(RESTORE_FAILED, text), time.monotonic())
            self._discard(model, self.snapshots(model))
        elif tokens := [snapshot.tokens for snapshot in stay.restored]:
            self._record(model, "restored", f"restored {_show(tokens)} in {show_duration(time.monotonic() - started)}")

    async def _save(self, child: Child, stay: Stay, may_compute: bool) -> None:
        model, started, trouble = child.model, time.monotonic(), None
        saver = Saver(child, self._store, self.ledger(model), {s.conversation: s.tokens for s in stay.restored})
        try:
            await saver.run(stay.turns, self._store.settings.timeout, may_compute=may_compute)
        except TimeoutError:
            took, limit = show_duration(time.monotonic() - started), show_duration(self._store.settings.timeout)
            trouble = f"saving was given up after {took}; warm_return.timeout is {limit}"
            child.is_condemned = True  # it is still at work, and a gentle unload would wait for that
        except (LlamasupError, OSError) as error:
            trouble = f"saving failed: {error}"
        finally:
            self._file(model, self._add(child, stay, saver))
        self._account(model, list(saver.saved.values()), time.monotonic() - started, trouble)

    def _account(self, model: Model, saved: list[Saved], seconds: float, trouble: str | None) -> None:
        ledger, tokens, size = self.ledger(model), [each.tokens for each in saved], sum(each.bytes for each in saved)
        if trouble:
            self._record(model, "failed", trouble, logging.WARNING)
        if saved:
            ledger.on_saved(sum(tokens), size, seconds, time.monotonic())
            self._record(model, "saved", f"saved {_show(tokens)} in {show_duration(seconds)}: {show_size(size)}")
        elif trouble:
            ledger.on_loss(Reason(SAVE_FAILED, trouble), time.monotonic())

    async def _add(self, child: Child, stay: Stay, saver: Saver) -> None:
        target, snapshots = self._target(child.model), []
        with suppress(OSError):
            await asyncio.to_thread(saver.delete_the_rest)
        for name in (turn.conversation for turn in stay.turns if turn.conversation in saver.saved):
            saved = saver.saved[name]
            with suppress(OSError):
                facts = saved.tokens, saved.bytes, await checksum(saved.path), time.time()
                snapshots.append(Snapshot(saved.path.name, target, stay.identity, name, *facts))
        await self._store.add(target, snapshots, child.slots)

    def _discard(self, model: Model, snapshots: list[Snapshot]) -> None:
        if snapshots:
            self._file(model, self._store.discard(snapshots))

    def _file(self, model: Model, work: Coroutine[Any, Any, None]) -> None:
        """Changes to the store are made beside the swap. Only this model's next load waits for them."""
        earlier = self._filing.get(model.name)

        async def in_order() -> None:
            if earlier:
                await asyncio.wait([earlier])
            await work

        self._filing[model.name] = self._tasks.start(in_order())

    def _consider_swa_full(self, model: Model) -> None:
        async def ask_the_guard() -> None:
            with suppress(OSError):
                fits = await asyncio.to_thread(self._guard.would_fit, model, {"swa-full": "true"})
                self._fits_swa_full[model.fingerprint] = fits

        # The files of llama.cpp 1.0 hold only the last window even with swa-full, so there it would gain nothing.
        could_gain = keeps_only_a_window(model) and not self.ledger(model).files_hold_checkpoints
        if could_gain and model.fingerprint not in self._fits_swa_full:
            self._fits_swa_full[model.fingerprint] = False
            self._tasks.start(ask_the_guard())

    def _target(self, model: Model) -> str:
        return f"{self._guard.catalog.server_name}/{model.name}"

    def _record(self, model: Model, state: str, text: str, level: int = logging.INFO) -> None:
        self._history.record("warm", self._target(model), state, text, level)


def _show(tokens: list[int]) -> str:
    return f"{len(tokens)} conversation{'s' * (len(tokens) != 1)} of {sum(tokens)} tokens"
