"""Processes that die, hang or fail to start."""

import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import openai
import psutil
import pytest

from llamasup.llama.build import find_build
from tests.rig.daemon import CHAT_PATH, chat_body, cpu, error_of, gpu, presets, run_cli, served_by
from tests.rig.parts import TINY, llama_server
from tests.rig.ports import free_port
from tests.rig.small_models import without_a_tensor
from tests.rig.waiting import eventually, in_background, process_state


def endless_sdk_stream(daemon):
    client = openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="none", max_retries=0)
    extras = {"ignore_eos": True}
    messages = chat_body("a")["messages"]
    stream = client.chat.completions.create(model="a", messages=messages, stream=True, temperature=0, extra_body=extras)
    next(stream)
    return stream


@pytest.mark.parametrize("victim", ["children", "routers"])
def test_a_killed_process_raises_in_the_sdk_and_the_next_request_works(start, victim):
    daemon = start(servers={"gpu": gpu(presets("a"))}, continue_streams=False)
    for _ in range(2):
        stream = endless_sdk_stream(daemon)
        for process in getattr(daemon, victim)():
            process.kill()
        with pytest.raises(openai.APIError, match="gpu/a broke off its answer"):
            list(stream)
        assert served_by(daemon.chat("a")) == "gpu/a"
    eventually(lambda: (len(daemon.children()), len(daemon.routers())) == (1, 1))


@pytest.mark.parametrize("victim", ["children", "routers"])
def test_a_process_killed_while_idle_costs_the_next_request_nothing(start, victim):
    daemon = start(servers={"gpu": gpu(presets("a"))})
    for _ in range(3):
        served_by(daemon.chat("a"))
        for process in getattr(daemon, victim)():
            process.kill()
    assert served_by(daemon.chat("a")) == "gpu/a"


def test_a_child_killed_twice_while_loading_fails_its_waiters_and_is_loaded_again(start, load_gate):
    gate = load_gate()
    daemon = start(servers={"gpu": gpu(presets(a=gate.options))})
    waiter = in_background(daemon.chat, "a")
    first = eventually(lambda: daemon.pid("gpu/a"))
    os.kill(first, signal.SIGKILL)
    second = eventually(lambda: (pid := daemon.pid("gpu/a")) != first and pid)
    assert not waiter.done()
    os.kill(second, signal.SIGKILL)
    assert error_of(waiter.result()) == (502, "load_failed")
    eventually(lambda: not daemon.children())
    in_background(gate.open)
    assert served_by(daemon.chat("a")) == "gpu/a"


def test_a_load_that_is_stuck_times_out_and_is_tried_again(start, load_gate):
    gate = load_gate()
    daemon = start(servers={"gpu": gpu(presets(a=gate.options), load_timeout="1s")})
    reply = daemon.chat("a")
    assert error_of(reply) == (502, "load_failed")
    assert "load_timeout" in reply.text
    eventually(lambda: not daemon.children())
    daemon.reload(servers={"gpu": gpu(presets(a=gate.options))})
    in_background(gate.open)
    assert served_by(daemon.chat("a")) == "gpu/a"


def test_a_failed_load_gives_llama_cpps_reason_and_works_once_the_file_is_whole(start, tmp_path):
    weights = without_a_tensor(tmp_path / "bad.gguf")
    daemon = start(servers={"gpu": gpu(presets("b", a={"model": weights}))})
    reply = daemon.chat("a")
    assert error_of(reply) == (502, "load_failed")
    assert "output_norm.weight" in reply.text
    assert reply.headers["x-should-retry"] == "false"
    assert "[gpu/a]" in daemon.log
    assert served_by(daemon.chat("b")) == "gpu/b"
    weights.write_bytes(TINY.read_bytes())
    assert served_by(daemon.chat("a")) == "gpu/a"


