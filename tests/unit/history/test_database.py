"""The limits of the stored history."""

import asyncio
import sqlite3
import time
from contextlib import closing

import msgspec
import pytest

from llamasup.config import schema
from llamasup.config.units import MIB
from llamasup.errors import Refusal
from llamasup.history.database import MAX_CLIENTS_AN_HOUR, OTHER_CLIENTS, HistoryDatabase, NewerHistory, Search
from llamasup.history.history import Became, Event, History, Topic
from llamasup.history.records import Records
from llamasup.history.stored_trace import decode_trace, encode_trace
from llamasup.history.trace import Origin, Trace
from tests.rig.records import ended_requests

DAY = 24 * 3600


@pytest.fixture
def database(tmp_path):
    with closing(HistoryDatabase(tmp_path / "history.sqlite")) as database:
        yield database


def trim(database, oldest, limit_bytes):
    while database.trim(oldest, limit_bytes):
        pass


def count_in_sums(database, since=0):
    return sum(sums.requests for _, sums in database.sums(since))


def test_the_oldest_requests_make_room_and_their_sums_stay(database, tmp_path):
    requests = list(ended_requests(8000, seconds=DAY))
    for start in range(0, len(requests), 200):
        database.add(requests[start : start + 200], [])
        trim(database, 0, MIB)
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= MIB
    assert database.find(requests[0].trace.id) is None
    assert database.find(requests[-1].trace.id).usage == requests[-1].trace.usage
    assert count_in_sums(database) == len(requests)


def test_requests_and_events_make_room_by_age_even_if_events_are_many(database):
    requests = list(ended_requests(6000, seconds=DAY))
    for start in range(0, len(requests), 50):
        some = requests[start : start + 50]
        database.add(some, [Event(each.at, Topic.MODEL, "gpu/a", Became.LOADED, "x" * 50) for each in some] * 3)
        trim(database, 0, MIB)
    kept_requests = database.requests(Search(), 6000)
    kept_events = database.events(0, list(Topic), list(Became), 18_000)
    assert 300 < len(kept_requests) < 6000
    assert kept_events[-1].at == pytest.approx(kept_requests[-1].at, abs=60)


def test_what_is_too_old_goes_and_a_sum_can_start_within_an_hour(database):
    requests = list(ended_requests(1000, seconds=3 * DAY))
    database.add(requests, [])
    for since in (time.time() - DAY, time.time() - 5000):
        assert count_in_sums(database, since) == sum(each.at >= since for each in requests)
    oldest = time.time() - DAY
    trim(database, oldest, 100 * MIB)
    assert len(database.requests(Search(), 1000)) == sum(each.at > oldest for each in requests)


def test_batch_lines_of_this_host_and_of_a_peer_are_passed_over_within_a_bound(database):
    requests = list(ended_requests(10, seconds=60))
    for each in requests[4:7]:
        each.trace.origin = Origin.BATCH
    for each in requests[7:]:
        each.trace.origin = Origin.PEER
        each.trace.is_batch = True
    database.add(requests, [])
    ids = [each.trace.id for each in requests]
    assert [trace.id for trace in database.without_batch_lines(limit=2, searched=10)] == [ids[3], ids[2]]
    assert [trace.id for trace in database.without_batch_lines(limit=2, searched=7)] == [ids[3]]


def test_a_request_that_was_stored_with_fewer_fields_is_still_read():
    fields = msgspec.msgpack.decode(encode_trace(Trace(origin=Origin.BATCH, is_batch=True)))
    assert decode_trace("req_00", 0, msgspec.msgpack.encode(fields[:23])).is_batch


def test_made_up_programs_cannot_fill_the_sums(database):
    requests = [each._replace(at=3600) for each in ended_requests(500, seconds=1)]
    for number, each in enumerate(requests):
        each.trace.owner = None
        each.trace.agent = f"program{number}"
    database.add(requests, [])
    clients = {group.client for group, _ in database.sums(0)}
    assert (len(clients), OTHER_CLIENTS in clients) == (MAX_CLIENTS_AN_HOUR + 1, True)


def test_the_file_of_a_newer_release_is_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "newer")) as newer:
        newer.execute("PRAGMA user_version = 99")
    before = (tmp_path / "newer").read_bytes()
    with pytest.raises(NewerHistory):
        HistoryDatabase(tmp_path / "newer")
    assert (tmp_path / "newer").read_bytes() == before


def test_a_statement_that_sqlite_does_not_understand_is_no_damage(database, tmp_path):
    database.add(list(ended_requests(10, seconds=60)), [])

    async def ask():
        records = Records(tmp_path, schema.HistorySettings(), History())
        try:
            with pytest.raises(Refusal, match="syntax error"):
                await records.ask(lambda opened: opened._sql.execute("SOMETHING NEWER"))
            return await records.ask(count_in_sums)
        finally:
            await records.close()

    assert asyncio.run(ask()) == 10
    assert not list(tmp_path.glob("*.damaged*"))
