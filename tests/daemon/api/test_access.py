"""Keys, browsers, and clients that hold a connection and do nothing with it."""

import socket
import stat
import subprocess
import time
from contextlib import ExitStack, suppress

import httpx
from aiohttp import web

from llamasup.config.routes import CANONICAL_PATHS
from tests.rig.daemon import CHAT_PATH, LLAMASUP, error_of, gpu, presets, run_cli, served_by
from tests.rig.ports import free_port
from tests.rig.upstream import begin_stream, chunk
from tests.rig.waiting import eventually

READ_ONLY = [
    "/",
    "/v1/models",
    "/models",
    "/props",
    "/metrics",
    "/admin/status",
    "/v1/files",
    "/v1/batches",
    "/nothing",
    "/no%0Athing/at/all",
]


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def is_closed(connection):
    with suppress(ConnectionResetError):
        while connection.recv(65536):
            pass
    return True


def test_every_route_on_every_port_needs_a_key_except_health(start):
    port = free_port()
    daemon = start(servers={"gpu": gpu(presets("a"), port=port)}, key="sk-right")
    for url in (daemon.url, f"http://127.0.0.1:{port}"):
        with httpx.Client(base_url=url, trust_env=False) as stranger:
            for headers in ({}, bearer("sk-wrong"), bearer("sk-righ"), {"x-api-key": b"\xff"}):
                statuses = {stranger.get(path, headers=headers).status_code for path in READ_ONLY}
                statuses |= {
                    stranger.post(path, headers=headers).status_code for path in (*CANONICAL_PATHS, "/models/load")
                }
                assert statuses == {401}
            assert stranger.get("/health").status_code == 200
            for way in (
                {"headers": bearer("sk-right")},
                {"headers": {"x-api-key": "sk-right"}},
                {"auth": ("", "sk-right")},
            ):
                assert stranger.get("/v1/models", **way).status_code == 200
    with daemon.connect("GET / HTTP/1.1\r\nAuthorization: Bearer sk-right\0") as connection:
        assert is_closed(connection)
    assert "sk-" not in daemon.log


def test_keys_change_with_a_reload_that_needs_neither_the_old_nor_the_new(start):
    daemon = start(key="old")
    (daemon.folder / "keys").write_text("new\n")
    assert daemon.cli("reload").returncode == 0
    assert [daemon.http.get("/v1/models", headers=bearer(key)).status_code for key in ("old", "new")] == [401, 200]
    assert "LLAMASUP_API_KEY" in run_cli("status", "--url", daemon.url).stderr
    assert run_cli("status", "--url", daemon.url, env={"LLAMASUP_API_KEY": "new"}).returncode == 0


def test_this_machines_key_is_not_sent_to_another_url(start, upstream):
    other = upstream()
    start(key="ours").cli("reload", "--url", other.url)
    assert [seen.key for seen in other.seen] == [""]


def test_admin_actions_can_need_a_key_of_their_own(make_daemon):
    port = free_port()
    daemon = make_daemon(servers={"gpu": gpu(presets("a"), port=port)}, key="user", admin_keys_file="admins")
    (daemon.folder / "admins").write_text("boss\n")
    assert served_by(daemon.start().chat("a")) == "gpu/a"
    assert daemon.status()["host"]
    for url in ("/admin/unload", "/admin/load", f"http://127.0.0.1:{port}/models/unload"):
        assert error_of(daemon.http.post(url, json={"model": "a"})) == (403, "forbidden")
        assert daemon.http.post(url, json={"model": "a"}, headers=bearer("boss")).status_code == 200


