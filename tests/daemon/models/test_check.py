"""`check` is right before the first start."""

import pytest

from llamasup.config.loader import load_settings
from llamasup.config.units import MIB
from tests.rig.cards import put
from tests.rig.daemon import cpu, gpu, presets
from tests.rig.hub import put_in_cache
from tests.rig.parts import CHAT, TINY


def rows(daemon):
    return {row["model"]: row for row in daemon.cli_json("check")["models"]}


def test_a_model_from_the_hub_cache_weighs_what_its_file_does(make_daemon, each_build):
    models = presets(file={"model": CHAT}, named={"hf": "org/m:Q8_0"})
    daemon = make_daemon(llama_server=each_build, servers={"gpu": gpu(models)})
    put_in_cache(daemon.folder / "hub", "org/m", {"m-Q8_0.gguf": CHAT})
    found = rows(daemon)
    assert found["named"] == found["file"] | {"model": "named"}
    assert found["named"]["context_bytes"] > 0
    assert not daemon.state.exists()


def test_a_draft_model_counts_with_its_context(make_daemon, each_build):
    models = presets("alone", big={"model": CHAT}, drafted={"model-draft": CHAT})
    found = rows(make_daemon(llama_server=each_build, servers={"gpu": gpu(models)}))
    for part in ("weights_bytes", "context_bytes"):
        assert found["drafted"][part] == found["alone"][part] + found["big"][part]


def test_a_repositorys_draft_is_attached_when_asked_for_and_is_never_the_weights(make_daemon, current):
    models = presets(plain={"hf": "org/m"}, drafted={"hf": "org/m", "spec-type": "draft-dspark"})
    daemon = make_daemon(llama_server=current, servers={"gpu": gpu(models)})
    put_in_cache(daemon.folder / "hub", "org/m", {"dspark-m-Q4_K_M.gguf": CHAT, "m-Q8_0.gguf": TINY})
    shown = daemon.cli_json("presets", daemon.folder / "gpu.ini")["models"]

    def files(name):
        return sorted(path.rpartition("/")[2] for path in shown[name]["files"])

    assert files("plain") == ["m-Q8_0.gguf"]
    assert files("drafted") == ["dspark-m-Q4_K_M.gguf", "m-Q8_0.gguf"]


@pytest.mark.slow
def test_the_largest_context_fits_and_one_step_more_does_not(make_daemon, tmp_path, monkeypatch):
    put(tmp_path / "proc/self/cgroup", "0::/ours")
    put(tmp_path / "sys/fs/cgroup/ours/memory.high", 350 * MIB)
    monkeypatch.setenv("LLAMASUP_PROCFS", str(tmp_path / "proc"))
    monkeypatch.setenv("LLAMASUP_SYSFS", str(tmp_path / "sys"))
    daemon = make_daemon()

    def row(tokens):
        daemon.configure(servers={"cpu": cpu(presets("tiny", chat={"model": CHAT, "parallel": 2, "c": tokens}))})
        return rows(daemon)

    found = row(1024)
    largest = found["chat"]["largest_c"]
    assert (found["chat"]["context_length"], found["chat"]["largest_context"]) == (512, largest // 2)
    assert found["tiny"]["largest_context"] == found["tiny"]["trained_context"]
    assert (row(largest)["chat"]["verdict"], row(largest + 1024)["chat"]["verdict"]) == ("fits", "too_large")


def test_check_names_the_line_of_a_config_or_preset_that_is_not_utf8(make_daemon):
    daemon = make_daemon()
    daemon.configure(servers={"cpu": cpu(presets("a"))})
    files = [daemon.config_file, load_settings(daemon.config_file).own_servers["cpu"].presets]
    for file in files:
        file.write_bytes("\n# café\n".encode("cp1252") + file.read_bytes())
    result = daemon.cli("check")
    assert result.returncode == 0
    for file in files:
        assert f"{file}:2: warning: this is not UTF-8" in result.stdout + result.stderr
