"""Works out what llama.cpp's errors mean, where their HTTP status is misleading.

llama.cpp answers 500 for any exception in its request parser. An error may quote the request, so a diagnosis uses a
known phrase only if it is at the start of the message.
"""

import re

from llamasup.policy.blame import Diagnosis
from llamasup.protocol.body import Body
from llamasup.protocol.model_errors import ModelError, read_error

# After these errors llama.cpp still passes /health, but no decode works again (ggml-org/llama.cpp#27076).
GPU_LOST = (b"ErrorDeviceLost", b"CUDA error", b"ROCm error")

_LOOKED_AT_CHARACTERS = 2000
_OVERFLOW = re.compile(r"(?:decode\(\) failed: )?Context size has been exceeded")
_REQUESTS_OWN = re.compile(
    # The request's structure
    r"\[json\.exception\.|Failed to parse (?:messages|tools|tool call arguments)"
    r"|[\"']\w+[\"'](?::| is | must | elements )"
    r"|Cannot (?:specify|use|have|set|run multiple) |Only (?:no echo|'json')|Unsupported (?:param|content|tool)"
    r"|Error: (?:'lora'|dry_|repeat_last_n|no triggers)|Invalid (?:token|tool_choice|'content')|Expected '|Missing "
    r"|tool(?:s|_choice) param requires|Unknown reasoning format"
    # The request's size
    r"|input \(\d+ tokens\) is too large|context shift (?:is disabled|cannot be used)|failed to get embeddings, the q"
    # The request's media
    r"|(?:image|audio|video) input is not supported|Multimodal data provided|for mtmd, input prompt"
    r"|Invalid (?:url|base64)"
    r"|Failed to (?:load image or audio|download image|tokenize prompt)"
    # The request's grammar or template
    r"|failed to parse grammar|Failed to initialize samplers|Grammar trigger word|JSON schema conversion failed"
    r"|Unable to generate parser for this template|\s*-+\s+While executing |(?:Error: )?Jinja Exception"
    r"|got exception: Unexpected empty grammar stack"
    # The model's output could not be parsed, which affects only this request
    r"|Failed to parse input at pos|The model produced output that does not match|Invalid diff: "
)
_NO_ROUTE = re.compile(r"File Not Found$|the current context does not support logits")


def diagnose(error: ModelError) -> Diagnosis:
    """Returns the diagnosis of a llama.cpp error. An error unknown to `known_diagnosis` is judged by its status."""
    known = known_diagnosis(error)
    if known:
        return known
    return Diagnosis.BAD_REQUEST if 400 <= error.status < 500 else Diagnosis.BROKEN


def known_diagnosis(error: ModelError) -> Diagnosis | None:
    """Returns the diagnosis of a known llama.cpp error whose status is misleading, or None for any other error."""
    message = error.message[:_LOOKED_AT_CHARACTERS]
    if "not_supported_error" in error.names or (error.status in (404, 500) and _NO_ROUTE.match(message)):
        return Diagnosis.NO_ROUTE
    if error.status < 500:
        return None
    if _OVERFLOW.match(message):
        return Diagnosis.OVERFLOW
    return Diagnosis.BAD_REQUEST if _REQUESTS_OWN.match(message) else None


def sign_of_a_lost_gpu(error: ModelError, request: Body) -> str | None:
    """Returns the phrase in `error` that shows that the GPU is lost, or None if there is none.

    Only an error with a 5xx status counts. A phrase that also occurs in the request is ignored, since the error may
    only be quoting the request.
    """
    if error.status < 500:
        return None
    signs = (sign for sign in GPU_LOST if sign.decode() in error.message)
    return next((sign.decode() for sign in signs if not request.says(sign)), None)


# The daemon no longer uses this. It stays for programs that were written against earlier releases.
def blames_request(body: bytes | None) -> bool:
    """Tells whether an error's `body` reports a client's mistake, although llama.cpp answered with a 500 or a 501."""
    return known_diagnosis(read_error(500, body or b"")) in (Diagnosis.BAD_REQUEST, Diagnosis.NO_ROUTE)