def test_a_file_that_is_cut_short_evicts_nothing_and_is_available_once_it_is_whole(start, tmp_path):
    whole = TINY.read_bytes()
    cut = whole[: len(whole) * 2 // 3]  # past the header
    weights = tmp_path / "cut.gguf"
    shards = [tmp_path / f"split-0000{number}-of-00002.gguf" for number in (1, 2)]
    for path in (weights, shards[0]):
        path.write_bytes(whole)
    shards[1].write_bytes(cut)
    daemon = start(servers={"gpu": gpu(presets("b", a={"model": weights}, split={"model": shards[0]}))})
    assert f"{shards[1]} is incomplete" in daemon.model("gpu/split")["reason"]
    assert served_by(daemon.chat("b")) == "gpu/b"

    weights.write_bytes(cut)
    reply = daemon.chat("a")
    assert error_of(reply) == (502, "load_failed")
    assert f"{weights} is incomplete" in reply.text
    assert daemon.model("gpu/b")["state"] == "loaded"
    assert daemon.model("gpu/a")["state"] == "unavailable"
    weights.write_bytes(whole)
    assert served_by(daemon.chat("a")) == "gpu/a"


@contextmanager
def stalled(path):
    """Makes other processes wait when they open the file, as a stalled mount does, by holding a lease on it."""

    def take_lease():
        with suppress(BlockingIOError):  # the daemon has the file open
            return fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK) == 0

    with path.open("rb") as file:
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # the usual SIGIO would end this process
        eventually(take_lease)
        yield


def test_files_that_do_not_answer_hold_up_no_other_model_and_few_threads(start, tmp_path):
    files = {f"far{number}": tmp_path / f"far{number}.gguf" for number in range(40)}
    for path in files.values():
        path.write_bytes(b"GGUF\3")
    late = tmp_path / "late.gguf"
    models = presets("good", late={"model": late}, **{name: {"model": path} for name, path in files.items()})
    daemon = start(servers={"gpu": gpu(models)})
    threads_before = psutil.Process(daemon.process.pid).num_threads()
    with ExitStack() as stack:
        for path in files.values():
            stack.enter_context(stalled(path))
        assert error_of(in_background(daemon.chat, "far0").result(10)) == (502, "load_failed")
        late.write_bytes(TINY.read_bytes())
        assert served_by(daemon.chat("late")) == "gpu/late"

        replies = [in_background(daemon.chat, name) for name in files]
        assert {error_of(reply.result(10)) for reply in replies} == {(502, "load_failed")}
        assert served_by(in_background(daemon.chat, "good").result(20)) == "gpu/good"
        assert psutil.Process(daemon.process.pid).num_threads() < threads_before + len(files) / 2
        in_background(daemon.stop).result(20)


def test_weights_that_turn_up_together_are_all_found_by_their_first_requests(start, tmp_path):
    files = {name: tmp_path / f"{name}.gguf" for name in "abc"}
    daemon = start(servers={"gpu": gpu(presets(**{name: {"model": path} for name, path in files.items()}))})
    for path in files.values():
        path.write_bytes(TINY.read_bytes())
    replies = [in_background(daemon.chat, name) for name in files]
    assert [served_by(reply.result(45)) for reply in replies] == ["gpu/a", "gpu/b", "gpu/c"]


@pytest.mark.slow
def test_a_wedged_child_that_ignores_sigterm_is_replaced(start):
    daemon = start(servers={"gpu": gpu(presets("a"), stall_timeout="1s")})
    daemon.chat("a")
    os.kill(pid := daemon.pid("gpu/a"), signal.SIGSTOP)
    assert served_by(daemon.chat("a")) == "gpu/a"
    assert process_state(pid) == "gone"
    assert "made no progress" in daemon.log


@pytest.mark.slow
def test_a_long_silent_answer_is_not_taken_for_a_stall(start):
    daemon = start(servers={"gpu": gpu(presets("a"), stall_timeout="400ms")})
    assert daemon.chat("a", 5000).json()["usage"]["completion_tokens"] == 5000
    assert daemon.loads() == 1
    command = daemon.routers()[0].cmdline()
    assert int(command[command.index("--timeout") + 1]) > 24 * 3600


