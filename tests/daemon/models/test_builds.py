"""What differs between builds of llama.cpp, tested on the real ones."""

import json
from pathlib import Path

import pytest

from llamasup.config.loader import load_settings
from llamasup.errors import ConfigError
from llamasup.fleet.plan import read_plan
from llamasup.llama import config_ini
from llamasup.llama.build import find_build
from llamasup.llama.presets import read_presets
from tests.rig.cards import put
from tests.rig.daemon import error_of, gpu, presets, served_by
from tests.rig.parts import NO_GPU, TINY
from tests.rig.small_models import sliding_model, without_a_tensor
from tests.rig.waiting import eventually


def read(tmp_path, binary, *lines):
    path = tmp_path / "models.ini"
    path.write_text("\n".join(["[a]", *lines]) + "\nmodel = a.gguf\n")
    file = read_presets(path, find_build(binary, {}))
    options = {name: value for name, value in file.presets["a"].options.items() if name != "model"}
    return options, file.problems


@pytest.mark.parametrize(
    ("lines", "mode"),
    [
        (["no-mmap = true"], "none"),
        (["mmap = true"], "mmap"),
        (["mlock = true"], "mmap+mlock"),
        (["mlock = true", "LLAMA_ARG_NO_MMAP = 1"], "mlock"),
        (["direct-io = on"], "dio"),
    ],
)
def test_a_removed_option_keeps_its_meaning_and_names_the_new_spelling(tmp_path, current, lines, mode):
    options, problems = read(tmp_path, current, *lines)
    assert options == {"load-mode": mode}
    assert [(problem.line, problem.severity) for problem in problems] == [(2 + n, "warning") for n in range(len(lines))]
    assert "`load-mode = " in problems[0].message


def test_an_older_build_reads_what_it_can_of_a_newer_preset_and_says_why_not_the_rest(tmp_path, older):
    options, problems = read(tmp_path, older, "load-mode = mlock", "checkpoint-min-step = 64", "n-cpu-ffn = 2")
    assert options == {"mmap": "false", "mlock": "true"}
    assert [problem.severity for problem in problems] == ["warning", "warning", "error"]
    assert "older than the option" in problems[2].message


def test_only_a_sliding_cache_that_an_older_build_shares_gets_a_warning(make_daemon, current, older):
    sliding = {"model": sliding_model()}
    models = presets(
        shared=sliding,
        unified=sliding | {"parallel": 2, "kv-unified": "true"},
        divided=sliding | {"parallel": 2},
        alone=sliding | {"parallel": 1, "kv-unified": "true"},
        whole=sliding | {"swa-full": "true"},
        embedder=sliding | {"embeddings": "true"},
        plain={},
    )
    for build, names in ((older, ["[shared]", "[unified]"]), (current, [])):
        daemon = make_daemon(llama_server=build, servers={"gpu": gpu(models)})
        problems = read_plan(load_settings(daemon.config_file)).problems
        assert [problem.message.split()[0] for problem in problems if "can abort" in problem.message] == names
        assert all(problem.severity == "warning" for problem in problems)


def test_a_preset_key_whose_test_could_not_be_run_is_tested_again(current, monkeypatch):
    def without_descriptors(*_):
        raise OSError(24, "Too many open files")

    build = find_build(current, {"LLAMASUP_TEST": "so that no other test shares this build"})
    assert not build.knows_key("no-such-thing")
    with monkeypatch.context() as patch:
        patch.setattr("llamasup.llama.build.run_tool", without_descriptors)
        with pytest.raises(OSError, match="open files"):
            build.knows_key("LLAMA_ARG_UNLISTED")
        with pytest.raises(OSError, match="open files"):
            build.knows_key("LLAMA_ARG_UNLISTED")
        assert not build.knows_key("no-such-thing"), "a key that was tested is not tested again"


def test_placeholders_that_mislead_are_not_taken_for_files(tmp_path, current):
    options, problems = read(tmp_path, current, "tts-lang = de", "shard = x.gguf, y.gguf", "tools = all")
    assert options == {"tts-lang": "de", "shard": f"{tmp_path}/x.gguf,{tmp_path}/y.gguf"}
    assert [(problem.line, problem.severity) for problem in problems] == [(4, "warning")]


