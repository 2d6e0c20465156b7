"""What a batch does when its upstream, its disk or its neighbours get in the way."""

import asyncio
import resource
import threading

import psutil
import pytest
from aiohttp import web

from llamasup.batch.budget import BUDGET_BYTES
from llamasup.batch.ledger import MAX_UNFINISHED
from tests.rig.batches import by_prompt, create, echo, ids_of, jsonl, prompt_in, request, requests, submit, upload
from tests.rig.daemon import error_of
from tests.rig.rights import KEY, as_client, with_keys
from tests.rig.upstream import answer, hold_until, refuse, stay_silent
from tests.rig.waiting import eventually, throughout


class Fragile:
    """An upstream where one prompt breaks every call in flight."""

    def __init__(self):
        self.crashes = 0

    async def __call__(self, request, seen):
        before = self.crashes
        await asyncio.sleep(0.01)
        self.crashes += "poison" in seen.raw.decode()
        if self.crashes > before:
            request.transport.abort()
        return await answer(request, seen)


def test_a_line_that_breaks_the_model_fails_alone_among_several_batches(daemon, up):
    up.behaviour = Fragile()
    lines = requests(30)
    other = submit(daemon, requests(150))
    batch = submit(daemon, [*lines[:5], request("poison"), *lines[5:]])
    batch.wait()
    assert ids_of(batch.outputs()) == ids_of(lines)
    assert [(e["custom_id"], e["error"]["code"]) for e in batch.errors()] == [("poison", "upstream_failed")]
    assert other.wait()["request_counts"] == {"total": 150, "completed": 150, "failed": 0}


def test_a_line_that_always_gets_a_500_or_no_json_fails_with_the_cause(daemon, up):
    async def page(request, seen):
        return web.Response(text="<html>")

    up.behaviour = by_prompt({"id-0": refuse(500, "bad template"), "id-1": page})
    batch = submit(daemon, requests(3))
    batch.wait()
    first, second = batch.errors()
    assert first["response"]["body"] == {"error": {"message": "bad template"}}
    assert "not JSON" in second["error"]["message"]


@pytest.mark.parametrize("status", [500, 503])
def test_an_outage_fails_no_line(daemon, up, status):
    up.behaviour = refuse(status)
    batch = submit(daemon, requests(20))
    assert str(status) in batch.wait_for_reason("upstream_failed")["reason"]
    calls = len(up.seen)
    eventually(lambda: len(up.seen) > calls)
    up.behaviour = echo
    assert batch.wait()["request_counts"] == {"total": 20, "completed": 20, "failed": 0}
    assert len(up.seen) < 40


def test_a_fallback_that_lacks_the_route_fails_no_line_while_the_usual_target_is_out(start, upstream):
    async def not_found(request, seen):
        return web.json_response({"detail": "Not Found"}, status=404)

    servers = {"usual": upstream(echo).server(), "other": upstream(not_found).server()}
    daemon = start(servers=servers, pools={"p": {"use": ["usual/m", "other/m"]}, "never": {"use": "other/m"}})
    assert daemon.cli("maintenance", "usual").returncode == 0
    batch = submit(daemon, requests(20, "p"))
    assert submit(daemon, requests(2, "never")).wait()["request_counts"]["failed"] == 2
    assert "maintenance" in batch.wait_for_reason("no_target")["reason"]
    assert daemon.cli("maintenance", "usual", "--undo").returncode == 0
    assert batch.wait()["request_counts"] == {"total": 20, "completed": 20, "failed": 0}


def test_a_small_batch_does_not_wait_for_a_huge_one(daemon, up):
    async def slowly(request, seen):
        await asyncio.sleep(0.005)
        return await echo(request, seen)

    up.behaviour = slowly
    huge = submit(daemon, requests(20_000))
    eventually(lambda: huge.done)
    submit(daemon, requests(10)).wait()
    assert (huge.get()["status"], up.most_in_flight) == ("in_progress", 4)


