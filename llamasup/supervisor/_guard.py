"""Checks that one server's models fit in memory, by gathering the figures that the policy modules need.

Reading a device blocks, so it is done in threads. The threads only return their readings, and all state is changed on
the event loop.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from llamasup.config.target import Target
from llamasup.config.units import MIB, show_size
from llamasup.engine.models import ModelSet, ModelSpec
from llamasup.errors import Code, DevicesUnknown, LlamasupError, Refusal
from llamasup.policy import vram
from llamasup.policy.free_memory import RELEASE_SECONDS, Room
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
from llamasup.supervisor.sizer import KeptModel, Sizer, kept_beside

_POLL_SECONDS = 0.05


class _Judged(NamedTuple):
    verdict: Verdict
    kept: list[Charge]
    need: Need  # the model's need, assuming that no other program holds any memory

    def clearance(self, need: Need) -> Clearance:
        return Clearance(self.verdict.need_bytes, self.verdict.usable_bytes, need)


class Guard:
    def __init__(self, models: ModelSet, host: OwnHost, on_judged: Callable[[ModelSpec, Need], None]) -> None:
        self._models = models
        self._host = host
        self._on_judged = on_judged
        self._sizer: Sizer | None = None  # None until the devices have been found
        self._estimates: dict[str, Estimate] = {}  # by fingerprint
        self._verdicts: dict[tuple[str, str], Verdict] = {}  # by name and fingerprint
        self._spilled_shares: dict[str, float] = {}  # by name, from the room with which each model was last cleared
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
        self._spilled_shares = {name: share for name, share in self._spilled_shares.items() if name in models.by_name}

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

    def spilled_share(self, model: ModelSpec) -> float:
        """Returns the share of a loaded model that is in RAM, going by the room that its cards had for its load."""
        return self._spilled_shares.get(model.name, 0)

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

    async def clear(self, model: ModelSpec) -> Clearance:
        """Waits until the model would fit once the evictable models are unloaded, and returns its clearance.

        It raises a Refusal if the model can never fit, or if other programs hold the memory for too long. It raises
        OSError if a device is gone.
        """
        self._forget_if_only_a_guess(model)
        judged = await self._judge(model)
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
        deadline = free_memory.deadline(vram_wait, time.monotonic())
        while True:
            rooms = await asyncio.to_thread(read_rooms, memories, self._host.occupants())
            room_bytes = max(sum(rooms[key] for key in memory.parts) - kept_bytes, 0)
            room = free_memory.on_reading(room_bytes, verdict, vram_wait, deadline, time.monotonic())
            if room is Room.ENOUGH:
                self._spilled_shares[model.name] = vram.share_spilled(verdict, room_bytes)
                return judged.clearance(sizer.need_of(model, verdict, judged.kept, rooms))
            if room is Room.TAKEN:
                # A card that is read through the engine also looks full if its driver is broken.
                trouble = None if memory.is_cheap_to_read else await self.find_devices()
                if trouble:
                    raise OSError(trouble)
                raise await self._busy(model, verdict, room_bytes)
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
        if model.memory_is_declared:  # a declared size is only raised, since a reading may miss the peak
            has_changed = usage.bytes > verdict.estimate.asked.total + MIB
        else:
            has_changed = abs(usage.bytes - (self._host.measurements.bytes_of(model.fingerprint) or 0)) > MIB
        if not has_changed:
            return None
        target = Target(self._models.server_name, model.name)
        await self._host.measurements.record(model.fingerprint, target, usage.bytes)
        judged = await self._judge(model)
        return judged.clearance(judged.need)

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
        return _Judged(verdict, kept, need)

    async def _free_bytes(self) -> int:
        readings = await asyncio.to_thread(read_rooms, [self.sizer.memory], {})
        return sum(readings.values())

    async def _busy(self, model: ModelSpec, verdict: Verdict, room_bytes: int) -> Refusal:
        holders = await asyncio.to_thread(name_holders, self.sizer.memory_of(model), self._host.occupants())
        figures = f"needs {show_size(verdict.least_free_bytes)} free, and only {show_size(room_bytes)} is available"
        text = f"{model.name} {figures} on {self._models.server_name}: the rest is held by {holders}."
        return Refusal(Code.VRAM_BUSY, f"{text} Stop that, or try again later.")
