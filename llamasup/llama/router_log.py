"""Copies a router's output into our log, with each child's lines under its model's name.

A child that is still loading has seen no request, so its lines are logged whole. Once it serves requests, any line may
quote a prompt or an answer, and builds differ in which lines do. So from then on only known phrases are logged, without
the rest of their line.
"""

import asyncio
import logging
import re
import time
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field

log = logging.getLogger("llamasup.llama")

_CHILD = re.compile(r"\[\s*(\d+)\] ?(.*)")
# llama.cpp writes a line's time, level and text one after the other, and an abort's text can come in between.
_LEVEL = re.compile(r"(?:[\d.]{8,} (?:([IWED]) )?)?\s*(.*)")
# A child writes a dozen of these for each request.
_ROUTINE = re.compile(
    r"\[\s*(?P<port>\d+)\] (?:[\d.]{8,} I (?:slot|srv) |\s*(?:prompt eval|eval|total) time|(?P<empty>$)"
    r"|[\d.]{8,} W slot [^|]*\| task \d+ \| (?:need to evaluate at least 1 token|n_past was set to))"
)
_SPAWN = re.compile(r"spawning server instance with name=(.*) on port (\d+)")
_EXIT = re.compile(r"instance name=(.*) exited with status")
_NOISE = re.compile(r"cmd_(child|router)_to_|api_keys:|log_server_r|all slots are idle|^srv\s+load:   |^\.*$")
_LOOKS_FATAL = re.compile(r"\berror\b|failed|GGML_ASSERT|out of memory|terminate called|what\(\)", re.IGNORECASE)
# llama.cpp prints these at every start with any settings, or whenever a client (or our own /slots call) stops waiting.
_BOILERPLATE = re.compile(
    r"router mode is experimental|not recommended to use this mode|security: router mode enabled - "
    r"|warming up the model|no implementations specified|verbosity = \d|environment variable is set, but"
    r"|n_ctx_seq .* < n_ctx_train|no usable GPU found|compiled without GPU|consult docs/build|log_info:|for bugs during"
    r"|stopping wait for next result|ref: https://github.com/ggml-org|cancel task"
    r"|need to evaluate at least 1 token|n_past was set to|prompt_save:|purging slot|failed to find a memory slot"
    r"|failed to find free space in the KV cache|restored context checkpoint|erased invalidated context checkpoint"
)
_GPU_TROUBLE = (
    r"(?:CUDA|ROCm) error(?:: (?:out of memory|an illegal memory access|unspecified launch failure|unknown error))?"
    r"|Error(?:DeviceLost|OutOf(?:Device|Host)Memory)|Compute error|Invalid input batch|std::bad_alloc"
)
# These phrases are safe to log, since only numbers vary in them.
_KNOWN = re.compile(
    rf"(?P<fatal>{_GPU_TROUBLE})"
    r"|Context size has been exceeded"
    r"|request \(\d+ tokens\) exceeds the available context size \(\d+ tokens\)"
    r"|input \(\d+ tokens\) is (?:too large to process|larger than the max context size)"
    r"|slot context shift, n_keep = \d+, n_left = \d+, n_discard = \d+"
    r"|forcing full prompt re-processing due to lack of cache data"
    r"|making room for prompt cache entry"
    r"|cache (?:size|token) limit (?:\([\d, est:]+\) )?reached, removing oldest entry"
    r"|prompt state size [\d.]+ MiB exceeds cache size limit [\d.]+ MiB"
    r"|failed to (?:restore state|allocate memory for prompt cache state|load prompt from cache)"
    r"|(?:entering|exiting) sleeping state"
    r"|(?:prompt eval|eval|total) time = +[\d.]+ ms / +\d+ tokens"
    r"|got exception|Failed to parse input|error parsing grammar"
)
# A process prints these as it aborts. A quoted prompt could look the same, so they are reported only if it then dies.
_ABORT = re.compile(
    r"\S*(?:ggml|llama|server|common|mtmd)[\w./-]*\.(?:c|cpp|cu|h):\d+(?:: (?:GGML_ASSERT\(.*\) failed|fatal error))?"
    r"|terminate called after throwing an instance of '[\w:]+'"
)
# A warning often comes just before an abort, whose line then cannot be told from the rest of that warning.
_ABORT_WITHHELD = "it seems to have aborted (text withheld)"
_PORT_TAKEN = "couldn't bind HTTP server socket"
_SOURCE = re.compile(r"(?:srv|slot|cmn|que|res) +[\w()]+(?=:)")
_LEVELS = {"E": logging.ERROR, "W": logging.WARNING, "D": logging.DEBUG}
_KEPT_ERRORS = 3
_FATAL_WITHIN_SECONDS = 30  # an abort may first run a debugger, or dump a large core
_KEPT_CHARACTERS = 300


