"""Saves and restores the conversations of one instance as its requests start and end.

policy/slot_plans.py has the rules. No error here fails a load, an unload or a request. At worst, a prompt is computed
again.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from llamasup.config.units import BYTES_PER_TOKEN
from llamasup.engine.models import TokenCount
from llamasup.engine.slots import SavedSlot
from llamasup.history.trace import Trace
from llamasup.policy.kept import KeptConversation
from llamasup.policy.reuse import TOO_SHORT, why_not_more
from llamasup.policy.slot_finder import nearest_slot
from llamasup.policy.starts import Start
from llamasup.policy.warm import Turn
from llamasup.protocol.answers.shape import Written
from llamasup.protocol.body import JSON
from llamasup.protocol.call import Call
from llamasup.protocol.opening import start_of
from llamasup.supervisor._holdings import POLL_SECONDS, TROUBLE, Holdings
from llamasup.supervisor._placer import Placer
from llamasup.supervisor._timer import Timer
from llamasup.supervisor._visit import Visit, name_of_aside, name_of_conversation
from llamasup.system.tasks import Tasks

# How long an instance must be idle before it is saved. Most tool calls return sooner, and a save would delay their next
# turn.
IDLE_SECONDS = 5
_BATCHES_TO_PUT_ASIDE = 3  # one for its slot to stop, one for a reading of the slots, and one for the file


class Keeper:
    """Saves the conversations of one instance when it is idle or about to stop, and when a request is interrupted.

    It also has the `Placer` prepare for each request, and records the request's turn.
    """

    def __init__(self, holdings: Holdings, tasks: Tasks) -> None:
        self._holdings = holdings
        self.restorer = holdings.restorer
        self._placer = Placer(holdings)
        self._instance = holdings.instance
        self._slot_files = holdings.slot_files
        self._archive = holdings.archive
        self._tasks = tasks
        self._idle_since = 0.0
        self._saving_when_idle: asyncio.Task[None] | None = None
        self._is_closed = False

    async def before(self, visit: Visit, *, is_resumed: bool, may_compute: bool) -> None:
        """Prepares the instance for a request, and records that the request starts.

        The conversations that the request would displace are saved, and a file that it can reuse is restored.
        `is_resumed` says that the request was put aside earlier, in which case the file that was saved then is
        restored. Without `may_compute`, no tokens are computed for a save.
        """
        call = visit.call
        settings = self._archive.settings
        is_long = len(call.body.raw) > settings.min_tokens and call.body.content_type == JSON
        if settings.enabled and (is_long or is_resumed):
            visit.name = name_of_aside(visit.trace) if is_resumed else name_of_conversation(call)
            visit.start = start_of(call.body.fields, call.body.opening)
            with suppress(*TROUBLE):
                await self._placer.prepare(visit, visit.start, may_compute=may_compute)
        visit.launch = self._holdings.shelf.on_launch(visit.name, visit.start)
        self._holdings.running.add(visit)
        self._holdings.is_view_fresh = False

    def after(self, visit: Visit) -> None:
        """Remembers the request as its conversation's latest turn, and counts what it gained by a restore."""
        self._holdings.running.discard(visit)
        self._holdings.is_view_fresh = False
        self._idle_since = time.monotonic()
        archive = self._archive
        trace = visit.trace
        usage = trace.usage
        self._holdings.may_run_a_cut_request |= not usage
        if visit.restored and not usage and trace.first_token is None and not self._instance.is_well:
            archive.discard([visit.restored])  # the restored file may be what crashed the instance
        if usage:
            archive.ledger.on_prompt(usage.input - usage.cached, usage.prompt_tokens_per_second)
            self._count_reuse(visit, usage.input, usage.cached)
        turn = _turn_of(visit.call, trace, archive.settings.min_tokens) if visit.start else None
        if visit.name and visit.start and not usage and trace.first_token is None:
            self._on_unanswered(visit, visit.name, visit.start)
        if not (turn and visit.start):
            self._holdings.shelf.on_untracked_request(usage.input + usage.output if usage else 0)
            return
        file = self.restorer.own_file(turn.conversation)
        earlier = self._holdings.shelf.kept.get(turn.conversation)
        saved_tokens = file.tokens if file else 0
        if earlier:  # its latest file may not be in the store yet
            saved_tokens = earlier.saved_tokens
        saved_tokens = min(saved_tokens, usage.cached if usage else 0)
        self._holdings.shelf.on_turn(turn, visit.start, visit.launch, saved_tokens, visit.likely_slot)

    def save_when_idle(self, may_compute: Callable[[], bool]) -> None:
        """Starts a task that saves the instance's conversations once the instance has been idle for `IDLE_SECONDS`.

        The task gives up if a request is running by then, or the instance is frozen. It saves nothing if the model's
        slots must be rewound before a save. A conversation that is only in RAM is saved only while `may_compute`
        returns true.
        """
        is_waiting = self._saving_when_idle and not self._saving_when_idle.done()
        if self._holdings.shelf.kept and not is_waiting:
            self._saving_when_idle = self._tasks.start(self._save_when_idle(may_compute))

    async def put_aside(self, visit: Visit, earlier_tokens: int, written_tokens: int, *, may_compute: bool) -> Written:
        """Saves the slot of a request that has just been interrupted, and returns its answer so far.

        The answer is read from the saved file, exactly as the model wrote it. If that is not possible, the result is an
        empty `Written`. The model generated `earlier_tokens` of the answer on the request's earlier leases, and
        `written_tokens` on this lease.
        """
        self._holdings.running.discard(visit)
        self._holdings.may_run_a_cut_request = True
        if not (self._holdings.may_save and visit.call.endpoint.has_turns and (visit.start or written_tokens)):
            return Written()
        timer = Timer(
            self._instance,
            self._archive.settings.timeout,
            self._holdings.seconds_for(_BATCHES_TO_PUT_ASIDE),
            lambda: bool(self._holdings.running),  # once no request runs, a swap may be waiting for this save alone
            stops_while_frozen=False,
        )
        with suppress(*TROUBLE):
            async with timer.running():
                prompt = await self._slot_files.count(visit.call) or TokenCount(0, is_exact=False)
                tokens = prompt.tokens + earlier_tokens + written_tokens
                turn = Turn(name_of_aside(visit.trace), tokens, None, visit.call.endpoint.path, b"")
                saved = await self._save_cut(visit, turn, written_tokens, may_compute=may_compute)
                if saved and prompt.is_exact:
                    return await self._slot_files.answer_in(saved, prompt.tokens)
        if timer.has_expired and not self._instance.is_frozen:
            timer.was_held_up |= self._holdings.is_busy()  # its own slot may still be in a batch
            self._archive.count_given_up(timer)
        return Written()

    def forget(self, name: str) -> None:
        self._holdings.shelf.kept.pop(name, None)

    async def save_all(self, *, may_compute: bool) -> None:
        """Saves the conversations that the instance holds, since it is about to be stopped.

        A swap or a shutdown waits for this save. So it gets only `warm_return.timeout`, with no extra time to wait for
        a slot that is still computing.
        """
        self._is_closed = True
        if not (self._instance.is_well and self._holdings.may_save and self._unsaved(may_be_lost=True)):
            return
        self._instance.thaw()
        timer = self._holdings.timer(batches=0, stops_while_frozen=False)
        try:
            async with timer.running(), self._holdings.lock:
                shelf = self._holdings.shelf
                reading = self._holdings.settled_slots() if shelf.has_a_cut_turn else self._holdings.read_slots()
                shelf.on_slots_seen(await reading)
                await self._holdings.save(
                    self._unsaved(may_be_lost=True), is_urgent=True, may_compute=may_compute, is_last=True
                )
        except TimeoutError:
            timer.was_held_up = self._holdings.is_busy()  # the reading above knows better than the timer's start
            if timer.has_expired:  # otherwise a fetch from RAM was given up, and that has been recorded
                self._archive.count_given_up(timer)
            self._instance.mark_failed()  # it is still busy, and a graceful unload would wait for that
        except TROUBLE as error:
            self._archive.count_save([], 0, f"saving failed: {error}", is_routine=False)

    def _on_unanswered(self, visit: Visit, name: str, start: Start) -> None:
        """Tells the shelf of a request that was refused or given up before any answer came.

        Its slot may still hold the conversation. If the shelf did not know that, an older file could be restored over
        the slot.
        """
        if visit.guessed_tokens < self._archive.settings.min_tokens:
            return
        if visit.restored:  # the slot started from that file, and not from the earlier turn
            self.forget(name)
        file = self.restorer.own_file(name)
        self._holdings.shelf.on_unanswered(name, start, visit.launch, file.tokens if file else 0, visit.likely_slot)

    def _unsaved(self, *, may_be_lost: bool) -> list[KeptConversation]:
        """Returns the conversations that are worth saving and are still in a slot or in RAM, the newest first.

        With `may_be_lost`, a much smaller unsaved part makes a conversation worth saving.
        """
        newest_first = reversed(self._holdings.shelf.kept.values())
        worth_it = (
            kept for kept in newest_first if kept.is_worth_saving(self._archive.ledger, may_be_lost=may_be_lost)
        )
        return [kept for kept in worth_it if self._holdings.shelf.turn_to_save(kept)]

    async def _save_cut(self, visit: Visit, turn: Turn, written_tokens: int, *, may_compute: bool) -> SavedSlot | None:
        async with self._holdings.lock:
            unclaimed = self._holdings.shelf.on_slots_seen(await self._holdings.settled_slots(has_just_cut=True))
            slot = nearest_slot(unclaimed, turn.prompt_tokens, written_tokens)
            if not slot:
                return None
            self._holdings.shelf.on_emptied(slot.number)  # another cut turn may have been guessed to be there
            kept = self._holdings.shelf.on_turn(turn, Start(), visit.launch, 0)
            kept.slot = slot
            # The conversation's start may be too short to compare with others. Marking it as having siblings ensures
            # that it is restored from the file that is written next.
            kept.has_siblings = True
            return (await self._holdings.save([kept], is_urgent=True, may_compute=may_compute)).get(turn.conversation)

    async def _save_when_idle(self, may_compute: Callable[[], bool]) -> None:
        """Saves conversations one at a time while the instance is idle, so that the saves delay no request."""
        instance = self._instance
        while self._unsaved(may_be_lost=False) and not self._slot_files.must_rewind(self._archive.ledger):
            await asyncio.sleep(self._idle_since + IDLE_SECONDS - time.monotonic())
            if instance.in_flight or instance.is_frozen or self._is_closed or not instance.is_well:
                return
            if time.monotonic() < self._idle_since + IDLE_SECONDS - POLL_SECONDS:
                continue
            try:
                async with self._holdings.lock:
                    await self._holdings.look()
                    unsaved = self._unsaved(may_be_lost=False)
                    newest = [kept for kept in unsaved if kept.is_in_a_slot or may_compute()][:1]
                    if not self._holdings.can_afford(newest):
                        return
                    await self._holdings.save(newest, is_urgent=False, may_compute=may_compute())
            except TROUBLE:
                return

    def _count_reuse(self, visit: Visit, prompt_tokens: int, cached_tokens: int) -> None:
        archive = self._archive
        offer = visit.offer
        if archive.settings.enabled and prompt_tokens < archive.settings.min_tokens and not visit.restored:
            visit.trace.reuse = TOO_SHORT
            return
        kind = archive.model.cache_kind
        visit.trace.reuse = why_not_more(offer, prompt_tokens, cached_tokens, kind, archive.why_not_saved())
        was_left_to_ram = offer.known_tokens and not (offer.is_in_a_slot or offer.restored_tokens or offer.trouble)
        if was_left_to_ram and 2 * cached_tokens < min(offer.known_tokens, prompt_tokens):
            self._holdings.shelf.trusts_ram = False
        if not (visit.restored and offer.restored_tokens) or visit.name == name_of_aside(visit.trace):
            return
        if not archive.ledger.on_return(offer.restored_tokens, prompt_tokens, cached_tokens, time.monotonic()):
            archive.discard([visit.restored])
            self._holdings.on_loss()


def _turn_of(call: Call, trace: Trace, min_tokens: int) -> Turn | None:
    """Returns the turn of a request that has ended, or None if there is nothing worth saving.

    There is nothing if the request got no answer, has fewer than `min_tokens` in its prompt, or can have no next turn.
    """
    if trace.usage:
        prompt_tokens = trace.usage.input
        answer_tokens = trace.usage.output
    elif trace.first_token is not None:  # it was broken off
        prompt_tokens = call.body.text_bytes // BYTES_PER_TOKEN
        answer_tokens = None
    else:
        return None
    conversation = name_of_conversation(call) if prompt_tokens >= min_tokens else None
    if not conversation:
        return None
    return Turn(conversation, prompt_tokens, answer_tokens, call.endpoint.path, call.body.raw)
