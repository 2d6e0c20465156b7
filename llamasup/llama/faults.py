"""What llama.cpp's errors really mean, where their status misleads."""

import re

# It goes on passing /health after these, but no decode works again (ggml-org/llama.cpp#27076).
GPU_LOST = (b"ErrorDeviceLost", b"CUDA error", b"ROCm error")

_REQUESTS_OWN = re.compile(
    rb"Failed to parse (?:messages|tools)|(?:image|audio) input is not supported|Jinja Exception"
    rb'|\[json\.exception\.|"type": ?"not_supported_error"'
)


def blames_request(body: bytes | None) -> bool:
    """Build 9222 answers these mistakes of a client with a 500 or a 501. They say nothing of the model's health."""
    return bool(body and _REQUESTS_OWN.search(body))
