"""A program with a `stop_command` that a reload replaces while it answers."""

import pytest

from tests.rig.daemon import served_by
from tests.rig.program import program
from tests.rig.waiting import eventually, in_background, process_state

BACKGROUND = {"X-Llamasup-Priority": "background"}


def speak(daemon, text="Hello", model="m", headers=None):
    return daemon.http.post("/v1/audio/speech", json={"model": model, "input": text}, headers=headers)


@pytest.mark.parametrize("keep_loaded", [[], ["m"]])
def test_a_program_that_moves_to_the_gpu_under_a_background_answer_serves_a_person(start, card, keep_loaded):
    settings = {"memory": "100MiB", "stop_command": ["true"], "keep_loaded": keep_loaded}
    daemon = start(servers={"voice": program(**settings)}, env=card.env, pause={"linger": "0s"})
    daemon.admin("load", model="voice/m").raise_for_status()
    background = in_background(speak, daemon, "2", headers=BACKGROUND)
    eventually(lambda: daemon.model("voice/m")["running"])
    daemon.reload(servers={"voice": program(device="gpu", **settings)})
    person = in_background(speak, daemon)
    assert [served_by(each.result(30)) for each in (person, background)] == ["voice/m"] * 2


def test_a_kept_programs_new_model_is_not_stopped_by_the_old_ones_stop_command(start, tmp_path):
    def voice(model):
        # These act like `docker run --name voice` and `docker stop voice`.
        named = ["sh", "-c", f'echo $$ > {tmp_path}/pid; exec "$@"', "sh", *program()["command"]]
        stop = ["sh", "-c", f"kill $(cat {tmp_path}/pid)"]
        return {"voice": program(command=named, stop_command=stop, model=model, keep_loaded=[model])}

    daemon = start(servers=voice("v1"))
    eventually(lambda: daemon.model("voice/v1")["state"] == "loaded")
    old_answer = in_background(speak, daemon, "2", "v1")
    eventually(lambda: daemon.model("voice/v1")["running"])
    daemon.reload(servers=voice("v2"))
    new_answer = in_background(speak, daemon, "2", "v2")
    assert [served_by(each.result(40)) for each in (old_answer, new_answer)] == ["voice/v1", "voice/v2"]
    assert "stopped working" not in daemon.log


def test_a_program_that_gains_a_stop_command_starts_only_once_the_old_one_has_stopped(start, card):
    daemon = start(servers={"voice": program(memory="100MiB")}, env=card.env)
    daemon.admin("load", model="voice/m").raise_for_status()
    old_pid = daemon.pid("voice/m")
    old_answer = in_background(speak, daemon, "2")
    eventually(lambda: daemon.model("voice/m")["running"])
    daemon.reload(servers={"voice": program(device="gpu", memory="100MiB", stop_command=["true"])})
    assert served_by(speak(daemon)) == "voice/m"
    assert process_state(old_pid) == "gone"
    assert served_by(old_answer.result()) == "voice/m"


def test_a_key_that_may_not_swap_is_served_by_a_program_that_a_reload_has_moved(make_daemon, card):
    settings = {"memory": "100MiB", "stop_command": ["true"]}
    clients = {"editor": {"may_swap": False}}
    daemon = make_daemon(key="mine", servers={"voice": program(**settings)}, clients=clients, env=card.env)
    (daemon.folder / "keys").write_text("mine\ntheirs editor\n")
    daemon.start().admin("load", model="voice/m").raise_for_status()
    in_background(speak, daemon, "2")
    eventually(lambda: daemon.model("voice/m")["running"])
    daemon.reload(servers={"voice": program(device="gpu", **settings)})
    assert served_by(speak(daemon, headers={"Authorization": "Bearer theirs"})) == "voice/m"
