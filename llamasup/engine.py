"""What the supervisor needs of a program that serves models. There is one in llama/, and one in programs/.

An `Engine` offers a `ModelSet`, and starts an `Instance` of one of its models when asked. It decides nothing: when a
model loads, who may use it and whether it fits are the supervisor's to say.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Coroutine, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from llamasup.config.endpoints import ModelKind
from llamasup.config.schema import Priority, RunServer
from llamasup.config.units import GIB
from llamasup.errors import LlamasupError
from llamasup.policy.blame import Diagnosis
from llamasup.policy.demand import Demand
from llamasup.policy.shared_cache import CacheSize
from llamasup.policy.shelf import Layout, Slot
from llamasup.policy.vram import Estimate
from llamasup.policy.waiting import Size
from llamasup.policy.warm import CacheKind, Ledger, Turn
from llamasup.protocol.answers.shape import Carried, Sent, Written
from llamasup.protocol.body import Body
from llamasup.protocol.call import Call, Reply
from llamasup.protocol.json import Json
from llamasup.protocol.model_errors import ModelError
from llamasup.system.memory import Reading, Usage

SMALL_BYTES = 2 * GIB  # an embedding or reranking model of up to this size runs beside a CPU server's large one


class EngineError(LlamasupError):
    """The engine as a whole is down, stuck or confused, which is no fault of any model."""


class Placement(NamedTuple):
    """Says which of its server's devices a model uses. By default it uses all of them."""

    devices: tuple[str, ...] | None = None  # by name
    only: int | None = None  # of those, by position
    shares: tuple[float, ...] = ()  # of the model on each, if they are fixed


class Memory(Protocol):
    """Reads one or more GPUs as one memory, or else system RAM."""

    @property
    def description(self) -> str: ...

    @property
    def gpu_sizes(self) -> Mapping[Hashable, int]:
        """Holds the bytes of each GPU, and so is empty for system RAM."""

    @property
    def is_cheap_to_read(self) -> bool:
        """Tells whether reading it neither starts a process nor wakes a card."""

    @property
    def parts(self) -> Mapping[str, "Memory"]:
        """Holds each of its devices by itself, under a key that is the same for every server of the host."""

    @property
    def ram_share(self) -> float:
        """Returns the part of one GPU's memory that is really system RAM."""

    def part(self, placement: Placement) -> "Memory":
        """Returns the memory that a model with this placement lives in."""

    def total_bytes(self) -> int: ...

    def readings(self) -> Mapping[str, Reading]:
        """Returns what is free of each of its parts. It blocks, and raises OSError when a device is gone."""

    def usage(self, pids: list[int] | None = None) -> dict[int, Usage]:
        """Returns what these processes hold, or what all do. It blocks."""


class Advice(NamedTuple):
    """Suggests a change to a model's settings, which is worth telling only if the changed model would fit."""

    text: str
    changed: "ModelSpec"


