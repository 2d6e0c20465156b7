"""Commands that edit the config's files keep those files and the daemon in agreement."""

import shlex
import signal
import subprocess

import httpx

from tests.rig.daemon import LLAMASUP, cpu, presets
from tests.rig.parts import llama_server
from tests.rig.waiting import eventually, in_background


def status_with(daemon, key=None):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return httpx.get(f"{daemon.url}/v1/models", headers=headers, trust_env=False).status_code


def test_keys_that_are_added_and_removed_at_the_same_moment_all_hold(make_daemon, upstream):
    daemon = make_daemon(key="mine", servers={"up": upstream().server()})
    (daemon.folder / "keys").write_text("mine\n" + "".join(f"key-{n} old{n}\n" for n in range(3)))
    daemon.start()
    adding = [in_background(daemon.cli, "key", "add", f"new{n}") for n in range(3)]
    removing = [in_background(daemon.cli, "key", "remove", f"old{n}") for n in range(3)]
    assert {each.result().returncode for each in (*adding, *removing)} == {0}
    assert [status_with(daemon, each.result().stdout.strip()) for each in adding] == [200] * 3
    assert [status_with(daemon, f"key-{n}") for n in range(3)] == [401] * 3


def test_ctrl_c_during_the_reload_of_the_first_key_add_locks_nobody_out(start, tmp_path):
    gate = tmp_path / "gate"
    wrapper = tmp_path / "llama-server"  # a router that starts while `gate` exists waits until that is gone
    wrapper.write_text(
        "#!/bin/sh\n"
        f'case "$*" in *--no-models-autoload*) while [ -e {gate} ]; do touch {gate}.met; sleep 0.05; done;; esac\n'
        f'exec {shlex.quote(str(llama_server()))} "$@"\n'
    )
    wrapper.chmod(0o755)
    daemon = start(llama_server=str(wrapper), servers={"cpu": cpu(presets("a"))})
    daemon.configure(servers={"cpu": cpu(presets("a", "b"))})  # so the reload starts a router
    gate.touch()
    with subprocess.Popen([*LLAMASUP, "key", "add", "guest", "--yes", "--config", daemon.config_file]) as command:
        eventually(gate.with_suffix(".met").exists)
        command.send_signal(signal.SIGINT)
        eventually(lambda: not (daemon.folder / "keys").exists())
        gate.unlink()
    assert (command.returncode != 0, status_with(daemon)) == (True, 200)


def test_a_command_for_another_config_leaves_the_daemon_that_shares_its_state_folder_alone(make_daemon, upstream):
    servers = {"up": upstream().server()}
    running = make_daemon(servers=servers).start()
    other = make_daemon(key="mine", servers=servers, state_dir=str(running.state))
    assert other.cli_json("key", "add", "guest")["reloaded"] is False
    assert other.cli("reload").returncode == 1
    assert "reloaded" not in running.log
