"""Defines the JSON that `llamasup check --json` prints."""

from msgspec import UNSET, Struct, UnsetType

# A `verdict` is one of these two, or a value of `Fit`.
UNAVAILABLE = "unavailable"
DOWN = "down"


class CheckedModel(Struct, kw_only=True):
    server: str
    model: str
    verdict: str
    reason: str
    source: str | UnsetType = UNSET  # of the estimate
    would_fit: list[str] = []  # changes that would each be enough
    weights_bytes: int | None = None
    context_bytes: int | None = None
    compute_bytes: int | None = None
    usable_bytes: int | None = None
    context_length: int | None = None  # of one request
    largest_context: int | None = None
    largest_c: int | None = None
    trained_context: int | None = None
    slots: int | None = None
    shares_context: bool | None = None
    advice: str | None = None
    kept: bool = False


class CheckedBuild(Struct, kw_only=True):
    server: str
    build: str
    path: str
    warning: str | None