@dataclass(frozen=True)
class ContextLimits:
    """Holds figures in tokens, for `llamasup check`. What an engine cannot tell is left out."""

    request_tokens: int | None = None
    largest_request_tokens: int | None = None
    largest_cache_tokens: int | None = None  # the setting that gives that
    trained_tokens: int | None = None
    slots: int | None = None
    is_shared: bool | None = None
    advice: str | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelSpec(ABC):
    """Describes one version of one model. A reload that changes the model makes a new one."""

    name: str
    aliases: tuple[str, ...] = ()
    fingerprint: str = ""  # changes with anything that would change a running instance
    unavailable: str | None = None  # why it cannot be loaded
    kind: ModelKind = ModelKind.CHAT
    context_length: int | None = None  # what one request gets, unless the engine trims it to fit
    cache_kind: CacheKind = CacheKind.FULL
    routes: tuple[str, ...] = ()  # the main paths of the endpoints that it may serve
    files: tuple[Path, ...] = ()
    size_bytes: int = 0  # roughly, and known at once
    maps_weights: bool = False
    continues_answers: bool = False
    memory_is_declared: bool = False  # so it may take more at any time, and is measured for as long as it runs
    placement: Placement = Placement()  # noqa: RUF009
    keeps_weights_in_ram: bool = False  # some of them, even when it has a GPU
    gains_by_read_ahead: bool = False
    loads_on_startup: bool = False

    @property
    def is_for_search(self) -> bool:
        return self.kind in (ModelKind.EMBEDDINGS, ModelKind.RERANK)

    @abstractmethod
    def estimate(self, *, on_gpu: bool) -> Estimate:
        """Returns the memory that it needs on its device. It blocks."""

    def what_would_fit(self, room_bytes: int, *, on_gpu: bool) -> list[str]:
        """Returns changes to its settings that would each make it fit this room. It blocks."""
        return []

    def context_limits(self, room_bytes: int, *, on_gpu: bool, is_trimmed: bool) -> ContextLimits:
        """Returns the context that a request gets, and the most that it could get in this room. It blocks."""
        return ContextLimits()

    def body_for(self, call: Call) -> bytes:
        """Returns the request's body as its process must get it."""
        return call.body.raw

    def demand_of(self, call: Call) -> Demand | None:
        """Returns what a request takes of a cache that the model's slots share, if they share one."""
        return None

    def size_if_short(self, call: Call) -> Size | None:
        """Returns the most that a request can read and write, if that is sure to be little."""
        return None

    def why_not_saved(self) -> str | None:
        """Says why its conversations cannot be saved, if they cannot."""
        return "its engine cannot save conversations"

    def identity_now(self) -> str:
        """Returns a name for the weights and settings as they are on disk now, or nothing if unsure. It blocks."""
        return ""

    def weights_now(self) -> str:
        """Returns a name for its weights that is the same on every host, or nothing if unsure. It blocks."""
        return ""

    def advice_on_saving(self, ledger: Ledger) -> Advice | None:
        """Returns a change with which more of its saved conversations would be reused."""
        return None


@dataclass(frozen=True, eq=False)
class ModelSet:
    """Holds all the models of one server, as of one reading of its settings."""

    server_name: str
    server: RunServer
    by_name: Mapping[str, ModelSpec]
    reserve_bytes: int  # on each of its devices
    find_memory: Callable[[], Memory]  # blocks, and raises LlamasupError if the server must not run

    @cached_property
    def available(self) -> dict[str, ModelSpec]:
        return {name: model for name, model in self.by_name.items() if not model.unavailable}

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        return {name: model.fingerprint for name, model in self.available.items()}

    @cached_property
    def real_names(self) -> dict[str, str]:
        """Holds the model's own name for every name and alias."""
        aliases = {alias: name for name, model in self.by_name.items() for alias in model.aliases}
        return aliases | {name: name for name in self.by_name}

    @cached_property
    def kept(self) -> dict[str, ModelSpec]:
        """Holds the available models of `keep_loaded`. A standby keeps none, since it loads only on demand."""
        names = () if self.server.standby_for else (self.real_names.get(name) for name in self.server.keep_loaded)
        return {name: self.available[name] for name in names if name in self.available}

    def is_companion(self, model: ModelSpec) -> bool:
        """Tells whether this is a CPU server's model that searches for the others: it runs beside them, and at once."""
        is_at_hand = model.size_bytes <= SMALL_BYTES or model.name in self.kept
        return self.server.device == "cpu" and model.is_for_search and is_at_hand

    def default_priority(self, model: ModelSpec) -> Priority:
        if self.is_companion(model):
            return self.server.priority or Priority.INTERACTIVE
        return self.server.default_priority


class TokenCount(NamedTuple):
    tokens: int
    is_exact: bool


class Progress(NamedTuple):
    prompt_read: int | None  # in tokens, with those from the cache
    tokens: int  # written so far


class Continuation(NamedTuple):
    """Says how to ask for the rest of an answer."""

    fields: Json  # to set in the request
    carried: Carried


@dataclass(frozen=True)
class SavedSlot:
    path: Path
    tokens: int
    bytes: int


