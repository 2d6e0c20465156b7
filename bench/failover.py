"""How long the first request takes after beast goes, with two real daemons and a standby that must still load."""

import os
import time
from contextlib import ExitStack

from bench.workshop import print_row, scratch
from tests.rig.daemon import Daemon, served_by
from tests.rig.fleet import started_hosts, started_on
from tests.rig.network import Lan
from tests.rig.waiting import eventually

REPEATS = 5


def seconds_to_standby(athena):
    began = time.monotonic()
    assert served_by(athena.chat("coder")) == "spare/coder32"
    return time.monotonic() - began


def wait_for_fail_back(athena):
    eventually(lambda: served_by(athena.chat("coder")) == "mi25/coder")
    athena.admin("unload").raise_for_status()


def killed(make_daemon):
    beast, athena = started_hosts(make_daemon)
    for _ in range(REPEATS):
        wait_for_fail_back(athena)
        beast.kill()
        yield seconds_to_standby(athena)
        beast.start()


def cut_off(make_daemon):
    with Lan() as lan, lan.inside(1):
        _, athena = started_on(lan, make_daemon)
        for _ in range(REPEATS):
            wait_for_fail_back(athena)
            with lan.cut():
                yield seconds_to_standby(athena)


def main():
    print_row("beast is", f"Answer from the standby, {REPEATS} runs", "Goal", is_heading=True)
    for name, run, goal in (("killed", killed, 2), ("cut off", cut_off, 6)):
        if run is cut_off and os.geteuid() != 0:
            print_row(name, "not run: network namespaces need root", "")
            continue
        with scratch() as folder, ExitStack() as stack:

            def make_daemon(folder=folder, stack=stack, **config):
                daemon = Daemon(folder / config["host"], **config)
                stack.callback(daemon.close)
                return daemon

            seconds = list(run(make_daemon))
        print_row(name, f"{min(seconds):.2f} to {max(seconds):.2f} s", f"under {goal} s")


if __name__ == "__main__":
    main()
