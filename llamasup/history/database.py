"""Stores requests and events in a SQLite file. Queries block, and may raise sqlite3's errors or OSError.

The file also has hourly totals of the requests, so that a usage report need not read a million rows. Times are Unix
times.
"""

import sqlite3
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from math import ceil
from pathlib import Path
from typing import NamedTuple

import msgspec

from llamasup.config.units import MIB
from llamasup.errors import LlamasupError
from llamasup.history.history import Became, Event, Topic
from llamasup.history.stored_trace import decode_trace, encode_trace, is_batch_line
from llamasup.history.trace import Trace
from llamasup.protocol.usage import TokenUsage
from llamasup.system.files import SQLITE_DAMAGE

VERSION = 1
HOUR = 3600
# Limits the distinct client names in an hour, since anyone can make up a User-Agent. Named keys are exempt.
MAX_CLIENTS_AN_HOUR = 100
OTHER_CLIENTS = "others"

_SCHEMA = """
    CREATE TABLE requests (
        id BLOB NOT NULL, ended_at REAL NOT NULL, client TEXT NOT NULL, is_named INTEGER NOT NULL,
        has_failed INTEGER NOT NULL, target TEXT NOT NULL, trace BLOB NOT NULL
    );
    CREATE INDEX requests_by_id ON requests (id);
    CREATE INDEX requests_by_time ON requests (ended_at);
    CREATE INDEX requests_by_client ON requests (client, is_named, ended_at);
    CREATE INDEX failed_requests ON requests (ended_at, client, is_named) WHERE has_failed;
    CREATE TABLE events (
        at REAL NOT NULL, kind TEXT NOT NULL, subject TEXT NOT NULL, state TEXT NOT NULL, text TEXT NOT NULL
    );
    CREATE INDEX events_by_time ON events (at);
    CREATE TABLE sums (
        hour INTEGER, day TEXT, client TEXT, is_named INTEGER, target TEXT,
        requests INTEGER, failed INTEGER, input INTEGER, cached INTEGER, output INTEGER, gpu_seconds REAL, cost REAL,
        last_at REAL, PRIMARY KEY (hour, day, client, is_named, target)
    ) WITHOUT ROWID;
"""
_FIGURES = ("requests", "failed", "input", "cached", "output", "gpu_seconds", "cost")
# Before 3.35, SQLite needs the columns of the conflict to be named.
_ADD_TO_SUMS = f"""
    INSERT INTO sums VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (hour, day, client, is_named, target) DO UPDATE SET
    {", ".join(f"{name} = {name} + excluded.{name}" for name in _FIGURES)}, last_at = max(last_at, excluded.last_at)
"""
_PARTS = """
    SELECT part.name, field.name FROM sqlite_master AS part LEFT JOIN pragma_table_info(part.name) AS field
"""
_LARGEST_JOURNAL_BYTES = 8 * MIB
# The statement cache is small because each number of rows needs its own INSERT, and a long one takes 200 KiB.
_CACHED_STATEMENTS = 16
_ROWS_AT_ONCE = 200  # so that the journal stays small


class NewerHistory(LlamasupError):
    pass


class Ended(NamedTuple):
    at: float
    trace: Trace


class Group(NamedTuple):
    """Identifies a group of requests whose figures are summed together."""

    day: str  # the local date, such as 2026-12-24
    client: str
    is_named: bool
    target: str


@dataclass
class Hour:
    at: int  # the start of the hour
    client: str
    requests: int
    output_tokens: int


@dataclass
class Sums:
    requests: int = 0
    failed: int = 0
    input: int = 0
    cached: int = 0
    output: int = 0
    gpu_seconds: float = 0
    cost: float = 0
    last_at: float = 0

    @classmethod
    def of(cls, ended: Ended) -> "Sums":
        trace = ended.trace
        usage = trace.usage or TokenUsage()
        figures = usage.input, usage.cached, usage.output, trace.gpu_seconds, trace.cost or 0
        return cls(1, 1 if trace.has_failed else 0, *figures, ended.at)

    def add(self, other: "Sums") -> None:
        self.requests += other.requests
        self.failed += other.failed
        self.input += other.input
        self.cached += other.cached
        self.output += other.output
        self.gpu_seconds += other.gpu_seconds
        self.cost += other.cost
        self.last_at = max(self.last_at, other.last_at)


