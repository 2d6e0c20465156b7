"""Fetches GGUF files into a Hugging Face cache.

huggingface_hub discards a partial file when its process ends, and a model is tens of gigabytes. So this module
downloads the bytes itself, through the library's HTTP session, into a file that a later run can resume. The library
then finds the finished blob and makes the cache's links. Only a file that is too large for plain HTTP is downloaded by
the library.
"""

import fcntl
import hashlib
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedRandom
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hf
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from rich.console import Console
from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

from llamasup import __version__
from llamasup.config.units import GIB, MIB, show_duration, show_size
from llamasup.errors import LlamasupError
from llamasup.llama import hub
from llamasup.llama.gguf_header import read_to_end_of_header
from llamasup.system.big_files import drop_from_page_cache
from llamasup.system.files import draft_of
from llamasup.system.permissions import is_denied, nearest_existing

SPARE_BYTES = GIB
OUTAGE_SECONDS = 600  # how long a download is tried again while it makes no progress
TRIES_WITHOUT_PROGRESS = 3  # the fewest such tries, however long they take
TRIES_WHILE_BUSY = 5
LONGEST_WAIT_SECONDS = 60
SILENCE_SECONDS = 60
LISTING_SECONDS = 30  # the longest silence while a repository's files are listed
FIRST_HEADER_BYTES = 2 * MIB
MAX_HEADER_BYTES = 256 * MIB
MAX_HTTP_BYTES = 50 * 10**9  # the hub serves a larger file only through Xet

_Answer = TypeVar("_Answer")


@dataclass(frozen=True)
class RemoteFile:
    """Describes one file of a repository on the hub."""

    repository: str
    name: str
    commit: str
    etag: str
    size_bytes: int

    @property
    def is_resumable(self) -> bool:
        """Tells whether an interrupted download of the file can be resumed.

        It can if the file is small enough for the hub to serve over plain HTTP, since we then fetch it ourselves.
        """
        return self.size_bytes <= MAX_HTTP_BYTES

    def blob(self, cache: Path) -> Path:
        return cache / hub.repository_folder(self.repository) / "blobs" / self.etag

    def partial(self, cache: Path) -> Path:
        return self.blob(cache).with_name(f"{self.etag}.partial")

    def lacking_bytes(self, cache: Path) -> int:
        """Returns how many bytes of the file are still to be downloaded."""
        paths = [self.blob(cache), self.partial(cache)] if self.is_resumable else [self.blob(cache)]
        here = next((path for path in paths if path.exists()), None)
        return max(0, self.size_bytes - (here.stat().st_size if here else 0))


def look_up(reference: hub.Reference) -> list[RemoteFile]:
    """Returns the remote files that `reference` names: the shards of the weights, the projector and the draft model.

    They are all of one commit, since a model is usable only if one snapshot holds all its shards.
    """
    try:
        names = _with_retries(lambda: _fetch_listing(reference.repository))
        chosen = reference.choose_all(names)
        if not chosen:
            tags = ", ".join(sorted({hub.tag_of(name) for name in hub.weights_among(names)})) or "no GGUF files"
            raise LlamasupError(f"it has {tags}")
        first = _describe(reference.repository, chosen[0], "main")
        return [first, *(_describe(reference.repository, name, first.commit) for name in chosen[1:])]
    except Exception as error:  # the library changes its HTTP client, and with it the classes of network errors
        raise LlamasupError(f"cannot find {reference}: {_explain(error)}") from None


def in_download_order(files: Iterable[RemoteFile]) -> list[RemoteFile]:
    """Returns each file once, with the projectors and drafts before all the weights.

    A preset counts as complete once its weights are in the cache. If the weights came first, a running daemon could
    start to serve the model without its projector. And after an interruption, the next `llamasup pull` would take the
    model for complete and fetch nothing.
    """
    return sorted(dict.fromkeys(files), key=lambda file: hub.is_weights(file.name))


def list_files(repository: str) -> dict[str, int]:
    """Returns the size of each file of a repository."""
    try:
        return _with_retries(lambda: _fetch_listing(repository))
    except Exception as error:
        raise LlamasupError(f"cannot find {repository}: {_explain(error)}") from None


