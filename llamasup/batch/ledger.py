"""Stores batches and their results.

Each result is a row keyed by its line number, and is committed in the same transaction as the batch's counts. The
output files are generated from those rows. So killing the daemon at any moment can neither lose a line nor write it
twice.
"""

import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import closing

import msgspec
from msgspec.structs import replace

from llamasup.batch.database import Database, in_thread, new_id
from llamasup.batch.files import Files
from llamasup.batch.objects import KEPT_SECONDS, WINDOW_SECONDS, Batch, File, Result
from llamasup.config.units import KIB
from llamasup.errors import Code, Refusal
from llamasup.policy.rights import ANYTHING, Rights

MAX_UNFINISHED = 256
MAX_KEPT = 10_000  # the most ended batches to keep; older ones stay only while they have an output or error file
PAGE_BYTES = 256 * KIB

# These run in order. `json_valid` keeps one damaged batch from failing a whole statement.
_MEND_OWNERS = (
    # An owner that is only in a batch's JSON is copied to the table.
    """
    INSERT OR IGNORE INTO file_owners SELECT id, json_extract(state, '$.owner') FROM batches
    WHERE json_valid(state) AND json_extract(state, '$.owner') IS NOT NULL
    """,
    # A batch whose JSON has lost its owner gets it back.
    """
    UPDATE batches SET state = json_set(state, '$.owner', (SELECT owner FROM file_owners WHERE id = batches.id))
    WHERE id IN (SELECT id FROM file_owners) AND json_valid(state) AND json_extract(state, '$.owner') IS NULL
    """,
    # An output or error file with no owner gets its batch's.
    """
    INSERT OR IGNORE INTO file_owners
    SELECT files.id, owner FROM files JOIN file_owners ON file_owners.id = files.batch_id
    """,
)
_FORGET_OWNERS = "DELETE FROM file_owners WHERE id NOT IN (SELECT id FROM files UNION ALL SELECT id FROM batches)"

_read_batch = msgspec.json.Decoder(Batch).decode


