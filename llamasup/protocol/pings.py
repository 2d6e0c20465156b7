"""The small requests with which llamasup itself asks whether a model answers."""

import json

from llamasup.config.endpoints import ENDPOINT_FOR, ModelKind
from llamasup.protocol.body import read_json
from llamasup.protocol.call import Call, Reply
from llamasup.protocol.json import Json

LIMIT = "max_tokens"
OTHER_LIMIT = "max_completion_tokens"  # which OpenAI's reasoning models insist on, and some other servers ignore

_DEPTH = 4


def ping(
    kind: ModelKind,
    model: str,
    prompt: str = "ping",
    max_tokens: int = 1,
    *,
    limit_name: str = LIMIT,
    with_usage: bool = False,
) -> Call:
    """Returns a request that a model of this kind can answer. One for a chat model is streamed."""
    fields: Json = {"model": model}
    if kind is ModelKind.EMBEDDINGS:
        fields["input"] = prompt
    elif kind is ModelKind.RERANK:
        fields |= {"query": "ping", "documents": [prompt]}
    else:
        fields |= {"messages": [{"role": "user", "content": prompt}], limit_name: max_tokens, "stream": True}
        if with_usage:
            fields["stream_options"] = {"include_usage": True}
    return Call(ENDPOINT_FOR[kind], read_json(json.dumps(fields).encode(), _DEPTH))


def wants_other_limit(reply: Reply) -> bool:
    """Tells whether a ping was refused only for the name of its limit."""
    return reply.status == 400 and reply.error is not None and OTHER_LIMIT in reply.error.message
