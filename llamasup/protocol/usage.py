"""Token counts, read from an answer in any dialect without building the rest of it."""

from typing import NamedTuple

import msgspec

_LARGEST_COUNT = 10**12


class Usage(NamedTuple):
    input: int = 0  # with those that were cached
    output: int = 0
    cached: int = 0
    reasoning: int = 0
    tokens_per_second: float | None = None
    prompt_tokens_per_second: float | None = None


class _Counts(msgspec.Struct):
    """Has the fields of every dialect's `usage`, of the details inside it, and of llama.cpp's `timings`."""

    prompt_tokens: float | None = None
    input_tokens: float | None = None
    completion_tokens: float | None = None
    output_tokens: float | None = None
    cached_tokens: float | None = None
    cache_read_input_tokens: float | None = None
    cache_creation_input_tokens: float | None = None
    reasoning_tokens: float | None = None
    prompt_n: float | None = None
    predicted_n: float | None = None
    cache_n: float | None = None
    predicted_per_second: float | None = None
    prompt_per_second: float | None = None
    prompt_tokens_details: "_Counts | None" = None
    input_tokens_details: "_Counts | None" = None
    completion_tokens_details: "_Counts | None" = None
    output_tokens_details: "_Counts | None" = None


class _Answer(msgspec.Struct):
    usage: _Counts | None = None
    timings: _Counts | None = None
    response: "_Answer | None" = None  # a Responses event wraps its answer
    message: "_Answer | None" = None  # and so does the first event of Messages


_decode = msgspec.json.Decoder(_Answer | list[_Answer]).decode


class UsageReader:
    """Collects the counts of one answer. A stream may spread them over several events, and the latest of each holds."""

    def __init__(self) -> None:
        self._counts: dict[str, float] = {}

    def read(self, data: bytes) -> None:
        """Takes the JSON of a plain answer or of one event. Anything that has another shape is passed over."""
        if b'"usage"' not in data and b'"timings"' not in data:
            return
        try:
            decoded = _decode(data)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return
        for answer in decoded if isinstance(decoded, list) else [decoded]:
            for part in filter(None, (answer.response, answer.message, answer)):
                self._take(part.usage)
                self._take(part.timings)

    @property
    def usage(self) -> Usage | None:
        if not self._counts:
            return None
        output = self._first("completion_tokens", "output_tokens", "predicted_n")
        return Usage(
            input=self._input_tokens(),
            output=output,
            cached=self._first("cache_n", "cached_tokens", "cache_read_input_tokens"),
            reasoning=self._first("reasoning_tokens"),
            tokens_per_second=self._counts.get("predicted_per_second") if output > 1 else None,
            prompt_tokens_per_second=self._counts.get("prompt_per_second"),
        )

    def _take(self, counts: _Counts | None) -> None:
        if counts is None:
            return
        for name, value in msgspec.structs.asdict(counts).items():
            if value is None:
                continue
            if isinstance(value, _Counts):
                self._take(value)
            elif 0 <= value < _LARGEST_COUNT:
                self._counts[name] = value

    def _input_tokens(self) -> int:
        """Returns the size of the whole prompt. Anthropic and llama.cpp's timings count its cached part apart."""
        by_openai = self._first("prompt_tokens")
        by_anthropic = sum(map(self._first, ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")))
        by_timings = self._first("prompt_n") + self._first("cache_n", "cached_tokens")
        return by_openai or by_anthropic or by_timings

    def _first(self, *names: str) -> int:
        """Returns the first of these counts that is not zero."""
        for name in names:
            if self._counts.get(name):
                return int(self._counts[name])
        return 0


def usage_in(body: bytes) -> Usage | None:
    """Returns the counts of a plain answer."""
    reader = UsageReader()
    reader.read(body)
    return reader.usage
