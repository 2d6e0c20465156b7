"""What history, usage and the metrics count when requests take an unusual way."""

import time

import pytest

from tests.daemon.continuing.test_stepping_aside import tokens_written
from tests.rig import quick
from tests.rig.batches import request, submit
from tests.rig.cuts import one_slot_server, push_in
from tests.rig.daemon import chat_body, error_of, gpu, presets
from tests.rig.reports import Scraped, explain
from tests.rig.upstream import stay_silent
from tests.rig.waiting import eventually, in_background, throughout


def test_a_batch_line_that_was_put_back_is_counted_whole(start):
    daemon = start(servers=one_slot_server(), pause={"linger": "0s"})
    batch = submit(daemon, [request("line", body=chat_body("plain", 100, "Tell me about rivers."))])
    eventually(lambda: tokens_written(daemon, "plain") > 20)
    push_in(daemon, "cpu/plain").result(60)
    batch.wait()
    [line] = batch.outputs()
    usage = line["response"]["body"]["usage"]
    explained = explain(daemon, line["response"]["request_id"])
    assert [cut["cause"] for cut in explained["continuations"]] == ["put_back"]
    metric = Scraped(daemon)
    counted = {
        "batch": (batch.get()["usage"]["input_tokens"], batch.get()["usage"]["output_tokens"]),
        "explain": (explained["tokens"]["input"], explained["tokens"]["output"]),
        "metrics": (metric("input_tokens_total", origin="batch"), metric("output_tokens_total", origin="batch")),
    }
    assert counted == dict.fromkeys(counted, (usage["prompt_tokens"], usage["completion_tokens"]))


@pytest.mark.parametrize(("size", "outcome"), [(900_000, "queue_full"), (1_100_000, "body_too_large")])
def test_a_request_that_a_limit_on_bodies_turns_away_is_recorded(start, upstream, size, outcome):
    silent = upstream(stay_silent)
    daemon = start(servers={"up": silent.server()}, limits={"body": "1MiB", "queued_bytes": "2MiB"})
    with daemon.unread_chat("up/m", prompt="x" * 900_000), daemon.unread_chat("up/m", prompt="x" * 900_000):
        eventually(lambda: silent.in_flight == 2)
        reply = daemon.chat("up/m", prompt="x" * size)
        assert error_of(reply)[1] == outcome
        assert f'outcome="{outcome}"' in Scraped(daemon).text
        [failed] = quick.as_json(daemon, "history", "--failed")["requests"]
        assert (failed["id"], failed["outcome"]) == (reply.headers["X-Request-Id"], outcome)
        assert failed["id"] in daemon.log


def test_gpu_time_is_divided_among_the_servers_of_one_card(start, vulkan, card):
    daemon = start(servers={"one": vulkan(presets("a")), "two": vulkan(presets("b"))}, env=card.env)
    for model in "ab":
        daemon.admin("load", model=model).raise_for_status()
    began = time.monotonic()
    with daemon.stream("a"), daemon.stream("b"):
        throughout(lambda: daemon.status()["running"] == 2, time.monotonic() - began + 1)
    eventually(lambda: daemon.status()["running"] == 0)
    took = time.monotonic() - began
    assert 0 < sum(row["gpu_seconds"] for row in quick.as_json(daemon, "usage")["rows"]) <= took


def test_a_wait_for_a_slot_is_not_called_swapping_while_another_model_loads(start, load_gate):
    gate = load_gate()
    daemon = start(servers={"gpu": gpu(presets(a={"parallel": 1}, b=gate.options), models_max=2)})
    with daemon.stream("a"):
        loading = in_background(daemon.admin, "load", model="b")
        eventually(lambda: daemon.pid("gpu/b"))
        waiting = in_background(daemon.chat, "a")
        daemon.wait_for_queue(1)
        throughout(lambda: not waiting.done(), 0.2)
    explained = explain(daemon, waiting.result().headers["X-Request-Id"])
    gate.open()
    loading.result()
    assert explained["swapping"] == 0 < explained["queued"]


def test_a_body_that_came_too_slowly_is_recorded_with_the_time_that_it_took(start, upstream):
    daemon = start(servers={"up": upstream().server()}, limits={"client_timeout": "1s"})
    with daemon.connect("POST /v1/chat/completions HTTP/1.1\r\nContent-Length: 100", b"{") as connection:
        assert b" 408 " in connection.recv(999)
    [failed] = quick.as_json(daemon, "history", "--failed")["requests"]
    assert failed["seconds"] >= 0.9
