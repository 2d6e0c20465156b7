"""Describes a server's models and memory for status. It changes nothing."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from llamasup.config.units import show_size
from llamasup.engine import Instance
from llamasup.engine.models import ModelSpec
from llamasup.errors import Code
from llamasup.policy.ledger import Charge, used_bytes
from llamasup.policy.reason import Reason
from llamasup.policy.swap_state import Phase, Resident
from llamasup.policy.vram import has_spilled
from llamasup.protocol.views.status import MemoryView, ModelState, ModelView, SharedCacheView
from llamasup.supervisor._guard import Guard
from llamasup.supervisor._readings import MemoryUse
from llamasup.supervisor.schedule import target_of
from llamasup.supervisor.sizer import Sizer
from llamasup.system.memory import Usage


def state_of(model: ModelSpec, resident: Resident | None, why_down: Reason | None) -> ModelState:
    if resident:
        return ModelState(resident.phase)
    if model.unavailable:
        return ModelState.UNAVAILABLE
    if not why_down or why_down.code is Code.GPU_LENT:
        return ModelState.UNLOADED
    if why_down.code is Code.MODEL_TOO_LARGE:
        return ModelState.TOO_LARGE
    return ModelState.FAILED if why_down.code is Code.LOAD_FAILED else ModelState.DOWN


def add_process(view: ModelView, instance: Instance, resident: Resident, usage: Usage | None, guard: Guard) -> None:
    """Fills in the fields that a model has only while it has a process."""
    view.pid = instance.pid
    view.running = len(resident.leases)
    view.frozen = instance.is_frozen
    view.memory_bytes = usage.bytes if usage else resident.need_bytes
    view.shared_cache = None
    if resident.cache:
        view.shared_cache = SharedCacheView(
            tokens=resident.cache.size.tokens, reserved_tokens=resident.cache.reserved_tokens
        )
    view.spilled = False
    view.notes = []
    if usage and instance.is_well and has_spilled(usage.bytes, usage.gtt_bytes, resident.need_bytes):
        view.spilled = True
        view.notes.append(f"the driver moved {show_size(usage.gtt_bytes)} of it to system RAM (GTT), so it is slow")
    asked_context = instance.spec.context_length or 0
    if instance.context_length and instance.context_length < asked_context:
        view.notes.append(f"context trimmed from {asked_context} to {instance.context_length} to fit")
    if guard.sizer.is_off_device(instance.spec):
        view.notes.append("runs from system RAM")
    spill_note = guard.spill_note(instance.spec)
    if spill_note:
        view.notes.append(spill_note)


def add_turn(view: ModelView, resident: Resident, turn: tuple[str, float] | None, loan: Reason | None) -> None:
    """Fills in the fields that say why a loaded model is draining, and which model replaces it.

    `turn` has the name of the replacing model and the seconds that are left of this model's turn. It is None if no
    model is waiting to replace this one. `loan` gives the present terms of the GPU's loan, which may have changed since
    the model began to drain for the loan.
    """
    if resident.retiring and resident.phase is Phase.LOADED:
        reason = loan if loan and resident.retiring.code == Code.GPU_LENT else resident.retiring
        view.draining = reason.text
    if turn:
        view.successor, seconds_left = turn
        view.turn_seconds_left = round(seconds_left, 1)


def memory_view(sizer: Sizer, use: MemoryUse | None, residents: Iterable[Resident]) -> MemoryView:
    """Describes a server's memory from the reading `use`, or from the charges of `residents` if `use` is None."""
    parts = _read_parts(use) if use else _charged_parts(residents, sizer.memory.parts)
    by_target: Counter[str] = Counter()
    for key, part_bytes in parts:
        if part_bytes:
            by_target[str(target_of(key))] += part_bytes
    listed_bytes = sum(sizer.memory.gpu_sizes.values())  # zero for system RAM
    total_bytes = use.reading.total_bytes if use else listed_bytes
    if listed_bytes:
        # NVML's total includes what the driver keeps for itself, which would look like another program's memory.
        total_bytes = min(total_bytes, listed_bytes)
    return MemoryView(
        device=sizer.memory.description,
        total_bytes=total_bytes,
        reserve_bytes=sizer.models.reserve_bytes,
        models_bytes=by_target.total(),
        others_bytes=max(0, total_bytes - use.free_bytes - use.ours_bytes) if use else None,
        measured=bool(use and use.is_measured),
        suspended=bool(use and use.reading.suspended),
        by_target=dict(by_target),
    )


def _read_parts(use: MemoryUse) -> Iterator[tuple[str, int]]:
    return ((key, usage.bytes) for key, usage in use.ours.items())


def _charged_parts(residents: Iterable[Resident], devices: Collection[str]) -> Iterator[tuple[str, int]]:
    """Yields each resident's key, and the bytes that are charged to it on `devices`.

    Weights that several residents share are charged to the first of those residents.
    """
    charges: list[Charge] = []
    for resident in residents:
        before_bytes = used_bytes(charges).total()
        charges += [charge for charge in resident.charges if charge.device in devices]
        yield resident.model, used_bytes(charges).total() - before_bytes