def test_a_web_page_cannot_drive_a_keyless_daemon(start):
    daemon = start(allow_origins=["https://chat.example"], allow_hosts=["llm.lan"])

    def ask(method="POST", **headers):
        return daemon.http.request(method, "/admin/resume", headers=headers)

    for origin in ("https://evil.example", "null", "http://127.0.0.1:1"):
        assert error_of(refused := ask(Origin=origin)) == (403, "forbidden")
        assert "Access-Control-Allow-Origin" not in refused.headers
    rebound = {"Host": f"evil.example:{daemon.port}", "Origin": f"http://evil.example:{daemon.port}"}
    assert error_of(ask(**rebound)) == error_of(ask(Host="evil.example")) == (403, "forbidden")
    assert {ask(Origin=daemon.url).status_code, ask(Host="llm.lan").status_code, ask(Host="[::1]:9").status_code} == {
        200
    }
    for method in ("OPTIONS", "POST"):
        allowed = ask(method, Origin="https://chat.example").raise_for_status()
        assert allowed.headers["Access-Control-Allow-Origin"] == "https://chat.example"


def test_the_state_is_private(start):
    daemon = start(servers={"gpu": gpu(presets("a"))})
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (daemon.state, daemon.state / "contact.json")} == {0}


def test_idle_and_slow_connections_starve_nobody_and_are_ended(start, upstream):
    daemon = start(servers={"up": upstream().server()}, limits={"client_timeout": "1s"})
    with ExitStack() as stack:
        idle = [stack.enter_context(daemon.connect()) for _ in range(1000)]
        idle[0].sendall(b"GET /health HTTP/1.1\r\nX-Slow: ")
        slow = stack.enter_context(daemon.connect(f"POST {CHAT_PATH} HTTP/1.1\r\nContent-Length: 100", b"{"))
        assert served_by(daemon.chat("up/m")) == "up/m"
        assert slow.recv(4096).startswith(b"HTTP/1.1 408")
        assert all(map(is_closed, idle))


def test_more_idle_connections_than_file_descriptors_starve_nobody(start):
    daemon = start(wrapper=["prlimit", "--nofile=400"])
    with ExitStack() as stack:
        for number in range(1000):
            stack.enter_context(daemon.connect())
            if number % 100 == 0:
                assert httpx.get(f"{daemon.url}/health", trust_env=False, timeout=30).status_code == 200


def test_a_client_that_stops_reading_is_cut_off_and_frees_its_upstream(start, upstream):
    async def flood(request, seen):
        response = await begin_stream(request)
        for _ in range(2000):
            await response.write(chunk("x" * 65536))
        return response

    up = upstream(flood)
    daemon = start(servers={"up": up.server()}, limits={"client_timeout": "500ms"})
    with daemon.unread_chat("up/m", stream=True):
        eventually(lambda: up.seen and not up.in_flight)
        assert daemon.status()["running"] == 0


def test_a_slow_client_that_keeps_reading_gets_all_of_a_large_answer(start, upstream):
    async def large(request, seen):
        return web.Response(body=bytes(size))

    size = 30_000_000
    received = 0
    daemon = start(servers={"up": upstream(large).server()}, limits={"client_timeout": "1s"})
    with daemon.http.stream("POST", CHAT_PATH, json={"model": "up/m"}) as reply:
        for piece in reply.iter_bytes(size // 100):
            received += len(piece)
            time.sleep(0.03)
    assert received == size


def test_a_socket_from_systemd_must_be_as_open_as_the_config_says(make_daemon):
    daemon = make_daemon(allow_anonymous=True)
    daemon.configure(listen=f"0.0.0.0:{daemon.port}")
    with socket.create_server(("127.0.0.1", daemon.port)) as given:
        hand_over = ["sh", "-c", 'LISTEN_FDS=1 LISTEN_PID=$$ exec "$@" 3<&0', "sh"]
        command = [*hand_over, *LLAMASUP, "serve", "--config", daemon.config_file]
        result = subprocess.run(command, stdin=given, capture_output=True, text=True, timeout=60)
    assert f"llamasup.socket listens on 127.0.0.1:{daemon.port}, not on 0.0.0.0" in result.stderr
