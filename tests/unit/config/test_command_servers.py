import pytest

from llamasup.config.loader import read_config
from llamasup.errors import ConfigError
from llamasup.setup.sandbox import what_is_denied

SANDBOX = {"NoNewPrivileges": "yes", "PrivateTmp": "yes", "RestrictNamespaces": "yes", "User": "nobody"}


def read(tmp_path, *lines):
    file = tmp_path / "llamasup.yaml"
    file.write_text("\n    ".join(["servers:\n  stt:", "model: whisper", *lines]))
    return read_config(file)[0].servers["stt"]


def test_paths_are_resolved_and_all_else_stays_as_typed(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    command = 'command: [bin/serve, -m, ~/a b.bin, 010, $HOME;, "--port={port}"]'
    server = read(tmp_path, "device: cpu", command, "env: {HF_HOME: ~/hf, ABOUT: ~5 GB, INSIDE: a~/b}")
    assert server.env == {"HF_HOME": "/home/ada/hf", "ABOUT": "~5 GB", "INSIDE": "a~/b"}
    assert server.command == (str(tmp_path / "bin/serve"), "-m", "/home/ada/a b.bin", "010", "$HOME;", "--port={port}")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["device: cpu", "command: serve --port {port}"], ":5: error: servers.stt.command: expected a list"),
        (["device: cpu", "command: [serve, --port, {port}]"], 'write "{port}" in quotes'),
        (["device: cpu", "command: [serve]"], "where the program takes its port"),
        (["device: cpu", "command: []"], "needs at least one entry"),
        (["device: gpu", 'command: [serve, "{port}"]'], "as in memory: 2GiB"),
        (["device: cpu", 'command: [serve, "{port}"]', "memroy: 1GiB"], "Did you mean 'memory'?"),
        (["device: cpu", 'command: [serve, "{port}"]', "routes: /v1/audio/speach"], "'/v1/audio/speech'?"),
        (
            ["device: cpu", 'command: [serve, "{port}"]', "health: ready"],
            ":6: error: servers.stt.health: expected a path",
        ),
    ],
)
def test_a_mistake_is_named_with_its_fix(tmp_path, lines, message):
    with pytest.raises(ConfigError) as caught:
        read(tmp_path, *lines)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("command", "lifted_by", "words"),
    [
        (["sudo", "x"], {"NoNewPrivileges": "no"}, "needs privileges"),
        (["podman", "run"], {"RestrictNamespaces": "no"}, "makes namespaces"),
        (["docker", "run"], {"SupplementaryGroups": "video docker"}, "may not reach Docker"),
        (["sh", "--model=/tmp/."], {"PrivateTmp": "no"}, "a /tmp of its own"),
    ],
)
def test_what_the_sandbox_denies_is_found_unless_a_drop_in_lifts_it(command, lifted_by, words):
    assert words in " ".join(what_is_denied(command, {}, SANDBOX))
    assert words not in " ".join(what_is_denied(command, {}, SANDBOX | lifted_by))
