"""Defines what the supervisor needs from a program that serves models. llama/ and programs/ each implement it.

An `Engine` offers a `ModelSet`, and starts an `Instance` of one of its models when asked. An engine makes no decisions:
the supervisor decides when a model loads, who may use it and whether it fits.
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
from llamasup.policy.kept import Slot
from llamasup.policy.shared_cache import CacheSize
from llamasup.policy.shelf import Layout
from llamasup.policy.stopwatch import Stopwatch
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
    """Reports that the engine as a whole is down, stuck or misbehaving. No model is to blame for this error."""


class Placement(NamedTuple):
    """Says which of its server's devices a model uses. By default it uses all of them."""

    devices: tuple[str, ...] | None = None  # by name
    only: int | None = None  # an index into the devices, if the model is confined to one
    shares: tuple[float, ...] = ()  # the model's proportion on each device, if the split is fixed
    is_split_by_rows: bool = False  # if so, and it has several devices, the engine cannot move a part of it to RAM


class Memory(Protocol):
    """Reads the memory of one or more GPUs as a single total, or reads system RAM."""

    @property
    def description(self) -> str: ...

    @property
    def gpu_sizes(self) -> Mapping[Hashable, int]:
        """Maps each GPU to its size in bytes. It is empty for system RAM."""

    @property
    def is_cheap_to_read(self) -> bool:
        """Tells whether the memory can be read without starting a process or waking a suspended card."""

    @property
    def parts(self) -> Mapping[str, "Memory"]:
        """Holds a separate `Memory` for each device. A device has the same key for every server of the host."""

    @property
    def ram_share(self) -> float:
        """Returns the fraction of a GPU's memory that is really system RAM, as on an APU."""

    def part(self, placement: Placement) -> "Memory":
        """Returns the memory that a model with this placement lives in."""

    def total_bytes(self) -> int: ...

    def readings(self) -> Mapping[str, Reading]:
        """Returns the free memory of each of `parts`. It blocks, and raises OSError if a device is gone."""

    def usage(self, pids: list[int] | None = None) -> dict[int, Usage]:
        """Returns the memory used by each process in `pids`, or by every process if `pids` is None. It blocks.

        A process that cannot be measured is left out.
        """


class Advice(NamedTuple):
    """Suggests a change to a model's settings. The user is shown `text` only if the `changed` model would fit."""

    text: str
    changed: "ModelSpec"


@dataclass(frozen=True)
class ContextLimits:
    """Holds a model's context sizes in tokens, for `llamasup check`. A figure that the engine does not know is None."""

    request_tokens: int | None = None
    largest_request_tokens: int | None = None
    largest_cache_tokens: int | None = None  # the cache size to set in order to get `largest_request_tokens`
    trained_tokens: int | None = None
    slots: int | None = None
    is_shared: bool | None = None
    advice: str | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelSpec(ABC):
    """Describes one version of one model. A reload that changes the model makes a new `ModelSpec`."""

    name: str
    aliases: tuple[str, ...] = ()
    fingerprint: str = ""  # changes with anything that would change a running instance
    unavailable: str | None = None  # why it cannot be loaded
    kind: ModelKind = ModelKind.CHAT
    context_length: int | None = None  # the tokens that one request gets, unless the engine trims the context to fit
    cache_kind: CacheKind = CacheKind.FULL
    routes: tuple[str, ...] = ()  # the main paths of the endpoints that it may serve
    files: tuple[Path, ...] = ()
    size_bytes: int = 0  # an approximate size, which is known without running an estimate
    maps_weights: bool = False
    continues_answers: bool = False
    # A model whose memory is only declared may take more at any time, so it is measured for as long as it runs.
    memory_is_declared: bool = False
    may_run_elsewhere: bool = False  # its processes may be only a client of what holds the memory, such as a container
    placement: Placement = Placement()  # noqa: RUF009
    side_devices: tuple[str, ...] = ()  # the names of the other cards, which hold only its draft or its projector
    keeps_weights_in_ram: bool = False  # whether some of its weights stay in system RAM even when it has a GPU
    gains_by_read_ahead: bool = False
    loads_on_startup: bool = False

    @property
    def is_for_search(self) -> bool:
        return self.kind in (ModelKind.EMBEDDINGS, ModelKind.RERANK)

    @abstractmethod
    def estimate(self, *, on_gpu: bool) -> Estimate:
        """Returns an estimate of the model's memory on its GPUs, or in system RAM if not `on_gpu`. It blocks."""

    def what_would_fit(self, room_bytes: int, *, on_gpu: bool) -> list[str]:
        """Returns changes to the model's settings, each of which alone would make it fit in `room_bytes`. It blocks."""
        return []

    def context_limits(self, room_bytes: int, *, on_gpu: bool, is_trimmed: bool) -> ContextLimits:
        """Returns the context that a request gets, and the most that it could get within `room_bytes`. It blocks.

        `is_trimmed` says that the engine will shrink the context to make the model fit.
        """
        return ContextLimits()

    def body_for(self, call: Call) -> bytes:
        """Returns the request's body in the form that must be sent to the model's process."""
        return call.body.raw

    def demand_of(self, call: Call) -> Demand | None:
        """Returns how much of the slots' shared cache the request needs, or None if it needs no room in one."""
        return None

    def size_if_short(self, call: Call) -> Size | None:
        """Returns upper bounds on the tokens of the request's prompt and answer, if the request is sure to be short.

        For any other request it returns None.
        """
        return None

    def why_not_saved(self) -> str | None:
        """Says why the model's conversations cannot be saved. It returns None if they can."""
        return "its engine cannot save conversations"

    def identity_now(self) -> str:
        """Returns an identifier of the weights and settings as they are on disk now, or "" if unsure. It blocks."""
        return ""

    def weights_now(self) -> str:
        """Returns an identifier of the weights that is the same on every host, or "" if unsure. It blocks."""
        return ""

    def advice_on_saving(self, ledger: Ledger) -> Advice | None:
        """Returns a change of settings that would let more saved conversations be reused, or None if there is none."""
        return None


