"""Decides how much memory a model is charged on each device, given the `keep_loaded` models that are there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from llamasup.policy.ledger import RAM, Charge, Need, used_bytes
from llamasup.policy.vram import Fit, Verdict


@dataclass(frozen=True)
class Card:
    key: str  # identifies the card, and is the same for every server that uses it
    share: float | None = None  # the part of the model that goes on this card, if the model's settings fix it
    ram_share: float = 0  # the fraction of the card's memory that is really system RAM, as on an APU


def need_of(
    verdict: Verdict, cards: Sequence[Card], rooms: Mapping[str, int], kept: Sequence[Charge], mapped_as: str = ""
) -> Need:
    """Returns the memory that a model needs on each device.

    `rooms` has the room of each device, and `kept` has the charges of the `keep_loaded` models. If `cards` is empty,
    the model runs from RAM. `mapped_as` identifies the model's weight files if it memory-maps them.

    The charges are capped at what the kept models leave free. The cap is safe because the guard has already judged that
    the model can run in that much memory, and because the part of a GPU model that is in RAM can be paged out.
    """
    taken = used_bytes(charge for charge in kept if not mapped_as or charge.shared_as != mapped_as)
    left = {device: max(room - taken[device], 0) for device, room in rooms.items()}
    if not cards:
        size = min(verdict.need_bytes, left[RAM])
        mapped = min(verdict.estimate.mapped_bytes, size) if mapped_as else 0
        return Need((Charge(RAM, mapped, mapped_as), Charge(RAM, size - mapped)), rooms)
    size = min(verdict.need_bytes, sum(left[card.key] for card in cards))
    # Unless it is told otherwise, llama.cpp divides a model in proportion to what is free.
    weights = [left[card.key] if card.share is None else card.share for card in cards]
    sizes = [int(size * weight // (sum(weights) or 1)) for weight in weights]
    charges = [Charge(card.key, part) for card, part in zip(cards, sizes, strict=True)]
    in_ram = bytes_off_the_cards(verdict) + sum(card.ram_share * part for card, part in zip(cards, sizes, strict=True))
    if in_ram:
        charges.append(Charge(RAM, min(round(in_ram), left[RAM])))
    return Need(tuple(charges), {charge.device: rooms[charge.device] for charge in charges})


def bytes_off_the_cards(verdict: Verdict) -> int:
    """Returns what a GPU model keeps in system RAM, by its settings or because --fit moves it there."""
    estimate = verdict.estimate
    return estimate.ram_bytes + (estimate.smallest.total - verdict.usable_bytes if verdict.fit is Fit.SPILLS else 0)
