from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamasup.config.units import Address
from llamasup.setup.layout import system_layout
from llamasup.setup.unit_files import (
    ADDRESSES,
    MACHINE_SETTINGS,
    NVIDIA_NODES,
    Machine,
    unit_files,
    warning_about_credentials,
)
from llamasup.setup.unit_syntax import command_line, service_settings, with_variables

WORDS = st.lists(st.text("ab %$\\\"';#{}é=h").filter(str.isprintable), min_size=1, max_size=4)


def files(**facts):
    layout = system_layout()
    return unit_files(layout, Machine(layout.command, "ada", [Address("::", 2000), Address("::", 2001)], **facts))


@given(WORDS)
def test_any_words_survive_a_command_line(words):
    (setting,) = service_settings(Path(), f"[Service]\nExecStart={command_line(*words)}\n")
    assert with_variables(setting.words({"h": "/home"}), {"a": "?"}) == words


@pytest.mark.parametrize(
    ("word", "written"),
    [
        ("/usr/bin/llamasup", "/usr/bin/llamasup"),
        ("two words", '"two words"'),
        ("", '""'),
        ("100%", "100%%"),
        ("$HOME", '"$$HOME"'),
        ('say "hi"', r'"say \"hi\""'),
        (r"back\slash", r'"back\\slash"'),
        ("it's", '"it\'s"'),
        (";", '";"'),
    ],
)
def test_a_word_is_written_as_systemds_manual_says(word, written):
    assert command_line(word) == written


def test_the_socket_has_the_addresses_of_the_config_and_no_other():
    assert files()[ADDRESSES].endswith("ListenStream=\nListenStream=[::]:2000\nListenStream=[::]:2001\n")


def test_nvidias_driver_and_device_nodes_come_before_the_daemon():
    units = files(gpu_modules=["nvidia_uvm"], nvidia_modprobe="/usr/bin/nvidia-modprobe", nvidia_minors=[0, 3])
    assert f"After=modprobe@nvidia_uvm.service {NVIDIA_NODES}" in units[MACHINE_SETTINGS]
    assert "--create-nvidia-device-file=3" in units[NVIDIA_NODES]


def test_a_systemd_that_cannot_load_a_folder_gets_each_credential():
    text = files(credentials=["NIM_KEYS"], systemd_version=249)[MACHINE_SETTINGS]
    assert [line for line in text.splitlines() if "Credential" in line] == [
        "LoadCredential=NIM_KEYS:/etc/llamasup/credentials/NIM_KEYS"
    ]


@pytest.mark.parametrize(
    ("version", "credentials", "warns"),
    [(246, ["NIM_KEYS"], True), (247, ["NIM_KEYS"], False), (246, [], False), (0, ["NIM_KEYS"], False)],
)
def test_a_systemd_without_credentials_gets_a_warning(version, credentials, warns):
    machine = Machine(Path("/usr/local/bin/llamasup"), "me", [], credentials=credentials, systemd_version=version)
    assert ("NIM_KEYS" in (warning_about_credentials(system_layout(), machine) or "")) == warns


def test_systemd_waits_for_the_drain_and_for_the_last_save_and_its_index():
    settings = files(drain_seconds=100, saving_seconds=60)[MACHINE_SETTINGS]
    assert int(settings.partition("TimeoutStopSec=")[2].partition("s")[0]) > 100 + 60 + 60
