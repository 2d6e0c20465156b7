"""Writes files atomically, locks what processes share, and says what to do about state that another user owns."""

import errno
import fcntl
import os
import pwd
import shlex
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from llamasup.errors import LlamasupError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
SQLITE_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB")  # the names of its errors for a damaged file start with these
_CHECKSUMS = ("security.ima", "security.evm")  # these extended attributes are valid only for the old file


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """Yields a temporary path, at which the block must create a file or a link.

    When the block ends, that draft replaces `path` in one step. If the block raises, the draft is deleted instead. A
    file is synced to disk first, so even after a power cut `path` holds either the whole old version or the whole new
    one.
    """
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        yield draft
        if not draft.is_symlink():
            with draft.open("rb") as file:
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


def copy_permissions(original: Path, draft: Path) -> None:
    """Gives the draft the owner, group, ACL and mode of the original, or raises OSError."""
    stat = original.stat()
    os.chown(draft, stat.st_uid, stat.st_gid)
    _copy_attributes(original, draft)
    draft.chmod(stat.st_mode & 0o7777)


def _copy_attributes(original: Path, draft: Path) -> None:
    """Gives the draft exactly the extended attributes of the original, which hold its ACL and its SELinux label."""
    wanted = _attributes_of(original)
    present = _attributes_of(draft)
    for name in present.keys() - wanted.keys():  # a new file inherits its folder's default ACL
        os.removexattr(draft, name)
    for name, value in wanted.items():
        if present.get(name) != value:
            os.setxattr(draft, name, value)


def _attributes_of(path: Path) -> dict[str, bytes]:
    """Returns a file's extended attributes, of which there are none if its file system does not support them."""
    try:
        return {name: os.getxattr(path, name) for name in os.listxattr(path) if name not in _CHECKSUMS}
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return {}


def write_atomically(path: Path, text: str) -> None:
    """Writes a file that only our user can read.

    Even if the process is killed, the file holds either all of the old text or all of the new text.
    """
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (
        draft_of(path) as draft,
        os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w", encoding="utf-8") as file,
    ):
        file.write(text)


def advice_on_owner(path: Path) -> str | None:
    """Returns advice on taking over a stored file from another user, or None if ownership is not the problem.

    Advice is given if we lack access to the file or its folder, and another user owns that file or folder. A file that
    is known to be missing gets no advice, since its folder might belong to another program.
    """
    try:
        path.stat()
    except PermissionError:
        pass
    except OSError:
        return None
    for each, needed in ((path.parent, os.R_OK | os.W_OK | os.X_OK), (path, os.R_OK | os.W_OK)):
        with suppress(OSError):
            owner = each.stat().st_uid
            if owner != os.geteuid() and not os.access(each, needed, effective_ids=True):
                user = _name_of(os.geteuid())
                command = shlex.join(["sudo", "chown", "-R", user, str(path.parent.resolve())])
                fact = f"{each} belongs to {_name_of(owner)}, but llamasup runs as {user}."
                return f"{fact} If their daemon still uses it, set another state_dir. To take it over: {command}"
    return None


def _name_of(uid: int) -> str:
    """Returns a user's name, or the id as text if it has no name."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


@contextmanager
def alone_with(path: Path) -> Iterator[None]:
    """Waits until no other process is in such a block for this path, and keeps them out until this block ends.

    The lock is a file beside the path, which stays there.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with lock_file_of(path).open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextmanager
def alone_in(folder: Path, on_waiting: Callable[[], None]) -> Iterator[None]:
    """Works like `alone_with`, but locks a folder itself, which leaves no file and needs no right to write.

    `on_waiting` is called if another process has the lock. The block runs without a lock if the folder cannot be
    opened, or if its file system has no such locks.
    """
    with ExitStack() as stack:
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                on_waiting()
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def lock_file_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.lock")


@contextmanager
def exclusive_state_dir(folder: Path) -> Iterator[None]:
    """Locks the folder for this process while the block runs. The kernel drops the lock however the process ends."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (folder / "lock").open("a+")
    except OSError as error:
        fix = advice_on_owner(folder / "lock") or "Set state_dir."
        raise LlamasupError(f"cannot use the state folder {folder}: {error.strerror}. {fix}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.seek(0)
            raise LlamasupError(
                f"another llamasup (pid {lock.read().strip()}) is using {folder}. Stop it, or set another state_dir."
            ) from None
        with suppress(OSError):  # the write may fail on a full disk, and the pid is only for the message above
            lock.truncate(0)
            os.write(lock.fileno(), f"{os.getpid()}\n".encode())
        yield
