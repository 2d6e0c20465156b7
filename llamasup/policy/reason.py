"""Defines the reasons that come with decisions.

A reason has a text, which logs, status and errors all show unchanged, and a `code`. Program logic looks only at the
`code`.
"""

from dataclasses import dataclass, field
from enum import StrEnum

from llamasup.errors import Code, Refusal


class Why(StrEnum):
    """Lists the codes of reasons that are not errors. docs/monitoring.md explains the codes that status shows."""

    # A request waits for a server of this host.
    BACKOFF = "backoff"
    CACHE_FULL = "cache_full"
    DRAINING = "draining"
    INTERACTIVE_FIRST = "interactive_first"
    MEMORY = "memory"
    PAUSED = "paused"
    SLOTS_BUSY = "slots_busy"
    SWAP_QUEUED = "swap_queued"
    SWAPPING = "swapping"

    # Background work is held.
    BATCH_HOURS = "batch_hours"
    INTERACTIVE_REQUEST = "interactive_request"
    INTERACTIVE_SESSION = "interactive_session"
    PAUSED_BY_HAND = "paused_by_hand"
    PEER_PAUSED = "peer_paused"

    # A target cannot take a request now.
    BREAKER_OPEN = "breaker_open"
    BUSY = "busy"
    HOST_DOWN = "host_down"
    HOST_RECOVERING = "host_recovering"
    KEYS_BUSY = "keys_busy"
    MAINTENANCE = "maintenance"
    NO_CREDIT = "no_credit"
    NO_ROUTE = "no_route"
    NOT_AGREED = "not_agreed"
    PROBING = "probing"
    RATE_LIMITED = "rate_limited"

    # A target could take a request, and another was chosen.
    LATER_TIER = "later_tier"
    NOT_LOADED = "not_loaded"
    STANDBY = "standby"
    STICKY = "sticky"
    WEIGHT = "weight"

    # A request cannot start on any target at once, or could not if it were sent now.
    LOAD = "load"
    QUEUED = "queued"
    WAITS = "waits"

    # A model is unloaded.
    ABANDONED = "abandoned"
    GUESS = "guess"
    IDLE = "idle"
    RELOAD = "reload"
    SWAP = "swap"
    UNLOAD = "unload"

    # A model's conversations are not saved.
    DISABLED = "disabled"
    NOT_REUSED = "not_reused"
    RECOMPUTING_IS_CHEAPER = "recomputing_is_cheaper"
    RESTORE_FAILED = "restore_failed"
    SAVE_FAILED = "save_failed"
    UNSUPPORTED = "unsupported"
    WRITE_LIMIT = "write_limit"

    # A part of a prompt did not come from the cache.
    NEW_CONVERSATION = "new_conversation"
    NEW_TOKENS = "new_tokens"
    NOT_KEPT = "not_kept"
    PROMPT_CHANGED = "prompt_changed"


@dataclass(frozen=True, slots=True)
class Reason:
    code: Why | Code
    text: str
    seconds_left: float | None = field(default=None, compare=False)  # the estimated rest of the wait, if known

    @classmethod
    def of(cls, refusal: Refusal) -> "Reason":
        return cls(refusal.code, refusal.message, refusal.seconds_left)

    def as_refusal(self) -> Refusal:
        """Returns this reason as an error for a client. `code` must be an error `Code`, and not a `Why`."""
        return Refusal(Code(self.code), self.text, self.seconds_left)

    def __str__(self) -> str:
        return self.text


def backoff_seconds(failures: int, first: float, longest: float) -> float:
    """Returns a wait that doubles with each failure in a row, from `first` up to `longest`."""
    if failures <= 0:
        return 0
    return min(longest, first * 2.0 ** min(failures - 1, 30))
