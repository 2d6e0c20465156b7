"""Asks llama.cpp how much memory a preset needs."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path

from llamasup.config.units import MIB
from llamasup.errors import LlamasupError
from llamasup.llama.build import Build, run_tool
from llamasup.llama.hub import shards_of
from llamasup.llama.options import OptionTable, Values, parse_help
from llamasup.policy.vram import Estimate, Footprint

DEFAULT_FIT_CONTEXT = "4096"

_ROW = re.compile(r"^(\S+) (\d+) (\d+) (\d+)\s*$", re.MULTILINE)
# All else either leaves memory alone or is refused by llama-fit-params.
_AFFECT_MEMORY = (
    *("model", "ctx-size", "batch-size", "ubatch-size", "parallel", "flash-attn", "swa-full", "cache-type-k"),
    *("cache-type-v", "kv-offload", "ngl", "device", "split-mode", "tensor-split", "main-gpu", "override-tensor"),
    *("cpu-moe", "n-cpu-moe", "op-offload", "override-kv"),
)
FIXES_PLACEMENT = ("override-tensor", "cpu-moe", "n-cpu-moe", "tensor-split")


def estimate_memory(build: Build, options: Values, *, on_gpu: bool) -> Estimate:
    table = build.options
    extra = _side_files_bytes(table, options, on_gpu=on_gpu)
    fits = "fit" in table and options.get("fit", "on") not in ("off", "false", "0", "disabled")
    layers = options.get(table.canonical("ngl"), "auto")
    may_spill = on_gpu and fits and layers in ("auto", "-1") and not options.keys() & FIXES_PLACEMENT
    asked = _ask(build, options, extra, on_gpu=on_gpu)
    if asked is None:
        # Without the layer count, a partial offload's share is unknown, and a guess could refuse a model that fits.
        is_partial = on_gpu and (bool(options.keys() & FIXES_PLACEMENT) or (layers.isdigit() and int(layers) < 99))
        size = 0 if is_partial else _file_bytes(options["model"]) + extra
        return Estimate(Footprint(size), None, may_spill, "file sizes")
    trimmed = None
    if fits and "ctx-size" not in options:
        smallest = options | {"ctx-size": options.get("fit-ctx", DEFAULT_FIT_CONTEXT)}
        trimmed = _ask(build, smallest, extra, on_gpu=on_gpu)
    return Estimate(asked, trimmed if trimmed and trimmed.total < asked.total else None, may_spill)


def what_would_fit(build: Build, options: Values, usable_bytes: int, *, on_gpu: bool) -> Iterator[str]:
    """Changes to the preset that llama.cpp says would each be enough."""
    extra = _side_files_bytes(build.options, options, on_gpu=on_gpu)

    def fits(changes: Values) -> bool:
        footprint = _ask(build, options | changes, extra, on_gpu=on_gpu)
        return footprint is not None and footprint.total <= usable_bytes

    if steps := _largest(lambda n: fits({"ctx-size": str(n * 1024)}), 256):
        yield f"c = {steps * 1024}"
    for kind in ("q8_0", "q4_0"):
        if fits({"cache-type-k": kind, "cache-type-v": kind, "flash-attn": "on"}):
            yield f"ctk = {kind} with ctv = {kind}"
            break
    if on_gpu and (layers := _largest(lambda n: fits({build.options.canonical("ngl"): str(n)}), 128)):
        yield f"ngl = {layers}"


def _largest(holds: Callable[[int], bool], most: int) -> int:
    if not holds(1):
        return 0
    low, high = 1, most
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if holds(middle) else (low, middle - 1)
    return low


def _ask(build: Build, options: Values, extra_weights: int, *, on_gpu: bool) -> Footprint | None:
    tool = build.sibling("llama-fit-params")
    if not tool or "fit-print" not in (table := _options_of(tool, build)):
        return None
    names = {build.options.canonical(key) for key in _AFFECT_MEMORY}
    values = {name: value for name, value in options.items() if name in names}
    if values.get("parallel") == "-1" or options.get("kv-unified") == "true":
        values.pop("parallel", None)  # slots that share one cache cost what one does
    try:
        output = run_tool([tool, *table.arguments(values), "--fit-print", "on"], build.env).stdout
    except LlamasupError:
        return None
    rows = _ROW.findall(output)
    wanted = [[int(mib) * MIB for mib in row[1:]] for row in rows if (row[0] != "Host") == on_gpu]
    weights, context, compute = (sum(row[column] for row in wanted) for column in range(3))
    return Footprint(weights + extra_weights, context, compute) if rows else None


@lru_cache(maxsize=16)
def _options_of(tool: Path, build: Build) -> OptionTable:
    return parse_help(run_tool([tool, "--help"], build.env).stdout)


def _side_files_bytes(table: OptionTable, options: Values, *, on_gpu: bool) -> int:
    """llama-fit-params takes neither a projector nor a draft model, so they count by their size."""
    stays_in_ram = {
        "mmproj": options.get("mmproj-offload") == "false",
        table.canonical("model-draft"): options.get(table.canonical("ngld")) == "0",
    }
    return sum(
        _file_bytes(options[key]) for key, in_ram in stays_in_ram.items() if key in options and not (on_gpu and in_ram)
    )


def _file_bytes(first_shard: str) -> int:
    return sum(path.stat().st_size for path in map(Path, shards_of(first_shard)) if path.exists())
