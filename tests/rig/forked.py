"""Runs `llamasup` in a process of its own, forked from one that has already imported the daemon.

The imports take most of a short test's time, and the suite starts hundreds of daemons and commands.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from tests.rig.waiting import eventually

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["llamasup.cli", "llamasup.daemon", "httpx", "httpcore", "rich.table"])
_READING_STATUS = threading.Lock()  # each start reads the status of every process, and a status comes only once


def can_have(env):
    """Tells whether these variables work in a fork. Python and its libraries read some only when they start."""
    return not any(name.startswith(("PYTHON", "SSL_", "LC_", "LANG", "TZ")) for name in env)


class Forked:
    """Has what the tests use of `subprocess.Popen`. Its session is its own, and its output goes to the files."""

    def __init__(self, words, env, stdout_file, stderr_file, cwd="."):
        self._process = _FORKS.Process(target=_main, args=(words, dict(env), stdout_file, stderr_file, cwd))
        with _READING_STATUS:
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        with _READING_STATUS:
            return self._process.exitcode

    def wait(self, timeout=60):
        eventually(lambda: self.poll() is not None, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()


def run(words, env, timeout, cwd="."):
    """Runs a command to its end, like `subprocess.run` with its output captured."""
    with tempfile.TemporaryDirectory() as folder:
        stdout_file = Path(folder, "stdout")
        stderr_file = Path(folder, "stderr")
        process = Forked(words, env, stdout_file, stderr_file, cwd)
        try:
            status = process.wait(timeout)
        finally:
            process.kill()
        return subprocess.CompletedProcess(words, status, stdout_file.read_text(), stderr_file.read_text())


def _main(words, env, stdout_file, stderr_file, cwd):
    from llamasup.cli import main

    # Hugging Face's client reads HF_ENDPOINT when it is imported. Imported before the fork, it would ask the real hub.
    assert "huggingface_hub" not in sys.modules
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for stream, path in ((sys.stdout, stdout_file), (sys.stderr, stderr_file)):
        with path.open("ab") as file:
            os.dup2(file.fileno(), stream.fileno())
    sys.argv = ["llamasup", *words]
    main()
