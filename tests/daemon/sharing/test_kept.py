"""Models that stay, and servers that share a card."""

import json
import os
import shutil
import signal

import numpy as np
import pytest

from llamasup.config.units import MIB
from tests.rig import quick
from tests.rig.cards import put
from tests.rig.daemon import cpu, error_of, gpu, presets, served_by
from tests.rig.parts import CHAT, TINY
from tests.rig.trained import embedding_model
from tests.rig.waiting import eventually, in_background, process_state, throughout

EMBEDS = {"embeddings": "true", "pooling": "mean"}
# Each shader takes the software device seconds to compile, so only the last layer goes there.
FEW_SHADERS = {"ngl": 1, "fa": "off", "no-warmup": "true", "op-offload": "false"}
NOTES = ["Sourdough bread needs flour, water and salt.", "The Danube flows into the Black Sea.", "Cats sleep all day."]
QUESTIONS = ["How do I bake a loaf?", "Where does that river end?", "Why is my kitten so tired?"]


def embed(daemon, *texts, model="embed"):
    reply = daemon.http.post("/v1/embeddings", json={"model": model, "input": texts or "Hello"})
    return np.array([entry["embedding"] for entry in reply.raise_for_status().json()["data"]])


def loaded(daemon):
    servers = daemon.status()["servers"]
    return [f"{s['name']}/{m['name']}" for s in servers for m in s["models"] if m["state"] == "loaded"]


def warnings_of(daemon):
    result = daemon.cli("check", "--json")
    assert result.returncode == 0, result.stdout
    return " ".join(problem["message"] for problem in json.loads(result.stdout)["problems"])


def test_a_rag_loop_over_two_chat_models_never_reloads_the_embedder(start, vulkan):
    embedder = {"model": embedding_model(), "c": 512, "context-shift": "false", **EMBEDS, **FEW_SHADERS}
    models = presets(embed=embedder, a=FEW_SHADERS, b=FEW_SHADERS)
    daemon = start(servers={"gpu": vulkan(models, keep_loaded=["embed"], vram_reserve="256MiB")})
    eventually(lambda: loaded(daemon) == ["gpu/embed"])
    notes = embed(daemon, *NOTES)
    for question, note, model in zip(QUESTIONS, NOTES, "aba", strict=True):
        assert NOTES[(notes @ embed(daemon, question)[0]).argmax()] == note
        assert served_by(daemon.chat(model, 1, prompt=f"{note} {question}")) == f"gpu/{model}"
        assert loaded(daemon) == ["gpu/embed", f"gpu/{model}"]
    assert daemon.log.count("gpu/embed: loading") == 1


def test_a_kept_model_answers_during_a_swap_and_comes_back_by_itself(start, load_gate):
    gate = load_gate()

    def servers(**options):
        models = presets("a", slow=gate.options, embed=EMBEDS | options)
        return {"gpu": gpu(models, keep_loaded=["embed"], idle_unload="200ms")}

    def has_another_process(pid):
        return eventually(lambda: "gpu/embed" in loaded(daemon) and daemon.pid("gpu/embed") != pid)

    daemon = start(servers=servers())
    served_by(daemon.chat("a"))
    swap = in_background(daemon.chat, "slow")
    eventually(lambda: daemon.model("gpu/slow")["state"] == "loading")
    pid = daemon.pid("gpu/embed")
    assert len(embed(daemon)) == 1
    gate.open()
    assert (served_by(swap.result()), daemon.pid("gpu/embed")) == ("gpu/slow", pid)

    os.kill(pid, signal.SIGKILL)
    assert has_another_process(pid)
    pid = daemon.pid("gpu/embed")
    daemon.reload(servers=servers(seed=1))
    assert has_another_process(pid)
    assert "stays loaded" in daemon.cli("status").stdout

    daemon.admin("unload", model="embed")
    throughout(lambda: not daemon.pid("gpu/embed"), 0.3)
    embed(daemon)
    throughout(lambda: daemon.pid("gpu/embed"), 0.4)


@pytest.mark.slow
def test_weights_that_arrive_load_what_waited_for_them_and_nothing_that_an_admin_unloaded(start, tmp_path):
    late = {"model": tmp_path / "late.gguf"}
    servers = {
        "gpu": gpu(presets("home", embed=EMBEDS, late=late), keep_loaded=["embed"], idle_load="home"),
        "other": gpu(presets(awaited=late), idle_load="awaited"),
    }
    daemon = start(servers=servers)
    eventually(lambda: len(loaded(daemon)) == 2)
    daemon.admin("unload", model="embed")
    daemon.admin("unload", model="home")

    shutil.copy(TINY, tmp_path / "draft")
    (tmp_path / "draft").rename(tmp_path / "late.gguf")
    eventually(lambda: daemon.model("gpu/late")["state"] == "unloaded" and "other/awaited" in loaded(daemon))
    throughout(lambda: loaded(daemon) == ["other/awaited"], 0.5)


