"""Reads the size of llama.cpp's prompt cache in RAM, and keeps idle slots out of that cache if it would lose them."""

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
    """Returns the options to add to a model whose slots share a cache, so that its idle slots are not lost.

    Whenever a request starts, llama.cpp moves the contents of the idle slots to its RAM cache. That includes
    conversations that we have not yet had time to save. Such a conversation is lost if `cache-ram` is small. It is also
    lost with `swa-full`, since only the last sliding window is copied to RAM.

    In those two cases the result turns `cache-idle-slots` off, unless the preset sets that option or the build lacks
    it. Otherwise the result is empty.
    """
    would_lose_them = 0 < ram_cache_bytes(options) < _DEFAULT_MIB * MIB or options.get("swa-full") == "true"
    is_ours_to_set = IDLE_SLOTS_OPTION in build.options and IDLE_SLOTS_OPTION not in options
    return {IDLE_SLOTS_OPTION: "false"} if would_lose_them and is_ours_to_set else {}
