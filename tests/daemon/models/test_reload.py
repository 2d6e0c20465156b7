import re
import socket
import threading

import httpx
import pytest

from llamasup.policy.liveness import STOPPED_SECONDS
from tests.rig.daemon import cpu, error_of, gpu, is_whole, presets, served_by
from tests.rig.fleet import started_hosts
from tests.rig.hub import put_in_cache
from tests.rig.parts import TINY
from tests.rig.ports import free_port
from tests.rig.waiting import eventually, in_background


@pytest.mark.slow
def test_twenty_reloads_good_and_bad_lose_no_request_and_keep_an_unchanged_model(start):
    daemon = start(servers={"gpu": gpu(presets("a", "b")), "cpu": cpu(presets("big"))}, pause={"linger": "0s"})
    daemon.chat("big")
    big = daemon.pid("cpu/big")
    done = threading.Event()

    def stream_until_done(model):
        replies = []
        while not done.is_set():
            replies.append(daemon.chat(model, 100, stream=True))
        return replies

    clients = [in_background(stream_until_done, model) for model in "aab"]
    for number in range(20):
        edit = [{"seed": number}, {"top_p": 1}, {"seed": number}, {"model": "gone.gguf"}][number % 4]
        daemon.configure(servers={"gpu": gpu(presets("b", a=edit)), "cpu": cpu(presets("big", f"new{number}"))})
        assert daemon.admin("reload").json()["applied"] == (number % 2 == 0)
    done.set()
    replies = [reply for client in clients for reply in client.result()]
    assert len(replies) > 3
    assert [reply.text[-300:] for reply in replies if not is_whole(reply)] == []
    assert daemon.pid("cpu/big") == big
    assert served_by(daemon.chat("big")) == "cpu/big"
    eventually(lambda: len(daemon.routers()) <= 4)


@pytest.mark.slow
def test_a_changed_preset_is_in_force_when_reload_returns(start):
    daemon = start(servers={"gpu": gpu(presets("a", "old"))})
    with daemon.stream("a", 1500) as lines:
        daemon.configure(servers={"gpu": gpu(presets("new", a={"c": 512}))})
        assert daemon.cli("reload").returncode == 0
        after = in_background(daemon.chat, "a", prompt="word " * 600)
        assert list(lines)[-1] == "data: [DONE]"
    assert after.result().json()["error"]["n_ctx"] == 512
    assert served_by(daemon.chat("new")) == "gpu/new"
    assert error_of(daemon.chat("old")) == (404, "model_not_found")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"servers": {"gpu": gpu(presets("new", a={"top_p": 1}))}}, "gpu.ini:13: error: top_p"),
        ({"pools": {"p": {"use": ["gpu/nwe"]}}}, "has no preset 'nwe'. Did you mean 'new'?"),
        ({"servers": {"gpu": gpu("\n")}}, "has no model left"),
        ({"servers": {"gpu": gpu(presets("a", "new"), vram_reserve="100TiB")}}, "[a] serves now, and would stop"),
        ({"servers": {"gpu": gpu(presets("a", "new"), require_gpu=True)}}, "would be down"),
        ({"servers": {"gpu": gpu(presets("a", "new"), args=["--chat-template-kwargs", '{"a": "C#"}'])}}, "'#'"),
        ({"lisen": 1}, "unknown setting"),
        ({"listen": "127.0.0.1:9"}, "takes a restart. Stop `llamasup serve` and start it again"),
    ],
)
def test_a_bad_edit_changes_nothing(start, change, words):
    daemon = start(servers={"gpu": gpu(presets("a"))})
    daemon.chat("a")
    pid = daemon.pid("gpu/a")
    daemon.configure(**{"servers": {"gpu": gpu(presets("a", "new"))}} | change)
    result = daemon.cli("reload", "--url", daemon.url)
    assert result.returncode == 1
    assert words in result.stdout + result.stderr
    daemon.hang_up()
    eventually(lambda: "nothing changed" in daemon.log)
    assert error_of(daemon.chat("new")) == (404, "model_not_found")
    assert (served_by(daemon.chat("a")), daemon.pid("gpu/a")) == ("gpu/a", pid)