def test_a_server_that_is_out_for_maintenance_loads_nothing_by_itself(start):
    models = presets(a={"load-on-startup": "true"}, embed=EMBEDS)
    daemon = start(servers={"gpu": gpu(models, keep_loaded=["embed"], idle_load="a")})
    daemon.admin("maintenance", target="gpu", on=True).raise_for_status()
    daemon.stop()
    daemon.start()
    throughout(lambda: not daemon.children(), 1)
    shown = quick.run(daemon, "status").stdout
    assert (shown.count("maintenance"), "Not loaded on gpu (2)" in shown) == (1, True)

    daemon.admin("maintenance", target="gpu/a", on=True).raise_for_status()
    daemon.admin("maintenance", target="gpu", on=False).raise_for_status()
    eventually(lambda: loaded(daemon) == ["gpu/embed"])
    throughout(lambda: not daemon.pid("gpu/a"), 0.5)

    daemon.admin("maintenance", target="gpu/a", on=False).raise_for_status()
    eventually(lambda: sorted(loaded(daemon)) == ["gpu/a", "gpu/embed"])


def test_two_servers_of_one_card_take_turns_only_when_both_do_not_fit(start, vulkan, card):
    large = {"model": CHAT, "c": 4096, "no-warmup": "true"}
    servers = {
        "one": vulkan(presets(a=large), vram_reserve="1500MiB"),
        "two": vulkan(presets(b=large, small=FEW_SHADERS | {"ub": 32}), vram_reserve="1500MiB"),
    }
    daemon = start(servers=servers, env=card.env)
    for model, expected in (("a", ["one/a"]), ("small", ["one/a", "two/small"]), ("b", ["two/b"])):
        daemon.admin("load", model=model).raise_for_status()
        assert loaded(daemon) == expected
    assert "one/a: unloaded: making room for two/b" in daemon.log
    assert daemon.server("one")["memory"]["models_bytes"] == daemon.model("two/b")["memory_bytes"]


def test_each_preset_is_judged_beside_the_kept_models(start, make_daemon, vulkan):
    def servers(**settings):
        models = f"[*]\nmodel = {CHAT}\nwarmup = false\n[kept]\nc = 512\nub = 64\n[fixed]\nc = 8192\nngl = 99\n[free]\n"
        return {"gpu": vulkan(models, vram_reserve="1530MiB", **settings)}

    daemon = make_daemon(servers=servers(keep_loaded=["kept"]))
    rows = {row["model"]: row for row in daemon.cli_json("check")["models"]}
    assert [row["verdict"] for row in rows.values()] == ["fits", "too_large", "trimmed"]
    assert "of keep_loaded models" in rows["fixed"]["reason"]
    assert rows["kept"]["usable_bytes"] - rows["free"]["usable_bytes"] > 136 * MIB

    daemon.configure(servers=servers())
    daemon.start().admin("load", model="fixed").raise_for_status()
    daemon.configure(servers=servers(keep_loaded=["kept"]))
    assert "[fixed] serves now, and would stop" in daemon.admin("reload").text
    daemon.stop()
    assert error_of(daemon.start().chat("fixed")) == (422, "model_too_large")
    daemon.admin("load", model="free").raise_for_status()
    assert loaded(daemon) == ["gpu/kept", "gpu/free"]
    assert daemon.server("gpu")["memory"]["models_bytes"] <= 518 * MIB


@pytest.mark.slow
def test_a_model_that_was_too_large_is_judged_again_when_another_server_keeps_less(start, vulkan):
    def servers(**settings):
        common = f"[*]\nmodel = {CHAT}\nwarmup = false\n"
        return {
            "keeper": vulkan(f"{common}[kept]\nc = 512\nub = 64\n", vram_reserve="1530MiB", **settings),
            "gpu": vulkan(f"{common}[fixed]\nc = 8192\nngl = 99\n", vram_reserve="1530MiB"),
        }

    daemon = start(servers=servers(keep_loaded=["kept"]))
    assert error_of(daemon.chat("fixed")) == (422, "model_too_large")
    daemon.reload(servers=servers())
    daemon.admin("load", model="fixed").raise_for_status()
    assert loaded(daemon) == ["gpu/fixed"]


