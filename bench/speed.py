"""llamasup beside the bare router, its own child, and Ollama and LiteLLM where they are on PATH.

Rivals take turns within one run, and each figure is a median, so only the ratios mean anything.
"""

import argparse
import compileall
import http.client
import json
import os
import secrets
import statistics
import time
from contextlib import ExitStack
from urllib.parse import urlsplit

import psutil
import uvloop

import llamasup
from bench import rivals
from bench.wire import answers_per_second
from bench.workshop import print_row, scratch, tiny_model
from tests.rig.daemon import CHAT_PATH, LLAMASUP, Daemon, chat_body, cpu, gpu, is_whole, presets
from tests.rig.parts import CHAT
from tests.rig.storm import swap_storm
from tests.rig.waiting import eventually, in_background

KEY = f"sk-{secrets.token_hex(32)}"


class Endpoint:
    """Keeps its connection, except to llama.cpp where that closes it unannounced."""

    def __init__(self, url, **headers):
        self._connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=300)
        self._headers = {"Content-Type": "application/json", **headers}

    def ask(self, body):
        """Returns the seconds that it took, and keeps the answer."""
        data, began = json.dumps(body).encode(), time.perf_counter()
        self._connection.request("POST", CHAT_PATH, data, self._headers)
        reply = self._connection.getresponse()
        self.answer, seconds = reply.read(), time.perf_counter() - began
        assert reply.status == 200, self.answer
        if "Connection" in self._headers:
            self._connection.close()
        return seconds


def child_of(daemon):
    (child,) = daemon.children()
    port = child.cmdline()[child.cmdline().index("--port") + 1]
    key = child.environ()["LLAMA_API_KEY"]
    return lambda: Endpoint(f"http://127.0.0.1:{port}", Authorization=f"Bearer {key}", Connection="close")


def in_turns(rounds, *measures):
    results = [[measure() for measure in measures] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*results, strict=True)]


def report(work, ours, theirs, unit, *, at_most=None, at_least=None):
    ratio = ours / theirs
    goal, is_met = (f"at most {at_most}", ratio <= at_most) if at_most else (f"at least {at_least}", ratio >= at_least)
    print_row(work, f"{ours:,.4g} {unit}", f"{theirs:,.4g} {unit}", f"{ratio:.2f}", goal, "yes" if is_met else "**no**")


def one_token(folder):
    with Daemon(folder, servers={"gpu": gpu(presets("a"))}) as daemon, rivals.bare_router(folder, presets("a")) as bare:
        ours, theirs = Endpoint(daemon.url), Endpoint(bare.url, Connection="close")
        for name, padding, goal in (("small", "", 1.0), ("200 KB", "lorem ipsum\n" * 17_000, 0.85)):
            body = chat_body("a", 1, user=padding)
            times = in_turns(1000, lambda body=body: 1000 * ours.ask(body), lambda body=body: 1000 * theirs.ask(body))
            report(f"One token, {name} request; against the bare router", *times, "ms", at_most=goal)


def streaming(folder):
    with Daemon(folder, servers={"gpu": gpu(presets(chat={"model": CHAT}))}) as daemon:
        daemon.chat("chat")
        ours, child, body = Endpoint(daemon.url), child_of(daemon)(), chat_body("chat", 50, stream=True)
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
    def there_and_back(endpoint):
        return lambda: 500 * (endpoint.ask(chat_body("a", 1)) + endpoint.ask(chat_body("b", 1)))

    both = presets("a", "b")
    with Daemon(folder, servers={"gpu": gpu(both)}) as daemon, rivals.bare_router(folder, both) as bare:
        times = in_turns(
            51, there_and_back(Endpoint(daemon.url)), there_and_back(Endpoint(bare.url, Connection="close"))
        )
        report("One swap; against the bare router", *times, "ms", at_most=1.1)


def next_turn(folder):
    def conversation(endpoint):
        def after_a_swap():
            messages.extend(
                [json.loads(endpoint.answer)["choices"][0]["message"], {"role": "user", "content": "Go on."}]
            )
            endpoint.ask(chat_body("other", 1))
            return endpoint.ask(chat_body("chat", 8, messages=messages))

        messages = [{"role": "user", "content": " ".join(f"Fact {n} is that rivers flow." for n in range(745))}]
        endpoint.ask(chat_body("chat", 8, messages=messages))
        return after_a_swap

    both = presets("other", chat={"model": CHAT, "c": 8192, "threads": os.cpu_count()})
    patient = {"client_timeout": "1h"}  # the connection is idle while the bare router has its turn
    with Daemon(folder, servers={"gpu": gpu(both)}, limits=patient) as daemon, rivals.bare_router(folder, both) as bare:
        ours = Endpoint(daemon.url)
        times = in_turns(3, conversation(ours), conversation(Endpoint(bare.url, Connection="close")))
    report("Next turn after a swap; against the bare router", *times, "s", at_most=0.05)
    timings = json.loads(ours.answer)["timings"]
    total = timings["cache_n"] + timings["prompt_n"]
    report("Of its prompt, reused; against all of it", timings["cache_n"], total, "tokens", at_least=0.95)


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
        began, batch = time.monotonic(), _submit(daemon, bodies)
        eventually(lambda: daemon.http.get(batch).json()["status"] == "completed", 300)
        return len(bodies) / (time.monotonic() - began)

    def by_hand():
        def client(endpoint):
            return [endpoint.ask(body) for body in left]

        began, left = time.monotonic(), iter(bodies)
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
    daemon = Daemon(folder, servers={"gpu": gpu(presets("a")), "cpu": cpu(presets("big"))})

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

    with Daemon(folder, servers={"cpu": cpu(presets("a"))}) as daemon:
        daemon.chat("a")
        costs = in_turns(7, lambda: cpu_ms_each(1000), lambda: cpu_ms_each(100))
        report("Daemon's CPU for each of 1,000 waiting requests; against 100", *costs, "ms", at_most=1.5)


def _cpu_seconds(pid):
    """To the nanosecond, where /proc counts in hundredths. This is the id that clock_getcpuclockid gives."""
    return time.clock_gettime((~pid << 3) | 2)


ALL = (one_token, streaming, relay, storm, swap, next_turn, beside_a_batch, batch_throughput, footprint, long_queue)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[measure.__name__ for measure in ALL])
    only = parser.parse_args().only
    print_row("Work", "llamasup", "Other", "Ratio", "Goal", "Met", is_heading=True)
    for measure in ALL:
        if not only or measure.__name__ in only:
            with scratch() as folder:
                measure(folder)
