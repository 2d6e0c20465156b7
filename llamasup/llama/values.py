"""Normalizes the value that a user typed for an option into the form that llama.cpp expects."""

import re
from pathlib import Path

from llamasup.config.locations import beside
from llamasup.llama.options import Option

_TRUE = {"true", "on", "yes", "enabled", "1"}
_FALSE = {"false", "off", "no", "disabled", "0"}
_PROSE_HINTS = {"MESSAGE", "PROMPT", "GRAMMAR"}
_QUOTED = re.compile(r"""(?:"([^"]*)"|'([^']*)'|\u201c(.*)\u201d|\u2018(.*)\u2019)""")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_WINDOWS_PATH = re.compile(r"[A-Za-z]:[\\/]")
_LISTS_OF_FILES = {"lora", "lora-scaled", "control-vector", "control-vector-scaled", "shard"}
_NOT_PATHS = {"hf-file", "hf-file-v", "tts-lang"}  # these take no local path, although their placeholders suggest one


def read_value(option: Option, text: str, *, negated: bool, folder: Path) -> str:
    """Returns a value in the form that llama.cpp reads.

    `negated` says that the key was a flag's negative spelling, so the value is inverted. A relative path is resolved
    against `folder`. If llama.cpp would misread the value, it raises a ValueError whose message says how to fix it.
    """
    if option.takes_two_values:
        raise ValueError("takes two values, which a preset cannot hold")
    quoted = _QUOTED.fullmatch(text)
    if quoted and option.hint not in _PROSE_HINTS:
        text = quoted[quoted.lastindex or 0]
    if option.is_flag:
        return "true" if _truth(text) != negated else "false"
    if option.hint.startswith("[on|off"):
        return _switch(text)
    if is_path(option):
        return ",".join(_path(part.strip(), folder) for part in _parts(option, text))
    if option.hint == "N" and not _NUMBER.fullmatch(text) and not text.isalpha():
        # llama.cpp stops at the first odd character, so 8k would be 8 and 0,7 would be 0.
        raise ValueError(f"'{text}' is not a plain number; write it like 8192 or 0.7")
    return text


def is_path(option: Option) -> bool:
    return bool(re.match(r"FNAME|PATH|\w*FILE", option.hint)) and option.name not in _NOT_PATHS


def paths_in(option: Option, value: str) -> list[Path]:
    """Returns the files that an option's value names, without the scale that may follow each."""
    scaled = "SCALE" in option.hint
    return [Path(part.rpartition(":")[0] if scaled else part) for part in _parts(option, value)]


def _parts(option: Option, text: str) -> list[str]:
    return text.split(",") if option.name in _LISTS_OF_FILES else [text]


def _truth(text: str) -> bool:
    if text and text.lower() not in _TRUE | _FALSE:
        raise ValueError(f"'{text}' is neither true nor false")
    return text.lower() not in _FALSE


def _switch(text: str) -> str:
    return {"yes": "on", "no": "off"}.get(text.lower(), text.lower())


def _path(text: str, folder: Path) -> str:
    if not text:
        raise ValueError("needs a path")
    path = text if _WINDOWS_PATH.match(text) else str(beside(folder, text))
    if re.search(r"[;#]", path):
        raise ValueError(f"llama.cpp cannot read a path with ';' or '#' from a preset; rename or link {path}")
    return path
