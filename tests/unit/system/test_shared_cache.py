"""Two processes that find the download cache empty at the same moment, such as two demos."""

import os
from pathlib import Path
from threading import Event

import pytest

from llamasup.demo.models import build_once
from llamasup.errors import LlamasupError
from llamasup.llama import install
from tests.rig.waiting import eventually, in_background


def build_a_model(folder, write, _monkeypatch):
    return build_once(folder / "tiny.gguf", write)


def fetch_a_build(folder, write, monkeypatch):
    async def fetch(_spec, prefix, _packages):
        (prefix / "bin").mkdir(parents=True)
        write(prefix / "bin/llama-server")

    monkeypatch.setattr(install, "install_from_conda_forge", fetch)
    return install.fetch_llama_cpp(folder)


def waits_for_a_lock():
    """The kernel marks a lock that is waited for with an arrow."""
    rows = [line.split() for line in Path("/proc/locks").read_text().splitlines()]
    return any("->" in row and str(os.getpid()) in row for row in rows)


@pytest.mark.parametrize("get", [build_a_model, fetch_a_build])
def test_the_second_waits_for_the_first_and_does_not_replace_its_file(tmp_path, monkeypatch, get):
    writes = []
    may_end = Event()

    def write(path):
        writes.append(path)
        assert may_end.wait(30)
        path.write_text("whole")

    first = in_background(get, tmp_path / "cache", write, monkeypatch)
    eventually(lambda: writes)
    second = in_background(get, tmp_path / "cache", write, monkeypatch)
    eventually(lambda: len(writes) > 1 or waits_for_a_lock())
    may_end.set()
    assert len(writes) == 1
    assert [each.result().read_text() for each in (first, second)] == ["whole", "whole"]
    assert len(writes) == 1


def test_a_cache_that_cannot_be_locked_is_named(tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(LlamasupError, match=f"cannot fetch .*{tmp_path}/cache"):
        install.fetch_llama_cpp(tmp_path / "cache")