class BatchLedger:
    def __init__(self, database: Database, files: Files) -> None:
        self.database = database
        self._files = files

    @in_thread
    def create(
        self, file_id: str, endpoint: str, metadata: dict[str, str] | None, keep_seconds: int, rights: Rights
    ) -> Batch:
        file = self._files.find(file_id, rights)
        now = time.time()
        if file.batch_id:
            raise Refusal(Code.BAD_REQUEST, f"input_file_id: {file.id} is the output of a batch. Name an upload.")
        self._files.check_count()
        batch = Batch(
            id=new_id("batch_"),
            endpoint=endpoint,
            input_file_id=file.id,
            filename=file.filename,
            created_at=int(now),
            expires_at=now + WINDOW_SECONDS,
            saved_at=now,
            metadata=metadata,
            keep_output_seconds=keep_seconds,
            owner=rights.name,
        )
        with self.database.sql as sql:
            if sql.execute("SELECT count(*) FROM batches WHERE ended_at IS NULL").fetchone()[0] >= MAX_UNFINISHED:
                raise Refusal(Code.QUEUE_FULL, f"{MAX_UNFINISHED} batches are unfinished. Wait for one, or cancel one.")
            sql.execute("INSERT INTO batches VALUES (?, ?, NULL, ?)", (batch.id, file.id, _as_text(batch)))
            if batch.owner:
                sql.execute("INSERT INTO file_owners VALUES (?, ?)", (batch.id, batch.owner))
        return batch

    @in_thread
    def recover_owners(self) -> None:
        """Restores the owners of batches and of their result files, which a downgrade may have lost.

        A release of llamasup from before named keys drops the owner from the JSON of each batch that it works on. It
        leaves the table `file_owners` alone, so the owners are restored from there.
        """
        with self.database.sql as sql:
            for statement in _MEND_OWNERS:
                sql.execute(statement)

    @in_thread
    def get(self, batch_id: str, rights: Rights) -> Batch:
        return self._find(batch_id, rights)

    @in_thread
    def page(self, after: str | None, limit: int, rights: Rights) -> list[Batch]:
        """Returns up to `limit` batches that `rights` may see, newest first, starting after the id `after`."""
        owner = rights.restricted_name
        visible = "(? IS NULL OR id < ?) AND (? IS NULL OR json_extract(state, '$.owner') = ?)"
        return self._select(f"WHERE {visible} ORDER BY id DESC LIMIT ?", after, after, owner, owner, limit)

    @in_thread
    def unfinished(self) -> list[Batch]:
        return self._select("WHERE ended_at IS NULL ORDER BY id")

    @in_thread
    def last_ended(self, count: int) -> list[Batch]:
        return self._select("WHERE ended_at IS NOT NULL ORDER BY ended_at DESC, id DESC LIMIT ?", count)

    @in_thread
    def update(self, batch_id: str, change: Callable[[Batch], Batch], results: Sequence[Result] = ()) -> Batch:
        """Stores `results` and applies `change` to the batch in one transaction, and returns the updated batch.

        A second result for the same line is ignored, and a batch that had already ended stays as it is. If `change`
        ends the batch, the batch's output and error files are added to the store too.
        """
        before = self._find(batch_id)
        if before.status.has_ended:
            return before
        with self.database.sql as sql:
            insert = "INSERT OR IGNORE INTO results VALUES (?, ?, ?, ?)"
            new = []
            for result in results:
                if sql.execute(insert, (batch_id, result.line, result.is_error, result.record)).rowcount:
                    new.append(result)
            batch = change(before.counting(new))
            if batch.ended_at is not None:
                batch = replace(
                    batch,
                    output_file_id=self._add_result_file(batch, batch.ended_at, holds_errors=False),
                    error_file_id=self._add_result_file(batch, batch.ended_at, holds_errors=True),
                )
            values = batch.ended_at, _as_text(batch), batch.id
            sql.execute("UPDATE batches SET ended_at = ?, state = ? WHERE id = ?", values)
        self._files.used_bytes += sum(len(result.record) for result in new)
        return batch

    @in_thread
    def finished_lines(self, batch_id: str, first: int, last: int) -> set[int]:
        """Returns the line numbers from `first` to `last`, inclusive, that already have a result."""
        query = "SELECT line FROM results WHERE batch_id = ? AND line BETWEEN ? AND ?"
        return {line for (line,) in self.database.sql.execute(query, (batch_id, first, last))}

    async def records(self, batch_id: str, *, errors: bool | None = None) -> AsyncIterator[bytes]:
        """Yields the results as pieces of JSONL, in input order.

        `errors=True` selects the errors, and `errors=False` the answers. By default it yields both.
        """
        error_flags = (False, True) if errors is None else (errors,)
        line = 0
        while True:
            line, data = await self._records_after(batch_id, line, error_flags)
            if not data:
                return
            yield data

    @in_thread
    def forget_old(self) -> None:
        """Deletes the ended batches that have no output or error file left, and are too old or too many."""
        query = """
            DELETE FROM batches WHERE id NOT IN (SELECT batch_id FROM files WHERE batch_id IS NOT NULL) AND (
                ended_at < ?
                OR id IN (SELECT id FROM batches WHERE ended_at IS NOT NULL ORDER BY ended_at DESC LIMIT -1 OFFSET ?)
            )
        """
        with self.database.sql as sql:
            sql.execute(query, (time.time() - KEPT_SECONDS, MAX_KEPT))
            sql.execute(_FORGET_OWNERS)

    @in_thread
    def _records_after(self, batch_id: str, line: int, error_flags: Sequence[bool]) -> tuple[int, bytes]:
        """Reads one page of the results after line number `line`. Returns the page's last line number, and its JSONL.

        Only results whose `is_error` is among `error_flags` are included. If none is left, the JSONL is empty.
        """
        placeholders = ", ".join("?" for _ in error_flags)
        query = f"""
            SELECT line, record FROM results WHERE batch_id = ? AND line > ? AND is_error IN ({placeholders})
            ORDER BY line
        """
        data = bytearray()
        with closing(self.database.sql.execute(query, (batch_id, line, *error_flags))) as rows:
            while len(data) < PAGE_BYTES and (row := rows.fetchone()):
                line = row[0]
                data += row[1]
        return line, bytes(data)

    def _add_result_file(self, batch: Batch, now: int, *, holds_errors: bool) -> str | None:
        """Adds the batch's output or error file to the store and returns its id, or None if it would be empty."""
        kind = "error" if holds_errors else "output"
        size = batch.error_bytes if holds_errors else batch.output_bytes
        if not size:
            return None
        name = f"{batch.id}_{kind}.jsonl"
        expires_at = now + batch.keep_output_seconds
        file = File(new_id("file-"), name, size, now, expires_at, batch.id, holds_errors, batch.owner)
        self._files.insert(file)
        return file.id

    def _find(self, batch_id: str, rights: Rights = ANYTHING) -> Batch:
        found = self._select("WHERE id = ?", batch_id)
        if not found or not rights.may_see(found[0].owner):
            raise Refusal(Code.NOT_FOUND, f"There is no batch '{batch_id[:200]}'. `llamasup batch list` shows them.")
        return found[0]

    def _select(self, clauses: str, *values: object) -> list[Batch]:
        rows = self.database.sql.execute(f"SELECT state FROM batches {clauses}", values)
        return [_read_batch(state) for (state,) in rows]


def _as_text(batch: Batch) -> str:
    return msgspec.json.encode(batch).decode()
