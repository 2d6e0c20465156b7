"""What llama.cpp's errors really mean, where their status misleads."""

import re

# It goes on passing /health after these, but no decode works again (ggml-org/llama.cpp#27076).
GPU_LOST = (b"ErrorDeviceLost", b"CUDA error", b"ROCm error")

_REQUESTS_OWN = re.compile(
    rb"Failed to parse (?:messages|tools)|(?:image|audio|video) input is not supported|Jinja Exception"
    rb'|\[json\.exception\.|"type": ?"not_supported_error"'
)
# Inside a JSON string every quote is escaped, so an answer's own text cannot match.
_OVERFLOW = re.compile(rb'"message": ?"(?:decode\(\) failed: )?Context size has been exceeded')


def blames_request(body: bytes | None) -> bool:
    """llama.cpp answers these mistakes of a client with a 500 or a 501. They say nothing of the model's health."""
    return bool(body and _REQUESTS_OWN.search(body))


def is_overflow(error: bytes | None) -> bool:
    """Tells whether a cache that the slots share ran out, which fails all that run and leaves the model well."""
    return bool(error and _OVERFLOW.search(error))
