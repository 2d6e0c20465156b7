"""Decides for how long a host's GPUs are lent: until a set time, and for as long as any borrowing command runs.

A command shows that it is still running by renewing its part of the loan. The times are Unix times, because they are
stored across restarts.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import ceil, inf

from llamasup.config.units import show_duration
from llamasup.errors import Code
from llamasup.policy.reason import Reason

RENEW_SECONDS = 2
GRACE_SECONDS = 15  # a command that has not renewed for this long has ended
MAX_BORROWERS = 64


@dataclass(frozen=True)
class Loan:
    until: float = 0  # infinite for a loan that only `reclaim` ends
    borrowers: Mapping[str, str] = field(default_factory=dict)  # the program name of each borrowing command, by its id
    was_loaded: tuple[str, ...] = ()  # the targets to load again when the loan ends

    def is_on(self, now: float) -> bool:
        return bool(self.borrowers) or now < self.until

    def seconds_left(self, now: float) -> float | None:
        """Returns the seconds until the loan ends, or None if it has no fixed end."""
        return None if self.borrowers or self.until == inf else max(self.until - now, 0)

    def why(self, now: float) -> Reason:
        seconds = self.seconds_left(now)
        if seconds is not None:
            terms = f"for another {show_duration(ceil(seconds))}"
        elif self.until == inf:
            terms = "until `llamasup reclaim`"
        else:
            terms = f"to {', '.join(sorted(set(self.borrowers.values())))}, for as long as that runs"
        return Reason(Code.GPU_LENT, f"the GPU is lent {terms}", seconds)
