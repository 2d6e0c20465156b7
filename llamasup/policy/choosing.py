"""Chooses a quant and a context size for a new model.

1. The quant is the largest that fits entirely with a context of 32,768 tokens, which is what an agent needs. It has at
   most 8 bits per weight, since more bits gain nothing. On a CPU it has at most 5, since a larger model is slower
   there. If every quant has more bits than that, the fewest bits on offer are the limit.
2. If no quant fits, the context is halved, down to 4,096, before a quant of under 4 bits is considered.
3. The context is then doubled for as long as it fits, up to 65,536 or the model's trained context.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

CONTEXTS = (32768, 16384, 8192, 4096)
LARGEST_CONTEXT = 65536
FEWEST_GOOD_BITS = 4
MOST_BITS = {"gpu": 8, "cpu": 5}

Fits = Callable[[int, int], bool]  # takes a quant's index and a context size


class Chosen(NamedTuple):
    position: int
    context: int


def choose_quant(bits: Sequence[int], device: str, most_tokens: int, fits: Fits) -> Chosen | None:
    """Returns the quant and the context to use, or None if no quant fits.

    `bits` has the bits per weight of each quant, with the smallest quant first. The context is never larger than
    `most_tokens`.
    """
    most_bits = max(MOST_BITS[device], min(bits))
    good = [position for position, each in enumerate(bits) if FEWEST_GOOD_BITS <= each <= most_bits]
    poor = [position for position, each in enumerate(bits) if each < FEWEST_GOOD_BITS]
    for positions in (good, poor):
        for context in dict.fromkeys(min(each, most_tokens) for each in CONTEXTS):
            count = count_that_fit(positions, context, fits)
            if count:
                return _with_more_context(Chosen(positions[count - 1], context), most_tokens, fits)
    return None


def count_that_fit(positions: Sequence[int], context: int, fits: Fits) -> int:
    """Returns how many of the quants at `positions`, which are in order of size, fit with this `context`.

    The search is a bisection, since each call of `fits` downloads a quant's header.
    """
    return bisect_left(positions, True, key=lambda position: not fits(position, context))


def _with_more_context(chosen: Chosen, most_tokens: int, fits: Fits) -> Chosen:
    larger = min(2 * chosen.context, LARGEST_CONTEXT, most_tokens)
    if larger > chosen.context and fits(chosen.position, larger):
        return _with_more_context(Chosen(chosen.position, larger), most_tokens, fits)
    return chosen
