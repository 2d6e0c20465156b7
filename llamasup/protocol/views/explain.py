"""Defines the answer of `GET /admin/explain` for a pool or a model."""

from enum import StrEnum

from msgspec import Struct

from llamasup.config.endpoints import CHAT
from llamasup.protocol.views.requests import RequestExplanation


class FindingCode(StrEnum):
    """Names the findings that are not simply the reason why a target is down."""

    SILENT = "silent"
    FAILING = "failing"
    CAPPED = "capped"


class Finding(Struct, frozen=True):
    code: str  # a FindingCode, a Why or a Code
    subject: str
    text: str


class Spread(Struct, frozen=True):
    p50: float
    p95: float


class CeilingView(Struct, frozen=True):
    per_minute: float
    limit: str  # the setting that limits the rate
    cause: str
    remedy: str


class BreakerView(Struct, kw_only=True):
    state: str  # closed, open or probing
    failures: int
    next_probe: float | None


class TargetView(Struct, kw_only=True):
    target: str
    tier: int
    state: str  # a State
    chosen: bool
    code: str | None  # a Why or a Code
    reason: str | None
    weight: float
    weight_in_tier: float
    share_in_tier: float | None
    share: float | None
    calls: int
    errors: int
    last_error: str | None
    latency: Spread | None
    breaker: BreakerView
    ceiling: CeilingView | None
    ceiling_of: str  # the name of the target, or of its server if all its models share the same keys and limits
    missing_routes: list[str] = []  # the paths that the target lacks; pools skip it for requests to them
    avoided_by_batches: str | None = None  # why its share of batch lines now goes to the rest of its tier


class DecisionView(Struct, kw_only=True):
    """Says what would happen to a request now."""

    target: str | None
    waits: bool
    waiting: int
    code: str | None  # a Why or a Code
    reason: str | None
    expected_wait: float | None = None  # in seconds
    path: str = CHAT.path  # the endpoint that the request is for

    @property
    def is_refused(self) -> bool:
        return not (self.target or self.waits)


class ServedView(Struct, kw_only=True):
    count: int
    seconds: float
    per_minute: float | None


class RedirectView(Struct, kw_only=True):
    when: dict[str, int | list[str]]
    pool: str


class EventView(Struct, kw_only=True):
    at: float  # Unix time
    kind: str
    subject: str
    state: str
    text: str


class NameExplanation(Struct, kw_only=True, tag_field="kind"):
    host: str
    name: str
    pool: str | None
    via: list[str]  # the pools that pass the request on
    diverted_to: str | None
    redirects: list[RedirectView]
    spill_after: float | None
    priority: str
    decision: DecisionView
    served: ServedView
    waits: Spread | None
    first_token: Spread | None
    targets: list[TargetView]
    findings: list[Finding]
    events: list[EventView]


class PoolExplanation(NameExplanation, kw_only=True, tag="pool"):
    pass


class ModelExplanation(NameExplanation, kw_only=True, tag="model"):
    pass


Explanation = PoolExplanation | ModelExplanation | RequestExplanation
