"""What the daemon's side of the watchdog does. The restart itself is in test_system_service.py."""

import os
import socket
import subprocess
import sys

HANGS_ON_A_LINE = """
import asyncio, sys, threading
from llamasup.system.systemd import Notifier
def the_culprit(): threading.Event().wait()
async def main():
    asyncio.get_running_loop().add_reader(sys.stdin, the_culprit)
    await Notifier().keep_informed(lambda: "all is well")
asyncio.run(main())
"""


def test_a_loop_that_hangs_says_where():
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0llamasup-test-{os.getpid()}")
        env = os.environ | {"NOTIFY_SOCKET": f"@llamasup-test-{os.getpid()}", "WATCHDOG_USEC": "1000000"}
        pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", HANGS_ON_A_LINE], env=env, text=True, **pipes) as service:
            try:
                assert {systemd.recv(100) for _ in range(4)} == {b"WATCHDOG=1\nSTATUS=all is well"}
                print(file=service.stdin, flush=True)
                assert any("in the_culprit" in line for line in service.stderr)
            finally:
                service.kill()