@pytest.mark.slow
def test_a_removed_server_is_thawed_to_finish_and_its_waiters_are_told(start):
    daemon = start(servers={"cpu": cpu(presets("big"))})
    with daemon.stream("big", 1500) as lines:
        daemon.admin("pause")
        waiter = in_background(daemon.chat, "big")
        daemon.wait_for_queue(1)
        daemon.reload(servers={})
        assert error_of(waiter.result()) == (404, "model_not_found")
        assert list(lines)[-1] == "data: [DONE]"
    eventually(lambda: not daemon.processes())


def test_servers_and_ports_come_and_go(start):
    first = free_port()
    second = free_port()
    daemon = start(servers={"one": gpu(presets("a"), port=first)})
    daemon.configure(servers={"two": gpu(presets("b"), port=second)})
    with socket.create_server(("127.0.0.1", second)):
        assert "is in use" in daemon.admin("reload").text
    with daemon.stream("a", 1500) as lines:
        daemon.hang_up()
        eventually(lambda: "llamasup.yaml: reloaded" in daemon.log)
        assert list(lines)[-1] == "data: [DONE]"
    assert served_by(daemon.chat("b", url=f"http://127.0.0.1:{second}")) == "two/b"
    with pytest.raises(httpx.ConnectError):
        daemon.http.get(f"http://127.0.0.1:{first}/health")
    eventually(lambda: len(daemon.routers()) == len(daemon.children()) == 1)


def test_open_connections_follow_their_port_to_another_server(start):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    daemon = start(servers={"gpu": gpu(presets("a"), port=port)})
    with daemon.http.stream("GET", f"{url}/models/sse", timeout=10) as events:
        before = daemon.chat("a", url=url)
        daemon.reload(servers={"mi25": gpu(presets("a"), port=port)})
        after = daemon.chat("a", url=url)
        assert (served_by(before), served_by(after)) == ("gpu/a", "mi25/a")
        assert before.extensions["network_stream"] is after.extensions["network_stream"]
        with pytest.raises((httpx.RemoteProtocolError, httpx.ReadError)):
            events.read()


def test_a_load_starts_again_for_its_waiters_if_its_preset_changes(start, load_gate):
    daemon = start(servers={"gpu": gpu(presets(a={"c": 256, **load_gate().options}))})
    reply = in_background(daemon.chat, "a", prompt="word " * 300)
    eventually(daemon.children)
    daemon.reload(servers={"gpu": gpu(presets(a={"c": 2048}))})
    assert served_by(reply.result(30)) == "gpu/a"


def test_new_timeouts_apply_to_a_load_that_has_begun_and_to_a_loaded_model(start, load_gate):
    models = presets("a", slow=load_gate().options)
    daemon = start(servers={"gpu": gpu(models)})
    daemon.chat("a")
    [child] = daemon.children()
    daemon.reload(servers={"gpu": gpu(models, stall_timeout="1s")})
    child.suspend()
    assert served_by(daemon.chat("a")) == "gpu/a"
    assert float(re.search(r"made no progress for ([\d.]+)s", daemon.log)[1]) < STOPPED_SECONDS

    reply = in_background(daemon.chat, "slow")
    eventually(lambda: daemon.model("gpu/slow").get("pid"))
    daemon.reload(servers={"gpu": gpu(models, load_timeout="200ms")})
    assert error_of(reply.result(30)) == (502, "load_failed")


def test_a_refused_reload_keeps_the_links_of_a_server_that_it_would_have_renamed(make_daemon):
    daemon = make_daemon(servers={"gpu": gpu(presets(a={"hf": "org/m:Q8_0"}), hf_cache="hf")})
    put_in_cache(daemon.folder / "hub", "org/m", {"m-Q8_0.gguf": TINY, "m-Q4_0.gguf": TINY})
    daemon.start()
    renamed = gpu(presets(a={"hf": "org/m:Q4_0"}), hf_cache="hf")
    broken = cpu(presets(b={"hf": "org/m:Q8_0"}), hf_cache="llamasup.yaml/no-folder")
    daemon.configure(servers={"card": renamed, "cpu": broken})
    assert "cannot keep links" in daemon.cli("reload").stdout
    assert served_by(daemon.chat("a")) == "gpu/a"

    daemon.reload(servers={"card": renamed})
    assert [link.name for link in (daemon.folder / "hf").rglob("*.gguf")] == ["m-Q4_0.gguf"]


