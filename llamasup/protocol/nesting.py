"""Measures how deeply JSON nests without parsing it, since it is parsers that deep nesting crashes."""

from itertools import accumulate

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DOWN = b"\x01"
_UP = b"\xff"  # which is -1 as a signed byte
_AS_STEPS = bytes.maketrans(b"[{]}", _DOWN + _DOWN + _UP + _UP)


def is_deeper_than(raw: bytes, max_depth: int) -> bool:
    """Tells whether the JSON nests deeper than this. The time does not depend on the depth."""
    if raw.translate(_AS_STEPS, _NOT_STRUCTURE).count(_DOWN) <= max_depth:
        return False
    unescaped = raw.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(_AS_STEPS, _NOT_STRUCTURE).replace(b'""', b"")
    steps_outside_strings = b"".join(marks.split(b'"')[::2])
    depths = accumulate(memoryview(steps_outside_strings).cast("b"))
    return max(depths, default=0) > max_depth
