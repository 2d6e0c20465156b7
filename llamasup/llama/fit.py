"""Asks llama.cpp how much memory a preset needs."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from llamasup.config.units import MIB
from llamasup.errors import LlamasupError
from llamasup.llama.build import MEMORY_ROW, Build
from llamasup.llama.context import DEFAULT_FIT_CONTEXT as DEFAULT_FIT_CONTEXT
from llamasup.llama.context import Context, context_of, header_of, is_fitted
from llamasup.llama.devices import other_cards_in
from llamasup.llama.gguf_header import Header
from llamasup.llama.hub import shards_of
from llamasup.llama.options import Values
from llamasup.policy.vram import Estimate, EstimateSource, Footprint, SidePart
from llamasup.policy.warm import CacheKind

FIXES_PLACEMENT = ("override-tensor", "cpu-moe", "n-cpu-moe", "n-cpu-ffn", "tensor-split")

_PLACES_NOTHING = re.compile(r"false|[0.,/ ]*")
_CONTEXT_STEP = 1024
_UNKNOWN_TRAINED_TOKENS = 256 * 1024
_MOST_LAYERS = 128
_LEAST_SHARED_BYTES = 32 * MIB  # sharing fewer weights is not worth the run of llama-fit-params that finds their size
# Only these options are passed to llama-fit-params. All others do not affect memory, or the tool refuses them.
_AFFECT_MEMORY = (
    *("model", "shard", "ctx-size", "batch-size", "ubatch-size", "parallel", "flash-attn", "swa-full", "cache-type-k"),
    *("cache-type-v", "kv-offload", "ngl", "device", "split-mode", "main-gpu", "op-offload", "override-kv"),
    *("moe-cache-mib", "load-mode", "lazy-mode", "repack", "no-host", *FIXES_PLACEMENT),
)
# A draft model inherits these options from the main model. `_DRAFT_OWN` maps its own options to their usual names.
_DRAFT_INHERITS = (
    *("batch-size", "ubatch-size", "parallel", "kv-unified", "flash-attn", "kv-offload", "device"),
    *("repack", "no-host", "swa-full"),
)
_DRAFT_OWN = {
    "model-draft": "model",
    "ctx-size-draft": "ctx-size",
    "cache-type-k-draft": "cache-type-k",
    "cache-type-v-draft": "cache-type-v",
    "ngld": "ngl",
    "device-draft": "device",
    "override-tensor-draft": "override-tensor",
    "cpu-moe-draft": "cpu-moe",
    "n-cpu-moe-draft": "n-cpu-moe",
    "spec-draft-n-ubatch": "ubatch-size",
}


def estimate_memory(build: Build, options: Values, *, on_gpu: bool) -> Estimate:
    """Returns the memory that a preset needs, from llama-fit-params, or from file sizes if that tool fails.

    With `on_gpu` the figures are for the GPUs, and otherwise for system RAM.
    """
    context = _context(build, options)
    layers = options.get(build.options.canonical("ngl"), "auto")
    is_placed = fixes_placement(options)
    may_spill = on_gpu and is_fitted(options, build) and layers in ("auto", "-1") and not is_placed
    side_parts = tuple(_side_parts(build, options, context.cache_tokens))
    asked = _footprint(build, options, context.cache_tokens, on_gpu=on_gpu)
    if asked is None:
        # Without the layer count, a partial offload's share is unknown, and a guess could refuse a model that fits.
        is_partial = on_gpu and (is_placed or (layers.isdigit() and int(layers) < 99))
        size = 0 if is_partial else _size_of_files(build, options, on_gpu=on_gpu)
        return Estimate(
            Footprint(size),
            None,
            may_spill,
            EstimateSource.FILE_SIZES,
            private_weights_bytes=size,
            side_parts=side_parts,
        )
    trimmed = None
    if context.is_left_to_fit:
        trimmed = _footprint(build, options, context.least_cache_tokens, on_gpu=on_gpu)
    if trimmed and trimmed.total >= asked.total:
        trimmed = None
    private_bytes = 0 if on_gpu else _private_weights_bytes(build, options, asked.weights)
    return Estimate(asked, trimmed, may_spill, private_weights_bytes=private_bytes, side_parts=side_parts)


def fixes_placement(options: Values) -> bool:
    """Tells whether the options place some of the weights on a device by hand. If so, --fit moves no weights."""
    return not all(_PLACES_NOTHING.fullmatch(options.get(name, "")) for name in FIXES_PLACEMENT)


def side_devices_of(build: Build, options: Values) -> tuple[str, ...]:
    """Returns the names of the cards that hold a preset's draft model or projector, but no part of the main model."""
    return (*_cards_of_draft(build, options), *_cards_of_projector(options))


