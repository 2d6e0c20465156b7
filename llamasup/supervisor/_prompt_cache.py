"""Preserves one server's conversations across unloads and loads of its models, and reports on that for status."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

from llamasup.config.target import Target
from llamasup.engine import Instance
from llamasup.engine.models import Advice, ModelSet, ModelSpec
from llamasup.history.history import History
from llamasup.history.trace import Trace
from llamasup.policy.reason import Why
from llamasup.protocol.call import Call
from llamasup.protocol.views.status import WarmView
from llamasup.supervisor._archive import Archive
from llamasup.supervisor._holdings import Holdings
from llamasup.supervisor._keeper import Keeper
from llamasup.supervisor._visit import name_of_aside, name_of_conversation
from llamasup.supervisor.saved_slots import Store
from llamasup.system.tasks import Tasks

_MOST_CHECKED_AHEAD = 4


class PromptCache:
    def __init__(
        self, models: ModelSet, store: Store, history: History, would_fit: Callable[[ModelSpec], Awaitable[bool]]
    ) -> None:
        self.keepers: dict[Instance, Keeper] = {}
        self._models = models
        self._store = store
        self._history = history
        self._would_fit = would_fit
        self._archives: dict[tuple[str, str], Archive] = {}  # by name and fingerprint
        self._advice: dict[str, str | None] = {}  # by fingerprint
        self._asked_for: defaultdict[str, list[str]] = defaultdict(list)  # by model: conversations that wait for it
        self._savings: dict[Instance, asyncio.Task[None]] = {}
        self._asides: dict[str, Archive] = {}  # by the id of the request that was put aside
        self._tasks = Tasks()

    def adopt(self, models: ModelSet) -> None:
        self._models = models
        self._advice.clear()
        for key in self._archives.keys() - models.fingerprints.items():
            self._archives.pop(key).is_current = False

    async def close(self) -> None:
        """Waits a limited time for the last saves to be added to the store, and cancels all background tasks.

        A file that is not in the store's index by then is deleted at the next start.
        """
        changes = [archive.last_change for archive in self._archives.values() if archive.last_change]
        if changes:
            await asyncio.wait(changes, timeout=self._store.settings.timeout)
        await self._tasks.cancel()

    def view(self, model: ModelSpec) -> WarmView:
        archive = self._archive(model)
        snapshots = archive.snapshots
        why_not = archive.why_not_saved()
        return WarmView(
            saving=not why_not,
            code=why_not.code if why_not else None,
            reason=why_not.text if why_not else None,
            advice=self._advice.get(model.fingerprint),
            cache=model.cache_kind,
            conversations=len(snapshots),
            tokens=sum(snapshot.tokens for snapshot in snapshots),
            bytes=sum(snapshot.bytes for snapshot in snapshots),
            hits=archive.ledger.hits,
            misses=archive.ledger.misses,
            reused_tokens=archive.ledger.reused_tokens,
            computed_tokens=archive.ledger.computed_tokens,
        )

    def notes(self, model: ModelSpec, *, is_running: bool) -> list[str]:
        """Returns the notes that status shows about saving this model's conversations.

        If they cannot be saved, a note says why, but only if the model is running or its ledger has a loss: a save or a
        restore that failed or did not pay off. There is no such note if the admin has turned saving off.
        """
        notes = []
        archive = self._archive(model)
        why_not = archive.why_not_saved()
        if why_not and why_not.code is not Why.DISABLED and (is_running or archive.ledger.last_loss):
            notes.append(f"no warm return: {why_not}")
        advice = self._advice.get(model.fingerprint)
        if advice:
            notes.append(advice)
        return notes

    @asynccontextmanager
    async def loading(self, instance: Instance) -> AsyncIterator[None]:
        """Wraps a model's load. Meanwhile it checks the saved files of the conversations that wait for the model.

        After a successful load, the instance gets its `Keeper`.
        """
        model = instance.spec
        slot_files = instance.slot_files
        if not slot_files:
            yield
            return
        archive = self._archive(model)
        # `check_support`, below, records its result on the build of `model`, so the archive must use this same object.
        archive.model = model
        on_loss = partial(self._look_for_advice, archive)
        holdings = Holdings(instance, slot_files, archive, self._tasks, on_loss, lambda: self._models.server)
        keeper = Keeper(holdings, self._tasks)
        preparing = self._tasks.start(keeper.restorer.prepare(self._asked_for[model.name]))
        try:
            yield
            await instance.within(self._store.settings.timeout, slot_files.check_support())
            await asyncio.wait([preparing], timeout=self._store.settings.timeout)
            self.keepers[instance] = keeper
        finally:
            preparing.cancel()
            self._asked_for.pop(model.name, None)

    def on_request_waits_for_load(self, model: str, call: Call) -> None:
        """Notes the request's conversation, so that its file is checked while the model loads."""
        asked_for = self._asked_for[model]
        settings = self._store.settings
        could_be_saved = settings.enabled and len(call.body.raw) > settings.min_tokens
        if could_be_saved and len(asked_for) < _MOST_CHECKED_AHEAD:
            conversation = name_of_conversation(call)
            if conversation and conversation not in asked_for:
                asked_for.append(conversation)

    def is_aside(self, trace: Trace) -> bool:
        return trace.id in self._asides

    def on_put_aside(self, model: ModelSpec, trace: Trace) -> None:
        self._asides[trace.id] = self._archive(model)

    def on_request_left(self, trace: Trace) -> None:
        """Deletes the slot file that was saved when the request was put aside. It does nothing for other requests."""
        archive = self._asides.pop(trace.id, None)
        if archive:
            archive.forget(name_of_aside(trace))
            for keeper in self.keepers.values():
                keeper.forget(name_of_aside(trace))

    async def save(self, instance: Instance, *, may_compute: bool = True) -> None:
        """Saves the instance's conversations, so that the instance can be stopped.

        If the save has begun already, the call only waits for it to end.
        """
        keeper = self.keepers.pop(instance, None)
        if keeper:
            self._savings[instance] = self._tasks.start(keeper.save_all(may_compute=may_compute))
        if instance in self._savings:
            await asyncio.wait([self._savings[instance]])
            self._savings.pop(instance, None)

    def _archive(self, model: ModelSpec) -> Archive:
        key = model.name, model.fingerprint
        if key not in self._archives:
            target = Target(self._models.server_name, model.name)
            self._archives[key] = Archive(target, model, self._store, self._history, self._tasks)
        archive = self._archives[key]
        archive.is_current = self._models.fingerprints.get(model.name) == model.fingerprint
        return archive

    def _look_for_advice(self, archive: Archive) -> None:
        """Checks, once per model, whether other settings would have kept a conversation that was just lost."""
        model = archive.model
        advice = model.advice_on_saving(archive.ledger)
        if advice and model.fingerprint not in self._advice:
            self._advice[model.fingerprint] = None
            self._tasks.start(self._keep_if_it_fits(model, advice))

    async def _keep_if_it_fits(self, model: ModelSpec, advice: Advice) -> None:
        with suppress(OSError):
            if await self._would_fit(advice.changed):
                self._advice[model.fingerprint] = advice.text
