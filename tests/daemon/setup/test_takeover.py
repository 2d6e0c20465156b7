"""`llamasup init` beside hand-made units, as people really write them."""

import codecs
from pathlib import Path

import pytest

from llamasup.config.loader import load_settings
from tests.rig.hub import move_to_shared_store
from tests.rig.parts import CURRENT, llama_server

START = f"ExecStart={llama_server()}"
CLEAN = f"""\
[Service]
Environment=RADV_PERFTEST=nogttspill "GREETING=100%% sure"
{START} --port 2001 --models-preset %h/gpu.ini --models-max 1 --threads 3
"""
CONTINUED = f"""\
[Unit]
Environment=NOT=this
[Service]
  Environment = RADV_PERFTEST='nogttspill' GREETING=100%%\\x20sure
# ExecStart=/bin/false
{START} \\\x20
    --port "2001" \\
# --port 9
    --models-preset '%h/gpu.ini' --models-max 1 \\
    --threads 3
"""
SPELLINGS = {
    "windows": {"llama.service": codecs.BOM_UTF8 + CLEAN.replace("\n", " \r\n").encode()},
    "continued": {"llama.service": CONTINUED},
    "drop-ins": {
        "llama.service": "[Service]\nEnvironment=OLD=1\nExecStart=/bin/false\n",
        "llama.service.d/a.conf": "[Service]\nEnvironment=\nExecStart=\n",
        "llama.service.d/b.conf": CLEAN,
    },
    "environment file": {
        "llama.service": f"[Service]\nEnvironmentFile=%E/systemd/user/env\nEnvironmentFile=-/none\n"
        f"Environment=GREETING=loses\n{START} --models-preset ${{HOME}}/gpu.ini --threads 3\n",
        "env": "\ufeff# PORT=9\r\nLLAMA_ARG_PORT = 2001 \r\nexport RADV_PERFTEST='nogttspill'\r\n"
        'GREETING="100% sure"\r\nLLAMA_ARG_MODELS_MAX=1',
    },
    "shell": {
        "llama.service": "[Service]\nExecStart=-/bin/bash -lc 'exec env RADV_PERFTEST=nogttspill "
        f'GREETING="100%% sure" {llama_server()} --port 2001 --models-preset ~/gpu.ini --models-max 1 --threads 3\'\n'
    },
}


@pytest.fixture
def gpu_presets(home):
    home.add_model("weights/a.gguf")
    return home.write("gpu.ini", "[a]\r\nmodel = weights/a.gguf ; relative to the unit's folder\r\nhf-token = hf_x\r\n")


@pytest.mark.slow
@pytest.mark.parametrize("files", [{"llama.service": CLEAN}, *SPELLINGS.values()], ids=["clean", *SPELLINGS])
def test_every_spelling_of_a_unit_gives_the_same_server(home, gpu_presets, files):
    for name, content in files.items():
        home.write(home.units / name, content)
    home.init()
    environment = {"RADV_PERFTEST": "nogttspill", "GREETING": "100% sure"}
    server = {"device": "gpu", "port": 2001, "args": ["--threads", "3"], "env": environment, "require_gpu": False}
    assert home.settings()["servers"] == {"gpu": server | {"presets": "gpu.ini"}}


def test_presets_are_copied_with_their_paths_and_without_secrets(home, gpu_presets):
    home.add_unit("llama.service", "Environment=HF_TOKEN=hf_y", f"{START} --models-preset gpu.ini")
    before = home.files()
    output = home.init()
    assert home.verdicts() == {"gpu/a": "fits"}
    assert before.items() <= home.files().items()
    written = "".join(path.read_text() for path in home.config.parent.iterdir())
    assert "hf_x" not in written and "hf_y" not in written + output
    assert "To switch:  llamasup init --user --switch" in output and "To go back: " in output


def test_models_that_had_no_preset_keep_their_names(home):
    for repository in ("acme/Named-GGUF", "acme/Unnamed-GGUF"):
        root = home.add_to_hub(repository, "m-UD-Q4_K_XL.gguf")
        (home.folder / "hf-cpu").mkdir(exist_ok=True)
        (home.folder / "hf-cpu" / root.name).symlink_to(root)
    home.add_to_hub("acme/Unlinked-GGUF", "m-Q8_0.gguf")
    home.add_model("dir/Loose.gguf")
    home.write("cpu.ini", "[*]\nngl = 0\n[named]\nhf = acme/Named-GGUF:Q4_K_XL\n")
    home.add_unit("big.service", "Environment=LLAMA_CACHE=hf-cpu", f"{START} --models-preset cpu.ini --models-dir dir")
    assert "now wait while a GPU is in use" in home.init("--from-unit", "big")
    names = "named", "acme/Named-GGUF:Q4_K_XL", "acme/Unnamed-GGUF:Q4_K_XL", "Loose"
    assert home.verdicts() == {f"cpu/{name}": "fits" for name in names}
    assert home.settings()["hub_cache"] == str(home.hub)
    assert home.settings()["servers"]["cpu"]["hf_cache"] == str(home.folder / "hf-cpu")


def test_a_folders_draft_is_kept_where_the_router_used_it(home, each_build):
    home.add_model("dir/g/g-Q4_K_M.gguf")
    draft = home.add_model("dir/g/mtp-g-Q8_0.gguf")
    home.add_unit("llama.service", f"ExecStart={each_build} --models-dir dir")
    home.init()
    is_current = each_build == str(llama_server(CURRENT))
    assert (f"model-draft = {draft}\n" in home.config.with_name("gpu.ini").read_text()) == is_current


