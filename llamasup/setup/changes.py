"""Carries out changes to the machine as steps. Each is announced, is skipped in a dry run, and may have an undo."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from llamasup.errors import LlamasupError
from llamasup.setup.account import Account
from llamasup.setup.systemctl import Manager
from llamasup.system.files import draft_of


@dataclass
class Changes:
    show: Callable[[str], None]
    is_dry_run: bool = False
    steps: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _undos: list[Callable[[], object]] = field(default_factory=list)

    def note(self, text: str) -> None:
        self.notes.append(text)
        self.show(text)

    def do(self, step: str, action: Callable[[], object], undo: Callable[[], object] | None = None) -> None:
        """Announces `step`, and runs `action` unless this is a dry run. `undo` must work even if `action` failed."""
        self.steps.append(step)
        self.show(f"{'Would' if self.is_dry_run else '==>'} {step}")
        if self.is_dry_run:
            return
        if undo:
            self.on_failure(undo)
        try:
            action()
        except OSError as error:
            raise LlamasupError(f"cannot {step}: {error.strerror or error}") from None

    def on_failure(self, undo: Callable[[], object]) -> None:
        self._undos.append(undo)

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Runs the undos of the steps taken so far, the last one first, if the block raises."""
        try:
            yield
        except BaseException:
            while self._undos:
                try:
                    self._undos.pop()()
                except (OSError, LlamasupError) as error:
                    self.note(f"While undoing: {error}")
            raise
        finally:
            self._undos.clear()

    def systemctl(self, manager: Manager, verb: str, *words: str, undo: str = "") -> None:
        """Runs a systemctl command as a step. `undo` is the systemctl verb that reverses it."""
        back = partial(manager.run, undo, *words) if undo else None
        self.do(f"run {manager.shown(verb, *words)}", partial(manager.run, verb, *words), back)

    def create(self, path: Path, text: str, owner: Account | None = None, *, is_private: bool = False) -> None:
        """Creates a file that the admin will maintain. An existing file is left unchanged, whatever it holds."""
        if os.path.lexists(path):
            self.note(f"Keeping {path}, which was already there.")
            return

        def create() -> None:
            path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if is_private else 0o644)
            self.on_failure(path.unlink)
            with os.fdopen(descriptor, "w", encoding="utf-8") as file:
                if owner:
                    os.fchown(descriptor, owner.uid, -1)
                file.write(text)

        self.do(f"write {path}", create)

    def write(self, path: Path, text: str) -> bool:
        """Writes a file that llamasup maintains, and returns whether the content differs from what was there."""
        before = path.read_bytes() if path.exists() else None
        if before != text.encode():
            self.do(f"write {path}", lambda: _set_file(path, text.encode()), lambda: _set_file(path, before))
        return before != text.encode()

    def withdraw(self, path: Path) -> None:
        """Removes a file that `write` has made, if it is there. An undo puts it back."""
        if path.exists():
            before = path.read_bytes()
            self.do(f"remove {path}", path.unlink, lambda: _set_file(path, before))

    def link(self, path: Path, target: Path) -> None:
        before = path.readlink() if path.is_symlink() else None
        if before != target:
            self.do(f"link {path} to {target}", lambda: _set_link(path, target), lambda: _set_link(path, before))

    def remove(self, path: Path) -> None:
        """Removes a file, a link or a whole folder. This cannot be undone."""
        if path.is_dir() and not path.is_symlink():
            self.do(f"remove {path}", lambda: shutil.rmtree(path))
        elif os.path.lexists(path):
            self.do(f"remove {path}", path.unlink)


def _set_file(path: Path, content: bytes | None) -> None:
    _replace(path, None if content is None else lambda draft: draft.write_bytes(content))


def _set_link(path: Path, target: Path | None) -> None:
    _replace(path, None if target is None else lambda draft: draft.symlink_to(target))


def _replace(path: Path, make: Callable[[Path], object] | None) -> None:
    """Replaces `path` atomically with the file or link that `make` creates. If `make` is None, removes `path`.

    Even after a kill or a power cut, `path` is either the old version or the new one.
    """
    if make is None:
        path.unlink(missing_ok=True)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with draft_of(path) as draft:
        make(draft)