@pytest.mark.parametrize("is_beside", [True, False], ids=["on the large one's server", "on its own"])
def test_a_cpu_embedder_answers_in_a_session_and_leaves_the_large_model_frozen(start, is_beside):
    servers = {"gpu": gpu(presets("talk")), "cpu": cpu(presets("big")), "search": cpu(presets(embed=EMBEDS))}
    if is_beside:
        servers = {"gpu": servers["gpu"], "cpu": cpu(presets("big", embed=EMBEDS))}
    daemon = start(servers=servers)
    with daemon.stream("big"):
        served_by(daemon.chat("talk"))
        pid = daemon.pid("cpu/big")
        searching = in_background(lambda: [embed(daemon) for _ in range(3)])
        while not searching.done():
            throughout(lambda: process_state(pid) == "stopped", 0.05)
        assert len(searching.result()) == 3
        assert daemon.status()["pause"]["paused"]
    assert not warnings_of(daemon)


@pytest.mark.slow
def test_check_says_what_keeps_a_cpu_embedder_from_answering(make_daemon, card):
    models = presets(big={"model": CHAT, "c": 4096}, embed=EMBEDS)
    servers = {"gpu": gpu(presets("talk")), "cpu": cpu(models, priority="background")}
    daemon = make_daemon(servers=servers, pools={"search": {"use": ["cpu/embed"], "priority": "background"}})
    warnings = warnings_of(daemon)
    assert "servers.cpu.priority: cpu/embed waits for as long as an interactive session lasts" in warnings
    assert "pools.search.priority" in warnings

    daemon.configure(servers={"cpu": cpu(models)}, pools={})
    put(card.proc / "self/cgroup", "0::/ours")
    put(card.sys / "fs/cgroup/ours/memory.max", daemon.need_bytes("big") + daemon.need_bytes("embed") // 2)
    assert "embed has no room beside cpu/big" in daemon.cli("check", env=card.env).stdout


def test_a_name_in_keep_loaded_that_is_no_preset_is_an_error_with_its_line(make_daemon):
    result = make_daemon(servers={"gpu": gpu(presets("embed"), keep_loaded=["embd"])}).cli("check")
    assert result.returncode == 1
    assert "servers.gpu.keep_loaded: gpu has no preset 'embd'. Did you mean 'embed'?" in result.stdout


def test_a_cpu_embedder_takes_no_place_from_a_model_that_loads_on_startup(start):
    at_once = {"load-on-startup": "true"}
    daemon = start(servers={"cpu": cpu(presets(embed=EMBEDS | at_once, big=at_once))})
    eventually(lambda: sorted(loaded(daemon)) == ["cpu/big", "cpu/embed"])


def test_a_trimmed_model_that_took_the_room_of_an_absent_kept_model_is_evicted_when_it_returns(start, vulkan, card):
    text = f"[big]\nmodel = {CHAT}\nwarmup = false\n[k]\nmodel = {CHAT}\nwarmup = false\nc = 512\nngl = 99\n"
    daemon = start(servers={"gpu": vulkan(text, vram_reserve="1450MiB", keep_loaded=["k"])}, env=card.env)
    eventually(lambda: loaded(daemon) == ["gpu/k"])
    daemon.admin("unload", model="k").raise_for_status()
    daemon.admin("load", model="big").raise_for_status()
    assert daemon.model("gpu/big")["context_length"] == 8192
    daemon.admin("load", model="k").raise_for_status()
    assert loaded(daemon) == ["gpu/k"]


def test_a_kept_model_that_returns_beside_a_later_kept_one_is_charged_its_whole_size(start, vulkan, card):
    text = f"[k]\nmodel = {CHAT}\nwarmup = false\nc = 512\nngl = 99\n[big]\nmodel = {CHAT}\nwarmup = false\n"
    server = vulkan(text, vram_reserve="1480MiB", vram_wait="100ms", keep_loaded=["k", "big"])
    daemon = start(servers={"gpu": server}, env=card.env)
    eventually(lambda: [daemon.model(f"gpu/{name}")["state"] for name in ("k", "big")] == ["loaded"] * 2)
    size = daemon.model("gpu/k")["memory_bytes"]
    daemon.admin("unload").raise_for_status()
    for name in ("big", "k"):
        daemon.admin("load", model=name).raise_for_status()
    assert daemon.model("gpu/k")["memory_bytes"] == size
