"""The daemon behind a real nginx, whose only setting for it is `proxy_pass`."""

import os
import shutil
import socket
import subprocess
import threading

import httpx
import pytest

from tests.rig.daemon import CHAT_PATH, chat_body
from tests.rig.ports import free_port
from tests.rig.upstream import answer, begin_stream, chunk, cut_stream, hold_until, refuse
from tests.rig.waiting import eventually

CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    server {{
        listen 127.0.0.1:{port};
        location / {{ proxy_pass {daemon}; }}
    }}
}}
"""


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def up(upstream):
    return upstream()


@pytest.fixture
def release():
    return threading.Event()


@pytest.fixture
def daemon(start, up):
    return start(servers={"up": up.server()})


@pytest.fixture
def nginx(daemon, tmp_path):
    """Yields a client of an nginx in front of the daemon."""
    program = shutil.which("nginx", path=os.pathsep.join([os.environ["PATH"], "/usr/sbin"]))
    if not program:
        pytest.skip("needs nginx, from nginx-light")
    port = free_port()
    (tmp_path / "nginx.conf").write_text(CONFIG.format(port=port, daemon=daemon.url))
    with subprocess.Popen([program, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            eventually(lambda: is_listening(port))
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=20, trust_env=False) as client:
                yield client
        finally:
            process.kill()


def ask(nginx, **fields):
    return nginx.stream("POST", CHAT_PATH, json=chat_body("up/m", **fields))


def test_an_event_arrives_before_its_stream_has_ended(nginx, up, release):
    async def pause_after_one_event(request, seen):
        response = await begin_stream(request)
        await response.write(chunk("first"))
        await hold_until(release, then=lambda *_: response.write(b"data: [DONE]\n\n"))(request, seen)
        return response

    up.behaviour = pause_after_one_event
    with ask(nginx, stream=True) as reply:
        lines = filter(None, reply.iter_lines())
        assert "first" in next(lines)
        release.set()
        assert list(lines) == ["data: [DONE]"]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_keep_alive_arrives_while_the_model_is_silent(nginx, daemon, up, release, is_streamed):
    daemon.reload(keep_alive="50ms")
    up.behaviour = hold_until(release, then=answer)
    with ask(nginx, stream=is_streamed) as reply:
        pieces = reply.iter_bytes()
        assert next(pieces).startswith(b":" if is_streamed else b" ")
        release.set()
        assert b"fine" in b"".join(pieces)


def test_a_plain_answer_that_fails_after_a_keep_alive_is_cut(nginx, daemon, up, release):
    daemon.reload(keep_alive="50ms")
    up.behaviour = hold_until(release, then=refuse(500))
    with ask(nginx) as reply:
        assert reply.status_code == 200
        release.set()
        with pytest.raises(httpx.RemoteProtocolError):
            reply.read()


def test_a_cut_stream_ends_with_an_error(nginx, up):
    up.behaviour = cut_stream
    with ask(nginx, stream=True) as reply:
        assert b"upstream_failed" in reply.read()
