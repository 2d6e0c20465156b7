"""Writes a child's slots to files, reads them back, and controls what a slot holds."""

import struct
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from llamasup.errors import LlamasupError
from llamasup.llama.build import Build
from llamasup.llama.catalog import Model
from llamasup.llama.child import Child, ChildRefusal
from llamasup.policy.kept import Slot as Slot
from llamasup.policy.warm import CacheKind
from llamasup.protocol.usage import usage_in

_FILE_HEAD = struct.Struct("<4sII")  # a magic value, a version, and the number of tokens that follow
_FILE_MARK = b"qsgg"
# Since llama.cpp 1.0, the list of tokens starts with _NO_TOKEN, a version and the real number of tokens.
_WRAPPER = struct.Struct("<iII")
_NO_TOKEN = -1  # this value also stands for each token of a picture
_LIMITS = ("n_predict", "max_tokens", "max_completion_tokens", "max_output_tokens", "n", "n_cmpl")
_WANTED = ("id_slot", "timings")


class SlotError(LlamasupError):
    """Reports that an action on a slot failed. Its text never holds the child's answer, which may quote a prompt."""


def why_unsupported(model: Model, build: Build, *, saves_media: bool = False) -> str | None:
    """Returns the reason why the model's slots cannot be saved, or None if they can.

    `saves_media` says whether this build can save the slots of a model with a projector, as `Slots.can_be_saved` finds
    out.
    """
    options = model.options
    if "slot-save-path" not in build.options:
        return "this llama-server cannot save slots"
    if model.takes_media and not saves_media:
        return "this llama-server cannot save the slots of a model with a projector; use 1.0, or no-mmproj = true"
    if options.keys() & {"lora", "lora-scaled"}:
        return "a saved slot does not say which LoRA adapters it was computed with"
    if options.get("cache-prompt") == "false":
        return "its preset turns prompt caching off"
    return None


def keeps_only_a_window(model: Model) -> bool:
    """Tells whether the model has sliding-window layers whose cache keeps only the most recent tokens."""
    return model.header.cache_kind is CacheKind.SLIDING and model.options.get("swa-full") != "true"


def holds_one_window(model: Model, *, has_wrapped_files: bool = False) -> bool:
    """Tells whether the model's child can restore a saved slot only while its other slots are empty.

    This affects a sliding-window model whose slots share a cache. Before llama.cpp 1.0, the saved state of one slot
    includes the whole shared window, so restoring it fails while another slot uses a part of that window.
    `has_wrapped_files` says that the child writes the file format of 1.0, which has no such limit.
    """
    return keeps_only_a_window(model) and model.shares_context and not has_wrapped_files


def is_wrapped(file: Path) -> bool:
    """Tells whether a slot's file has the format of llama.cpp 1.0, which includes checkpoints. It blocks."""
    with file.open("rb") as reader, suppress(struct.error):
        mark, _, _ = _FILE_HEAD.unpack(reader.read(_FILE_HEAD.size))
        first, _, _ = _WRAPPER.unpack(reader.read(_WRAPPER.size))
        return bool(mark == _FILE_MARK and first == _NO_TOKEN)
    return False


def tokens_in(file: Path, count: int) -> list[int]:
    """Returns the tokens in a slot's file. It blocks.

    The list is empty unless the file has a format that we know, exactly `count` tokens, and no media.
    """
    has_wrapper = is_wrapped(file)
    with file.open("rb") as reader, suppress(struct.error):
        mark, _, found = _FILE_HEAD.unpack(reader.read(_FILE_HEAD.size))
        if has_wrapper:
            _, _, found = _WRAPPER.unpack(reader.read(_WRAPPER.size))
        if mark == _FILE_MARK and found == count:
            tokens = list(struct.unpack(f"<{count}i", reader.read(4 * count)))
            return [] if _NO_TOKEN in tokens else tokens
    return []


def _slot_of(listed: dict[str, Any]) -> Slot:
    """Converts one entry of /slots.

    After a request, llama.cpp 1.0 reports the slot's total tokens, while build 9222 reports only the answer's tokens.
    """
    tokens = listed.get("n_prompt_tokens")
    answer_tokens = None
    if tokens is None and isinstance(listed.get("next_token"), list):
        answer_tokens = listed["next_token"][0].get("n_decoded")
    return Slot(listed.get("id_task", -1), listed["id"], listed["is_processing"], tokens, answer_tokens)


