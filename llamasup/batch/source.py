"""Reads a batch's input file in small steps, on the database's thread."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llamasup.batch.database import in_thread
from llamasup.batch.ledger import BatchLedger
from llamasup.batch.lines import START, BadLine, Line, lines_after, parse, read_line
from llamasup.batch.validation import Validator


class InputLost(Exception):
    """Reports that someone removed or changed the stored input file."""


class Source:
    """Goes through a batch's input file once, from start to end. `request` reads a single line again.

    A read that fails can be retried.
    """

    def __init__(self, ledger: BatchLedger, batch_id: str, path: Path) -> None:
        self.database = ledger.database
        self.is_at_end = False
        self._ledger = ledger
        self._batch_id = batch_id
        self._path = path
        self._last = START

    @in_thread
    def validate_some(self, validator: Validator) -> None:
        """Gives the validator the next few lines."""
        before = self._last
        with self._detecting_lost_input():
            for line, raw in lines_after(self._path, before):
                self._last = line
                validator.on_line(line, raw)
                if validator.has_given_up:
                    break
        self.is_at_end = validator.has_given_up or self._last is before

    async def next_unfinished(self) -> list[Line]:
        """Reads the next few lines, and returns those that still need a result.

        The list may be empty before the end of the file too, so check `is_at_end`.
        """
        lines = await self._next_lines()
        if not lines:
            self.is_at_end = True
            return []
        finished = await self._ledger.finished_lines(self._batch_id, lines[0].number, lines[-1].number)
        self._last = lines[-1]
        return [line for line in lines if not line.is_blank and line.number not in finished]

    @in_thread
    def request(self, line: Line) -> tuple[str, bytes]:
        """Returns the line's custom_id and its body."""
        with self._detecting_lost_input():
            request = parse(read_line(self._path, line))
        return request.custom_id, bytes(request.body)

    @in_thread
    def _next_lines(self) -> list[Line]:
        with self._detecting_lost_input():
            return [line for line, _ in lines_after(self._path, self._last)]

    @contextmanager
    def _detecting_lost_input(self) -> Iterator[None]:
        """Raises InputLost if the block finds that the file is gone, or has a line that is no longer valid."""
        try:
            yield
        except (FileNotFoundError, BadLine):
            raise InputLost from None
