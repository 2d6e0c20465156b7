"""Probes of the real llama-server: loads, evictions, pauses and standbys."""

from pathlib import Path

import psutil
import pytest

from tests.rig.daemon import Daemon, cpu, gpu, presets, served_by
from tests.rig.fleet import started_hosts, state_of
from tests.rig.quick import probe, run
from tests.rig.waiting import eventually, in_background, throughout

pytestmark = pytest.mark.xdist_group("probe_models")


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    models = presets("a", "b", embed={"embeddings": "true", "pooling": "mean"})
    servers = {"gpu": gpu(models), "roomy": gpu(presets("c", "d"), models_max=2), "cpu": cpu(presets("big"))}
    with Daemon(tmp_path_factory.mktemp("probe"), servers=servers) as daemon:
        yield daemon
    assert "Traceback" not in daemon.log


def outcomes(daemon, *words):
    return {row["target"]: row["outcome"] for row in probe(daemon, *words)["targets"]}


def test_with_no_name_only_what_is_loaded_is_asked(daemon):
    daemon.admin("unload")
    daemon.admin("load", model="a")
    loads = daemon.loads()
    found = outcomes(daemon)
    assert found.pop("gpu/a") == "alive"
    assert set(found.values()) == {"skipped"}
    assert daemon.loads() == loads
    assert not daemon.status()["pause"]["paused"]  # a probe does not linger


def test_an_eviction_is_named_first_and_needs_a_yes(daemon):
    daemon.admin("load", model="a")
    pid = daemon.pid("gpu/a")
    refused = daemon.cli("probe", "b", "--reps", "2")
    assert "gpu/b may load the model and evict gpu/a" in refused.stderr
    assert (refused.returncode, daemon.pid("gpu/a")) == (1, pid)
    assert outcomes(daemon, "embed", "a", "--yes") == {"gpu/a": "alive", "gpu/embed": "alive"}
    assert daemon.pid("gpu/a") is None


def test_a_model_that_was_loaded_since_the_survey_is_not_evicted(daemon):
    daemon.admin("load", model="a")
    pid = daemon.pid("gpu/a")
    sample = daemon.admin("probe", name="b", agreed={"gpu/b": ["load"]}).json()
    assert (sample["outcome"], daemon.pid("gpu/a")) == ("skipped", pid)


def test_a_model_that_has_room_needs_no_yes(daemon):
    daemon.admin("load", model="c")
    eventually(lambda: daemon.http.get("/admin/probe?name=d").json()["targets"][0]["effects"] == ["load"])
    assert outcomes(daemon, "d") == {"roomy/d": "alive"}
    assert daemon.pid("roomy/c")


def test_a_measurement_has_the_size_asked_for_and_leaves_the_load_out(daemon):
    daemon.admin("unload")
    (figures,) = probe(daemon, "b", "--size", "600", "--reps", "4", "--max-tokens", "8")["runs"]
    assert (figures["answers"], figures["waited_for_a_load"], figures["output_tokens"]["max"]) == (4, 0, 8)
    assert 600 <= figures["prompt_tokens"]["p50"] <= 650  # the chat template adds some
    assert 0 < figures["first_token"]["p50"] < figures["seconds"]["p50"]
    assert figures["output_tokens_per_second"] == pytest.approx(4 * 8 / figures["wall_seconds"])


def test_paused_background_work_is_busy_and_stays_paused(daemon):
    daemon.admin("load", model="big")
    daemon.admin("pause")
    (row,) = probe(daemon, "big", "--timeout", "300ms")["targets"]
    assert (row["outcome"], daemon.status()["pause"]["paused"]) == ("busy", True)
    daemon.admin("resume")


def test_a_slow_load_is_not_dead_air(start, load_gate):
    gate = load_gate()
    daemon = start(servers={"gpu": gpu(presets(slow=gate.options))})
    probing = in_background(daemon.admin, "probe", name="slow", agreed={"gpu/slow": ["load"]}, timeout=2)
    eventually(lambda: daemon.model("gpu/slow")["state"] == "loading")
    throughout(lambda: not probing.done(), 2.3)
    gate.open()
    assert probing.result().json()["outcome"] == "alive"


def test_neither_sizing_on_another_host_nor_waking_from_sleep_is_dead_air(make_daemon, each_build, tmp_path):
    sizing_may_end = tmp_path / "sized"
    held_up = f"until [ -e {sizing_may_end} ]; do kill -0 $PPID || exit; sleep 0.05; done"
    for name, wait in (("llama-server", ""), ("llama-fit-params", held_up)):
        (tmp_path / name).write_text(f'#!/bin/sh\n{wait}\nexec {Path(each_build).with_name(name)} "$@"\n')
        (tmp_path / name).chmod(0o755)
    models = presets(m={"sleep-idle-seconds": 1})
    server = cpu(models, host="beast", priority="interactive", llama_server=str(tmp_path / "llama-server"))
    beast, athena = started_hosts(make_daemon, servers={"far": server}, pools={}, failover={"recover_after": "0s"})
    eventually(lambda: state_of("beast", athena) == "up")

    def probe_from(host):
        return in_background(host.admin, "probe", name="far/m", agreed={"far/m": ["load"]}, timeout=1.5)

    probing = probe_from(athena)
    throughout(lambda: not probing.done(), 1.8)
    sizing_may_end.touch()
    assert probing.result().json()["outcome"] == "alive"

    eventually(lambda: beast.http.get("/props", params={"model": "far/m"}).json()["is_sleeping"])
    child = psutil.Process(beast.pid("far/m"))
    child.suspend()  # this makes the waking as slow as the test wants
    probes = [probe_from(beast), probe_from(athena)]
    throughout(lambda: not any(each.done() for each in probes), 1.8)
    child.resume()
    assert [each.result().json()["outcome"] for each in probes] == ["alive", "alive"]


def test_a_standby_is_offered_to_no_client_and_wakes_only_when_it_is_named(make_daemon):
    beast, athena = started_hosts(make_daemon, failover={"recover_after": "0s"})
    eventually(lambda: state_of("beast", athena) == "up")
    assert outcomes(athena, "coder", "--yes") == {"mi25/coder": "alive", "spare/coder32": "skipped"}
    eventually(lambda: athena.model("mi25/coder")["state"] == "loaded")
    assert "evict mi25/coder" in run(athena, "probe", "other").stderr
    offered = run(athena, "connect", "dsh").stdout
    assert "id: other" in offered and "coder32" not in offered

    beast.kill()
    eventually(lambda: state_of("beast", athena) == "down")
    assert probe(athena, "coder", "--reps", "2", "--yes")["runs"][0]["answers"] == 0
    assert outcomes(athena, "spare/coder32") == {"spare/coder32": "skipped"}
    assert athena.loads() == 0
    assert outcomes(athena, "spare/coder32", "--yes") == {"spare/coder32": "alive"}
    assert served_by(athena.chat("coder")) == "spare/coder32"
