"""Why an answer is cut and continued, and how often that may happen to it."""

from enum import StrEnum

MAX_CRASHES = 5  # that one answer is continued after
MAX_STEPS_ASIDE = 16  # after which it keeps its slot, unless it is a plain background request


class Cut(StrEnum):
    CRASH = "crash"  # its process or its host broke
    OVERFLOW = "overflow"  # the shared cache ran out
    CACHE_FULL = "cache_full"  # it stepped aside before that could happen
    PUT_BACK = "put_back"  # it is background work, and made way
    OVERDUE = "overdue"  # it had run for long, and a person had waited for long
