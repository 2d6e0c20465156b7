"""Runs `llamasup` in a process of its own, forked from one that has already imported the daemon.

The imports take most of a short test's time, and the suite starts hundreds of daemons.
"""

import multiprocessing
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["llamasup.cli", "llamasup.daemon"])
_READING_STATUS = threading.Lock()  # each start reads the status of every process, and a status comes only once
_POLL_SECONDS = 0.01


def can_have(env):
    """Tells whether these variables work in a fork. Python and its libraries read some only when they start."""
    return not any(name.startswith(("PYTHON", "SSL_", "LC_", "LANG", "TZ")) for name in env)


class Forked:
    """Has what the tests use of `subprocess.Popen`. Its session is its own, and its output goes to `log_file`."""

    def __init__(self, words, env, log_file):
        self._process = _FORKS.Process(target=_run, args=(words, dict(env), log_file))
        with _READING_STATUS:
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        with _READING_STATUS:
            return self._process.exitcode

    def wait(self, timeout=60):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("llamasup", timeout)
            time.sleep(_POLL_SECONDS)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()


def _run(words, env, log_file):
    from llamasup.cli import main

    os.setsid()
    os.environ.clear()
    os.environ.update(env)
    with log_file.open("ab") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    sys.argv = ["llamasup", *words]
    main()