class Slots:
    """Acts on the slots of one child. The caller sets the deadlines."""

    def __init__(self, child: Child) -> None:
        self.computed_tokens = 0  # the total that `ask_again` and `hold_exactly` have made the child compute
        self.writing_seconds = 0.0  # the total that the child has reported for `save`
        self._child = child

    async def read(self) -> list[Slot]:
        return [_slot_of(listed) for listed in await self._call("GET", "/slots")]

    async def used(self) -> list[Slot]:
        """Returns the slots that have served a request, the latest first."""
        return sorted((slot for slot in await self.read() if slot.last_task >= 0), reverse=True)

    async def are_asleep(self) -> bool:
        return await self._child.is_asleep()

    async def can_be_saved(self) -> bool:
        """Tells whether the child allows its slots to be saved, restored and erased.

        Builds before 1.0 refuse that for a model with a projector. The test erases a slot, so call this only before the
        child has served a request.
        """
        try:
            await self._child.post("/slots/0?action=erase")
        except ChildRefusal as refusal:
            return refusal.status != 501
        return True

    async def save(self, slot: int, file: Path) -> tuple[int, int]:
        """Writes a slot to a file, and returns how many tokens and how many bytes were written."""
        answer = await self._transfer(slot, "save", file)
        self.writing_seconds += answer.get("timings", {}).get("save_ms", 0) / 1000
        return answer["n_saved"], answer["n_written"]

    async def restore(self, slot: int, file: Path) -> None:
        try:
            await self._transfer(slot, "restore", file)
        except SlotError:
            await self.erase(slot)  # a part of the file may have been loaded
            raise

    async def erase(self, slot: int) -> None:
        await self._call("POST", f"/slots/{slot}?action=erase")

    async def ask_again(self, path: str, body: bytes) -> int | None:
        """Repeats a request with a limit of one token, so that the child loads the request's prompt from its RAM cache.

        It returns the slot that then holds the prompt, or None if the request turns caching off or reached no slot.
        """
        fields: dict[str, object] = dict(msgspec.json.decode(body, type=dict[str, msgspec.Raw]))
        if fields.get("cache_prompt") == msgspec.Raw(b"false"):
            return None
        fields.pop("stream_options", None)
        before = {slot.last_task for slot in await self.used()}
        # The chat parser may refuse such a short answer, but by then the slot is already filled.
        with suppress(SlotError):
            await self._compute(path, fields | dict.fromkeys(_LIMITS, 1) | {"stream": False})
        return next((slot.number for slot in await self.used() if slot.last_task not in before), None)

    async def hold_exactly(self, tokens: list[int], slot: int | None = None) -> int:
        """Makes a slot hold exactly `tokens`, and returns the slot's number.

        If `slot` is None, the child chooses the slot. If a slot holds a longer prompt that starts with `tokens`, the
        child rewinds it by using its checkpoints.
        """
        # The one token that is sampled never enters the cache. The grammar keeps it from being half a character.
        request = {"prompt": tokens, "n_predict": 1, "grammar": 'root ::= "."', "response_fields": _WANTED}
        if slot is not None:
            request["id_slot"] = slot
        return int((await self._compute("/completion", request))["id_slot"])

    async def _compute(self, path: str, request: object) -> Any:
        answer = await self._call("POST", path, request)
        usage = usage_in(msgspec.json.encode(answer))
        if usage:
            self.computed_tokens += usage.input - usage.cached
        return answer

    async def _transfer(self, slot: int, action: str, file: Path) -> Any:
        """Saves or restores a slot. A child opens files only in its router's folder, so `file` is linked there."""
        router = self._child.router
        link = router.folder / file.name
        link.symlink_to(file)
        may_still_write = action == "save"
        try:
            answer = await self._call("POST", f"/slots/{slot}?action={action}", {"filename": link.name})
            may_still_write = False
            return answer
        finally:
            if may_still_write:
                router.block_file(link, self._child.model.name)
            else:
                link.unlink(missing_ok=True)

    async def _call(self, method: str, path: str, body: object = None) -> Any:
        try:
            return await self._child.call(method, path, None if body is None else msgspec.json.encode(body))
        except ChildRefusal as refusal:
            raise SlotError(str(refusal)) from None