@dataclass(frozen=True, eq=False)
class ModelSet:
    """Holds all the models of one server, as they were when its settings were read."""

    server_name: str
    server: RunServer
    by_name: Mapping[str, ModelSpec]
    reserve_bytes: int  # the memory to leave free on each of the server's devices
    find_memory: Callable[[], Memory]  # blocks, and raises LlamasupError if the server must not run

    @cached_property
    def available(self) -> dict[str, ModelSpec]:
        return {name: model for name, model in self.by_name.items() if not model.unavailable}

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        return {name: model.fingerprint for name, model in self.available.items()}

    @cached_property
    def real_names(self) -> dict[str, str]:
        """Maps every name and alias to the model's real name."""
        aliases = {alias: name for name, model in self.by_name.items() for alias in model.aliases}
        return aliases | {name: name for name in self.by_name}

    @cached_property
    def kept(self) -> dict[str, ModelSpec]:
        """Holds the available models of `keep_loaded`. It is empty for a standby, which loads only on demand."""
        names = () if self.server.standby_for else (self.real_names.get(name) for name in self.server.keep_loaded)
        return {name: self.available[name] for name in names if name in self.available}

    def is_companion(self, model: ModelSpec) -> bool:
        """Tells whether `model` is a CPU server's embedding or reranking model that is small or kept loaded.

        Such a model runs beside the server's other models, and its requests are interactive by default.
        """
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
    prompt_read: int | None  # tokens of the prompt processed so far, including cached ones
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
    """Saves conversations of an instance to files. Each saver is used for one round of saving."""

    saved: dict[str, SavedSlot]  # by conversation; every file here is complete, even if `run` fails
    written_bytes: int  # including the files that were not kept

    @property
    def computed_tokens(self) -> int: ...

    @property
    def writing_seconds(self) -> float:
        """Returns the seconds that writing the files took, as the engine reports them. No waiting is included."""

    async def run(
        self,
        turns: list[Turn],
        seconds_left: Callable[[], float],
        *,
        may_compute: bool,
        slots: Mapping[str, int] | None = None,
        is_last: bool = False,
    ) -> None:
        """Saves as many conversations of `turns` as it can. The caller sets the deadline.

        The saver starts no computation that would outlast `seconds_left`. It raises TimeoutError if it gives up
        fetching a conversation from the engine's RAM cache.

        `slots` gives the slot of each conversation whose slot is known. Without `may_compute`, no tokens are computed.
        `is_last` marks the instance's last save, after which the contents of its slots no longer matter.
        """

    async def compute_start(self, tokens: list[int], slot: int | None) -> int:
        """Computes `tokens` in `slot`, or in any slot if `slot` is None, and returns the slot that holds them."""

    async def save_start(self, name: str, slot: int, tokens: int) -> None:
        """Saves `slot` as `name`, provided that the slot still holds the start that `compute_start` put there.

        `tokens` is the length of that start, which the slot's length must match.
        """

    def delete_the_rest(self) -> None:
        """Deletes the files that this saver wrote, except those in `saved`. The call blocks."""


