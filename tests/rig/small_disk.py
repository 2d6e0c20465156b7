"""A file system in memory, which can be shrunk and filled to its last byte. Only root can mount one."""

import shutil
import subprocess
from contextlib import contextmanager, suppress

ROOMY_BYTES = 8 * 2**30  # of which only what is used takes memory
SLACK_BYTES = 8 * 2**20  # for what is written while it shrinks


class SmallDisk:
    def __init__(self, folder):
        self._folder = folder
        self._filler = folder / "filler"

    def fill(self):
        self._resize(shutil.disk_usage(self._folder).used + SLACK_BYTES)
        with self._filler.open("ab", buffering=0) as filler, suppress(OSError):
            while True:
                filler.write(bytes(2**20))

    def make_room(self):
        self._filler.unlink(missing_ok=True)
        self._resize(ROOMY_BYTES)

    def _resize(self, size):
        subprocess.run(["mount", "-o", f"remount,size={size}", self._folder], check=True)


@contextmanager
def small_disk(folder):
    """Mounts a disk on this new folder and yields it, or yields None if mounting is not allowed."""
    folder.mkdir(parents=True)
    mount = ["mount", "-t", "tmpfs", "-o", f"size={ROOMY_BYTES},mode=700", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        yield None
        return
    try:
        yield SmallDisk(folder)
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
