"""Formats log lines for a terminal, the dashboard and the systemd journal.

A line for the journal has a level prefix and no time, since the journal adds the time itself.
"""

import logging
import os
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

TAIL_LINES = 200
TAIL_CHARACTERS = 500

_SYSLOG_LEVELS = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}


def one_line(text: str) -> str:
    """Escapes the characters that are not printable.

    Logged names come from clients and files, and must not be able to forge a log line or send a terminal command.
    """
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


class _Formatter(logging.Formatter):
    def __init__(self, *, for_journal: bool) -> None:
        super().__init__()
        self._for_journal = for_journal

    def format(self, record: logging.LogRecord) -> str:
        lines = [one_line(record.getMessage())]
        if record.exc_info:
            lines += self.formatException(record.exc_info).splitlines()
        if self._for_journal:
            return "\n".join(f"<{_SYSLOG_LEVELS.get(record.levelno, 2)}>{line}" for line in lines)
        return f"{self.formatTime(record, '%H:%M:%S')} {record.levelname.lower():7} " + "\n".join(lines)


class Tail(logging.Handler):
    """Keeps the last lines of the log, without what --verbose adds and without tracebacks."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.lines: deque[tuple[float, str, str]] = deque(maxlen=TAIL_LINES)

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append((record.created, record.levelname.lower(), one_line(record.getMessage()[:TAIL_CHARACTERS])))

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Collects llamasup's log lines while the block runs."""
        logging.getLogger("llamasup").addHandler(self)
        try:
            yield
        finally:
            logging.getLogger("llamasup").removeHandler(self)


def start_logging(*, verbose: bool) -> None:
    stream = os.fstat(sys.stderr.fileno())
    handler = logging.StreamHandler()
    is_journal = os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"
    handler.setFormatter(_Formatter(for_journal=is_journal))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("llamasup").setLevel(logging.DEBUG if verbose else logging.INFO)
