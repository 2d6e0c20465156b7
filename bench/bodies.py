"""What one large request body costs all others: the longest gap in a live stream, and the daemon's peak memory."""

import argparse
import asyncio
import base64
import json
import multiprocessing
import os
import random
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from typing import NamedTuple

from aiohttp import web

from bench.workshop import print_row, scratch
from tests.rig.daemon import CHAT_PATH, Daemon, chat_body, gpu, presets
from tests.rig.ports import free_port
from tests.rig.upstream import begin_stream, chunk
from tests.rig.waiting import eventually, in_background

MB = 10**6
EVENT_SECONDS = 0.002
AFTERMATH_SECONDS = 1.3  # long enough for the daemon to collect the body's garbage, which is a gap too
PATIENCE_SECONDS = 10  # llama.cpp takes many minutes over 9 MB of short messages
MOST_MEMORY = 3  # times the body
CODE = 'def größe(rows):\n\treturn {"a": [row["b\\n"] for row in rows if row]}  # → dict\n'
BOUNDARY = "b0undary"


class Request(NamedTuple):
    path: str
    content_type: str
    body: bytes


class Cost(NamedTuple):
    gap_seconds: float
    peak_bytes: int
    answer: str


def chat(pool: str, **fields: object) -> Request:
    body = json.dumps(chat_body(pool, 1) | fields, ensure_ascii=False)
    return Request(CHAT_PATH, "application/json", body.encode())


