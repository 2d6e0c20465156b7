"""Guards one server's memory, by gathering the figures that `policy.vram` and `policy.free_memory` decide on.

Reading a device blocks, so threads do that. They only return what they read, and the event loop keeps it.
"""

import asyncio
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from llamasup.config.target import Target
from llamasup.config.units import MIB, show_size
from llamasup.engine import Memory, ModelSet, ModelSpec
from llamasup.errors import Code, LlamasupError, Refusal
from llamasup.policy import vram
from llamasup.policy.free_memory import FreeMemory, Room
from llamasup.policy.swap_state import Clearance
from llamasup.policy.vram import Estimate, Fit, Source, Verdict
from llamasup.supervisor.measurements import Measurements
from llamasup.supervisor.sizer import Sizer
from llamasup.system.memory import Reading, Usage, mapped_bytes, name_of

_POLL_SECONDS = 0.05
_NAMED_HOLDERS = 3


class Occupant(NamedTuple):
    """Describes one of our own models in a device's memory."""

    pid: int
    expected_bytes: int


@dataclass(frozen=True)
class MemoryUse:
    """Says who holds a server's memory."""

    reading: Reading
    ours: dict[str, Usage]  # by model
    is_measured: bool  # if not, each of our models counts with what it was expected to take

    @property
    def ours_bytes(self) -> int:
        return sum(usage.bytes for usage in self.ours.values())

    @property
    def free_bytes(self) -> int:
        return vram.counted_free(self.reading.total_bytes, self.reading.free_bytes, self.ours_bytes)

    @property
    def room_bytes(self) -> int:
        return vram.free_without_ours(self.reading.total_bytes, self.free_bytes, self.ours_bytes)