def test_one_preset_file_serves_on_both_builds_with_a_quiet_start(start, each_build):
    models = presets(old={"no-mmap": "true", "defrag-thold": 1}, new={"load-mode": "none"})
    daemon = start(llama_server=each_build, servers={"gpu": gpu(models)})
    for name in ("old", "new"):
        assert served_by(daemon.chat(name)) == f"gpu/{name}"
        assert str(TINY.resolve()) not in [mapping.path for mapping in daemon.children()[0].memory_maps()]
    assert not [line for line in daemon.log.splitlines() if "[gpu]" in line]


def test_weights_are_charged_as_shared_only_if_the_child_maps_them(start, each_build):
    modes = {"usual": {}, "flag": {"no-mmap": "true"}}
    modes |= {mode: {"load-mode": mode} for mode in ("none", "mmap", "mlock")}
    daemon = start(llama_server=each_build, servers={"gpu": gpu(presets(**modes))})
    models = read_plan(load_settings(daemon.config_file)).model_sets["gpu"].by_name
    for name in modes:
        assert served_by(daemon.chat(name)) == f"gpu/{name}"
        mapped = [mapping.path for mapping in daemon.children()[0].memory_maps()]
        assert models[name].maps_weights == (str(TINY.resolve()) in mapped), name


def test_repeats_of_a_list_option_in_args_all_reach_the_child(start, each_build):
    args = ["-ot", "blk.0.ffn_up=CPU", "--override-tensor", "blk.1.ffn_up=CPU", "--seed", "1", "--seed", "2"]
    daemon = start(llama_server=each_build, servers={"gpu": gpu(presets("a"), args=args)})
    assert served_by(daemon.chat("a")) == "gpu/a"
    words = daemon.children()[0].cmdline()
    assert words[words.index("--override-tensor") + 1] == "blk.0.ffn_up=CPU,blk.1.ffn_up=CPU"
    assert words[words.index("--seed") + 1] == "2"


def test_white_space_that_a_preset_cannot_hold_is_dropped_with_a_warning(make_daemon):
    args = [" --reasoning-budget-message ", "\n\nEnough.\n", "--seed", "1"]
    env = {"LLAMA_ARG_FLASH_ATTN": "off ", "OMP_NUM_THREADS": " 1"}
    daemon = make_daemon(servers={"gpu": gpu(presets("a"), args=args, env=NO_GPU | env)})
    plan = read_plan(load_settings(daemon.config_file))
    warned = [problem.message.split(": ")[1] for problem in plan.problems if "white space" in problem.message]
    assert warned == ["LLAMA_ARG_FLASH_ATTN", "reasoning-budget-message"]

    assert served_by(daemon.start().chat("a")) == "gpu/a"
    (child,) = daemon.children()
    assert {"Enough.", "off"} <= set(child.cmdline())
    assert child.environ()["OMP_NUM_THREADS"] == "1"


def test_an_option_that_picks_a_model_and_its_sizes_gives_a_warning(make_daemon, each_build, tmp_path):
    for key in ("fim-qwen-1.5b-default", "fim-qwen-7b-spec", "gpt-oss-20b-default", "embd-gemma-default"):
        options, (problem,) = read(tmp_path, each_build, f"{key} = true")
        assert (options, problem.line, problem.severity) == ({key: "true"}, 2, "warning")
        assert "memory guard" in problem.message
    assert read(tmp_path, each_build, "spec-default = true", "gpt-oss-20b-default = false")[1] == []

    daemon = make_daemon(
        llama_server=each_build, servers={"gpu": gpu(presets("a"), args=["--vision-gemma-4b-default"])}
    )
    warnings = read_plan(load_settings(daemon.config_file)).problems
    assert any("args: vision-gemma-4b-default: picks a model" in str(warning) for warning in warnings)


def test_the_unified_program_serves_and_weighs_models(start, current):
    daemon = start(llama_server=str(Path(current).with_name("llama")), servers={"gpu": gpu(presets("a"))})
    assert served_by(daemon.chat("a")) == "gpu/a"
    assert daemon.cli_json("check")["models"][0]["source"] == "llama-fit-params"