@pytest.mark.slow
def test_large_lines_keep_to_the_budget_and_do_not_block_small_ones(start, upstream):
    stuck = upstream(hold_until(go := threading.Event()))
    free = upstream()
    daemon = start(servers={"stuck": stuck.server(), "up": free.server()})
    large = submit(daemon, requests(6, "stuck/m", prompt="x" * (BUDGET_BYTES // 6 - 1000)))
    eventually(lambda: stuck.in_flight == 3)
    submit(daemon, requests(5)).wait()
    assert stuck.most_in_flight == 3
    go.set()
    assert large.wait()["request_counts"]["completed"] == 6


def test_a_manual_pause_starts_no_line_and_moves_the_expiry(daemon, up):
    daemon.admin("pause")
    batch = submit(daemon, requests(5))
    assert batch.wait_for_reason("paused_by_hand")["paused"]
    eventually(lambda: (now := batch.get())["expires_at"] > now["created_at"] + 86400)
    assert not up.seen
    daemon.admin("resume")
    ended = batch.wait()
    assert ended["expires_at"] > ended["created_at"] + 86400


@pytest.mark.slow
def test_the_most_batches_all_end_through_a_short_queue(start, upstream):
    up = upstream()
    daemon = start(servers={"up": up.server(parallel=32)}, limits={"queue": 200})
    daemon.admin("pause")
    file_id = upload(daemon, jsonl(requests(2))).json()["id"]
    assert {create(daemon, file_id).status_code for _ in range(MAX_UNFINISHED)} == {200}
    assert error_of(create(daemon, file_id)) == (503, "queue_full")
    daemon.admin("resume")
    eventually(lambda: all(batch["ended_at"] for batch in daemon.status()["batches"]))
    assert len(up.seen) == 2 * MAX_UNFINISHED


@pytest.mark.parametrize("rights", [{}, {"models": ["work"]}])
def test_a_model_that_leaves_the_config_holds_its_batch(make_daemon, upstream, rights):
    up = upstream(hold_until(go := threading.Event()))
    pools = {"work": {"use": ["up/m"]}}
    daemon = make_daemon(key=KEY, servers={"up": up.server()}, pools=pools, clients={"crawler": rights})
    batch = submit(as_client(with_keys(daemon, "crawler").start(), "crawler"), requests(30, "work"))
    eventually(lambda: up.in_flight)
    daemon.reload(pools={})
    go.set()
    batch.wait_for_reason("model_not_found")
    daemon.reload(pools=pools)
    assert batch.wait()["request_counts"]["completed"] == 30


def test_a_full_store_refuses_uploads_and_pauses_batches_until_there_is_room(start, upstream):
    up = upstream(echo)
    daemon = start(servers={"up": up.server()}, limits={"batch_store": "100KiB"})
    ballast = upload(daemon, b"x" * 70_000).json()["id"]
    assert error_of(upload(daemon, b"x" * 40_000)) == (507, "store_full")
    batch = submit(daemon, requests(100))
    assert "limits.batch_store" in batch.wait_for_reason("store_full")["reason"]
    daemon.http.delete(f"/v1/files/{ballast}").raise_for_status()
    batch.wait()
    assert ids_of(batch.outputs()) == ids_of(requests(100))
    assert len(up.seen) == 100


def test_a_disk_that_takes_no_more_pauses_the_batch_and_loses_nothing(start, upstream):
    up = upstream(hold_until(go := threading.Event(), echo))
    daemon = start(servers={"up": up.server()})
    batch = submit(daemon, requests(100))
    process = psutil.Process(daemon.process.pid)
    eventually(lambda: up.in_flight)
    before = process.rlimit(resource.RLIMIT_FSIZE)
    process.rlimit(resource.RLIMIT_FSIZE, (20_000, before[1]))
    go.set()
    assert str(daemon.state) in eventually(lambda: (now := batch.summary)["paused"] and now["reason"])
    assert error_of(upload(daemon, b"x" * 30_000)) == (507, "store_full")
    throughout(lambda: len(up.seen) < 10, 1.1)
    process.rlimit(resource.RLIMIT_FSIZE, before)
    batch.wait()
    assert ids_of(batch.outputs()) == ids_of(requests(100))
    assert sorted(map(prompt_in, up.seen)) == sorted(ids_of(requests(100)))


def test_a_lost_input_fails_the_batch_and_keeps_its_answers(daemon, up):
    up.behaviour = by_prompt({"id-0": echo, "id-1": hold_until(go := threading.Event(), echo)}, stay_silent)
    batch = submit(daemon, requests(50))
    eventually(lambda: batch.done == 1 and up.in_flight == 4 and daemon.status()["waiting"])
    (daemon.state / "batches/uploads" / batch.get()["input_file_id"]).unlink()
    go.set()
    assert batch.wait("failed")["errors"]["data"][0]["code"] == "input_lost"
    assert ids_of(batch.outputs()) == ["id-0", "id-1"]