def _fetch_listing(repository: str) -> dict[str, int]:
    """Asks the hub for the size of each file, page by page. The library's own listing cannot be given a time limit."""
    sizes: dict[str, int] = {}
    url: str | None = f"{constants.ENDPOINT}/api/models/{repository}/tree/main?recursive=true"
    while url:
        response = hf.get_session().get(url, headers=_headers(), timeout=LISTING_SECONDS, follow_redirects=True)
        hf.hf_raise_for_status(response)
        sizes |= {entry["path"]: entry["size"] for entry in response.json() if entry["type"] == "file"}
        url = response.links.get("next", {}).get("url")
    return sizes


def fetch_header(repository: str, name: str, path: Path) -> None:
    """Writes the start of a remote GGUF file to `path`, up to a little past its header."""
    try:
        start = _RemoteStart(hf.hf_hub_url(repository, name))
        read_to_end_of_header(start)
        path.write_bytes(start.data)
    except Exception as error:
        raise LlamasupError(f"cannot read the header of {name}: {_explain(error)}") from None


class _RemoteStart:
    """Reads a remote file from its start, and keeps in `data` all that it has fetched.

    It fetches ahead to save requests. If a read ends at offset N and that is beyond `data`, the file is fetched up to
    offset 2 * N, or up to `FIRST_HEADER_BYTES` if that is further.
    """

    def __init__(self, url: str) -> None:
        self.data = bytearray()
        self._url = url
        self._position = 0

    def read(self, size: int, /) -> bytes:
        start = self._position
        self._position += size
        if self._position > MAX_HEADER_BYTES:
            raise ValueError(f"it is longer than {show_size(MAX_HEADER_BYTES)}")
        if self._position > len(self.data):
            self.data += _with_retries(lambda: self._fetch_up_to(max(2 * self._position, FIRST_HEADER_BYTES)))
        return bytes(self.data[start : self._position])

    def _fetch_up_to(self, end: int) -> bytearray:
        start = len(self.data)
        with _ranged(self._url, f"{start}-{end - 1}") as response:
            skipped = 0 if response.status_code == 206 else start  # the hub may ignore the range
            got = bytearray()
            for chunk in response.iter_bytes():
                got += chunk
                if len(got) >= skipped + end - start:
                    break
        return got[skipped:]


def check_cache(files: Iterable[RemoteFile], cache: Path) -> None:
    """Raises a LlamasupError if the files should not be downloaded into `cache`.

    That is so if the cache or a file's place in it cannot be read, if the disk lacks room, or if root would write to
    another user's cache.
    """
    files = list(files)
    check_places(files, cache)
    needed = sum(file.lacking_bytes(cache) for file in files)
    nearest = nearest_existing(cache)
    if needed and os.geteuid() == 0 and nearest.stat().st_uid != 0:
        raise LlamasupError(f"{nearest} is another user's, who could not manage files of root's. Pull as that user.")
    free = shutil.disk_usage(nearest).free
    if needed and needed + SPARE_BYTES > free:
        figures = f"{show_size(needed)} to download, {show_size(SPARE_BYTES)} to spare, and {show_size(free)} free"
        raise LlamasupError(f"not enough room in {cache}: {figures}. Free some, or name fewer models.")


def check_places(files: Sequence[RemoteFile], cache: Path) -> None:
    """Raises a LlamasupError if this user cannot read `cache`, or the place in it of one of the files."""
    if files:
        hub.check_readable(cache)
    for file in files:
        root = cache / hub.repository_folder(file.repository)
        if is_denied(file.blob(cache)) or is_denied(root / "snapshots" / file.commit / file.name):
            fix = "Let that user read and write that folder and all that is in it."
            raise LlamasupError(f"the user that llamasup runs as cannot read {file.name} in {root}. {fix}")