class Guard:
    def __init__(self, models: ModelSet, measurements: Measurements) -> None:
        self._models = models
        self._measurements = measurements
        self._sizer: Sizer | None = None  # until the devices have been found
        self._estimates: dict[str, Estimate] = {}  # by fingerprint
        self._verdicts: dict[str, Verdict] = {}  # by fingerprint
        self._estimating = asyncio.Lock()
        self._free_memory = FreeMemory()

    @property
    def has_devices(self) -> bool:
        return self._sizer is not None

    @property
    def sizer(self) -> Sizer:
        """Returns the sizer, which exists once the engine has first been ready."""
        assert self._sizer
        return self._sizer

    def adopt(self, models: ModelSet) -> None:
        self._models = models
        if self._sizer:
            self._sizer = replace(self._sizer, models=models)
        current = set(models.fingerprints.values())
        self._estimates = {key: estimate for key, estimate in self._estimates.items() if key in current}
        self._verdicts = {}

    async def find_devices(self) -> str | None:
        """Looks for the server's devices afresh. It says why the server must not run, if it must not."""
        try:
            memory = await asyncio.to_thread(self._models.find_memory)
        except (LlamasupError, OSError) as error:
            return str(error)
        if self._sizer and self._sizer.memory.gpu_sizes != memory.gpu_sizes:
            self._estimates = {}
            self._verdicts = {}
        self._sizer = Sizer(self._models, memory, self._measurements)
        return None

    def known_verdict(self, model: ModelSpec) -> Verdict | None:
        return self._verdicts.get(model.fingerprint)

    def known_refusal(self, model: ModelSpec) -> Refusal | None:
        """Returns the error for a model that is known never to fit."""
        verdict = self.known_verdict(model)
        return self.sizer.refusal_for(model, verdict) if verdict else None

    async def verdict(self, model: ModelSpec) -> Verdict:
        """Says whether the model fits an otherwise empty device. The first time, that takes a run of the engine."""
        verdict = self.known_verdict(model)
        if verdict:
            return verdict
        async with self._estimating:
            return self.known_verdict(model) or await self._judge(model)

    async def would_fit(self, model: ModelSpec) -> bool:
        """Tells whether the engine says that a changed model fits, with nothing trimmed or spilled."""
        estimate = await asyncio.to_thread(self.sizer.estimate, model)
        return bool(estimate.asked.context) and self.sizer.judge_as_it_is(model, estimate).fit is Fit.FITS

    async def clear(
        self, model: ModelSpec, occupants: Mapping[str, Occupant], neighbours: Collection[int]
    ) -> Clearance:
        """Waits until enough would be free without our own models, or raises a Refusal.

        `neighbours` are the pids of other servers' models that compute from system RAM.
        """
        self._forget_if_only_a_guess(model)
        verdict = await self.verdict(model)
        refusal = self.sizer.refusal_for(model, verdict)
        if refusal:
            raise refusal
        memory = self.sizer.memory_of(model)
        vram_wait = self._models.server.vram_wait
        deadline = self._free_memory.deadline(vram_wait, time.monotonic())
        while True:
            room_bytes = await asyncio.to_thread(_read_room, memory, occupants, neighbours)
            room = self._free_memory.on_reading(room_bytes, verdict, vram_wait, deadline, time.monotonic())
            if room is Room.ENOUGH:
                is_off_device = self.sizer.is_off_device(model)
                return Clearance(verdict.need_bytes, min(room_bytes, verdict.usable_bytes), is_off_device)
            if room is Room.TAKEN:
                holders = await asyncio.to_thread(_name_holders, memory, occupants)
                figures = (
                    f"needs {show_size(verdict.least_free_bytes)} free, and only {show_size(room_bytes)} can be had"
                )
                text = f"{model.name} {figures} on {self._models.server_name}: the rest is held by {holders}."
                raise Refusal(Code.VRAM_BUSY, f"{text} Stop that, or try again later.")
            await asyncio.sleep(_POLL_SECONDS)

    def on_unloaded(self) -> None:
        self._free_memory.unloaded_at = time.monotonic()

    async def read_use(self, occupants: Mapping[str, Occupant]) -> MemoryUse | None:
        """Says who holds the server's memory, if that can be read without starting a process or waking a card."""
        if self._sizer and self._sizer.memory.is_cheap_to_read:
            with suppress(OSError):
                return await asyncio.to_thread(_read_use, self._sizer.memory, occupants)
        return None

    async def why_not_on_its_card(self, model: ModelSpec, pid: int) -> str | None:
        """Says why a model that has just loaded must not serve, if its engine has lost the GPU.

        The kernel may still show a card that the engine can no longer use, and the model then runs on the CPU.
        """
        whole = self.sizer.memory
        if not (whole.gpu_sizes and whole.is_cheap_to_read):
            return None
        memory = self.sizer.memory_of(model)
        if memory.gpu_sizes and pid in await asyncio.to_thread(memory.usage, [pid]):
            return None
        # Listing the devices takes memory on each, so it could not be done while the engine sized the model.
        return await self.find_devices()

    async def measure(self, model: ModelSpec, pid: int) -> None:
        """Remembers what a loaded model takes, if it loaded as its settings ask and is all on the card."""
        verdict = self.known_verdict(model)
        memory = self.sizer.memory_of(model)
        if not (verdict and verdict.fit is Fit.FITS and memory.gpu_sizes and memory.is_cheap_to_read):
            return
        if self._free_memory.last_room_bytes < verdict.ideal_free_bytes:  # the engine may have shrunk it
            return
        usage = await asyncio.to_thread(_read_usage_while_awake, memory, pid)
        if not usage or vram.has_spilled(usage.bytes, usage.gtt_bytes, verdict.need_bytes):
            return
        known_bytes = self._measurements.bytes_of(model.fingerprint) or 0
        if abs(usage.bytes - known_bytes) > MIB:
            await self._measurements.record(
                model.fingerprint, Target(self._models.server_name, model.name), usage.bytes
            )
            await self._judge(model)

    def _forget_if_only_a_guess(self, model: ModelSpec) -> None:
        """Has the engine asked again if it could not answer the last time, which may have been a passing fault."""
        estimate = self._estimates.get(model.fingerprint)
        if estimate and estimate.source is Source.FILE_SIZES:
            del self._estimates[model.fingerprint]
            self._verdicts.pop(model.fingerprint, None)

    async def _judge(self, model: ModelSpec) -> Verdict:
        # A reload or a change of devices replaces these, so a result that comes too late is dropped with them.
        estimates = self._estimates
        verdicts = self._verdicts
        sizer = self.sizer
        if model.fingerprint not in estimates:
            estimates[model.fingerprint] = await asyncio.to_thread(sizer.estimate, model)
        verdicts[model.fingerprint] = sizer.judge(model, estimates[model.fingerprint])
        return verdicts[model.fingerprint]


def _read_use(memory: Memory, occupants: Mapping[str, Occupant]) -> MemoryUse:
    reading = memory.read()
    measured = {} if reading.suspended else memory.usage([occupant.pid for occupant in occupants.values()])
    ours = {name: measured.get(occupant.pid, Usage(occupant.expected_bytes)) for name, occupant in occupants.items()}
    return MemoryUse(reading, ours, is_measured=bool(measured))


def _read_room(memory: Memory, occupants: Mapping[str, Occupant], neighbours: Collection[int]) -> int:
    room_bytes = _read_use(memory, occupants).room_bytes
    if neighbours and not memory.gpu_sizes:
        return max(0, room_bytes - mapped_bytes(neighbours))
    return room_bytes


def _read_usage_while_awake(memory: Memory, pid: int) -> Usage | None:
    with suppress(OSError):
        usage = memory.usage([pid]).get(pid)
        return None if memory.read().suspended else usage
    return None


def _name_holders(memory: Memory, occupants: Mapping[str, Occupant]) -> str:
    """Names the other programs that hold the most of this memory."""
    ours = {occupant.pid for occupant in occupants.values()}
    others = {pid: usage.bytes for pid, usage in memory.usage().items() if pid not in ours and usage.bytes >= MIB}
    largest = sorted(others, key=others.__getitem__, reverse=True)[:_NAMED_HOLDERS]
    named = [f"{name_of(pid)} (pid {pid}, {show_size(others[pid])})" for pid in largest]
    return ", ".join(named) or "a program that this user cannot see"
