"""`command` servers: whisper.cpp, a llama-server with no router, and a stand-in for other programs' ways."""

import os
import signal
from pathlib import Path

import httpx
import openai
import psutil
import pytest

from llamasup.config.units import MIB
from tests.rig.batches import requests, submit
from tests.rig.cards import put
from tests.rig.daemon import cpu, error_of, gpu, is_whole, presets, served_by
from tests.rig.fleet import started_hosts
from tests.rig.parts import CHAT, TINY, VULKAN, conda_llama_server, llama_server
from tests.rig.program import SOUND, SUBTITLES, program
from tests.rig.trained import SPOKEN, whisper_model, whisper_server
from tests.rig.waiting import eventually, in_background, process_state, stopped, throughout

SPEECH = "/v1/audio/speech"
IMAGES = "/v1/images/generations"


def fork(**settings):
    words = [llama_server(), "-m", TINY, "--port", "{port}", "-t", 1, "-c", 2048, "--context-shift"]
    return {"device": "cpu", "command": list(map(str, words)), "model": "forked", "context": 2048} | settings


def sdk(daemon):
    return openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="none", max_retries=0)


def speak(daemon, text="Hello", **options):
    return daemon.http.post(SPEECH, json={"model": "m", "input": text}, **options)


def family_of(daemon, target="tts/m"):
    pid = daemon.pid(target)
    return [pid, *(child.pid for child in psutil.Process(pid).children())]


def are_gone(pids):
    return all(process_state(pid) == "gone" for pid in pids)


def test_whisper_transcribes_real_speech_and_takes_turns_with_a_chat_model(start, vulkan, speech):
    whisper = {
        "device": "gpu",
        "command": [str(whisper_server()), "-m", str(whisper_model()), "-t", "1", "-ac", "512", "--port", "{port}"],
        "model": "whisper",
        "memory": "1GiB",
        "routes": ["/v1/audio/transcriptions"],
        "env": VULKAN,
    }
    chat = {"model": CHAT, "ngl": 1, "fa": "off", "no-warmup": "true", "op-offload": "false"}
    daemon = start(llama_server=str(conda_llama_server()), servers={"gpu": vulkan(presets(chat=chat)), "stt": whisper})
    transcriptions = sdk(daemon).audio.transcriptions
    daemon.admin("load", model="chat").raise_for_status()

    assert SPOKEN in transcriptions.create(model="whisper", file=speech).text.lower()
    assert "gpu/chat: unloaded: making room for stt/whisper" in daemon.log
    assert transcriptions.create(model="whisper", file=speech, response_format="srt").startswith("1\n00:00:00")
    pid = daemon.pid("stt/whisper")
    assert served_by(daemon.chat("chat", 1)) == "gpu/chat"
    assert process_state(pid) == "gone"


