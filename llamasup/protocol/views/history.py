"""Defines the answers of `GET /admin/history` and `GET /admin/usage`."""

from enum import StrEnum

from msgspec import Struct

from llamasup.protocol.views.explain import EventView
from llamasup.protocol.views.requests import RequestView


class HistoryView(Struct, kw_only=True):
    """Holds the most recent requests and events that match the query, the oldest first."""

    host: str
    requests: list[RequestView]
    events: list[EventView]
    has_more: bool


class By(StrEnum):
    CLIENT = "client"
    MODEL = "model"
    DAY = "day"


class UsageRow(Struct, kw_only=True):
    name: str  # of the client, the target or the day; empty for requests that reached no target
    is_key: bool  # whether `name` is the name of an API key, and not of a client program
    requests: int
    failed: int
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    gpu_seconds: float
    cost: float
    last_at: float  # Unix time


class UsageView(Struct, kw_only=True):
    host: str
    by: By
    rows: list[UsageRow]
