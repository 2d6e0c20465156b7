"""Watching changes nothing, costs a bounded amount, and holds nothing up."""

import json
import socket
import threading
import time
from contextlib import ExitStack

import httpx
import psutil
from aiohttp import web

from llamasup.api.dashboard import MAX_VIEWERS
from llamasup.history.history import KEPT_BATCH_LINES
from llamasup.protocol.headers import ERROR_HEADER
from tests.rig.batches import requests, submit
from tests.rig.daemon import cpu, error_of, gpu, presets, served_by
from tests.rig.ports import free_port
from tests.rig.program import program
from tests.rig.reports import Scraped, explain
from tests.rig.upstream import hold_until
from tests.rig.waiting import eventually, in_background, process_state, throughout


def picture(daemon):
    """The first that a viewer gets, by its parts."""
    with daemon.http.stream("GET", "/admin/live") as response:
        lines = filter(None, response.raise_for_status().iter_lines())
        parts = {}
        while "status" not in parts:
            name = next(lines).removeprefix("event: ")
            parts[name] = json.loads(next(lines).removeprefix("data: "))
        return parts


def test_polling_every_read_only_route_loads_wakes_and_holds_nothing(start, upstream):
    port = free_port()
    up = upstream()
    servers = {
        "gpu": gpu(presets("cold", "warm"), port=port, idle_unload="2s"),
        "cpu": cpu(presets("big")),
        "up": up.server(),
    }
    daemon = start(servers=servers, pools={"p": {"use": ["gpu/cold", "up/m"]}})
    names = ("p", "cold", "warm", "cpu/big")
    own = f"http://127.0.0.1:{port}"
    request_id = daemon.chat("up/m").headers["X-Request-Id"]
    batch = submit(daemon, requests(1))
    file_id = batch.wait()["output_file_id"]
    paths = [
        *("/", "/page/main.js", "/health", "/v1/health", "/metrics", "/models", "/v1/models", "/props"),
        *("/admin/status", "/admin/heartbeat", "/admin/probe", f"/admin/explain?name={request_id}"),
        *("/v1/batches", batch.path, f"{batch.path}/results"),
        *("/v1/files", f"/v1/files/{file_id}", f"/v1/files/{file_id}/content"),
        *(route + name for route in ("/v1/models/", "/props?model=") for name in names),
        *(f"/admin/{route}?name={name}" for route in ("explain", "probe") for name in (*names, "up/m")),
        *(own + path for path in ("/health", "/models", "/v1/models", "/props", "/props?model=cold")),
    ]

    def poll():
        for path in paths:
            assert daemon.http.get(path).status_code == 200, path
        return picture(daemon)

    assert not poll()["status"]["pause"]["paused"]
    assert (daemon.children(), daemon.loads()) == ([], 0)
    daemon.admin("load", model="warm").raise_for_status()
    eventually(lambda: poll() and not daemon.children())  # so none of it counted as use

    with daemon.stream("big"):
        daemon.admin("pause").raise_for_status()
        frozen = daemon.pid("cpu/big")
        throughout(lambda: poll() and process_state(frozen) == "stopped", 1)
    metric = Scraped(daemon)
    assert (daemon.loads(), len(up.seen), metric("paused", by="session")) == (2, 2, 0)
    assert metric("paused_seconds_total", server="gpu") > 0
    holds = eventually(lambda: [lane["spans"] for lane in picture(daemon)["timeline"] if lane["kind"] == "pause"])
    assert [span["state"] for span in holds[0]] == ["manual"]


def spans_of(daemon, subject):
    """Each span of a lane of the timeline, as its state and whether it has ended."""
    lanes = [lane for lane in picture(daemon)["timeline"] if lane["subject"] == subject]
    return [(span["state"], span["end"] is not None) for lane in lanes for span in lane["spans"]]


def events_of(daemon, subject):
    return [each["state"] for each in daemon.http.get("/admin/history").json()["events"] if each["subject"] == subject]


def test_the_spans_of_what_a_reload_takes_out_end(make_daemon):
    daemon = make_daemon(host="here", key="the-key", servers={"old": gpu(presets("a"), host="here")})
    here = {"here": daemon.url}
    daemon.configure(hosts=here | {"gone": f"http://127.0.0.1:{free_port()}"})
    daemon.start().admin("load", model="a").raise_for_status()
    eventually(lambda: events_of(daemon, "gone") == ["down"])

    daemon.reload(hosts=here, servers={"new": gpu(presets("a"), host="here")})
    eventually(lambda: spans_of(daemon, "old/a") == [("loading", True), ("loaded", True)])
    assert spans_of(daemon, "gone") == [("down", True)]
    assert (events_of(daemon, "old/a"), events_of(daemon, "gone")) == (["loaded", "unloaded"], ["down", "removed"])


