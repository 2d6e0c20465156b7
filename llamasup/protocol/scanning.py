"""Searches a body of any size in small steps.

Each step holds the GIL, so one long step would stall all other requests, even if it ran in a thread.
"""

import codecs
import re
from collections.abc import Iterator

_STEP_BYTES = 1024 * 1024
_LONGEST_MATCH_BYTES = 4096


def find_all(pattern: re.Pattern[bytes], data: bytes | memoryview) -> Iterator[re.Match[bytes]]:
    """Yields the matches of `pattern` in `data`. No match may be longer than `_LONGEST_MATCH_BYTES`."""
    for start in range(0, len(data), _STEP_BYTES):
        end = start + _STEP_BYTES
        for found in pattern.finditer(data, start, end + _LONGEST_MATCH_BYTES):
            if found.start() < end:
                yield found


def length_of_run(pattern: re.Pattern[bytes], data: bytes, start: int) -> int:
    """Returns the length of the run of bytes that begins at `start` and matches `pattern`.

    `pattern` must be one repeated character class, such as `[a-z]*`.
    """
    end = start
    while (found := pattern.match(data, end, end + _STEP_BYTES)) and found.end() > end:
        end = found.end()
    return end - start


def first_byte_not_utf8(data: bytes) -> int | None:
    """Returns the position of the first byte that is not valid UTF-8, if there is one."""
    if data.isascii():
        return None
    position = 0
    while position < len(data):
        piece = memoryview(data)[position : position + _STEP_BYTES]
        try:
            _, decoded_bytes = codecs.utf_8_decode(piece, "strict", position + len(piece) == len(data))
        except UnicodeDecodeError as error:
            return position + error.start
        position += decoded_bytes
    return None
