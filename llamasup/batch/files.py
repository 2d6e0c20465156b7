"""Stores the files of the Files API, expires them, and limits their total size.

Each upload is a file named by its id.
"""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from llamasup.batch.database import Database, in_thread, new_id
from llamasup.batch.objects import File
from llamasup.config.units import MIB, show_size
from llamasup.errors import Code, Refusal
from llamasup.policy.rights import Rights

MAX_FILE_BYTES = 200 * MIB
MAX_FILES = 10_000
MAX_UPLOADS = 16
RESULTS_PER_DELETE = 500  # small steps let other database work run in between, and keep the journal small

_INPUTS_IN_USE = "SELECT input_file_id FROM batches WHERE ended_at IS NULL"
_ALL_FILES = "SELECT files.*, owner FROM files LEFT JOIN file_owners USING (id)"
_USED_BYTES = """
    SELECT (SELECT total(bytes) FROM files) + total(json_extract(state, '$.output_bytes'))
        + total(json_extract(state, '$.error_bytes')) FROM batches WHERE ended_at IS NULL
"""


@dataclass(eq=False)
class Upload:
    id: str
    bytes: int = 0
    is_kept: bool = False


class Files:
    def __init__(self, database: Database, limit_bytes: Callable[[], int]) -> None:
        self.database = database
        # `used_bytes` includes the results of unfinished batches. Only the database's thread changes it.
        self.used_bytes = 0
        self._limit_bytes = limit_bytes
        self._folder = database.uploads
        self._uploads: set[Upload] = set()

    def path(self, file_id: str) -> Path:
        return self._folder / file_id

    def why_full(self, more_bytes: int = 0) -> str | None:
        """Says why the store has no room for `more_bytes` more bytes. It returns None if there is room."""
        limit = self._limit_bytes()
        if self.used_bytes + more_bytes <= limit:
            return None
        more = f", with no room for {show_size(more_bytes)} more" if more_bytes else ""
        return (
            f"The batch store holds {show_size(self.used_bytes)} of {show_size(limit)}{more}. "
            "Delete files (`llamasup batch delete`), or raise limits.batch_store."
        )

    def check_room(self, file_bytes: int, more_bytes: int) -> None:
        """Raises a Refusal if a file of `file_bytes` is too large, or the store has no room for `more_bytes`.

        The bytes of uploads that are still arriving count as used.
        """
        if file_bytes > MAX_FILE_BYTES:
            raise Refusal(Code.BODY_TOO_LARGE, f"The file is larger than {show_size(MAX_FILE_BYTES)}. Split it.")
        arriving_bytes = sum(upload.bytes for upload in self._uploads if not upload.is_kept)
        text = self.why_full(arriving_bytes + more_bytes)
        if text:
            raise Refusal(Code.STORE_FULL, text)

    @asynccontextmanager
    async def receiving(self) -> AsyncIterator[Upload]:
        """Yields a new upload, which is deleted afterwards unless `keep` is called in the block."""
        if len(self._uploads) >= MAX_UPLOADS:
            raise Refusal(Code.QUEUE_FULL, f"{MAX_UPLOADS} uploads are under way. Try again later.")
        upload = Upload(new_id("file-"))
        self._uploads.add(upload)
        try:
            yield upload
        finally:
            self._uploads.remove(upload)
            await asyncio.shield(self._discard_unless_kept(upload))

    async def append(self, upload: Upload, data: bytes) -> None:
        self.check_room(upload.bytes + len(data), len(data))
        upload.bytes += len(data)
        await self._write(upload, data)

    async def keep(self, upload: Upload, filename: str, seconds: int, owner: str | None) -> File:
        """Turns a finished upload into a stored file that expires after `seconds`."""
        await self.database.run(self.check_count)
        await self._write(upload, b"", is_last=True)
        return await self._add(upload, filename, seconds, owner)

    @in_thread
    def get(self, file_id: str, rights: Rights) -> File:
        return self.find(file_id, rights)

    @in_thread
    def page(
        self, purpose: str | None, after: str | None, limit: int, rights: Rights, *, newest_first: bool
    ) -> list[File]:
        """Returns up to `limit` unexpired files that `rights` may see, starting after the one with the id `after`.

        If `purpose` is given, only files with that purpose are returned.
        """
        comparison = "<" if newest_first else ">"
        order = "DESC" if newest_first else "ASC"
        query = f"""
            {_ALL_FILES} WHERE expires_at > :now AND (:after IS NULL OR id {comparison} :after)
            AND (:purpose IS NULL OR :purpose = iif(batch_id IS NULL, 'batch', 'batch_output'))
            AND (:owner IS NULL OR owner = :owner) ORDER BY id {order} LIMIT :limit
        """
        values = {
            "now": time.time(),
            "after": after,
            "purpose": purpose,
            "limit": limit,
            "owner": rights.restricted_name,
        }
        return [File(*row) for row in self.database.sql.execute(query, values)]

    @in_thread
    def read(self, file: File, offset: int, size: int) -> bytes:
        try:
            with self.path(file.id).open("rb") as stream:
                stream.seek(offset)
                return stream.read(size)
        except FileNotFoundError:
            raise Refusal(Code.NOT_FOUND, f"The content of {file.id} is gone from {self._folder}.") from None

    async def delete(self, file_id: str, rights: Rights) -> None:
        """Deletes a file. If a batch is reading it, the batch continues, and the data stays on disk until it ends."""
        await self._expire(file_id, rights)
        await self.sweep()

    async def sweep(self) -> None:
        """Removes the expired files that no unfinished batch reads."""
        while await self._sweep_a_little():
            pass

    @in_thread
    def recover(self) -> None:
        """Deletes partial uploads that were left when the daemon was killed, and recomputes `used_bytes`."""
        self._folder.mkdir(exist_ok=True)
        known = {file_id for (file_id,) in self.database.sql.execute("SELECT id FROM files")}
        for path in self._folder.glob("file-*"):
            if path.name not in known:
                path.unlink()
        self.used_bytes = int(self.database.sql.execute(_USED_BYTES).fetchone()[0])

    # The methods below run on the database's thread.

    def find(self, file_id: str, rights: Rights) -> File:
        """Returns the unexpired file with this id, or raises a Refusal if there is none that `rights` may see."""
        query = f"{_ALL_FILES} WHERE id = ? AND expires_at > ?"
        row = self.database.sql.execute(query, (file_id, time.time())).fetchone()
        if not row or not rights.may_see(File(*row).owner):
            text = f"There is no file '{file_id[:200]}'. It may have expired; /v1/files lists those that are left."
            raise Refusal(Code.NOT_FOUND, text)
        return File(*row)

    def insert(self, file: File) -> None:
        *columns, owner = file
        self.database.sql.execute("INSERT INTO files VALUES (?, ?, ?, ?, ?, ?, ?)", columns)
        if owner:
            self.database.sql.execute("INSERT INTO file_owners VALUES (?, ?)", (file.id, owner))

    def check_count(self) -> None:
        """Raises a Refusal if the store already holds as many files as it may."""
        if self.database.sql.execute("SELECT count(*) FROM files").fetchone()[0] >= MAX_FILES:
            raise Refusal(Code.STORE_FULL, f"The batch store holds {MAX_FILES} files, which is its limit. Delete some.")

    @in_thread
    def _write(self, upload: Upload, data: bytes, *, is_last: bool = False) -> None:
        with self.path(upload.id).open("ab") as stream:
            stream.write(data)
        if is_last:
            _sync(self.path(upload.id))
            _sync(self._folder)

    @in_thread
    def _add(self, upload: Upload, filename: str, seconds: int, owner: str | None) -> File:
        now = int(time.time())
        file = File(upload.id, filename, upload.bytes, now, now + seconds, owner=owner)
        with self.database.sql:
            self.insert(file)
        upload.is_kept = True
        self.used_bytes += file.bytes
        return file

    @in_thread
    def _discard_unless_kept(self, upload: Upload) -> None:
        if not upload.is_kept:
            self.path(upload.id).unlink(missing_ok=True)

    @in_thread
    def _expire(self, file_id: str, rights: Rights) -> None:
        file = self.find(file_id, rights)
        with self.database.sql as sql:
            if (file.id,) not in sql.execute(_INPUTS_IN_USE).fetchall():
                # Delete the file first, since on a full disk the update needs the freed space.
                self.path(file.id).unlink(missing_ok=True)
            sql.execute("UPDATE files SET expires_at = 0 WHERE id = ?", (file.id,))

    @in_thread
    def _sweep_a_little(self) -> bool:
        """Takes one small step in deleting expired files, and tells whether there may be more to do.

        A step deletes either some result rows of an expired output file, or an expired file that has no rows left.
        """
        with self.database.sql as sql:
            query = f"SELECT * FROM files WHERE expires_at <= ? AND id NOT IN ({_INPUTS_IN_USE}) LIMIT 1"
            row = sql.execute(query, (time.time(),)).fetchone()
            if not row:
                return False
            file = File(*row)
            some = "SELECT rowid FROM results WHERE batch_id = ? AND is_error = ? LIMIT ?"
            values = file.batch_id, file.holds_errors, RESULTS_PER_DELETE
            if sql.execute(f"DELETE FROM results WHERE rowid IN ({some})", values).rowcount:
                return True
            self.path(file.id).unlink(missing_ok=True)
            sql.execute("DELETE FROM files WHERE id = ?", (file.id,))
            sql.execute("DELETE FROM file_owners WHERE id = ?", (file.id,))
        self.used_bytes -= file.bytes
        return True


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
