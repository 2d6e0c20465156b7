"""Implements the supervisor's `Instance` for a llama-server child."""

import asyncio
import signal
from collections.abc import Callable, Mapping
from math import inf
from pathlib import Path

import msgspec

from llamasup.engine import AnswerProgress, Continuation
from llamasup.engine.models import ModelSpec, TokenCount
from llamasup.engine.slots import SavedSlot
from llamasup.llama.as_chat import as_chat
from llamasup.llama.child import STOP_SECONDS, Child
from llamasup.llama.continuation import aborts_on_a_held_prompt, check_can_be_put_aside, continuation_of
from llamasup.llama.counting import count_prompt
from llamasup.llama.faults import diagnose, sign_of_a_lost_gpu
from llamasup.llama.prompts import PromptDemand
from llamasup.llama.ram_cache import IDLE_SLOTS_OPTION, ram_cache_bytes
from llamasup.llama.readings import READ_SECONDS, progress_in, read_metrics, read_slots
from llamasup.llama.router import Router
from llamasup.llama.saver import Saver, must_rewind, note_format
from llamasup.llama.slots import Slots, holds_one_window, tokens_in
from llamasup.llama.spec import LlamaSpec
from llamasup.policy.blame import Diagnosis
from llamasup.policy.demand import Demand
from llamasup.policy.kept import Slot
from llamasup.policy.shelf import SlotLayout
from llamasup.policy.warm import Ledger
from llamasup.protocol.answers.shape import Sent, Written, first_character
from llamasup.protocol.answers.splice import CannotContinue
from llamasup.protocol.body import Body
from llamasup.protocol.call import Call
from llamasup.protocol.json import Json
from llamasup.protocol.model_errors import ModelError

_DEFAULT_BATCH_TOKENS = 2048


class LlamaSlotFiles:
    """Saves a child's slots to files, and restores them."""

    def __init__(self, child: Child) -> None:
        self._child = child

    async def check_support(self) -> None:
        if self._child.model.takes_media:
            self._child.router.catalog.build.saves_media = await Slots(self._child).can_be_saved()

    async def inspect(self, file: Path, ledger: Ledger) -> None:
        await note_format(file, ledger)

    @property
    def layout(self) -> SlotLayout:
        model = self._child.model
        ram_bytes = ram_cache_bytes(model.options)
        moves_idle_slots = ram_bytes > 0 and model.launch_options.get(IDLE_SLOTS_OPTION) != "false"
        clears_idle_slots = model.shares_context and moves_idle_slots
        cache = self._child.shared_cache
        trusted_bytes = 0 if self._child.may_sleep else ram_bytes
        return SlotLayout(model.shares_context, trusted_bytes, clears_idle_slots, cache.tokens if cache else inf)

    @property
    def may_sleep(self) -> bool:
        return self._child.may_sleep

    @property
    def batch_tokens(self) -> int:
        text = self._child.model.options.get("batch-size", "")
        return int(text) if text.isdecimal() else _DEFAULT_BATCH_TOKENS

    def restores_only_when_idle(self, ledger: Ledger) -> bool:
        return holds_one_window(self._child.model, has_wrapped_files=ledger.files_hold_checkpoints)

    def must_rewind(self, ledger: Ledger) -> bool:
        return must_rewind(self._child.model, ledger)

    async def read(self) -> list[Slot]:
        slots = Slots(self._child)
        if await slots.are_asleep() and not self._child.in_flight:  # a request on its way will wake the child anyway
            return []
        return await slots.read()

    async def count(self, call: Call) -> TokenCount | None:
        return await count_prompt(self._child, call.endpoint, call.body)

    async def tokens_of(self, call: Call) -> list[int]:
        child = self._child
        if call.body.setting("cache_prompt", bool) is False or aborts_on_a_held_prompt(child):
            return []
        chat = as_chat(call.endpoint, call.body)
        if not chat:
            return []
        prompt = (await child.post("/apply-template", chat))["prompt"]
        request = msgspec.json.encode({"content": prompt, "add_special": True})
        return list((await child.post("/tokenize", request))["tokens"])

    async def tokens_in(self, saved: SavedSlot) -> list[int]:
        return await asyncio.to_thread(tokens_in, saved.path, saved.tokens)

    async def answer_in(self, saved: SavedSlot, prompt_tokens: int) -> Written:
        tokens = await self.tokens_in(saved)
        answer = tuple(tokens[prompt_tokens:])
        text = (await self._child.post("/detokenize", msgspec.json.encode({"tokens": answer})))["content"]
        return Written(text, answer)

    def body_in_slot(self, body: bytes, slot: int) -> bytes:
        fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
        # in one slot, several prompts would run one after another
        if "prompt" in fields and first_character(fields["prompt"]) == b"[":
            return body
        return msgspec.json.encode({"id_slot": slot, **fields})

    async def erase(self, slot: int) -> None:
        await Slots(self._child).erase(slot)

    async def restore(self, slot: int, file: Path) -> None:
        await Slots(self._child).restore(slot, file)

    def saver(self, new_file: Callable[[int], Path], ledger: Ledger, restored_tokens: Mapping[str, int]) -> Saver:
        return Saver(self._child, new_file, ledger, restored_tokens)


class LlamaInstance(Child):
    """Extends `Child`, which manages the process, with the remaining methods of `Instance`."""

    def __init__(self, router: Router, spec: LlamaSpec, on_loaded: Callable[[Child], None]) -> None:
        super().__init__(router, spec.model)
        self.spec: ModelSpec = spec
        self.weights = ""
        self._on_loaded = on_loaded

    @property
    def slot_files(self) -> LlamaSlotFiles:
        return LlamaSlotFiles(self)

    def pids(self) -> list[int]:
        return [self.process.pid] if self.process else []

    def url_of(self, path: str) -> str:
        return self.url + path

    async def wait_until_loaded(self, load_timeout: float) -> None:
        naming = asyncio.create_task(asyncio.to_thread(self.spec.weights_now))
        await super().wait_until_loaded(load_timeout)
        self.weights = await naming
        self._on_loaded(self)

    def headers(self, *, is_streamed: bool) -> dict[str, str]:
        # A child closes the connection after a stream without saying so. That connection must not be reused.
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

    async def continuation_of(self, call: Call, sent: Sent) -> Continuation:
        return await continuation_of(self, call.endpoint, call.body, sent)

    async def check_can_be_put_aside(self, call: Call, sent: Sent) -> None:
        if await asyncio.to_thread(self.spec.weights_now) != self.weights:
            raise CannotContinue("a new load would not find the weights that began it")
        await check_can_be_put_aside(self, call.endpoint, call.body, sent)

    async def read_progress(self) -> list[AnswerProgress]:
        slots = [slot for slot in await self.get("/slots", READ_SECONDS) or () if slot["is_processing"]]
        return [progress_in(slot) for slot in sorted(slots, key=lambda slot: slot.get("id_task", 0))]

    async def busy_slots(self) -> int | None:
        if self.is_frozen:
            return None
        if await self.is_asleep():
            return 0
        self.may_hold_abandoned = True  # set first, since the next call takes long if the child hangs
        slots = await self.get("/slots", READ_SECONDS)
        busy = None if slots is None else len([slot for slot in slots if slot["is_processing"]])
        self.may_hold_abandoned = busy != 0
        return busy

    async def read_props(self) -> Json | None:
        if await self.is_asleep_or_waking():
            return self.props | {"is_sleeping": True}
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
