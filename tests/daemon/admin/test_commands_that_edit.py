"""Commands that edit the config's files keep those files and the daemon in agreement."""

import os
import pty
import shlex
import signal
import subprocess

import httpx
import pytest

from tests.rig.daemon import LLAMASUP, cpu, presets
from tests.rig.hub import put_in_cache
from tests.rig.parts import TINY, llama_server
from tests.rig.small_models import sliding_model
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


@pytest.fixture
def router_gate(tmp_path):
    """Gives a llama-server whose routers wait at their start while the file `gate` exists, and that file's path."""
    gate = tmp_path / "gate"
    wrapper = tmp_path / "llama-server"
    wrapper.write_text(
        "#!/bin/sh\n"
        f'case "$*" in *--no-models-autoload*) while [ -e {gate} ]; do touch {gate}.met; sleep 0.05; done;; esac\n'
        f'exec {shlex.quote(str(llama_server()))} "$@"\n'
    )
    wrapper.chmod(0o755)
    return str(wrapper), gate


def interrupt_during_its_reload(daemon, gate, *words):
    gate.touch()
    arguments = [*LLAMASUP, *words, "--config", daemon.config_file]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as command:
        try:
            eventually(gate.with_suffix(".met").exists)
            command.send_signal(signal.SIGINT)
            assert "The files are put back" in command.stderr.readline()
        finally:
            gate.unlink()
        assert command.wait() != 0


def test_ctrl_c_during_the_reload_of_the_first_key_add_locks_nobody_out(start, router_gate):
    program, gate = router_gate
    daemon = start(llama_server=program, servers={"cpu": cpu(presets("a"))})
    daemon.configure(servers={"cpu": cpu(presets("a", "b"))})  # so the reload starts a router
    interrupt_during_its_reload(daemon, gate, "key", "add", "guest", "--yes")
    assert ((daemon.folder / "keys").exists(), status_with(daemon)) == (False, 200)


def test_ctrl_c_during_the_add_of_a_servers_first_model_undoes_it_in_the_daemon(start, router_gate):
    program, gate = router_gate
    daemon = start(llama_server=program, servers={"cpu": cpu(presets("a"))})
    assert daemon.cli("remove", "a").returncode == 0
    interrupt_during_its_reload(daemon, gate, "add", TINY, "--name", "new")
    assert (daemon.server("cpu")["models"], daemon.status()["refused_reload"]) == ([], [])


def test_a_question_that_nobody_answers_does_not_keep_a_key_from_being_removed(make_daemon):
    daemon = make_daemon(key="mine", servers={"cpu": cpu(presets("a", big={"hf": "org/m:Q8_0"}))})
    (daemon.folder / "keys").write_text("mine\nleaked guest\n")
    put_in_cache(daemon.folder / "hub", "org/m", {"m-Q8_0.gguf": sliding_model()})
    terminal, its_end = pty.openpty()
    arguments = [*LLAMASUP, "remove", "big", "--weights", "--config", daemon.config_file]
    with subprocess.Popen(arguments, stdin=its_end, stderr=subprocess.PIPE) as asking:
        try:
            assert asking.stderr.read(6) == b"Delete"
            assert in_background(daemon.cli, "key", "remove", "guest").result(30).returncode == 0
        finally:
            asking.kill()
            os.close(terminal)
            os.close(its_end)
