"""llamasup beside the bare router, its own child, and Ollama and LiteLLM where they are on PATH.

Rivals take turns within one run, and each figure is a median, so only the ratios mean anything.
"""

import argparse
import compileall
import json
import os
import secrets
import statistics
import time
from contextlib import ExitStack

import psutil
import uvloop

import llamasup
from bench import rivals
from bench.measuring import Endpoint, child_of, compare_next_turns, in_turns, report, there_and_back, url_of_child
from bench.wire import answers_per_second
from bench.workshop import print_row, scratch, tiny_model
from tests.rig.daemon import CHAT_PATH, LLAMASUP, Daemon, chat_body, cpu, gpu, is_whole, presets
from tests.rig.parts import CHAT
from tests.rig.storm import swap_storm
from tests.rig.waiting import eventually, in_background

KEY = f"sk-{secrets.token_hex(32)}"


def tiny(fit="off"):
    """Returns the options of a tiny model with SmolLM2's whole vocabulary. The tests' tiny model has a quarter."""
    return {"model": tiny_model(seed=0), "fit": fit}


def one_token(folder):
    text = presets(a=tiny())
    with Daemon(folder, servers={"gpu": gpu(text)}) as daemon, rivals.bare_router(folder, text) as bare:
        ours = Endpoint(daemon.url)
        theirs = Endpoint(bare.url, Connection="close")
        for name, padding, goal in (("small", "", 1.0), ("200 KB", "lorem ipsum\n" * 17_000, 0.85)):
            body = chat_body("a", 1, user=padding)
            times = in_turns(1000, lambda body=body: 1000 * ours.ask(body), lambda body=body: 1000 * theirs.ask(body))
            report(f"One token, {name} request; against the bare router", *times, "ms", at_most=goal)


def least_relay(folder):
    """Shows how much of `one_token` is aiohttp's, with a relay that only copies and goes straight to a child."""
    body = chat_body("a", 1, user="")
    with ExitStack() as stack:
        bare = stack.enter_context(rivals.bare_router(folder / "bare", presets(a=tiny())))
        parent = stack.enter_context(rivals.bare_router(folder / "parent", presets(a=tiny())))
        Endpoint(parent.url).ask(body)
        (child,) = psutil.Process(parent.pid).children()
        copying = Endpoint(stack.enter_context(rivals.small_server(url_of_child(child))).url)
        theirs = Endpoint(bare.url, Connection="close")
        times = in_turns(1000, lambda: 1000 * copying.ask(body), lambda: 1000 * theirs.ask(body))
        report("One token through a bare aiohttp relay, not llamasup; against the bare router", *times, "ms")


def streaming(folder):
    with Daemon(folder, servers={"gpu": gpu(presets(chat={"model": CHAT}))}) as daemon:
        daemon.chat("chat")
        ours = Endpoint(daemon.url)
        child = child_of(daemon)()
        body = chat_body("chat", 50, stream=True)
        rates = in_turns(21, lambda: 50 / ours.ask(body), lambda: 50 / child.ask(body))
        report("Streaming; against the child itself", *rates, "tokens/s", at_least=0.98)


def relay(folder):
    def rate(server, seconds):
        return lambda: uvloop.run(answers_per_second(server.url + CHAT_PATH, chat_body("m", 1), seconds, KEY))

    with ExitStack() as stack:
        fixed = stack.enter_context(rivals.small_server())
        servers = {"up": {"url": f"{fixed.url}/v1", "private": True}}
        daemon = stack.enter_context(Daemon(folder, servers=servers, pools={"m": {"use": ["up/real"]}}, key=KEY))
        bare = stack.enter_context(rivals.small_server(fixed.url))
        rates = in_turns(41, rate(daemon, 0.5), rate(bare, 0.5))
        report("Relay; against a bare aiohttp relay", *rates, "/s", at_least=0.6)
        if rivals.is_installed("litellm"):
            litellm = stack.enter_context(rivals.litellm(folder, f"{fixed.url}/v1", KEY))
            report("Relay; against LiteLLM", *in_turns(5, rate(daemon, 2), rate(litellm, 2)), "/s", at_least=10)


def storm(folder):
    def whole_and_seconds(url):
        began = time.monotonic()
        replies = swap_storm(lambda model: daemon.chat(model, 60, url=url, stream=True), "abc")
        return sum(map(is_whole, replies)), time.monotonic() - began

    files = {name: tiny_model(seed) for seed, name in enumerate("abc")}
    with Daemon(folder, servers={"gpu": gpu(presets(**{name: {"model": f} for name, f in files.items()}))}) as daemon:
        runs = []
        for _ in range(5):
            daemon.admin("unload")
            before = daemon.loads()
            runs.append((*whole_and_seconds(""), daemon.loads() - before))
        whole, seconds, loads = zip(*runs, strict=True)
        figures = f"at least {min(whole)} whole, {min(loads)} to {max(loads)} loads"
        print_row("Swap storm of 96, five runs", figures, "", "", "96 whole", "yes" if min(whole) == 96 else "**no**")
        if rivals.is_installed("ollama"):
            with rivals.ollama(folder, files) as ollama:
                count, theirs = whole_and_seconds(ollama.url)
            report(f"Swap storm; against Ollama ({count} whole)", statistics.median(seconds), theirs, "s", at_most=0.25)


def swap(folder):
    both = presets(a=tiny(fit="on"), b=tiny(fit="on"))
    with Daemon(folder, servers={"gpu": gpu(both)}) as daemon, rivals.bare_router(folder, both) as bare:
        times = in_turns(
            51, there_and_back(Endpoint(daemon.url)), there_and_back(Endpoint(bare.url, Connection="close"))
        )
        report("One swap; against the bare router", *times, "ms", at_most=1.1)


