"""Writes and reads the contact file, which tells local commands how to reach the daemon.

Only the daemon's user, and root, can read the file.
"""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from llamasup.errors import LlamasupError
from llamasup.system.files import NO_ROOM, write_atomically

log = logging.getLogger(__name__)

_FILE_NAME = "contact.json"


class Contact(NamedTuple):
    url: str
    key: str | None = None


@contextmanager
def published(contact: Contact, state_dir: Path) -> Iterator[None]:
    """Writes the contact file, and removes it when the block ends. If the disk is full, the block runs without it."""
    try:
        # A killed daemon leaves its file, whose key would be refused. That must go even if no new one can be written.
        (state_dir / _FILE_NAME).unlink(missing_ok=True)
        write_atomically(state_dir / _FILE_NAME, json.dumps(contact._asdict()))
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise LlamasupError(f"cannot write to the state folder {state_dir}: {error.strerror}") from None
        log.warning("the disk of %s is full, so commands must find this daemon and its key by the config", state_dir)
    try:
        yield
    finally:
        with suppress(OSError):
            (state_dir / _FILE_NAME).unlink()


def read_contact(state_dir: Path) -> Contact | None:
    """Returns what the contact file says, or None if it is absent, unreadable or damaged."""
    try:
        contact = Contact(**json.loads((state_dir / _FILE_NAME).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
    return contact if isinstance(contact.url, str) and isinstance(contact.key, str | None) else None
