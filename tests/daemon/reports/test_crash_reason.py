"""The reason that status and a client get for a model that aborts."""

import os

from tests.rig.daemon import error_of, gpu, presets


def test_the_reason_for_an_abort_is_its_assertion_even_where_gdb_is_installed(start, tmp_path):
    debugger = tmp_path / "bin/gdb"
    debugger.parent.mkdir()
    debugger.write_text("#!/bin/sh\necho '#0 error in a frame of the backtrace' >&2\n")
    debugger.chmod(0o755)
    too_many_experts = {"override-kv": "llama.expert_count=int:60000"}
    path = {"PATH": f"{debugger.parent}:{os.environ['PATH']}"}
    daemon = start(servers={"gpu": gpu(presets(a=too_many_experts))}, env=path)

    answer = daemon.chat("a")
    assert error_of(answer) == (502, "load_failed")
    for text in (answer.text, daemon.model("gpu/a")["last_failure"]):
        assert "GGML_ASSERT" in text
        assert "backtrace" not in text


def test_sizing_a_damaged_model_waits_for_no_debugger(start, tmp_path):
    debugger = tmp_path / "bin/gdb"
    debugger.parent.mkdir()
    debugger.write_text(f"#!/bin/sh\necho > '{tmp_path}/was-run'\n")
    debugger.chmod(0o755)
    (tmp_path / "bad.gguf").write_bytes(b"GGUF, it says")
    servers = {"gpu": gpu(presets(bad={"model": tmp_path / "bad.gguf"}))}
    daemon = start(servers=servers, env={"PATH": f"{debugger.parent}:{os.environ['PATH']}"})
    assert error_of(daemon.chat("bad")) == (502, "load_failed")
    assert not (tmp_path / "was-run").exists()
