"""The shipped files and the manual's presets, against the real llama-server's options."""

import pytest

from llamasup.config.loader import load_settings
from llamasup.fleet.plan import read_plan
from llamasup.llama.build import find_build
from llamasup.llama.presets import read_presets
from tests.rig.manual import ROOT, examples
from tests.rig.parts import llama_server


@pytest.mark.parametrize(
    ("name", "host", "models"), [("fleet", "beast", 5), ("fleet", "athena", 4), ("single", "any", 1)]
)
def test_the_shipped_files_lack_nothing_but_their_weights(tmp_path, monkeypatch, name, host, models):
    for file in (ROOT / "presets").iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    (tmp_path / "keys").write_text("key\n")
    monkeypatch.setenv("PATH", str(llama_server().parent), prepend=":")
    monkeypatch.setenv("HOME", str(tmp_path))
    plan = read_plan(load_settings(tmp_path / f"{name}.yaml", host))
    assert sum(len(catalog.models) for catalog in plan.catalogs.values()) == models
    assert all("llamasup pull" in problem.message for problem in plan.problems), plan.problems


@pytest.mark.parametrize("text", examples("ini"))
def test_a_preset_in_the_manual_is_valid(tmp_path, text):
    (tmp_path / "example.ini").write_text(text)
    file = read_presets(tmp_path / "example.ini", find_build(str(llama_server()), {}))
    assert file.presets
    assert file.problems == []