def test_waiting_requests_follow_a_model_that_is_renamed_and_keeps_its_name_as_an_alias(start):
    daemon = start(servers={"cpu": cpu(presets("old"))}, pools={"pool": {"use": ["cpu/old"]}})
    daemon.admin("pause")
    waiters = [in_background(daemon.chat, name) for name in ("old", "cpu/old", "pool")]
    daemon.wait_for_queue(3)
    daemon.reload(servers={"cpu": cpu(presets(new={"alias": "old"}))})
    daemon.admin("resume")
    assert [served_by(waiter.result(30)) for waiter in waiters] == ["cpu/new", "cpu/new", "cpu/old"]


def test_waiting_requests_follow_their_server_to_another_host(make_daemon):
    def on(host):
        return {"xeon": cpu(presets("big"), host=host)}

    beast, athena = started_hosts(make_daemon, servers=on("beast"), pools={"pool": {"use": ["xeon/big"]}})
    beast.admin("pause")
    waiters = [in_background(daemon.chat, "pool") for daemon in (beast, athena)]
    beast.wait_for_queue(2)
    athena.reload(servers=on("athena"))
    beast.reload(servers=on("athena"))
    assert [served_by(waiter.result(30)) for waiter in waiters] == ["xeon/big", "xeon/big"]


def test_a_removed_model_is_shown_until_it_has_finished_its_answers(start):
    daemon = start(servers={"gpu": gpu(presets("a", "b"))})
    with daemon.stream("a"):
        daemon.reload(servers={"gpu": gpu(presets("b"))})
        removed = daemon.model("gpu/a")
        assert (removed["state"], removed["running"], removed["draining"]) == ("loaded", 1, "a reload took it out")
        assert "a reload took it out" in daemon.cli("status").stdout
    eventually(lambda: [model["name"] for model in daemon.server("gpu")["models"]] == ["b"])


@pytest.mark.parametrize("new_servers", [{}, {"one": cpu(presets("a"))}], ids=["removed", "replaced"])
def test_status_names_the_model_of_a_server_that_is_gone_until_it_has_finished_its_answers(start, new_servers):
    other = {"other": cpu(presets("b"))}
    daemon = start(servers=other | {"one": gpu(presets("a"))})
    with daemon.stream("a"):
        daemon.reload(servers=other | new_servers)
        assert daemon.status()["winding_down"] == ["one/a"]
        assert "one/a stays in memory" in daemon.cli("status").stdout
    eventually(lambda: not daemon.status()["winding_down"])
    assert not daemon.children()


@pytest.mark.parametrize(
    ("server", "name"), [("one", "a"), ("one", "one/a"), ("two", "one/a"), ("two", "one"), ("two", None)]
)
def test_an_unload_waits_for_a_model_that_a_reload_has_taken_out(start, server, name):
    daemon = start(servers={"one": gpu(presets("a", "b"))})
    with daemon.stream("a"):
        daemon.reload(servers={server: gpu(presets("b"))})
        unload = in_background(daemon.admin, "unload", model=name)
        eventually(lambda: daemon.status()["actions"] or unload.done())
        assert not unload.done()
    assert unload.result(30).json() == {"unloaded": ["one/a"]}
    assert not daemon.children()


def test_a_model_stays_out_for_maintenance_when_its_name_becomes_an_alias(start):
    daemon = start(servers={"gpu": gpu(presets("old"))})
    daemon.admin("maintenance", target="gpu/old", on=True).raise_for_status()
    daemon.reload(servers={"gpu": gpu(presets(new={"alias": "old"}), keep_loaded=["new"])})
    daemon.stop()
    daemon.start()
    assert [error_of(daemon.chat(name)) for name in ("old", "new")] == [(503, "no_target")] * 2
    assert "loading" not in daemon.log
    assert daemon.admin("maintenance", target="gpu/new", on=True).json() == {"maintenance": ["gpu/old"]}
    assert daemon.admin("maintenance", target="gpu/new", on=False).json() == {"maintenance": []}
    assert served_by(daemon.chat("old")) == "gpu/new"
