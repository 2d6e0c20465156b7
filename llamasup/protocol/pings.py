"""Builds the small requests with which llamasup itself tests whether a model answers."""

import json
import wave
from io import BytesIO

from llamasup.config.endpoints import ENDPOINT_FOR, ModelKind
from llamasup.protocol.body import read_form, read_json
from llamasup.protocol.call import Call, Reply
from llamasup.protocol.forms import with_field
from llamasup.protocol.json import Json

LIMIT = "max_tokens"
OTHER_LIMIT = "max_completion_tokens"  # OpenAI's reasoning models require this name, and some other servers ignore it.

_LEAST_OTHER_LIMIT = 16  # OpenAI's reasoning models answer a very small limit with an error.
_OUT_OF_TOKENS = "Could not finish the message because max_tokens"
_DEPTH = 4
_BOUNDARY = "llamasup-ping"
_SAMPLES_A_SECOND = 16_000


def ping(
    kind: ModelKind,
    model: str,
    prompt: str = "ping",
    max_tokens: int = 1,
    *,
    limit_name: str = LIMIT,
    with_usage: bool = False,
) -> Call:
    """Returns a request that a model of this kind can answer. The request for a chat model is streamed."""
    if kind is ModelKind.TRANSCRIPTION:
        content_type = f"multipart/form-data; boundary={_BOUNDARY}"
        form = with_field(_form_with_silence(), content_type, "model", model)
        return Call(ENDPOINT_FOR[kind], read_form(form, content_type))
    fields: Json = {"model": model}
    if kind is ModelKind.EMBEDDINGS:
        fields["input"] = prompt
    elif kind is ModelKind.RERANK:
        fields |= {"query": "ping", "documents": [prompt]}
    elif kind is ModelKind.SPEECH:
        fields |= {"input": prompt, "voice": "alloy"}
    elif kind is ModelKind.IMAGES:
        fields |= {"prompt": prompt, "n": 1, "size": "256x256"}
    else:
        if limit_name == OTHER_LIMIT:
            max_tokens = max(max_tokens, _LEAST_OTHER_LIMIT)
        fields |= {"messages": [{"role": "user", "content": prompt}], limit_name: max_tokens, "stream": True}
        if with_usage:
            fields["stream_options"] = {"include_usage": True}
    return Call(ENDPOINT_FOR[kind], read_json(json.dumps(fields).encode(), _DEPTH))


def wants_other_limit(reply: Reply) -> bool:
    """Tells whether a ping was refused because the server wants `max_completion_tokens` in place of `max_tokens`."""
    return reply.status == 400 and reply.error is not None and OTHER_LIMIT in reply.error.message


def ran_out_of_tokens(reply: Reply) -> bool:
    """Tells whether an error only says that the model reached the ping's limit before it wrote any text."""
    return reply.status == 400 and reply.error is not None and reply.error.message.startswith(_OUT_OF_TOKENS)


def _form_with_silence() -> bytes:
    sound = BytesIO()
    with wave.open(sound, "wb") as writer:
        writer.setnchannels(1)
        writer.setsampwidth(2)
        writer.setframerate(_SAMPLES_A_SECOND)
        writer.writeframes(bytes(2 * _SAMPLES_A_SECOND))
    head = 'Content-Disposition: form-data; name="file"; filename="ping.wav"\r\nContent-Type: audio/wav'
    return f"--{_BOUNDARY}\r\n{head}\r\n\r\n".encode() + sound.getvalue() + f"\r\n--{_BOUNDARY}--\r\n".encode()
