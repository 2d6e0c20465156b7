"""Computes statistics of a target or a pool from the history.

They cover the latest requests, not a span of time, so they suit both light and heavy traffic.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Reversible, Sequence
from heapq import merge
from itertools import islice
from statistics import fmean

from llamasup.config.target import Target
from llamasup.fleet.fleet import Fleet
from llamasup.history.trace import Attempt, Trace
from llamasup.policy.pacer import Ceiling
from llamasup.policy.percentile import percentile
from llamasup.policy.pools import was_skipped_as_full
from llamasup.protocol.views.explain import Spread

# Current figures use only this many of the latest requests, since the whole history would hide a recent change.
LATEST = 100


def spread(values: Iterable[float]) -> Spread | None:
    ordered = sorted(values)
    return Spread(p50=percentile(ordered, 50), p95=percentile(ordered, 95)) if ordered else None


def working_seconds(attempts: Iterable[Attempt]) -> list[float]:
    """Returns how long each attempt held a slot or a key. Failed attempts are left out."""
    return [max((attempt.seconds or 0) - attempt.waited, 0) for attempt in attempts if not attempt.has_failed]


def ceiling_of(fleet: Fleet, target: Target) -> Ceiling | None:
    """Returns the most calls that a target can take in a minute, or None if this host knows of no limit.

    The latency is that of the target's latest answers. For a `url` server, whose models share its limits, the answers
    of all its models count.
    """
    backend = fleet.backends[target.server]
    attempts = fleet.history.attempts
    if backend.rules.lists_its_models:
        histories = [attempts.get(fleet.real_target(target), ())]
    else:
        histories = [kept for name, kept in attempts.items() if name.server == target.server]
    return backend.ceiling(target, _mean_latency(histories))


def _mean_latency(histories: Iterable[Reversible[Attempt]]) -> float | None:
    """Returns the mean working time of the latest answers, or None if there are none.

    The mean is used because it, and not the median, determines how many calls a slot can serve in a minute.
    """
    newest_first = merge(*map(reversed, histories), key=lambda each: each.started + (each.seconds or 0), reverse=True)
    answers = list(islice((attempt for attempt in newest_first if not attempt.has_failed), LATEST))
    return fmean(working_seconds(answers)) if answers else None


class Traffic:
    """Holds the requests that a pool served last, in the order in which they ended."""

    def __init__(self, served: Sequence[Trace], now: float) -> None:
        self.served = served
        self.count = len(served)
        self.seconds = now - _end_of(served[0]) if served else 0
        self._by_target = Counter(trace.target for trace in served)
        self._latest = served[-LATEST:]
        latest_seconds = now - _end_of(self._latest[0]) if served else 0
        self.per_minute = 60 * (len(self._latest) - 1) / latest_seconds if latest_seconds and self.count > 1 else None

    def share_of(self, targets: Iterable[Target], among: Iterable[Target] | None = None) -> float | None:
        """Returns the fraction of the requests that `targets` served, or None if there were no requests.

        If `among` is given, only the requests that those targets served are counted.
        """
        whole = self.count if among is None else sum(self._by_target[target] for target in among)
        return sum(self._by_target[target] for target in targets) / whole if whole else None

    def found_full(self, targets: Collection[Target]) -> float:
        """Returns the fraction of the latest requests that queued for `targets`, or skipped one because it was full."""
        held_up = [trace for trace in self._latest if _found_full(trace, targets)]
        return len(held_up) / len(self._latest) if self._latest else 0


def _end_of(trace: Trace) -> float:
    return trace.arrived + (trace.seconds or 0)


def _found_full(trace: Trace, targets: Collection[Target]) -> bool:
    if trace.target in targets:
        return not trace.queued_for.isdisjoint(targets)
    return any(was_skipped_as_full(target, trace.skipped) for target in targets)
