"""Sorts a router's output into our log, each child's lines under its model's name.

Until a child serves it has seen no request, and all that it says is passed on. From then on any line may quote a prompt
or an answer, and each build finds new ways to. So only known phrases pass, and never the rest of their line.
"""

import logging
import re
from collections import defaultdict, deque
from dataclasses import dataclass, field

log = logging.getLogger("llamasup.llama")

_CHILD = re.compile(r"\[\s*(\d+)\] ?(.*)")
_LEVEL = re.compile(r"(?:[\d.]{8,} ([IWED]) )?\s*(.*)")
_ROUTINE = re.compile(r"\[\s*\d+\] (?:[\d.]{8,} I (?:slot|srv) |\s*(?:prompt eval|eval|total) time|$)")
_SPAWN = re.compile(r"spawning server instance with name=(.*) on port (\d+)")
_NOISE = re.compile(r"cmd_(child|router)_to_|api_keys:|log_server_r|all slots are idle|^srv\s+load:   |^\.*$")
_LOOKS_FATAL = re.compile(r"\berror\b|failed|GGML_ASSERT|out of memory|terminate called|what\(\)", re.IGNORECASE)
# Said at every start whatever the settings, or whenever a client (or our look at /slots) stops waiting.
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
# None of these has room for more than a number.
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
# What a process writes as it aborts. A quoted text could look the same, so this is told only if the process then dies.
_ABORT = re.compile(
    r"\S*(?:ggml|llama|server|common|mtmd)[\w./-]*\.(?:c|cpp|cu|h):\d+(?:: (?:GGML_ASSERT\(.*\) failed|fatal error))?"
    r"|terminate called after throwing an instance of '[\w:]+'"
)
_SOURCE = re.compile(r"(?:srv|slot|cmn|que|res) +[\w()]+(?=:)")
_LEVELS = {"E": logging.ERROR, "W": logging.WARNING, "D": logging.DEBUG}
_KEPT_ERRORS = 3
_KEPT_CHARACTERS = 300


@dataclass
class _Speaker:
    """The router, or one of its children."""

    name: str
    errors: list[str] = field(default_factory=list)  # the first name the cause, the rest are its echoes
    last_lines: deque[str] = field(default_factory=lambda: deque(maxlen=2))
    is_serving: bool = False
    is_in_example: bool = False
    is_in_quotation: bool = False

    def remember_error(self, text: str) -> None:
        if len(self.errors) < _KEPT_ERRORS:
            self.errors.append(text[:_KEPT_CHARACTERS])


class RouterLog:
    def __init__(self, server: str) -> None:
        self._server = server
        self._router = _Speaker(server)
        self._stranger = _Speaker(f"{server}/?", is_serving=True)
        self._by_model: defaultdict[str, _Speaker] = defaultdict(lambda: _Speaker(server))
        self._by_port: dict[str, _Speaker] = {}
        self._models_by_id: dict[str, str] = {}

    def on_line(self, line: str) -> None:
        speaker = self._router
        if child := _CHILD.fullmatch(line):
            speaker = self._by_port.get(child[1], self._stranger)
        if _ROUTINE.match(line) and not log.isEnabledFor(logging.DEBUG):
            speaker.is_in_quotation &= line.rstrip().endswith("]")  # an empty line may be a part of one
            return
        parts = _LEVEL.fullmatch(child[2] if child else line)
        if not parts or _NOISE.search(parts[2]):
            return
        letter, text = parts.groups()
        if speaker.is_serving:
            _pass_known(speaker, letter, text)
            return
        if speaker is self._router and (spawn := _SPAWN.search(text)):
            self._on_spawn_line(*spawn.groups())
        _pass_whole(speaker, letter, text, is_router=speaker is self._router)

    def on_spawn(self, model: str, router_id: str | None = None) -> None:
        """`router_id` is the name that the router and the child know the model by, if that differs."""
        self._models_by_id[router_id or model] = model
        self._by_model[model] = _Speaker(f"{self._server}/{model}")

    def on_loaded(self, model: str) -> None:
        speaker = self._by_model[model]
        speaker.is_serving = True
        speaker.errors.clear()
        speaker.last_lines.clear()

    def last_words(self, model: str | None = None) -> str:
        """Returns llama.cpp's own reason for a failure of this model, or of the router."""
        speaker = self._by_model[model] if model else self._router
        return " | ".join(speaker.errors or speaker.last_lines) or "it left no message"

    def errors(self, model: str) -> str:
        return " | ".join(self._by_model[model].errors)

    def _on_spawn_line(self, router_id: str, port: str) -> None:
        model = self._models_by_id.get(router_id, router_id)
        speaker = self._by_model[model]
        speaker.name = f"{self._server}/{model}"
        self._by_port = {other: each for other, each in self._by_port.items() if each.name != speaker.name}
        self._by_port[port] = speaker


def _pass_whole(speaker: _Speaker, letter: str | None, text: str, *, is_router: bool) -> None:
    is_error = letter == "E" or (not letter and bool(_LOOKS_FATAL.search(text)))
    if is_error:
        speaker.remember_error(text)
    speaker.last_lines.append(text[:_KEPT_CHARACTERS])
    is_example = "example_format: '" in text or (speaker.is_in_example and not letter)
    speaker.is_in_example = is_example and not text.endswith("'")
    # The router's own chatter repeats what we log.
    is_routine = not is_error and (is_router or text.startswith(("slot ", "srv ")))
    if is_example or _BOILERPLATE.search(text):
        level = logging.DEBUG
    else:
        level = _LEVELS.get(letter or "", logging.DEBUG if is_routine else logging.INFO)
    log.log(level, "[%s] %s", speaker.name, text)


def _pass_known(speaker: _Speaker, letter: str | None, text: str) -> None:
    known = _KNOWN.search(text)
    is_routine = letter in ("I", "D") or bool(_BOILERPLATE.search(text))
    if letter:
        speaker.is_in_quotation = not (known and known["fatal"]) and (letter == "D" or not is_routine)
    elif not speaker.is_in_quotation and (abort := _ABORT.match(text)):
        speaker.remember_error(abort[0])
        return
    if known and known["fatal"] and not speaker.is_in_quotation:
        speaker.remember_error(known[0])
    level = logging.DEBUG if is_routine else _LEVELS.get(letter or "", logging.INFO)
    if known and (letter or not speaker.is_in_quotation):
        rest = "" if text.rstrip(".").endswith(known[0]) else " (text withheld)"
        log.log(level, "[%s] %s%s", speaker.name, known[0], rest)
    elif letter and not is_routine:
        source = _SOURCE.match(text)
        log.log(level, "[%s] %s (text withheld)", speaker.name, source[0] if source else "a message")
