"""Token counts, picked from the edges of an answer without parsing it."""

import re
from typing import NamedTuple

# Inside a JSON string every quote is escaped, so an answer's own text cannot match.
_COUNT = re.compile(
    rb'"(prompt_tokens|input_tokens|completion_tokens|output_tokens|cached_tokens|cache_read_input_tokens'
    rb'|reasoning_tokens|prompt_n|predicted_n|cache_n|predicted_per_second|prompt_per_second)": ?(\d{1,12}(?:\.\d+)?)'
)
_HEAD_BYTES, _TAIL_BYTES = 400, 1000


class Usage(NamedTuple):
    input: int = 0
    output: int = 0
    cached: int = 0
    reasoning: int = 0
    tokens_per_second: float | None = None
    prompt_tokens_per_second: float | None = None


def read_usage(first: bytes, last: bytes) -> Usage | None:
    """`first` starts an answer and `last` ends it. For a plain answer both are its body."""
    edges = last[-_TAIL_BYTES:]
    if first is not last or len(first) > _TAIL_BYTES:
        edges = first[:_HEAD_BYTES] + b" " + edges
    found = {name: float(number) for name, number in _COUNT.findall(edges)}
    if not found:
        return None
    get = found.get
    anthropic_cached = get(b"cache_read_input_tokens", 0)  # which, alone among these, is not part of the input
    cached = get(b"cache_n") or get(b"cached_tokens") or anthropic_cached
    prompt = get(b"prompt_tokens") or get(b"input_tokens", 0) + anthropic_cached or get(b"prompt_n", 0) + cached
    output = get(b"completion_tokens") or get(b"output_tokens") or get(b"predicted_n", 0)
    counts = int(prompt), int(output), int(cached), int(get(b"reasoning_tokens", 0))
    return Usage(*counts, get(b"predicted_per_second") if output > 1 else None, get(b"prompt_per_second"))
