"""A hand-made unit that runs as root, with its model in a home that only its owner can enter.

The tests share one machine and one install. Each starts from the old unit, with no config. Any order works.
"""

import re

import pytest

from tests.rig.box import CONFIG, HOME, LLAMA_SERVER, QUICKLY, TINY, ada

pytestmark = [pytest.mark.xdist_group("systemd"), pytest.mark.timeout(400)]

INSTALL = f"{QUICKLY} /srv/checkout/install.sh"
OPEN_SERVER = "/srv/llama.cpp/bin/llama-server"
CLOSED_MODEL = f"{HOME}/tiny.gguf"


def write_unit(machine, command):
    text = f"[Service]\nExecStart={command} --port 8080\n[Install]\nWantedBy=multi-user.target\n"
    machine.write("/etc/systemd/system/llama.service", text)


def refusal(machine, script):
    result = machine.attempt(script)
    assert result.returncode == 1 and "Traceback" not in result.stderr, result.stdout + result.stderr
    return result.stderr


@pytest.fixture
def installed(machine):
    """The machine with llamasup's command and units, which are not in use, and with no config."""
    machine.as_ada(f"chmod 750 ~ && cp {TINY} {CLOSED_MODEL}")
    write_unit(machine, f"{OPEN_SERVER} -m {CLOSED_MODEL} --alias tiny -c 512 --api-key sk-old")
    if not machine.has_llamasup:
        machine.run(f"rm -rf /etc/llamasup /var/lib/llamasup && {INSTALL}")
    machine.run("systemctl disable --now llamasup llamasup.socket && rm -rf /etc/llamasup")
    return machine


def test_the_switch_is_refused_until_the_service_can_read_the_model(installed):
    machine = installed
    machine.run("systemctl enable --now llama")
    assert "with 0 of 1 models" in machine.run("llamasup init --service --run-as root")
    assert "`--run-as ada`" in machine.attempt("llamasup check").stdout
    error = refusal(machine, "llamasup init --switch")
    assert f"cannot read {CLOSED_MODEL}" in error
    assert (machine.show("UnitFileState", "llama"), machine.show("ActiveState", "llama")) == ("enabled", "active")

    machine.run(f"llamasup init --switch {re.search('`(.*?)`', error)[1]}")
    machine.answer("tiny", port=8080, key="sk-old")
    assert machine.show("ActiveState", "llama") == "inactive"
    assert "set hub_cache" in refusal(machine, ada("llamasup models")), "it still lies in root's home"


@pytest.mark.parametrize("command", ["sudo llamasup init --run-as ada", "llamasup init --config mine/llamasup.yaml"])
def test_a_cache_that_the_new_user_cannot_read_is_left_out(installed, command):
    output = installed.as_ada(command)
    assert "cannot use /root/.cache/huggingface/hub" in output and "with 1 of 1 models" in output
    assert "/root" not in installed.as_ada(f"cat {CONFIG if 'sudo' in command else 'mine/llamasup.yaml'}")


def test_a_model_in_tmp_stops_the_switch_too(installed):
    write_unit(installed, f"{OPEN_SERVER} -m /tmp/tiny.gguf")
    installed.run(f"cp {TINY} /tmp && systemctl enable llama")
    assert "cannot see /tmp/tiny.gguf" in refusal(installed, "llamasup init --switch --run-as root")


@pytest.mark.parametrize("command", [f"{LLAMA_SERVER} -m {TINY}", f"{OPEN_SERVER} --models-dir {HOME}"])
def test_no_config_is_made_from_a_unit_whose_program_or_folder_is_closed(installed, command):
    write_unit(installed, command)
    assert "`--run-as ada`" in refusal(installed, "llamasup init --run-as root")
    assert not installed.exists(CONFIG)
