"""Checks that one server's models fit in memory, by gathering the figures that the policy modules need.

Reading a device blocks, so it is done in threads. The threads only return their readings, and all state is changed on
the event loop.
"""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from llamasup.config.target import Target
from llamasup.config.units import MIB, show_size
from llamasup.engine.models import ModelSet, ModelSpec
from llamasup.errors import Code, DevicesUnknown, LlamasupError, Refusal
from llamasup.policy import vram
from llamasup.policy.free_memory import RELEASE_SECONDS
from llamasup.policy.ledger import RAM, Charge, Need
from llamasup.policy.swap_state import Clearance
from llamasup.policy.vram import Estimate, EstimateSource, Fit, Verdict
from llamasup.supervisor._readings import (
    MemoryUse,
    name_holders,
    read_level_once_released,
    read_rooms,
    read_usage_while_awake,
    read_use,
)
from llamasup.supervisor.host import OwnHost
from llamasup.supervisor.sizer import KeptModel, Shortage, Sizer, kept_beside

_POLL_SECONDS = 0.05
_LEAST_SHOWN_SPILL = 0.01


class _Judged(NamedTuple):
    estimate: Estimate  # as the engine gave it, before any correction
    verdict: Verdict
    kept: list[Charge]
    need: Need  # the model's need, assuming that no other program holds any memory