class SlotFiles(Protocol):
    """Saves an instance's prompt caches to files, and restores them. The caller sets the deadlines.

    Any async method may raise LlamasupError or OSError.
    """

    async def check_support(self) -> None:
        """Asks the loaded instance whether it can save slots, and stores the answer for `ModelSpec.why_not_saved`."""

    async def inspect(self, file: Path, ledger: Ledger) -> None:
        """Finds out the format of a saved file, and records it in `ledger`."""

    @property
    def layout(self) -> Layout: ...

    @property
    def may_sleep(self) -> bool:
        """Tells whether the instance may go to sleep when it is idle, which drops its model and empties its slots.

        If a request holds a lease on a sleeping instance, `read` wakes the instance. That takes as long as a load.
        """

    @property
    def batch_tokens(self) -> int:
        """Returns the most tokens that the instance computes in one batch.

        The instance saves, restores or erases a slot only between two batches.
        """

    def restores_only_when_idle(self, ledger: Ledger) -> bool:
        """Tells whether a file can be restored only while no other slot is in use."""

    def must_rewind(self, ledger: Ledger) -> bool:
        """Tells whether a slot must be rewound by a few tokens before it is saved.

        A rewind is needed if a restored file can help only a prompt that begins with all of the file's tokens.
        """

    async def read(self) -> list[Slot]: ...

    async def count(self, call: Call) -> TokenCount | None:
        """Returns the number of tokens in the request's prompt, or None if the instance cannot count them."""

    async def tokens_of(self, call: Call) -> list[int]:
        """Returns tokens that begin like the request's prompt, so that its start can be compared with saved files.

        The list is empty if the instance cannot render the prompt, or cannot compute a prefix of it separately.
        """

    async def tokens_in(self, saved: SavedSlot) -> list[int]:
        """Returns the tokens in a saved file, or an empty list if they cannot be read."""

    async def answer_in(self, saved: SavedSlot, prompt_tokens: int) -> Written:
        """Returns the answer that follows the first `prompt_tokens` tokens of a saved file.

        The result is an empty `Written` if the answer cannot be read.
        """

    def body_in_slot(self, body: bytes, slot: int) -> bytes:
        """Returns `body`, changed so that the request runs in `slot`.

        A body that already names a slot, or that has several prompts, is returned unchanged.
        """

    async def erase(self, slot: int) -> None: ...

    async def restore(self, slot: int, file: Path) -> None:
        """Loads a file into a slot."""

    def saver(self, new_file: Callable[[int], Path], ledger: Ledger, restored_tokens: Mapping[str, int]) -> SlotSaver:
        """Returns a saver. For each file, the saver calls `new_file` with the expected size in bytes to get a path.

        `restored_tokens` says how many tokens were restored for each conversation, which affects how far a slot is
        rewound.
        """


