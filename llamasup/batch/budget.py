"""Shares the memory for lines in flight among all batches, which take turns. It does no I/O and reads no clock."""

from typing import Generic, TypeVar

from llamasup.config.units import KIB, MIB

BUDGET_BYTES = 16 * MIB
LEAST_COST = 32 * KIB  # which makes the budget a limit of 512 lines too
SMALL_BYTES = 64 * KIB

_Batch = TypeVar("_Batch")


class Budget(Generic[_Batch]):
    def __init__(self) -> None:
        self.used_bytes = 0
        self._waiting: dict[_Batch, None] = {}

    @property
    def first_waiting(self) -> _Batch | None:
        return next(iter(self._waiting), None)

    def take(self, batch: _Batch, size: int, *, is_idle: bool) -> bool:
        """Reserves memory for a line of this size, and tells whether it could.

        A batch that is refused keeps its place in the queue until it succeeds or leaves. An idle batch always gets one
        small line, or frozen batches could hold up those of other models.
        """
        cost = _cost(size)
        self._waiting.setdefault(batch)
        is_its_turn = self.first_waiting == batch and self.used_bytes + cost <= BUDGET_BYTES
        if not is_its_turn and not (is_idle and size <= SMALL_BYTES):
            return False
        self.leave(batch)
        self.used_bytes += cost
        return True

    def give_back(self, size: int) -> None:
        self.used_bytes -= _cost(size)

    def leave(self, batch: _Batch) -> None:
        """Takes the batch out of the queue for memory."""
        self._waiting.pop(batch, None)


def _cost(size: int) -> int:
    """Returns the bytes that a line counts for.

    A body is held twice on its way to a `url` server: as it is, and with that server's name for the model.
    """
    return max(2 * size, LEAST_COST)
