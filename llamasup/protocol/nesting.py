"""Measures how deeply JSON nests without parsing it, since deep nesting can crash a parser."""

from itertools import accumulate

_PIECE_BYTES = 128 * 1024  # processing a piece holds the GIL, so each must be small
# Up to this size the brackets are first counted, which is many times quicker than tracking the depth.
_SEARCHED_BYTES = 4 * 1024 * 1024
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DOWN = b"\x01"
_UP = b"\xff"  # which is -1 as a signed byte
_AS_STEPS = bytes.maketrans(b"[{]}", _DOWN + _DOWN + _UP + _UP)


def is_deeper_than(raw: bytes, max_depth: int) -> bool:
    """Tells whether the JSON nests deeper than `max_depth`. It takes linear time, and copies only small pieces."""
    if len(raw) <= _SEARCHED_BYTES and not _has_more_brackets_than(raw, max_depth):
        return False
    depth = 0
    is_in_string = False
    open_escape = b""
    for start in range(0, len(raw), _PIECE_BYTES):
        piece = open_escape + raw[start : start + _PIECE_BYTES]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        open_escape = b"\\" if piece.endswith(b"\\") else b""
        if is_in_string and b'"' not in piece:
            continue
        between_quotes = piece.translate(_AS_STEPS, _NOT_STRUCTURE).replace(b'""', b"").split(b'"')
        steps = b"".join(between_quotes[1 if is_in_string else 0 :: 2])
        if max(accumulate(memoryview(steps).cast("b"), initial=depth)) > max_depth:
            return True
        depth += steps.count(_DOWN) - steps.count(_UP)
        if len(between_quotes) % 2 == 0:  # so it has an odd number of quotes
            is_in_string = not is_in_string
    return False


def _has_more_brackets_than(raw: bytes, most: int) -> bool:
    """Tells whether `raw` has more than `most` opening brackets, including those inside strings."""
    count = 0
    for bracket in b"[{":
        position = raw.find(bracket)
        while position >= 0:
            count += 1
            if count > most:
                return True
            position = raw.find(bracket, position + 1)
    return False