def download_all(
    files: Sequence[RemoteFile], cache: Path, on_start: Callable[[RemoteFile], None] | None = None
) -> None:
    """Downloads the files in turn, and calls `on_start` before each.

    It also points each repository's `refs/main` at the downloaded commit, because `hf cache prune` deletes every
    snapshot that no ref names. If the ref does not exist yet, it is written after the repository's first file, which
    protects the unfinished download. If the ref exists, it is changed only after the repository's last file, which
    protects the old snapshot until the new one is complete.
    """
    last_files = {file.repository: file for file in files}
    for file in files:
        if on_start:
            on_start(file)
        main = cache / hub.repository_folder(file.repository) / "refs" / "main"
        try:
            _fetch_and_link(file, cache)
            if file == last_files[file.repository] or not main.exists():
                _write_ref(main, file.commit)
        except Exception as error:
            raise LlamasupError(f"cannot download {file.name}: {_explain(error)}. Run this again to go on.") from None


def download(file: RemoteFile, cache: Path) -> None:
    """Downloads a file into the cache, and makes its links. It raises a LlamasupError if that fails."""
    download_all([file], cache)


def _fetch_and_link(file: RemoteFile, cache: Path) -> None:
    if file.is_resumable and not file.blob(cache).exists():
        file.blob(cache).parent.mkdir(parents=True, exist_ok=True)
        with file.partial(cache).open("a+b") as partial:
            fcntl.flock(partial, fcntl.LOCK_EX)  # this waits for any other pull of the same file
            if not file.blob(cache).exists():
                _fill(partial, file)
                _verify(partial, file)
                drop_from_page_cache(partial)
                file.partial(cache).replace(file.blob(cache))
    _through_outages(lambda: hf.hf_hub_download(file.repository, file.name, revision=file.commit, cache_dir=cache))


def _write_ref(ref: Path, commit: str) -> None:
    """Writes `commit` to the file `ref`. huggingface_hub writes no ref itself when a download names a commit."""
    if ref.is_file() and ref.read_text(errors="replace") == commit:
        return
    ref.parent.mkdir(parents=True, exist_ok=True)
    with draft_of(ref) as draft:  # a running daemon may read the ref at any time
        draft.write_text(commit)


def _with_retries(ask: Callable[[], _Answer]) -> _Answer:
    """Calls `ask` and returns its result. It retries a few times while the hub answers with a 429 or a 5xx."""
    for retries in range(TRIES_WHILE_BUSY - 1):
        try:
            return ask()
        except HfHubHTTPError as error:
            if not _is_transient(error):
                raise
            status = error.response.status_code
            seconds = _seconds_to_wait(error, retries)
        print(f"The hub answers {status}. Trying again in {seconds} s.", file=sys.stderr)
        time.sleep(seconds)
    return ask()


def _through_outages(work: Callable[[], object], bytes_here: Callable[[], int] = lambda: 0) -> None:
    """Calls `work`, and retries it while it fails because the network is down or the hub is busy.

    `bytes_here` returns how much has been downloaded so far, and a new highest value counts as progress. After
    `OUTAGE_SECONDS` without progress, a LlamasupError is raised.
    """
    most_bytes = bytes_here()
    failures = 0
    while True:
        try:
            work()
            return
        except Exception as error:
            cause = _cause_of(error)
            if not _is_transient(cause):
                raise
        if not failures or bytes_here() > most_bytes:
            most_bytes = bytes_here()
            failures = 0
            give_up_at = time.monotonic() + OUTAGE_SECONDS
        # A `Retry-After` of 0 must not make this a tight loop.
        seconds = _seconds_to_wait(cause, failures) or min(2**failures, LONGEST_WAIT_SECONDS)
        failures += 1
        why = _explain(cause).rstrip(".")
        limit = show_duration(OUTAGE_SECONDS)
        if failures >= TRIES_WITHOUT_PROGRESS and time.monotonic() > give_up_at:
            raise LlamasupError(f"no progress for {limit}: {why}")
        print(f"{why}. Trying again in {seconds} s, and giving up after {limit} without progress.", file=sys.stderr)
        time.sleep(seconds)


def _cause_of(error: BaseException) -> BaseException:
    """Returns the underlying error if huggingface_hub has wrapped it, or else `error` itself.

    When a request fails, the library may only report that the file is not in the cache.
    """
    return error.__cause__ if isinstance(error, LocalEntryNotFoundError) and error.__cause__ else error


