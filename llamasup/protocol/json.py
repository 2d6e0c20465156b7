"""JSON whose shape is someone else's to decide. What llamasup itself reports has types, in `views`."""

from contextlib import suppress
from typing import Any

import msgspec

Json = dict[str, Any]


def text_at(data: bytes, *keys: str | int) -> str | None:
    """Returns the string that these keys lead to, or nothing if the data has any other shape."""
    with suppress(msgspec.DecodeError, UnicodeError, LookupError, TypeError, RecursionError):
        found = msgspec.json.decode(data)
        for key in keys:
            found = found[key]
        return found if isinstance(found, str) else None
    return None
