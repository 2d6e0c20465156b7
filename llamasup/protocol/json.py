"""Handles JSON whose structure other programs define. The JSON that llamasup itself reports has types, in `views`."""

from contextlib import suppress
from typing import Any

import msgspec

Json = dict[str, Any]


def text_at(data: bytes, *keys: str | int) -> str | None:
    """Returns the string at the path `keys` in the JSON `data`, or None if there is no string at that path."""
    with suppress(msgspec.DecodeError, UnicodeError, LookupError, TypeError, RecursionError):
        found = msgspec.json.decode(data)
        for key in keys:
            found = found[key]
        return found if isinstance(found, str) else None
    return None