class SlotSaver(Protocol):
    """Writes out conversations of an instance, once."""

    saved: dict[str, SavedSlot]  # by conversation; what is here when `run` ends or fails is whole
    written_bytes: int  # with the files that came to nothing

    @property
    def computed_tokens(self) -> int: ...

    async def run(
        self,
        turns: list[Turn],
        seconds: float,
        *,
        may_compute: bool,
        slots: Mapping[str, int] | None = None,
        is_last: bool = False,
    ) -> None:
        """Saves what it can of these turns, some of which `slots` places. It raises TimeoutError too."""

    async def save_start(self, name: str, tokens: list[int], seconds: float, slot: int | None) -> None:
        """Computes these tokens in this slot, or in any, and then saves them in the time given."""

    def delete_the_rest(self) -> None:
        """Deletes the files that this saver wrote, except those in `saved`. The call blocks."""


class SlotFiles(Protocol):
    """Carries an instance's prompt caches to files and back. The caller sets the deadlines.

    Whatever waits may raise LlamasupError or OSError.
    """

    async def check_support(self) -> None:
        """Finds out from the loaded instance what `ModelSpec.why_not_saved` cannot know before."""

    async def inspect(self, file: Path, ledger: Ledger) -> None:
        """Notes in the ledger what a saved file shows about its format."""

    @property
    def layout(self) -> Layout: ...

    def restores_only_when_idle(self, ledger: Ledger) -> bool:
        """Tells whether a file loads only while no other slot is in use."""

    def must_rewind(self, ledger: Ledger) -> bool:
        """Tells whether a file helps only a prompt that extends it, so that saving must first go back a little."""

    async def read(self) -> list[Slot]: ...

    async def count(self, call: Call) -> TokenCount | None:
        """Returns the size of the request's prompt."""

    async def tokens_of(self, call: Call) -> list[int]:
        """Returns how the request's prompt begins, if the instance can show that and compute a part of it alone."""

    async def tokens_in(self, saved: SavedSlot) -> list[int]:
        """Returns the tokens in a file, or nothing if they cannot be read."""

    async def answer_in(self, saved: SavedSlot, prompt_tokens: int) -> Written:
        """Returns what follows the prompt in a file, as far as that can be read."""

    def body_in_slot(self, body: bytes, slot: int) -> bytes:
        """Returns a request that runs in this slot, unless it names one itself."""

    async def erase(self, slot: int) -> None: ...

    async def restore(self, slot: int, file: Path) -> None:
        """Loads a file into a slot."""

    def saver(self, new_file: Callable[[int], Path], ledger: Ledger, restored_tokens: Mapping[str, int]) -> SlotSaver:
        """Returns a saver that asks `new_file` for a file of about so many bytes."""


