"""Predicts the gap between an answer and its conversation's next request.

The prediction starts from the gaps of real coding agents, which depend above all on whether the answer ended in a tool
call. A conversation's own gaps count for more as more of them are seen, and old ones count for less than new ones.
They take over much sooner if the latest tool calls were all about equally long.
"""

from bisect import bisect_left
from collections import deque
from itertools import islice, pairwise
from math import inf, log1p, pow

LONGEST_GAP_SECONDS = 600  # after a longer gap, no next request is expected
# Gaps are counted in buckets that end at these seconds.
EDGES = (0.25, 0.5, 1, 1.5, 2, 3, 4.5, 7, 10, 15, 20, 30, 45, 60, 90, 150, 300, LONGEST_GAP_SECONDS)
_MIDDLES = tuple((start + end) / 2 for start, end in pairwise((0, *EDGES, inf)))

# The starting distribution weighs as much as this many observed gaps. After a tool call it weighs more, since tools
# differ from call to call, whereas a script repeats its gaps.
WEIGHT_AFTER_A_TOOL_CALL = 12
WEIGHT_AFTER_A_FINISHED_ANSWER = 2
# An agent may also run one tool again and again, and a hold that is too short for that tool then misses every time. So
# the weight after a tool call is divided by this for each of the latest gaps that repeats the others.
DIVISOR_FOR_A_REPEAT = 4
MOST_REPEATS = 3
QUICK_TOOL_SECONDS = 0.5  # quicker tool calls often come in a row by chance, and do not count as repeats
FADING = 0.99
_REMEMBERED = 40
_WEIGHTS_BY_AGE = tuple(FADING**age for age in range(_REMEMBERED))

# The share of next turns that come within so many seconds, in 710 public sessions of Claude Code.
_AFTER_A_TOOL_CALL = ((0, 0), (1, 0.47), (3, 0.65), (10, 0.79), (30, 0.86), (60, 0.90), (600, 0.99))
_AFTER_A_FINISHED_ANSWER = ((0, 0), (1, 0.13), (3, 0.16), (10, 0.17), (30, 0.21), (60, 0.27), (200, 0.5), (600, 0.65))
# Each of the two neighbouring buckets gets this share of a gap's weight, since the next gap will be only about as long.
_SHARE_OF_A_NEIGHBOUR = 0.2


def _weights_of(shares: tuple[tuple[float, float], ...], weight: float) -> list[float]:
    """Spreads `weight` over the buckets, following the published `shares`.

    Gaps have a heavy tail: the longer one has lasted, the longer it is likely to go on. So between two published points
    the share of longer gaps falls as a power of the time. A straight line would make a return seem ever more imminent.
    """

    def share_within(seconds: float) -> float:
        (start, low), (end, high) = next(pair for pair in pairwise(shares) if seconds <= pair[1][0])
        progress = (log1p(seconds) - log1p(start)) / (log1p(end) - log1p(start))
        return 1 - (1 - low) * pow((1 - high) / (1 - low), progress)

    totals = [0, *map(share_within, EDGES), 1]
    return [weight * (after - before) for before, after in pairwise(totals)]


_PRIORS = {
    True: _weights_of(_AFTER_A_TOOL_CALL, WEIGHT_AFTER_A_TOOL_CALL),
    False: _weights_of(_AFTER_A_FINISHED_ANSWER, WEIGHT_AFTER_A_FINISHED_ANSWER),
}


