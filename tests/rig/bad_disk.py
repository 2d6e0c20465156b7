"""Runs the daemon on a disk that a test can stall or make small. The saves themselves are llama.cpp's own."""

import asyncio
import runpy
import shutil
import signal
import sys
from pathlib import Path

from llamasup.llama.slots import Slots
from llamasup.supervisor.saved_slots import KEPT_FREE_BYTES


class BadDisk:
    def __init__(self, folder):
        self.wrapper = (sys.executable, __file__, str(folder))
        self.stall = folder / "stall"  # no save ends while this exists
        self.has_stalled = folder / "has-stalled"
        self.freeze = folder / "freeze"  # if this exists, the child is stopped before its next save
        self.room = folder / "room"  # if this exists, it holds how many bytes the disk has for saves

    def install(self):
        real_save = Slots.save
        real_usage = shutil.disk_usage

        async def save(slots, slot, file):
            if self.freeze.exists():
                self.freeze.unlink()
                slots._child.process.send(signal.SIGSTOP)
            result = await real_save(slots, slot, file)
            while self.stall.exists():
                self.has_stalled.touch()
                await asyncio.sleep(0.01)
            return result

        def disk_usage(folder):
            if not self.room.exists():
                return real_usage(folder)
            used = sum(file.stat().st_size for file in Path(folder).glob("*.slot"))
            return real_usage(folder)._replace(free=KEPT_FREE_BYTES + int(self.room.read_text()) - used)

        Slots.save = save
        shutil.disk_usage = disk_usage


if __name__ == "__main__":
    _, folder, _python, _option, module, *words = sys.argv
    BadDisk(Path(folder)).install()
    sys.argv = [module, *words]
    runpy.run_module(module, run_name="__main__")
