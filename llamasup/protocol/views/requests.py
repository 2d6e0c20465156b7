"""Describes one request, as status, the dashboard and `explain REQUEST_ID` show it."""

from msgspec import UNSET, Struct, UnsetType

WAITING = "waiting"  # an `outcome`, for a request that has not ended and does not run


class TokensView(Struct, kw_only=True):
    input: int
    cached: int
    output: int


class RequestView(Struct, kw_only=True):
    id: str
    at: float  # Unix time
    model: str  # as the client named it
    target: str | None
    priority: str
    outcome: str  # WAITING, a RequestOutcome or a Code
    code: str | None  # a Why or a Code
    reason: str | None
    expected_wait: float | None = None  # in seconds from now
    seconds: float
    queued: float
    swapping: float
    paused: float
    first_token: float | None
    tokens: TokensView | None
    tokens_per_second: float | None
    caller: str = ""  # the name of its key, or else of its program
    owner: str | None = None  # the name of its key
    gpu_seconds: float = 0
    cost: float | None = None
    present_wait: float = 0  # the seconds of the current wait, not yet counted in `queued`, `swapping` or `paused`


class RunningView(Struct, kw_only=True):
    """Describes how far a running request has got. A figure that is not known is null."""

    id: str
    caller: str
    model: str
    target: str | None
    priority: str
    seconds: float
    prompt_read: int | None  # tokens of the prompt processed so far, including cached ones
    tokens: int | None  # written so far
    held: str | None = None  # why the request is on hold


class AttemptView(Struct, kw_only=True):
    target: str
    after: float  # seconds from the request's arrival
    seconds: float
    outcome: str  # a RequestOutcome, a Code, or a sentence that says how the target went wrong
    failed: bool
    trouble: str | None = None  # says what went wrong, also if the request itself was to blame


class SkippedView(Struct, kw_only=True):
    target: str
    code: str  # a Why or a Code
    reason: str


class ContinuationView(Struct, kw_only=True):
    cause: str  # a Cut
    target: str  # the target on which the answer was interrupted
    after: float  # seconds from the request's arrival
    tokens: int  # the tokens written before the interruption


class ReuseView(Struct, kw_only=True):
    """Says why only `tokens.cached` tokens of the prompt came from the cache."""

    code: str  # a Why
    reason: str


class PeerWaitsView(Struct, kw_only=True):
    """Holds what a peer reports of a request that was forwarded to it: the outcome, and the time spent waiting.

    If the peer gave no report, only `host` is set.
    """

    host: str
    outcome: str | UnsetType = UNSET
    reason: str | UnsetType | None = UNSET
    expected_wait: float | UnsetType | None = UNSET
    seconds: float | UnsetType = UNSET
    queued: float | UnsetType = UNSET
    swapping: float | UnsetType = UNSET
    paused: float | UnsetType = UNSET


class RequestExplanation(RequestView, kw_only=True, tag_field="kind", tag="request"):
    host: str
    path: str
    client: str
    origin: str
    pool: str | None
    via: list[str]  # the pools that passed the request on
    attempts: list[AttemptView]
    skipped: list[SkippedView]
    peer: PeerWaitsView | None = None
    continuations: list[ContinuationView] = []
    reuse: ReuseView | None = None