@dataclass
class _Stream:
    """Holds what is known of the output of one process: the router, or one of its children."""

    name: str
    errors: list[str] = field(default_factory=list)  # the first errors name the cause, and later ones follow from it
    last_lines: deque[str] = field(default_factory=lambda: deque(maxlen=2))
    last_error_at: float = 0
    has_ended: asyncio.Event = field(default_factory=asyncio.Event)  # whether all of a child's output has arrived
    is_serving: bool = False
    is_in_example: bool = False  # whether it is printing the sample conversation of a chat template
    is_in_quotation: bool = False  # whether a line without a log level may continue a message that quotes a request

    def forget_survived_errors(self) -> None:
        """Forgets a serving child's errors if the last one is older than `_FATAL_WITHIN_SECONDS`.

        The child has survived those errors, so they must not be reported as the cause if it dies later.
        """
        if self.is_serving and time.monotonic() - self.last_error_at > _FATAL_WITHIN_SECONDS:
            self.errors.clear()

    def remember_error(self, text: str) -> None:
        self.forget_survived_errors()
        self.last_error_at = time.monotonic()
        if len(self.errors) < _KEPT_ERRORS and text not in self.errors:
            self.errors.append(text[:_KEPT_CHARACTERS])


class RouterLog:
    def __init__(self, server: str) -> None:
        self._server = server
        self._router = _Stream(server)
        self._unknown_child = _Stream(f"{server}/?", is_serving=True)
        self._by_model: defaultdict[str, _Stream] = defaultdict(lambda: _Stream(server))
        self._by_port: dict[str, _Stream] = {}
        self._models_by_id: dict[str, str] = {}

    def on_line(self, line: str) -> None:
        routine = _ROUTINE.match(line)
        if routine and not log.isEnabledFor(logging.DEBUG):
            if routine["empty"] is None:  # an empty line may be a part of a quotation
                self._by_port.get(routine["port"], self._unknown_child).is_in_quotation = False
            return
        child = _CHILD.fullmatch(line)
        stream = self._by_port.get(child[1], self._unknown_child) if child else self._router
        parts = _LEVEL.fullmatch(child[2] if child else line)
        if not parts or _NOISE.search(parts[2]):
            return
        letter, text = parts.groups()
        if stream.is_serving:
            _log_known_phrase(stream, letter, text)
            return
        if stream is self._router:
            self._follow_children(text)
        _log_whole_line(stream, letter, text, is_router=stream is self._router)

    def on_spawn(self, model: str, router_id: str | None = None) -> None:
        """Starts a fresh record of the output of a model's new child.

        `router_id` is the router's name for the model, which may differ from `model`. The router's log lines use that
        name.
        """
        self._models_by_id[router_id or model] = model
        self._by_model[model] = _Stream(f"{self._server}/{model}")

    def on_loaded(self, model: str) -> None:
        """Notes that a model's child now serves requests, so that only known phrases of its output are logged."""
        stream = self._by_model[model]
        stream.is_serving = True
        stream.errors.clear()
        stream.last_lines.clear()

    async def wait_for_the_end(self, model: str, seconds: float) -> None:
        """Waits until the router has passed on all that a dead child wrote, but for at most `seconds`.

        The limit is needed because an older router does not always notice that a child has died.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._by_model[model].has_ended.wait()

    def last_words(self, model: str | None = None) -> str:
        """Returns the first errors that the model's child logged, or else its last lines.

        Without `model`, it returns those of the router.
        """
        stream = self._by_model[model] if model else self._router
        return " | ".join(stream.errors or stream.last_lines) or "it left no message"

    def errors(self, model: str) -> str:
        """Returns the first few errors that a model's child has logged, joined into one line.

        The errors of a serving child are forgotten once it has run for `_FATAL_WITHIN_SECONDS` without a new one.
        """
        stream = self._by_model[model]
        stream.forget_survived_errors()
        return " | ".join(stream.errors)

    def found_its_port_taken(self, model: str) -> bool:
        """Tells whether the model's child could not listen on its port.

        A port is chosen a moment before its process binds it, and any other program may take it in between.
        """
        return _PORT_TAKEN in self.last_words(model)

    def _follow_children(self, text: str) -> None:
        """Notes the start or the end of a child, if this line of the router's reports one."""
        if spawned := _SPAWN.search(text):
            self._on_spawn_line(*spawned.groups())
        elif exited := _EXIT.search(text):
            self._by_model[self._model_called(exited[1])].has_ended.set()

    def _model_called(self, router_id: str) -> str:
        return self._models_by_id.get(router_id, router_id)

    def _on_spawn_line(self, router_id: str, port: str) -> None:
        """Notes a new child's port, with which the router marks each of that child's lines."""
        model = self._model_called(router_id)
        stream = self._by_model[model]
        stream.name = f"{self._server}/{model}"
        stream.has_ended.clear()  # the end of the model's previous child may have been read after `on_spawn`
        self._by_port = {other: each for other, each in self._by_port.items() if each.name != stream.name}
        self._by_port[port] = stream


