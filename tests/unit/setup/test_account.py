"""Root acts as several users in turn. glibc aborts if a change of ids works in one thread and fails in another."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as another user")

AS_ROOT_AND_THEN_AS_NOBODY = """
import dataclasses, os, sys, threading, time
from llamasup.setup.account import acting_as, find_account
from llamasup.system import capabilities

capabilities.THREADS_END_SECONDS = float(sys.argv[2])
with acting_as(dataclasses.replace(find_account("root"), lacks_capabilities=True)):
    threading.Thread(target=time.sleep, args=[float(sys.argv[1])], daemon=True).start()
with acting_as(find_account("nobody")):
    print(os.getuid())
"""


def run(thread_seconds, patience_seconds, home="/root"):
    command = [sys.executable, "-c", AS_ROOT_AND_THEN_AS_NOBODY, str(thread_seconds), str(patience_seconds)]
    return subprocess.run(command, env=os.environ | {"HOME": home}, capture_output=True, text=True)


@pytest.mark.parametrize("home", ["/root", "/"])
def test_a_thread_that_was_started_without_capabilities_is_waited_for(home):
    result = run(thread_seconds=0.2, patience_seconds=30, home=home)
    assert (result.returncode, result.stdout) == (0, "65534\n"), result.stderr


def test_such_a_thread_that_does_not_end_gives_an_error_and_no_abort():
    result = run(thread_seconds=100, patience_seconds=0.1)
    assert (result.returncode, "cannot act as nobody" in result.stderr) == (1, True)
