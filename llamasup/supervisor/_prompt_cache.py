"""Carries one server's conversations from each instance of a model to the next.

Nothing here fails a load, an unload or a request: the worst that can happen is that a prompt is computed again.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from llamasup.config.target import Target
from llamasup.config.units import show_duration, show_size
from llamasup.engine import Advice, Instance, ModelSet, ModelSpec, SavedSlot, SlotFiles, SlotSaver
from llamasup.errors import LlamasupError
from llamasup.history.history import Became, History, Topic
from llamasup.history.trace import Trace
from llamasup.policy.reason import Reason, Why
from llamasup.policy.warm import RESTORE_FAILED, SAVE_FAILED, Ledger, Turn, with_turn
from llamasup.protocol.body import BYTES_PER_TOKEN
from llamasup.protocol.call import Call
from llamasup.protocol.conversation import conversation_of
from llamasup.protocol.views.status import WarmView
from llamasup.supervisor._restorer import Restorer
from llamasup.supervisor.saved_slots import Snapshot, Store
from llamasup.system.big_files import checksum
from llamasup.system.tasks import Tasks

_MOST_ASKED_FOR = 16


@dataclass
class _InstanceCache:
    """Holds what is known of one instance's cache."""

    slot_files: SlotFiles
    identity: str = ""  # of its weights and settings, once that is known
    restored: list[Snapshot] = field(default_factory=list)
    awaited: dict[str, Snapshot] = field(default_factory=dict)  # by conversation, until its next turn comes
    turns: list[Turn] = field(default_factory=list)
    saving: asyncio.Task[None] | None = None


