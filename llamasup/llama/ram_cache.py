"""Knows when llama.cpp's cache of prompts in RAM can be counted on, and keeps slots out of it when it cannot."""

from math import inf

from llamasup.config.units import MIB
from llamasup.llama.build import Build
from llamasup.llama.options import Values

IDLE_SLOTS_OPTION = "cache-idle-slots"
_DEFAULT_MIB = 8192


def ram_cache_bytes(options: Values) -> float:
    mebibytes = options.get("cache-ram", str(_DEFAULT_MIB))
    return int(mebibytes) * MIB if mebibytes.isdigit() else inf  # -1 means no limit


def options_that_keep_idle_slots(options: Values, build: Build) -> Values:
    """Returns what to add to the options of a model whose slots share a cache.

    Each request that starts moves the idle slots to RAM, even one whose turn ended too recently to be saved. That
    loses the conversation if RAM has been made small, or with `swa-full`, of which RAM gets only the last window.
    """
    would_lose_them = 0 < ram_cache_bytes(options) < _DEFAULT_MIB * MIB or options.get("swa-full") == "true"
    is_ours_to_set = IDLE_SLOTS_OPTION in build.options and IDLE_SLOTS_OPTION not in options
    return {IDLE_SLOTS_OPTION: "false"} if would_lose_them and is_ours_to_set else {}
