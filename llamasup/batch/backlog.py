"""Decides which line of one batch starts next. It does no I/O and reads no clock.

1. Lines start until the number in flight reaches the *window*, a limit that the caller gives.
2. After *trouble*, which is an error that is not the line's fault, the batch backs off. It then tries one line at a
   time until a line gets a result.
3. A line that was in flight when the model broke is a *suspect*. Suspects go first, and each runs alone.
4. If a model is healthy just before a suspect runs alone on it, and then breaks again, the suspect gets a *strike*. The
   second strike fails the line. If several targets broke, they take turns at being checked, until one is healthy.
5. An error that a line would get every time fails that line at once. After any other error the line is tried again.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

from llamasup.batch.lines import Line
from llamasup.batch.objects import Result
from llamasup.batch.outcomes import LineVerdict, Outcome
from llamasup.config.target import Target
from llamasup.policy.reason import Reason, backoff_seconds

STRIKES_TO_FAIL = 2
FIRST_BACKOFF = 1.0
LONGEST_BACKOFF = 30.0


@dataclass(eq=False, slots=True)
class Job:
    """Stands for a line that has no result yet."""

    line: Line
    broke: Target | None = None  # if this line is a suspect, the target that broke while running it
    strikes: int = 0
    pool: str | None = None  # the pool that its last try ended in, after any redirect

    def next_to_check(self, broken: Sequence[Target], *, was_well: bool) -> Target | None:
        """Returns the one of `broken` whose health is to be checked before this job's next try (rule 4).

        If the target that was checked last `was_well`, it is checked again. Otherwise it is the next one's turn.
        """
        if self.broke not in broken:
            return broken[0] if broken else None
        return self.broke if was_well else broken[(broken.index(self.broke) + 1) % len(broken)]


class Backlog:
    """Holds the lines of one batch that have been read and have no result yet."""

    def __init__(self) -> None:
        self.in_flight: set[Job] = set()
        self.trouble: Reason | None = None
        self._ready: deque[Job] = deque()
        self._suspects: deque[Job] = deque()
        self._setbacks = 0
        self._retry_at = -inf

    @property
    def waiting(self) -> int:
        return len(self._ready) + len(self._suspects)

    def add(self, lines: list[Line]) -> None:
        self._ready.extend(map(Job, lines))

    def next(self, window: int, now: float) -> Job | None:
        """Returns the job that may start now, or None if none may. At most `window` lines may be in flight.

        This applies rules 1 to 3 of the module's docstring.
        """
        queue = self._suspects or self._ready
        is_alone = self._suspects or self.trouble or any(job.broke for job in self.in_flight)
        if not queue or now < self._retry_at or len(self.in_flight) >= (1 if is_alone else window):
            return None
        return queue[0]

    def wants_to_itself(self, now: float) -> Target | None:
        """Returns the target that other batches must leave free so that a suspect can run alone, or None."""
        waiting = self._suspects if now >= self._retry_at else ()
        return next((job.broke for job in (*self.in_flight, *waiting) if job.broke), None)

    def on_start(self, job: Job) -> None:
        self._queue_of(job).remove(job)
        self.in_flight.add(job)

    def on_end(self, job: Job, outcome: Outcome, target: Target | None, now: float, *, was_well: bool) -> Result | None:
        """Records that a try of `job` has ended, and returns the result to store, or None if it will be retried.

        `target` is the one to check before the next try, if the job is now a suspect. `was_well` is true only if the
        target that was checked before this try was healthy then, and has broken again.
        """
        self.in_flight.remove(job)
        if outcome.verdict is LineVerdict.SUSPECT and job.broke and was_well:
            job.strikes += 1
        elif outcome.verdict is LineVerdict.LATER or (outcome.verdict is LineVerdict.SUSPECT and job.broke):
            self._back_off(outcome.reason, now)
        if outcome.verdict is LineVerdict.FINAL or job.strikes >= STRIKES_TO_FAIL:
            self.trouble = None
            self._setbacks = 0
            self._retry_at = -inf
            return outcome.result
        if outcome.verdict is LineVerdict.SUSPECT:
            job.broke = target
        self._queue_of(job).append(job)  # at the back, so that a line that keeps failing cannot block the others
        return None

    def _queue_of(self, job: Job) -> deque[Job]:
        return self._suspects if job.broke else self._ready

    def _back_off(self, reason: Reason | None, now: float) -> None:
        self.trouble = reason
        if now >= self._retry_at:  # lines that fail at the same time increase the backoff only once
            self._setbacks += 1
            self._retry_at = now + backoff_seconds(self._setbacks, FIRST_BACKOFF, LONGEST_BACKOFF)
