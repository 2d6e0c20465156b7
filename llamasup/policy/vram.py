"""Decides whether a model fits its device at all."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

from llamasup.config.units import show_size


@dataclass(frozen=True)
class Footprint:
    """Holds the bytes that a model takes on its device."""

    weights: int
    context: int = 0
    compute: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.context + self.compute

    @property
    def movable(self) -> int:
        """Returns the bytes that can move to RAM. A layer that moves there takes its part of the cache with it."""
        return self.weights + self.context


class EstimateSource(StrEnum):
    """Says where an estimate comes from."""

    ENGINE = "llama-fit-params"
    FILE_SIZES = "file sizes"
    MEASURED = "measured"
    DECLARED = "declared"


class SidePart(NamedTuple):
    """Describes a part of a model, such as its draft, that is on other cards than the model itself."""

    devices: tuple[str, ...]  # by name
    bytes: int


@dataclass(frozen=True)
class Estimate:
    asked: Footprint
    trimmed: Footprint | None = None  # at the smallest context that --fit would choose, if --fit may shrink it
    may_spill: bool = False  # whether --fit may move layers to system RAM
    source: EstimateSource = EstimateSource.ENGINE
    ram_bytes: int = 0  # what a GPU model uses of system RAM in addition
    private_weights_bytes: int = 0  # the weights in RAM that a process copies, even if it maps their file
    side_parts: tuple[SidePart, ...] = ()  # these are not in the other figures

    @property
    def smallest(self) -> Footprint:
        """Returns the footprint with the context trimmed as far as --fit may trim it."""
        return self.trimmed or self.asked

    @property
    def may_shrink(self) -> bool:
        """Tells whether llama.cpp's --fit may trim the model's context or move layers to RAM.

        It does so if the whole model would leave less than the reserve free.
        """
        return bool(self.trimmed) or self.may_spill

    @property
    def mapped_bytes(self) -> int:
        """Returns the bytes of weights that the model shares with other processes that map the same files into RAM."""
        return self.asked.weights - self.private_weights_bytes

    def corrected(self, measured_bytes: int) -> "Estimate":
        """Returns the estimate, adjusted so that its total is `measured_bytes`."""
        return replace(self.with_overhead(measured_bytes - self.asked.total), source=EstimateSource.MEASURED)

    def with_overhead(self, extra_bytes: int) -> "Estimate":
        """Returns the estimate with `extra_bytes` more in `compute`, for the driver's buffers of a fixed size."""

        def shifted(footprint: Footprint) -> Footprint:
            return replace(footprint, compute=footprint.compute + extra_bytes)

        trimmed = self.trimmed and shifted(self.trimmed)
        return replace(self, asked=shifted(self.asked), trimmed=trimmed)


class Fit(StrEnum):
    FITS = "fits"
    TRIMMED = "trimmed"
    SPILLS = "spills"
    TOO_LARGE = "too_large"


@dataclass(frozen=True)
class Verdict:
    fit: Fit
    estimate: Estimate
    usable_bytes: int
    need_bytes: int  # what it takes of an otherwise empty device
    least_free_bytes: int  # with less free memory than this, the model must not be loaded
    ideal_free_bytes: int  # free memory beyond this makes no difference to the model
    text: str
    margin_bytes: int = 0  # what --fit leaves free beside the model; the two figures of free memory include it


def as_fitted_in_ram(estimate: Estimate, withheld_bytes: int, reserve_bytes: int) -> Estimate:
    """Returns `estimate` for a model that runs from RAM, without `trimmed` if --fit cannot be relied on to trim.

    In RAM, llama.cpp's --fit plans to fill all the physical memory except `reserve_bytes`. It overlooks the weights
    that the process copies to repack them, and the `withheld_bytes` that a cgroup limit or kept models take away. So it
    trims the context enough only if the reserve is larger than these two together.
    """
    overlooked_bytes = withheld_bytes + estimate.private_weights_bytes
    return estimate if overlooked_bytes < reserve_bytes else replace(estimate, trimmed=None)


def judge(estimate: Estimate, total_bytes: int, reserve_bytes: int, max_spill: float) -> Verdict:
    """Says whether a model fits an otherwise empty device: whole, with a trimmed context, or with a part in RAM.

    `reserve_bytes` of the device are not usable. `max_spill` is the largest share of the model's weights and context
    that may go to RAM.
    """
    usable = max(total_bytes - reserve_bytes, 0)
    asked = estimate.asked
    smallest = estimate.smallest
    least = smallest.total - (round(max_spill * smallest.movable) if estimate.may_spill else 0)
    # If --fit may trim or spill the model, it leaves the reserve free in addition to what other programs hold. So the
    # reserve must be free too.
    margin = reserve_bytes if estimate.may_shrink else 0
    if asked.total <= usable:
        fit = Fit.FITS
        text = "fits"
    elif smallest.total <= usable:
        fit = Fit.TRIMMED
        text = "fits with a trimmed context"
    elif least <= usable:
        fit = Fit.SPILLS
        text = f"fits with {(smallest.total - usable) / smallest.movable:.0%} of it in system RAM"
    else:
        fit = Fit.TOO_LARGE
        text = f"needs {show_size(smallest.total)}, and {show_size(usable)} is usable"
    need = min(asked.total, usable)
    return Verdict(fit, estimate, usable, need, least + margin, asked.total + margin, text, margin)


def share_spilled(verdict: Verdict, room_bytes: int) -> float:
    """Returns the share of a model's weights and context that --fit moves to RAM, if only `room_bytes` are free."""
    estimate = verdict.estimate
    smallest = estimate.smallest
    if not (estimate.may_spill and smallest.movable):
        return 0
    return max(smallest.total + verdict.margin_bytes - room_bytes, 0) / smallest.movable


def free_without_ours(total_bytes: int, free_bytes: int, ours_bytes: int) -> int:
    """Returns what would be free once our own models are gone."""
    return min(total_bytes, free_bytes + ours_bytes)


def counted_free(total_bytes: int, reported_free_bytes: int, ours_bytes: int) -> int:
    """Returns the reported free bytes, capped at the total less what our models hold.

    The cap is needed because a suspended card reports all of its memory as free.
    """
    return max(0, min(reported_free_bytes, total_bytes - ours_bytes))


def has_spilled(vram_bytes: int, gtt_bytes: int, need_bytes: int) -> bool:
    """Tells whether the driver moved a model out to system RAM.

    `gtt_bytes` is the system RAM that the driver has mapped for the model. A little is normal, for staging buffers.
    """
    return vram_bytes < 0.9 * need_bytes and gtt_bytes > 0.1 * need_bytes
