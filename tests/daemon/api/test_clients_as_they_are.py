"""Compressed bodies, browsers, slow readers, proxies and home-made certificates work as they come."""

import gzip
import json
import shlex
import shutil
import socket
import sys
import time
import zlib
from http.client import HTTPResponse
from pathlib import Path

import psutil
import pytest
from aiohttp import web

from tests.rig.authority import Authority
from tests.rig.daemon import CHAT_PATH, Daemon, chat_body, error_of, gpu, presets, served_by
from tests.rig.parts import llama_server
from tests.rig.proxy import Proxy
from tests.rig.upstream import Upstream, answer, begin_stream, chunk
from tests.rig.waiting import eventually, process_state

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MIB = 2**20
COMPRESSORS = {"gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstd.compress}
ORIGINS = ["moz-extension://*", "https://*.example.com"]


@pytest.fixture(scope="module")
def _shared(tmp_path_factory):
    upstream = Upstream()
    config = {"servers": {"up": upstream.server()}, "limits": {"body": "1MiB"}, "allow_origins": ORIGINS}
    with Daemon(tmp_path_factory.mktemp("shared"), **config) as daemon:
        yield daemon, upstream
    upstream.close()
    assert "Traceback" not in daemon.log, daemon.log


@pytest.fixture
def daemon(_shared):
    return _shared[0]


@pytest.fixture
def up(_shared):
    _shared[1].seen.clear()
    return _shared[1]


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path / "authority")


@pytest.fixture
def proxy():
    with Proxy() as proxy:
        yield proxy


def post_encoded(daemon, encoding, content):
    return daemon.http.post(CHAT_PATH, content=content, headers={"Content-Encoding": encoding})


def peak_memory_bytes(daemon):
    lines = Path(f"/proc/{daemon.process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM:"))


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_a_compressed_body_reaches_the_model_plain(daemon, up, encoding):
    prompt = "word " * 150_000
    content = COMPRESSORS[encoding](json.dumps(chat_body("up/m", prompt=prompt)).encode())
    assert served_by(post_encoded(daemon, encoding, content)) == "up/m"
    [seen] = up.seen
    assert seen.body == chat_body("m", prompt=prompt)
    assert "Content-Encoding" not in seen.headers


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_a_compression_bomb_is_refused_at_the_limit(daemon, up, encoding):
    bomb = COMPRESSORS[encoding](bytes(128 * MIB))
    before = peak_memory_bytes(daemon)
    assert error_of(post_encoded(daemon, encoding, bomb)) == (413, "body_too_large")
    assert not up.seen
    assert served_by(daemon.chat("up/m")) == "up/m"
    assert peak_memory_bytes(daemon) < before + 32 * MIB


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_a_body_that_is_not_what_its_encoding_says_is_refused_in_json(daemon, encoding):
    reply = post_encoded(daemon, encoding, b'{"model": "up/m"}')
    assert error_of(reply) == (400, "bad_request")
    assert reply.headers["Connection"] == "close"


def test_a_refusal_that_comes_before_the_whole_body_says_that_the_connection_will_close(daemon):
    with daemon.connect(f"POST {CHAT_PATH} HTTP/1.1\r\nContent-Length: {2 * MIB}", b"{") as connection:
        reply = HTTPResponse(connection)
        reply.begin()
        assert (reply.status, reply.getheader("Connection")) == (413, "close")


def test_a_refusal_of_a_body_that_was_read_leaves_the_connection_open(daemon):
    reply = daemon.chat("no-such-model")
    assert reply.is_client_error
    assert "Connection" not in reply.headers


def test_brotli_is_refused_in_json(daemon):
    reply = post_encoded(daemon, "br", b"\x8b\x00\x80{}\x03")
    assert error_of(reply) == (400, "bad_request")
    assert "gzip, deflate, zstd" in reply.text


@pytest.mark.parametrize("origin", ["moz-extension://0f1e-2d3c", "https://chat.example.com"])
def test_an_origin_that_matches_a_pattern_may_ask(daemon, origin):
    preflight = daemon.http.options(CHAT_PATH, headers={"Origin": origin})
    assert preflight.status_code == 204
    reply = daemon.chat("up/m", headers={"Origin": origin})
    assert served_by(reply) == "up/m"
    assert reply.headers["Access-Control-Allow-Origin"] == origin


@pytest.mark.parametrize(
    "origin", ["https://example.com", "http://chat.example.com", "https://a.example.com.test", "https://a-example.com"]
)
def test_an_origin_that_nearly_matches_is_refused(daemon, origin):
    reply = daemon.chat("up/m", headers={"Origin": origin})
    assert error_of(reply) == (403, "forbidden")
    assert "Access-Control-Allow-Origin" not in reply.headers


@pytest.mark.parametrize(("site", "status"), [("same-origin", 200), ("same-site", 403), ("cross-site", 403)])
def test_our_own_page_may_ask_through_a_proxy_that_changes_the_host(daemon, site, status):
    assert daemon.chat("up/m", headers={"Origin": "https://public.test", "Sec-Fetch-Site": site}).status_code == status