@pytest.mark.slow
def test_a_wedged_router_is_replaced(start):
    daemon = start(servers={"gpu": gpu(presets("a", "b"))})
    daemon.chat("a")
    (router,) = daemon.routers()
    router.suspend()
    assert served_by(daemon.chat("b")) == "gpu/b"
    assert process_state(router.pid) == "gone"


@pytest.mark.slow
def test_a_lost_gpu_restarts_the_child_with_backoff_but_a_client_cannot_fake_one(start, tmp_path):
    template = tmp_path / "lost.jinja"
    template.write_text(
        "{% for m in messages %}{% if m.content.startswith('crash') %}"
        "{{ raise_exception('vk::Queue::submit: Error' + 'DeviceLost') }}{% endif %}{{ m.content }}{% endfor %}"
    )
    options = {"chat-template-file": template}
    if "skip-chat-parsing" in find_build(str(llama_server()), {}).options:  # or a template's exception is a 400
        options["skip-chat-parsing"] = "true"
    daemon = start(servers={"gpu": gpu(presets(a=options))})
    assert daemon.chat("a", prompt="crash: ErrorDeviceLost").status_code == 500
    escaped = json.dumps(chat_body("a", prompt="crash: ErrorDeviceLost")).replace("Lost", "\\u004cost")
    assert daemon.http.post(CHAT_PATH, content=escaped).status_code == 500
    assert daemon.loads() == 1
    last = eventually(lambda: (reply := daemon.chat("a", prompt="crash")).status_code == 502 and reply)
    assert "lost its GPU" in last.text
    assert "next try in" in last.text
    assert 1 < daemon.loads() < 8


