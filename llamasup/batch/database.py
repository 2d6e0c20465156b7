"""Holds the SQLite database, and the one thread that does all the disk work of batches."""

import asyncio
import secrets
import sqlite3
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import msgspec

from llamasup.errors import Code, LlamasupError, Refusal
from llamasup.system.files import NO_ROOM, SQLITE_DAMAGE, advice_on_owner

# The step at index n takes a store of version n to n + 1. A step that has been released never changes.
MIGRATIONS = (
    """
    CREATE TABLE files (
        id TEXT PRIMARY KEY,
        filename TEXT NOT NULL,
        bytes INTEGER NOT NULL,
        created_at INTEGER NOT NULL,
        expires_at INTEGER NOT NULL,
        batch_id TEXT,
        holds_errors INTEGER NOT NULL
    );
    CREATE TABLE batches (
        id TEXT PRIMARY KEY,
        input_file_id TEXT NOT NULL,
        ended_at INTEGER,
        state TEXT NOT NULL
    );
    CREATE INDEX batches_by_end ON batches (ended_at);
    CREATE TABLE results (
        batch_id TEXT NOT NULL,
        line INTEGER NOT NULL,
        is_error INTEGER NOT NULL,
        record BLOB NOT NULL,
        PRIMARY KEY (batch_id, line)
    );
    """,
)
VERSION = len(MIGRATIONS)
# Despite its name, this table also holds the owner of each batch, under the batch's id.
# Earlier releases ignore this table, so it is created without raising the version. That keeps a downgrade possible.
_OWNERS = "CREATE TABLE IF NOT EXISTS file_owners (id TEXT PRIMARY KEY, owner TEXT NOT NULL);"

_SETTINGS = """
    PRAGMA auto_vacuum = FULL;  -- what is deleted goes back to the disk
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    PRAGMA journal_size_limit = 8388608;
"""
_SQLITE_NO_ROOM = ("SQLITE_FULL", "SQLITE_IOERR_SHMSIZE")

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Database:
    sql: sqlite3.Connection  # used only on the database's thread

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / "store.sqlite"
        self.uploads = folder / "uploads"
        self._thread = ThreadPoolExecutor(1, "batch-store")
        self._is_open = False

    async def open(self) -> None:
        """Opens the store. It raises a Refusal if the disk is full, and a LlamasupError for any other trouble."""
        if not self._is_open:
            await self._start(self._open)
            self._is_open = True

    async def close(self) -> None:
        if self._is_open:
            await self._start(self.sql.close)
        self._thread.shutdown()

    async def run(self, work: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Runs a blocking function on the database's thread, after all earlier ones. A disk error becomes a Refusal."""
        if not self._is_open:
            raise self._disk_is_full()
        try:
            return await self._start(partial(work, *args, **kwargs))
        except (OSError, sqlite3.DatabaseError, msgspec.DecodeError) as error:
            raise self._as_refusal(error) from None

    def _start(self, work: Callable[[], _T]) -> Awaitable[_T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, work)

    def _open(self) -> None:
        try:
            self.folder.mkdir(mode=0o700, exist_ok=True)
            # This comes before connecting, since SQLite deletes the journal of a missing or empty file.
            if not self.path.exists() or not self.path.stat().st_size:
                self._check_no_upload_is_left()
            self.sql = sqlite3.connect(self.path)
            (found,) = self.sql.execute("PRAGMA user_version").fetchone()
            if found > VERSION:
                raise LlamasupError(
                    f"{self.path} was written by a newer llamasup (version {found}; this one reads up to {VERSION}). "
                    f"Upgrade, or move {self.folder} away."
                )
            if not found:
                self._check_no_upload_is_left()
            self.sql.executescript(_SETTINGS)
            for version, step in enumerate(MIGRATIONS[found:], found + 1):
                self.sql.executescript(f"BEGIN; {step} PRAGMA user_version = {version}; COMMIT;")
            self.sql.executescript(_OWNERS)
        except (OSError, sqlite3.DatabaseError) as error:
            if _is_for_lack_of_room(error):
                raise self._disk_is_full() from None
            fix = (
                advice_on_owner(self.path) or f"If it is damaged, move {self.folder} away to start without its batches."
            )
            raise LlamasupError(f"cannot open {self.path}: {error}. {fix}") from None

    def _check_no_upload_is_left(self) -> None:
        """Raises a LlamasupError if uploaded files exist although the database is new, which means that it was lost.

        A new database has no record of those files, so they would be deleted as leftovers. A crash during the first
        start cannot cause this error, since the folder for uploads is made only after the tables are on disk.
        """
        if any(self.uploads.glob("file-*")):
            raise LlamasupError(
                f"{self.path} is missing or empty, but {self.uploads} holds files. "
                f"Restore it from a backup, or move {self.folder} away to start without its batches."
            )

    def _as_refusal(self, error: Exception) -> Refusal:
        if _is_for_lack_of_room(error):
            return self._disk_is_full()
        if _is_damage(error):
            text = f"{self.path} is damaged: {error}. Move {self.folder} away to start without its batches."
            return Refusal(Code.INTERNAL_ERROR, text)
        fix = advice_on_owner(self.path) or advice_on_owner(self.uploads) or "Check its disk, quota and permissions."
        text = f"The batch store in {self.folder} cannot be used: {error}. {fix}"
        return Refusal(Code.INTERNAL_ERROR, text)

    def _disk_is_full(self) -> Refusal:
        return Refusal(Code.STORE_FULL, f"The disk that holds {self.folder} is full. Free some space.")


def _is_for_lack_of_room(error: Exception) -> bool:
    return getattr(error, "errno", 0) in NO_ROOM or getattr(error, "sqlite_errorname", "") in _SQLITE_NO_ROOM


def _is_damage(error: Exception) -> bool:
    return isinstance(error, msgspec.DecodeError) or getattr(error, "sqlite_errorname", "").startswith(SQLITE_DAMAGE)


class _HasDatabase(Protocol):
    database: Database


_Self = TypeVar("_Self", bound=_HasDatabase)


def in_thread(
    method: Callable[Concatenate[_Self, _P], _T],
) -> Callable[Concatenate[_Self, _P], Coroutine[Any, Any, _T]]:
    """Turns a blocking method into a coroutine that runs on the database's thread, one at a time."""

    @wraps(method)
    async def run(self: _Self, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        return await self.database.run(method, self, *args, **kwargs)

    return run


def new_id(prefix: str) -> str:
    """Returns a new id. Ids sort by creation time, so pagination works even if the `after` item has been deleted."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(4)}"