def largest_cache(build: Build, options: Values, usable_bytes: int, *, on_gpu: bool) -> int:
    """Returns the largest `ctx-size` with which the whole model fits in `usable_bytes`.

    The upper limit is the size that gives one request the model's whole trained context. A result below that limit is a
    multiple of 1,024. The result is zero if no size fits, or if llama-fit-params is missing or fails.
    """
    context = _context(build, options)
    most = (context.trained_tokens or _UNKNOWN_TRAINED_TOKENS) * context.parts

    def fits(tokens: int) -> bool:
        footprint = _footprint(build, options, tokens, on_gpu=on_gpu)
        return footprint is not None and footprint.total <= usable_bytes

    if fits(most):
        return most
    return _CONTEXT_STEP * _largest(lambda steps: fits(steps * _CONTEXT_STEP), most // _CONTEXT_STEP)


def what_would_fit(build: Build, options: Values, usable_bytes: int, *, on_gpu: bool) -> Iterator[str]:
    """Yields changes to the preset, each of which alone makes it fit in `usable_bytes` according to llama.cpp."""
    cache_tokens = _context(build, options).cache_tokens

    def fits(changes: Values) -> bool:
        footprint = _footprint(build, options | changes, cache_tokens, on_gpu=on_gpu)
        return footprint is not None and footprint.total <= usable_bytes

    if fits({}):  # what is too large is on another card
        return
    tokens = largest_cache(build, options, usable_bytes, on_gpu=on_gpu)
    if tokens:
        yield f"c = {tokens}"
    for kind in ("q8_0", "q4_0"):
        if fits({"cache-type-k": kind, "cache-type-v": kind, "flash-attn": "on"}):
            yield f"ctk = {kind} with ctv = {kind}"
            break
    if on_gpu:
        layers = _largest(lambda count: fits({build.options.canonical("ngl"): str(count)}), _MOST_LAYERS)
        if layers:
            yield f"ngl = {layers}"


def _context(build: Build, options: Values) -> Context:
    return context_of(options, header_of(options), build)


def _private_weights_bytes(build: Build, options: Values, weights_bytes: int) -> int:
    """Returns how many of `weights_bytes` a child keeps in private memory, instead of mapping them from their file.

    The private part consists of the weights that llama.cpp repacks for the CPU, a draft model and a projector. All of
    `weights_bytes` counts as private if the model is small, or if the mapped part cannot be measured.
    """
    if weights_bytes < _LEAST_SHARED_BYTES:
        return weights_bytes
    # With repacking left as the preset has it, llama-fit-params prints only the weights that are not repacked.
    mapped = _run_fit_params(build, options, on_gpu=False)
    return max(weights_bytes - mapped.weights, 0) if mapped else weights_bytes


def _largest(holds: Callable[[int], bool], most: int) -> int:
    """Returns the largest number from 1 to `most` for which `holds` is true, or zero if there is none.

    This is a binary search, so if `holds` is true for a number, it must be true for all smaller numbers.
    """
    if most < 1 or not holds(1):
        return 0
    return bisect_left(range(1, most + 1), True, lo=1, key=lambda number: not holds(number))


def _footprint(build: Build, options: Values, cache_tokens: int, *, on_gpu: bool) -> Footprint | None:
    """Returns the memory that the model, its draft model and its projector take with a cache of `cache_tokens`.

    Parts on other cards than the model's are left out. It returns None if llama-fit-params cannot size the main model.
    """
    main = _footprint_of_one(build, options | {"ctx-size": str(cache_tokens)}, on_gpu=on_gpu)
    if main is None:
        return None
    is_draft_apart = on_gpu and _cards_of_draft(build, options)
    draft = Footprint(0) if is_draft_apart else _footprint_of_draft(build, options, cache_tokens, on_gpu=on_gpu)
    weights = main.weights + draft.weights + _projector_bytes(options, on_gpu=on_gpu)
    return Footprint(weights, main.context + draft.context, main.compute + draft.compute)


def _side_parts(build: Build, options: Values, cache_tokens: int) -> Iterator[SidePart]:
    """Yields the cards and the size of the draft model and of the projector.

    A part is yielded only if it is on cards that the main model does not use.
    """
    draft_cards = _cards_of_draft(build, options)
    if draft_cards:
        yield SidePart(draft_cards, _footprint_of_draft(build, options, cache_tokens, on_gpu=True).total)
    projector_cards = _cards_of_projector(options)
    if projector_cards:
        yield SidePart(projector_cards, _file_bytes(options["mmproj"]))


def _cards_of_draft(build: Build, options: Values) -> tuple[str, ...]:
    """Returns the draft model's cards, or an empty tuple if there is no draft or the main model may use them too."""
    canonical = build.options.canonical
    return other_cards_in(options, canonical("device-draft")) if canonical("model-draft") in options else ()


def _cards_of_projector(options: Values) -> tuple[str, ...]:
    """Returns the projector's card, if the projector is on a card that the main model does not use.

    Otherwise, or if there is no projector, the tuple is empty.
    """
    is_offloaded = "mmproj" in options and options.get("mmproj-offload") != "false"
    return other_cards_in(options, "mmproj-device") if is_offloaded else ()


def _footprint_of_draft(build: Build, options: Values, cache_tokens: int, *, on_gpu: bool) -> Footprint:
    if build.options.canonical("model-draft") not in options:
        return Footprint(0)
    # Some drafts are only heads, which cannot be loaded without their main model. Their file size is used instead.
    by_size = Footprint(_draft_bytes(build, options, on_gpu=on_gpu))
    return _footprint_of_one(build, _draft_options(build, options, cache_tokens), on_gpu=on_gpu) or by_size


def _draft_options(build: Build, options: Values, cache_tokens: int) -> Values:
    """Returns the options with which to size the draft model as if it were a model of its own."""
    canonical = build.options.canonical
    values = {name: options[name] for name in map(canonical, _DRAFT_INHERITS) if name in options}
    values["ctx-size"] = str(cache_tokens)
    for own, plain in _DRAFT_OWN.items():
        if canonical(own) in options:
            values[canonical(plain)] = options[canonical(own)]
    return values


def _footprint_of_one(build: Build, options: Values, *, on_gpu: bool) -> Footprint | None:
    """Returns the memory that one model takes without its draft model or projector, or None if sizing it fails.

    llama-fit-params has no `kv-unified` option, so a shared cache is sized as the cache of a single slot.
    """
    if not on_gpu:
        # llama-fit-params leaves out the weights that llama.cpp repacks for the CPU. They are as large unrepacked.
        options = options | {"repack": "false"}
    header = header_of(options)
    context = context_of(options, header, build)
    if not context.is_shared:
        return _run_fit_params(build, options, on_gpu=on_gpu)
    footprint = _run_fit_params(build, _as_one_slot(options, header, context.slots), on_gpu=on_gpu)
    if footprint and header.cache_kind is CacheKind.RECURRENT:
        # Even with a shared cache, each slot has its own recurrent state.
        divided = _run_fit_params(build, options | {"parallel": str(context.slots)}, on_gpu=on_gpu)
        return replace(footprint, context=(divided or footprint).context)
    return footprint


def _as_one_slot(options: Values, header: Header, slots: int) -> Values:
    """Returns options that give one slot a cache as large as the cache that `slots` slots would share.

    A shared cache keeps a separate sliding window for each slot. So the model's window is multiplied by `slots`.
    """
    window_tokens = int(header.number("attention.sliding_window"))
    if not window_tokens:
        return options | {"parallel": "1"}
    window = f"{header.architecture}.attention.sliding_window=int:{slots * window_tokens}"
    overrides = filter(None, (window, options.get("override-kv")))  # the first override of a key wins
    return options | {"parallel": "1", "override-kv": ",".join(overrides)}


def _run_fit_params(build: Build, options: Values, *, on_gpu: bool) -> Footprint | None:
    """Runs llama-fit-params, and returns the footprint on the GPUs (with `on_gpu`) or in RAM, or None if it fails."""
    names = {build.options.canonical(key) for key in _AFFECT_MEMORY}
    values = {name: value for name, value in options.items() if name in names}
    try:
        if "fit-print" not in build.fit_options:
            return None
        rows = MEMORY_ROW.findall(build.run_fit([*build.fit_options.arguments(values), "--fit-print", "on"]))
    except LlamasupError:
        return None
    if not rows:
        return None
    weights = 0
    context = 0
    compute = 0
    for device, weights_mib, context_mib, compute_mib in rows:
        is_gpu = device != "Host"
        if is_gpu == on_gpu:
            weights += int(weights_mib) * MIB
            context += int(context_mib) * MIB
            compute += int(compute_mib) * MIB
    return Footprint(weights, context, compute)


def _size_of_files(build: Build, options: Values, *, on_gpu: bool) -> int:
    weights = [options["model"], *filter(None, options.get("shard", "").split(","))]
    draft_bytes = 0 if _cards_of_draft(build, options) else _draft_bytes(build, options, on_gpu=on_gpu)
    return sum(map(_file_bytes, weights)) + _projector_bytes(options, on_gpu=on_gpu) + draft_bytes


def _projector_bytes(options: Values, *, on_gpu: bool) -> int:
    """Returns the size of the projector's file, since llama-fit-params cannot size a projector.

    It returns zero if there is no projector, or if the projector is on a card that the main model does not use. With
    `on_gpu` it also returns zero for a projector that stays in RAM.
    """
    if _cards_of_projector(options):
        return 0
    stays_in_ram = options.get("mmproj-offload") == "false" or options.get("mmproj-device") == "none"
    return 0 if "mmproj" not in options or (on_gpu and stays_in_ram) else _file_bytes(options["mmproj"])


def _draft_bytes(build: Build, options: Values, *, on_gpu: bool) -> int:
    path = options.get(build.options.canonical("model-draft"))
    stays_in_ram = options.get(build.options.canonical("ngld")) == "0"
    return 0 if not path or (on_gpu and stays_in_ram) else _file_bytes(path)


def _file_bytes(first_shard: str) -> int:
    return sum(path.stat().st_size for path in map(Path, shards_of(first_shard)) if path.exists())