@dataclass(frozen=True)
class Search:
    since: float = 0
    only_failed: bool = False
    client: str | None = None
    only_named: bool = False  # match `client` only as a key's name, since a program may have the same name


def is_damage(error: sqlite3.DatabaseError, path: Path) -> bool:
    """Tells whether an error from the history at `path` means that the file is damaged."""
    name = getattr(error, "sqlite_errorname", "")
    if name.startswith("SQLITE_ERROR"):
        # This code is given for a missing table, but also for a statement that this SQLite does not understand.
        return not _has_the_whole_schema(path)
    return name.startswith(SQLITE_DAMAGE)


def _has_the_whole_schema(path: Path) -> bool:
    """Tells whether the file has every table, column and index of a new history."""
    with closing(sqlite3.connect(":memory:")) as new:
        new.executescript(_SCHEMA)
        wanted = set(new.execute(_PARTS))
    with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(path, timeout=1)) as stored:
        return wanted <= set(stored.execute(_PARTS))
    return False


class HistoryDatabase:
    def __init__(self, path: Path) -> None:
        path.touch(mode=0o600)
        self._path = path
        self._sql = sqlite3.connect(path, timeout=1, cached_statements=_CACHED_STATEMENTS)
        self._clients_of_the_hour: tuple[int, set[str]] = 0, set()
        try:
            self._prepare()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._sql.close()

    def add(self, requests: Sequence[Ended], events: Sequence[Event]) -> None:
        """Stores the requests and the events in one transaction."""
        rows = []
        sums: defaultdict[tuple[int, Group], Sums] = defaultdict(Sums)
        for ended in requests:
            trace = ended.trace
            group = self._group_of(ended)
            # A request with invalid Unicode in a name is skipped, so that the others can still be stored.
            with suppress(UnicodeError):
                row = _as_bytes(trace.id), ended.at, group.client, group.is_named, trace.has_failed, group.target
                rows.append((*row, encode_trace(trace)))
                sums[int(ended.at // HOUR), group].add(Sums.of(ended))
        with self._sql as sql:
            self._insert_requests(rows)
            sql.executemany(
                _ADD_TO_SUMS, [(hour, *group, *vars(each).values()) for (hour, group), each in sums.items()]
            )
            sql.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?)", map(_row_of, events))

    def trim(self, oldest: float, limit_bytes: int) -> bool:
        """Deletes a few rows from before the time `oldest`, and tells whether there may be more to delete.

        If no row is that old, it enforces `limit_bytes` instead. That limit covers the file, and the room that is kept
        for its journal. While the limit is exceeded, each call deletes a few of the oldest rows.
        """
        journal_bytes = min(limit_bytes // 2, _LARGEST_JOURNAL_BYTES)
        deleted = self._delete_before(oldest)
        if not deleted and self._pragma("page_count") * self._pragma("page_size") > limit_bytes - journal_bytes:
            deleted = self._delete_the_oldest()
        if self._path.with_name(f"{self._path.name}-wal").stat().st_size > journal_bytes // 4:
            self._sql.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return deleted

    def find(self, request_id: str) -> Trace | None:
        found = self._traces("WHERE id = ? ORDER BY ended_at DESC LIMIT 1", [_as_bytes(request_id)])
        return found[0].trace if found else None

    def requests(self, search: Search, limit: int) -> list[Ended]:
        """Returns the newest `limit` requests that match `search`, the newest first."""
        clauses = "WHERE ended_at >= ?"
        values: list[object] = [search.since]
        if search.client is not None:
            clauses += f" AND client = ? AND is_named IN {'(1)' if search.only_named else '(0, 1)'}"
            values.append(search.client)
        if search.only_failed:
            clauses = f"INDEXED BY failed_requests {clauses} AND has_failed"
        newest = f"SELECT rowid FROM requests {clauses} ORDER BY ended_at DESC LIMIT ?"
        return self._traces(f"WHERE rowid IN ({newest}) ORDER BY ended_at DESC", [*values, limit])

    def without_batch_lines(self, limit: int, searched: int) -> list[Trace]:
        """Returns the newest `limit` requests that are not batch lines, the newest first.

        No column says whether a request is a batch line, so each row must be decoded to find out. To limit that work,
        only the newest `searched` rows are looked at.
        """
        query = "SELECT id, ended_at, trace FROM requests ORDER BY ended_at DESC LIMIT ?"
        with closing(self._sql.execute(query, [searched])) as rows:
            others = (_readable(raw_id, at, data) for raw_id, at, data in rows if not is_batch_line(data))
            return [ended.trace for ended in islice(chain.from_iterable(others), limit)]

    def events(self, since: float, kinds: Collection[Topic], states: Collection[Became], limit: int) -> list[Event]:
        """Returns the newest `limit` events since `since` that match `kinds` and `states`, the newest first."""
        matches = f"kind IN ({_places(kinds)}) AND state IN ({_places(states)})"
        query = f"SELECT * FROM events WHERE at >= ? AND {matches} ORDER BY at DESC LIMIT ?"
        return self._events(query, [since, *map(str, kinds), *map(str, states), limit])

    def last_events_before(self, moment: float, kinds: Collection[Topic], searched: int) -> list[Event]:
        """Returns each subject's last event before `moment`, for each of `kinds`. The newest event comes first.

        Only the last `searched` events before `moment` are looked at. Events of other kinds count towards that number.
        """
        newest = "SELECT * FROM events WHERE at < ? ORDER BY at DESC LIMIT ?"
        matches = f"kind IN ({_places(kinds)}) AND state IN ({_places(list(Became))})"
        # SQLite takes `state` and `text` from the row that has the maximum.
        query = f"""
            SELECT max(at) AS last_at, kind, subject, state, text FROM ({newest})
            WHERE {matches} GROUP BY kind, subject ORDER BY last_at DESC
        """
        return self._events(query, [moment, searched, *map(str, kinds), *map(str, Became)])

    def last_record_before(self, moment: float) -> float:
        requests = "SELECT max(ended_at) AS at FROM requests WHERE ended_at < ?"
        events = "SELECT max(at) FROM events WHERE at < ?"
        (last,) = self._sql.execute(f"SELECT max(at) FROM ({requests} UNION {events})", [moment, moment]).fetchone()
        return float(last or 0)

    def sums(self, since: float) -> list[tuple[Group, Sums]]:
        """Returns the figures of the requests that ended at or after `since`, by group.

        A group may appear more than once, so the caller must add its figures up. Whole hours come from the hourly
        totals. The time from `since` to the next full hour comes from the individual requests that are still stored.
        """
        first_hour = ceil(since / HOUR)
        figures = ", ".join(f"sum({name})" for name in _FIGURES)
        groups = "day, client, is_named, target"
        query = f"SELECT {groups}, {figures}, max(last_at) FROM sums WHERE hour >= ? GROUP BY {groups}"
        rows = self._sql.execute(query, [first_hour])
        found = [(Group(day, client, bool(named), target), Sums(*rest)) for day, client, named, target, *rest in rows]
        query = "SELECT * FROM requests WHERE ended_at >= ? AND ended_at < ?"
        for raw_id, at, client, is_named, _, target, data in self._sql.execute(query, [since, first_hour * HOUR]):
            for ended in _readable(raw_id, at, data):
                found.append((Group(_day_of(int(at)), client, bool(is_named), target), Sums.of(ended)))
        return found

    def hours(self, since: float) -> list[Hour]:
        """Returns each client's requests and output tokens for each hour that began at or after `since`."""
        query = """
            SELECT hour * ?, client, sum(requests), sum(output) FROM sums WHERE hour >= ? GROUP BY hour, client
        """
        return [Hour(*row) for row in self._sql.execute(query, [HOUR, ceil(since / HOUR)])]

    def _prepare(self) -> None:
        found = self._pragma("user_version")
        if found > VERSION:
            raise NewerHistory(f"{self._path} was written by a newer llamasup. Upgrade, or move the file away")
        self._sql.executescript("PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
        if not found:
            self._sql.executescript(f"BEGIN; {_SCHEMA} PRAGMA user_version = {VERSION}; COMMIT;")

    def _pragma(self, name: str) -> int:
        return int(self._sql.execute(f"PRAGMA {name}").fetchone()[0])

    def _insert_requests(self, rows: Sequence[tuple[object, ...]]) -> None:
        """Inserts the rows, many per statement.

        After each statement this thread must take the GIL back from the thread that serves requests, so fewer
        statements delay requests less.
        """
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            some = rows[start : start + _ROWS_AT_ONCE]
            places = ", ".join(["(?, ?, ?, ?, ?, ?, ?)"] * len(some))
            self._sql.execute(f"INSERT INTO requests VALUES {places}", list(chain.from_iterable(some)))

    def _group_of(self, ended: Ended) -> Group:
        trace = ended.trace
        client = trace.caller
        hour = int(ended.at // HOUR)
        if self._clients_of_the_hour[0] != hour:
            self._clients_of_the_hour = hour, set()
        _, seen = self._clients_of_the_hour
        if not trace.owner and len(seen) < MAX_CLIENTS_AN_HOUR:
            seen.add(client)
        target = str(trace.attempts[-1].known_as) if trace.attempts else ""
        if not trace.owner and client not in seen:
            client = OTHER_CLIENTS
        return Group(_day_of(int(ended.at)), client, bool(trace.owner), target)

    def _traces(self, clauses: str, values: Sequence[object]) -> list[Ended]:
        rows = self._sql.execute(f"SELECT id, ended_at, trace FROM requests {clauses}", values)
        return [ended for row in rows for ended in _readable(*row)]

    def _events(self, query: str, values: Sequence[object]) -> list[Event]:
        rows = self._sql.execute(query, values)
        return [Event(at, Topic(kind), subject, Became(state), text) for at, kind, subject, state, text in rows]

    def _delete_before(self, moment: float) -> bool:
        with self._sql as sql:
            deleted = self._delete_some_of_both(moment)
            sql.execute("DELETE FROM sums WHERE hour < ?", [int(moment // HOUR)])
        return deleted

    def _delete_the_oldest(self) -> bool:
        """Deletes a few of the oldest requests and events, and tells whether it deleted anything.

        The hourly totals take little space, so they are deleted only when nothing else is left.
        """
        with self._sql as sql:
            ends = self._end_of_the_oldest("requests", "ended_at"), self._end_of_the_oldest("events", "at")
            # The earlier of the two times is used. Each table loses at most `_ROWS_AT_ONCE` rows, so with the later
            # time, one table would keep rows that are older than those deleted from the other.
            until = min(filter(None, ends), default=0)
            if until:
                return self._delete_some_of_both(until)
            return sql.execute("DELETE FROM sums WHERE hour = (SELECT min(hour) FROM sums)").rowcount > 0

    def _end_of_the_oldest(self, table: str, at: str) -> float:
        """Returns the latest time among the table's oldest `_ROWS_AT_ONCE` rows, or 0 if the table is empty."""
        query = f"SELECT max({at}) FROM (SELECT {at} FROM {table} ORDER BY {at} LIMIT ?)"
        return float(self._sql.execute(query, [_ROWS_AT_ONCE]).fetchone()[0] or 0)

    def _delete_some_of_both(self, until: float) -> bool:
        return self._delete_some("requests", "ended_at", until) + self._delete_some("events", "at", until) > 0

    def _delete_some(self, table: str, at: str, until: float) -> int:
        some = f"SELECT rowid FROM {table} WHERE {at} <= ? ORDER BY {at} LIMIT ?"
        return self._sql.execute(f"DELETE FROM {table} WHERE rowid IN ({some})", [until, _ROWS_AT_ONCE]).rowcount


def _readable(raw_id: bytes, ended_at: float, data: bytes) -> Iterable[Ended]:
    """Yields the request decoded from a stored row, or nothing if the row is damaged."""
    with suppress(msgspec.DecodeError, ValueError, TypeError, AttributeError):
        yield Ended(ended_at, decode_trace(f"req_{raw_id.hex()}", ended_at, data))


def _row_of(event: Event) -> tuple[object, ...]:
    subject, text = (each.encode(errors="replace").decode() for each in (event.subject, event.text))
    return event.at, str(event.kind), subject, str(event.state), text


def _as_bytes(request_id: str) -> bytes:
    return bytes.fromhex(request_id.removeprefix("req_"))


@lru_cache(maxsize=1)
def _day_of(second: int) -> str:
    return time.strftime("%Y-%m-%d", time.localtime(second))


def _places(values: Collection[object]) -> str:
    return ", ".join("?" * len(values))
