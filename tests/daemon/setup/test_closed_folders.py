"""Root has no privileges in the system service, so another user's folders are closed to it there."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from llamasup.config import locations
from llamasup.errors import LlamasupError
from llamasup.library.owner import account_for
from llamasup.library.quants import quants_of
from llamasup.llama import download, hub
from llamasup.llama.build import find_build
from llamasup.llama.catalog import resolve_models
from llamasup.llama.presets import read_presets
from llamasup.llama.scoped_cache import ScopedCache
from llamasup.setup import reach, systemctl
from llamasup.setup.account import acting_as, own_account
from llamasup.setup.draft import single_host_files
from llamasup.setup.handmade import Launch
from llamasup.setup.inspection import check_config
from llamasup.setup.takeover import take_over
from llamasup.setup.unit_syntax import UnitSetting
from llamasup.system.permissions import is_denied
from tests.rig.hub import put_in_cache
from tests.rig.parts import TINY, llama_server

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to give a folder to another user")

ANOTHER_USER = 12345


@pytest.fixture
def service():
    return replace(own_account(), lacks_capabilities=True)


@pytest.fixture
def closed(tmp_path, service):
    """Another user's closed folder, which holds a model and a cache with another."""
    folder = tmp_path / "ada"
    folder.mkdir(mode=0o700)
    shutil.copy(TINY, folder / "tiny.gguf")
    put_in_cache(folder / "hub", "org/whole", {"whole-Q8_0.gguf": TINY})
    os.chown(folder, ANOTHER_USER, ANOTHER_USER)
    with acting_as(service):
        if not is_denied(folder):
            pytest.skip("root cannot give up its capabilities here")
    return folder


def test_a_takeover_keeps_the_models_that_the_service_cannot_read_and_warns_of_them(tmp_path, closed, service):
    models = tmp_path / "models"
    models.mkdir()
    shutil.copy(TINY, models / "open.gguf")
    (models / "linked.gguf").symlink_to(closed / "tiny.gguf")
    (models / "folder").symlink_to(closed)
    cache = tmp_path / "cache"
    put_in_cache(cache, "org/file", {"file-Q8_0.gguf": closed / "tiny.gguf"})
    (cache / "models--org--whole").symlink_to(closed / "hub/models--org--whole")
    start = UnitSetting("ExecStart", "", Path("llama.service"), 1)
    environment = {"LLAMA_CACHE": str(cache)}
    launch = Launch(start, own_account(), tmp_path, environment, str(llama_server()), ["--models-dir", "models"], [])

    draft = take_over({"llama.service": launch}, service, print)
    draft.state_dir = tmp_path / "state"
    text, preset_files = single_host_files(draft)
    for name, content in (preset_files | {"llamasup.yaml": text}).items():
        (tmp_path / name).write_text(content)
    plan = check_config(tmp_path / "llamasup.yaml", service)

    [catalog] = plan.catalogs.values()
    denied = {name for name, model in catalog.models.items() if model.weights.denied}
    assert denied == {"linked", "folder", "org/file:Q8_0", "org/whole:Q8_0"}
    assert list(catalog.available) == ["open"]
    [warning] = reach.unreadable_models(plan, service, is_system=False)
    assert "cannot read" in warning and "and 3 more" in warning


@pytest.mark.parametrize(
    ("name", "option", "is_needed"),
    [
        ("mmproj-F16.gguf", "", True),
        ("mmproj-F16.gguf", "no-mmproj = true", False),
        ("mtp-m-Q8_0.gguf", "spec-type = draft-mtp", True),
        ("mtp-m-Q8_0.gguf", "", False),
        ("m-Q4_0.gguf", "", False),
    ],
)
def test_a_model_is_not_served_without_a_part_that_lies_in_a_closed_folder(
    tmp_path, closed, service, name, option, is_needed
):
    put_in_cache(tmp_path / "cache", "org/m", {"m-Q8_0.gguf": TINY, name: closed / "tiny.gguf"})
    build = find_build(str(llama_server()), {})
    presets = read_presets(tmp_path / "gpu.ini", build, text=f"[m]\nhf = org/m:Q8_0\n{option}\n")
    with acting_as(service):
        model = resolve_models(presets, build, tmp_path / "cache", ScopedCache(tmp_path / "scoped"))["m"]
    assert bool(model.unavailable) == is_needed
    assert (f"{name} cannot be read by this user" in str(model.unavailable)) == is_needed


@pytest.mark.parametrize("source", ["{closed}/tiny.gguf", "tiny.gguf", "tiny", "models/org/tiny.gguf"])
def test_a_model_in_a_closed_folder_is_refused_with_the_fix(closed, service, monkeypatch, source):
    monkeypatch.chdir(closed)
    with acting_as(service), pytest.raises(LlamasupError, match=r"cannot be read .* or move the file"):
        quants_of(source.format(closed=closed))


def test_a_path_that_no_file_can_have_is_not_called_closed():
    with pytest.raises(LlamasupError, match="is not a file"):
        quants_of("/a\0.gguf")


def test_a_repository_can_be_added_from_a_closed_working_folder(closed, service, monkeypatch):
    monkeypatch.chdir(closed)
    monkeypatch.setattr(download, "list_files", lambda repository: {"m-Q8_0.gguf": 1})
    with acting_as(service):
        assert [quant.name for quant in quants_of("org/m")] == ["Q8_0"]


@pytest.mark.parametrize(
    ("unit", "can_read"),
    [
        ({}, True),
        ({"LoadState": "not-found", "CapabilityBoundingSet": ""}, True),
        ({"LoadState": "loaded", "CapabilityBoundingSet": ""}, False),
        ({"LoadState": "loaded", "CapabilityBoundingSet": "cap_net_bind_service"}, False),
        ({"LoadState": "loaded", "CapabilityBoundingSet": "cap_chown cap_dac_override"}, True),
        ({"LoadState": "loaded", "CapabilityBoundingSet": "cap_dac_read_search"}, True),
    ],
)
def test_roots_commands_read_what_the_daemon_can(tmp_path, closed, monkeypatch, unit, can_read):
    monkeypatch.setattr(locations, "SYSTEM_CONFIG", tmp_path / "llamasup.yaml")
    monkeypatch.setattr(locations, "SYSTEM_STATE", tmp_path)
    monkeypatch.setattr(systemctl.Manager, "settings_of", lambda *_: unit)
    with acting_as(account_for(locations.SYSTEM_CONFIG)):
        assert os.access(closed / "tiny.gguf", os.R_OK) == can_read


def test_a_cache_is_searched_for_closed_files_once_however_many_snapshots_it_has(tmp_path, monkeypatch):
    for number in range(5):
        put_in_cache(tmp_path / "cache", "org/m", {f"m-Q{number}_0.gguf": TINY}, commit=str(number) * 40)
    searched = []
    monkeypatch.setattr(hub, "denied_in", lambda cache, reference: searched.append(cache) or [])
    build = find_build(str(llama_server()), {})
    presets = read_presets(tmp_path / "gpu.ini", build, text="[m]\nhf = org/m:Q4_0\n")
    resolve_models(presets, build, tmp_path / "cache", ScopedCache(tmp_path / "scoped"))
    assert searched.count(tmp_path / "cache") == 1
