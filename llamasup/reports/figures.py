"""What the history says of a target or a pool, in figures. Windows are counted in requests, to suit any pace."""

from collections import Counter
from collections.abc import Collection, Iterable, Reversible, Sequence
from dataclasses import dataclass
from heapq import merge
from itertools import islice
from statistics import fmean

from llamasup.protocol.call import Attempt, Trace

LATEST = 100  # what speaks for the present, where the whole history would hide a change

_FULL = ("busy", "keys_busy", "slots_busy", "cache_full")


@dataclass(frozen=True)
class Spread:
    p50: float
    p95: float


def spread(values: Iterable[float]) -> Spread | None:
    ordered = sorted(values)
    return Spread(ordered[len(ordered) // 2], ordered[len(ordered) * 95 // 100]) if ordered else None


def working_seconds(attempts: Iterable[Attempt]) -> list[float]:
    """How long each answer held a slot or a key."""
    return [max((attempt.seconds or 0) - attempt.waited, 0) for attempt in attempts if not attempt.has_failed]


def mean_latency(histories: Iterable[Reversible[Attempt]]) -> float | None:
    """Of the latest answers. The mean, since that and not the median sets how many calls a slot can take."""
    newest_first = merge(*map(reversed, histories), key=lambda each: each.started + (each.seconds or 0), reverse=True)
    answers = list(islice((attempt for attempt in newest_first if not attempt.has_failed), LATEST))
    return fmean(working_seconds(answers)) if answers else None


class Traffic:
    """The requests that a pool served last, in the order in which they ended."""

    def __init__(self, served: Sequence[Trace], now: float) -> None:
        self.served, self.count = served, len(served)
        self.by_target = Counter(trace.target for trace in served)
        self.seconds = now - _ended(served[0]) if served else 0
        self.latest = served[-LATEST:]
        span = now - _ended(self.latest[0]) if served else 0
        self.per_minute = 60 * (len(self.latest) - 1) / span if span and self.count > 1 else None

    def share_of(self, targets: Iterable[str], among: Iterable[str] | None = None) -> float | None:
        whole = self.count if among is None else sum(self.by_target[target] for target in among)
        return sum(self.by_target[target] for target in targets) / whole if whole else None

    def found_full(self, targets: Collection[str]) -> float:
        """The share of the latest requests that queued for these targets, or that policy sent past them as full."""
        return sum(_found_full(trace, targets) for trace in self.latest) / (len(self.latest) or 1)


def _ended(trace: Trace) -> float:
    return trace.arrived + (trace.seconds or 0)


def _found_full(trace: Trace, targets: Collection[str]) -> bool:
    if trace.target in targets:
        return trace.queued > trace.swapping
    return any(target in trace.skipped and trace.skipped[target].code in _FULL for target in targets)
