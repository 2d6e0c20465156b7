"""Reads what routing needs from a request body, and leaves the bytes as they are.

A body is parsed once. Only its top-level fields are read, and the fields of a few top-level objects that hold settings,
such as `extra_params`. Anything deeper is computed on first use, and then cached.
"""

import codecs
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import TypeVar

import msgspec

from llamasup.config.units import BYTES_PER_TOKEN
from llamasup.errors import Code, Refusal
from llamasup.policy.pools import Traits
from llamasup.protocol.forms import fields_of, with_field
from llamasup.protocol.nesting import is_deeper_than
from llamasup.protocol.opening import Opening, digest_of_the_system_prompt, opening_of
from llamasup.protocol.scanning import find_all, first_byte_not_utf8, length_of_run

JSON = "application/json"
LARGE_BYTES = 512 * 1024  # reading a larger body takes long enough to be worth a thread
MAX_FIELDS = 10_000  # at the top level of a large body, and in each large object of `_OBJECTS_OF_SETTINGS`
MAX_SETTING_BYTES = 64 * 1024  # of a field such as `model`

# On Messages and Responses, llama.cpp 1.0 takes its own fields inside this object, and they override all others.
EXTRA_PARAMS = "extra_params"
# These objects hold settings that llamasup reads, beside others of any size, such as a grammar or a schema.
_OBJECTS_OF_SETTINGS = (EXTRA_PARAMS, "chat_template_kwargs", "reasoning", "output_config")

_Value = TypeVar("_Value")

_MEDIA = re.compile(rb'"type"\s{0,16}:\s{0,16}"(image|image_url|input_image|input_audio|input_video|video_url)"')
_ENCODED_FILE_STARTS = (re.compile(rb"base64,"), re.compile(rb'"data"\s{0,16}:\s{0,16}"'))
_BASE64 = re.compile(rb"[A-Za-z0-9+/=\\]*")
_SHORTEST_FILE_BYTES = 256
_OBJECT = re.compile(rb"\{")
_FILLED_LIST = re.compile(rb"\[\s*[^\s\]]")

_PLAIN_TEXT_FORMATS = (b"text", b"srt", b"vtt")
_SPEECH_STREAM_FORMATS = ("audio", "sse")

_NULL = msgspec.Raw(b"null")
_read_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


