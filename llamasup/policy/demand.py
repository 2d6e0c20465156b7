"""What one request may take of a cache that a model's slots share."""

from collections import deque
from dataclasses import dataclass
from enum import Enum, auto

MAX_OVERFLOWS = 2  # after this many a request runs alone, so a further one is its own doing

# Agents ask for tens of thousands of tokens and use a few hundred. Only a limit up to this one is taken at its word.
BELIEVED_LIMIT = 1024
FIRST_GUESS_SHARE = 8  # until answers show otherwise, one is expected to take this part of a request's context
LONGEST_FIRST_GUESS = 2048
REMEMBERED_ANSWERS = 20
IGNORED_LONGEST_ANSWERS = 2


class Basis(Enum):
    """Says how the size of a prompt is known."""

    BOUND = auto()  # it cannot have more tokens than this
    COUNTING = auto()  # still the bound, while the model counts it
    ROUGH = auto()  # as near as can be had
    EXACT = auto()


@dataclass(eq=False, slots=True)
class Demand:
    """Describes what a request will put into the cache. Once its ticket is queued, only the scheduler changes it."""

    prompt_tokens: int
    answer_limit: int | None = None  # None if the request sets no limit, and 0 if it generates nothing
    sequences: int = 1  # several choices or inputs take a slot each
    basis: Basis = Basis.BOUND
    written_tokens: int = 0  # of a stream, so far
    overflows: int = 0  # how often the cache has overflowed while it ran
    carried_tokens: int = 0  # that it had written when it was last put aside, and will go on from


class AnswerLengths:
    """Learns how long one model's answers are when their requests set no believable limit."""

    def __init__(self) -> None:
        self._recent: deque[int] = deque([0] * REMEMBERED_ANSWERS, maxlen=REMEMBERED_ANSWERS)
        self._seen = 0

    def on_answer(self, tokens: int) -> None:
        self._recent.append(tokens)
        self._seen = sorted(self._recent, reverse=True)[IGNORED_LONGEST_ANSWERS]

    def expected(self, context_tokens: int) -> int:
        """Returns a length that nine in ten of the recent answers kept to, and at least the first guess."""
        first_guess = min(context_tokens // FIRST_GUESS_SHARE, LONGEST_FIRST_GUESS)
        return max(first_guess, self._seen)


def may_run_again(demand: Demand, *, has_emitted: bool) -> bool:
    """Tells whether a request that the cache has overflowed on is run again, with more of the cache to itself.

    `has_emitted` says that its client has a part of an answer that cannot be continued.
    """
    return not has_emitted and demand.overflows < MAX_OVERFLOWS


def has_believed_limit(demand: Demand, context_tokens: int) -> bool:
    limit = demand.answer_limit
    return limit is not None and limit <= min(BELIEVED_LIMIT, context_tokens // 2)


def answer_room(demand: Demand, context_tokens: int, expected_tokens: int) -> int:
    """Returns the tokens to keep free for one of the request's answers, with what it has written."""
    longest = context_tokens if demand.answer_limit is None else demand.answer_limit
    if demand.overflows or has_believed_limit(demand, context_tokens):
        return longest
    written = max(demand.written_tokens, demand.carried_tokens) // demand.sequences
    return min(longest, max(expected_tokens, written + expected_tokens // 2))
