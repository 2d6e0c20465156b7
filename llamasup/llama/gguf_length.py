"""Detects a file that is not in GGUF format, or that is shorter than its header says, as after an interrupted copy."""

import os
import stat
import struct
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import BinaryIO

from llamasup.llama.gguf_header import ARRAY, MAGIC, NUMBERS, STRING, read_number

_STARTS = (b"GGUF\2\0\0\0", b"GGUF\3\0\0\0")  # of the little-endian versions that llama.cpp reads
_ALIGNMENT_KEY = b"general.alignment"
_DEFAULT_ALIGNMENT = 32
_MOST_DIMENSIONS = 4
_LONGEST_KEY = 2**16
_REMEMBERED_FILES = 1024
# For each common type of tensor: the elements in one block, and the bytes that the block takes.
_BLOCKS = {
    0: (1, 4),  # F32
    1: (1, 2),  # F16
    2: (32, 18),  # Q4_0
    3: (32, 20),  # Q4_1
    6: (32, 22),  # Q5_0
    7: (32, 24),  # Q5_1
    8: (32, 34),  # Q8_0
    10: (256, 84),  # Q2_K
    11: (256, 110),  # Q3_K
    12: (256, 144),  # Q4_K
    13: (256, 176),  # Q5_K
    14: (256, 210),  # Q6_K
    30: (1, 2),  # BF16
}


def why_not_gguf(path: Path) -> str | None:
    """Says why a path is not a GGUF file, or returns None if it may be one. It blocks."""
    try:
        if path.is_dir():
            return "it is a folder"
        if not path.is_file():  # opening a pipe would wait for its writer
            return None
        with path.open("rb") as file:
            return None if file.read(len(MAGIC)) == MAGIC else "it does not start with 'GGUF'"
    except OSError:
        return None


def why_incomplete(path: Path) -> str | None:
    """Says what a GGUF file lacks at its end, or returns None if nothing is known to be missing. It blocks.

    A file of another format, or one that is damaged in another way, does not count as incomplete.
    """
    try:
        facts = path.stat()
        if not stat.S_ISREG(facts.st_mode):  # opening a pipe would wait for its writer
            return None
        return _why_incomplete(path, facts.st_size, facts.st_mtime_ns)
    except OSError:
        return None


@lru_cache(_REMEMBERED_FILES)
def _why_incomplete(path: Path, size_bytes: int, _modified_ns: int) -> str | None:
    """Does the work of `why_incomplete`, and caches the result by the file's path, size and modification time.

    The cache is needed because reading past a large vocabulary in the header is slow.
    """
    if not size_bytes:
        return "it is empty" if path.suffix == ".gguf" else None
    with path.open("rb") as file:
        start = file.read(len(_STARTS[0]))
        if not any(known.startswith(start) for known in _STARTS):
            return None
        try:
            least_bytes = _least_size(file)
        except struct.error:
            return "it ends inside its header"
        except (KeyError, OverflowError, RecursionError, ValueError):
            return None
    if size_bytes >= least_bytes:
        return None
    return f"it has {size_bytes:,} bytes, and its tensors need at least {least_bytes:,}"


def _least_size(file: BinaryIO) -> int:
    """Returns the smallest size in bytes that the file can have if it is complete.

    `file` must be positioned just after the header's version field. It raises struct.error if the file ends inside the
    header.
    """
    tensor_count = read_number(file, "Q")
    alignment = _read_alignment(file, key_count=read_number(file, "Q"))
    data_bytes = max((_read_end_of_tensor(file) for _ in range(tensor_count)), default=0)
    header_bytes = file.tell()
    if not data_bytes:  # a first shard may hold only the metadata, and need not be padded then
        return header_bytes
    padding_bytes = -header_bytes % alignment
    return header_bytes + padding_bytes + data_bytes


def _read_alignment(file: BinaryIO, key_count: int) -> int:
    """Reads past all the metadata, and returns the alignment of the tensors' data."""
    alignment = 0
    for _ in range(key_count):
        key = file.read(_number_up_to(file, "Q", _LONGEST_KEY))
        kind = read_number(file, "I")
        if key == _ALIGNMENT_KEY:
            alignment = read_number(file, NUMBERS[kind])
        else:
            _skip(file, kind)
    return alignment or _DEFAULT_ALIGNMENT


def _read_end_of_tensor(file: BinaryIO) -> int:
    """Reads one tensor's entry in the header, and returns the offset in the data section where that tensor ends.

    A tensor of an unknown type is assumed to take one byte, so that the result is never too large.
    """
    _skip(file, STRING)
    dimensions = _number_up_to(file, "I", _MOST_DIMENSIONS)
    elements: int = prod(read_number(file, "Q") for _ in range(dimensions))
    kind = read_number(file, "I")
    offset: int = read_number(file, "Q")
    if kind not in _BLOCKS:
        return offset + min(elements, 1)
    block_elements, block_bytes = _BLOCKS[kind]
    return offset + elements // block_elements * block_bytes


def _skip(file: BinaryIO, kind: int, count: int = 1) -> None:
    """Moves past `count` values of one kind."""
    if kind == STRING:
        unpack = struct.Struct("<Q").unpack  # this loop runs for every token of the vocabulary
        for _ in range(count):
            file.seek(unpack(file.read(8))[0], os.SEEK_CUR)
    elif kind == ARRAY:
        for _ in range(count):
            inner = read_number(file, "I")
            _skip(file, inner, read_number(file, "Q"))
    else:
        file.seek(count * struct.calcsize(f"<{NUMBERS[kind]}"), os.SEEK_CUR)


def _number_up_to(file: BinaryIO, code: str, most: int) -> int:
    number: int = read_number(file, code)
    if number > most:
        raise ValueError("the header is damaged")
    return number