class Guard:
    def __init__(self, models: ModelSet, host: OwnHost, on_judged: Callable[[ModelSpec, Need], None]) -> None:
        self._models = models
        self._host = host
        self._on_judged = on_judged
        self._sizer: Sizer | None = None  # None until the devices have been found
        self._estimates: dict[str, Estimate] = {}  # by fingerprint
        self._verdicts: dict[tuple[str, str], Verdict] = {}  # by name and fingerprint
        self._spill_notes: dict[str, str | None] = {}  # by name, from the room with which each model was last cleared
        self._estimating = asyncio.Lock()

    @property
    def has_devices(self) -> bool:
        return self._sizer is not None

    @property
    def sizer(self) -> Sizer:
        """Returns the `Sizer` of the server's models. It exists only once `find_devices` has found the devices."""
        assert self._sizer
        return self._sizer

    def adopt(self, models: ModelSet) -> None:
        self._models = models
        if self._sizer:
            self._sizer = replace(self._sizer, models=models)
        current = set(models.fingerprints.values())
        self._estimates = {key: estimate for key, estimate in self._estimates.items() if key in current}
        self._verdicts = {}
        self._spill_notes = {name: note for name, note in self._spill_notes.items() if name in models.by_name}

    async def find_devices(self) -> str | None:
        """Looks for the server's devices again, and returns why the server must not run, or None if it may run.

        If the engine cannot list the devices while one of our models is on one of the known cards, the known devices
        are kept and the server stays up. That model may be what fills the card, and a server that is down would never
        evict it.
        """
        was_in_use = self._has_a_model_on_a_card()
        try:
            memory = await asyncio.to_thread(self._models.find_memory)
        except DevicesUnknown as error:
            return None if was_in_use or self._has_a_model_on_a_card() else str(error)
        except (LlamasupError, OSError) as error:
            return str(error)
        if self._sizer and self._sizer.memory.gpu_sizes != memory.gpu_sizes:
            self._estimates = {}
            self._verdicts = {}
        self._sizer = Sizer(self._models, memory, self._host.measurements)
        return None

    def known_verdict(self, model: ModelSpec) -> Verdict | None:
        return self._verdicts.get((model.name, model.fingerprint))

    def spill_note(self, model: ModelSpec) -> str | None:
        """Says how much of a loaded model is in RAM and why, going by the room that its cards had for its load."""
        return self._spill_notes.get(model.name)

    def known_refusal(self, model: ModelSpec) -> Refusal | None:
        """Returns the error for `model` if it has already been judged too large ever to fit, and otherwise None."""
        verdict = self.known_verdict(model)
        return self.sizer.refusal_for(model, verdict) if verdict else None

    def forget_refusals(self) -> None:
        self._verdicts = {key: verdict for key, verdict in self._verdicts.items() if verdict.fit is not Fit.TOO_LARGE}

    async def verdict(self, model: ModelSpec) -> Verdict:
        """Says whether the model fits beside the kept models. The first call runs the engine to get an estimate."""
        return self.known_verdict(model) or (await self._judge(model)).verdict

    async def kept_models(self) -> list[KeptModel]:
        if not self._sizer:
            return []
        return [KeptModel(self.sizer, model, await self._estimate(model)) for model in self._models.kept.values()]

    async def would_fit(self, model: ModelSpec) -> bool:
        """Tells whether `model` would fit with nothing trimmed or spilled, by a fresh estimate from the engine.

        This is for trying out a model with changed settings, so the estimate is not cached. The answer is false if the
        estimate has no figure for the context.
        """
        kept = await self._kept_beside(model)
        async with self._estimating:
            estimate = await asyncio.to_thread(self.sizer.estimate, model)
        return bool(estimate.asked.context) and self.sizer.judge_as_it_is(model, estimate, kept).fit is Fit.FITS

    async def clear(self, model: ModelSpec, waiting_since: float) -> Clearance | None:
        """Waits until the model would fit once the evictable models are unloaded, and returns its clearance.

        It returns None if the host's models or a kept model's size change meanwhile, so that the caller asks again. It
        raises a Refusal if the model can never fit, or if other programs hold the memory for too long. It raises
        OSError if a device is gone.
        """
        version = self._host.models_version
        self._forget_if_only_a_guess(model)
        judged = await self._judge(model)
        all_kept = await self._host.kept_models()
        if version != self._host.models_version:
            return None
        verdict = judged.verdict
        sizer = self.sizer
        refusal = sizer.refusal_for(model, verdict)
        if refusal:
            raise refusal
        memory = sizer.memory_of(model)
        memories = [memory, sizer.ram] if RAM in judged.need.rooms.keys() - memory.parts.keys() else [memory]
        memories += [card.memory for card in sizer.side_cards_of(verdict.estimate).values()]
        kept_bytes = sizer.kept_bytes_beside(model, judged.kept)
        free_memory = self._host.free_memory_of(memory)
        vram_wait = self._models.server.vram_wait
        deadline = free_memory.deadline(vram_wait, waiting_since)
        while True:
            rooms = await asyncio.to_thread(read_rooms, memories, self._host.occupants())
            if version != self._host.models_version:
                return None
            now = time.monotonic()
            room_bytes = max(sum(rooms[key] for key in memory.parts) - kept_bytes, 0)
            if free_memory.on_reading(room_bytes, verdict, vram_wait, now):
                shortage = sizer.shortage_on_a_side_card(verdict.estimate, judged.kept, rooms)
            else:
                shortage = Shortage(self._models.server_name, memory, verdict.least_free_bytes, room_bytes)
            if not shortage:
                self._spill_notes[model.name] = _spill_note(verdict, room_bytes)
                return self._clearance_beside(all_kept, model, judged.estimate, rooms)
            if now > deadline:
                raise await self._error_for(model, shortage)
            await asyncio.sleep(_POLL_SECONDS)

    async def read_use(self) -> MemoryUse | None:
        """Returns a reading of who holds the server's memory.

        It returns None if the devices have not been found, if the reading fails, or if taking it would start a process
        or wake a card.
        """
        if self._sizer and self._sizer.memory.is_cheap_to_read:
            with suppress(OSError):
                return await asyncio.to_thread(read_use, self._sizer.memory, self._host.occupants())
        return None

    async def level_once_released(self) -> int:
        """Returns the number of free bytes that the server's cards should reach once our models have been unloaded.

        It returns zero if there is nothing to wait for: no model of the host is running, or the server has no readable
        card.
        """
        occupants = self._host.occupants()
        if occupants and self._sizer and self._sizer.memory.gpu_sizes:
            with suppress(OSError):
                return await asyncio.to_thread(read_level_once_released, self._sizer.memory, occupants)
        return 0

    async def wait_until_released(self, level_bytes: int) -> bool:
        """Waits until `level_bytes` are free on the server's cards. It returns false if that takes too long.

        The limit is `RELEASE_SECONDS`. The call first waits for any running estimate, since an estimate uses the card
        too. If the card cannot be read, the call stops waiting and returns true.
        """
        deadline = time.monotonic() + RELEASE_SECONDS
        async with self._estimating:
            with suppress(OSError):
                while level_bytes > 0 and await self._free_bytes() < level_bytes:
                    if time.monotonic() > deadline:
                        return False
                    await asyncio.sleep(_POLL_SECONDS)
        return True

    async def why_not_on_its_card(self, model: ModelSpec, pids: list[int]) -> str | None:
        """Checks that the engine could still use its GPU when it loaded `model`, and says what is wrong if not.

        The kernel may still show a card that the engine can no longer use, and the model would then run on the CPU.

        The result is None if all is well. It is also None if the check is skipped, as it is for a model whose memory is
        declared in its settings, and for cards that are costly to read.
        """
        whole = self.sizer.memory
        if model.memory_is_declared or not (whole.gpu_sizes and whole.is_cheap_to_read):
            return None
        memory = self.sizer.memory_of(model)
        usage = await asyncio.to_thread(memory.usage, pids)
        if memory.gpu_sizes and usage:
            return None
        # The devices are listed only now, after the load. Listing takes memory on each device, which would have
        # affected how the engine sized the model.
        return await self.find_devices()

    async def measure(self, model: ModelSpec, pids: list[int]) -> Clearance | None:
        """Measures and stores the memory that a loaded model uses, and returns a clearance with its new size.

        It returns None if the size is unchanged, or if no reliable measurement can be made.
        """
        verdict = self.known_verdict(model) or (await self.verdict(model) if model.memory_is_declared else None)
        memory = self.sizer.memory_of(model)
        if not (verdict and memory.is_cheap_to_read and self._is_worth_measuring(model, verdict)):
            return None
        usage = await asyncio.to_thread(read_usage_while_awake, memory, pids)
        if not usage or vram.has_spilled(usage.bytes, usage.gtt_bytes, verdict.need_bytes):
            return None
        if verdict.estimate.may_shrink and not await self._has_room_as_it_is(model, verdict, usage.bytes):
            return None
        key = model.measured_as or model.fingerprint
        if model.memory_is_declared:  # a declared size is only raised, since a reading may miss the peak
            has_changed = usage.bytes > verdict.estimate.asked.total + MIB
        else:
            has_changed = abs(usage.bytes - (self._host.measurements.bytes_of(key) or 0)) > MIB
        if not has_changed:
            return None
        target = Target(self._models.server_name, model.name)
        await self._host.measurements.record(key, target, usage.bytes)
        judged = await self._judge(model)
        return Clearance(judged.verdict.need_bytes, judged.verdict.usable_bytes, judged.need)

    def _has_a_model_on_a_card(self) -> bool:
        """Tells whether a model of any of the host's servers is charged on a card that this server is known to have."""
        cards = self._sizer.memory.parts.keys() - {RAM} if self._sizer else set()
        return any(not cards.isdisjoint(occupant.charged_bytes) for occupant in self._host.occupants().values())

    def _is_worth_measuring(self, model: ModelSpec, verdict: Verdict) -> bool:
        """Tells whether a measurement of the loaded model's memory would be of use.

        It is if the model's size is only declared in its settings, or if the model loaded on a GPU with room for its
        full size. With less room, the engine may have shrunk the model, and the measurement would be too low.
        """
        memory = self.sizer.memory_of(model)
        had_room = self._host.free_memory_of(memory).last_room_bytes >= verdict.ideal_free_bytes
        return model.memory_is_declared or bool(verdict.fit is Fit.FITS and memory.gpu_sizes and had_room)

    async def _has_room_as_it_is(self, model: ModelSpec, verdict: Verdict, used_bytes: int) -> bool:
        """Tells whether the cards of a loaded model, as they are filled now, have room for its full size.

        `used_bytes` is what the model itself holds, and counts as room. What our other models hold does not.
        """
        with suppress(OSError):
            readings = await asyncio.to_thread(read_rooms, [self.sizer.memory_of(model)], {})
            return sum(readings.values()) + used_bytes >= verdict.ideal_free_bytes
        return False

    def _forget_if_only_a_guess(self, model: ModelSpec) -> None:
        """Drops an estimate that came only from file sizes, so that the engine is asked again."""
        estimate = self._estimates.get(model.fingerprint)
        if estimate and estimate.source is EstimateSource.FILE_SIZES:
            del self._estimates[model.fingerprint]

    async def _estimate(self, model: ModelSpec) -> Estimate:
        # A reload or a change of devices replaces the dict. An estimate that finishes after that goes into the old
        # dict, and is discarded with it.
        estimates = self._estimates
        if model.fingerprint not in estimates:
            async with self._estimating:
                if model.fingerprint not in estimates:
                    estimates[model.fingerprint] = await asyncio.to_thread(self.sizer.estimate, model)
        return estimates[model.fingerprint]

    async def _kept_beside(self, model: ModelSpec) -> list[Charge]:
        return kept_beside(self._models.server_name, model, await self._host.kept_models())

    async def _judge(self, model: ModelSpec) -> _Judged:
        verdicts = self._verdicts
        estimate = await self._estimate(model)
        kept = await self._kept_beside(model)
        verdict = self.sizer.judge(model, estimate, kept)
        need = self.sizer.need_of(model, verdict, kept)
        verdicts[model.name, model.fingerprint] = verdict
        if verdicts is self._verdicts:
            self._on_judged(model, need)
        return _Judged(estimate, verdict, kept, need)

    async def _free_bytes(self) -> int:
        readings = await asyncio.to_thread(read_rooms, [self.sizer.memory], {})
        return sum(readings.values())

    def _clearance_beside(
        self, all_kept: list[KeptModel], model: ModelSpec, estimate: Estimate, rooms: Mapping[str, int]
    ) -> Clearance:
        """Returns the clearance of `model`, charged with what it will really take.

        --fit also takes the room of a kept model that an admin has sent away. The model is then charged for that room,
        so that it is evicted when the kept model returns.
        """
        schedule = self._host.schedule
        present = all_kept
        if model.name not in self._models.kept:  # a kept model is never evicted
            present = [each for each in all_kept if not schedule.scheduler.stays_away(schedule.key_of(each.target))]
        kept = kept_beside(self._models.server_name, model, present)
        verdict = self.sizer.judge(model, estimate, kept)
        return Clearance(verdict.need_bytes, verdict.usable_bytes, self.sizer.need_of(model, verdict, kept, rooms))

    async def _error_for(self, model: ModelSpec, shortage: Shortage) -> Refusal | OSError:
        # A card that is read through the engine also looks full if its driver is broken.
        trouble = None if shortage.memory.is_cheap_to_read else await self.find_devices()
        if trouble:
            return OSError(trouble)
        holders = await asyncio.to_thread(name_holders, shortage.memory, self._host.occupants())
        needed = show_size(shortage.needed_bytes)
        figures = f"needs {needed} free, and only {show_size(shortage.room_bytes)} is available"
        text = f"{model.name} {figures} on {shortage.where}: the rest is held by {holders}."
        return Refusal(Code.VRAM_BUSY, f"{text} Stop that, or try again later.")


def _spill_note(verdict: Verdict, room_bytes: int) -> str | None:
    """Says how much of a model goes to system RAM if it loads with `room_bytes` free, or returns None if none does."""
    if verdict.fit is Fit.SPILLS:
        return verdict.text
    share = vram.share_spilled(verdict, room_bytes)
    if share < _LEAST_SHOWN_SPILL:
        return None
    return f"up to {share:.0%} of it is in system RAM: other programs held memory as it loaded"
