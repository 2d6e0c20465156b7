"""Reads what routing needs from a request body, and leaves the bytes as they are."""

import codecs
import re
from typing import Any

import msgspec

from llamasup.errors import Code, Refusal
from llamasup.policy.pools import Traits
from llamasup.protocol.forms import field_of, with_field
from llamasup.protocol.nesting import is_deeper_than

BYTES_PER_TOKEN = 4
JSON = "application/json"

_MEDIA = re.compile(rb'"type"\s*:\s*"(?:image|image_url|input_image)"')
_BASE64 = re.compile(rb"(?:base64,|\"data\"\s*:\s*\")[A-Za-z0-9+/=\\]{256,}")
_ASCII_ESCAPE = re.compile(rb"\\u00([0-7][0-9a-fA-F])")
_FILLED_LIST = re.compile(rb"\[\s*[^\s\]]")
_NOTHING = msgspec.Raw()


class _Head(msgspec.Struct):
    model: str | None = None
    stream: Any = None
    service_tier: Any = None
    prompt_cache_key: Any = None


class _Tools(msgspec.Struct):
    tools: msgspec.Raw = _NOTHING
    functions: msgspec.Raw = _NOTHING


_read_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_read_head = msgspec.json.Decoder(_Head).decode


class Body(msgspec.Struct, frozen=True):
    """Holds a request's bytes, and the few fields of it that decide where and when it runs."""

    raw: bytes
    model: str = ""
    is_streamed: bool = False
    is_flex: bool = False
    cache_key: str | None = None
    content_type: str = JSON

    def with_model(self, model: str) -> bytes:
        """Returns the body as a `url` server should get it, under that server's name for the model."""
        if self.content_type != JSON:
            return with_field(self.raw, self.content_type, "model", model)
        if model == self.model and not self.is_flex:
            return self.raw
        fields: dict[str, object] = dict(_read_fields(self.raw))
        if self.is_flex:
            del fields["service_tier"]  # it spoke to us, and a provider may refuse it
        return msgspec.json.encode(fields | {"model": model})

    def says(self, text: bytes) -> bool:
        """Tells whether the request holds this ASCII text, however it is escaped."""
        return text in _ASCII_ESCAPE.sub(lambda escape: bytes.fromhex(escape[1].decode()), self.raw)

    def traits(self, path: str) -> Traits:
        """Returns what a pool's redirects can ask about the request. Encoded files do not count as prompt."""
        if self.content_type != JSON:
            return Traits(path)
        offered = msgspec.json.decode(self.raw, type=_Tools)
        has = set()
        if _FILLED_LIST.match(offered.tools) or _FILLED_LIST.match(offered.functions):
            has.add("tools")
        if _MEDIA.search(self.raw):
            has.add("images")
        text_bytes = len(self.raw) - sum(found.end() - found.start() for found in _BASE64.finditer(self.raw))
        return Traits(path, text_bytes // BYTES_PER_TOKEN, frozenset(has))


def read_json(raw: bytes, max_depth: int) -> Body:
    raw = raw.removeprefix(codecs.BOM_UTF8)
    if is_deeper_than(raw, max_depth):
        raise Refusal(Code.BAD_REQUEST, f"The body is cut short, or nests deeper than limits.json_depth ({max_depth}).")
    try:
        if not raw.isascii():
            raw.decode()  # msgspec does not look inside the strings that it skips
        head = _read_head(raw)
    except msgspec.ValidationError as error:
        raise Refusal(Code.BAD_REQUEST, f"The body must be a JSON object whose `model` is a string: {error}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Refusal(Code.BAD_REQUEST, f"The body is not valid UTF-8 JSON: {error}.") from None
    cache_key = head.prompt_cache_key if isinstance(head.prompt_cache_key, str) else None
    return Body(raw, head.model or "", head.stream is True, head.service_tier == "flex", cache_key)


def read_form(raw: bytes, content_type: str) -> Body:
    model = field_of(raw, content_type, "model") or b""
    is_streamed = field_of(raw, content_type, "stream") == b"true"
    return Body(raw, model.decode(errors="replace"), is_streamed, content_type=content_type)
