"""Sorts a router's output into our log, each child's lines under its model's name."""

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
# These may quote a prompt or an answer.
_QUOTES_TEXT = re.compile(
    r"(got exception|Failed to parse input|Unparsed[^:]*|error parsing grammar|(?:old|new)(?=: \.\.\.)).*"
)
# Once a child serves, a line with no level may be the rest of such a quotation, unless it starts like one of these.
_OWN_VOICE = re.compile(
    r"srv +\w+:|slot +\w+:|(ggml|llama)_\w+:|\S+\.(c|cpp|cu|h):\d+:"
    r"|terminate called|what\(\):|(CUDA|ROCm) error|radv|amdgpu"
)
_LOOKS_FATAL = re.compile(r"\berror\b|failed|GGML_ASSERT|out of memory|terminate called|what\(\)", re.IGNORECASE)
# Said at every start whatever the settings, or whenever a client (or our look at /slots) stops waiting.
_BOILERPLATE = re.compile(
    r"router mode is experimental|not recommended to use this mode|warming up the model|no implementations specified"
    r"|n_ctx_seq .* < n_ctx_train|no usable GPU found|compiled without GPU|consult docs/build|log_info:|for bugs during"
    r"|stopping wait for next result|ref: https://github.com/ggml-org|cancel task"
    r"|need to evaluate at least 1 token|n_past was set to|prompt_save:"
)
_LEVELS = {"E": logging.ERROR, "W": logging.WARNING, "D": logging.DEBUG}
_KEPT_ERRORS = 3


@dataclass
class _Speaker:
    """The router, or one of its children."""

    errors: list[str] = field(default_factory=list)  # the first name the cause, the rest are its echoes
    last_lines: deque[str] = field(default_factory=lambda: deque(maxlen=2))
    is_serving: bool = False
    is_in_example: bool = False


class RouterLog:
    def __init__(self, server: str) -> None:
        self._server = server
        self._models_by_port: dict[str, str] = {}
        self._speakers: defaultdict[str | None, _Speaker] = defaultdict(_Speaker)

    def on_line(self, line: str) -> None:
        if _ROUTINE.match(line) and not log.isEnabledFor(logging.DEBUG):
            return
        model = None
        if child := _CHILD.fullmatch(line):
            model, line = self._models_by_port.get(child[1], "?"), child[2]
        parts, speaker = _LEVEL.fullmatch(line), self._speakers[model]
        if not parts or _NOISE.search(parts[2]):
            return
        letter, text = parts[1], _QUOTES_TEXT.sub(r"\1 (text withheld)", parts[2])
        if speaker.is_serving and not letter and not _OWN_VOICE.match(text):
            return
        if not model and (spawn := _SPAWN.search(text)):
            self._models_by_port = {port: name for port, name in self._models_by_port.items() if name != spawn[1]}
            self._models_by_port[spawn[2]] = spawn[1]
        is_error = letter == "E" or (not letter and bool(_LOOKS_FATAL.search(text)))
        if is_error and len(speaker.errors) < _KEPT_ERRORS:
            speaker.errors.append(text[:300])
        speaker.last_lines.append(text[:300])
        is_example = "example_format: '" in text or (speaker.is_in_example and not letter)
        speaker.is_in_example = is_example and not text.endswith("'")
        # Each request makes several lines about its slot, and the router's own chatter repeats what we log.
        is_routine = not model or text.startswith(("slot ", "srv ", "prompt eval time", "eval time", "total time"))
        level = _LEVELS.get(letter, logging.DEBUG if is_routine and not is_error else logging.INFO)
        name = f"{self._server}/{model}" if model else self._server
        log.log(logging.DEBUG if is_example or _BOILERPLATE.search(text) else level, "[%s] %s", name, text)

    def on_spawn(self, model: str) -> None:
        self._speakers[model] = _Speaker()

    def on_loaded(self, model: str) -> None:
        self._speakers[model] = _Speaker(is_serving=True)

    def last_words(self, model: str | None = None) -> str:
        """llama.cpp's own reason for a failure of this model, or of the router."""
        speaker = self._speakers[model]
        return " | ".join(speaker.errors or speaker.last_lines) or "it left no message"

    def errors(self, model: str) -> str:
        return " | ".join(self._speakers[model].errors)
