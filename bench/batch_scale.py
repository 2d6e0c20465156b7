"""What a batch at the limits costs the daemon: `bench/run batch_scale`. Exits 1 if a goal is missed.

A fresh daemon takes each file from upload to download, against an upstream that answers at once. Meanwhile a client
reads a stream whose events come 10 ms apart, and notes the gaps.
"""

import asyncio
import json
import re
import sys
import threading
import time
from collections import deque
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import psutil

from bench.workshop import scratch
from llamasup.policy.percentile import percentile
from tests.rig.daemon import CHAT_PATH, Daemon, chat_body
from tests.rig.upstream import Upstream, answer, begin_stream, chunk
from tests.rig.waiting import in_background

MIB = 2**20
SMALL = 5_000
LARGE = 50_000
LINE_BYTES = 4_000
LONG_LINES = 25
LONG_LINE_BYTES = 8_000_000
MOST_MIB = 50
MOST_RATIO = 12
IDLE_SECONDS = 10


@dataclass
class Figures:
    seconds: float
    cpu_seconds: float
    added_mib: float
    idle_share: float


async def tick_or_answer(request, seen):
    if b'"stream"' not in seen.raw:
        return await answer(request, seen)
    response = await begin_stream(request)
    while True:
        await response.write(chunk("tick"))
        await asyncio.sleep(0.01)


def write_input(path, lines, line_bytes):
    with path.open("w") as file:
        for number in range(lines):
            body = chat_body("up/m", prompt="@")
            line = json.dumps({"custom_id": str(number), "method": "POST", "url": CHAT_PATH, "body": body})
            print(line.replace("@", "x" * (line_bytes - len(line))), file=file)


def memory_mib(daemon, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{daemon.process.pid}/status").read_text())[1]) / 1024


def watch_stream(daemon, stop):
    moments = []
    with daemon.stream("up/m") as events:
        while not stop.is_set() and next(events):
            moments.append(time.monotonic())
    return sorted(after - before for before, after in pairwise(moments))


def run_batch(daemon, path):
    """Returns the custom_ids of its output."""
    with path.open("rb") as file:
        upload = daemon.http.post("/v1/files", data={"purpose": "batch"}, files={"file": file}).raise_for_status()
    batch = daemon.http.post("/v1/batches", json={"input_file_id": upload.json()["id"], "endpoint": CHAT_PATH}).json()
    while not batch["llamasup"]["ended_at"]:
        time.sleep(0.1)
        batch = daemon.http.get(f"/v1/batches/{batch['id']}").json()
    with daemon.http.stream("GET", f"/v1/files/{batch['output_file_id']}/content") as output:
        return [json.loads(line)["custom_id"] for line in output.raise_for_status().iter_lines()]


def cpu_seconds(daemon):
    return sum(psutil.Process(daemon.process.pid).cpu_times()[:2])


def idle_share(daemon):
    before = cpu_seconds(daemon)
    time.sleep(IDLE_SECONDS)
    return (cpu_seconds(daemon) - before) / IDLE_SECONDS


def measure(lines, line_bytes):
    with scratch() as folder, closing(Upstream(tick_or_answer)) as upstream:
        upstream.seen = deque(maxlen=1)
        write_input(path := folder / "input.jsonl", lines, line_bytes)
        with Daemon(folder / "daemon", servers={"up": upstream.server()}) as daemon:
            idle_mib = memory_mib(daemon, "VmRSS")
            cpu_before = cpu_seconds(daemon)
            stop = threading.Event()
            watching = in_background(watch_stream, daemon, stop)
            started = time.monotonic()
            custom_ids = run_batch(daemon, path)
            seconds = time.monotonic() - started
            cpu = cpu_seconds(daemon) - cpu_before
            stop.set()
            assert custom_ids == list(map(str, range(lines)))
            added_mib = memory_mib(daemon, "VmHWM") - idle_mib
            gaps = watching.result()
            figures = Figures(seconds, cpu, added_mib, idle_share(daemon) if lines == LARGE else 0)
    print(
        f"{lines:6} lines, {lines * line_bytes / 1e6:3.0f} MB: {seconds:5.1f} s, {lines / seconds:5.0f} lines/s; "
        f"peak memory +{added_mib:.1f} MiB on {idle_mib:.0f}; "
        f"stream gaps: p99 {percentile(gaps, 99) * 1e3:.0f} ms, longest {gaps[-1] * 1e3:.0f} ms",
        flush=True,
    )
    return figures


def main():
    small = measure(SMALL, LINE_BYTES)
    large = measure(LARGE, LINE_BYTES)
    long = measure(LONG_LINES, LONG_LINE_BYTES)
    ratio = large.seconds / small.seconds
    added_mib = max(large.added_mib, long.added_mib)
    print(f"{LARGE} lines take {ratio:.1f} times as long as {SMALL} (goal: at most {MOST_RATIO})")
    print(f"and {large.cpu_seconds / small.cpu_seconds:.1f} times the CPU time, which other programs disturb less")
    print(f"200 MB adds at most {added_mib:.1f} MiB (goal: under {MOST_MIB})")
    print(f"idle after {LARGE} lines: {large.idle_share:.1%} of a core")
    return int(ratio > MOST_RATIO or added_mib >= MOST_MIB)


if __name__ == "__main__":
    sys.exit(main())