def _is_transient(error: BaseException) -> bool:
    """Tells whether the error is a 429, a 5xx or a fault of the network, so that a later try may work."""
    if isinstance(error, HfHubHTTPError):
        return error.response.status_code == 429 or error.response.status_code >= 500
    # The class is matched by its name, because releases of the library use different HTTP clients.
    return any(each.__name__ == "TransportError" for each in type(error).__mro__)


def _seconds_to_wait(error: BaseException, retries: int) -> int:
    """Returns the wait that the hub asks for, or else one that doubles with each retry. Both have an upper limit."""
    retry_after = error.response.headers.get("Retry-After", "") if isinstance(error, HfHubHTTPError) else ""
    seconds: int = int(retry_after) if retry_after.isdecimal() else 2**retries
    return min(seconds, LONGEST_WAIT_SECONDS)


def _describe(repository: str, name: str, revision: str) -> RemoteFile:
    found = _with_retries(lambda: hf.get_hf_file_metadata(hf.hf_hub_url(repository, name, revision=revision)))
    if not (found.commit_hash and found.size and found.etag and re.fullmatch(r"[\w-]+", found.etag)):
        raise LlamasupError(f"the hub gives no size or checksum for {name}")
    return RemoteFile(repository, name, found.commit_hash, found.etag, found.size)


def _fill(partial: BufferedRandom, file: RemoteFile) -> None:
    """Downloads the rest of the file with a progress bar, and tries again when the connection breaks."""
    columns = (*Progress.get_default_columns(), DownloadColumn(binary_units=True), TransferSpeedColumn())
    with Progress(*columns, console=Console(stderr=True)) as progress:
        bar = progress.add_task("", total=file.size_bytes, completed=partial.seek(0, 2))

        def fetch_what_lacks() -> None:
            if partial.tell() < file.size_bytes:  # the connection may break after the last byte
                _fetch_rest(partial, file, lambda: progress.update(bar, completed=partial.tell()))

        _through_outages(fetch_what_lacks, partial.tell)


def _fetch_rest(partial: BufferedRandom, file: RemoteFile, on_progress: Callable[[], None]) -> None:
    """Appends the rest of the file with one request. It starts over if the hub ignores the range."""
    url = hf.hf_hub_url(file.repository, file.name, revision=file.commit)
    with _ranged(url, f"{partial.tell()}-") as response:
        if response.status_code != 206:
            partial.truncate(partial.seek(0))
        for chunk in response.iter_bytes():
            partial.write(chunk)
            on_progress()
    if partial.tell() < file.size_bytes:
        raise OSError("the hub sent less than it announced")


@contextmanager
def _ranged(url: str, byte_range: str) -> Iterator[Any]:
    """Yields the hub's response to a range request. The response's class depends on huggingface_hub's HTTP client."""
    headers = _headers() | {"Range": f"bytes={byte_range}", "Accept-Encoding": "identity"}
    session = hf.get_session()
    with session.stream("GET", url, headers=headers, timeout=SILENCE_SECONDS, follow_redirects=True) as response:
        hf.hf_raise_for_status(response)
        yield response


def _headers() -> dict[str, str]:
    """Returns our User-Agent header, and the user's token if huggingface_hub would send it."""
    headers = {"User-Agent": f"llamasup/{__version__}"}
    token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else hf.get_token()
    if token:
        headers["Authorization"] = f"Bearer {token}"
    return headers


def _verify(partial: BufferedRandom, file: RemoteFile) -> None:
    """Checks the size and the checksum of a downloaded file.

    If either is wrong, it empties the file and raises a LlamasupError. The checksum is tested only if the etag is a
    SHA-256, which is the case for large files.
    """
    is_good = partial.seek(0, 2) == file.size_bytes
    if is_good and len(file.etag) == 64:
        partial.seek(0)
        is_good = hashlib.file_digest(partial, "sha256").hexdigest() == file.etag
    if not is_good:
        partial.truncate(0)
        raise LlamasupError("what arrived does not match its size or checksum, and was thrown away")


def _explain(error: BaseException) -> str:
    if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404):
        return "no such repository or file; if it is private or gated, set HF_TOKEN"
    return str(error).strip().partition("\n")[0] or type(error).__name__