def test_a_cache_whose_bytes_are_in_the_shared_store_is_found(home):
    home.hub = home.folder / "disk/hub"
    move_to_shared_store(home.add_to_hub("acme/Big-GGUF", "m-Q8_0.gguf"))
    home.add_unit("llama.service", "Environment=HF_HOME=disk", START)
    home.init()
    assert home.settings()["hub_cache"] == str(home.hub)


def test_a_server_of_one_model_becomes_a_preset(home):
    home.add_model("a b.gguf")
    home.add_unit("llama.service", f'{START} -m "%h/a b.gguf" --alias coder -a "fast, coder" --port 2000')
    home.init()
    assert home.verdicts() == {"gpu/coder": "fits"}
    assert "alias = fast\n" in home.config.with_name("gpu.ini").read_text()
    assert home.settings()["listen"] == "127.0.0.1:2001"


def test_keys_of_both_units_are_kept(home):
    home.write("keys.txt", "third\r\n")
    home.write("more.txt", "fourth\n")
    home.add_unit("llama.service", f"{START} --port 2001 --api-key first,second")
    home.add_unit("llama-cpu.service", f"{START} --port 2002 --api-key-file keys.txt --api-key-file more.txt")
    home.init()
    assert load_settings(home.config).api_keys == ("first", "second", "third", "fourth")


@pytest.mark.parametrize("words", [[], ["--allow-anonymous"]])
def test_an_open_unit_on_the_network_needs_a_key_unless_told_otherwise(home, words):
    home.add_unit("llama.service", f"{START} --host 0.0.0.0")
    assert ("The old units asked for none" in home.init(*words)) == (not words)
    assert bool(load_settings(home.config).api_keys) == (not words)


def test_a_unit_with_several_addresses_keeps_the_one_on_the_network(home):
    home.add_unit("llama.service", f'{START} --host "127.0.0.1, 192.0.2.5,/run/llama.sock" --port 2001')
    assert "Port 2001 was on 127.0.0.1, 192.0.2.5, /run/llama.sock." in home.init()
    assert load_settings(home.config).config.listen.host == "192.0.2.5"


def test_what_cannot_be_taken_over_is_named(home):
    home.add_unit("llama.service", "Nice=5", f"ExecStart=numactl --interleave=all {llama_server()} --api-prefix /x")
    assert "`numactl --interleave=all`, Nice=, --api-prefix" in home.init()


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("ExecStart=/opt/run.sh", "found no llama-server"),
        ("ExecStart=/bin/sh -c 'cd x && llama-server'", "more than run one command"),
        ("ExecStart=/opt/gone/llama-server", "is not an executable file"),
        (f"{START} --ctx-sise 9", "Did you mean 'ctx-size'?"),
        (f"{START} --port", "--port needs a value"),
        (f"{START} --port eighty", "make it a number"),
        (f"{START} --port 70000", "cannot listen on"),
        (f"{START} --alias 'open", "is left open"),
        (f"{START} --alias %z", "what %z stands for"),
        (f"{START} --fim-qwen-7b-default", "Name the model with -hf or -m"),
        (f"{START} -dr gemma3", "Name the model with -hf or -m"),
        ("EnvironmentFile=/none", "/none does not exist"),
    ],
)
def test_a_unit_that_cannot_be_read_names_its_line_and_nothing_is_written(home, line, complaint):
    unit = home.add_unit("llama.service", line)
    error = home.refusal()
    assert f"{unit}:2: error" in error and complaint in error


def test_no_takeover_starts_afresh(home):
    home.add_unit("llama.service", "ExecStart=/opt/run.sh")
    home.init("--no-takeover")
    assert [*home.settings()["servers"]] == ["cpu"]


def test_a_unit_without_a_port_keeps_its_own_builds_default(home, gpu_presets, each_build):
    home.add_unit("llama.service", f"ExecStart={each_build} --models-preset %h/gpu.ini")
    home.init()
    is_current = each_build == str(llama_server(CURRENT))
    assert home.settings()["servers"]["gpu"]["port"] == (9931 if is_current else 8080)


def test_a_unit_of_the_unified_program_is_taken_over(home, gpu_presets, current):
    program = Path(current).with_name("llama")
    home.add_unit("llama.service", f"ExecStart={program} serve --port 2001 --models-preset %h/gpu.ini")
    home.init()
    assert home.settings()["llama_server"] == str(program)
    assert home.verdicts() == {"gpu/a": "fits"}


def test_units_of_any_name_are_found_and_those_that_cannot_be_read_are_named(home):
    model = home.add_model("a.gguf")
    home.add_unit("my-ai.service", f'{START} -m "{model.name}" --port 2001 --spec-default')
    home.add_unit("fim.service", f"{START} --fim-qwen-7b-spec")
    home.add_unit("boxed.service", "ExecStart=/usr/bin/docker run ghcr.io/ggml-org/llama.cpp:server -m /a.gguf")
    home.add_unit("backup.service", "ExecStart=/usr/bin/true")
    output = home.init()
    assert ("Taking over my-ai.service" in output, "boxed.service is left alone" in output) == (True, True)
    assert "fim.service is left alone" in output
    assert (home.verdicts(), "backup" in output) == ({"gpu/a.gguf": "fits"}, False)


def test_two_units_of_one_port_need_a_choice(home):
    for name in ("one", "two"):
        home.add_unit(f"{name}.service", f"{START} -m {home.add_model('a.gguf').name} --port 2001")
    assert "one.service and two.service both use port 2001" in home.refusal()
