"""Runs a server's `stop_command`, which ends whatever its `command` has started elsewhere, such as a container.

The stop command runs at each unload, and when the daemon dies. In the second case, systemd may kill the stop command
along with the daemon. So a note is kept on disk, which tells the next daemon to run the stop command again.
"""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path

import msgspec

from llamasup.errors import LlamasupError
from llamasup.programs.program import Program, with_port
from llamasup.system.processes import Errand
from llamasup.system.versioned import read_typed, write_versioned

log = logging.getLogger(__name__)

VERSION = 1
STOP_COMMAND_SECONDS = 20


class _Note(msgspec.Struct):
    port: int = 0


class StopCommand:
    def __init__(self, program: Program, port: int, state_dir: Path) -> None:
        assert program.server.stop_command
        self._port = port
        self._note = _note_of(program, state_dir)
        self.errand = Errand(with_port(program.server.stop_command, port), program.env_for(port), program.folder)

    async def leave_note(self) -> None:
        with suppress(LlamasupError):  # a full disk must not keep the program from serving
            await asyncio.to_thread(write_versioned, self._note, VERSION, {"port": self._port})

    async def run(self) -> int:
        status = await self.errand.run(STOP_COMMAND_SECONDS)
        with suppress(OSError):
            await asyncio.to_thread(self._note.unlink)
        return status


async def stop_leftover(program: Program, state_dir: Path) -> None:
    """Runs the stop command if the previous daemon died while the program was running.

    The command may well find nothing to stop, since it may have run already when that daemon died.
    """
    if not program.server.stop_command:
        return
    try:
        note = await asyncio.to_thread(read_typed, _note_of(program, state_dir), VERSION, _Note)
        if note.port:
            await StopCommand(program, note.port, state_dir).run()
    except (LlamasupError, OSError) as error:
        log.warning("%s: cannot stop what may be left of it: %s", program.server_name, error)


def _note_of(program: Program, state_dir: Path) -> Path:
    return state_dir / f"running-{program.server_name}.json"
