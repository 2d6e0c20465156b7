"""Fills a history with a million requests, and times its queries and the requests beside it."""

import argparse
import time
from contextlib import closing
from itertools import islice
from statistics import median

from bench.workshop import print_row, scratch
from llamasup.config.schema import History
from llamasup.config.units import MIB
from llamasup.history.database import Database
from tests.rig.daemon import Daemon, gpu, presets
from tests.rig.records import ended_requests

DAYS = 29
TURNS = 1000
QUERIES = {
    "`history`": "/admin/history",
    "`history --since 30d --failed`": "/admin/history?since=30d&failed=1",
    "`history --since 30d --client ada`": "/admin/history?since=30d&client=ada",
    "`usage`": "/admin/usage",
    "`usage --by day --since 7d`": "/admin/usage?by=day&since=7d",
}


def fill(folder, count):
    """Stores the requests as a daemon would. It returns one in the middle, and the most bytes that the files took."""
    folder.mkdir()
    requests = ended_requests(count, DAYS * 24 * 3600)
    ids = []
    most_bytes = 0
    with closing(Database(folder / "history.sqlite")) as database:
        while some := list(islice(requests, 1000)):
            database.add(some, [])
            most_bytes = max(most_bytes, sum(path.stat().st_size for path in folder.iterdir()))
            ids.append(some[0].trace.id)
            while database.trim(0, History().disk):
                pass
    return ids[len(ids) // 2], most_bytes


def milliseconds_of(send, *arguments):
    began = time.perf_counter()
    send(*arguments).raise_for_status()
    return 1000 * (time.perf_counter() - began)


def main():
    servers = {"gpu": gpu(presets("a"))}
    with scratch() as folder:
        full = Daemon(folder / "full", servers=servers)
        middle_id, most_bytes = fill(full.state, arguments.requests)
        with full, Daemon(folder / "none", servers=servers, history={"disk": "0"}) as none:
            print_row("With the history full", "Figure", is_heading=True)
            print_row("Most disk", f"{most_bytes / MIB:.0f} of {History().disk / MIB:.0f} MiB")
            for name, path in (QUERIES | {"`explain ID`": f"/admin/explain?name={middle_id}"}).items():
                print_row(name, f"{median(milliseconds_of(full.http.get, path) for _ in range(5)):.0f} ms")
            turns = [[milliseconds_of(daemon.chat, "a", 1) for daemon in (full, none)] for _ in range(TURNS)]
    with_it, without = map(median, zip(*turns, strict=True))
    print_row("One token, against no history", f"{with_it:.2f} and {without:.2f} ms: {with_it / without:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000)
    arguments = parser.parse_args()
    main()
