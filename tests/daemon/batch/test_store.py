"""What is on disk, and what a start makes of it."""

import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from llamasup.batch.database import VERSION
from tests.rig.batches import Handle, answer_in, by_prompt, echo, ids_of, prompt_in, requests, submit, upload
from tests.rig.fleet import KEY
from tests.rig.rights import as_client, with_keys
from tests.rig.upstream import stay_silent
from tests.rig.waiting import eventually

FIXTURE = Path(__file__).parent / "version_1"


def edit_store(daemon, script):
    (daemon.state / "batches").mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(daemon.state / "batches/store.sqlite")) as sql:
        sql.executescript(script)


def test_a_version_1_store_opens_and_its_batch_goes_on_after_a_week_off(make_daemon, upstream):
    up = upstream(echo)
    daemon = make_daemon(servers={"up": up.server()})
    shutil.copytree(FIXTURE / "uploads", daemon.state / "batches/uploads")
    edit_store(daemon, (FIXTURE / "store.sql").read_text())
    a_week_off = [f"'$.{name}', json_extract(state, '$.{name}') - 604800" for name in ("saved_at", "expires_at")]
    edit_store(daemon, f"UPDATE batches SET state = json_set(state, {', '.join(a_week_off)})")
    listed = daemon.start().http.get("/v1/batches").json()["data"]
    unfinished, ended = (Handle(daemon, batch["id"]) for batch in listed)
    assert (ids_of(ended.outputs()), ids_of(ended.errors())) == (["id-0", "id-2"], ["id-1"])
    assert unfinished.wait()["metadata"] == {"owner": "night shift"}
    assert list(map(answer_in, unfinished.outputs())) == ["id-0", "id-1", "id-2"]
    assert list(map(prompt_in, up.seen)) == ["id-1"]


@pytest.mark.parametrize(("is_damaged", "words"), [(False, "newer llamasup"), (True, "not a database")])
def test_a_newer_or_damaged_store_is_refused_and_left_alone(make_daemon, is_damaged, words):
    daemon = make_daemon()
    edit_store(daemon, f"PRAGMA user_version = {VERSION + 1}")
    path = daemon.state / "batches/store.sqlite"
    path.write_bytes(before := b"x" * 4096 if is_damaged else path.read_bytes())
    assert daemon.launch().process.wait(60) == 1
    assert words in daemon.log
    assert str(path) in daemon.log
    assert path.read_bytes() == before


def test_a_store_with_damaged_pages_gets_a_way_out(make_daemon):
    daemon = make_daemon()
    edit_store(daemon, (FIXTURE / "store.sql").read_text())
    edit_store(daemon, "CREATE TABLE file_owners (id TEXT PRIMARY KEY, owner TEXT NOT NULL)")
    path = daemon.state / "batches/store.sqlite"
    whole = path.read_bytes()
    path.write_bytes(whole[:4096].ljust(len(whole), b"\0"))  # the first page, with the schema, stays
    assert daemon.launch().process.wait(60) == 1
    assert f"{path} is damaged" in daemon.log
    assert f"Move {path.parent} away" in daemon.log


def test_a_lost_store_is_refused_and_its_uploads_stay(make_daemon):
    daemon = make_daemon()
    edit_store(daemon, "PRAGMA journal_mode = WAL")  # as a kill during the first start leaves it
    path = daemon.state / "batches/store.sqlite"
    without_tables = path.read_bytes()
    file_id = upload(daemon.start(), b"{}").json()["id"]
    daemon.kill()
    journal = path.with_name("store.sqlite-wal")

    def lose_the_journal():
        journal.unlink()
        path.write_bytes(without_tables)

    for count, harm in enumerate((lambda: path.write_bytes(b""), path.unlink, lose_the_journal), 1):
        harm()
        assert daemon.launch().process.wait(20) == 1
        assert daemon.log.count("is missing or empty") == count
        assert (daemon.state / "batches/uploads" / file_id).read_bytes() == b"{}"


def test_batches_keep_their_owner_across_a_release_that_knows_no_owners(make_daemon, upstream):
    up = upstream(by_prompt({"id-0": echo}, stay_silent))
    daemon = with_keys(make_daemon(key=KEY, servers={"up": up.server()}), "ada").start()
    ada = as_client(daemon, "ada")
    ended = submit(ada, requests(1))
    ended.wait()
    unfinished = submit(ada, requests(2))
    eventually(lambda: unfinished.done == 1)
    daemon.stop()
    edit_store(daemon, "UPDATE batches SET state = json_remove(state, '$.owner')")
    edit_store(daemon, "DELETE FROM file_owners WHERE id IN (SELECT id FROM files WHERE batch_id IS NOT NULL)")
    daemon.configure(clients={"ada": {"models": []}})
    daemon.start()
    assert [batch["id"] for batch in ada.http.get("/v1/batches").json()["data"]] == [unfinished.id, ended.id]
    assert ids_of(ended.outputs()) == ["id-0"]
    unfinished.wait()
    assert [line["error"]["code"] for line in unfinished.errors()] == ["forbidden"]


def test_batches_and_files_expire(start, upstream):
    up = upstream(by_prompt({"id-0": echo}, stay_silent))
    daemon = start(servers={"up": up.server()})
    batch = submit(daemon, requests(300))
    eventually(lambda: batch.done == 1)
    daemon.stop()
    edit_store(daemon, "UPDATE batches SET state = json_set(state, '$.expires_at', json_extract(state, '$.saved_at'))")
    daemon.start()
    assert batch.wait("expired")["request_counts"] == {"total": 300, "completed": 1, "failed": 299}
    assert ids_of(batch.outputs() + batch.errors()) == ids_of(requests(300))
    assert {(record["response"], record["error"]["code"]) for record in batch.errors()} == {(None, "batch_expired")}

    daemon.stop()
    edit_store(daemon, f"UPDATE files SET expires_at = {int(time.time())}; UPDATE batches SET ended_at = 1")
    (daemon.state / "batches/uploads/file-cut-short-by-a-kill").write_text("{")
    daemon.start()
    eventually(lambda: daemon.http.get(batch.path).status_code == 404)
    assert not list((daemon.state / "batches/uploads").iterdir())
    with closing(sqlite3.connect(daemon.state / "batches/store.sqlite")) as sql:
        assert sql.execute("SELECT count(*) FROM results").fetchone() == (0,)
