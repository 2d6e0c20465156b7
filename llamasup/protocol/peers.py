"""Defines the messages between two hosts.

The hosts may run different releases, so unknown fields and codes are accepted.
"""

from typing import Annotated

import msgspec

from llamasup.protocol.json import Json
from llamasup.protocol.views.status import MemoryView, ModelState

HEARTBEAT_PATH = "/admin/heartbeat"
EXPLAIN_PATH = "/admin/explain"
DEFAULT_SLOTS = 4  # the number of slots that is assumed for a model until it has been loaded


class ForwardOptions(msgspec.Struct):
    """Holds what a forwarded request carries beside its target and its priority."""

    linger: float = 0
    wait: float | None = None  # the seconds after which the request goes back to the sender, if it has not started
    is_batch: bool = False
    may_continue: bool = True
    owner: Annotated[str, msgspec.Meta(max_length=64)] | None = None  # the name of the client's key
    agent: Annotated[str, msgspec.Meta(max_length=64)] = ""  # the client's program
    may_swap: bool = True
    client: Annotated[str, msgspec.Meta(max_length=64)] = ""  # a hash that tells the sender's clients apart
    waited: Annotated[float, msgspec.Meta(ge=0)] = 0  # the seconds since the request was first sent to this target
    unsent_lines: Annotated[int, msgspec.Meta(ge=0, lt=2**53)] | None = None  # how many a line's batch has yet to send


class ModelSummary(msgspec.Struct):
    """Holds all that routing needs to know of one model, on this host or on another."""

    state: str = ModelState.UNLOADED
    aliases: list[str] = []
    context_length: int | None = None
    slots: int = DEFAULT_SLOTS
    is_busy: bool = False  # whether a new interactive request would wait for others
    is_busy_for_background: bool = False
    is_kept_out: bool = False  # whether interactive use keeps background work from loading it
    down_code: str | None = None
    down: str | None = None
    down_seconds_left: float | None = None
    held: str | None = None  # why its background work is on hold
    kind: str | None = None  # a ModelKind
    routes: tuple[str, ...] | None = None  # the paths of the endpoints that it may serve
    priority: str | None = None  # the priority of a request that sets none
    memory_bytes: int | None = None  # what it is charged, while it is resident
    listed: Json = {}  # the fields that the engine adds to the model's entry in a model list
    is_in_maintenance: bool = False  # whether its own host has taken it out
    last_failure: str | None = None  # why it failed, until it has answered again; only a heartbeat has it
    is_outside_batch_hours: bool = False  # by its own host's clock
    is_about_to_load: bool = False  # whether it is not resident, and a waiting request will have it loaded
    waits_for_a_turn: bool = False  # whether a new request would wait until another model's turn has ended
    is_unchallenged: bool = False  # whether it is loading or loaded, and no other model waits for its place

    @property
    def is_resident(self) -> bool:
        return self.state in (ModelState.LOADING, ModelState.LOADED)


class ServerSummary(msgspec.Struct):
    down: str | None = None
    models: dict[str, ModelSummary] = {}
    build: str | None = None
    is_lent: bool = False
    memory: MemoryView | None = None


class Heartbeat(msgspec.Struct):
    host: str
    version: str = ""
    config: str = ""  # the digest of its settings
    paused: str | None = None
    servers: dict[str, ServerSummary] = {}