def test_nothing_of_ours_outlives_a_sigkill_and_a_strangers_server_is_untouched(start, tmp_path):
    command = [llama_server(), "-m", TINY, "--port", str(free_port()), "-t", "1"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as stranger:
        try:
            daemon = start(servers={"gpu": gpu(presets("a")), "cpu": cpu(presets("big"))})
            with daemon.stream("big"):
                daemon.chat("a")
                assert process_state(daemon.pid("cpu/big")) == "stopped"
                assert len(daemon.children()) == 2
                daemon.kill()
                eventually(lambda: not daemon.processes())
            assert served_by(daemon.start().chat("a")) == "gpu/a"
            assert stranger.poll() is None
        finally:
            stranger.kill()


def test_sigterm_lets_answers_and_waiters_finish(start):
    daemon = start(servers={"gpu": gpu(presets("a", "b"))})
    with daemon.stream("a", 1500) as lines:
        waiter = in_background(daemon.chat, "b")
        daemon.wait_for_queue(1)
        daemon.process.terminate()
        assert list(lines)[-1] == "data: [DONE]"
    assert served_by(waiter.result()) == "gpu/b"
    assert daemon.process.wait(30) == 0
    daemon.assert_no_processes()


def test_an_answer_that_outlasts_the_drain_ends_in_an_error(start):
    daemon = start(servers={"gpu": gpu(presets("a"))}, drain_timeout="200ms")
    with daemon.stream("a") as lines:
        daemon.process.terminate()
        assert '"code": "shutting_down"' in list(lines)[-1]
    assert daemon.process.wait(30) == 0


def test_a_second_signal_ends_the_drain(start):
    daemon = start(servers={"gpu": gpu(presets("a"))}, drain_timeout="1h")
    with daemon.stream("a") as lines:
        daemon.process.terminate()
        eventually(lambda: "stopping, with 1 requests" in daemon.log)
        daemon.process.terminate()
        assert '"code": "shutting_down"' in list(lines)[-1]
    assert daemon.process.wait(30) == 0


def test_routers_get_a_session_of_their_own_and_a_clean_environment(start):
    leaks = {"LLAMA_ARG_MODEL": "x", "NOTIFY_SOCKET": "@nobody", "DEEPSEEK_API_KEY": "secret", "HF_TOKEN": "secret"}
    inherited = leaks | {"NEO_CACHE_DIR": "/nonexistent"}
    daemon = start(servers={"gpu": gpu(presets("a"), env={"GGML_VK_VISIBLE_DEVICES": "", "MINE": "1"})}, env=inherited)
    daemon.chat("a")
    (router,) = daemon.routers()
    (child,) = daemon.children()
    assert os.getsid(router.pid) == router.pid
    assert leaks.keys().isdisjoint(child.environ())
    assert child.environ().items() >= {"MINE": "1", "NEO_CACHE_DIR": "/nonexistent"}.items()
    assert child.environ()["LLAMA_API_KEY"] not in " ".join(router.cmdline() + child.cmdline()) + daemon.log


def test_prompts_are_not_logged(start, each_build):
    daemon = start(llama_server=each_build, servers={"gpu": gpu(presets("a"))})
    system = "x-anthropic-billing-header: swordfish"
    daemon.http.post("/v1/messages", json=chat_body("a", system=system))
    daemon.chat("a", 8, grammar='root ::= "swordfish\\nswordfish " root', response_format={"type": "json_object"})
    daemon.chat("a", tools=[{"type": "swordfish\n[1] swordfish"}])
    daemon.chat("a", prompt="swordfish")
    daemon.chat("a", messages=[{"role": "user", "content": [{"type": "swordfish"}]}])
    daemon.chat("a", messages=[{"swordfish": 1}])
    daemon.chat("a", grammar="swordfish ::= (")
    daemon.stop()
    assert "swordfish" not in daemon.log


def refusal_to_start(daemon):
    result = run_cli("serve", "--config", daemon.config_file)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


def test_a_port_in_use_is_one_line(make_daemon):
    with socket.create_server(("127.0.0.1", port := free_port())):
        line = refusal_to_start(make_daemon(servers={"gpu": gpu(presets("a"), port=port)}))
    assert f"servers.gpu.port: 127.0.0.1:{port} is in use" in line


def test_a_second_daemon_on_one_state_folder_is_one_line(start, make_daemon):
    first = start(servers={"gpu": gpu(presets("a"))})
    assert f"(pid {first.process.pid})" in refusal_to_start(make_daemon(state_dir=str(first.state)))
    assert first.cli("load", "a").returncode == 0


def test_a_missing_binary_and_one_without_router_mode_are_one_line(make_daemon, tmp_path):
    old = tmp_path / "llama-server"
    daemon = make_daemon(llama_server=str(old), servers={"gpu": gpu(presets("a"))})
    assert "is not an executable file" in refusal_to_start(daemon)
    old.write_text(f"#!/bin/sh\n'{llama_server()}' \"$@\" | grep -v -e --models-\n")
    old.chmod(0o755)
    assert "has no router mode" in refusal_to_start(daemon)


@pytest.mark.slow
def test_a_hung_decode_is_noticed_though_other_threads_still_answer(start, each_build):
    """Only the thread that decodes is held, as by a driver call that never returns."""
    daemon = start(llama_server=each_build, servers={"gpu": gpu(presets("a"), stall_timeout="2s")})
    with daemon.stream("a", sse_ping_interval=1) as lines, main_thread_held(pid := daemon.pid("gpu/a")):
        in_background(list, lines)
        eventually(lambda: "made no progress" in daemon.log)
    eventually(lambda: process_state(pid) == "gone")
    assert served_by(daemon.chat("a")) == "gpu/a"


@contextmanager
def main_thread_held(pid):
    """The hold ends with the process that traces, so the kernel does not wait for us to reap what is killed."""
    script = f"""
import ctypes, sys
ptrace = ctypes.CDLL(None).ptrace
ptrace.argtypes = [ctypes.c_long] * 4
SEIZE, INTERRUPT = 0x4206, 0x4207
print(ptrace(SEIZE, {pid}, 0, 0) or ptrace(INTERRUPT, {pid}, 0, 0), flush=True)
sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as tracer:
        if int(tracer.stdout.readline()):
            pytest.skip("needs the right to trace another process")
        yield