class Instance(Protocol):
    """Controls the process of one model. It is spawned, loads, serves, and is stopped, in that order."""

    spec: ModelSpec
    in_flight: int  # the number of its current leases, which the supervisor updates
    requests: int  # the number of leases that it has ever had, which the supervisor updates
    weights: str  # the value of `ModelSpec.weights_now` at load time, if the instance can continue answers
    frozen: Stopwatch  # runs while it is frozen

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
        """Returns the entry that the process itself gives for its model in a model list."""

    @property
    def slot_files(self) -> SlotFiles | None: ...

    @property
    def is_well(self) -> bool:
        """Tells whether the instance has loaded, still runs, and has not been marked as failed."""

    @property
    def is_frozen(self) -> bool: ...

    def pids(self) -> list[int]:
        """Returns the ids of all the processes whose memory counts as the model's."""

    def url_of(self, path: str) -> str:
        """Returns the URL at which the instance serves the endpoint `path`."""

    async def wait_until_spawned(self) -> None:
        """Waits until the process exists. It raises EngineError if restarting the engine might help."""

    async def wait_until_loaded(self, load_timeout: float) -> None:
        """Waits until the instance can serve, or raises LlamasupError.

        The error is an EngineError if another try might help.
        """

    async def watch(self, stall_timeout: float) -> str:
        """Waits until the instance has died, or is found to hang, and returns the reason.

        `stall_timeout` is the seconds of silence after which an instance normally counts as hung.
        """

    def on_output(self) -> None:
        """Notes that the instance has written a part of an answer, which shows that it does not hang."""

    def headers(self, *, is_streamed: bool) -> dict[str, str]:
        """Returns the HTTP headers that a request to the instance needs."""

    def diagnose(self, error: ModelError) -> Diagnosis: ...

    async def why_dead(self, seconds: float) -> str | None:
        """Waits up to `seconds` for the instance to die, and returns the cause. It returns None if it stays alive."""

    def why_broken(self, error: ModelError, request: Body) -> str | None:
        """Says why the instance can no longer serve, if `error` shows that it is broken. Otherwise it returns None."""

    async def count_prompt(self, demand: Demand) -> TokenCount | None: ...

    async def continuation_of(self, call: Call, sent: Sent) -> Continuation:
        """Returns how to ask for the rest of an answer, given the part that was already `sent`.

        It raises CannotContinue if the answer cannot be continued, or LlamasupError if the instance fails to respond.
        """

    async def check_can_be_put_aside(self, call: Call, sent: Sent) -> None:
        """Checks that a running answer could be continued. It raises the same errors as `continuation_of`."""

    async def read_progress(self) -> list[Progress]:
        """Returns the progress of each request that the instance is working on, in order of arrival."""

    async def busy_slots(self) -> int | None:
        """Returns how many requests the process is really working on, or None if that cannot be found out now."""

    async def within(self, seconds: float, work: Coroutine[Any, Any, None]) -> bool:
        """Runs `work`, and tells whether it ended within `seconds`. Time when the instance is frozen does not count."""

    async def read_props(self) -> Json | None: ...

    async def read_slots(self) -> list[Json]:
        """Returns the instance's slots, without any text of a request. It raises LlamasupError if reading fails."""

    async def read_metrics(self) -> bytes | None:
        """Returns the instance's metrics as Prometheus text, or None if reading them would wake it from sleep.

        It raises LlamasupError if they cannot be read.
        """

    def freeze(self) -> None: ...

    def thaw(self) -> None: ...

    async def wait_until_frozen(self) -> None: ...

    def mark_failed(self) -> None:
        """Marks the instance as failed, so that `stop` kills it without first asking it to exit.

        A program's `stop_command` still runs.
        """

    async def stop(self) -> None:
        """Ends the process at whatever stage it is, and returns once it is gone."""

    async def wait_until_gone(self) -> None:
        """Waits for the process to exit when the engine is shut down. It gives up after a few seconds."""

    def kill(self) -> None:
        """Ends the process without waiting. This is the last resort, for when `stop` has failed."""


class Engine(Protocol):
    """Starts the instances of one server, and describes the server's models while they are not loaded."""

    @property
    def models(self) -> ModelSet: ...

    @property
    def down(self) -> str | None:
        """Says why the engine cannot start any model. It is None while the engine is up."""

    @property
    def build(self) -> str:
        """Names the version of the program."""

    @property
    def build_warning(self) -> str | None: ...

    async def run(self, check_devices: Callable[[], Awaitable[str | None]], on_change: Callable[[], None]) -> None:
        """Keeps the engine ready until this call is cancelled, and then ends all of the engine's processes.

        It awaits `check_devices` before each start of the engine, which stays down as long as `check_devices` returns a
        reason. It calls `on_change` when the engine may have come up or gone down.
        """

    async def wait_until_ready(self) -> None:
        """Returns once the engine can start a model, or raises EngineError if the engine is down."""

    def restart(self) -> None:
        """Restarts the engine, and checks the devices again. Running instances are not stopped."""

    def rest(self, why: str | None) -> None:
        """Ends the engine's own processes, and keeps the engine down for the reason `why`.

        If `why` is None, the engine starts again instead. The engine must have no instances when it is told to rest.
        """

    async def wait_until_at_rest(self) -> None:
        """Returns once an engine that was told to `rest` has no process left."""

    async def look_at_files(self, names: Collection[str]) -> None:
        """Updates `models` if any file of the models in `names` has appeared, disappeared or changed."""

    async def start(self, model: str) -> Instance:
        """Returns a new instance of the current version of `model`. Its process may not have been spawned yet.

        It raises EngineError if the engine is down, or Refusal if the model is no longer available.
        """

    def context_length(self, model: ModelSpec) -> int | None:
        """Returns the context length of the model's last run. If it has not run, its settings give the length."""

    def listing(self, model: ModelSpec) -> Json:
        """Returns the engine's own fields for the model in a model list."""

    def props(self, model: ModelSpec | None) -> Json:
        """Returns the /props of a model that is not running, or of the whole server if `model` is None."""

    async def page(self, path: str) -> Reply:
        """Returns a file of the engine's own web UI. It raises EngineError if the file cannot be fetched."""
