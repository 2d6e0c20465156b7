"""Works out what llama.cpp's errors really mean, where their status misleads."""

import re

from llamasup.policy.blame import Diagnosis
from llamasup.protocol.body import Body

# A child passes /health after these errors, but no decode works again (ggml-org/llama.cpp#27076).
GPU_LOST = (b"ErrorDeviceLost", b"CUDA error", b"ROCm error")

_REQUESTS_OWN = re.compile(
    rb"Failed to parse (?:messages|tools)|(?:image|audio|video) input is not supported|Jinja Exception"
    rb'|\[json\.exception\.|"type": ?"not_supported_error"'
)
# Inside a JSON string every quote is escaped, so an answer's own text cannot match.
_OVERFLOW = re.compile(rb'"message": ?"(?:decode\(\) failed: )?Context size has been exceeded')


def diagnose(error: bytes) -> Diagnosis:
    """Says what the text of a 5xx, or of a stream's error event, really means."""
    if is_overflow(error):
        return Diagnosis.OVERFLOW
    return Diagnosis.REQUESTS_OWN if blames_request(error) else Diagnosis.NOTHING


def sign_of_a_lost_gpu(error: bytes, request: Body) -> str | None:
    """Returns the words of an error that show the GPU to be lost. Words that only echo the request prove nothing."""
    return next((sign.decode() for sign in GPU_LOST if sign in error and not request.says(sign)), None)


def blames_request(body: bytes | None) -> bool:
    """Tells whether this is one of the client's mistakes that llama.cpp answers with a 500 or a 501."""
    return bool(body and _REQUESTS_OWN.search(body))


def is_overflow(error: bytes | None) -> bool:
    """Tells whether a cache that the slots share ran out, which fails all that run and leaves the model well."""
    return bool(error and _OVERFLOW.search(error))