class Gaps:
    """Holds the gaps after one kind of answer, in one conversation."""

    def __init__(self, *, after_a_tool_call: bool) -> None:
        self._is_after_a_tool_call = after_a_tool_call
        self._prior = _PRIORS[after_a_tool_call]
        self._seen: deque[float] = deque(maxlen=_REMEMBERED)  # in seconds, the latest first
        self._all_seen = [0] * len(self._prior)  # how many gaps have ever fallen into each bucket
        self._known_weights: list[float] | None = None

    def on_gap(self, seconds: float) -> None:
        if seconds < 0:  # a request that was put back may be older than its conversation's last answer
            return
        self._seen.appendleft(seconds)
        self._all_seen[bisect_left(EDGES, seconds)] += 1
        self._known_weights = None

    def latest(self, count: int) -> list[float]:
        """Returns the seconds of the last `count` gaps, or of fewer if there have not been that many."""
        return list(islice(self._seen, count))

    def chance_within(self, seconds: float, *, elapsed: float = 0) -> float:
        """Returns the chance that the next request comes within `seconds` more, after `elapsed` seconds without it."""
        weights = self._weights()
        return 1 - _weight_beyond(weights, elapsed + seconds) / _weight_beyond(weights, elapsed)

    def lasting_chance_within(self, seconds: float) -> float:
        """Returns the chance of a gap of at most `seconds`, with old gaps counting as much as new ones.

        This tells a conversation with one long gap in fifty from one with none in five hundred, which the recent gaps
        alone cannot.
        """
        weights = [prior + seen for prior, seen in zip(self._prior, self._all_seen, strict=True)]
        return 1 - _weight_beyond(weights, seconds) / sum(weights)

    def mean_capped_at(self, seconds: float) -> float:
        """Returns the mean gap, with every gap that is longer than `seconds` counted as that long."""
        weights = self._weights()
        total = sum(weight * min(middle, seconds) for weight, middle in zip(weights, _MIDDLES, strict=True))
        return total / sum(weights)

    def best_hold(self, worth_seconds: float) -> float:
        """Returns for how many seconds an idle model should be held for the conversation's next request.

        `worth_seconds` is the time that is saved if the request comes during the hold. The best hold has the largest
        expected gain, which is `worth_seconds` times the chance of that, less the expected time spent waiting.
        """
        weights = self._weights()
        left = sum(weights)
        gain = 0.0
        best_gain = 0.0
        best: float = 0
        for (start, end), weight in zip(pairwise((0, *EDGES)), weights, strict=False):
            gain += weight * worth_seconds - (left - weight / 2) * (end - start)
            left -= weight
            if gain > best_gain:
                best_gain = gain
                best = end
        return best

    def _weights(self) -> list[float]:
        """Returns the weight of each bucket, followed by the weight of gaps beyond the last edge."""
        if self._known_weights is None:
            repeats = _count_repeats(self.latest(MOST_REPEATS + 1)) if self._is_after_a_tool_call else 0
            weights = [weight / DIVISOR_FOR_A_REPEAT**repeats for weight in self._prior]
            seen: dict[int, float] = {}
            for seconds, weight in zip(self._seen, _WEIGHTS_BY_AGE, strict=False):
                bucket = bisect_left(EDGES, seconds)
                seen[bucket] = seen.get(bucket, 0) + weight
            for bucket, weight in seen.items():
                weights[bucket] += weight * (1 - 2 * _SHARE_OF_A_NEIGHBOUR)
                weights[max(bucket - 1, 0)] += weight * _SHARE_OF_A_NEIGHBOUR
                weights[min(bucket + 1, len(EDGES))] += weight * _SHARE_OF_A_NEIGHBOUR
            self._known_weights = weights
        return self._known_weights


def _count_repeats(latest: list[float]) -> int:
    """Returns how many gaps before the first of `latest` were about as long as it, without a break.

    Gaps are about equally long if they all fall into two neighbouring buckets.
    """
    buckets = set()
    alike = 0
    for seconds in latest:
        buckets.add(bisect_left(EDGES, seconds))
        if seconds <= QUICK_TOOL_SECONDS or max(buckets) - min(buckets) > 1:
            break
        alike += 1
    return max(alike - 1, 0)


def _weight_beyond(weights: list[float], seconds: float) -> float:
    bucket = bisect_left(EDGES, seconds)
    if bucket == len(EDGES):
        return weights[-1]
    start = EDGES[bucket - 1] if bucket else 0
    return sum(weights[bucket + 1 :]) + weights[bucket] * (EDGES[bucket] - seconds) / (EDGES[bucket] - start)
