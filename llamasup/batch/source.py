"""A batch's input file, read in small steps on the database's thread."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llamasup.batch.database import in_thread
from llamasup.batch.ledger import Ledger
from llamasup.batch.lines import START, BadLine, Line, lines_after, parse, read_line
from llamasup.batch.validation import Validator


class InputLost(Exception):
    """Someone removed or changed the stored file."""


class Source:
    """One pass over the file. A step that fails can be taken again."""

    def __init__(self, ledger: Ledger, batch_id: str, path: Path) -> None:
        self.database = ledger.database
        self.is_at_end = False
        self._ledger, self._batch_id, self._path = ledger, batch_id, path
        self._last = START

    @in_thread
    def validate_some(self, validator: Validator) -> None:
        before = self._last
        with self._expecting_the_file():
            for line, raw in lines_after(self._path, before):
                self._last = line
                validator.on_line(line, raw)
                if validator.has_given_up:
                    break
        self.is_at_end = validator.has_given_up or self._last is before

    async def next_unfinished(self) -> list[Line]:
        """There may be none, before the end too."""
        if not (lines := await self._next_lines()):
            self.is_at_end = True
            return []
        finished = await self._ledger.finished_lines(self._batch_id, lines[0].number, lines[-1].number)
        self._last = lines[-1]
        return [line for line in lines if not line.is_blank and line.number not in finished]

    @in_thread
    def request(self, line: Line) -> tuple[str, bytes]:
        """Its custom_id and its body."""
        with self._expecting_the_file():
            request = parse(read_line(self._path, line))
        return request.custom_id, bytes(request.body)

    @in_thread
    def _next_lines(self) -> list[Line]:
        with self._expecting_the_file():
            return [line for line, _ in lines_after(self._path, self._last)]

    @contextmanager
    def _expecting_the_file(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, BadLine):
            raise InputLost from None
