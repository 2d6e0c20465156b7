"""Reads what routing needs from a request body, and leaves the bytes as they are."""

import codecs
import re
from typing import Any

import msgspec

from llamasup.errors import Code, Refusal
from llamasup.policy.pools import Traits

BYTES_PER_TOKEN = 4
JSON = "application/json"

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_AS_BRACKETS = bytes.maketrans(b"{}", b"[]")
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


class _Content(msgspec.Struct):
    messages: msgspec.Raw = _NOTHING
    input: msgspec.Raw = _NOTHING
    tools: msgspec.Raw = _NOTHING
    functions: msgspec.Raw = _NOTHING


class _Message(msgspec.Struct):
    role: str = ""
    content: msgspec.Raw = _NOTHING


_read_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_read_head = msgspec.json.Decoder(_Head).decode


class Body(msgspec.Struct, frozen=True):
    raw: bytes
    model: str = ""
    is_streamed: bool = False
    is_flex: bool = False
    cache_key: str | None = None
    content_type: str = JSON

    def with_model(self, model: str) -> bytes:
        if self.content_type != JSON:
            return _with_field(self.raw, self.content_type, "model", model)
        if model == self.model and not self.is_flex:
            return self.raw
        fields: dict[str, object] = dict(_read_fields(self.raw))
        if self.is_flex:
            del fields["service_tier"]  # it spoke to us, and a provider may refuse it
        return msgspec.json.encode(fields | {"model": model})

    def says(self, text: bytes) -> bool:
        """Whether the request holds this ASCII text, however it is escaped. An error that echoes it proves nothing."""
        return text in _ASCII_ESCAPE.sub(lambda escape: bytes.fromhex(escape[1].decode()), self.raw)

    def traits(self, path: str) -> Traits:
        if self.content_type != JSON:
            return Traits(path)
        content = msgspec.json.decode(self.raw, type=_Content)
        has = {
            "tools": _FILLED_LIST.match(content.tools) or _FILLED_LIST.match(content.functions),
            "images": _MEDIA.search(self.raw),
        }
        text_bytes = len(self.raw) - sum(found.end() - found.start() for found in _BASE64.finditer(self.raw))
        return Traits(path, text_bytes // BYTES_PER_TOKEN, frozenset(name for name, found in has.items() if found))

    def opening(self) -> tuple[int, bool] | None:
        """A hash of the messages up to the user's first, and whether the conversation has gone on from there."""
        try:
            content = msgspec.json.decode(self.raw, type=_Content)
        except msgspec.DecodeError:
            return None
        found = opening_of(content.messages or content.input)
        return found and (hash(found[0]), found[1])


def opening_of(messages: msgspec.Raw) -> tuple[tuple[bytes, ...], bool] | None:
    """The contents up to the user's first, and whether an answer follows. None unless the user speaks."""
    try:
        listed = msgspec.json.decode(messages, type=list[_Message])
        end = [message.role for message in listed].index("user") + 1
    except (msgspec.DecodeError, ValueError):
        return None
    return tuple(bytes(m.content) for m in listed[:end]), any(m.role == "assistant" for m in listed[end:])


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
    model, stream = (_field(raw, content_type, name) for name in ("model", "stream"))
    name = model[1].decode(errors="replace") if model else ""
    return Body(raw, name, is_streamed=bool(stream and stream[1] == b"true"), content_type=content_type)


def is_deeper_than(raw: bytes, max_depth: int) -> bool:
    """Without parsing, since it is parsers that deep nesting crashes. Each pass peels off the innermost level."""
    marks = raw.translate(_AS_BRACKETS, _NOT_STRUCTURE)
    if marks.count(b"[") <= max_depth:
        return False
    marks = raw.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_AS_BRACKETS, _NOT_STRUCTURE)
    brackets = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
    for _ in range(max_depth):
        brackets = brackets.replace(b"[]", b"")
    return bool(brackets)


def _boundary(content_type: str) -> bytes:
    if not (found := re.search(r'boundary="?([^";\s]+)', content_type)):
        raise Refusal(Code.BAD_REQUEST, "The Content-Type of a form must name its boundary.")
    return b"--" + found[1].encode(errors="replace")


def _field(raw: bytes, content_type: str, name: str) -> re.Match[bytes] | None:
    boundary, line = re.escape(_boundary(content_type)), rb"(?:[^\r\n]{1,200}\r\n){0,4}"
    disposition = rb'(?i:content-disposition: *form-data; *name)="?%b"?\r\n' % name.encode()
    return re.search(boundary + rb"\r\n" + line + disposition + line + rb"\r\n([^\r\n]{0,512})\r\n" + boundary, raw)


def _with_field(raw: bytes, content_type: str, name: str, value: str) -> bytes:
    if found := _field(raw, content_type, name):
        return raw[: found.start(1)] + value.encode() + raw[found.end(1) :]
    part = f'\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n{value}\r\n'
    return _boundary(content_type) + part.encode() + raw
