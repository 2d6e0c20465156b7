"""The memory guard of one server: gathers the figures that `policy.vram` decides on."""

import asyncio
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from math import inf

from llamasup.config.units import MIB, show_size
from llamasup.errors import Code, LlamasupError, Refusal
from llamasup.llama.catalog import Catalog, Model
from llamasup.llama.devices import Memory, find_gpus
from llamasup.llama.fit import estimate_memory, largest_cache, what_would_fit
from llamasup.llama.options import Values
from llamasup.policy import vram
from llamasup.policy.swap_state import Clearance
from llamasup.policy.vram import Estimate, Fit, Verdict
from llamasup.supervisor.measurements import Measurements
from llamasup.system.memory import Reading, Usage, mapped_bytes, name_of

RELEASE_SECONDS = 30  # how long a driver may take to free what our own child held
_POLL_SECONDS = 0.05
_SLACK_BYTES = 64 * MIB


@dataclass(frozen=True)
class Holdings:
    """Who holds a server's memory."""

    reading: Reading
    ours: dict[str, Usage]
    is_measured: bool

    @property
    def ours_bytes(self) -> int:
        return sum(usage.bytes for usage in self.ours.values())

    @property
    def free_bytes(self) -> int:
        return vram.counted_free(self.reading.total_bytes, self.reading.free_bytes, self.ours_bytes)

    @property
    def room_bytes(self) -> int:
        return vram.free_without_ours(self.reading.total_bytes, self.free_bytes, self.ours_bytes)


# For each resident model, its pid and the bytes that it was expected to take.
Tenants = Mapping[str, tuple[int, int]]


