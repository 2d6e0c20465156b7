"""No failed call to the system, missing feature or damaged file leaves a server stuck."""

import itertools
import os
import resource
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from tests.rig.daemon import cpu, error_of, gpu, presets, served_by
from tests.rig.parts import CHAT, TINY
from tests.rig.waiting import eventually, in_background, process_state, throughout

FAILING_CALLS = Path(__file__).parents[2] / "rig/failing_calls"
LONG_PROMPT = "word " * 40


def with_first_on_path(folder):
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_daemon_recovers_when_each_of_its_calls_to_the_system_fails_in_turn(start, tmp_path):
    orders = tmp_path / "orders"
    report = tmp_path / "orders.report"
    seeds = itertools.count()
    env = with_first_on_path(FAILING_CALLS) | {"FAILING_CALLS": str(orders)}
    daemon = start(servers={"gpu": gpu(presets("a", "b"))}, env=env, warm_return={"min_tokens": 16})

    def order(site):
        """Has this site fail once, and returns the sites that were reached since the last order."""
        orders.write_text(site)
        report.unlink(missing_ok=True)
        daemon.process.send_signal(signal.SIGUSR1)
        eventually(report.exists)
        return report.read_text().splitlines()

    def work():
        """Reloads, starts a router, loads, saves, swaps and restores. Any step may fail, but none may hang."""
        daemon.configure(servers={"gpu": gpu(presets("a", b={"seed": next(seeds)}))})
        daemon.admin("reload")
        for model in "aba":
            daemon.chat(model, prompt=LONG_PROMPT)
        daemon.http.get("/admin/status")

    def has_recovered():
        return daemon.admin("reload").is_success and all(daemon.chat(model).is_success for model in "ba")

    work()
    order("")
    work()
    *sites, _ = order("")
    failed = 0
    for site in sites:
        order(site)
        work()
        failed += order("")[-1] == "still to fail: 0"
        eventually(has_recovered)
        eventually(lambda: len(daemon.children()) == len(daemon.routers()) == 1)
    print("\n".join(sites))
    assert failed >= 25
    assert daemon.stop() == 0
    daemon.assert_no_processes()


def with_a_failing_method(tmp_path, module, method):
    """Returns the environment for a daemon in which this async method fails while the file `failing` exists."""
    (tmp_path / "sitecustomize.py").write_text(
        f"import os, {module}\n"
        f"real = {module}.{method}\n"
        "async def failing(*args):\n"
        f"    if os.path.exists('{tmp_path}/failing'):\n"
        "        raise OSError(24, 'Too many open files')\n"
        "    return await real(*args)\n"
        f"{module}.{method} = failing\n"
    )
    return with_first_on_path(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "method"), [("llamasup.supervisor.saved_slots", "Store.sweep"), ("llamasup.api.ports", "Ports.serve")]
)
def test_a_reload_that_has_taken_effect_is_not_called_refused(start, tmp_path, module, method):
    daemon = start(servers={"gpu": gpu(presets("a"))}, env=with_a_failing_method(tmp_path, module, method))
    (tmp_path / "failing").touch()
    daemon.reload(servers={"gpu": gpu(presets("a", "new"))})
    assert "Too many open files" in daemon.log
    assert "nothing changed" not in daemon.log
    assert served_by(daemon.chat("new")) == "gpu/new"


@pytest.mark.slow
def test_a_loan_whose_vacating_fails_does_not_say_that_the_memory_is_free(start, tmp_path):
    env = with_a_failing_method(tmp_path, "llamasup.llama.routers", "Routers.wait_until_at_rest")
    daemon = start(servers={"gpu": gpu(presets("a"))}, env=env)
    assert daemon.admin("lend").json()["memory_is_free"]
    daemon.admin("reclaim").raise_for_status()
    (tmp_path / "failing").touch()
    assert not daemon.admin("lend").json()["memory_is_free"]


def test_a_moment_without_descriptors_during_a_spawn_passes(start):
    daemon = start(servers={"gpu": gpu(presets("a", "b"))})
    assert daemon.admin("load", model="b").is_success
    assert daemon.admin("unload").is_success
    [router] = daemon.routers()
    process = psutil.Process(daemon.process.pid)
    limits = process.rlimit(resource.RLIMIT_NOFILE)
    router.suspend()
    first = in_background(daemon.chat, "a")
    eventually(lambda: router.net_connections() and "gpu/a: loading" in daemon.log)

    process.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    router.resume()
    throughout(lambda: "gpu/a: loaded" not in daemon.log, 0.5)
    process.rlimit(resource.RLIMIT_NOFILE, limits)

    first.result()
    assert [served_by(daemon.chat(model)) for model in "ba"] == ["gpu/b", "gpu/a"]
    assert len(daemon.children()) == 1


