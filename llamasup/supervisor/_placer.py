"""Makes an instance ready for one request.

The conversations that the request would displace are saved, and a file that it can reuse is restored. The decisions are
made in policy/slot_plans.py and policy/starts.py.
"""

import time
from contextlib import suppress

from llamasup.errors import LlamasupError
from llamasup.history.history import Became
from llamasup.policy.kept import KeptConversation
from llamasup.policy.reason import Reason, Why
from llamasup.policy.reuse import CachedAtStart
from llamasup.policy.slot_plans import USABLE_SHARE_OF_CACHE, ComingRequest, SlotPlan, SlotPlanner, must_fetch_from_ram
from llamasup.policy.starts import Start
from llamasup.policy.warm import CacheKind
from llamasup.protocol.opening import digest_of
from llamasup.supervisor._holdings import TROUBLE, Holdings
from llamasup.supervisor._restorer import START_PREFIX, NotRestored
from llamasup.supervisor._visit import Visit
from llamasup.supervisor.saved_slots import SlotSnapshot

_ROUNDS_OF_SAVING = 6  # saving is repeated, since other turns may end during a save
_WAITS = Reason(Why.SWAPPING, "conversations are being saved or restored for it")


class Placer:
    """Saves and restores the conversations of one instance just before a request starts."""

    def __init__(self, holdings: Holdings) -> None:
        self._holdings = holdings
        self._instance = holdings.instance
        self._slot_files = holdings.slot_files
        self._archive = holdings.archive
        self._restorer = holdings.restorer
        self._may_sleep = holdings.slot_files.may_sleep
        self._has_restored = False

    async def prepare(self, visit: Visit, start: Start, *, may_compute: bool) -> None:
        """Does the saves and the restore that must come before the request. It may raise any error in `TROUBLE`."""
        shelf = self._holdings.shelf
        own = shelf.kept.get(visit.name or "")
        visit.offer = CachedAtStart(own.turn.prompt_tokens if own else 0)
        is_the_latest = own is not None and shelf.in_slots == [own] and own.launch == shelf.launches
        if is_the_latest and not (self._may_sleep or shelf.has_a_cut_turn or self._holdings.lock.locked()):
            visit.offer.is_in_a_slot = True  # no other request has started since its last turn
            return
        if not (shelf.kept or self._archive.snapshots or self._archive.last_change):
            return
        started = time.monotonic()
        was_busy = self._holdings.is_busy()
        visit.trace.begin_waiting(lambda: _WAITS)
        try:
            async with self._holdings.lock:
                await self._holdings.look(may_wake=self._may_sleep)
                if self._may_sleep:  # waking is no part of a swap
                    visit.trace.queued += time.monotonic() - started
                    started = time.monotonic()
                await self._make_room_and_restore(visit, start, may_compute=may_compute)
        except NotRestored as why:
            visit.offer.trouble = str(why)
        except TimeoutError as why:
            if visit.offer.known_tokens and not (visit.offer.is_in_a_slot or visit.restored):
                visit.offer.trouble = str(why)
        finally:
            visit.trace.end_waiting()
        seconds = time.monotonic() - started
        # Only the first restore after a load counts as swap time, and only if no prompt was computed meanwhile.
        if visit.restored and not (self._has_restored or visit.offer.computed_tokens or was_busy):
            self._has_restored = True
            visit.swap_seconds = seconds
            visit.trace.swapping += seconds
        else:
            visit.trace.queued += seconds

    async def _make_room_and_restore(self, visit: Visit, start: Start, *, may_compute: bool) -> None:
        own = self._holdings.shelf.kept.get(visit.name or "")
        visit.offer.is_in_a_slot = own is not None and own.is_in_a_slot
        if self._needs_a_file(visit) and may_compute and self._next_to_fetch(visit, start):
            # What is fetched and saved here may be the best file for the request, so this comes before the choice.
            await self._make_room(visit, start, None, restores=True, may_compute=True)
        file = await self._file_for(visit, start, may_compute=may_compute)
        slot = await self._place(visit, start, file, may_compute=may_compute)
        if file:  # a newer file of the same conversation may have been restored in its place
            file = visit.restored
        visit.likely_slot = own.slot.number if own and own.slot and visit.offer.is_in_a_slot else slot
        is_at_home = visit.offer.is_in_a_slot or (file and file.conversation == visit.name)
        if self._holdings.must_name_the_slot and visit.name and not is_at_home:
            visit.slot = slot
        if file and file.conversation == visit.name:
            visit.offer.restored_tokens = file.tokens
            self._holdings.restored_tokens[file.conversation] = file.tokens
        elif file:
            visit.offer.has_anothers_start = True

    async def _place(self, visit: Visit, start: Start, file: SlotSnapshot | None, *, may_compute: bool) -> int | None:
        """Saves what the request would displace, and restores `file` if one is given.

        If those saves replace `file` with a newer one of its conversation, the newer one is restored.

        It returns the slot into which `file` was restored. Without a file, it returns the idle slot that shares a long
        start with the prompt, or None if there is none. It raises NotRestored if no slot is idle for `file`, or if the
        restore fails.
        """
        slot = await self._make_room(visit, start, file, restores=file is not None, may_compute=may_compute)
        if not file:
            return self._holdings.shelf.slot_of_a_sibling(start)
        if slot is None:
            raise NotRestored("no slot was idle")
        is_alone = not self._holdings.has_a_busy_slot
        # A turn that has ended since the slots were read has no known slot, so the plan did not cover it.
        planned_for = [kept for kept in self._holdings.shelf.in_slots if kept.slot]
        self._holdings.shelf.on_emptied(slot)
        file = self._newest_version_of(file)
        visit.restored = file
        await self._restorer.restore(file, slot, self._holdings.timer(batches=1), is_alone=is_alone)
        # Saving another conversation now would need a rewind, which would displace what was just restored.
        if is_alone or self._slot_files.must_rewind(self._archive.ledger):
            return slot
        await self._holdings.look()
        ended_meanwhile = [
            kept for kept in self._plan(visit, start, None, restores=False).save if kept not in planned_for
        ]
        if self._holdings.can_afford(ended_meanwhile):
            await self._save(visit, ended_meanwhile, None, may_compute=False)
        return slot

    async def _make_room(
        self, visit: Visit, start: Start, file: SlotSnapshot | None, *, restores: bool, may_compute: bool
    ) -> int | None:
        """Saves and empties slots as they are planned. `file` is the file to be restored, if one has been chosen.

        With `restores`, it also fetches and saves what is at risk in RAM, and returns a slot that is free for a
        restore. The result is None without `restores`, or if no slot is idle.
        """
        for rounds_left in reversed(range(_ROUNDS_OF_SAVING)):
            if not self._holdings.is_view_fresh:
                await self._holdings.look()
            plan = self._plan(visit, start, file, restores=restores)
            if rounds_left and self._holdings.can_afford(plan.save):
                await self._save(visit, plan.save, file, may_compute=may_compute)
                continue
            would_lose_another = bool(plan.save or visit.given_up)
            if restores or not would_lose_another:
                await self._holdings.erase(plan.erase)
            if plan.restore_into is None:
                return None
            self._holdings.shelf.on_emptied(plan.restore_into)
            swept = self._next_to_fetch(visit, start)
            if not (rounds_left and may_compute and swept):
                break
            await self._holdings.erase([plan.restore_into])
            await self._save(visit, [swept], file, may_compute=True)
        return plan.restore_into

    async def _save(
        self, visit: Visit, conversations: list[KeptConversation], file: SlotSnapshot | None, *, may_compute: bool
    ) -> None:
        """Saves `conversations`, which the request of `visit` would displace.

        A timeout is only noted in `visit`, so that `file`, which is to be restored for the request, can still be
        restored.
        """
        spared = self._newest_version_of(file) if file else None
        try:
            await self._holdings.save(conversations, is_urgent=False, may_compute=may_compute, spared=spared)
        except TimeoutError:
            visit.given_up.update(conversations)
        # The store takes in new files in the background. The request waits for that only if it needs one of them.
        if file and any(kept.turn.conversation == file.conversation for kept in conversations):
            await self._archive.wait_for_changes()

    def _newest_version_of(self, file: SlotSnapshot) -> SlotSnapshot:
        """Returns the file that has replaced `file` in the store, or else `file` itself."""
        return self._restorer.own_file(file.conversation) or file

    def _plan(self, visit: Visit, start: Start, file: SlotSnapshot | None, *, restores: bool) -> SlotPlan:
        """Returns the plan for the request, without the saves that have already been given up for it."""
        holdings = self._holdings
        loads_only_alone = self._slot_files.restores_only_when_idle(self._archive.ledger)
        request = ComingRequest(visit.name, start, max(visit.guessed_tokens, file.tokens if file else 0))
        planner = SlotPlanner(holdings.shelf, holdings.slots, request, loads_only_alone=loads_only_alone)
        plan = planner.plan_for_a_restore() if restores else planner.plan_without_a_restore()
        return plan._replace(save=[kept for kept in plan.save if kept not in visit.given_up])

    def _next_to_fetch(self, visit: Visit, start: Start) -> KeptConversation | None:
        """Returns a conversation that must be fetched from RAM and saved before the request, if it can be."""
        kept = must_fetch_from_ram(self._holdings.shelf, visit.name, start, self._holdings.running_tokens)
        return kept if kept and kept not in visit.given_up and self._can_fetch(kept) else None

    def _can_fetch(self, kept: KeptConversation) -> bool:
        """Tells whether `kept` can be fetched from llama.cpp's RAM cache and saved, without computing it again.

        It must also fit the write budget, and fit a shared cache beside the running requests.
        """
        ledger = self._archive.ledger
        must_rewind = self._slot_files.must_rewind(ledger)
        if must_rewind and self._holdings.running:  # the rewind might take the slot of a turn that has just ended
            return False
        if must_rewind and ledger.files_hold_checkpoints:  # this model makes no checkpoints, so RAM holds none either
            return False
        if not self._holdings.can_afford([kept]):
            return False
        layout = self._slot_files.layout
        if not layout.is_shared:  # a divided cache keeps its other idle slots, and the fetch might overwrite one
            return self._instance.slots == 1
        return self._holdings.running_tokens + kept.tokens < USABLE_SHARE_OF_CACHE * layout.shared_tokens

    def _needs_a_file(self, visit: Visit) -> bool:
        return visit.call.endpoint.has_turns and self._holdings.shelf.needs_a_restore(visit.name)

    async def _file_for(self, visit: Visit, start: Start, *, may_compute: bool) -> SlotSnapshot | None:
        """Returns an intact file to restore for the request, or None if no file would help it."""
        if not self._needs_a_file(visit):
            return None
        await self._archive.wait_for_changes()
        file = self._restorer.own_file(visit.name) or self._restorer.first_releases_file(visit.former_name)
        if file:
            visit.offer.known_tokens = visit.offer.known_tokens or file.tokens
            return await self._checked(visit, file)
        parents_file = self._restorer.own_file(visit.parents_name)
        if parents_file and self._holdings.shelf.needs_a_restore(visit.parents_name):
            return await self._checked(visit, parents_file)
        has_a_sibling_at_hand = any(
            self._holdings.shelf.is_a_sibling(kept, start) for kept in self._holdings.shelf.in_slots
        )
        is_known = has_a_sibling_at_hand or self._restorer.file_with_the_start(start, self._holdings.sibling_bytes)
        if is_known and visit.name and may_compute and self._archive.model.cache_kind is not CacheKind.FULL:
            with suppress(LlamasupError, OSError):
                async with self._holdings.timer(batches=0).running():
                    prompt = await self._slot_files.tokens_of(visit.call)
                if prompt:
                    return await self._file_of_the_start(visit, start, prompt)
        if has_a_sibling_at_hand:
            return None
        file = await self._checked(visit, self._restorer.file_with_the_start(start, self._holdings.sibling_bytes))
        return None if self._slot_files.must_rewind(self._archive.ledger) else file

    async def _file_of_the_start(self, visit: Visit, start: Start, prompt: list[int]) -> SlotSnapshot | None:
        """Returns an intact file that holds the start of a new conversation, or None. It may first create that file.

        This is for a cache that cannot rewind to an arbitrary token.
        """
        archive = self._archive
        # This saves the conversation's siblings, so that their files can be compared with the prompt.
        await self._make_room(visit, start, None, restores=False, may_compute=True)
        await archive.wait_for_changes()
        file, tokens = await self._restorer.plan_start(
            prompt, self._restorer.files_to_start_from(start, self._holdings.sibling_bytes)
        )
        file = await self._checked(visit, file)
        if not (tokens and self._holdings.can_write([tokens])):
            return file
        slot = await self._place(visit, start, file, may_compute=True)
        return await self._save_start(
            visit, start, prompt[:tokens], slot if self._holdings.must_name_the_slot else None
        )

    async def _save_start(self, visit: Visit, start: Start, tokens: list[int], slot: int | None) -> SlotSnapshot | None:
        """Computes `tokens`, a start that several conversations share, and saves it in a file of its own.

        The result is that file once it has been checked, or None if there is no usable file. Even without a file, a
        start that was computed is still in its slot, where the request finds it.
        """
        archive = self._archive
        name = START_PREFIX + digest_of(repr(tokens).encode())
        saver = self._holdings.new_saver(is_urgent=False)
        self._holdings.is_view_fresh = False
        await archive.make_room([len(tokens)], None, is_urgent=False)
        timer = self._holdings.timer(batches=1, stops_while_frozen=False)
        try:
            slot = await saver.compute_start(tokens, slot)  # computing a prompt has no deadline anywhere
            async with timer.running():
                await saver.save_start(name, slot, len(tokens))
        except TimeoutError:
            archive.count_given_up(timer, "saving a shared start")
        except TROUBLE as error:
            archive.count_save([], 0, f"saving a shared start failed: {error}", is_routine=True)
        finally:
            archive.add(saver, {name: start}, self._restorer.identity)
        visit.offer.computed_tokens = saver.computed_tokens
        if saver.saved:
            archive.record(Became.SAVED, f"saved a start of {len(tokens)} tokens that conversations share")
        await archive.wait_for_changes()
        return await self._checked(visit, self._restorer.own_file(name))

    async def _checked(self, visit: Visit, file: SlotSnapshot | None) -> SlotSnapshot | None:
        """Returns `file` if it is intact and can be restored now, or else None."""
        if not file:
            return None
        try:
            await self._restorer.check(file)  # this also detects the format of the model's files
        except NotRestored as why:
            visit.offer.trouble = str(why)
            return None
        if self._slot_files.restores_only_when_idle(self._archive.ledger) and self._holdings.has_a_busy_slot:
            self._holdings.on_loss()
            return None
        return file
