"""Talks to one service manager: the system's, or a user's."""

import shlex
import subprocess
from dataclasses import dataclass

from llamasup.errors import LlamasupError

_JOURNAL_LINES = 15


@dataclass(frozen=True)
class Manager:
    options: tuple[str, ...] = ()

    def command(self, *words: str) -> str:
        """Returns a systemctl command as the admin would type it."""
        return ("" if self.options else "sudo ") + self.shown(*words)

    def shown(self, *words: str) -> str:
        return shlex.join(["systemctl", *self.options[:1], *words])

    def run(self, *words: str) -> None:
        result = _run("systemctl", *self.options, *words)
        if result.returncode:
            raise LlamasupError(f"`{self.shown(*words)}` failed: {' '.join(result.stderr.split())}")

    def is_reachable(self) -> bool:
        return not _run("systemctl", *self.options, "show", "--property=Version").returncode

    def version(self) -> int:
        words = _run("systemctl", "--version").stdout.split()
        return int(words[1]) if words[1:] and words[1].isdecimal() else 0

    def is_running(self, unit: str) -> bool:
        return self._ask("is-active", unit) in ("active", "activating", "reloading")

    def is_enabled(self, unit: str) -> bool:
        return self._ask("is-enabled", unit) == "enabled"

    def settings_of(self, unit: str, *names: str) -> dict[str, str]:
        """Returns the effective values of the settings `names` for `unit`, with all its drop-ins applied."""
        lines = _run("systemctl", *self.options, "show", f"--property={','.join(names)}", unit).stdout.splitlines()
        return {name: value for name, _, value in (line.partition("=") for line in lines)}

    def log_since(self, unit: str, since: float) -> list[str]:
        query = [f"--unit={unit}", f"--since=@{since:.3f}", f"--lines={_JOURNAL_LINES}", "--output=cat", "--quiet"]
        return _run("journalctl", *self.options, *query).stdout.splitlines()

    def _ask(self, question: str, unit: str) -> str:
        return _run("systemctl", *self.options, question, unit).stdout.strip()


SYSTEM = Manager()
USER = Manager(("--user",))


def manager_of(user: str) -> Manager:
    """Returns another user's service manager, which only root can reach."""
    return Manager(("--user", f"--machine={user}@.host"))


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError as error:
        return subprocess.CompletedProcess(command, 127, "", f"{command[0]}: {error.strerror}")
