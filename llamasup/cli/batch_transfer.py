"""Takes a batch to the daemon, follows it, and brings its results back."""

import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO
from urllib.parse import quote

from llamasup.cli.batch_input import CHAT, Converter
from llamasup.cli.batch_view import Json, answer_line
from llamasup.cli.client import Client
from llamasup.errors import ConfigError, LlamasupError, Problem
from llamasup.system.files import draft_of
from llamasup.system.logs import one_line

FIRST_POLL_SECONDS, POLL_SECONDS = 0.05, 1.0
OUTAGE_SECONDS = 600  # a wait outlasts a restart of the daemon, or of its machine


def batch_path(batch_id: str) -> str:
    return f"/v1/batches/{quote(batch_id.strip() or '-', safe='', errors='replace')}"


def send(client: Client, converter: Converter) -> Json:
    """Returns the batch once it has passed validation. If it does not, the upload is removed."""
    with tempfile.TemporaryFile() as draft:
        try:
            converter.write(draft)
            draft.seek(0)
        except OSError as error:
            raise LlamasupError(f"cannot write in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR.") from None
        for warning in converter.warnings:
            print(one_line(str(warning)), file=sys.stderr)
        with client.reaching():
            form = {"file": (converter.path.name.encode(errors="replace").decode(), draft)}
            file = client.read(client.http.post("/v1/files", data={"purpose": "batch"}, files=form))
    try:
        fields = {"input_file_id": file["id"], "endpoint": converter.endpoint or CHAT, "completion_window": "24h"}
        batch = follow(lambda: client, client.post("/v1/batches", **fields), lambda b: b["status"] != "validating")
        if batch["errors"]:
            raise ConfigError(Problem(converter.path, e["line"], e["message"]) for e in batch["errors"]["data"])
    except LlamasupError:
        with suppress(LlamasupError):
            delete_file(client, file["id"])
        raise
    return batch


def follow(connect: Callable[[], Client], batch: Json, is_enough: Callable[[Json], bool]) -> Json:
    """`connect` is called again after a failure, since a daemon that has restarted has another key."""
    client, pause, heard = connect(), FIRST_POLL_SECONDS, time.monotonic()
    while not is_enough(batch):
        time.sleep(pause)
        pause = min(pause * 1.5, POLL_SECONDS)
        try:
            batch, heard = client.get(batch_path(batch["id"])), time.monotonic()
        except LlamasupError as error:
            if time.monotonic() - heard > OUTAGE_SECONDS:
                raise
            batch["llamasup"] |= {"paused": False, "code": "no_answer", "reason": str(error)}
            client = connect()
    return batch


def delete_file(client: Client, file_id: str) -> bool:
    """Says whether it was still there."""
    with client.reaching():
        response = client.http.delete(f"/v1/files/{file_id}")
    return response.status_code != 404 and bool(client.read(response)["deleted"])


def copy_results(client: Client, batch_id: str, out: IO[bytes], *, as_text: bool, as_array: bool) -> int:
    """Returns how many there were."""
    count = 0
    for count, line in enumerate(_records(client, batch_id), 1):
        if as_text:
            line = answer_line(json.loads(line)).encode()
        elif out.isatty():
            line = json.dumps(json.loads(line)).encode()  # escapes all that a terminal could take for a command
        out.write((b"," if count > 1 else b"[") + line + b"\n" if as_array else line + b"\n")
    if as_array:
        out.write(b"]\n" if count else b"[]\n")
    return count


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """The file changes only if the block ends well. A device, a pipe or a link's target is written in place."""
    is_plain = not path.is_symlink() and (path.is_file() or not path.exists())
    try:
        with draft_of(path) if is_plain else nullcontext(path) as draft, draft.open("wb") as out:
            yield out
    except OSError as error:
        raise LlamasupError(f"cannot write {path}: {error.strerror}") from None


def _records(client: Client, batch_id: str) -> Iterator[bytes]:
    with client.reaching(), client.http.stream("GET", f"{batch_path(batch_id)}/results") as response:
        if not response.is_success:
            response.read()
            client.read(response)
        rest = b""
        for piece in response.iter_bytes():
            *lines, rest = (rest + piece).split(b"\n")
            yield from lines
