"""What `init` decides from what it found."""

from llamasup.config.loader import read_config
from llamasup.config.units import GIB, Address
from llamasup.llama.build import Device
from llamasup.llama.gguf_header import Header
from llamasup.llama.ini import parse_ini
from llamasup.setup.binary import variants_for
from llamasup.setup.draft import Draft, ServerDraft
from llamasup.setup.fleet import fleet_files
from llamasup.setup.layout import SHIPPED_PRESETS
from llamasup.setup.starter import Candidate, starting_servers
from llamasup.setup.survey import Found


def test_models_go_where_their_weights_fit(tmp_path):
    sizes = {"small": 8, "large": 60, "huge": 400}
    candidates = [Candidate(Found((tmp_path / f"{n}.gguf",)), gib * GIB, Header("llama")) for n, gib in sizes.items()]
    example = (SHIPPED_PRESETS / "single.ini").read_text()
    servers = starting_servers([Device("Vulkan0", "MI25", 16 * GIB, 16 * GIB)], 128 * GIB, candidates, example)
    sections = {server.name: [*parse_ini(tmp_path, server.presets).sections] for server in servers}
    assert sections == {"gpu": ["*", "small"], "cpu": ["*", "large"]}


def test_nvidia_gets_cuda_and_falls_back_to_what_the_others_get():
    assert variants_for({"NVIDIA", "Intel"}) == ["cuda", *variants_for({"AMD"})]


def test_in_the_fleet_a_server_that_was_taken_over_plays_this_hosts(tmp_path):
    settings = {"device": "gpu", "port": 8080, "args": ["--chat-template", "a: {b},\n #c"], "env": {"ON": "no"}}
    draft = Draft(tmp_path / "bin", tmp_path, [ServerDraft("gpu", "mine", settings, "[mine]\n")], Address("::", 2000))
    text, presets, _ = fleet_files(draft, tmp_path, "beast.lan")
    (tmp_path / "fleet.yaml").write_text(text)
    server = read_config(tmp_path / "fleet.yaml")[0].servers["mi25"]
    assert (server.port, [*server.args], server.env, server.hf_cache) == (8080, settings["args"], {"ON": "no"}, None)
    assert presets[server.presets.name] == "[mine]\n"
