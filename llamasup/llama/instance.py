"""Implements the supervisor's `Instance` for a llama-server child."""

import signal
from collections.abc import Callable, Mapping
from pathlib import Path

from llamasup.engine import ModelSpec, RestoreRoom, TokenCount
from llamasup.llama.child import STOP_SECONDS, Child
from llamasup.llama.counting import count_prompt
from llamasup.llama.faults import diagnose, sign_of_a_lost_gpu
from llamasup.llama.prompts import PromptDemand
from llamasup.llama.readings import READ_SECONDS, read_metrics, read_slots
from llamasup.llama.router import Router
from llamasup.llama.saver import Saver, note_format
from llamasup.llama.slots import Slots, holds_one_window
from llamasup.llama.spec import LlamaSpec
from llamasup.policy.blame import Diagnosis
from llamasup.policy.demand import Demand
from llamasup.policy.warm import Ledger
from llamasup.protocol.body import Body
from llamasup.protocol.json import Json
from llamasup.protocol.model_errors import ModelError


class LlamaSlotFiles:
    """Saves a child's slots to files, and restores them."""

    def __init__(self, child: Child) -> None:
        self._child = child

    async def check_support(self) -> None:
        if self._child.model.takes_media:
            self._child.router.catalog.build.saves_media = await Slots(self._child).can_be_saved()

    async def inspect(self, file: Path, ledger: Ledger) -> None:
        await note_format(file, ledger)

    def room(self, ledger: Ledger) -> RestoreRoom:
        child = self._child
        is_one = holds_one_window(child.model, has_wrapped_files=ledger.files_hold_checkpoints)
        caches = 1 if child.model.shares_context else child.slots
        return RestoreRoom(1 if is_one else child.slots, (child.context_length or 0) * caches)

    async def restore(self, slot: int, file: Path) -> None:
        await Slots(self._child).restore(slot, file)

    def saver(self, new_file: Callable[[int], Path], ledger: Ledger, restored_tokens: Mapping[str, int]) -> Saver:
        return Saver(self._child, new_file, ledger, restored_tokens)


class LlamaInstance(Child):
    """Adds to a child what `Instance` asks for beyond its life as a process."""

    def __init__(self, router: Router, spec: LlamaSpec, on_loaded: Callable[[Child], None]) -> None:
        super().__init__(router, spec.model)
        self.spec: ModelSpec = spec
        self._on_loaded = on_loaded

    @property
    def pid(self) -> int | None:
        return self.process.pid if self.process else None

    @property
    def is_frozen(self) -> bool:
        return self.frozen.is_running

    @property
    def slot_files(self) -> LlamaSlotFiles:
        return LlamaSlotFiles(self)

    async def wait_until_loaded(self, load_timeout: float) -> None:
        await super().wait_until_loaded(load_timeout)
        self._on_loaded(self)

    def headers(self, *, is_streamed: bool) -> dict[str, str]:
        # A child closes the connection after a stream without saying so.
        if is_streamed:
            return self.router.auth | {"Connection": "close"}
        return self.router.auth

    def diagnose(self, error: ModelError) -> Diagnosis:
        return diagnose(error)

    async def why_dead(self, seconds: float) -> str | None:
        has_lost_its_router = self.router.group.leader.exited.is_set()
        if has_lost_its_router or (self.process and await self.process.exits_within(seconds)):
            return await self.cause_of_death()
        return None

    def why_broken(self, error: ModelError, request: Body) -> str | None:
        sign = sign_of_a_lost_gpu(error, request)
        return f"it lost its GPU ({sign})" if sign else None

    async def count_prompt(self, demand: Demand) -> TokenCount | None:
        assert isinstance(demand, PromptDemand)
        return await count_prompt(self, demand.endpoint, demand.body)

    async def busy_slots(self) -> int | None:
        if self.is_frozen:
            return None
        if await self.is_asleep():
            return 0
        self.may_hold_abandoned = True  # a child that hangs keeps this call waiting for long
        slots = await self.get("/slots", READ_SECONDS)
        busy = None if slots is None else len([slot for slot in slots if slot["is_processing"]])
        self.may_hold_abandoned = busy != 0
        return busy

    async def read_props(self) -> Json | None:
        props: Json | None = await self.get("/props")
        return props

    async def read_slots(self) -> list[Json]:
        return await read_slots(self)

    async def read_metrics(self) -> bytes | None:
        return await read_metrics(self)

    def mark_failed(self) -> None:
        self.is_condemned = True

    async def wait_until_gone(self) -> None:
        if self.process:
            await self.process.exits_within(STOP_SECONDS)

    def kill(self) -> None:
        self.router.retire()
        self.router.vacate(self.model.name)
        if self.process:
            self.process.send(signal.SIGKILL)
