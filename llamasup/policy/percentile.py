"""The one percentile that explain, probe and the benchmarks use."""

from collections.abc import Sequence
from math import ceil


def percentile(ordered: Sequence[float], percent: float) -> float:
    """Returns the value at the nearest rank, which is always one that was really seen. The values must be sorted."""
    rank = max(ceil(len(ordered) * percent / 100), 1)
    return ordered[rank - 1]
