"""Batches on the real llama-server."""

from contextlib import suppress

import psutil
import pytest

from tests.rig.batches import answer_in, ids_of, request, requests, submit
from tests.rig.daemon import ENDLESS, cpu, gpu, presets, text_of
from tests.rig.waiting import eventually, process_state


@pytest.mark.slow
def test_200_lines_survive_kills_even_while_frozen(start):
    servers = {"card": gpu(presets("small")), "xeon": cpu(presets(big={"parallel": 2}))}
    daemon = start(servers=servers)
    lines = requests(200, "big", tokens=8)
    batch = submit(daemon, lines)
    for done, while_frozen in ((10, False), (40, True), (80, False), (120, False)):
        eventually(lambda done=done: batch.done >= done)
        if while_frozen:
            text_of(daemon.chat("small"))
            assert process_state(daemon.pid("xeon/big")) == "stopped"
            assert batch.wait_for_reason("interactive_session")["paused"]
        stored = batch.done
        pids = [process.pid for process in daemon.processes()]
        assert stored < 200
        daemon.kill()
        eventually(lambda pids=pids: {process_state(pid) for pid in pids} == {"gone"})
        daemon.start()
        assert batch.done >= stored
    ended = batch.wait()
    assert ids_of(batch.outputs()) == ids_of(lines)
    assert (ended["error_file_id"], ended["usage"]["output_tokens"]) == (None, 200 * 8)
    assert daemon.stop() == 0
    eventually(lambda: not daemon.processes())


def test_every_endpoint_runs_and_models_do_not_thrash(start):
    embedder = {"embeddings": "true", "pooling": "mean", "c": 512}
    daemon = start(servers={"xeon": cpu(presets("talk", embed=embedder))})
    bodies = {
        "/v1/embeddings": {"model": "embed", "input": "Hello"},
        "/v1/completions": {"model": "talk", "prompt": "Hello", "max_tokens": 2, "temperature": 0},
        "/v1/responses": {"model": "talk", "input": "Hello", "max_output_tokens": 2, "temperature": 0},
    }
    batches = [
        submit(daemon, [request(f"id-{n}", url=url, body=body) for n in range(20)], endpoint=url)
        for url, body in bodies.items()
    ]
    for batch, field in zip(batches, ("data", "choices", "output"), strict=True):
        assert batch.wait()["usage"]["input_tokens"] >= 20
        assert [field in record["response"]["body"] for record in batch.outputs()] == [True] * 20
    assert daemon.loads() <= 4  # each batch may come just after another's load, but no line causes a swap of its own


def test_an_interactive_request_takes_the_only_slot_from_a_line(start):
    daemon = start(servers={"xeon": cpu(presets(big={"parallel": 1}))})
    batch = submit(daemon, requests(3, "big", tokens=ENDLESS))
    eventually(lambda: batch.summary["running"] == 1)
    assert text_of(daemon.chat("big", headers={"X-Llamasup-Priority": "interactive"}))
    eventually(lambda: batch.summary["running"] == 1)
    assert batch.done == 0
    assert daemon.stop() == 0
    assert "with 0 requests to finish" in daemon.log


def test_a_gpu_batch_is_paused_while_another_model_is_in_interactive_use(start):
    daemon = start(servers={"card": gpu(presets("small", "other"))})
    text_of(daemon.chat("small"))
    assert submit(daemon, requests(3, "other")).wait_for_reason("interactive_first")["paused"]
    assert daemon.loads() == 1


@pytest.mark.slow
def test_a_line_that_keeps_killing_the_child_fails_alone(start):
    daemon = start(servers={"xeon": cpu(presets(big={"parallel": 2}))})
    lines = requests(6, "big", tokens=8)
    batch = submit(daemon, [request("poison", "big", tokens=ENDLESS), *lines])

    def kill_a_child_that_has_worked_for_long():
        """Only the endless line uses this much, so to the daemon it is that line that crashes the child."""
        model = daemon.model("xeon/big")
        if model["state"] == "loaded" and model["running"]:
            with suppress(psutil.NoSuchProcess):
                child = psutil.Process(model["pid"])
                used = sum(child.cpu_times()[:2])
                if used - first_seen.setdefault(child.pid, used) > 0.5:
                    child.kill()
        return batch.summary["ended_at"]

    first_seen = {}
    eventually(kill_a_child_that_has_worked_for_long, 120)
    assert ids_of(batch.errors()) == ["poison"]
    assert ids_of(batch.outputs()) == ids_of(lines)
    assert all(map(answer_in, batch.outputs()))