def next_turn(folder):
    both = presets(other=tiny(), chat={"model": CHAT, "c": 8192, "threads": os.cpu_count()})
    patient = {"client_timeout": "1h"}  # the connection is idle while the bare router has its turn
    with Daemon(folder, servers={"gpu": gpu(both)}, limits=patient) as daemon, rivals.bare_router(folder, both) as bare:
        compare_next_turns(Endpoint(daemon.url), Endpoint(bare.url, Connection="close"), 7600, at_most=0.05)


def _submit(daemon, bodies):
    lines = (
        json.dumps({"custom_id": str(n), "method": "POST", "url": CHAT_PATH, "body": b}) for n, b in enumerate(bodies)
    )
    file = daemon.http.post("/v1/files", data={"purpose": "batch"}, files={"file": "\n".join(lines).encode()}).json()
    order = {"input_file_id": file["id"], "endpoint": CHAT_PATH, "completion_window": "24h"}
    return f"/v1/batches/{daemon.http.post('/v1/batches', json=order).json()['id']}"


def beside_a_batch(folder):
    """Both models want every core. With no linger, each request pays for a freeze."""

    def latency(action):
        daemon.admin(action)
        time.sleep(0.3)  # for the batch to get going
        return 1000 * ours.ask(chat_body("chat", 20))

    model = {"model": CHAT, "threads": os.cpu_count()}
    servers = {"gpu": gpu(presets(chat=model)), "cpu": cpu(presets(big=model))}
    with Daemon(folder, servers=servers, pause={"linger": "0s"}) as daemon:
        _submit(daemon, [chat_body("big", 200)] * 500)
        eventually(lambda: daemon.model("cpu/big").get("running"))
        ours = Endpoint(daemon.url)
        times = in_turns(31, lambda: latency("resume"), lambda: latency("pause"))
        report("Interactive request beside a batch; against alone", *times, "ms", at_most=1.05)


def batch_throughput(folder):
    def as_a_batch():
        began = time.monotonic()
        batch = _submit(daemon, bodies)
        eventually(lambda: daemon.http.get(batch).json()["status"] == "completed", 300)
        return len(bodies) / (time.monotonic() - began)

    def by_hand():
        def client(endpoint):
            return [endpoint.ask(body) for body in left]

        began = time.monotonic()
        left = iter(bodies)
        for future in [in_background(client, child()) for _ in range(8)]:
            future.result()
        return len(bodies) / (time.monotonic() - began)

    bodies = [chat_body("big", 4, f"Count from {n}.") for n in range(24)]
    with Daemon(folder, servers={"cpu": cpu(presets(big={"model": CHAT}))}) as daemon:
        daemon.chat("big")
        child = child_of(daemon)
        rates = in_turns(21, as_a_batch, by_hand)
        report("Batch; against a client that keeps the child full", *rates, "lines/s", at_least=0.95)


def footprint(folder):
    compileall.compile_dir(llamasup.__path__[0], quiet=1)  # as pip does, except for a checkout
    daemon = Daemon(folder, servers={"gpu": gpu(presets(a=tiny())), "cpu": cpu(presets(big=tiny()))})

    def started():
        return rivals.running([*LLAMASUP, "serve", "--config", daemon.config_file], daemon.port, {})

    def ready_seconds(start):
        with start() as server:
            return server.ready_seconds

    with started() as server:
        daemon.chat("big"), daemon.chat("a")
        process = psutil.Process(server.pid)
        report("Daemon's memory; against the goal", process.memory_info().rss / 2**20, 90, "MiB", at_most=1)
        report("Daemon's idle CPU; against the goal", process.cpu_percent(30), 1, "%", at_most=1)
    if rivals.is_installed("litellm"):
        starts = (started, lambda: rivals.litellm(folder, daemon.url, KEY))
        times = in_turns(5, *(lambda start=start: ready_seconds(start) for start in starts))
        report("Time until ready; against LiteLLM", *times, "s", at_most=0.1)


def long_queue(folder):
    def cpu_ms_each(count):
        with ExitStack() as stack:
            daemon.admin("pause")
            before = _cpu_seconds(daemon.process.pid)
            connections = [stack.enter_context(daemon.unread_chat("a", 1)) for _ in range(count)]
            daemon.wait_for_queue(count)
            daemon.admin("resume")
            assert all(connection.recv(12) == b"HTTP/1.1 200" for connection in connections)
            return 1000 * (_cpu_seconds(daemon.process.pid) - before) / count

    with Daemon(folder, servers={"cpu": cpu(presets(a=tiny()))}) as daemon:
        daemon.chat("a")
        costs = in_turns(7, lambda: cpu_ms_each(1000), lambda: cpu_ms_each(100))
        report("Daemon's CPU for each of 1,000 waiting requests; against 100", *costs, "ms", at_most=1.5)


def _cpu_seconds(pid):
    """To the nanosecond, where /proc counts in hundredths. This is the id that clock_getcpuclockid gives."""
    return time.clock_gettime((~pid << 3) | 2)


ALL = (
    one_token,
    least_relay,
    streaming,
    relay,
    storm,
    swap,
    next_turn,
    beside_a_batch,
    batch_throughput,
    footprint,
    long_queue,
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[measure.__name__ for measure in ALL])
    only = parser.parse_args().only
    print_row("Work", "llamasup", "Other", "Ratio", "Goal", "Met", is_heading=True)
    for measure in ALL:
        if not only or measure.__name__ in only:
            with scratch() as folder:
                measure(folder)