def _log_whole_line(stream: _Stream, letter: str | None, text: str, *, is_router: bool) -> None:
    """Logs the whole of a line from a process that has seen no request. `letter` is llama.cpp's log level."""
    looks_fatal = _ABORT.match(text) or (not letter and _LOOKS_FATAL.search(text))
    is_error = letter == "E" or bool(looks_fatal)
    if is_error:
        stream.remember_error(text)
    stream.last_lines.append(text[:_KEPT_CHARACTERS])
    is_example = "example_format: '" in text or (stream.is_in_example and not letter)
    stream.is_in_example = is_example and not text.endswith("'")
    # The router's routine messages repeat what we log ourselves.
    is_routine = not is_error and (is_router or text.startswith(("slot ", "srv ")))
    if is_example or _BOILERPLATE.search(text):
        level = logging.DEBUG
    else:
        level = _LEVELS.get(letter or "", logging.DEBUG if is_routine else logging.INFO)
    log.log(level, "[%s] %s", stream.name, text)


def _log_known_phrase(stream: _Stream, letter: str | None, text: str) -> None:
    """Logs only the known phrase in a line, if any, since the rest may quote a prompt or an answer.

    For a warning or an error with no known phrase, it logs only where the line comes from. It also remembers fatal
    errors in `stream`.
    """
    abort = _ABORT.match(text)
    if abort and not letter:
        stream.remember_error(_ABORT_WITHHELD if stream.is_in_quotation else abort[0])
        return
    known = _KNOWN.search(text)
    is_routine = letter in ("I", "D") or bool(_BOILERPLATE.search(text))
    fatal_phrase = known["fatal"] if known else None
    if letter:
        stream.is_in_quotation = not fatal_phrase and (letter == "D" or not is_routine)
    if fatal_phrase and not stream.is_in_quotation:
        stream.remember_error(fatal_phrase)
    elif abort:  # it follows a level, so it may also be that line's own text
        stream.remember_error(_ABORT_WITHHELD)
    level = logging.DEBUG if is_routine else _LEVELS.get(letter or "", logging.INFO)
    if known and (letter or not stream.is_in_quotation):
        rest = "" if text.rstrip(".").endswith(known[0]) else " (text withheld)"
        log.log(level, "[%s] %s%s", stream.name, known[0], rest)
    elif letter and not is_routine:
        source = _SOURCE.match(text)
        log.log(level, "[%s] %s (text withheld)", stream.name, source[0] if source else "a message")
