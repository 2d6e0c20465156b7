"""Lets a long command finish its work after its terminal, or the reader of its messages, has gone."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast


@contextmanager
def surviving_hangup() -> Iterator[None]:
    """While the block runs, text for stdout or stderr is dropped if the terminal or pipe behind it has closed."""
    stdout = cast(TextIO, _Messages(sys.stdout))
    stderr = cast(TextIO, _Messages(sys.stderr))
    with redirect_stdout(stdout), redirect_stderr(stderr):
        yield


class _Messages:
    """Passes text on to a stream at once, and points the stream at /dev/null when its other end has closed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EPIPE):
                raise
            # The text stays in the stream's buffer, so the flush at exit would fail too, and change the exit status.
            nowhere = os.open(os.devnull, os.O_WRONLY)
            os.dup2(nowhere, self._stream.fileno())
            os.close(nowhere)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
