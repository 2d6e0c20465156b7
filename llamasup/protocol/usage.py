"""Reads the token counts from an answer in any dialect, without decoding the rest of the answer."""

from collections.abc import Mapping
from typing import NamedTuple, TypedDict

import msgspec

_LARGEST_COUNT = 10**12


class TokenUsage(NamedTuple):
    input: int = 0  # including the cached tokens
    output: int = 0
    cached: int = 0
    reasoning: int = 0
    tokens_per_second: float | None = None
    prompt_tokens_per_second: float | None = None


class _Counts(TypedDict, total=False):
    """Has the fields of every dialect's `usage`, of the details inside it, and of llama.cpp's `timings`."""

    prompt_tokens: float | None
    input_tokens: float | None
    completion_tokens: float | None
    output_tokens: float | None
    cached_tokens: float | None
    cache_read_input_tokens: float | None
    cache_creation_input_tokens: float | None
    reasoning_tokens: float | None
    prompt_n: float | None
    predicted_n: float | None
    cache_n: float | None
    predicted_per_second: float | None
    prompt_per_second: float | None
    prompt_tokens_details: "_Counts | None"
    input_tokens_details: "_Counts | None"
    completion_tokens_details: "_Counts | None"
    output_tokens_details: "_Counts | None"


class _Answer(msgspec.Struct):
    usage: _Counts | None = None
    timings: _Counts | None = None
    response: "_Answer | None" = None  # a Responses event wraps its answer
    message: "_Answer | None" = None  # and so does the first event of Messages


_decode = msgspec.json.Decoder(_Answer | list[_Answer]).decode


class UsageReader:
    """Collects the token counts of one answer. If several events of a stream give a count, the latest wins."""

    def __init__(self) -> None:
        self._counts: dict[str, float] = {}

    def read(self, data: bytes) -> None:
        """Records the counts in the JSON of a non-streamed answer or of one event. Other data is ignored."""
        if b'"usage"' not in data and b'"timings"' not in data:
            return
        try:
            decoded = _decode(data)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return
        for answer in decoded if isinstance(decoded, list) else [decoded]:
            for part in filter(None, (answer.response, answer.message, answer)):
                for counts in filter(None, (part.usage, part.timings)):
                    self._take(counts)

    @property
    def usage(self) -> TokenUsage | None:
        if not self._counts:
            return None
        count = self._counts.get
        output = count("completion_tokens") or count("output_tokens") or count("predicted_n") or 0
        cached = count("cache_n") or count("cached_tokens") or count("cache_read_input_tokens") or 0
        return TokenUsage(
            input=int(count("prompt_tokens") or self._input_from_its_parts()),
            output=int(output),
            cached=int(cached),
            reasoning=int(count("reasoning_tokens", 0)),
            tokens_per_second=count("predicted_per_second") if output > 1 else None,
            prompt_tokens_per_second=count("prompt_per_second"),
        )

    def _take(self, counts: Mapping[str, object]) -> None:
        for name, value in counts.items():
            if isinstance(value, dict):
                self._take(value)
            elif isinstance(value, float) and 0 <= value < _LARGEST_COUNT:
                self._counts[name] = value

    def _input_from_its_parts(self) -> float:
        """Returns the number of tokens in the whole prompt, by adding its cached part to the rest.

        Anthropic's `usage` and llama.cpp's `timings` report those parts separately.
        """
        count = self._counts.get
        cached_by_anthropic = count("cache_read_input_tokens", 0) + count("cache_creation_input_tokens", 0)
        by_anthropic = count("input_tokens", 0) + cached_by_anthropic
        by_timings = count("prompt_n", 0) + (count("cache_n") or count("cached_tokens", 0))
        return by_anthropic or by_timings


def usage_in(body: bytes) -> TokenUsage | None:
    """Returns the token counts of a non-streamed answer, or None if it has none."""
    reader = UsageReader()
    reader.read(body)
    return reader.usage
