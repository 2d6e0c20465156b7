"""A port is chosen a moment before its process binds it. Here another program takes it in between."""

import shlex
import socket
from itertools import pairwise

import pytest

from tests.rig.daemon import error_of, gpu, presets, served_by
from tests.rig.parts import llama_server
from tests.rig.program import program
from tests.rig.waiting import eventually, in_background


@pytest.fixture
def taken_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


@pytest.mark.parametrize("says_why", [True, False])
def test_a_router_whose_port_is_taken_starts_on_another(start, tmp_path, taken_port, says_why):
    real = shlex.quote(str(llama_server()))
    first_try = f'{real} "$@" --port {taken_port}' + ("" if says_why else " >/dev/null 2>&1")
    wrapper = tmp_path / "llama-server"
    wrapper.write_text(
        "#!/bin/sh\n"
        f'case "$*" in *--no-models-autoload*) mkdir {tmp_path}/tried && exec {first_try};; esac\n'
        f'exec {real} "$@"\n'
    )
    wrapper.chmod(0o755)
    daemon = start(llama_server=str(wrapper), servers={"gpu": gpu(presets("a"))})
    assert served_by(daemon.chat("a")) == "gpu/a"
    assert ("couldn't bind" in daemon.log) == says_why
    assert "up again" not in daemon.log


def test_a_child_whose_port_is_taken_is_loaded_on_another(start, load_gate):
    gate = load_gate()
    daemon = start(servers={"gpu": gpu(presets(a=gate.options))})
    waiter = in_background(daemon.chat, "a")
    [first] = eventually(daemon.children)
    port = int(dict(pairwise(first.cmdline()))["--port"])
    with socket.socket() as thief:
        thief.bind(("127.0.0.1", port))
        gate.open()
        eventually(lambda: waiter.done() or set(daemon.children()) - {first})
        assert not waiter.done(), waiter.result().text
        gate.open()
        assert served_by(waiter.result()) == "gpu/a"


def speak_to_a_program(start, script):
    """`script` starts the program with `$command`. It has the chosen port in `$1`."""
    words = shlex.join(program()["command"][:-1])
    command = ["sh", "-c", f"command='{words}'; {script}", "sh", "{port}"]
    daemon = start(servers={"tts": program(command=command)})
    return daemon.http.post("/v1/audio/speech", json={"model": "m", "input": "Hello"})


def test_a_program_whose_port_is_taken_is_started_on_another(start, tmp_path, taken_port):
    script = f"mkdir {tmp_path}/tried && exec $command {taken_port}; exec $command $1"
    assert served_by(speak_to_a_program(start, script)) == "tts/m"


def test_a_program_that_always_wants_a_taken_port_fails_after_two_tries(start, tmp_path, taken_port):
    reply = speak_to_a_program(start, f"echo >> {tmp_path}/tries; exec $command {taken_port}")
    assert error_of(reply) == (502, "load_failed")
    assert "Address already in use" in reply.text
    assert (tmp_path / "tries").read_text() == "\n\n"
