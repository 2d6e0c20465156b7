"""Defines what the supervisor needs from a program that serves models. llama/ and programs/ each implement it.

An `Engine` offers a `ModelSet`, and starts an `Instance` of one of its models when asked. An engine makes no decisions:
the supervisor decides when a model loads, who may use it and whether it fits.
"""

from collections.abc import Awaitable, Callable, Collection, Coroutine
from typing import Any, NamedTuple, Protocol

from llamasup.engine.models import (
    ModelSet,
    ModelSpec,
    TokenCount,
)
from llamasup.engine.slots import SlotFiles
from llamasup.errors import LlamasupError
from llamasup.policy.blame import Diagnosis
from llamasup.policy.demand import Demand
from llamasup.policy.shared_cache import CacheSize
from llamasup.policy.stopwatch import Stopwatch
from llamasup.protocol.answers.shape import Carried, Sent
from llamasup.protocol.body import Body
from llamasup.protocol.call import Call, Reply
from llamasup.protocol.json import Json
from llamasup.protocol.model_errors import ModelError


class EngineError(LlamasupError):
    """Reports that the engine as a whole is down, stuck or misbehaving. No model is to blame for this error."""


class AnswerProgress(NamedTuple):
    prompt_read: int | None  # tokens of the prompt processed so far, including cached ones
    tokens: int  # written so far


class Continuation(NamedTuple):
    """Says how to ask for the rest of an answer."""

    fields: Json  # to set in the request
    carried: Carried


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

    async def read_progress(self) -> list[AnswerProgress]:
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