def request_on_a_removed_host(make_daemon, upstream, peer, **config):
    """Returns a daemon, and the future of a request that it sent to the host `gone` before a reload took that out."""
    gone = upstream(peer)
    daemon = make_daemon(host="here", key="the-key", servers={"far": gpu(presets("a"), host="gone")}, **config)
    here = {"here": daemon.url}
    daemon.configure(hosts=here | {"gone": gone.url.removesuffix("/v1")})
    reply = in_background(daemon.start().chat, "far/a")
    eventually(lambda: any(seen.raw for seen in gone.seen))
    daemon.reload(hosts=here, servers={"up": upstream().server()})
    return daemon, reply


def test_a_request_that_outlasts_its_hosts_removal_records_nothing_of_that_host(make_daemon, upstream):
    async def say_it_is_stopping(request, seen):
        return web.json_response({"error": {"message": "no"}}, status=503, headers={ERROR_HEADER: "shutting_down"})

    async def peer(request, seen):
        if request.method == "GET":
            return web.json_response({"host": "gone", "version": "1", "config": "", "paused": None, "servers": {}})
        return await hold_until(stops, say_it_is_stopping)(request, seen)

    stops = threading.Event()
    daemon, reply = request_on_a_removed_host(make_daemon, upstream, peer)
    stops.set()
    assert reply.result().is_error
    assert events_of(daemon, "gone")[-1] == "removed"


def test_a_request_ends_if_its_removed_host_then_falls_silent(make_daemon, upstream):
    async def peer(request, seen):
        if request.method == "GET" and not is_silent.is_set():
            return web.json_response({"host": "gone", "version": "1", "config": "", "paused": None, "servers": {}})
        return await hold_until(threading.Event())(request, seen)

    is_silent = threading.Event()
    daemon, reply = request_on_a_removed_host(make_daemon, upstream, peer, failover={"heartbeat": "300ms"})
    is_silent.set()
    assert reply.result(30).is_error
    assert events_of(daemon, "gone")[-1] == "removed"


def test_a_replaced_server_does_not_end_the_span_of_its_successor(start):
    daemon = start(servers={"x": cpu(presets("m"))})
    with daemon.stream("m"):
        daemon.reload(servers={"x": program()})
        daemon.admin("load", model="x/m").raise_for_status()
    eventually(lambda: "x/m: unloaded" in daemon.log)
    drawn_after = time.time()
    eventually(lambda: picture(daemon)["status"]["now"] > drawn_after)
    assert spans_of(daemon, "x/m")[-1] == ("loaded", False)


def test_a_batch_does_not_push_requests_out_of_the_history(start, upstream):
    up = upstream()
    daemon = start(servers={"up": up.server()})
    mine = daemon.chat("up/m", prompt="my secret prompt").headers["X-Request-Id"]
    batch = submit(daemon, requests(KEPT_BATCH_LINES + 50))
    batch.wait()
    first, last = (httpx.Headers(seen.headers)["X-Request-Id"] for seen in (up.seen[1], up.seen[-1]))
    assert [explain(daemon, line)["client"] for line in (first, last)] == [batch.id] * 2  # the first is only on disk
    assert explain(daemon, mine)["outcome"] == "ok"
    shown = picture(daemon)
    assert [request["id"] for request in shown["requests"]] == [mine]
    assert "secret" not in str(shown)
    daemon.stop()
    assert [request["id"] for request in picture(daemon.start())["requests"]] == [mine]


def test_viewers_are_limited_and_those_that_never_read_hold_up_nothing(start, upstream):
    """Long names make each picture larger than a socket holds, so the daemon's writes do block."""
    pool = {"use": [[f"up/{number}{'x' * 20_000}" for number in range(20)]]}
    daemon = start(servers={"up": upstream().server()}, pools=dict.fromkeys("abcdefgh", pool), drain_timeout="10m")
    assert len(str(picture(daemon))) > 6_000_000
    eventually(lambda: not any(each.raddr for each in psutil.Process(daemon.process.pid).net_connections()))

    def stalled_viewer():
        connection = daemon.connect("GET /admin/live HTTP/1.1")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        assert connection.recv(12) == b"HTTP/1.1 200"
        return connection

    def is_admitted():
        with daemon.http.stream("GET", "/admin/live") as response:
            return response.status_code == 200

    with ExitStack() as stack:
        viewers = [stack.enter_context(stalled_viewer()) for _ in range(MAX_VIEWERS)]
        assert error_of(daemon.http.get("/admin/live")) == (503, "queue_full")
        throughout(lambda: served_by(daemon.chat("up/m")) == "up/m", 2)
        viewers[0].close()
        eventually(is_admitted)
        assert daemon.stop() == 0


def test_the_page_is_locked_down_and_needs_a_key(start):
    daemon = start(key="the-key")
    policy = daemon.http.get("/").headers["Content-Security-Policy"]
    assert {"default-src 'none'", "script-src 'self'", "frame-ancestors 'none'"} <= set(policy.split("; "))
    assert "unsafe" not in policy
    for path in ("/", "/page/main.js", "/admin/live", "/admin/explain?name=p", "/metrics"):
        assert daemon.http.get(path, headers={"Authorization": "Bearer wrong"}).status_code == 401
    for path in ("/page/none.js", "/page/..%2Fdashboard.py"):
        assert error_of(daemon.http.get(path)) == (404, "not_found")