def test_a_doubled_v1_gets_its_own_hint(daemon):
    doubled = daemon.http.post("/v1/v1/messages", json=chat_body("up/m"))
    assert doubled.status_code == 404
    assert "leave that out of its base URL" in doubled.text
    assert "The base URL ends in /v1" in daemon.http.post("/api/chat").text


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_steady_slow_reader_gets_all(start, upstream, is_streamed):
    whole = chunk("a" * 4000) * 3000 + b"data: [DONE]\n\n"

    async def long_answer(request, seen):
        if not is_streamed:
            return web.Response(body=whole)
        response = await begin_stream(request)
        await response.write(whole)
        return response

    daemon = start(servers={"up": upstream(long_answer).server()}, limits={"client_timeout": "1s"})
    with daemon.unread_chat("up/m", stream=is_streamed) as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        reply = HTTPResponse(connection)
        reply.begin()
        received = b""
        for _ in range(125):  # in which time the kernel's buffer does not empty, so the daemon can write nothing
            received += reply.read(8192)
            time.sleep(0.02)
        assert received + reply.read() == whole


def test_a_server_is_reached_through_its_own_proxy(start, upstream, authority, proxy):
    secure = upstream(tls=authority.tls())
    daemon = start(servers={"up": secure.server(ca_file=str(authority.certificate), proxy=proxy.url)})
    assert served_by(daemon.chat("up/m")) == "up/m"
    assert proxy.tunnels == [secure.port]


def test_only_a_cloud_server_follows_the_environments_proxy(start, upstream, authority, proxy):
    cloud = upstream(tls=authority.tls())
    exempt = upstream(tls=authority.tls())
    private = upstream(tls=authority.tls())
    trust = {"ca_file": str(authority.certificate)}
    servers = {
        "cloud": cloud.server(private=False, **trust),
        "exempt": exempt.server(private=False, **trust),
        "private": private.server(**trust),
    }
    variables = {"HTTPS_PROXY": proxy.url, "NO_PROXY": f"127.0.0.1:{exempt.port}"}
    env = variables | {name.lower(): value for name, value in variables.items()}
    pools = {f"to-{name}": {"use": [f"{name}/m"], "allow_cloud": True} for name in servers}
    daemon = start(servers=servers, pools=pools, env=env)
    for name in servers:
        assert served_by(daemon.chat(f"to-{name}")) == f"{name}/m"
    assert proxy.tunnels == [cloud.port]


@pytest.mark.parametrize("is_reloaded", [False, True])
def test_a_replaced_ca_file_is_taken_up(start, upstream, authority, tmp_path, is_reloaded):
    async def answer_and_hang_up(request, seen):
        response = await answer(request, seen)
        response.force_close()
        return response

    tls = authority.tls()
    server = upstream(answer_and_hang_up, tls=tls).server(ca_file=str(authority.certificate))
    daemon = start(servers={"up": server})
    assert served_by(daemon.chat("up/m")) == "up/m"

    successor = Authority(tmp_path / "successor")
    successor.certify(tls)
    assert "certificate is not trusted" in daemon.chat("up/m").text
    shutil.copy(successor.certificate, authority.certificate)
    if is_reloaded:
        daemon.reload()
    assert served_by(daemon.chat("up/m")) == "up/m"


def test_a_reload_ends_the_trust_in_a_replaced_authority(start, upstream, authority, tmp_path):
    daemon = start(servers={"up": upstream(tls=authority.tls()).server(ca_file=str(authority.certificate))})
    assert served_by(daemon.chat("up/m")) == "up/m"
    shutil.copy(Authority(tmp_path / "successor").certificate, authority.certificate)
    daemon.reload()
    assert "certificate is not trusted" in daemon.chat("up/m").text


@pytest.mark.parametrize("hanging_flag", ["--help", "--list-devices", "--models-preset"])
def test_sigterm_ends_a_daemon_whose_start_hangs(make_daemon, tmp_path, hanging_flag):
    pid_file = tmp_path / "pid"
    program = tmp_path / "llama-server"
    hang = f"echo $$ > {shlex.quote(str(pid_file))}; exec sleep 100"
    program.write_text(f'#!/bin/sh\ncase "$*" in *{hanging_flag}*) {hang};; esac\nexec {llama_server()} "$@"\n')
    program.chmod(0o755)
    daemon = make_daemon(servers={"gpu": gpu(presets("a"))}, llama_server=str(program)).launch()
    hanging = psutil.Process(int(eventually(lambda: pid_file.exists() and pid_file.read_text())))

    daemon.process.terminate()
    assert daemon.process.wait(20) == 0
    eventually(lambda: process_state(hanging.pid) == "gone", 10)
    assert " is ready on " not in daemon.log


def test_sigterm_at_the_moment_that_a_tool_starts_ends_that_tool_too(make_daemon, tmp_path):
    pid_file = tmp_path / "pid"
    program = tmp_path / "llama-server"
    program.write_text(f"#!/bin/sh\necho $$ > {shlex.quote(str(pid_file))}; kill -TERM $PPID; exec sleep 100\n")
    program.chmod(0o755)
    daemon = make_daemon(servers={"gpu": gpu(presets("a"))}, llama_server=str(program)).launch()
    process = psutil.Process(daemon.process.pid)
    process.cpu_affinity(process.cpu_affinity()[:1])  # so that the tool runs before the daemon has taken note of it
    assert daemon.process.wait(20) == 0
    eventually(lambda: process_state(int(pid_file.read_text())) == "gone", 10)
