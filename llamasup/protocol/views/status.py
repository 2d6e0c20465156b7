"""Defines the answer of `GET /admin/status`."""

from enum import StrEnum

from msgspec import UNSET, Struct, UnsetType

from llamasup.protocol.views.requests import RequestView, RunningView

LLAMA_CPP = "llama.cpp"


class ModelState(StrEnum):
    UNLOADED = "unloaded"
    LOADING = "loading"
    LOADED = "loaded"
    UNLOADING = "unloading"
    FAILED = "failed"
    TOO_LARGE = "too_large"
    UNAVAILABLE = "unavailable"  # its preset is wrong, or its weights are missing
    DOWN = "down"


class ServerState(StrEnum):
    UP = "up"
    DEGRADED = "degraded"  # the driver has moved one of its models to system RAM
    DOWN = "down"
    LENT = "lent"
    RECOVERING = "recovering"  # its host is back, and will get requests again soon


class WarmView(Struct, kw_only=True):
    """Describes the saved conversations of one model."""

    saving: bool
    code: str | None  # a Why
    reason: str | None
    advice: str | None
    cache: str
    conversations: int
    tokens: int
    bytes: int
    hits: int
    misses: int
    reused_tokens: int
    computed_tokens: int = 0


class SharedCacheView(Struct, kw_only=True):
    tokens: int
    reserved_tokens: int


class ModelView(Struct, kw_only=True):
    name: str
    state: str  # a ModelState
    reason: str | None
    context_length: int | None
    slots: int
    in_maintenance: bool = False  # whether its own host has taken it out
    # These are set while the model has a process on this host.
    pid: int | UnsetType | None = UNSET
    running: int | UnsetType = UNSET
    shared_cache: SharedCacheView | UnsetType | None = UNSET
    frozen: bool | UnsetType = UNSET
    memory_bytes: int | UnsetType = UNSET
    spilled: bool | UnsetType = UNSET
    draining: str | None = None  # why it will be unloaded once its running answers have ended
    successor: str | None = None  # the model that waits for its place
    # the longest time until it stops taking new requests, to make way for `successor`
    turn_seconds_left: float | None = None
    # These are set for a model of this host.
    last_failure: str | None = None  # kept until the model has answered again
    kept: bool | UnsetType = UNSET
    notes: list[str] | UnsetType = UNSET
    warm: WarmView | UnsetType = UNSET


class MemoryView(Struct, kw_only=True):
    device: str
    total_bytes: int
    reserve_bytes: int
    models_bytes: int
    others_bytes: int | None
    measured: bool
    suspended: bool
    by_target: dict[str, int] = {}  # the parts of `models_bytes`; a peer of an older release sends none


class KeyView(Struct, kw_only=True):
    number: int
    in_flight: int
    rejected: bool
    rests_for: float
    no_credit: bool = False


class _ServerView(Struct, kw_only=True, tag_field="kind"):
    name: str
    state: str  # a ServerState
    reason: str | None
    models: list[ModelView] = []


class OwnedServerView(_ServerView, kw_only=True):
    """Describes a server that llamasup runs, on this host or on a peer."""

    host: str
    device: str
    port: int | None
    standby_for: str | None
    engine: str = LLAMA_CPP  # or `command`
    build: str | None = None
    build_warning: str | None = None
    waiting: int | None = None
    memory: MemoryView | None = None


class LocalServerView(OwnedServerView, kw_only=True, tag="local"):
    pass


class PeerServerView(OwnedServerView, kw_only=True, tag="peer"):
    pass


class UrlServerView(_ServerView, kw_only=True, tag="url"):
    url: str
    cloud: bool
    in_flight: int
    keys: list[KeyView]


ServerView = LocalServerView | PeerServerView | UrlServerView


class HostView(Struct, kw_only=True):
    name: str
    url: str
    state: str  # a Health
    code: str | None  # a Why
    reason: str | None
    config_differs: bool
    version: str | None
    paused: str | None


class PauseView(Struct, kw_only=True):
    paused: bool
    code: str | None  # a Why
    reason: str | None
    resumes_in: float | None


class LoanView(Struct, kw_only=True):
    lent: bool
    reason: str | None = None
    seconds_left: float | None = None
    commands: list[str] = []  # the programs that have borrowed the GPU
    # These are set in the answer to `lend`.
    borrower: str | UnsetType | None = UNSET  # the id with which a command renews its loan, or ends it
    memory_is_free: bool | UnsetType = UNSET


class WaiterView(Struct, kw_only=True):
    id: str
    model: str
    target: str | None
    priority: str
    seconds: float
    code: str | None  # a Why or a Code
    reason: str | None
    expected_wait: float | None = None  # in seconds from now


class QueueView(Struct, kw_only=True):
    """Describes the waiting requests that have the same priority, requested name and target."""

    count: int
    oldest: RequestView


class BatchView(Struct, kw_only=True):
    id: str
    filename: str
    metadata: dict[str, str] | None
    model: str | None
    status: str
    total: int
    completed: int
    failed: int
    running: int
    lines_per_second: float | None
    seconds_left: float | None
    paused: bool
    code: str | None  # a Why or a Code
    reason: str | None
    flaw: str | None = None  # the first error, if the batch failed because of its input file
    created_at: int
    ended_at: int | None


class ActionView(Struct, kw_only=True):
    """Describes a load or an unload that an admin asked for.

    The action is either still under way, or has failed while no client was waiting for its result.
    """

    id: str
    action: str
    target: str
    seconds: float
    reason: str | None  # why it waits
    error: str | None


class StatusView(Struct, kw_only=True):
    host: str
    version: str
    config: str  # the digest of the settings
    hosts: list[HostView]
    servers: list[ServerView]
    pause: PauseView
    running: int
    waiting: int
    queue: list[WaiterView]
    queues: list[QueueView]
    diverts: dict[str, str]
    maintenance: list[str]
    breakers: dict[str, str]  # the open ones, each with its reason
    batches: list[BatchView]
    loan: LoanView | None = None
    requests: list[RunningView] = []  # the running requests
    actions: list[ActionView] = []
    refused_reload: list[str] = []  # the first few errors of the last reload, if it was refused
    suspended_diverts: dict[str, str] = {}  # those that are stored, but that the present config does not allow
    winding_down: list[str] = []  # the targets that are still in memory after a reload removed or replaced their server
