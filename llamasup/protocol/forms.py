"""Reads and replaces the short fields of a multipart form, without copying the files beside them.

The `email` package reads each part's headers. It does not get the whole form, since it would copy each file many times.
"""

import re
from collections.abc import Iterator
from email.parser import BytesHeaderParser
from itertools import chain, pairwise

from llamasup.errors import Code, Refusal
from llamasup.protocol.scanning import find_all

MAX_PARTS = 1000
# A part with longer headers or a longer value is passed on unread.
MAX_HEADER_BYTES = 512
MAX_VALUE_BYTES = 512
_MOST_HEADER_PIECES = 16  # lines and parameters; `email` takes long over many of them

# This is not left to `email`, since some clients put a comma before it, as RFC 1867 did.
_BOUNDARY = re.compile(r'boundary=(?:"(?P<quoted>[^"]{1,200})"|(?P<bare>[^";\s]{1,200}))', re.IGNORECASE)
_LINE_END = b"\r\n"
_END_OF_HEADERS = b"\r\n\r\n"


def fields_of(form: bytes, content_type: str) -> dict[str, bytes]:
    """Returns the value of each short field, by its name. Of two fields with one name, the first counts."""
    fields: dict[str, bytes] = {}
    for name, place in _short_fields(form, content_type):
        fields.setdefault(name, form[place])
    return fields


def with_field(form: bytes, content_type: str, name: str, value: str) -> bytes:
    """Returns the form with this field replaced, or else added at the front."""
    for its_name, place in _short_fields(form, content_type):
        if its_name == name:
            whole = memoryview(form)
            return b"".join([whole[: place.start], value.encode(), whole[place.stop :]])
    part = f'\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n{value}\r\n'
    return _delimiter_of(content_type) + part.encode() + form


def _short_fields(form: bytes, content_type: str) -> Iterator[tuple[str, slice]]:
    """Yields the name of each short field, and where in `form` its value lies. It reads only as far as it is asked."""
    for start, end in _parts_of(form, _delimiter_of(content_type)):
        headers_end = form.find(_END_OF_HEADERS, start, min(start + MAX_HEADER_BYTES, end))
        value_start = headers_end + len(_END_OF_HEADERS)
        if headers_end >= 0 and end - value_start <= MAX_VALUE_BYTES:
            yield _name_in(form[start:headers_end].lstrip()), slice(value_start, end)


def _parts_of(form: bytes, delimiter: bytes) -> Iterator[tuple[int, int]]:
    """Yields the positions at which each part starts and ends, which is between two delimiters."""
    first = [(0, len(delimiter))] if form.startswith(delimiter) else []
    later = (found.span() for found in find_all(re.compile(re.escape(_LINE_END + delimiter)), form))
    for number, ((_, start), (end, _)) in enumerate(pairwise(chain(first, later)), 1):
        if number > MAX_PARTS:
            raise Refusal(Code.BAD_REQUEST, f"The form has more than {MAX_PARTS:,} parts. Send fewer fields and files.")
        yield start, end


def _name_in(headers: bytes) -> str:
    """Returns the name that a part's headers give it, or "" if they give none in a way that forms allow."""
    if headers.count(b"\n") + headers.count(b";") > _MOST_HEADER_PIECES:
        return ""
    try:
        name = BytesHeaderParser().parsebytes(headers).get_param("name", header="Content-Disposition")
    except TypeError:  # this is how `email` fails on a mix of `name*=` and `name*0=`
        return ""
    return name if isinstance(name, str) else ""


def _delimiter_of(content_type: str) -> bytes:
    """Returns the line that stands between two parts."""
    found = _BOUNDARY.search(content_type)
    if not found:
        raise Refusal(Code.BAD_REQUEST, "The Content-Type of a form must name its boundary.")
    return b"--" + (found["quoted"] or found["bare"]).encode(errors="replace")
