"""Reads and replaces a short field of a multipart form, without parsing or copying the files beside it."""

import re

from llamasup.errors import Code, Refusal
from llamasup.protocol.scanning import find_all

_OTHER_HEADERS = rb"(?:[^\r\n]{1,200}\r\n){0,4}"
_VALUE = rb"([^\r\n]{0,512})"


def field_of(form: bytes, content_type: str, name: str) -> bytes | None:
    found = _find(form, content_type, name)
    return found[1] if found else None


def with_field(form: bytes, content_type: str, name: str, value: str) -> bytes:
    """Returns the form with this field replaced, or else added at the front."""
    found = _find(form, content_type, name)
    if found:
        whole = memoryview(form)
        return b"".join([whole[: found.start(1)], value.encode(), whole[found.end(1) :]])
    part = f'\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n{value}\r\n'
    return _boundary(content_type) + part.encode() + form


def _find(form: bytes, content_type: str, name: str) -> re.Match[bytes] | None:
    boundary = re.escape(_boundary(content_type))
    disposition = rb'(?i:content-disposition: *form-data; *name)="?%b"?\r\n' % name.encode()
    headers = _OTHER_HEADERS + disposition + _OTHER_HEADERS
    pattern = re.compile(rb"\r\n".join([boundary, headers, _VALUE + rb"\r\n" + boundary]))
    return next(find_all(pattern, form), None)


def _boundary(content_type: str) -> bytes:
    found = re.search(r'boundary="?([^";\s]{1,200})', content_type)
    if not found:
        raise Refusal(Code.BAD_REQUEST, "The Content-Type of a form must name its boundary.")
    return b"--" + found[1].encode(errors="replace")
