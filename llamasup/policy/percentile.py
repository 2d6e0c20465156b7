"""Computes percentiles in the same way wherever they are needed."""

from collections.abc import Sequence
from math import ceil


def percentile(ordered: Sequence[float], percent: float) -> float:
    """Returns the nearest-rank percentile of the sorted values in `ordered`. It never interpolates."""
    rank = max(ceil(len(ordered) * percent / 100), 1)
    return ordered[rank - 1]
