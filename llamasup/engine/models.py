"""Describes the models that an engine offers, and the memory that they need, in terms that suit any engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Protocol

from llamasup.config.endpoints import ModelKind
from llamasup.config.schema import Priority, RunServer
from llamasup.config.units import GIB
from llamasup.errors import Problem
from llamasup.policy.demand import Demand
from llamasup.policy.vram import Estimate
from llamasup.policy.waiting import Size
from llamasup.policy.warm import CacheKind, Ledger
from llamasup.protocol.call import Call
from llamasup.system.memory import Reading, Usage

SMALL_BYTES = 2 * GIB  # an embedding or reranking model of up to this size runs beside a CPU server's large one


class Placement(NamedTuple):
    """Says which of its server's devices a model uses. By default it uses all of them."""

    devices: tuple[str, ...] | None = None  # by name
    only: int | None = None  # an index into the devices, if the model is confined to one
    shares: tuple[float, ...] = ()  # the model's proportion on each device, if the split is fixed
    is_split_by_rows: bool = False  # if so, and it has several devices, the engine cannot move a part of it to RAM


class MemoryReader(Protocol):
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
    def parts(self) -> Mapping[str, "MemoryReader"]:
        """Holds a separate `MemoryReader` for each device. A device has the same key for every server of the host."""

    @property
    def ram_share(self) -> float:
        """Returns the fraction of a GPU's memory that is really system RAM, as on an APU."""

    @property
    def process_bytes(self) -> int:
        """Returns what the driver takes of these GPUs for each process that uses them, or zero if that is not known."""

    def part(self, placement: Placement) -> "MemoryReader":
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
    measured_as: str = ""  # replaces `fingerprint` as the key of its measured size, if that depends on less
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
    line: int | None = None  # where the `file` of its `ModelSet` defines it
    label: str = ""  # how a message about that line names the model, such as `[coder]`
    slots: int = 1  # the number of slots that the model's settings ask for
    lacks_a_file: bool = False  # whether it is unavailable because its weights or its program cannot be found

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
    find_memory: Callable[[], MemoryReader]  # blocks, and raises LlamasupError if the server must not run
    file: Path = Path()  # the file that defines the models
    noun: str = "model"  # what the admin calls one of these models
    has_one_model: bool = False  # whether its settings can name only one model, so that a new name replaces the old
    # This blocks. It returns the errors that the engine would meet at its start, although each model could be read.
    find_errors: Callable[[], list[Problem]] = list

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