class Instance(Protocol):
    """Controls the process of one model. It is spawned, loads, serves, and is stopped, in that order."""

    spec: ModelSpec
    in_flight: int  # the supervisor counts its leases here
    requests: int  # and here all that it has had
    weights: str  # `ModelSpec.weights_now` as it loaded, if it can continue answers

    @property
    def pid(self) -> int | None: ...

    @property
    def slots(self) -> int: ...

    @property
    def context_length(self) -> int | None: ...

    @property
    def shared_cache(self) -> CacheSize | None: ...

    @property
    def listed(self) -> Json:
        """Returns its own entry in a model list."""

    @property
    def slot_files(self) -> SlotFiles | None: ...

    @property
    def is_well(self) -> bool:
        """Tells whether it has loaded, still runs, and has not been marked as failed."""

    @property
    def is_frozen(self) -> bool: ...

    def pids(self) -> list[int]:
        """Returns all the processes whose memory is the model's."""

    def url_of(self, path: str) -> str:
        """Returns the URL at which it serves an endpoint."""

    async def wait_until_spawned(self) -> None:
        """Returns once it has a process. It raises EngineError if a fresh start of the engine might help."""

    async def wait_until_loaded(self, load_timeout: float) -> None:
        """Returns once it can serve, or raises LlamasupError. It too raises EngineError if another try might help."""

    async def watch(self, stall_timeout: float) -> str:
        """Returns why, once it is dead or wedged."""

    def on_output(self) -> None:
        """Takes note that it has written a part of an answer, and so is not wedged."""

    def headers(self, *, is_streamed: bool) -> dict[str, str]:
        """Returns the headers that a request to it needs."""

    def diagnose(self, error: ModelError) -> Diagnosis: ...

    async def why_dead(self, seconds: float) -> str | None:
        """Says why it has died, if it has or does within this time."""

    def why_broken(self, error: ModelError, request: Body) -> str | None:
        """Says why it can serve no more, if one of its error answers shows that."""

    async def count_prompt(self, demand: Demand) -> TokenCount | None: ...

    async def continuation_of(self, call: Call, sent: Sent) -> Continuation:
        """Returns how to ask for the rest of an answer. It raises CannotContinue, or LlamasupError if it is unwell."""

    async def check_can_be_put_aside(self, call: Call, sent: Sent) -> None:
        """Makes sure that a running answer could be continued. It raises as `continuation_of` does."""

    async def read_progress(self) -> list[Progress]:
        """Returns how far it has got with each request that it works on, in the order in which they came."""

    async def busy_slots(self) -> int | None:
        """Returns how many requests it really works on, or nothing while it cannot say."""

    async def within(self, seconds: float, work: Coroutine[Any, Any, None]) -> bool:
        """Runs the work, and tells whether it ended in time. Time spent frozen does not count."""

    async def read_props(self) -> Json | None: ...

    async def read_slots(self) -> list[Json]:
        """Returns its slots, without any text of a request. It raises LlamasupError."""

    async def read_metrics(self) -> bytes | None:
        """Returns its metrics as Prometheus text, or nothing if reading would wake it. It raises LlamasupError."""

    def freeze(self) -> None: ...

    def thaw(self) -> None: ...

    async def wait_until_frozen(self) -> None: ...

    def mark_failed(self) -> None:
        """Has it killed when it is stopped, with no gentle unload."""

    async def stop(self) -> None:
        """Ends the process at whatever stage it is, and returns once it is gone."""

    async def wait_until_gone(self) -> None:
        """Returns once its process has ended with the engine, or after a few seconds."""

    def kill(self) -> None:
        """Ends the process without waiting. This is the last resort, for when `stop` has failed."""


class Engine(Protocol):
    """Starts the instances of one server, and answers for its models while they are not loaded."""

    @property
    def models(self) -> ModelSet: ...

    @property
    def down(self) -> str | None:
        """Says why it cannot start any model, if it cannot."""

    @property
    def build(self) -> str:
        """Names the version of the program."""

    @property
    def build_warning(self) -> str | None: ...

    async def run(self, check_devices: Callable[[], Awaitable[str | None]], on_change: Callable[[], None]) -> None:
        """Keeps itself ready until it is cancelled, and then ends all its processes.

        It awaits `check_devices` before each start, and stays down while that gives a reason.
        """

    async def wait_until_ready(self) -> None:
        """Returns once it can start a model, or raises EngineError if it is down."""

    def restart(self) -> None:
        """Starts afresh, with another look at the devices. Running instances stay."""

    def rest(self, why: str | None) -> None:
        """Ends its own processes and stays down for this reason, or with none starts again. It has no instances."""

    async def wait_until_at_rest(self) -> None:
        """Returns once a resting engine has no process left."""

    async def look_at_files(self, names: Collection[str]) -> None:
        """Replaces `models` if the files of any of these models have come, gone or changed."""

    async def start(self, model: str) -> Instance:
        """Begins to spawn the present version of a model. It raises EngineError, or Refusal if there is none."""

    def context_length(self, model: ModelSpec) -> int | None:
        """Returns the context that the model had when it last ran, or else the one that its settings imply."""

    def listing(self, model: ModelSpec) -> Json:
        """Returns the engine's own fields for the model in a model list."""

    def props(self, model: ModelSpec | None) -> Json:
        """Returns the /props of a model that is not running, or those of the server as a whole."""

    async def page(self, path: str) -> Reply:
        """Returns a file of the engine's own web page. It raises EngineError."""