def test_a_fork_with_no_router_serves_pools_batches_and_streams_and_fails_over(start):
    routes = ["/v1/chat/completions", "/v1/messages", "/v1/messages/count_tokens"]
    servers = {"fork": fork(priority="interactive", idle_unload="1s", routes=routes), "cpu": cpu(presets("spare"))}
    daemon = start(servers=servers, pools={"p": {"use": ["fork/forked", "cpu/spare"]}})
    assert not daemon.pid("fork/forked")
    assert served_by(daemon.chat("p", prompt="a secret")) == "fork/forked"
    assert is_whole(daemon.chat("p", stream=True))
    message = {"model": "forked", "max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]}
    assert served_by(daemon.http.post("/v1/messages", json=message)) == "fork/forked"
    assert submit(daemon, requests(3, "forked", max_tokens=2)).wait()["request_counts"]["completed"] == 3
    assert 'llamasup_server_up{server="fork"} 1.0' in daemon.http.get("/metrics").text
    with daemon.stream("forked") as lines:
        os.kill(daemon.pid("fork/forked"), signal.SIGKILL)
        assert "killed by signal 9" in list(lines)[-1]
    assert served_by(daemon.chat("p")) == "fork/forked"
    eventually(lambda: "fork/forked: unloaded: idle" in daemon.log)

    servers["fork"]["command"][2] = "missing.gguf"
    daemon.reload(servers=servers)
    assert served_by(daemon.chat("p")) == "cpu/spare"
    assert "fork/forked: failed to load: it exited with status 1" in daemon.log
    failure = next(line for line in daemon.log.splitlines() if "fork/forked: failed to load" in line)
    assert "'missing.gguf' (No such file or directory)" in failure


def test_sound_subtitles_forms_and_pictures_arrive_intact_however_long_they_take(start):
    daemon = start(servers={"tts": program()}, pools={"p": {"use": ["tts/m"]}}, keep_alive="100ms")
    client = sdk(daemon)
    assert client.audio.speech.create(model="p", voice="alloy", input="0.4").content == SOUND
    subtitles = client.audio.transcriptions.create(model="p", file=("a.wav", SOUND), response_format="srt")
    assert subtitles == SUBTITLES.decode()
    picture = client.images.generate(model="p", prompt="0.4")
    assert (picture.data[0].b64_json, picture.model) == ("AAAA", "m")
    assert [event.type for event in client.images.generate(model="p", prompt="0.4", stream=True)] == [
        "image_generation.completed"
    ]
    assert SOUND.hex() in client.images.edit(model="p", prompt="secret", image=("a.png", SOUND)).got
    assert daemon.http.post(IMAGES, json={"model": "p", "prompt": "now", "raw": True}).content == SOUND
    with pytest.raises(httpx.TransportError):
        daemon.http.post(IMAGES, json={"model": "p", "prompt": "0.4", "raw": True})
    assert "asked:" not in daemon.log


def test_all_that_lists_a_target_knows_what_it_can_do(make_daemon):
    servers = {"gpu": gpu(presets("a"), host="athena"), "tts": program(routes=[SPEECH], host="beast")}
    servers["stt"] = program(routes=["/v1/audio/transcriptions"], model="ears", host="beast")
    beast, athena = started_hosts(make_daemon, servers=servers, pools={})
    eventually(lambda: athena.server("tts")["state"] == "up")
    listed = {entry["id"]: entry for entry in athena.http.get("/v1/models").json()["data"]}
    assert (listed["m"]["use"], listed["m"]["routes"], listed["a"]["use"]) == ("speech", [SPEECH], "chat")
    for daemon in (athena, beast):
        assert error_of(reply := daemon.chat("m")) == (400, "bad_request")
        assert f"only {SPEECH}" in reply.text
    assert athena.http.post(IMAGES, json={"model": "a", "prompt": "x"}).status_code == 400
    assert athena.loads() == beast.loads() == 0
    assert "export AUDIO_STT_MODEL=ears" in athena.cli("connect", "open-webui").stdout
    assert speak(athena).content == SOUND
    probed = athena.cli("probe", "--yes")
    assert (probed.returncode, probed.stdout.count("alive")) == (0, 3), probed.stdout


def test_a_program_and_its_helpers_are_frozen_together_and_die_with_the_daemon(start):
    tts = program("helper", priority="background", stop_command=["touch", "stopped-{port}"])
    daemon = start(servers={"gpu": gpu(presets("a")), "tts": tts})
    speaking = in_background(speak, daemon, "60")
    eventually(lambda: daemon.model("tts/m").get("running"))
    family = family_of(daemon)
    mark = daemon.folder / f"stopped-{psutil.Process(family[0]).cmdline()[3]}"
    served_by(daemon.chat("a"))
    eventually(lambda: [process_state(pid) for pid in family] == ["stopped", "stopped"])
    daemon.kill()
    eventually(lambda: are_gone(family) and mark.exists() and speaking.exception())

    mark.unlink()  # as if systemd had killed the stop command along with the daemon
    daemon.start()
    assert mark.exists()
    mark.unlink()
    daemon.stop()
    daemon.start()
    assert not mark.exists()


def test_an_unload_a_crash_and_a_stop_end_even_a_helper_that_has_set_itself_apart(start):
    daemon = start(servers={"tts": program("helper", "apart", stop_command=["sh", "-c", "echo >> stops"])})

    def crash():
        os.kill(daemon.pid("tts/m"), signal.SIGKILL)
        eventually(lambda: daemon.log.count("tts/m: unloaded") == 2)

    for end in (lambda: daemon.admin("unload"), crash, daemon.stop):
        speak(daemon).raise_for_status()
        family = family_of(daemon)
        end()
        assert (len(family), are_gone(family)) == (2, True)
    assert (daemon.folder / "stops").read_text() == "\n\n\n"


def test_a_program_behind_a_wrapper_script_gets_sigterm_and_time_to_exit(start):
    wrapped = ["sh", "-c", '"$@"; echo ended', "wrapper", *program("tidy")["command"]]
    daemon = start(servers={"tts": program(command=wrapped)})
    speak(daemon).raise_for_status()
    daemon.admin("unload").raise_for_status()
    assert (daemon.folder / "tidied").exists()


def test_a_program_that_fails_its_health_check_is_replaced(start):
    daemon = start(servers={"tts": program(stall_timeout="1s"), "lost": program(model="lost", health="/ready")})
    speak(daemon).raise_for_status()
    family = family_of(daemon)
    (daemon.folder / "unwell").touch()
    eventually(lambda: are_gone(family))
    (daemon.folder / "unwell").unlink()
    assert "/health gave no 200" in daemon.log
    assert speak(daemon).content == SOUND
    assert "set `health` to a path that it serves" in daemon.admin("load", model="lost").text


@pytest.mark.slow
def test_a_program_with_a_slow_health_check_loads_and_is_kept(start):
    daemon = start(servers={"tts": program("slow", load_timeout="15s", stall_timeout="4400ms")})
    daemon.admin("load", model="m").raise_for_status()
    family = family_of(daemon)
    throughout(lambda: not are_gone(family), 6.5)  # two checks that ran out of time would end it after 6 s


def test_a_program_that_takes_more_than_it_declared_is_charged_what_it_takes(start, card):
    put(card.proc / "self/cgroup", "0::/ours")
    put(card.sys / "fs/cgroup/ours/memory.max", 300 * MIB)
    servers = {"tts": program("greedy", "forked", memory="50MiB"), "other": program(model="other", memory="150MiB")}
    daemon = start(servers=servers, env=card.env)
    speak(daemon).raise_for_status()
    eventually((daemon.state / "measurements.json").exists)
    assert daemon.cli_json("check")["models"][0]["source"] == "measured"
    assert 200 * MIB < daemon.model("tts/m")["memory_bytes"] < 250 * MIB  # what its processes share counts once
    daemon.admin("load", model="other").raise_for_status()
    assert "tts/m: unloaded: making room for other/other" in daemon.log


def test_a_containers_ram_counts_as_ours_although_only_its_client_can_be_measured(start, card):
    put(card.proc / "self/cgroup", "0::/ours")
    put(card.sys / "fs/cgroup/ours/memory.max", 1024 * MIB)
    box = program(memory="700MiB", stop_command=["sh", "-c", f"echo anon 0 > {card.sys}/fs/cgroup/ours/memory.stat"])
    rival = program(model="rival", memory="700MiB", vram_wait="0s")
    daemon = start(servers={"box": box, "rival": rival}, env=card.env)
    speak(daemon).raise_for_status()
    put(card.sys / "fs/cgroup/ours/memory.stat", f"anon {650 * MIB}")
    daemon.admin("load", model="rival").raise_for_status()
    assert "box/m: unloaded: making room for rival/rival" in daemon.log


def test_a_card_is_found_without_llama_cpp(start, card):
    servers = {name: program(device="gpu", model=name, memory="600MiB") for name in ("one", "two")}
    daemon = start(servers=servers, llama_server="/nonexistent/llama-server", env=card.env)
    for model in servers:
        daemon.admin("load", model=model).raise_for_status()
    assert "one/one: unloaded: making room for two/two" in daemon.log
    assert daemon.server("two")["memory"]["total_bytes"] == 2048 * MIB


def test_a_reload_can_turn_a_router_into_a_program_and_back_under_a_running_answer(start):
    daemon = start(servers={"x": cpu(presets("forked"))})
    with daemon.stream("forked") as lines:
        daemon.reload(servers={"x": fork()})
        assert served_by(daemon.chat("forked")) == "x/forked"
        assert daemon.server("x")["engine"] == "command"
        assert next(lines).startswith("data: ")
    eventually(lambda: not daemon.processes())
    pid = daemon.pid("x/forked")
    daemon.configure(servers={"x": fork(command=["no-such-program", "{port}"])})
    assert "serves now, and would stop: no-such-program is not on PATH" in daemon.admin("reload").text
    daemon.reload(servers={"x": cpu(presets("forked"))})
    assert served_by(daemon.chat("forked")) == "x/forked"
    eventually(lambda: process_state(pid) == "gone")


def test_a_reload_warns_of_a_new_program_that_cannot_fit_and_keeps_a_model_from_a_missing_one(start):
    daemon = start(servers={"x": cpu(presets("forked"))})
    daemon.configure(servers={"x": cpu(presets("forked")), "tts": program(memory="100TiB")})
    [warning] = daemon.admin("reload").raise_for_status().json()["problems"]
    assert warning["severity"] == "warning"
    assert warning["message"].startswith("m does not fit tts")
    assert "tts" in Path(warning["file"]).read_text().splitlines()[warning["line"] - 1]

    daemon.configure(servers={"x": fork(command=["no-such-program", "{port}"])})
    assert "servers.x: serves now, and would stop: no-such-program" in daemon.admin("reload").text
    assert served_by(daemon.chat("forked")) == "x/forked"


def test_a_reload_keeps_a_program_from_a_missing_one_although_the_model_is_renamed(start):
    daemon = start(servers={"tts": program()})
    daemon.configure(servers={"tts": program(command=["no-such-program", "{port}"], model="newer")})
    assert "serves now, and would stop: no-such-program" in daemon.admin("reload").text
    assert served_by(speak(daemon)) == "tts/m"


def test_a_process_that_has_closed_its_port_and_not_exited_is_replaced_with_no_error(start):
    daemon = start(servers={"tts": program()})
    speak(daemon, "close").raise_for_status()
    assert speak(daemon).content == SOUND
    assert "it has closed its port" in daemon.log


def test_a_server_that_replaced_a_draining_namesake_keeps_its_name_in_messages_about_other_servers(start, card):
    other = program(device="gpu", model="other", memory="600MiB")
    daemon = start(servers={"x": cpu(presets("m")), "other": other}, env=card.env)
    with daemon.stream("m"):
        daemon.reload(servers={"x": program(device="gpu", memory="600MiB"), "other": other})
        daemon.admin("load", model="other/other").raise_for_status()
        daemon.admin("load", model="x/m").raise_for_status()
    assert "other/other: unloaded: making room for x/m" in daemon.log


def test_putting_a_removed_program_back_lets_the_old_one_finish_and_stop_first(start, tmp_path):
    stops = tmp_path / "stops"
    servers = {"voice": program(stop_command=["touch", str(stops)]), "cpu": cpu(presets("a"))}
    daemon = start(servers=servers)
    daemon.admin("load", model="voice/m").raise_for_status()
    with stopped(daemon.pid("voice/m")):
        answer = in_background(daemon.http.post, "/v1/audio/speech", json={"model": "m", "input": "Hello"})
        eventually(lambda: daemon.model("voice/m")["running"])
        daemon.reload(servers={"cpu": servers["cpu"]})
        daemon.reload(servers=servers)
        later = in_background(daemon.http.post, "/v1/audio/speech", json={"model": "m", "input": "Hello"})
        throughout(lambda: not (stops.exists() or daemon.pid("voice/m")), 0.5)
    assert [served_by(each.result(20)) for each in (answer, later)] == ["voice/m"] * 2
    assert stops.exists()
    assert (daemon.state / "running-voice.json").exists()
