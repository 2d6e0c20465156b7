"""Shares the memory for lines in flight among all batches, which take turns. It does no I/O and reads no clock."""

from typing import Generic, TypeVar

from llamasup.config.units import KIB, MIB

BUDGET_BYTES = 16 * MIB
LEAST_COST = 32 * KIB  # the minimum cost of a line, so at most 512 lines fit in the budget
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
        """Reserves memory for a line of `size` bytes, and tells whether it could.

        Batches get memory in the order in which they asked. A batch that is refused keeps its place in the queue until
        it succeeds or calls `leave`. A batch with no line in flight (`is_idle`) may always start one small line.
        Without that exception, batches whose model is frozen could hold the whole budget, and block the batches of
        other models.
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
    """Returns how many bytes of the budget a line of `size` bytes uses.

    The size is doubled because a body for a `url` server is in memory twice: the original, and a copy with that
    server's name for the model.
    """
    return max(2 * size, LEAST_COST)
