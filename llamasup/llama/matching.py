"""Decides which of the host's cards is behind each device that llama.cpp lists. It does no I/O."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from llamasup.config.units import MIB
from llamasup.llama.build import Device


@dataclass(frozen=True, eq=False)
class DriverCard:
    """Holds what a driver says about one AMD or NVIDIA card."""

    address: str  # its PCI address, or "" if that is unknown
    total_bytes: int  # zero if its memory cannot be read
    gtt_bytes: int = 0  # the system RAM that an AMD card may borrow
    nvidia_name: str | None = None  # None for an AMD card


@dataclass(frozen=True)
class Match:
    """Holds what is known of the hardware behind one device that llama.cpp lists.

    `card` is the card whose driver reports the device's memory, or None if no such card is known. `ram_share` is the
    fraction of the device's memory that is really system RAM.
    """

    card: DriverCard | None = None
    ram_share: float = 0


def match_cards(
    devices: Sequence[Device], cards: Sequence[DriverCard], addresses: Mapping[str, str]
) -> dict[str, Match]:
    """Returns a match for each device, by name. `addresses` has the PCI addresses that are known, by device name.

    A device is matched to a card by its address if possible. Failing that, an NVIDIA device is matched by its name, and
    any other device by its size.

    An APU is matched to no card, because the size that llama.cpp lists for it includes GTT (borrowed system RAM). Its
    driver's counters are then not read, so its normal use of GTT is never mistaken for a model that has spilled out of
    VRAM.
    """
    matches = {device.name: Match() for device in devices}
    for back_end in {device.back_end for device in devices}:  # two back ends may list the same card
        own = [device for device in devices if device.back_end == back_end]
        matches |= _match_one_back_end(own, cards, addresses)
    return matches


def needs_addresses(devices: Sequence[Device], cards: Sequence[DriverCard]) -> bool:
    """Tells whether PCI addresses are needed to match devices to cards, because names and sizes are ambiguous.

    They are ambiguous if one device resembles two cards, or if two devices of the same back end resemble one card.
    """
    alike = [
        (device, card)
        for device in devices
        for card in cards
        if _has_the_name_of(device, card) or _has_about_the_size_of(device, card)
    ]
    devices_with_a_card = {device.name for device, _ in alike}
    cards_with_a_device = {(device.back_end, card) for device, card in alike}
    return len(devices_with_a_card) < len(alike) or len(cards_with_a_device) < len(alike)


def _match_one_back_end(
    devices: list[Device], cards: Sequence[DriverCard], addresses: Mapping[str, str]
) -> dict[str, Match]:
    """Matches the devices of one back end to cards: first by PCI address, then by name, and then by size.

    Each step considers only the devices and the cards that the earlier steps left unmatched.
    """
    matches: dict[str, Match] = {}
    cards_left = list(cards)
    for device in devices:
        for card in cards:
            if card.address and card.address == addresses.get(device.name):
                matches[device.name] = _match_at_address(device, card)
                cards_left = [other for other in cards_left if other is not card]

    nvidia = [device for device in devices if _is_nvidia(device, cards)]
    others = [device for device in devices if device not in nvidia]
    amd_cards = [card for card in cards_left if card.nvidia_name is None]
    # CUDA's total leaves out the driver's reserve, which differs between equal cards, so sizes say nothing here.
    matches |= _pair(_unmatched(nvidia, matches), cards_left, _has_the_name_of)
    matches |= _pair(_unmatched(others, matches), amd_cards, _has_the_size_of)

    taken = [match.card for match in matches.values()]
    amd_cards = [card for card in amd_cards if card not in taken]
    for device in _unmatched(others, matches):
        ram_share = _share_of_gtt(device, amd_cards)
        if ram_share:
            matches[device.name] = Match(ram_share=ram_share)
    return matches | _pair(_unmatched(others, matches), amd_cards, _has_about_the_size_of)


def _unmatched(devices: list[Device], matches: Mapping[str, Match]) -> list[Device]:
    return [device for device in devices if device.name not in matches]


def _match_at_address(device: Device, card: DriverCard) -> Match:
    if card.nvidia_name is not None:
        return _match_to(card)
    ram_share = _share_of_gtt(device, [card])
    if ram_share or not _has_about_the_size_of(device, card):
        return Match(ram_share=ram_share)
    return Match(card)


def _match_to(card: DriverCard) -> Match:
    # NVML lists a DGX Spark's GPU, but cannot read its memory, which is the system's RAM.
    return Match(card) if card.total_bytes else Match(ram_share=1)


def _pair(
    devices: list[Device], cards: list[DriverCard], is_like: Callable[[Device, DriverCard], bool]
) -> dict[str, Match]:
    """Pairs each device with the card that it resembles according to `is_like`, and leaves out the other devices.

    Several identical cards are paired with their devices in order, but only if there are as many devices as cards.
    Under Vulkan, identical cards are not paired at all. Their order is not known there, since Mesa lists the card that
    drives the display first.
    """
    matches = {}
    for device in devices:
        candidates = [card for card in cards if is_like(device, card)]
        twins = [other for other in devices if any(is_like(other, card) for card in candidates)]
        is_order_known = len(twins) == 1 or device.back_end != "Vulkan"
        are_all_alike = all(is_like(twin, card) for twin in twins for card in candidates)
        if candidates and len(candidates) == len(twins) and are_all_alike and is_order_known:
            matches[device.name] = _match_to(candidates[twins.index(device)])
    return matches


def _share_of_gtt(device: Device, cards: Sequence[DriverCard]) -> float:
    """Returns the fraction of an APU's memory that it borrows from system RAM, or zero for any other device.

    A device is an APU if its listed size is about that of a card's GTT, or of its GTT and VRAM together. But if some
    card's VRAM alone matches that size as well or better, the device is a discrete card.
    """
    shares = {}  # by the size that a card would be listed with
    for card in cards:
        if card.gtt_bytes:
            shares[card.total_bytes + card.gtt_bytes] = card.gtt_bytes / device.total_bytes
            shares[card.gtt_bytes] = 1  # ROCm reports only the GTT as an APU's size
    # VRAM wins a tie, since some kernels make a discrete card's GTT as large as its VRAM.
    vram_sizes = [card.total_bytes for card in cards]
    sizes = [size for size in (*vram_sizes, *shares) if _is_about(size, device.total_bytes)]
    nearest = min(sizes, key=lambda size: abs(size - device.total_bytes), default=None)
    return 0 if nearest is None or nearest in vram_sizes else shares[nearest]


def _is_nvidia(device: Device, cards: Sequence[DriverCard]) -> bool:
    # The names of Tesla, Quadro and TITAN cards may lack the maker's.
    is_named_by_nvml = any(_has_the_name_of(device, card) for card in cards)
    return is_named_by_nvml or device.back_end == "CUDA" or "NVIDIA" in device.description


def _has_the_name_of(device: Device, card: DriverCard) -> bool:
    return device.description == card.nvidia_name


def _has_the_size_of(device: Device, card: DriverCard) -> bool:
    return device.total_bytes // MIB == card.total_bytes // MIB


def _has_about_the_size_of(device: Device, card: DriverCard) -> bool:
    return _is_about(card.total_bytes, device.total_bytes)


def _is_about(size_bytes: int, other_bytes: int) -> bool:
    return abs(size_bytes - other_bytes) < 0.01 * other_bytes
