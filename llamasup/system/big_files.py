"""Reads files of many gigabytes off the event loop, in steps, so that the reading can be cancelled."""

import asyncio
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from isal import isal_zlib

from llamasup.config.units import MIB

_STEP_BYTES = 32 * MIB
_SAMPLES = 32
_SAMPLE_BYTES = 16 * 1024


async def checksum(path: Path) -> int:
    """Returns the file's CRC-32. ISA-L computes it, since with zlib it can take longer than the restore that waits."""
    value = 0
    for offset in await _step_offsets(path):
        value = await asyncio.to_thread(_add_to_checksum, path, offset, value)
    return value


async def read_into_page_cache(path: Path) -> None:
    for offset in await _step_offsets(path):
        await asyncio.to_thread(_read_and_discard, path, offset)


def drop_from_page_cache(file: IO[bytes]) -> None:
    """Writes the file to disk and drops its pages from the page cache. It blocks.

    Cached pages stay on the NUMA node of the thread that wrote them. Dropping them lets `numa = distribute` spread the
    weights over all nodes when they are next read.
    """
    file.flush()
    os.fsync(file.fileno())
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def _step_offsets(path: Path) -> range:
    return range(0, (await asyncio.to_thread(path.stat)).st_size, _STEP_BYTES)


def _add_to_checksum(path: Path, offset: int, value: int) -> int:
    with path.open("rb") as file:
        file.seek(offset)
        for _ in range(_STEP_BYTES // MIB):
            value = isal_zlib.crc32(file.read(MIB), value)
    return value


def _read_and_discard(path: Path, offset: int) -> None:
    """Reads one chunk of a file into the page cache.

    It uses sendfile() to /dev/null. read() would copy the bytes needlessly. fadvise() may read less than it is asked
    to, and returns before the reading is done.
    """
    with path.open("rb") as file, Path(os.devnull).open("wb") as nowhere:
        os.sendfile(nowhere.fileno(), file.fileno(), offset, _STEP_BYTES)


def sampled_digest(paths: Iterable[Path]) -> str:
    """Returns a hash of the files' sizes and of evenly spaced samples of their contents. It blocks.

    The names of the files are not hashed.
    """
    digest = hashlib.sha256()
    for size, path in sorted((path.stat().st_size, path) for path in paths):
        digest.update(str(size).encode())
        with path.open("rb") as file:
            for sample in range(_SAMPLES + 1):
                file.seek(max(size - _SAMPLE_BYTES, 0) * sample // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:24]
