"""Uploads a batch to the daemon, polls its progress, and downloads its results."""

import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO
from urllib.parse import quote

from msgspec import Struct

from llamasup.batch.objects import Status
from llamasup.cli.batch_input import Converter
from llamasup.cli.batch_object import BatchObject, read_batch
from llamasup.cli.batch_view import answer_line
from llamasup.cli.client import Client
from llamasup.config.endpoints import CHAT
from llamasup.errors import ConfigError, LlamasupError
from llamasup.protocol.json import Json
from llamasup.system.logs import one_line

FIRST_POLL_SECONDS = 0.05
POLL_SECONDS = 1.0
OUTAGE_SECONDS = 600  # long enough for polling to survive a restart of the daemon, or of its machine
LARGEST_PAGE = 100
_NO_ANSWER = "no_answer"  # the code that a batch is given while it cannot be polled

Connect = Callable[[], Client]


class _Page(Struct):
    data: list[Json]
    has_more: bool


def batch_path(batch_id: str) -> str:
    return f"/v1/batches/{quote(batch_id.strip() or '-', safe='', errors='replace')}"


def fetch_batch(client: Client, batch_id: str) -> BatchObject:
    return read_batch(client, client.get(batch_path(batch_id)))


def newest_batches(client: Client, limit: int) -> list[BatchObject]:
    batches: list[BatchObject] = []
    while len(batches) < limit:
        after = batches[-1].id if batches else ""
        answer = client.get("/v1/batches", after=after, limit=min(limit - len(batches), LARGEST_PAGE))
        page = client.convert(answer, _Page)
        batches += [read_batch(client, raw) for raw in page.data]
        if not page.has_more:
            break
    return batches


def cancel_batch(connect: Connect, batch_id: str) -> BatchObject:
    """Cancels a batch, and returns it once it has ended."""
    client = connect()
    batch = read_batch(client, client.post(f"{batch_path(batch_id)}/cancel"))
    return _follow_quietly(connect, batch, lambda latest: latest.has_ended)


def send(client: Client, converter: Converter) -> BatchObject:
    """Uploads the converted input file, creates a batch from it, and returns the batch.

    If the batch cannot be created, the upload is deleted.
    """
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
        fields = {"input_file_id": file["id"], "endpoint": converter.endpoint or CHAT.path, "completion_window": "24h"}
        return read_batch(client, client.post("/v1/batches", **fields))
    except LlamasupError:
        with suppress(LlamasupError):
            delete_file(client, file["id"])
        raise


def wait_for_validation(connect: Connect, batch: BatchObject) -> BatchObject:
    """Returns the batch once the daemon has checked its input. If the input is refused, its upload is deleted."""
    batch = _follow_quietly(connect, batch, lambda latest: latest.summary.status != Status.VALIDATING)
    if batch.errors:
        with suppress(LlamasupError):
            delete_file(connect(), batch.input_file_id)
    return batch


def _follow_quietly(connect: Connect, batch: BatchObject, is_enough: Callable[[BatchObject], bool]) -> BatchObject:
    """Polls a batch as `follow` does, and prints a line on stderr the first time that a poll fails."""
    has_warned = False

    def warn_and_check(latest: BatchObject) -> bool:
        nonlocal has_warned
        if latest.summary.code == _NO_ANSWER and not has_warned:
            has_warned = True
            print(one_line(f"{latest.id}: waiting: {latest.summary.reason}"), file=sys.stderr)
        return is_enough(latest)

    return follow(connect, batch, warn_and_check)


def follow(connect: Connect, batch: BatchObject, is_enough: Callable[[BatchObject], bool]) -> BatchObject:
    """Polls a batch until `is_enough` returns true for it, and returns the batch as it then is.

    Failed polls are tolerated until no poll has succeeded for `OUTAGE_SECONDS`, and then the error is raised. After
    each tolerated failure, `connect` is called for a new client, since a daemon that has restarted has a new key.
    """
    client = connect()
    interval = FIRST_POLL_SECONDS
    last_answer_at = time.monotonic()
    while not is_enough(batch):
        time.sleep(interval)
        interval = min(interval * 1.5, POLL_SECONDS)
        try:
            batch = fetch_batch(client, batch.id)
            last_answer_at = time.monotonic()
        except LlamasupError as error:
            if time.monotonic() - last_answer_at > OUTAGE_SECONDS:
                raise
            batch.summary.paused = False
            batch.summary.code = _NO_ANSWER
            batch.summary.reason = str(error)
            with suppress(ConfigError):  # someone may be in the middle of editing the config
                client = connect()
    return batch


def delete_file(client: Client, file_id: str) -> bool:
    """Deletes a file from the daemon's store. Returns False if the file was already gone."""
    with client.reaching():
        response = client.http.delete(f"/v1/files/{file_id}")
    return response.status_code != 404 and bool(client.read(response)["deleted"])


def copy_results(client: Client, batch_id: str, out: IO[bytes], *, as_text: bool, as_array: bool) -> int:
    """Writes a batch's results to `out`, one a line, and returns how many there were.

    Each result is JSON, or with `as_text` its `custom_id` and its answer. `as_array` makes the results one JSON array.
    """
    count = 0
    for count, line in enumerate(_records(client, batch_id), 1):
        if as_text:
            line = answer_line(json.loads(line)).encode()
        elif out.isatty():
            line = json.dumps(json.loads(line)).encode()  # so no terminal control code is left unescaped
        if as_array:
            out.write(b"[" if count == 1 else b",")
        out.write(line + b"\n")
    if as_array:
        out.write(b"]\n" if count else b"[]\n")
    return count


def _records(client: Client, batch_id: str) -> Iterator[bytes]:
    with client.reaching(), client.http.stream("GET", f"{batch_path(batch_id)}/results") as response:
        if not response.is_success:
            response.read()
            client.read(response)
        rest = b""
        for piece in response.iter_bytes():
            *lines, rest = (rest + piece).split(b"\n")
            yield from lines