class PromptCache:
    def __init__(
        self, models: ModelSet, store: Store, history: History, would_fit: Callable[[ModelSpec], Awaitable[bool]]
    ) -> None:
        self._models = models
        self._store = store
        self._history = history
        self._would_fit = would_fit
        self._caches: dict[Instance, _InstanceCache] = {}
        self._ledgers: defaultdict[tuple[str, str], Ledger] = defaultdict(Ledger)  # by name and fingerprint
        self._advice: dict[str, str | None] = {}  # by fingerprint
        self._asked_for: defaultdict[str, set[str]] = defaultdict(set)  # by model: conversations that wait for its load
        self._store_writes: dict[str, asyncio.Task[None]] = {}  # the last of each model
        self._tasks = Tasks()

    def adopt(self, models: ModelSet) -> None:
        self._models = models
        self._advice.clear()
        for key in self._ledgers.keys() - models.fingerprints.items():
            del self._ledgers[key]

    async def close(self) -> None:
        """Gives the store a moment to take the last saves. What its index lacks is deleted at the next start."""
        if self._store_writes:
            await asyncio.wait(self._store_writes.values(), timeout=self._store.settings.timeout)
        await self._tasks.cancel()

    def view(self, model: ModelSpec) -> WarmView:
        snapshots = self._snapshots(model)
        ledger = self._ledger(model)
        why_not = self._why_not_saved(model)
        return WarmView(
            saving=not why_not,
            code=why_not.code if why_not else None,
            reason=why_not.text if why_not else None,
            advice=self._advice.get(model.fingerprint),
            cache=model.cache_kind,
            conversations=len(snapshots),
            tokens=sum(snapshot.tokens for snapshot in snapshots),
            bytes=sum(snapshot.bytes for snapshot in snapshots),
            hits=ledger.hits,
            misses=ledger.misses,
            reused_tokens=ledger.reused_tokens,
        )

    def notes(self, model: ModelSpec, *, is_running: bool) -> list[str]:
        """Returns what status should point out. That a model cannot be saved matters only once it has run."""
        notes = []
        why_not = self._why_not_saved(model)
        if why_not and why_not.code is not Why.DISABLED and (is_running or self._ledger(model).last_loss):
            notes.append(f"no warm return: {why_not}")
        advice = self._advice.get(model.fingerprint)
        if advice:
            notes.append(advice)
        return notes

    @asynccontextmanager
    async def restoring(self, instance: Instance) -> AsyncIterator[None]:
        """Checks the files while the block loads the model, and then restores them."""
        model = instance.spec
        slot_files = instance.slot_files
        if not slot_files:
            yield
            return
        cache = _InstanceCache(slot_files)
        self._caches[instance] = cache
        restorer = Restorer(slot_files, self._store, self._ledger(model))
        checking = self._tasks.start(self._check(model, cache, restorer))
        try:
            yield
            await instance.within(self._store.settings.timeout, slot_files.check_support())
            await self._restore(instance, cache, restorer)
        finally:
            checking.cancel()
            self._asked_for.pop(model.name, None)

    def on_request_waits_for_load(self, model: str, call: Call) -> None:
        """Notes the request's conversation, so that it is restored first if not all of them fit."""
        asked_for = self._asked_for[model]
        settings = self._store.settings
        could_be_saved = settings.enabled and len(call.body.raw) > settings.min_tokens
        if could_be_saved and len(asked_for) < _MOST_ASKED_FOR:
            conversation = _name_of_conversation(call)
            if conversation:
                asked_for.add(conversation)

    def on_request_ended(self, instance: Instance, call: Call, trace: Trace) -> None:
        """Remembers the request as its conversation's latest turn, and counts what it gained by a restore."""
        cache = self._caches.get(instance)
        settings = self._store.settings
        turn = _turn_of(call, trace, settings.min_tokens) if settings.enabled else None
        if not (cache and turn):
            return
        cache.turns = with_turn(cache.turns, turn, instance.slots)
        awaited = cache.awaited.pop(turn.conversation, None)
        usage = trace.usage
        if not usage:
            return
        model = instance.spec
        ledger = self._ledger(model)
        ledger.on_prompt(usage.input - usage.cached, usage.prompt_tokens_per_second)
        if awaited and not ledger.on_return(awaited.tokens, usage.input, usage.cached, time.monotonic()):
            self._discard(model, [awaited])
            self._look_for_advice(model)

    async def save(self, instance: Instance, *, may_compute: bool = True) -> None:
        """Returns once the instance may be stopped. A second caller waits for the same save."""
        cache = self._caches.get(instance)
        if not cache:
            return
        if not cache.saving and not instance.is_well:
            self._discard(instance.spec, cache.restored)  # they may be what killed it
        elif not cache.saving and cache.turns and cache.identity and self._is_worth_saving(instance.spec):
            instance.thaw()
            cache.saving = self._tasks.start(self._save(instance, cache, may_compute=may_compute))
        if cache.saving:
            await asyncio.wait([cache.saving])
        self._caches.pop(instance, None)

    def _ledger(self, model: ModelSpec) -> Ledger:
        return self._ledgers[model.name, model.fingerprint]

    def _target(self, model: ModelSpec) -> Target:
        return Target(self._models.server_name, model.name)

    def _snapshots(self, model: ModelSpec) -> list[Snapshot]:
        return self._store.of(str(self._target(model)))

    def _why_not_saved(self, model: ModelSpec) -> Reason | None:
        if not self._store.settings.enabled:
            return Reason(Why.DISABLED, "warm_return.enabled is false")
        text = self._store.trouble or model.why_not_saved()
        if text:
            return Reason(Why.UNSUPPORTED, text)
        return self._ledger(model).why_not(time.monotonic())

    def _is_worth_saving(self, model: ModelSpec) -> bool:
        is_current = self._models.fingerprints.get(model.name) == model.fingerprint
        return is_current and not self._why_not_saved(model)

    async def _check(self, model: ModelSpec, cache: _InstanceCache, restorer: Restorer) -> None:
        cache.identity = await asyncio.to_thread(model.identity_now)
        if model.name in self._store_writes:
            await asyncio.wait([self._store_writes[model.name]])
        asked_for = self._asked_for[model.name]
        snapshots = sorted(self._snapshots(model), key=lambda snapshot: snapshot.conversation not in asked_for)
        await restorer.check(snapshots, cache.identity)

    async def _restore(self, instance: Instance, cache: _InstanceCache, restorer: Restorer) -> None:
        model = instance.spec
        ledger = self._ledger(model)
        started = time.monotonic()
        allowed_seconds = self._store.settings.timeout
        is_done = await instance.within(allowed_seconds, restorer.restore())
        cache.restored = restorer.restored
        cache.awaited = {snapshot.conversation: snapshot for snapshot in restorer.restored}
        for why in restorer.rejected.values():
            self._record(model, Became.DISCARDED, f"could not restore a conversation: {why}")
        self._discard(model, list(restorer.rejected))
        if len(self._snapshots(model)) > cache.slot_files.room(ledger).conversations:
            self._look_for_advice(model)
        if not is_done:
            text = f"restoring was given up after {show_duration(allowed_seconds)} (warm_return.timeout)"
            self._record(model, Became.FAILED, text, logging.WARNING)
            ledger.on_loss(Reason(RESTORE_FAILED, text), time.monotonic())
            self._discard(model, self._snapshots(model))  # since the next load would fare no better
        elif cache.restored:
            restored = _show([snapshot.tokens for snapshot in cache.restored])
            self._record(model, Became.RESTORED, f"restored {restored} in {show_duration(time.monotonic() - started)}")

    async def _save(self, instance: Instance, cache: _InstanceCache, *, may_compute: bool) -> None:
        model = instance.spec
        started = time.monotonic()
        allowed_seconds = self._store.settings.timeout
        restored_tokens = {snapshot.conversation: snapshot.tokens for snapshot in cache.restored}
        saver = cache.slot_files.saver(self._store.new_file, self._ledger(model), restored_tokens)
        trouble = None
        try:
            await saver.run(cache.turns, allowed_seconds, may_compute=may_compute)
        except TimeoutError:
            took = show_duration(time.monotonic() - started)
            trouble = f"saving was given up after {took}; warm_return.timeout is {show_duration(allowed_seconds)}"
            instance.mark_failed()  # it is still at work, and a gentle unload would wait for that
        except (LlamasupError, OSError) as error:
            trouble = f"saving failed: {error}"
        finally:
            self._queue_store_write(model, self._add_to_store(instance, cache, saver))
        self._count_save(model, list(saver.saved.values()), time.monotonic() - started, trouble)

    def _count_save(self, model: ModelSpec, saved: list[SavedSlot], seconds: float, trouble: str | None) -> None:
        ledger = self._ledger(model)
        if trouble:
            self._record(model, Became.FAILED, trouble, logging.WARNING)
        if saved:
            tokens = [slot.tokens for slot in saved]
            size = sum(slot.bytes for slot in saved)
            ledger.on_saved(sum(tokens), size, seconds, time.monotonic())
            self._record(model, Became.SAVED, f"saved {_show(tokens)} in {show_duration(seconds)}: {show_size(size)}")
        elif trouble:
            ledger.on_loss(Reason(SAVE_FAILED, trouble), time.monotonic())

    async def _add_to_store(self, instance: Instance, cache: _InstanceCache, saver: SlotSaver) -> None:
        target = str(self._target(instance.spec))
        with suppress(OSError):
            await asyncio.to_thread(saver.delete_the_rest)
        snapshots = []
        for turn in cache.turns:
            saved = saver.saved.get(turn.conversation)
            if not saved:
                continue
            with suppress(OSError):
                snapshot = Snapshot(
                    file=saved.path.name,
                    target=target,
                    identity=cache.identity,
                    conversation=turn.conversation,
                    tokens=saved.tokens,
                    bytes=saved.bytes,
                    checksum=await checksum(saved.path),
                    saved_at=time.time(),
                )
                snapshots.append(snapshot)
        await self._store.add(target, snapshots, instance.slots)

    def _discard(self, model: ModelSpec, snapshots: list[Snapshot]) -> None:
        if snapshots:
            self._queue_store_write(model, self._store.discard(snapshots))

    def _queue_store_write(self, model: ModelSpec, write: Coroutine[Any, Any, None]) -> None:
        """Changes the store beside the swap, after the model's earlier changes. Only its next load waits for them."""
        earlier = self._store_writes.get(model.name)

        async def write_in_order() -> None:
            if earlier:
                await asyncio.wait([earlier])
            await write

        self._store_writes[model.name] = self._tasks.start(write_in_order())

    def _look_for_advice(self, model: ModelSpec) -> None:
        """Finds out, once, whether a change of settings would have kept a conversation that was just lost."""
        advice = model.advice_on_saving(self._ledger(model))
        if advice and model.fingerprint not in self._advice:
            self._advice[model.fingerprint] = None
            self._tasks.start(self._keep_if_it_fits(model, advice))

    async def _keep_if_it_fits(self, model: ModelSpec, advice: Advice) -> None:
        with suppress(OSError):
            if await self._would_fit(advice.changed):
                self._advice[model.fingerprint] = advice.text

    def _record(self, model: ModelSpec, state: Became, text: str, level: int = logging.INFO) -> None:
        self._history.record(Topic.WARM, self._target(model), state, text, level)


def _turn_of(call: Call, trace: Trace, min_tokens: int) -> Turn | None:
    """Returns the turn of a request that has ended, unless it left nothing worth saving."""
    if trace.usage:
        prompt_tokens = trace.usage.input
        answer_tokens = trace.usage.output
    elif trace.first_token is not None:  # it was broken off
        prompt_tokens = len(call.body.raw) // BYTES_PER_TOKEN
        answer_tokens = None
    else:
        return None
    conversation = _name_of_conversation(call) if prompt_tokens >= min_tokens else None
    if not conversation:
        return None
    return Turn(conversation, prompt_tokens, answer_tokens, call.endpoint.path, call.body.raw)


def _name_of_conversation(call: Call) -> str | None:
    """Returns the name that a request's cache is saved under. A batch line has none, since it has no next turn."""
    if call.is_batch or not call.endpoint.has_turns:
        return None
    conversation = conversation_of(call)
    return conversation.name if conversation else None


def _show(tokens: list[int]) -> str:
    conversations = "1 conversation" if len(tokens) == 1 else f"{len(tokens)} conversations"
    return f"{conversations} of {sum(tokens)} tokens"
