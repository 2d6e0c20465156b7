"""Adds and removes lines in a file that a person edits. All other bytes, the owner, the mode and the ACL stay."""

import codecs
import os
import re
import shlex
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from llamasup.config.text import encoding_of, read_text
from llamasup.errors import LlamasupError, Problem
from llamasup.system.files import NO_ROOM, copy_permissions, draft_of

_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_LINE_END = re.compile(r"\r\n|\r|\n")
_MARK = "\ufeff"


class UserFile:
    """Holds a file's content as it was read. Its lines are numbered from 1, as they are in error messages."""

    def __init__(self, path: Path) -> None:
        self.text = read_text(path)
        self.path = path
        self._raw = path.read_bytes()
        self._codec = _codec_of(self._raw)
        as_saved = self._raw.decode(self._codec)
        self._mark = _MARK if as_saved.startswith(_MARK) else ""
        self._lines: list[str] = _LINE.findall(as_saved.removeprefix(_MARK))
        first_end = _LINE_END.search(as_saved)
        self._line_end = first_end[0] if first_end else "\n"

    def check_can_change(self) -> None:
        if not os.access(self.path, os.W_OK):
            raise cannot_write(self.path)

    def with_text(self, text: str) -> bytes:
        """Returns the file's bytes with `text` appended, in the file's own encoding and with its own line endings."""
        is_open = bool(self._lines) and not _LINE_END.search(self._lines[-1])
        added = ("\n" + text if is_open else text).replace("\n", self._line_end)
        try:
            return self._raw + added.encode(self._codec)
        except UnicodeEncodeError as error:
            raise LlamasupError(f"{self.path} cannot hold {error.object[error.start]!a}. Save it as UTF-8.") from None

    def without_lines(self, numbers: Collection[int]) -> bytes:
        kept = (line for number, line in enumerate(self._lines, 1) if number not in numbers)
        return (self._mark + "".join(kept)).encode(self._codec)

    def with_old_line(self, problem: Problem, removed: Collection[int] = ()) -> Problem:
        """Takes a problem that was found after this file was changed, and returns it with its line number from before.

        `removed` holds the numbers of the lines that the change took out. A problem in appended text gets no line
        number, and a problem in another file is returned unchanged.
        """
        if not problem.line or problem.file.resolve() != self.path.resolve():
            return problem
        kept = [number for number in range(1, len(self._lines) + 1) if number not in removed]
        return replace(problem, line=kept[problem.line - 1] if problem.line <= len(kept) else None)

    def is_in_appended_text(self, problem: Problem) -> bool:
        return problem.file.resolve() == self.path.resolve() and (problem.line or 0) > len(self._lines)

    @contextmanager
    def changed_to(self, content: bytes) -> Iterator[None]:
        """Writes `content` to the file, and restores the old content if the `with` block raises."""
        try:
            if self.path.read_bytes() != self._raw:
                raise LlamasupError(f"{self.path} has just been changed by someone else. Run this again.")
            _write(self.path, content, self._raw)
        except OSError as error:
            raise LlamasupError(f"cannot write {self.path}: {error.strerror}. Nothing is changed.") from None
        try:
            yield
        except BaseException:
            _write(self.path, self._raw, content)
            raise


def cannot_write(path: Path) -> LlamasupError:
    """Returns the error for a file that this process may not write. Its message says what command to run instead."""
    if "STATE_DIRECTORY" in os.environ:
        return LlamasupError(f"the service may not write {path}. Run this command on the host, without --url.")
    return LlamasupError(f"this user may not write {path}. Run: sudo {shlex.join(['llamasup', *sys.argv[1:]])}")


def _codec_of(raw: bytes) -> str:
    """Returns a codec that decodes `raw`, and encodes the text back to the same bytes.

    `raw` must be the content of a file that `config.text.read_text` has accepted.
    """
    for mark, codec in ((codecs.BOM_UTF16_LE, "utf-16-le"), (codecs.BOM_UTF16_BE, "utf-16-be")):
        if raw.startswith(mark):
            return codec
    return encoding_of(raw)


def _write(path: Path, content: bytes, before: bytes) -> None:
    """Replaces the file atomically, or overwrites it in place if that is not possible.

    An atomic replacement needs room on the disk, and the rights to create a file in the folder and to give it the same
    owner and extended attributes. If an overwrite fails, the old content, `before`, is written back.
    """
    real = path.resolve()
    try:
        with draft_of(real) as draft:
            draft.touch(mode=0o600)
            copy_permissions(real, draft)
            _overwrite(draft, content)
        return
    except OSError as error:
        if not (isinstance(error, PermissionError) or error.errno in NO_ROOM):
            raise
    try:
        _overwrite(real, content)
    except OSError:
        _overwrite(real, before)
        raise


def _overwrite(path: Path, content: bytes) -> None:
    """Overwrites the file in place.

    It is truncated only after the write. Truncating first would free its blocks, which a full disk might not give back.
    """
    with path.open("r+b") as file:
        file.write(content)
        file.truncate()
        os.fsync(file.fileno())
