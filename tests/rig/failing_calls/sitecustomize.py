"""Makes one of the daemon's calls to the system fail. Python loads this when its folder is on PYTHONPATH.

A *site* is a kind of call together with the line of llamasup that makes it. SIGUSR1 reads an order from the file that
FAILING_CALLS names: a site to fail the next time that it is reached, or nothing. It then writes all sites seen so far.
"""

import errno
import functools
import os
import signal
import sys
from pathlib import Path

AUDITED = {"open", "os.mkdir", "os.symlink", "os.remove", "os.rename", "os.scandir", "os.listdir", "os.killpg"}
AUDITED |= {"subprocess.Popen", "socket.bind", "socket.__new__", "os.kill", "wrapped"}
UNAUDITED = [(os, "pidfd_open"), (signal, "pidfd_send_signal"), (os, "pipe"), (os, "read"), (os, "fsync")]
UNAUDITED += [(os, "stat"), (os, "statvfs"), (os, "set_blocking")]

seen = set()
to_fail = set()


def site_of(call):
    frame = sys._getframe()
    while frame:
        name = frame.f_globals.get("__name__", "")
        if frame.f_code is take_order.__code__ or name.startswith(("importlib", "linecache", "_frozen_importlib")):
            return None
        if name.startswith("llamasup."):
            return f"{call} at {name}:{frame.f_lineno}"
        frame = frame.f_back
    return None


def on_call(event, arguments):
    site = site_of(arguments[0] if event == "wrapped" else event) if event in AUDITED else None
    if site:
        seen.add(site)
    if site in to_fail:
        to_fail.clear()
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))


def audited(function):
    @functools.wraps(function)
    def call(*arguments, **options):
        sys.audit("wrapped", function.__name__)
        return function(*arguments, **options)

    return call


def take_order(*_):
    path = Path(os.environ["FAILING_CALLS"])
    order = path.read_text()
    report = [*sorted(seen), f"still to fail: {len(to_fail)}"]
    seen.clear()
    to_fail.clear()
    to_fail.update(order.splitlines())
    path.with_suffix(".draft").write_text("\n".join(report))
    path.with_suffix(".draft").replace(path.with_suffix(".report"))


if "FAILING_CALLS" in os.environ:
    for module, name in UNAUDITED:
        if hasattr(module, name):
            setattr(module, name, audited(getattr(module, name)))
    sys.addaudithook(on_call)
    signal.signal(signal.SIGUSR1, take_order)
