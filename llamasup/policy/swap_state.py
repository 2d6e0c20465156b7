"""Defines the swap scheduler's data types: its rules, what it knows of a model, and the actions that it returns."""

from dataclasses import dataclass, field
from enum import StrEnum
from math import inf

from llamasup.policy.cuts import Cut
from llamasup.policy.ledger import Charge, Need
from llamasup.policy.reason import Reason
from llamasup.policy.shared_cache import SharedCache
from llamasup.policy.waiting import Ticket


@dataclass(frozen=True)
class SwapRules:
    models_max: int = 1
    max_wait: float | None = None  # None means `auto`
    idle_unload: float | None = None
    patience: float = 30 * 60
    queue_limit: int = 2048
    makes_way: bool = False  # set for a CPU server, where background answers take so long that they must yield
    idle_load: str | None = None


@dataclass(eq=False)
class Server:
    """Holds what the scheduler keeps for each of the host's servers."""

    rules: SwapRules
    is_held: bool = False  # its background work may not start
    hold_changed_at: float = -inf  # when `is_held` last changed
    # This is false after a crash or a failed or refused load, until the next request, reload, new weights or reopening.
    may_guess: bool = True
    next_up: str | None = None  # the model that loads as soon as its victims have been unloaded
    closed: Reason | None = None  # if set, the reason that it takes no requests and unloads its models
    comes_back: list[str] = field(default_factory=list)  # models to reload after a loan, if that evicts nothing
    why_surplus: Reason | None = None  # marks the models that drain because it has more than `models_max`


@dataclass(frozen=True)
class Seat:
    """Says on which server and cards a model runs, and how the scheduler treats it."""

    server: Server
    cards: frozenset[str] = frozenset()  # on each card, only one model loads or unloads at a time
    is_kept: bool = False  # it is loaded without a request, and never evicted
    is_counted: bool = True  # it counts towards its server's `models_max`
    short_name: str = ""  # what it is called among the models of its server
    is_in_maintenance: bool = False  # if so, it is never loaded without a request
    full_name: str = ""  # what it is called beside the models of other servers
    is_removed: bool = False  # it is no longer among its server's models, and may only be draining
    server_name: str = ""  # a server that a reload has replaced shares this with its successor
    runs_alone: bool = False  # it is never resident beside another model with its `server_name`, even a kept one
    slots: int = 1  # the number of slots that the model's settings ask for

    def excludes(self, other: "Seat") -> bool:
        return (self.runs_alone or other.runs_alone) and self.server_name == other.server_name

    def shares_a_server_or_card_with(self, other: "Seat") -> bool:
        return self.server is other.server or not self.cards.isdisjoint(other.cards)


@dataclass(frozen=True)
class Clearance:
    """Holds the memory guard's confirmation that a model fits, once enough of our own models are gone."""

    need_bytes: int = 0
    room_bytes: int = 0  # the memory that all our models together may use
    by_device: Need | None = None  # if None, the two figures above refer to one device that all models share

    @property
    def need(self) -> Need:
        return self.by_device or Need((Charge("", min(self.need_bytes, self.room_bytes)),), {"": self.room_bytes})


class Phase(StrEnum):
    LOADING = "loading"
    LOADED = "loaded"
    UNLOADING = "unloading"


@dataclass(frozen=True)
class AwaitedRetry:
    """Describes a client whose request has ended without an answer, and that may be about to try again."""

    client: str
    since: float
    until: float


@dataclass(eq=False)
class Resident:
    """Describes a model that is loading, loaded or unloading."""

    model: str
    since: float  # when the load began; once the model is loaded, when the load ended
    need_bytes: int
    phase: Phase = Phase.LOADING
    slots: int = 0
    load_seconds: float = 0
    leases: dict[Ticket, float] = field(default_factory=dict)  # the time at which each was granted, the oldest first
    put_back: set[Ticket] = field(default_factory=set)  # leases that were told to stop, and are still running
    has_served: bool = False
    last_used: float = 0
    last_interactive: float = -inf
    interactive_until: float = -inf
    retiring: Reason | None = None
    cache: SharedCache | None = None  # None if each slot has a cache of its own
    charges: tuple[Charge, ...] = ()
    serves_a_loop: bool = False  # whether its latest request continued an agent's or a script's loop
    owes_a_question_a_slot: bool = False  # an answer was put aside for a question, so no agent may take its slot
    is_guess: bool = False  # nobody had asked for it when its load began
    unloading_since: float | None = None  # when its unload began; None if it had not loaded, or has failed
    staying: set[Ticket] = field(default_factory=set)  # leases that were told to stop, but cannot be interrupted
    awaits_a_return_until: float = -inf  # a request has left the queue, and may come straight back
    awaited_retry: AwaitedRetry | None = None
    admitted_after_turn: set[Ticket] = field(default_factory=set)  # short leases that began after its turn ended
    seconds_after_turn: float = 0  # the time that such leases have taken, counted as each ends
    expects_a_follow_up: bool = False  # its latest request was a load by hand or a token count, or was cut short

    @property
    def is_leaving(self) -> bool:
        """Tells whether the model is being unloaded, or will be once its running requests have ended."""
        return self.phase is Phase.UNLOADING or self.retiring is not None

    @property
    def interruptible(self) -> list[Ticket]:
        """Returns the leases that have not been told to end, the newest first."""
        return [lease for lease in reversed(self.leases) if lease not in self.put_back and lease not in self.staying]

    def awaits(self, ticket: Ticket) -> bool:
        """Tells whether `ticket` is the retry that the model has been waiting for."""
        retry = self.awaited_retry
        return bool(retry and ticket.interactive and ticket.client == retry.client and ticket.arrived <= retry.until)

    @property
    def slots_in_use(self) -> int:
        return len([ticket for ticket in self.leases if ticket.needs_slot])


@dataclass(frozen=True)
class Failure:
    count: int
    retry_at: float
    reason: Reason
    had_loaded: bool = False  # its last load worked


@dataclass(frozen=True)
class Grant:
    """Let this request use its model. Call `on_release` when it has ended."""

    ticket: Ticket


@dataclass(frozen=True)
class Refuse:
    """Give this request an error."""

    ticket: Ticket
    reason: Reason


@dataclass(frozen=True)
class PutBack:
    """Stop this request and queue it again. Call `on_release` once it has stopped, or `on_stays` if it cannot stop."""

    ticket: Ticket
    cause: Cut = field(default=Cut.PUT_BACK, compare=False)


@dataclass(frozen=True)
class Count:
    """Ask the model to count the tokens of this request's prompt. Report the result with `on_counted`."""

    ticket: Ticket


@dataclass(frozen=True)
class WatchSlots:
    """Poll the model's slots until it stops working on abandoned requests. Report each poll with `on_slots_seen`."""

    model: str


@dataclass(frozen=True)
class Vet:
    """Ask the memory guard whether the model fits. Report the result with `on_cleared` or `on_denied`."""

    model: str


@dataclass(frozen=True)
class Load:
    """Start the model. Report the result with `on_loaded` or `on_failed`, unless an `Unload` cancels the load."""

    model: str


@dataclass(frozen=True)
class Unload:
    """Stop the model. Call `on_unloaded` once its process is gone."""

    model: str
    reason: Reason


Action = Grant | Refuse | PutBack | Count | WatchSlots | Vet | Load | Unload