@dataclass(eq=False)
class Body:
    """Holds a request's bytes, its undecoded top-level fields, and the values that decide where and when it runs."""

    raw: bytes = field(repr=False)
    model: str = ""
    is_streamed: bool = False
    is_flex: bool = False
    cache_key: str | None = None
    content_type: str = JSON
    fields: Mapping[str, msgspec.Raw] = field(default_factory=dict, repr=False)  # these point into `raw`
    # the fields inside each of `_OBJECTS_OF_SETTINGS` that the request has
    inner_fields: Mapping[str, Mapping[str, msgspec.Raw]] = field(default_factory=dict, repr=False)
    # whether the answer is plain text such as subtitles, which cannot carry a keep-alive
    wants_plain_text: bool = False

    @cached_property
    def opening(self) -> Opening:
        return opening_of(self.fields)

    @cached_property
    def system_prompt_digest(self) -> str | None:
        return digest_of_the_system_prompt(self.fields)

    @cached_property
    def media(self) -> Mapping[bytes, int]:
        """Holds the number of pictures, sounds and videos in the request, by the `type` that the request gives them.

        The whole body is searched for those `type` fields, so one outside the messages counts too.
        """
        counts: dict[bytes, int] = {}
        for found in find_all(_MEDIA, self.raw):
            counts[found[1]] = counts.get(found[1], 0) + 1
        return counts

    @cached_property
    def text_bytes(self) -> int:
        """Returns the body's size in bytes, without the base64 files in it."""
        starts = (found.end() for pattern in _ENCODED_FILE_STARTS for found in find_all(pattern, self.raw))
        lengths = (length_of_run(_BASE64, self.raw, start) for start in starts)
        return len(self.raw) - sum(length for length in lengths if length >= _SHORTEST_FILE_BYTES)

    def setting(self, name: str, kind: type[_Value], *, inside: str | None = None) -> _Value | None:
        """Returns the field `name`, or None if it is missing, very long or not of the type `kind`.

        Without `inside`, the field is looked up at the top level. With `inside`, it is looked up only in the top-level
        object of that name, such as `extra_params`.
        """
        return _setting(self.fields_inside(inside) if inside else self.fields, name, kind)

    def first_integer(self, names: tuple[str, ...], *, inside: str | None = None) -> int | None:
        """Returns the value of the first field in `names` that holds an integer, or None if there is no such field."""
        for name in names:
            number = self.setting(name, int, inside=inside)
            if number is not None:
                return number
        return None

    def fields_inside(self, name: str) -> Mapping[str, msgspec.Raw]:
        """Returns the fields of the top-level object `name`, which must be one of `_OBJECTS_OF_SETTINGS`.

        The result is empty if the request has no such field, or if its value is not an object.
        """
        assert name in _OBJECTS_OF_SETTINGS
        return self.inner_fields.get(name, {})

    def traits(self, path: str) -> Traits:
        """Returns the properties of the request that a pool's redirects can match."""
        if self.content_type != JSON:
            return Traits(path)
        has = set()
        if any(_FILLED_LIST.match(self.fields[name]) for name in ("tools", "functions") if name in self.fields):
            has.add("tools")
        if any(b"image" in kind for kind in self.media):
            has.add("images")
        return Traits(path, self.text_bytes // BYTES_PER_TOKEN, frozenset(has))

    def asks_for_streamed_speech(self) -> bool:
        """Tells whether the body has a `stream_format`, with which OpenAI's speech API asks for a stream."""
        if self.content_type == JSON:
            return self.setting("stream_format", str) in _SPEECH_STREAM_FORMATS
        given = fields_of(self.raw, self.content_type).get("stream_format", b"")
        return given.decode(errors="replace") in _SPEECH_STREAM_FORMATS

    def with_model(self, model: str, *, previous_response_id: str | None = None) -> bytes:
        """Returns the body as a `url` server should get it: naming `model`, and without a `service_tier` of `flex`.

        If `previous_response_id` is given, it replaces the field of that name.
        """
        if self.content_type != JSON:
            return with_field(self.raw, self.content_type, "model", model)
        if model == self.model and not self.is_flex and not previous_response_id:
            return self.raw
        fields: dict[str, object] = dict(self.fields)
        if previous_response_id:
            fields["previous_response_id"] = previous_response_id
        if self.is_flex:
            del fields["service_tier"]  # the field was meant for llamasup, and a provider may refuse it
        return msgspec.json.encode(fields | {"model": model})

    def says(self, text: bytes) -> bool:
        """Tells whether the body holds the ASCII `text` anywhere, even with characters written as Unicode escapes."""
        letters = (rb"(?:%b|\\u00(?i:%02x))" % (re.escape(bytes([letter])), letter) for letter in text)
        return any(find_all(re.compile(b"".join(letters)), self.raw))


def read_json(raw: bytes, max_depth: int) -> Body:
    """Parses a JSON body. It raises a Refusal if the body is not valid, or nests deeper than `max_depth`.

    Call it in a thread for a large body. For such a body it also computes the cached properties of `Body` at once, so
    that they are not computed later on the event loop.
    """
    raw = raw.removeprefix(codecs.BOM_UTF8)
    if is_deeper_than(raw, max_depth):
        raise Refusal(Code.BAD_REQUEST, f"The body is cut short, or nests deeper than limits.json_depth ({max_depth}).")
    bad_byte = first_byte_not_utf8(raw)  # msgspec does not look inside the strings that it skips
    if bad_byte is not None:
        raise Refusal(Code.BAD_REQUEST, f"The body is not valid UTF-8 JSON: see byte {bad_byte + 1}.")
    try:
        fields = _fields_of(raw)
    except msgspec.ValidationError as error:
        raise Refusal(Code.BAD_REQUEST, f"The body must be a JSON object whose `model` is a string: {error}.") from None
    except msgspec.DecodeError as error:
        raise Refusal(Code.BAD_REQUEST, f"The body is not valid UTF-8 JSON: {error}.") from None
    body = Body(raw, _model_in(fields), fields=fields, inner_fields=_inner_fields(fields))
    body.is_streamed = _setting(fields, "stream", bool) is True
    body.is_flex = _setting(fields, "service_tier", str) == "flex"
    body.cache_key = _setting(fields, "prompt_cache_key", str)
    if len(raw) > LARGE_BYTES:
        _ = body.opening, body.media, body.text_bytes
    return body


def read_form(raw: bytes, content_type: str) -> Body:
    fields = fields_of(raw, content_type)
    model = fields.get("model", b"")
    is_streamed = fields.get("stream") == b"true"
    body = Body(raw, model.decode(errors="replace"), is_streamed, content_type=content_type)
    body.wants_plain_text = not is_streamed and fields.get("response_format") in _PLAIN_TEXT_FORMATS
    return body


class _CountedName(str):
    """Serves as a key type that msgspec does not know, so that it calls the hook that counts an object's fields."""

    __slots__ = ()


def _fields_of(raw: bytes | msgspec.Raw) -> dict[str, msgspec.Raw]:
    """Returns the fields of a JSON object, with their values unread.

    For an object larger than `LARGE_BYTES`, it raises msgspec.ValidationError if there are more than `MAX_FIELDS`
    fields. Decoded, so many fields would take many times the object's size in memory.
    """
    if len(raw) <= LARGE_BYTES:
        return _read_fields(raw)
    numbers = count(1)

    def take_name(kind: type, name: str) -> _CountedName:
        if next(numbers) > MAX_FIELDS:
            raise ValueError(f"it has more than {MAX_FIELDS:,} fields")
        return _CountedName(name)

    fields = msgspec.json.decode(raw, type=dict[_CountedName, msgspec.Raw], dec_hook=take_name)
    return {str(name): value for name, value in fields.items()}


def _inner_fields(fields: Mapping[str, msgspec.Raw]) -> dict[str, dict[str, msgspec.Raw]]:
    inner = {}
    for name in _OBJECTS_OF_SETTINGS:
        if name in fields and _OBJECT.match(fields[name]):
            try:
                inner[name] = _fields_of(fields[name])
            except msgspec.DecodeError as error:
                raise Refusal(Code.BAD_REQUEST, f"`{name}` cannot be read: {error}.") from None
    return inner


def _setting(fields: Mapping[str, msgspec.Raw], name: str, kind: type[_Value]) -> _Value | None:
    value = fields.get(name)
    if value is None or len(value) > MAX_SETTING_BYTES:
        return None
    try:
        return msgspec.json.decode(value, type=kind)
    except msgspec.DecodeError:
        return None


def _model_in(fields: Mapping[str, msgspec.Raw]) -> str:
    model = _setting(fields, "model", str)
    if model is None and fields.get("model", _NULL) != _NULL:
        raise Refusal(
            Code.BAD_REQUEST, "The body must be a JSON object whose `model` is a string: the name of a model."
        )
    return model or ""
