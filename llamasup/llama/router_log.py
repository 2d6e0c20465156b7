"""Sorts a router's output into our log, each child's lines under its model's name."""

import logging
import re
from collections import defaultdict, deque

log = logging.getLogger("llamasup.llama")

_CHILD = re.compile(r"\[\s*(\d+)\] ?(.*)")
_LEVEL = re.compile(r"(?:[\d.]{8,} ([IWED]) )?\s*(.*)")
_SPAWN = re.compile(r"spawning server instance with name=(.*) on port (\d+)")
_NOISE = re.compile(r"cmd_(child|router)_to_|api_keys:|log_server_r|all slots are idle|^srv\s+load:   |^\.*$")
# These may quote a prompt or an answer.
_QUOTES_TEXT = re.compile(
    r"(got exception|Failed to parse input|Unparsed[^:]*|error parsing grammar|(?:old|new)(?=: \.\.\.)).*"
)
_LOOKS_FATAL = re.compile(r"\berror\b|failed|GGML_ASSERT|out of memory|terminate called|what\(\)", re.IGNORECASE)
# Said at every start, whatever the settings. The chat template's example runs over several lines.
_BOILERPLATE = re.compile(
    r"router mode is experimental|not recommended to use this mode|warming up the model|no implementations specified"
    r"|n_ctx_seq .* < n_ctx_train|no usable GPU found|compiled without GPU|consult docs/build|log_info:|for bugs during"
)
_LEVELS = {"E": logging.ERROR, "W": logging.WARNING, "D": logging.DEBUG}
_KEPT_ERRORS = 3


class RouterLog:
    def __init__(self, server: str) -> None:
        self._server = server
        self._models_by_port: dict[str, str] = {}
        self._in_example: set[str | None] = set()
        self._errors: defaultdict[str | None, list[str]] = defaultdict(list)
        self._last_lines: defaultdict[str | None, deque[str]] = defaultdict(lambda: deque(maxlen=2))

    def on_line(self, line: str) -> None:
        model = None
        if child := _CHILD.fullmatch(line):
            model, line = self._models_by_port.get(child[1], "?"), child[2]
        parts = _LEVEL.fullmatch(line)
        if not parts or _NOISE.search(parts[2]):
            return
        letter, text = parts[1], _QUOTES_TEXT.sub(r"\1 (text withheld)", parts[2])
        if not model and (spawn := _SPAWN.search(text)):
            self._models_by_port = {port: name for port, name in self._models_by_port.items() if name != spawn[1]}
            self._models_by_port[spawn[2]] = spawn[1]
        is_error = letter == "E" or (not letter and bool(_LOOKS_FATAL.search(text)))
        if is_error and len(self._errors[model]) < _KEPT_ERRORS:  # the first name the cause, the rest its echoes
            self._errors[model].append(text[:300])
        self._last_lines[model].append(text[:300])
        # Each request makes several lines about its slot, and the router's own chatter repeats what we log.
        is_routine = not model or text.startswith(("slot ", "srv ", "prompt eval time", "eval time", "total time"))
        level = _LEVELS.get(letter, logging.DEBUG if is_routine and not is_error else logging.INFO)
        if "example_format: '" in text or (model in self._in_example and not letter) or _BOILERPLATE.search(text):
            level = logging.DEBUG
        if text.endswith("'") or letter:
            self._in_example.discard(model)
        if "example_format: '" in text and not text.endswith("'"):
            self._in_example.add(model)
        log.log(level, "[%s] %s", f"{self._server}/{model}" if model else self._server, text)

    def forget(self, model: str) -> None:
        self._errors.pop(model, None)
        self._last_lines.pop(model, None)

    def last_words(self, model: str | None = None) -> str:
        """llama.cpp's own reason for a failure of this model, or of the router."""
        return " | ".join(self._errors[model] or self._last_lines[model]) or "it left no message"

    def errors(self, model: str) -> str:
        return " | ".join(self._errors[model])