def repeated(items: list[object], size: int) -> list[object]:
    """Returns as many rounds of the items as take this many bytes in JSON."""
    return items * (size // len(json.dumps(items)))


def image(pool: str, size: int) -> Request:
    data = base64.b64encode(random.Random(1).randbytes(size * 3 // 4)).decode()
    picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    return chat(pool, messages=[{"role": "user", "content": [{"type": "text", "text": "What is it?"}, picture]}])


def code(pool: str, size: int) -> Request:
    line_bytes = len(json.dumps(CODE, ensure_ascii=False).encode()) - len('""')
    return chat(pool, messages=[{"role": "user", "content": CODE * (size // line_bytes)}])


def tools(pool: str, size: int) -> Request:
    fields = {"path": {"type": "string"}, "data": {"type": "array", "items": {"type": "integer"}}}
    parameters = {"type": "object", "properties": fields, "required": ["path"]}
    function = {"name": "write", "description": "Writes a file.", "parameters": parameters}
    return chat(pool, tools=repeated([{"type": "function", "function": function}], size))


def messages(pool: str, size: int) -> Request:
    question = {"role": "user", "content": [{"type": "text", "text": "And then?"}]}
    return chat(pool, messages=repeated([{"role": "assistant", "content": "It went on."}, question], size))


def audio(pool: str, size: int) -> Request:
    """Returns a form that names its model after the file, so that all of it must be searched."""
    part = f"--{BOUNDARY}\r\nContent-Disposition: form-data; name="
    before = f'{part}"file"; filename="a.wav"\r\nContent-Type: audio/wav\r\n\r\n'
    after = f'\r\n{part}"model"\r\n\r\n{pool}\r\n--{BOUNDARY}--\r\n'
    body = before.encode() + random.Random(1).randbytes(size) + after.encode()
    return Request("/v1/audio/transcriptions", f"multipart/form-data; boundary={BOUNDARY}", body)


SHAPES: dict[str, Callable[[str, int], Request]] = {
    shape.__name__: shape for shape in (image, code, tools, messages, audio)
}


def run_stand_in(port: int) -> None:
    """Serves an endless stream under /live, and elsewhere reads a body to its end and answers."""

    async def stream(request: web.Request) -> web.StreamResponse:
        response = await begin_stream(request)
        while True:
            await response.write(chunk("a"))
            await asyncio.sleep(EVENT_SECONDS)

    async def swallow(request: web.Request) -> web.Response:
        while await request.content.readany():
            pass
        return web.json_response({"choices": []})

    app = web.Application()
    app.add_routes([web.post("/live/{path:.*}", stream), web.post("/{path:.*}", swallow)])
    web.run_app(app, host="127.0.0.1", port=port, print=None, handler_cancellation=True)


@contextmanager
def stand_in() -> Iterator[str]:
    """Yields the URL of an upstream in a process of its own, so that it never waits for this one's Python."""
    port = free_port()
    process = multiprocessing.get_context("spawn").Process(target=run_stand_in, args=(port,), daemon=True)
    process.start()

    def is_listening() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        eventually(is_listening)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()


def config_for(url: str) -> dict[str, object]:
    """Returns pools that make every pass over a body: for a redirect, for a choice of targets, and for a new name."""
    never_met = {"when": {"prompt_over": 10**9, "has": ["tools", "images"]}, "pool": "elsewhere"}
    servers = {name: {"url": f"{url}/{name}", "private": True} for name in ("live", "one", "two")}
    pools = {
        "stand-in": {"use": [["one/m", "two/m"]], "redirect": [never_met]},
        "llama-server": {"use": ["gpu/a"], "redirect": [never_met]},
        "elsewhere": {"use": ["one/m"]},
    }
    return {"servers": servers | {"gpu": gpu(presets("a"))}, "pools": pools}


def memory_bytes(daemon: Daemon, field: str) -> int:
    lines = Path(f"/proc/{daemon.process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


def longest_gap(stream: socket.socket, done: threading.Event) -> float:
    longest = 0.0
    last = time.monotonic()
    while not done.is_set():
        assert stream.recv(65536), "the live stream has ended"
        now = time.monotonic()
        longest = max(longest, now - last)
        last = now
    return longest


def send(daemon: Daemon, request: Request) -> str:
    """Returns the answer's status, or says that none came."""
    with closing(HTTPConnection("127.0.0.1", daemon.port, timeout=PATIENCE_SECONDS)) as connection:
        connection.request("POST", request.path, request.body, {"Content-Type": request.content_type})
        try:
            reply = connection.getresponse()
        except TimeoutError:
            return f"none in {PATIENCE_SECONDS} s"
        reply.read()
        return str(reply.status)


def load_afresh(daemon: Daemon) -> None:
    """Replaces the model's process, which may still be at work on the last body."""
    daemon.admin("unload").raise_for_status()
    daemon.chat("llama-server").raise_for_status()


def measure(daemon: Daemon, request: Request) -> Cost:
    done = threading.Event()
    with daemon.unread_chat("live/m", stream=True) as stream:
        stream.recv(65536)
        Path(f"/proc/{daemon.process.pid}/clear_refs").write_text("5")  # which resets the peak
        gap = in_background(longest_gap, stream, done)
        answer = send(daemon, request)
        time.sleep(AFTERMATH_SECONDS)
        done.set()
        return Cost(gap.result(), memory_bytes(daemon, "VmHWM"), answer)


def report(daemon: Daemon, pool: str, shape: str, size: int, turns: int, idle_bytes: int) -> None:
    request = SHAPES[shape](pool, size)
    costs = []
    for _ in range(turns):
        costs.append(measure(daemon, request))
        if pool == "llama-server":
            load_afresh(daemon)
    answers = {cost.answer for cost in costs}
    assert pool != "stand-in" or answers == {"200"}, answers
    gaps = [cost.gap_seconds * 1000 for cost in costs]
    memory = (max(cost.peak_bytes for cost in costs) - idle_bytes) / len(request.body)
    most_gap = 50 if size <= 10 * MB else 500
    gap_cell = _marked(f"{median(gaps):.0f} ms", is_met=median(gaps) < most_gap)
    memory_cell = _marked(f"{memory:.1f}", is_met=memory <= MOST_MEMORY)
    answer = ", ".join(sorted(answers))
    print_row(pool, shape, f"{size // MB} MB", gap_cell, f"{max(gaps):.0f} ms", memory_cell, answer)


def _marked(text: str, *, is_met: bool) -> str:
    return text if is_met else f"**{text}, missed**"


def main(turns: int, shapes: list[str], targets: list[str]) -> None:
    with scratch() as folder, stand_in() as url, Daemon(folder, **config_for(url)) as daemon:
        daemon.chat("llama-server").raise_for_status()
        gaps = [measure(daemon, chat("stand-in")).gap_seconds * 1000 for _ in range(turns)]
        idle_bytes = memory_bytes(daemon, "VmRSS")
        print_row("Target", "Shape", "Body", "Longest gap", "Worst turn", "Memory", "Answer", is_heading=True)
        print_row("stand-in", "a small request", "", f"{median(gaps):.0f} ms", f"{max(gaps):.0f} ms", "", "200")
        for pool, size in (("stand-in", 9 * MB), ("stand-in", 90 * MB), ("llama-server", 9 * MB)):
            for shape in shapes if pool in targets else ():
                report(daemon, pool, shape, size, turns, idle_bytes)
        kept = (memory_bytes(daemon, "VmRSS") - idle_bytes) / 2**20
        print(f"\nAfterwards the daemon held {kept:.1f} MiB more. The load average was {os.getloadavg()[0]:.1f}.")
        assert "Traceback" not in daemon.log, daemon.log


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    both = ["stand-in", "llama-server"]
    parser.add_argument("--targets", nargs="+", choices=both, default=both)
    main(**vars(parser.parse_args()))
