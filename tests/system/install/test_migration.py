"""From two hand-made units and hand-linked caches to llamasup and back, on a real systemd.

The tests share one machine, and each one's fixtures bring it to the state that the test needs. Any order works.
"""

import json

import pytest

from tests.rig.box import CHAT, HOME, LLAMA_SERVER, QUICKLY, TINY, ada, advice
from tests.rig.waiting import eventually

pytestmark = [pytest.mark.xdist_group("systemd"), pytest.mark.timeout(400)]

KEY = "sk-the-clients-have-this"
INSTALL_OUTPUT = "/srv/install-output"
GPU_UNIT = f"""\
[Unit]
Description=llama.cpp on the GPU

[Service]
User=ada
WorkingDirectory=~
Environment="HF_HUB_CACHE={HOME}/.cache/hf-gpu"
EnvironmentFile=/etc/default/llama
ExecStart={LLAMA_SERVER} \\
    --host 0.0.0.0 --port 2001 \\
    # one at a time
    --models-preset presets/gpu.ini --models-max 1 \\
    $EXTRA

[Install]
WantedBy=multi-user.target
"""
CPU_UNIT = f"""\
[Service]
User=ada
Environment=LLAMA_CACHE={HOME}/.cache/hf-cpu
EnvironmentFile=/etc/default/llama
ExecStart={LLAMA_SERVER} --host 0.0.0.0 --port 2002 -ngl 0 -c 512 --models-max 1 $EXTRA

[Install]
WantedBy=multi-user.target
"""
HAND_LINKED = f"""
link() {{ # REPOSITORY FILE WEIGHTS CACHE
    root={HOME}/.cache/huggingface/hub/models--$1 commit={"a" * 40}
    mkdir -p $root/refs $root/snapshots/$commit .cache/$4
    printf $commit > $root/refs/main
    cp $3 $root/snapshots/$commit/$2
    ln -s $root .cache/$4/
}}
link acme--Coder-GGUF coder-Q8_0.gguf {CHAT} hf-gpu
link acme--Planner-GGUF planner-UD-Q4_K_XL.gguf {TINY} hf-cpu
mkdir presets
printf '[*]\\nc = 1024\\n\\n[coder14]\\nhf = acme/Coder-GGUF:Q8_0\\n' > presets/gpu.ini
"""
OLD_FILES = f"find {HOME}/presets {HOME}/.cache/hf-* {HOME}/.cache/huggingface -printf '%p %s %l\\n' | sort"


def client(machine):
    """Knows the ports, the key and the names, and is never told of any change."""
    eventually(lambda: machine.http("/health", port=2001)[0] == machine.http("/health", port=2002)[0] == 200)
    return (
        machine.answer("acme/Planner-GGUF:Q4_K_XL", port=2002, key=KEY),
        machine.answer("coder14", 12, "What is the capital of France?", port=2001, key=KEY),
    )


def states(machine, *units):
    return {(machine.show("UnitFileState", unit), machine.show("ActiveState", unit)) for unit in units}


@pytest.fixture(scope="module")
def before(machine):
    machine.as_ada(HAND_LINKED)
    machine.write("/etc/systemd/system/llama.service", GPU_UNIT)
    machine.write("/etc/systemd/system/llama-cpu.service", CPU_UNIT)
    machine.write("/etc/default/llama", f'LLAMA_API_KEY={KEY}\nEXTRA="--threads 1 --offline"\n')
    machine.run("chmod 600 /etc/default/llama && systemctl enable --now llama llama-cpu")
    return {"answers": client(machine), "files": machine.run(OLD_FILES)}


@pytest.fixture
def old_units(machine, before):
    """Puts the old units back in charge, whatever an earlier test did."""
    machine.allow_sudo()
    if machine.has_llamasup:
        machine.run("systemctl disable --now llamasup.service llamasup.socket && systemctl reset-failed")
    machine.run(f"rm -rf {HOME}/.config/llamasup")
    machine.run("chmod 600 /etc/default/llama && systemctl enable --now llama llama-cpu")


@pytest.fixture
def not_installed(machine, old_units):
    machine.remove_llamasup()


@pytest.fixture
def output(machine, old_units):
    """What the installer printed, on a machine where it has run and the old units still serve."""
    if not machine.has_llamasup:
        machine.remove_llamasup()
        install(machine)
    return machine.run(f"cat {INSTALL_OUTPUT}")