class Guard:
    def __init__(self, catalog: Catalog, measurements: Measurements) -> None:
        self.catalog = catalog
        self.memory = Memory()
        self._measurements = measurements
        self._estimates: dict[str, Estimate] = {}
        self._verdicts: dict[str, Verdict] = {}
        self._one_at_a_time = asyncio.Lock()
        self._last_room = 0
        self._unloaded_at = -inf

    def adopt(self, catalog: Catalog) -> None:
        current = set(catalog.fingerprints.values())
        self.catalog, self._verdicts = catalog, {}
        self._estimates = {key: estimate for key, estimate in self._estimates.items() if key in current}

    def find_devices(self) -> str | None:
        """Blocks. Returns why the server must not run, if it must not."""
        server = self.catalog.server
        try:
            memory = find_gpus(self.catalog.build) if server.device == "gpu" else Memory()
        except LlamasupError as error:
            return str(error)
        if server.device == "gpu" and server.require_gpu and not memory.devices:
            binary = self.catalog.build.binary
            return f"{binary} lists no GPU. Check the driver and the user's groups, or set require_gpu: false."
        if [(d.name, d.total_bytes) for d in memory.devices] != [(d.name, d.total_bytes) for d in self.memory.devices]:
            self._estimates, self._verdicts = {}, {}
        self.memory = memory
        return None

    def judge(self, model: Model) -> Verdict:
        """Blocks the first time. Whether the model fits an otherwise empty device."""
        catalog, memory = self.catalog, self.memory.used_by(model.options)
        estimate = self._estimates.get(model.fingerprint)
        if not estimate:
            estimate = estimate_memory(catalog.build, model.weights.source_options, on_gpu=bool(memory.devices))
            self._estimates[model.fingerprint] = estimate
        if measured := self._measurements.bytes_of(model.fingerprint):
            estimate = estimate.corrected(measured)
        verdict = self._judge(estimate, memory)
        if catalog is self.catalog:
            self._verdicts[model.fingerprint] = verdict
        return verdict

    def would_fit(self, model: Model, changes: Values) -> bool:
        """Blocks. Whether llama.cpp says that the preset, so changed, fits with nothing trimmed or spilled."""
        memory = self.memory.used_by(model.options)
        options = model.weights.source_options | changes
        estimate = estimate_memory(self.catalog.build, options, on_gpu=bool(memory.devices))
        return bool(estimate.asked.context) and self._judge(estimate, memory).fit is Fit.FITS

    def largest_cache(self, model: Model) -> int:
        """Blocks. Returns the largest `c` with which the model fits whole, or zero."""
        on_gpu = bool(self.memory.used_by(model.options).devices)
        return largest_cache(self.catalog.build, model.weights.source_options, self._room_for(model), on_gpu=on_gpu)

    def what_would_fit(self, model: Model) -> list[str]:
        """Blocks. Returns changes to the preset that would each be enough."""
        on_gpu = bool(self.memory.used_by(model.options).devices)
        options = model.weights.source_options
        return list(what_would_fit(self.catalog.build, options, self._room_for(model), on_gpu=on_gpu))

    def _room_for(self, model: Model) -> int:
        """Returns the usable memory, less what the model was measured to take beyond llama.cpp's estimate."""
        verdict = self.judge(model)
        return verdict.usable_bytes - (verdict.estimate.asked.total - self._estimates[model.fingerprint].asked.total)

    def is_off_device(self, model: Model) -> bool:
        """Tells whether this is a GPU server's model that runs from system RAM."""
        return bool(self.memory.devices) and not self.memory.used_by(model.options).devices

    def is_on_its_card(self, model: Model, pid: int) -> bool:
        """Blocks. Tells whether the driver shows the process as a user of the model's cards."""
        memory = self.memory.used_by(model.options)
        return bool(memory.devices) and pid in memory.usage([pid])

    def _judge(self, estimate: Estimate, memory: Memory) -> Verdict:
        # The reserve is on the GPU, so a model that stays off it owes none.
        reserve = self.catalog.reserve_bytes * (len(memory.devices) or not self.memory.devices)
        return vram.judge(estimate, memory.total_bytes(), reserve, self.catalog.server.max_spill)

    def known_verdict(self, model: Model) -> Verdict | None:
        return self._verdicts.get(model.fingerprint)

    async def verdict(self, model: Model) -> Verdict:
        if not (verdict := self.known_verdict(model)):
            async with self._one_at_a_time:
                verdict = self.known_verdict(model) or await asyncio.to_thread(self.judge, model)
        return verdict

    def too_large(self, model: Model, verdict: Verdict | None) -> Refusal | None:
        if not verdict or verdict.fit is not Fit.TOO_LARGE:
            return None
        where = f"{self.catalog.server_name} ({self.memory.used_by(model.options).description})"
        fix = "Use a smaller quant or context; `llamasup check` shows what would fit."
        return Refusal(Code.MODEL_TOO_LARGE, f"{model.name} does not fit {where}: it {verdict.text}. {fix}")

    async def clear(self, model: Model, tenants: Tenants, neighbours: Collection[int] = ()) -> Clearance:
        """Waits until enough would be free without our own models: a level, never a change.

        `neighbours` are the pids of other servers' models that compute from system RAM.
        """
        verdict = await self.verdict(model)
        if refusal := self.too_large(model, verdict):
            raise refusal
        memory, wait = self.memory.used_by(model.options), self.catalog.server.vram_wait
        deadline = max(time.monotonic() + wait, self._unloaded_at + RELEASE_SECONDS)
        while True:
            room = (await asyncio.to_thread(self.holdings, tenants, memory)).room_bytes
            if neighbours and not memory.devices:
                room = max(0, room - await asyncio.to_thread(mapped_bytes, neighbours))
            now = time.monotonic()
            # --fit would trim the context to memory that is only late in coming back, so give that a moment too.
            is_settling = now < self._unloaded_at + wait and room < min(
                verdict.ideal_free_bytes, self._last_room - _SLACK_BYTES
            )
            if room >= verdict.least_free_bytes and not is_settling:
                self._last_room = room
                return Clearance(verdict.need_bytes, min(room, verdict.usable_bytes), self.is_off_device(model))
            if now > deadline:
                holders = await asyncio.to_thread(_name_holders, memory, tenants)
                figures = f"needs {show_size(verdict.least_free_bytes)} free, and only {show_size(room)} can be had"
                text = f"{model.name} {figures} on {self.catalog.server_name}: the rest is held by {holders}."
                raise Refusal(Code.VRAM_BUSY, f"{text} Stop that, or try again later.")
            await asyncio.sleep(_POLL_SECONDS)

    def on_unloaded(self) -> None:
        self._unloaded_at = time.monotonic()

    def holdings(self, tenants: Tenants, memory: Memory | None = None) -> Holdings:
        """Blocks, and raises OSError when the device is gone."""
        memory = memory or self.memory
        reading = memory.read()
        measured = {} if reading.suspended else memory.usage([pid for pid, _ in tenants.values()])
        ours = {name: measured.get(pid, Usage(expected)) for name, (pid, expected) in tenants.items()}
        return Holdings(reading, ours, bool(measured))

    def measure(self, model: Model, pid: int) -> None:
        """Blocks. Only a model that loaded as its preset asks, and is all on the card, says what the preset needs."""
        verdict, memory = self.known_verdict(model), self.memory.used_by(model.options)
        if not (verdict and verdict.fit is Fit.FITS and memory.devices and memory.is_cheap_to_read):
            return
        usage = memory.usage([pid]).get(pid)
        if not usage or memory.read().suspended or vram.has_spilled(usage.bytes, usage.gtt_bytes, verdict.need_bytes):
            return
        may_have_shrunk = self._last_room < verdict.ideal_free_bytes
        if not may_have_shrunk and abs(usage.bytes - (self._measurements.bytes_of(model.fingerprint) or 0)) > MIB:
            self._measurements.record(model.fingerprint, f"{self.catalog.server_name}/{model.name}", usage.bytes)
            self.judge(model)


def _name_holders(memory: Memory, tenants: Tenants) -> str:
    ours = {pid for pid, _ in tenants.values()}
    others = sorted(((usage.bytes, pid) for pid, usage in memory.usage().items() if pid not in ours), reverse=True)
    named = [f"{name_of(pid)} (pid {pid}, {show_size(held)})" for held, pid in others[:3] if held >= MIB]
    return ", ".join(named) or "a program that this user cannot see"
