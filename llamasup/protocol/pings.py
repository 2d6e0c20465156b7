"""The small requests with which llamasup itself asks whether a model answers."""

import json

from llamasup.config.endpoints import ENDPOINT_FOR, ModelKind
from llamasup.protocol.body import Body
from llamasup.protocol.call import Call
from llamasup.protocol.json import Json


def ping(kind: ModelKind, model: str, prompt: str = "ping", max_tokens: int = 1, *, with_usage: bool = False) -> Call:
    """Returns a request that a model of this kind can answer. One for a chat model is streamed."""
    fields: Json = {"model": model}
    if kind is ModelKind.EMBEDDINGS:
        fields["input"] = prompt
    elif kind is ModelKind.RERANK:
        fields |= {"query": "ping", "documents": [prompt]}
    else:
        fields |= {"messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens, "stream": True}
        if with_usage:
            fields["stream_options"] = {"include_usage": True}
    return Call(ENDPOINT_FOR[kind], Body(json.dumps(fields).encode(), model, is_streamed=kind is ModelKind.CHAT))
