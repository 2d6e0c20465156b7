"""Estimates how many tokens one request may take in a cache that a model's slots share."""

from collections import deque
from dataclasses import dataclass
from enum import Enum, auto

from llamasup.policy.percentile import percentile

# After this many overflows a request runs alone, so any further overflow is caused by the request itself.
MAX_OVERFLOWS = 2

# Agents set limits of tens of thousands of tokens and use a few hundred. So a request's limit is used as the expected
# length of its answer only if it is at most this.
BELIEVED_LIMIT = 1024
# Until longer answers have been seen, an answer is expected to take the request's context divided by this.
FIRST_GUESS_SHARE = 8
LONGEST_FIRST_GUESS = 2048
REMEMBERED_ANSWERS = 20
EXPECTED_PERCENTILE = 90


class Basis(Enum):
    """Says how the size of a prompt is known."""

    BOUND = auto()  # an upper bound on the number of tokens
    COUNTING = auto()  # still the upper bound, while the model counts the tokens
    ROUGH = auto()  # the best estimate that is available
    EXACT = auto()


@dataclass(eq=False, slots=True)
class Demand:
    """Describes what a request will put into the cache.

    While its ticket is queued or holds a lease, only the scheduler changes it.
    """

    prompt_tokens: int
    answer_limit: int | None = None  # None if the request sets no limit, and 0 if it generates nothing
    sequences: int = 1  # a request with several choices or inputs takes one slot for each
    basis: Basis = Basis.BOUND
    written_tokens: int = 0  # generated so far, if the request streams
    overflows: int = 0  # how often the cache has overflowed while it ran
    carried_tokens: int = 0  # generated before it was last put aside; the answer continues from there


class AnswerLengths:
    """Learns how long one model's answers are, for requests whose token limit is missing or too high to go by."""

    def __init__(self) -> None:
        self._recent: deque[int] = deque([0] * REMEMBERED_ANSWERS, maxlen=REMEMBERED_ANSWERS)
        self._seen = 0

    def on_answer(self, tokens: int) -> None:
        self._recent.append(tokens)
        self._seen = int(percentile(sorted(self._recent), EXPECTED_PERCENTILE))

    def expected(self, context_tokens: int) -> int:
        """Returns the expected length of an answer, in tokens.

        This is the third longest of the last 20 answers, which is their 90th percentile. The result is never below an
        eighth of `context_tokens` or 2,048 tokens, whichever is less.
        """
        first_guess = min(context_tokens // FIRST_GUESS_SHARE, LONGEST_FIRST_GUESS)
        return max(first_guess, self._seen)


def may_run_again(demand: Demand, *, is_committed: bool) -> bool:
    """Tells whether a request that failed from a cache overflow is run again, with more of the cache reserved.

    `is_committed` says that its client has received part of an answer that cannot be continued.
    """
    return not is_committed and demand.overflows < MAX_OVERFLOWS


def has_believed_limit(demand: Demand, context_tokens: int) -> bool:
    limit = demand.answer_limit
    return limit is not None and limit <= min(BELIEVED_LIMIT, context_tokens // 2)


def answer_room(demand: Demand, context_tokens: int, expected_tokens: int) -> int:
    """Returns the tokens to reserve for one answer, including those already generated.

    A request with several choices or inputs needs this much for each. `expected_tokens` is the length that the model's
    answers are expected to have.
    """
    longest = context_tokens if demand.answer_limit is None else demand.answer_limit
    if demand.overflows or has_believed_limit(demand, context_tokens):
        return longest
    written = max(demand.written_tokens, demand.carried_tokens) // demand.sequences
    return min(longest, max(expected_tokens, written + expected_tokens // 2))
