"""The shipped files, and every example in the manual, are read by the real readers."""

import re
from pathlib import Path

import pytest

from llamasup.config.loader import load_settings, read_config
from llamasup.config.schema import Config, Failover, Limits, OwnedServer, Pause, PerKey, Pool, UrlServer, When
from llamasup.errors import Code
from llamasup.fleet.plan import read_plan
from llamasup.llama.build import find_build
from llamasup.llama.presets import read_presets
from tests.rig.parts import llama_server

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(language):
    """An example for another program is fenced as `yml`, `systemd` or `text`."""
    return [
        pytest.param(text, id=f"{page.name}-{number}")
        for page in PAGES
        for number, text in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S))
    ]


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


@pytest.mark.parametrize("text", examples("yaml"))
def test_a_config_in_the_manual_is_valid(tmp_path, text):
    (tmp_path / "example.yaml").write_text(text)
    assert read_config(tmp_path / "example.yaml")[1].data


@pytest.mark.parametrize("text", examples("ini"))
def test_a_preset_in_the_manual_is_valid(tmp_path, text):
    (tmp_path / "example.ini").write_text(text)
    file = read_presets(tmp_path / "example.ini", find_build(str(llama_server()), {}))
    assert file.presets
    assert file.problems == []


def test_the_manual_names_every_setting_and_error_code():
    sections = (Config, Limits, Pause, Failover, OwnedServer, UrlServer, PerKey, Pool, When)
    settings, api = ((ROOT / "docs" / page).read_text() for page in ("configuration.md", "api.md"))
    assert [key for s in sections for key in s.model_fields if not re.search(rf"[`.]{key}[`.]", settings)] == []
    assert [code for code in Code if f"`{code}`" not in api] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings]
