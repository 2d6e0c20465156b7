"""A night of mixed traffic on the installed service, whose history already holds a million requests.

It boots a real systemd, which needs root and Debian's mmdebstrap. The commands are run by the ordinary user.
"""

import argparse
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import islice

from bench.measuring import in_turns
from bench.workshop import print_row, scratch
from llamasup.config.schema import HistorySettings
from llamasup.config.units import MIB
from llamasup.history.database import HistoryDatabase
from llamasup.system.files import alone_with
from tests.rig import box, fleet, traffic
from tests.rig.daemon import Daemon
from tests.rig.parts import conda_llama_server
from tests.rig.published import copy_checkout, fetch_wheels
from tests.rig.records import ended_requests
from tests.rig.rights import with_keys
from tests.rig.service import Service
from tests.rig.upstream import Upstream
from tests.rig.waiting import in_background

DAYS = 29
TURNS = 1000
REST_SECONDS_PER_HOUR = 1.5  # of the run, so that no client makes more requests than `history` lists at once
# Each command, and what it asks the daemon.
QUERIES = {
    "history": "history?since=12h&limit=200",
    "history --since 30d --failed": "history?since=30d&failed=1&limit=200",
    "history --since 30d --client ada": "history?since=30d&client=ada&limit=200",
    "usage": "usage",
    "usage --by day --since 7d": "usage?by=day&since=7d",
}


@contextmanager
def installed_service(folder):
    (folder / "checkout").mkdir()
    with alone_with(box.FOLDER), closing(box.Box(copy_checkout(folder / "checkout"), fetch_wheels())) as machine:
        machine.as_ada(f"mkdir models && ln -s {box.TINY} models/")
        machine.as_ada("sudo /srv/checkout/install.sh")
        with machine.network(), closing(Service(machine, key=fleet.KEY)) as service:
            yield service


def full_history(path, count):
    """Stores requests as a daemon would, up to an hour ago, and returns the file."""
    requests = ended_requests(count, DAYS * 24 * 3600, until=time.time() - 3600)
    with closing(HistoryDatabase(path)) as database:
        while some := list(islice(requests, 1000)):
            database.add(some, [])
            while database.trim(0, HistorySettings().disk):
                pass
    return path


def most_bytes_until(work, state):
    """Returns the largest size that the history's files are seen to have while the work runs."""
    most_bytes = 0
    while not work.done():
        with suppress(FileNotFoundError):  # the journal goes at a stop
            most_bytes = max(most_bytes, sum(path.stat().st_size for path in state.glob("history.*")))
        time.sleep(0.1)
    return most_bytes


def seconds_of(action, *arguments):
    began = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - began


def run_the_night(service, minutes):
    rest_seconds = REST_SECONDS_PER_HOUR * minutes / 60
    night = in_background(traffic.run_across_a_crash_and_a_restart, service, 60 * minutes, rest_seconds)
    most_bytes = most_bytes_until(night, service.state)
    counted, crashed_at = night.result()
    lost = traffic.check_history_and_usage(service, counted, crashed_at)
    answered = [each for each in counted if each.ended]
    print_row("Requests that clients counted, and `history` and `usage` match", f"{len(answered) - len(lost):,}")
    longest = max((crashed_at - each.ended for each in lost), default=0)
    print_row("Lost in the crash", f"{len(lost)}, of the last {longest:.1f} s")
    print_row("Most disk", f"{most_bytes / MIB:.0f} of {HistorySettings().disk / MIB:.0f} MiB")


def time_the_queries(service):
    def run(command):
        service.cli(*command.split()).check_returncode()

    def ask(query):
        service.http.get(f"/admin/{query}").raise_for_status()

    old_request = service.cli_json("history", "--since", "30d", "--client", "search")["requests"][0]["id"]
    for command, query in (QUERIES | {f"explain {old_request}": f"explain?name={old_request}"}).items():
        whole, answer = in_turns(5, partial(seconds_of, run, command), partial(seconds_of, ask, query))
        print_row(f"`llamasup {command}`", f"{whole:.2f} s, of which the daemon {1000 * answer:.0f} ms")


def time_a_request(service, yardstick):
    """The service cannot take turns with itself, so with and without its history it takes turns with a third."""

    def one_token(daemon):
        return lambda: seconds_of(lambda: daemon.chat("a", 1).raise_for_status())

    def share_of_the_yardstick():
        ours, theirs = in_turns(TURNS, one_token(service), one_token(yardstick))
        return ours / theirs

    with_it = share_of_the_yardstick()
    service.reload(history={"disk": "0"})
    print_row("One token, against `history.disk: 0`", f"{with_it / share_of_the_yardstick():.2f}")


def main(arguments):
    with ExitStack() as stack:
        folder = stack.enter_context(scratch())
        service = stack.enter_context(installed_service(folder))
        upstream = stack.enter_context(closing(Upstream()))
        settings = traffic.settings(upstream)
        service.configure(**settings)
        with_keys(service, *traffic.CLIENTS).start()
        service.restart_with(full_history(folder / "history.sqlite", arguments.requests))
        print_row("With the history full", "Figure", is_heading=True)
        run_the_night(service, arguments.minutes)
        time_the_queries(service)
        yardstick = Daemon(folder / "yardstick", llama_server=str(conda_llama_server()), **settings)
        time_a_request(service, stack.enter_context(yardstick))
        assert "Traceback" not in service.log


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000)
    parser.add_argument("--minutes", type=float, default=5)
    main(parser.parse_args())
