"""Judges whether a server's models fit its devices, beside the host's `keep_loaded` models. It keeps no state."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, repeat
from typing import NamedTuple

from llamasup.config.target import Target
from llamasup.config.units import show_size
from llamasup.engine.models import MemoryReader, ModelSet, ModelSpec, Placement
from llamasup.errors import Code, Refusal
from llamasup.policy import charges, vram
from llamasup.policy.ledger import RAM, Charge, Need, used_bytes
from llamasup.policy.vram import Estimate, Fit, Verdict
from llamasup.supervisor.measurements import Measurements
from llamasup.system.memory import physical_bytes

_OFF_EVERY_CARD = Placement(devices=())


class SideCard(NamedTuple):
    """Holds a card that a model uses only for its draft or its projector, and the bytes that these take there."""

    name: str
    memory: MemoryReader
    bytes: int


class Shortage(NamedTuple):
    """Describes memory of which other programs leave a model too little."""

    where: str  # the name of the server, or of a side card
    memory: MemoryReader
    needed_bytes: int
    room_bytes: int


@dataclass(frozen=True)
class Sizer:
    """Judges and sizes the models of one server.

    The `kept` parameter of its methods is the charges of the host's kept models, as `kept_beside` returns them.
    """

    models: ModelSet
    memory: MemoryReader
    measurements: Measurements

    @classmethod
    def with_devices_found(cls, models: ModelSet, measurements: Measurements) -> "Sizer":
        """Looks for the server's devices, and returns a sizer for them.

        It blocks, and raises LlamasupError if the server must not run.
        """
        return cls(models, models.find_memory(), measurements)

    @property
    def ram(self) -> MemoryReader:
        return self.memory.part(_OFF_EVERY_CARD)

    def memory_of(self, model: ModelSpec) -> MemoryReader:
        return self.memory.part(model.placement)

    def uses_a_gpu(self, model: ModelSpec) -> bool:
        return bool(self.memory_of(model).gpu_sizes)

    def is_off_device(self, model: ModelSpec) -> bool:
        """Tells whether this is a GPU server's model that runs from system RAM."""
        return bool(self.memory.gpu_sizes) and not self.uses_a_gpu(model)

    def cards_of(self, model: ModelSpec) -> list[charges.Card]:
        parts = self.memory_of(model).parts if self.uses_a_gpu(model) else {}
        fixed = model.placement.shares[: len(parts)]
        shares = chain(fixed, repeat(0)) if any(fixed) else repeat(None)
        return [
            charges.Card(key, share, part.ram_share) for (key, part), share in zip(parts.items(), shares, strict=False)
        ]

    def cards_touched_by(self, model: ModelSpec) -> frozenset[str]:
        """Returns the keys of all the cards on which a model takes memory, with those of its draft and projector."""
        side_memory = self.memory.part(Placement(model.side_devices))
        return frozenset((*self.memory_of(model).parts, *side_memory.parts)) - {RAM}

    def side_cards_of(self, estimate: Estimate) -> dict[str, SideCard]:
        """Returns the cards that hold only a model's side parts, such as its draft or its projector, by device key.

        The bytes of a part that is on several cards are divided evenly among them.
        """
        found: dict[str, SideCard] = {}
        for part in estimate.side_parts:
            cards = {name: self.memory.part(Placement((name,))) for name in part.devices}
            for name, card in cards.items():
                for key in card.parts.keys() - {RAM}:
                    so_far = found[key].bytes if key in found else card.process_bytes
                    found[key] = SideCard(name, card, so_far + part.bytes // len(cards))
        return found

    def estimate(self, model: ModelSpec) -> Estimate:
        """Asks the engine what the model needs. It blocks."""
        on_gpu = self.uses_a_gpu(model)
        estimate = model.estimate(on_gpu=on_gpu)
        if model.placement.is_split_by_rows and len(self.memory_of(model).gpu_sizes) > 1:
            estimate = replace(estimate, may_spill=False)
        if on_gpu and model.keeps_weights_in_ram:
            return replace(estimate, ram_bytes=model.estimate(on_gpu=False).asked.total)
        return estimate

    def measured_bytes(self, model: ModelSpec) -> int | None:
        # Earlier releases stored every measurement under the fingerprint.
        return self.measurements.bytes_of(model.measured_as) or self.measurements.bytes_of(model.fingerprint)

    def judge(self, model: ModelSpec, estimate: Estimate, kept: Sequence[Charge] = ()) -> Verdict:
        """Returns the verdict on `model`. If its memory was ever measured, `estimate` is first corrected by that."""
        measured_bytes = self.measured_bytes(model)
        if measured_bytes:
            return self._judge_whole(model, estimate.corrected(measured_bytes), kept)
        return self.judge_as_it_is(model, estimate, kept)

    def judge_as_it_is(self, model: ModelSpec, estimate: Estimate, kept: Sequence[Charge] = ()) -> Verdict:
        """Returns the verdict on `model` without any measurement, by `estimate` and what the driver takes beside it."""
        process_bytes = 0 if model.memory_is_declared else self.memory_of(model).process_bytes
        return self._judge_whole(model, estimate.with_overhead(process_bytes), kept)

    def _judge_whole(self, model: ModelSpec, estimate: Estimate, kept: Sequence[Charge]) -> Verdict:
        memory = self.memory_of(model)
        kept_bytes = self.kept_bytes_beside(model, kept)
        reserve_bytes = len(memory.parts) * self._reserve_for(model)
        total_bytes = memory.total_bytes() - kept_bytes
        if not self.uses_a_gpu(model):
            estimate = vram.as_fitted_in_ram(estimate, physical_bytes() - total_bytes, self.models.reserve_bytes)
        verdict = vram.judge(estimate, total_bytes, reserve_bytes, self.models.server.max_spill)
        overflow = self._why_a_side_part_is_too_large(estimate, kept)
        if overflow and verdict.fit is not Fit.TOO_LARGE:
            return replace(verdict, fit=Fit.TOO_LARGE, text=overflow)
        if kept_bytes and verdict.fit is not Fit.FITS:
            return replace(verdict, text=f"{verdict.text}, beside {show_size(kept_bytes)} of keep_loaded models")
        return verdict

    def kept_bytes_beside(self, model: ModelSpec, kept: Sequence[Charge]) -> int:
        """Returns the bytes that the kept models use on the devices of `model`.

        Weights that `model` maps too are left out, since the two share that memory.
        """
        mapped_as = self._mapped_as(model)
        used = used_bytes(charge for charge in kept if not mapped_as or charge.shared_as != mapped_as)
        return sum(used[device] for device in self.memory_of(model).parts)

    def need_of(
        self, model: ModelSpec, verdict: Verdict, kept: Sequence[Charge], readings: Mapping[str, int] | None = None
    ) -> Need:
        """Returns the model's charges, and the room on each of its devices.

        `readings`, if given, has the bytes that other programs leave free on each device.
        """
        reserve_bytes = self._reserve_for(model)
        rooms = {key: max(part.total_bytes() - reserve_bytes, 0) for key, part in self.memory_of(model).parts.items()}
        if RAM not in rooms:
            rooms[RAM] = self.ram.total_bytes()
        side_cards = self.side_cards_of(verdict.estimate)
        rooms |= {key: self._room_on(card) for key, card in side_cards.items()}
        for key, free_bytes in (readings or {}).items():
            # --fit leaves the reserve free in addition to what other programs hold.
            is_fitted = verdict.estimate.may_shrink and key in self.memory_of(model).parts
            margin_bytes = reserve_bytes if is_fitted else 0
            rooms[key] = min(rooms[key], max(free_bytes - margin_bytes, 0))
        need = charges.need_of(verdict, self.cards_of(model), rooms, kept, self._mapped_as(model))
        side_charges = [Charge(key, card.bytes) for key, card in side_cards.items()]
        return Need((*need.charges, *side_charges), {key: rooms[key] for key in (*need.rooms, *side_cards)})

    def shortage_on_a_side_card(
        self, estimate: Estimate, kept: Sequence[Charge], readings: Mapping[str, int]
    ) -> Shortage | None:
        """Returns the first card on which other programs leave no room for a draft or a projector, or else None."""
        for key, card in self.side_cards_of(estimate).items():
            room_bytes = max(readings[key] - used_bytes(kept)[key], 0)
            if card.bytes > room_bytes:
                return Shortage(card.name, card.memory, card.bytes, room_bytes)
        return None

    def refusal_for(self, model: ModelSpec, verdict: Verdict) -> Refusal | None:
        """Returns the error for a model that can never fit, or None if it can fit."""
        if verdict.fit is not Fit.TOO_LARGE:
            return None
        where = f"{self.models.server_name} ({self.memory_of(model).description})"
        fix = "Use a smaller quant or context; `llamasup check` shows what would fit."
        if model.memory_is_declared:
            fix = "Use a smaller model, or correct its `memory`."
        return Refusal(Code.MODEL_TOO_LARGE, f"{model.name} does not fit {where}: it {verdict.text}. {fix}")

    def _why_a_side_part_is_too_large(self, estimate: Estimate, kept: Sequence[Charge]) -> str | None:
        """Says which card has no room for the model's draft or projector beside the kept models.

        The result is None if every such card has room.
        """
        for key, card in self.side_cards_of(estimate).items():
            usable_bytes = max(self._room_on(card) - used_bytes(kept)[key], 0)
            if card.bytes > usable_bytes:
                return f"needs {show_size(card.bytes)} on {card.name}, and {show_size(usable_bytes)} is usable there"
        return None

    def _room_on(self, card: SideCard) -> int:
        return max(card.memory.total_bytes() - self.models.reserve_bytes, 0)

    def _reserve_for(self, model: ModelSpec) -> int:
        """Returns the bytes to keep free on each of the model's devices. It is zero for a GPU server's model in RAM."""
        return 0 if self.is_off_device(model) else self.models.reserve_bytes

    def _mapped_as(self, model: ModelSpec) -> str:
        is_mapped = model.maps_weights and not self.uses_a_gpu(model)
        return " ".join(map(str, model.files)) if is_mapped else ""


class KeptModel(NamedTuple):
    sizer: Sizer
    model: ModelSpec
    estimate: Estimate

    @property
    def target(self) -> Target:
        return Target(self.sizer.models.server_name, self.model.name)


def kept_beside(server: str, model: ModelSpec, all_kept: Iterable[KeptModel]) -> list[Charge]:
    """Returns the charges of the kept models that `model` must fit beside.

    The kept models are ordered by server name, and then as in `keep_loaded`. If `model` is itself kept, only those
    before it in that order count. A kept model that does not fit is charged nothing.
    """
    kept: list[Charge] = []
    for sizer, other, estimate in sorted(all_kept, key=lambda each: each.sizer.models.server_name):
        if (sizer.models.server_name, other.name) == (server, model.name):
            break
        verdict = sizer.judge(other, estimate, kept)
        if verdict.fit is not Fit.TOO_LARGE:
            kept += sizer.need_of(other, verdict, kept).charges
    return kept
