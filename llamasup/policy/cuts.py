"""Names the reasons for which an answer is interrupted and continued, and limits how often that may happen."""

from enum import StrEnum

MAX_CRASHES = 5  # the most crashes after which one answer is continued
# After this many interruptions an answer keeps its slot, unless it is a background request that does not stream.
MAX_STEPS_ASIDE = 16


class Cut(StrEnum):
    CRASH = "crash"  # its process or its host broke
    OVERFLOW = "overflow"  # the shared cache ran out
    CACHE_FULL = "cache_full"  # it was interrupted so that the shared cache would not run out
    PUT_BACK = "put_back"  # it is background work, and was interrupted to make way
    OVERDUE = "overdue"  # it had run for a long time, while a person had waited for too long


def may_step_aside(interruptions: int) -> bool:
    """Tells whether an answer may be interrupted on purpose, given how many `interruptions` it has had already."""
    return interruptions < MAX_STEPS_ASIDE
