"""Works out how much context a preset gives, to all its slots together and to one request."""

from dataclasses import dataclass
from math import inf, isclose
from pathlib import Path

from llamasup.errors import LlamasupError
from llamasup.llama.build import Build
from llamasup.llama.gguf_header import Header, read_header
from llamasup.llama.options import Values

AUTOMATIC_SLOTS = 4
DEFAULT_FIT_CONTEXT = 4096


@dataclass(frozen=True)
class Context:
    """Holds the sizes of a preset's context. A size that is not known is zero."""

    slots: int = AUTOMATIC_SLOTS
    is_shared: bool = True  # all slots draw on one cache, as they do unless `parallel` is set without `kv-unified`
    trained_tokens: int = 0  # as `override-kv` and YaRN change it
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
    """Tells whether llama.cpp's --fit takes effect with these options. It never does with `split-mode = tensor`."""
    is_on = "fit" in build.options and options.get("fit", "on") not in ("off", "false", "0", "disabled")
    return is_on and options.get("split-mode") != "tensor"


def header_of(options: Values) -> Header:
    """Returns the header of a preset's model, with the preset's `override-kv` applied. It blocks."""
    return read_header(Path(options["model"])).overridden(options.get("override-kv", ""))


def context_of(options: Values, header: Header, build: Build) -> Context:
    """Returns the context that these options give a model with this header.

    Builds differ in two cases: when the preset uses YaRN, and when --fit sizes a cache that is divided among the slots.
    The first time that each case occurs, `build` is probed, and this function blocks.
    """
    parallel = _number(options, "parallel")
    slots = parallel or AUTOMATIC_SLOTS
    is_shared = not parallel or options.get("kv-unified") == "true"
    slot_limit = _number(options, "kv-unified-per-slot")
    trained_tokens = _tokens_with_yarn(options, header, build) or header.context_length
    cache_tokens = header.context_length  # without --fit, YaRN does not change the size of the cache
    least_cache_tokens = 0
    if _number(options, "ctx-size"):
        cache_tokens = _number(options, "ctx-size")
    elif slot_limit and "ctx-size" not in options:
        cache_tokens = slots * slot_limit
    elif is_fitted(options, build):
        contexts = slots if not is_shared and slots > 1 and _gives_each_slot_a_context(build) else 1
        cache_tokens = contexts * trained_tokens
        if "ctx-size" not in options:  # `c = 0` asks for the whole context, and forbids a trim
            least_cache_tokens = contexts * (_number(options, "fit-ctx") or DEFAULT_FIT_CONTEXT)
    return Context(slots, is_shared, trained_tokens, slot_limit, cache_tokens, least_cache_tokens)


def _tokens_with_yarn(options: Values, header: Header, build: Build) -> int:
    """Returns the trained context after the preset's YaRN factor has stretched it.

    The result is zero if the preset does not stretch the context, or if the build does not support that.
    """
    factor = _rope_factor(options)
    is_yarn = options.get("rope-scaling", header.values.get("rope.scaling.type")) == "yarn"
    own_factor = header.number("rope.scaling.factor") or 1
    # The trained context of a model that brings its own factor already includes that factor.
    is_stretched = is_yarn and 0 < factor < inf and not isclose(factor, own_factor, rel_tol=1e-6)
    if not is_stretched or not _yarn_stretches_the_context(build):
        return 0
    original_tokens = _number(options, "yarn-orig-ctx") or header.number("rope.scaling.original_context_length")
    return int(factor * (original_tokens or header.context_length))


def _rope_factor(options: Values) -> float:
    """Returns the factor by which the options scale RoPE, or zero if they give none."""
    try:
        return float(options["rope-scale"]) if "rope-scale" in options else 1 / float(options["rope-freq-scale"])
    except (KeyError, ValueError, ZeroDivisionError):
        return 0


def _yarn_stretches_the_context(build: Build) -> bool:
    try:
        return build.yarn_stretches_the_context
    except LlamasupError:
        return False


def _gives_each_slot_a_context(build: Build) -> bool:
    try:
        return build.fit_gives_each_slot_a_context
    except LlamasupError:
        return False


def _number(options: Values, name: str) -> int:
    text = options.get(name, "")
    return int(text) if text.isdecimal() else 0
