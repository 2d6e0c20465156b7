"""Provides a table of bounded size, for what is remembered about clients, conversations and the like."""

from collections.abc import Callable
from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class Recent(dict[_Key, _Value]):
    """Keeps the `limit` entries that were last `put`, the oldest first."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit

    def put(self, key: _Key, value: _Value) -> None:
        self.pop(key, None)
        self[key] = value
        if len(self) > self._limit:
            del self[next(iter(self))]

    def touch(self, key: _Key, make: Callable[[], _Value]) -> _Value:
        """Returns the entry of `key`, which is made if it is missing, and counts it as the last that was `put`."""
        value = self[key] if key in self else make()
        self.put(key, value)
        return value
