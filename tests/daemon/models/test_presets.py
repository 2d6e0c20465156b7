"""The preset reader, against the real llama-server's options."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamasup.llama.build import find_build
from llamasup.llama.presets import read_presets, render_presets
from tests.rig.daemon import error_of, gpu, presets, run_cli, served_by
from tests.rig.parts import TINY, llama_server
from tests.rig.waiting import eventually

CLEAN = {
    "*": {"ctx-size": "4096", "jinja": "true"},
    "org/coder:Q4_K_M": {"model": "/models/my coder.gguf", "repack": "false", "temperature": "0.7"},
    "chat": {"hf-repo": "org/chat:Q8_0", "chat-template-kwargs": '{"think": false}', "ctx-size": "2048"},
}
SPELLINGS = {
    ("ctx-size", "4096"): ["c = 4096", "--ctx-size = 4096", "LLAMA_ARG_CTX_SIZE = 4096", 'c = "4096"'],
    ("jinja", "true"): ["jinja = True", "jinja = on", "no-jinja = no", "jinja = yes"],
    ("repack", "false"): ["repack = no", "repack = False", "no-repack = True", "LLAMA_ARG_NO_REPACK = true"],
    ("model", "/models/my coder.gguf"): ['model = "/models/my coder.gguf"', "m = '/models/my coder.gguf'"],
    ("temperature", "0.7"): ["temp = 0.7"],
    ("hf-repo", "org/chat:Q8_0"): ["hf = org/chat:Q8_0"],
}


@pytest.fixture(scope="module")
def build():
    return find_build(str(llama_server()), {})


@pytest.fixture(scope="module")
def read(tmp_path_factory, build):
    path = tmp_path_factory.mktemp("presets") / "models.ini"

    def read(text):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_presets(path, build)

    return read


@st.composite
def as_typed(draw):
    space = st.sampled_from(["", " ", "\t", "    "])
    remark = st.sampled_from(["", " ; why", "  # why = because"])
    lines = draw(st.sampled_from([[], ["version = 1"], ["; mine", ""]]))[:]
    for name in draw(st.permutations(list(CLEAN))):
        lines.append(f"{draw(space)}[{draw(space)}{name}{draw(space)}]{draw(remark)}")
        for key, value in draw(st.permutations(list(CLEAN[name].items()))):
            line = draw(st.sampled_from([f"{key} = {value}", *SPELLINGS.get((key, value), [])]))
            lines += [draw(space) + line.replace(" = ", f"{draw(space)}={draw(space)}") + draw(remark) + draw(space)]
            lines += draw(st.sampled_from([[], [""], ["# c = 1"]]))
    return (
        draw(st.sampled_from(["\n", "\r\n"]))
        .join(lines)
        .encode(draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])))
    )


@settings(max_examples=2 * settings.default.max_examples)
@given(as_typed())
def test_however_it_is_typed_a_file_means_the_same(read, saved):
    file = read(saved)
    assert file.problems == []
    assert {name: p.options for name, p in file.presets.items()} == {
        name: CLEAN["*"] | options for name, options in CLEAN.items() if name != "*"
    }


def test_the_clean_copy_is_accepted_by_the_router_and_means_the_same(read, build):
    first = read("\ufeffversion = 1\n  [a]\n  --model = '~/a.gguf'\n  repack = no\n  chat-template-file = t/x.jinja\n")
    options = first.presets["a"].options
    assert options["model"] == str(Path.home() / "a.gguf")
    assert options["chat-template-file"] == str(first.path.parent / "t/x.jinja")
    clean = render_presets([("a", options)])
    assert build.complaint_about_presets(clean) is None
    assert {name: preset.options for name, preset in read(clean).presets.items()} == {"a": options}


@pytest.mark.parametrize(
    ("line", "severity", "words"),
    [
        ("top_p = 0.9", "error", "Did you mean 'top-p'?"),
        ("jinja", "error", "`jinja = true`"),
        ("c = 8k", "error", "not a plain number"),
        ("temp = 0,7", "error", "not a plain number"),
        ("cache-type-k = q9", "error", "llama-server refuses 'q9'"),
        ("repack = maybe", "error", "neither true nor false"),
        ("alias = b", "error", "already names [b]"),
        ("samplers = top_k;top_p", "warning", "the value is only 'top_k'"),
        ("port = 8080", "warning", "ignored"),
        ("[global]", "warning", "shared options go under [*]"),
        ("[b]", "warning", "replaces all of the section on line 1"),
    ],
)
def test_a_problem_gives_its_line_and_the_fix(read, line, severity, words):
    (problem,) = read(f"[b]\nmodel = b.gguf\n[a]\nmodel = a.gguf\n{line}\n").problems
    assert (problem.line, problem.severity) == (5, severity)
    assert words in problem.message


def test_the_presets_command_lists_a_model_without_weights_and_all_problems(make_daemon, tmp_path):
    file = tmp_path / "mine.ini"
    file.write_text(text := f"[*]\nc = 512\n[here]\nmodel = {TINY}\n[gone]\nmodel = gone.gguf\ntop_p = 1\nmin_p = 0\n")
    result = make_daemon().cli("presets", file, "--json")
    shown = json.loads(result.stdout)
    assert result.returncode == 1
    assert {name: model["available"] for name, model in shown["models"].items()} == {"here": True, "gone": False}
    assert shown["models"]["here"]["options"] == {"ctx-size": "512", "model": str(TINY)}
    assert [(p["line"], p["severity"]) for p in shown["problems"]] == [(6, "warning"), (7, "error"), (8, "error")]
    assert file.read_text() == text
    assert "cannot read" in run_cli("presets", tmp_path / "none.ini", env={"PATH": str(llama_server().parent)}).stderr


@pytest.mark.slow
def test_at_start_up_a_bad_preset_is_unavailable_and_the_others_serve(start, tmp_path):
    late = tmp_path / "late.gguf"
    text = "version = 1\n" + presets("good", **{"qwen:7b": {}}, typo={"top_p": 1}, late={"model": late})
    daemon = start(servers={"gpu": gpu(text)})
    states = {entry["id"]: entry["state"] for entry in daemon.http.get("/v1/models").json()["data"]}
    assert states == {"good": "unloaded", "qwen:7b": "unloaded", "typo": "unavailable", "late": "unavailable"}
    assert served_by(daemon.chat("qwen:7b")) == "gpu/qwen:7b"
    pid = daemon.pid("gpu/qwen:7b")
    for name, why in (("typo", "Did you mean 'top-p'"), ("late", "late.gguf does not exist")):
        assert error_of(reply := daemon.chat(name)) == (502, "load_failed")
        assert why in reply.text
    assert daemon.pid("gpu/qwen:7b") == pid
    late.symlink_to(TINY)
    eventually(lambda: daemon.chat("late").status_code == 200)


def test_a_name_that_the_router_rewrites_is_mapped_at_start_up(start, tmp_path):
    """Newer builds upper-case what follows the colon. This wrapper makes any build do so."""
    wrapper = tmp_path / "llama-server"
    wrapper.write_text(
        f'#!/bin/sh\n[ -f presets.ini ] && sed -i "s/:7b]/:7B]/" presets.ini\nexec "{llama_server()}" "$@"\n'
    )
    wrapper.chmod(0o755)
    daemon = start(servers={"gpu": gpu(presets("qwen:7b"))}, llama_server=str(wrapper))
    reply = daemon.chat("qwen:7b")
    assert (served_by(reply), reply.json()["model"]) == ("gpu/qwen:7b", "qwen:7B")
