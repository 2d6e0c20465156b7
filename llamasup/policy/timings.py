"""Keeps what one host has measured of its models: how long they take to load, to unload and to answer."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median, median_low

from llamasup.policy.waiting import Size

KEPT_SWAPS = 5
# The speeds that are assumed for a model until it has reported its own, in tokens a second.
SLOW_WRITING = 10
SLOW_READING = 200
_TOKENS_FOR_A_TRUE_SPEED = 64
_SHARE_OF_THE_LATEST = 0.1  # in the running mean of answer times


@dataclass
class Timing:
    loads: list[float] = field(default_factory=list)  # each includes the first restore of a conversation
    unloads: list[float] = field(default_factory=list)  # each includes the saving of conversations
    answer_seconds: float = 0
    slots: int = 0  # how many it had when it was last loaded, or 0 if that is unknown
    writing_speed: float = SLOW_WRITING
    reading_speed: float = SLOW_READING
    answers: int = 0  # how many have been timed

    @property
    def load_seconds(self) -> float:
        """Returns the median time of the recent loads, or 0 if no load has been timed.

        The median is used so that one slow load from a cold disk has no effect. Of two middle times, the lower counts.
        """
        return median_low(self.loads) if self.loads else 0

    @property
    def unload_seconds(self) -> float:
        return median(self.unloads) if self.unloads else 0

    def on_load(self, seconds: float) -> None:
        self.loads = [*self.loads[-(KEPT_SWAPS - 1) :], seconds]

    def on_restore(self, seconds: float) -> None:
        """Adds `seconds`, the time of the first restore of a conversation after a load, to the time of that load."""
        if self.loads:
            self.loads[-1] += seconds

    def on_unload(self, seconds: float) -> None:
        self.unloads = [*self.unloads[-(KEPT_SWAPS - 1) :], seconds]

    def on_answer(self, seconds: float) -> None:
        """Adds an answer's time to the running mean.

        Until there are ten answers, all weigh the same. The first is often slow, since none of its prompt is cached,
        and must not count for more than the others.
        """
        self.answers += 1
        share = max(1 / self.answers, _SHARE_OF_THE_LATEST)
        self.answer_seconds += share * (seconds - self.answer_seconds)

    def on_speeds(self, read: int, reading_speed: float | None, writing_speed: float | None) -> None:
        """Records the speeds that the model has reported, in tokens a second, for an answer after `read` new tokens.

        A few tokens are read far more slowly than a whole batch, so they can raise the known speed but not lower it.
        """
        if reading_speed and (read >= _TOKENS_FOR_A_TRUE_SPEED or reading_speed > self.reading_speed):
            self.reading_speed = reading_speed
        self.writing_speed = writing_speed or self.writing_speed

    def on_tokens(self, read: int, written: int, seconds: float) -> None:
        """Raises the speeds to at least those of a request that took `seconds` for the tokens `read` and `written`.

        This is for the routes on which llama.cpp reports no speeds, such as Messages.
        """
        self.reading_speed = max(self.reading_speed, read / seconds)
        self.writing_speed = max(self.writing_speed, written / seconds)

    def seconds_for(self, size: Size) -> float:
        return size.prompt_tokens / self.reading_speed + size.answer_tokens / self.writing_speed


class Timings:
    def __init__(self, server_of: Callable[[str], object] = lambda model: None) -> None:
        self.of: defaultdict[str, Timing] = defaultdict(Timing)
        self._server_of = server_of

    def load_seconds(self, model: str) -> float:
        """Returns how long the model takes to load.

        Until one of its loads has been timed, this is the median of its server's other models, or 0 if none is timed.
        """
        if self.of[model].loads:
            return self.of[model].load_seconds
        others = (timing for other, timing in self.of.items() if self._server_of(other) is self._server_of(model))
        known = [timing.load_seconds for timing in others if timing.loads]
        return median(known) if known else 0

    def own_swap_cost(self, model: str) -> float:
        """Returns the seconds of one load and one unload of `model`. It stands for a swap with an unknown model."""
        return self.load_seconds(model) + self.of[model].unload_seconds

    def swap_cost(self, resident: str, other: str) -> float:
        """Returns the seconds of one swap between two models, as the mean of going there and coming back."""
        loads = self.load_seconds(resident) + self.load_seconds(other)
        return (loads + self.of[resident].unload_seconds + self.of[other].unload_seconds) / 2
