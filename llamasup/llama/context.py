"""Works out how much context a preset gives, to all its slots together and to one request."""

from dataclasses import dataclass

from llamasup.errors import LlamasupError
from llamasup.llama.build import Build
from llamasup.llama.options import Values

AUTOMATIC_SLOTS = 4
DEFAULT_FIT_CONTEXT = 4096


@dataclass(frozen=True)
class Context:
    """Holds the sizes of a preset's context. A size that is not known is zero."""

    slots: int = AUTOMATIC_SLOTS
    is_shared: bool = True  # all slots draw on one cache, as they do unless `parallel` is set without `kv-unified`
    trained_tokens: int = 0
    slot_limit: int = 0  # kv-unified-per-slot
    cache_tokens: int = 0  # of all slots together, before any trimming
    least_cache_tokens: int = 0  # the smallest size that --fit may trim the cache to, or zero if it may not trim it

    @property
    def is_left_to_fit(self) -> bool:
        """Tells whether --fit chooses the size of the cache."""
        return self.least_cache_tokens > 0

    @property
    def parts(self) -> int:
        """Returns the number of equal parts that the cache is divided into."""
        return 1 if self.is_shared else self.slots

    @property
    def request_tokens(self) -> int:
        return self.request_tokens_with(self.cache_tokens)

    def request_tokens_with(self, cache_tokens: int) -> int:
        """Returns the context that one request would have with a cache of this size."""
        limits = [limit for limit in (self.trained_tokens, self.slot_limit) if limit]
        return min([cache_tokens // self.parts, *limits])


def is_fitted(options: Values, build: Build) -> bool:
    """Tells whether llama.cpp's --fit is on for these options."""
    return "fit" in build.options and options.get("fit", "on") not in ("off", "false", "0", "disabled")


def context_of(options: Values, trained_tokens: int, build: Build) -> Context:
    """Returns the context that these options give.

    It blocks the first time that --fit is to size a divided cache. Builds size that cache differently, so `build` must
    be probed.
    """
    parallel = _number(options, "parallel")
    slots = parallel or AUTOMATIC_SLOTS
    is_shared = not parallel or options.get("kv-unified") == "true"
    slot_limit = _number(options, "kv-unified-per-slot")
    cache_tokens = trained_tokens
    least_cache_tokens = 0
    if "ctx-size" in options:
        cache_tokens = _number(options, "ctx-size") or trained_tokens
    elif slot_limit:
        cache_tokens = slots * slot_limit
    elif is_fitted(options, build):
        contexts = slots if not is_shared and slots > 1 and _gives_each_slot_a_context(build) else 1
        cache_tokens = contexts * trained_tokens
        least_cache_tokens = contexts * (_number(options, "fit-ctx") or DEFAULT_FIT_CONTEXT)
    return Context(slots, is_shared, trained_tokens, slot_limit, cache_tokens, least_cache_tokens)


def _gives_each_slot_a_context(build: Build) -> bool:
    try:
        return build.fit_gives_each_slot_a_context
    except LlamasupError:
        return False


def _number(options: Values, name: str) -> int:
    text = options.get(name, "")
    return int(text) if text.isdecimal() else 0
