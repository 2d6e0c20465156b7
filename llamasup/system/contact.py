"""How commands on this machine reach the running daemon. Only its own user, and root, can read this file."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from llamasup.errors import LlamasupError
from llamasup.system.files import write_atomically

_FILE_NAME = "contact.json"


class Contact(NamedTuple):
    url: str
    key: str | None = None


@contextmanager
def published(contact: Contact, state_dir: Path) -> Iterator[None]:
    try:
        write_atomically(state_dir / _FILE_NAME, json.dumps(contact._asdict()))
    except OSError as error:
        raise LlamasupError(f"cannot write to the state folder {state_dir}: {error.strerror}") from None
    try:
        yield
    finally:
        (state_dir / _FILE_NAME).unlink(missing_ok=True)


def read_contact(state_dir: Path) -> Contact | None:
    try:
        return Contact(**json.loads((state_dir / _FILE_NAME).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
