"""Works out what the errors of OpenAI, DeepSeek, NVIDIA NIM, OpenRouter and vLLM mean.

An error may quote the request. So a pattern counts only in the error's code or type, or at the start of its message.
Only the words for moderation, in a 403, may also come later in the message.
"""

import re
from collections.abc import Container
from typing import NamedTuple

from llamasup.policy.blame import Diagnosis
from llamasup.protocol.model_errors import ModelError

_LOOKED_AT_CHARACTERS = 400
_MODERATION_FIELDS = ("reasons", "flagged_input", "patterns")  # of OpenRouter's `metadata`


class _Sign(NamedTuple):
    statuses: Container[int]
    words: str | None  # a pattern; without one the status is enough
    diagnosis: Diagnosis


# The first entry that matches decides.
_SIGNS = (
    # Keys
    _Sign([401], None, Diagnosis.BAD_KEY),
    _Sign([403], r"Authorization failed|(Invalid|Incorrect) (API[ _]?key|token)", Diagnosis.BAD_KEY),  # NIM
    _Sign([402], r"This request requires more credits|Prompt tokens limit exceeded", Diagnosis.UNSUITED),  # OpenRouter
    _Sign([402], None, Diagnosis.NO_CREDIT),  # DeepSeek, OpenRouter
    _Sign([429], r"insufficient_quota$|credit_balance_exhausted$", Diagnosis.NO_CREDIT),  # OpenAI
    _Sign([429], r"Request too large", Diagnosis.UNSUITED),  # OpenAI: this one request exceeds the per-minute limit
    _Sign([429], None, Diagnosis.RATE_LIMITED),
    _Sign([403], r".*(moderation|flagged|guardrail|content[ _](policy|filter))", Diagnosis.BAD_REQUEST),  # OpenRouter
    _Sign([403], None, Diagnosis.NOT_FOR_THIS_KEY),  # OpenAI: a region, or a project without the model
    _Sign([404], r"Function .*Not found for account", Diagnosis.NOT_FOR_THIS_KEY),  # NIM
    # Models
    _Sign([400, 404], r"model_not_found$|The model \S+ does not exist", Diagnosis.NO_MODEL),  # OpenAI, vLLM
    _Sign([400, 404], r"Model Not Exist|The supported API model names are", Diagnosis.NO_MODEL),  # DeepSeek
    _Sign([400, 404], r"\S+ is not a valid model ID|No endpoints found for", Diagnosis.NO_MODEL),  # OpenRouter
    _Sign([410], None, Diagnosis.NO_MODEL),  # NIM
    _Sign([400], r"Function id \S+ DEGRADED", Diagnosis.BROKEN),  # NIM
    # Routes
    _Sign([404], r"$|<|Not Found$|404 page not found|Invalid URL|Cannot POST|unknown_url$", Diagnosis.NO_ROUTE),
    _Sign([400], r"The model does not support [\w ]+ API", Diagnosis.NO_ROUTE),  # vLLM
    _Sign([405, 501], None, Diagnosis.NO_ROUTE),
    _Sign([404, 413], None, Diagnosis.UNSUITED),  # such as OpenRouter's "No endpoints found that support tool use"
    # The rest
    _Sign([407, 408], None, Diagnosis.BROKEN),
    _Sign(range(400, 500), None, Diagnosis.BAD_REQUEST),
)


def diagnose_provider(error: ModelError) -> Diagnosis:
    metadata = error.fields.get("metadata")
    if error.status == 403 and isinstance(metadata, dict) and any(name in metadata for name in _MODERATION_FIELDS):
        return Diagnosis.BAD_REQUEST
    texts = [text[:_LOOKED_AT_CHARACTERS] for text in (error.message, *error.names)]
    for sign in _SIGNS:
        if error.status not in sign.statuses:
            continue
        if sign.words is None or any(re.match(sign.words, text, re.IGNORECASE) for text in texts):
            return sign.diagnosis
    return Diagnosis.BROKEN