def install(machine):
    output = machine.as_ada(f"sudo {QUICKLY} /srv/checkout/install.sh")
    machine.write(INSTALL_OUTPUT, output)
    return output


def test_installing_leaves_the_old_units_running_and_ours_disabled(machine, not_installed):
    pid = machine.show("MainPID", "llama")
    output = install(machine)
    assert states(machine, "llama", "llama-cpu") == {("enabled", "active")}
    assert machine.show("MainPID", "llama") == pid
    assert states(machine, "llamasup") == {("disabled", "inactive")}
    assert KEY not in output + machine.as_ada("cat /etc/llamasup/*.yaml /etc/llamasup/*.ini")


@pytest.mark.parametrize(
    "mishap", ["false", "+sh -c 'kill -HUP $$(cat /run/init.pid); sleep 60'"], ids=["fails", "hang-up"]
)
def test_a_switch_that_goes_wrong_brings_the_old_units_back(machine, before, output, mishap):
    machine.write(drop_in := "/run/systemd/system/llamasup.service.d/x.conf", f"[Service]\nExecStartPre={mishap}\n")
    result = machine.attempt("echo $$ > /run/init.pid && exec llamasup init --switch")
    machine.run(f"rm {drop_in} && systemctl daemon-reload")
    assert result.returncode != 0 and "restart llamasup" in result.stdout and "Traceback" not in result.stderr
    assert states(machine, "llama", "llama-cpu") == {("enabled", "active")}
    assert machine.show("UnitFileState") == "disabled"
    assert client(machine) == before["answers"]


def test_the_printed_commands_switch_and_go_back(machine, before, output):
    machine.as_ada(advice(output, "To switch"))
    assert states(machine, "llamasup") == {("enabled", "active")}
    assert machine.http("/admin/status", key=KEY)[0] == 200
    machine.as_ada(advice(output, "To go back"))
    assert states(machine, "llamasup") == {("disabled", "inactive")}
    assert client(machine) == before["answers"]


def test_after_the_switch_the_same_client_gets_the_same_answers_on_2001(machine, before, output):
    machine.as_ada("sudo llamasup init --switch")
    assert states(machine, "llama", "llama-cpu") == {("disabled", "inactive")}
    assert client(machine) == before["answers"]
    assert "Paris" in before["answers"][1]
    assert machine.model("gpu/coder14")["state"] == "loaded"
    assert machine.http("/v1/models", port=2001)[0] == 401
    assert machine.run(OLD_FILES) == before["files"]


def test_uninstall_says_how_to_get_the_old_units_back(machine, before, output):
    machine.as_ada("sudo llamasup init --switch")
    farewell = machine.as_ada("sudo /srv/checkout/install.sh --uninstall 2>&1")
    assert "Installing Python packages" not in farewell, "the installed command works, so it must do the job"
    assert machine.run("find /etc/systemd /opt /usr/local /var/cache -path '*llamasup*' -not -type d") == ""
    assert (machine.show("LoadState"), machine.llama_processes()) == ("not-found", [])
    assert machine.exists("/etc/llamasup/llamasup.yaml")
    machine.as_ada(advice(farewell, "To go back to the old units"))
    assert client(machine) == before["answers"]


def test_a_user_with_no_root_can_take_over_and_run_it_under_her_own_systemd(machine, before, not_installed):
    machine.run("systemctl disable --now llama llama-cpu && rm /etc/sudoers.d/ada && chmod 644 /etc/default/llama")
    machine.run("loginctl enable-linger ada && systemctl start user@$(id -u ada)")
    refused = machine.attempt(ada("/srv/checkout/install.sh"))
    assert refused.returncode == 2 and "--user" in refused.stderr

    machine.as_ada(f"{QUICKLY} /srv/checkout/install.sh --user && systemctl --user start llamasup")
    assert client(machine) == before["answers"]
    assert json.loads(machine.as_ada("systemctl --user reload llamasup && llamasup status --json"))["servers"]
    machine.as_ada("systemctl --user is-enabled llamasup && systemctl --user stop llamasup")
    eventually(lambda: machine.http("/health")[0] == 0)

    machine.as_ada("/srv/checkout/install.sh --user --uninstall")
    assert machine.as_ada("find .local/bin .local/share .config/systemd -not -type d") == ""
    assert machine.exists(f"{HOME}/.config/llamasup/llamasup.yaml")
