"""Opens the place that `-o` names for a batch's results."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from llamasup.errors import LlamasupError
from llamasup.system.files import NO_ROOM, copy_permissions, draft_of

_STDOUT = 1


@contextmanager
def open_output(path: Path) -> Iterator[IO[bytes]]:
    """Yields a file to write, whose content goes to `path`. Any OSError is raised as a LlamasupError.

    A regular file, or one that `path` links to, changes only if the block ends without an error. A device, a pipe or a
    descriptor such as /dev/stdout is written directly, and is never emptied.
    """
    try:
        with ExitStack() as stack:
            yield _open(path, stack)
    except OSError as error:
        raise LlamasupError(f"cannot write {path}: {error.strerror}") from None


def is_stdout(path: Path) -> bool:
    return _descriptor_named_by(path) == _STDOUT


def _open(path: Path, stack: ExitStack) -> IO[bytes]:
    descriptor = _descriptor_named_by(path)
    if descriptor is not None:
        # Opening it by name would lose the position that the shell set, and fails for a socket.
        return stack.enter_context(os.fdopen(os.dup(descriptor), "wb"))
    real = Path(os.path.realpath(path))
    # `real` is still a link only if `path` leads into a loop of links.
    is_special = (path.exists() or real.is_symlink()) and not path.is_file()
    if is_special:
        return stack.enter_context(path.open("wb"))
    try:
        return stack.enter_context(_replacing(real))
    except OSError as error:
        if error.errno in NO_ROOM or not os.access(real, os.W_OK):
            raise
    return stack.enter_context(_overwriting(real))


def _descriptor_named_by(path: Path) -> int | None:
    """Returns the descriptor of this process that `path` stands for, such as 1 for /dev/stdout, or None."""
    descriptors = Path("/proc/self/fd").resolve()
    # Links that form a loop cannot make this run forever, since `exists` is false for them.
    while os.path.exists(path) and path.is_symlink():  # noqa: PTH110, as Path.exists raises for a forbidden folder
        folder = path.parent.resolve()
        if folder == descriptors:
            return int(path.name)
        path = folder / path.readlink()
    return None


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yields a draft, which replaces `path` in one step unless the block raises."""
    exists = path.exists()
    with draft_of(path) as draft:
        draft.touch(mode=0o600 if exists else 0o666)
        with draft.open("wb") as out:
            if exists:
                _keep_permissions(path, draft)
            yield out


def _keep_permissions(original: Path, draft: Path) -> None:
    """Gives `draft` the permissions of `original`, which it is to replace.

    If that is not allowed, the OSError is raised, so that the caller can overwrite `original` in place instead. But if
    `original` is not writable and may still be replaced, nothing is raised, and `draft` gets only the original's mode.
    """
    try:
        copy_permissions(original, draft)
    except OSError:
        if os.access(original, os.W_OK) or not _may_replace_anothers_file_in(original.parent):
            raise
        shutil.copymode(original, draft)


def _may_replace_anothers_file_in(folder: Path) -> bool:
    """Tells whether this process may replace another user's file in `folder`, which is assumed to be writable.

    In a folder with the sticky bit, such as /tmp, only the folder's owner may.
    """
    status = folder.stat()
    return not status.st_mode & stat.S_ISVTX or status.st_uid == os.geteuid()


@contextmanager
def _overwriting(path: Path) -> Iterator[IO[bytes]]:
    """Yields a temporary file. Unless the block raises, `path` is then overwritten in place with what was written."""
    with tempfile.TemporaryFile() as draft:
        yield draft
        draft.seek(0)
        with path.open("wb") as out:
            shutil.copyfileobj(draft, out)