@pytest.mark.slow
def test_names_that_the_router_rewrites_load_and_keep_their_errors(start, each_build, tmp_path):
    bad = without_a_tensor(tmp_path / "bad.gguf")
    models = presets("x:UD-Q4_K_XL", "y:ab-", **{"q:7b": {"model": bad}})
    daemon = start(llama_server=each_build, servers={"gpu": gpu(models)})
    for name in ("x:UD-Q4_K_XL", "y:ab-"):
        assert served_by(daemon.chat(name)) == f"gpu/{name}"
    reply = daemon.chat("q:7b")
    assert error_of(reply) == (502, "load_failed")
    assert "output_norm.weight" in reply.text


def test_a_users_config_ini_applies_in_the_open_and_its_model_is_ignored(start, current, tmp_path):
    file = tmp_path / "home/.config/llama.cpp/config.ini"
    put(file, "\ufeff[*]\r\nmodel = /nowhere.gguf\r\nparallel = 2")
    server = gpu(presets("a"), env=NO_GPU | {"HOME": str(tmp_path / "home")})
    daemon = start(llama_server=current, servers={"gpu": server})
    assert served_by(daemon.chat("a")) == "gpu/a"
    assert daemon.http.get("/props?model=a").json()["total_slots"] == 2
    assert [(problem["file"], problem["line"]) for problem in daemon.cli_json("check")["problems"]] == [
        (str(file), 2),
        (str(file), 3),
    ]


def test_the_systems_config_ini_cannot_be_hidden_so_a_reserved_key_there_is_refused(current, tmp_path, monkeypatch):
    put(tmp_path / "config.ini", "[*]\nc = 512\napi-prefix = /llama")
    monkeypatch.setattr(config_ini, "SYSTEM_CONFIG_INI", tmp_path / "config.ini")
    with pytest.raises(ConfigError, match=r"config.ini:3: error: api-prefix"):
        config_ini.read_defaults(find_build(current, {}))


SHAPES = {
    "plain": {},
    "divided": {"parallel": 4},
    "divided-c": {"parallel": 4, "c": 4096},
    "shared": {"parallel": 4, "kv-unified": "true", "c": 4096},
}
PER_SLOT = {
    "per-slot": {"parallel": 4, "kv-unified": "true", "kv-unified-per-slot": 1024},
    "capped": {"c": 4096, "kv-unified-per-slot": 512},
}


@pytest.mark.slow
def test_the_context_that_is_listed_before_a_load_is_what_the_child_then_has(start, each_build):
    shapes = SHAPES | (PER_SLOT if "kv-unified-per-slot" in find_build(each_build, {}).options else {})
    text = presets(**shapes).replace("c = 2048\n", "")
    daemon = start(llama_server=each_build, servers={"gpu": gpu(text)})
    checked = {row["model"]: row["context_length"] for row in daemon.cli_json("check")["models"]}
    for name in shapes:
        listed = daemon.model(f"gpu/{name}")["context_length"]
        daemon.admin("load", model=name).raise_for_status()
        real = daemon.http.get("/props", params={"model": name}).json()["default_generation_settings"]["n_ctx"]
        assert (name, listed, checked[name]) == (name, real, real)


def test_status_check_the_log_and_the_metrics_name_the_build(start, each_build):
    name = find_build(each_build, {}).name
    daemon = start(llama_server=each_build, servers={"gpu": gpu(presets("a"))})
    assert name != "unknown"
    assert daemon.server("gpu")["build"] == name
    assert daemon.cli_json("check")["builds"][0]["build"] == name
    eventually(lambda: f"llama.cpp {name}" in daemon.log)
    assert json.dumps(name) in daemon.http.get("/metrics").text


def test_a_build_that_ignores_the_cpus_vector_instructions_is_pointed_out(start, older, tmp_path):
    put(tmp_path / "proc/cpuinfo", "processor : 0\nflags : fpu sse2 avx avx2")
    daemon = start(llama_server=older, servers={"gpu": gpu(presets("a"))}, env={"LLAMASUP_PROCFS": f"{tmp_path}/proc"})
    assert "does not use this CPU's AVX, AVX2" in eventually(lambda: daemon.server("gpu")["build_warning"])
    assert "at about half speed" in daemon.log