def test_a_request_that_finds_no_descriptor_is_told_so_and_logs_no_bug(start):
    daemon = start(servers={"gpu": gpu(presets("a"))}, key="admin", admin_keys_file="keys")
    daemon.status()  # which leaves a connection open
    process = psutil.Process(daemon.process.pid)
    limits = process.rlimit(resource.RLIMIT_NOFILE)

    process.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    refused = daemon.admin("keys/add", name="editor")
    process.rlimit(resource.RLIMIT_NOFILE, limits)

    assert "Too many open files" in refused.json()["error"]["message"]
    assert "Traceback" not in daemon.log
    assert daemon.admin("keys/add", name="editor").is_success


def test_a_load_that_someone_else_stops_fails_like_a_stall(start, load_gate):
    daemon = start(servers={"gpu": gpu(presets("b", a=load_gate().options), stall_timeout="1s")})
    request = in_background(daemon.chat, "a")
    [child] = eventually(daemon.children)
    child.suspend()
    assert error_of(request.result(20)) == (502, "load_failed")
    assert served_by(daemon.chat("b")) == "gpu/b"
    assert process_state(child.pid) == "gone"


def test_a_child_that_hangs_on_an_abandoned_request_does_not_keep_its_cache_booked(start):
    daemon = start(servers={"gpu": gpu(presets("a"), stall_timeout="1s")})
    with daemon.stream("a"):
        [child] = daemon.children()
        child.suspend()
    nearly_the_whole_context = "a" * 1900
    assert served_by(in_background(daemon.chat, "a", prompt=nearly_the_whole_context).result(20)) == "gpu/a"
    assert process_state(child.pid) == "gone"


def test_a_python_without_process_descriptors_serves_freezes_and_stops(start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os, signal\ndel os.pidfd_open, signal.pidfd_send_signal\n")
    daemon = start(servers={"gpu": gpu(presets("a")), "cpu": cpu(presets("big"))}, env=with_first_on_path(tmp_path))
    with daemon.stream("big"):
        assert served_by(daemon.chat("a")) == "gpu/a"
        assert process_state(daemon.pid("cpu/big")) == "stopped"
    assert daemon.stop() == 0
    daemon.assert_no_processes()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("overrides.json", '{"version": 1, "paused_until": null}'),
        ("overrides.json", '{"version": "1", "diverts": []}'),
        ("measurements.json", '{"version": 1, "models": {"f": {"bytes": "many"}}}'),
        ("warm/index.json", '{"version": 1, "snapshots": 5}'),
    ],
)
def test_a_state_file_with_a_wrong_type_is_set_aside(make_daemon, upstream, name, text):
    daemon = make_daemon(servers={"up": upstream().server()})
    file = daemon.state / name
    file.parent.mkdir(parents=True)
    file.write_text(text)
    assert served_by(daemon.start().chat("up/m")) == "up/m"
    assert file.with_suffix(".damaged").read_text() == text


@pytest.mark.slow
def test_weights_are_looked_at_again_before_anything_is_evicted_for_them(make_daemon, tmp_path):
    weights = Path(shutil.copy(TINY, tmp_path / "b.gguf"))
    models = presets("a", b={"model": weights})
    daemon = make_daemon(servers={"cpu": cpu(models)})
    room = daemon.need_bytes("b") + CHAT.stat().st_size // 2
    reserve = f"{(psutil.virtual_memory().total - room) // 2**20}MiB"
    daemon.configure(servers={"cpu": cpu(models, vram_reserve=reserve)})
    daemon.start()
    assert [served_by(daemon.chat(model)) for model in "ba"] == ["cpu/b", "cpu/a"]
    resident = daemon.pid("cpu/a")

    shutil.copy(CHAT, weights)
    assert error_of(daemon.chat("b")) == (422, "model_too_large")
    weights.unlink()
    eventually(lambda: error_of(daemon.chat("b")) == (502, "load_failed"))
    assert daemon.pid("cpu/a") == resident

    shutil.copy(TINY, weights)
    eventually(lambda: daemon.chat("b").is_success)


def test_a_reload_that_changes_a_start_up_model_loads_it_again(start):
    daemon = start(servers={"gpu": gpu(presets(a={"load-on-startup": "true"}))})
    eventually(lambda: daemon.loads() == 1)
    daemon.reload(servers={"gpu": gpu(presets(a={"load-on-startup": "true", "seed": 1}))})
    eventually(lambda: daemon.loads() == 2)


def test_frozen_work_stays_frozen_when_its_client_leaves(start):
    daemon = start(servers={"gpu": gpu(presets("a")), "cpu": cpu(presets("big"))}, pause={"linger": "10m"})
    with daemon.stream("big"):
        daemon.chat("a")
    eventually(lambda: daemon.status()["running"] == 0)
    throughout(lambda: process_state(daemon.pid("cpu/big")) == "stopped", 0.3)
    assert served_by(daemon.chat("big", headers={"X-Llamasup-Priority": "interactive"})) == "cpu/big"
