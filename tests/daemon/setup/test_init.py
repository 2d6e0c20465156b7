"""`llamasup init` on a machine with no hand-made units."""

import json
import shlex
import stat
from pathlib import Path

import pytest
import yaml

from llamasup.config.loader import load_settings
from llamasup.llama.install import BUILD, binary_in
from llamasup.setup.layout import SHIPPED_PRESETS
from tests.rig.parts import VULKAN, conda_llama_server, llama_server


def test_every_cached_model_gets_a_preset_that_llama_cpp_accepts(home):
    home.add_to_hub("acme/Coder-GGUF", "coder-Q4_K_M.gguf")
    home.add_to_hub("acme/Coder-GGUF", "coder-Q8_0.gguf")
    home.add_to_hub("acme/Planner-GGUF", "UD-Q4_K_XL/planner-UD-Q4_K_XL.gguf")
    home.add_to_hub("acme/Half-GGUF", "half-Q8_0-00001-of-00002.gguf")
    home.add_model("models/My Model.gguf")
    home.add_model("models/mmproj-F16.gguf")
    home.add_model("models/number #1.gguf")
    home.write("models/empty.gguf", "")
    home.init()
    assert home.verdicts() == {f"cpu/{name}": "fits" for name in ("coder-q4_k_m", "coder-q8_0", "planner", "my-model")}
    presets = home.config.with_name("cpu.ini").read_text()
    assert "number #1.gguf" in presets and "; [empty]" in presets


@pytest.mark.vulkan
def test_a_gpu_that_llama_cpp_sees_gets_the_server(home):
    home.env |= VULKAN | {"PATH": f"/usr/bin:/bin:{conda_llama_server().parent}"}
    home.add_model("models/small.gguf")
    if "llvmpipe" not in home.init():
        pytest.skip("needs Mesa's software Vulkan device, from mesa-vulkan-drivers")
    assert home.verdicts() == {"gpu/small": "fits"}


@pytest.mark.slow
def test_with_no_models_it_starts_from_one_that_pull_can_fetch(home):
    assert "llamasup pull" in home.init()
    assert set(home.verdicts().values()) == {"unavailable"}
    assert load_settings(home.config).config.listen.is_loopback
    assert not home.config.with_name("keys").exists()


def test_a_card_that_llama_cpp_cannot_see_is_named(home):
    home.env["LLAMASUP_SYSFS"] = str(home.write("sys/class/drm/card0/device/vendor", "0x1002\n").parents[4])
    assert "GPU from AMD" in home.init()


def test_off_loopback_it_makes_a_private_key_and_does_not_print_it(home):
    output = home.init("--listen", "0.0.0.0:2000")
    (key,) = load_settings(home.config).api_keys
    assert len(key) >= 32 and key not in output
    assert stat.S_IMODE(home.config.with_name("keys").stat().st_mode) == 0o600


def test_it_never_overwrites_a_file(home):
    mine = [home.write(home.config.with_name(name), text) for name, text in (("cpu.ini", "; mine"), ("keys", "mine"))]
    before = {path: path.read_text() for path in mine}
    home.init("--listen", "0.0.0.0:2000")
    assert {path: path.read_text() for path in mine} == before
    assert f"{home.config} exists" in home.refusal()


def test_a_dry_run_shows_the_config_and_writes_nothing(home):
    assert "listen: 127.0.0.1:2000" in home.init("--dry-run", "--service")
    assert not home.files()


def test_a_llama_server_that_does_not_run_is_refused(home):
    assert "is not an executable file" in home.refusal("--llama-server", "./none")


@pytest.mark.parametrize("words", [["--listen", "nowhere"], ["--run-as", "root"], ["--uninstall", "--service"]])
def test_a_wrong_call_exits_with_2(home, words):
    assert (home.run("init", "--user", *words).returncode, home.files()) == (2, {})


@pytest.mark.slow
def test_with_no_usable_llama_server_it_takes_conda_forges_and_says_which(home):
    home.env["PATH"] = "/nowhere"
    home.write("bin/llama-server", "#!/bin/sh\necho '--help  an old build'\n").chmod(0o755)
    fetched = binary_in(home.folder / ".local/share/llamasup", BUILD, "cpu")
    fetched.parents[2].mkdir(parents=True)
    fetched.parents[1].symlink_to(conda_llama_server().parents[1])  # as if an earlier run had downloaded it
    output = home.init()
    assert "has no router mode" in output and f"Vulkan and CPU build of llama.cpp {BUILD}" in output
    assert home.settings()["llama_server"] == str(fetched)


def test_fleet_writes_the_shipped_files_and_a_key(home):
    report = json.loads(home.init("--fleet", "--json"))
    shipped = yaml.safe_load((SHIPPED_PRESETS / "fleet.yaml").read_text())
    assert home.settings() == shipped | {"llama_server": str(llama_server())}
    assert load_settings(home.config).api_keys
    for server in filter(lambda server: "presets" in server, shipped["servers"].values()):
        assert home.config.with_name(server["presets"]).read_text() == (SHIPPED_PRESETS / server["presets"]).read_text()
    assert any("is not under `hosts`" in note for note in report["notes"])


def test_a_unit_that_is_not_ours_is_neither_replaced_nor_removed(home):
    home.add_unit("llamasup.service", "ExecStart=/bin/true")
    assert "was not written by llamasup" in home.refusal("--service")
    assert "was not written by llamasup" in home.refusal("--uninstall")


@pytest.mark.skipif(Path("/etc/systemd/system/llamasup.service").exists(), reason="the system service is installed")
def test_uninstalling_nothing_says_so(home):
    assert home.init("--uninstall") == "Nothing is installed for this user.\n"


def test_a_config_that_cannot_start_gets_no_service(home):
    home.write(home.config, "lissten: 2000\n")
    assert "llamasup.yaml:1: error: lissten" in home.refusal("--service")


def test_the_unified_program_is_found_where_there_is_no_llama_server(home, current):
    home.env["PATH"] = "/nowhere"
    program = home.folder / ".local/bin/llama"
    program.parent.mkdir(parents=True)
    program.symlink_to(Path(current).with_name("llama"))
    home.init()
    assert home.settings()["llama_server"] == str(program)


def test_the_next_steps_name_a_config_that_is_not_in_the_usual_place(home):
    home.add_model("models/small.gguf")
    config = home.folder / "lab/llamasup.yaml"
    assert f"`llamasup serve --config {shlex.quote(str(config))}`" in home.init("--no-takeover", "--config", config)
    assert "`llamasup serve`" in home.init("--no-takeover")


def test_each_model_that_is_found_gets_a_name_of_its_own(home):
    for name in ("one/model.gguf", "two/model.gguf", "model (2).gguf"):
        home.add_model(f"models/{name}")
    home.init("--no-takeover")
    assert len(home.verdicts()) == 3
