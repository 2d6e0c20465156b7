"""Makes servers and presets for a machine that has none yet. A model goes on the GPU if it fits, or else the CPU."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, count

from llamasup.config.units import show_size
from llamasup.llama.build import Device
from llamasup.llama.catalog import DEFAULT_VRAM_RESERVE
from llamasup.llama.gguf_header import Header
from llamasup.setup.draft import ServerDraft
from llamasup.setup.survey import Found, section

CONTEXT = 16384
# The share of a device's memory that weights may take, leaving the rest for the context. This is only a rough rule:
# `llamasup check` computes the exact need.
WEIGHTS_SHARE = 0.85


@dataclass(frozen=True)
class Candidate:
    found: Found
    size_bytes: int
    header: Header


def starting_servers(
    gpus: Sequence[Device], ram_bytes: int, candidates: Sequence[Candidate], example: str
) -> list[ServerDraft]:
    """Returns the first servers for this hardware, with a preset for each model in `candidates`.

    `example` is the text of the shipped preset file. Each server's presets start with the example's `[*]` section. The
    main server is the GPU server, or the CPU server on a machine with no GPU. If the main server has no usable model,
    its presets start with the whole example instead.
    """
    gpus = [gpu for gpu in gpus if gpu.is_default]
    usable_vram = sum(gpu.total_bytes for gpu in gpus) - DEFAULT_VRAM_RESERVE
    sections: dict[str, list[str]] = {"gpu": [], "cpu": []}
    serving = set()
    for name, candidate in zip(_names([candidate.found for candidate in candidates]), candidates, strict=True):
        device = "gpu" if candidate.size_bytes <= usable_vram * WEIGHTS_SHARE else "cpu"
        trouble = _trouble(candidate, ram_bytes if device == "cpu" else usable_vram)
        remark = f"{show_size(candidate.size_bytes)} of weights{trouble}."
        sections[device].append(section(name, _options(candidate), remark, is_off=bool(trouble)))
        if not trouble:
            serving.add(device)

    def presets(device: str) -> str:
        shared = example[: example.index("\n[", example.index("[*]"))]
        needs_example = device not in serving and (device == "gpu" or not gpus)
        return "\n".join([example if needs_example else shared, *sections[device]])

    cards = " + ".join(f"{gpu.description}, {show_size(gpu.total_bytes)}" for gpu in gpus)
    ram = f"{show_size(ram_bytes)} of RAM"
    if not gpus:
        return [ServerDraft("cpu", f"no GPU, {ram}", {"device": "cpu", "priority": "interactive"}, presets("cpu"))]
    servers = [ServerDraft("gpu", cards, {"device": "gpu"}, presets("gpu"))]
    if sections["cpu"]:
        servers.append(ServerDraft("cpu", f"{ram}, for what the GPU cannot hold", {"device": "cpu"}, presets("cpu")))
    return servers


def _trouble(candidate: Candidate, memory_bytes: int) -> str:
    if not candidate.header.architecture:
        return ", but not a GGUF file that can be read"
    return ", too much for this machine" if candidate.size_bytes > memory_bytes * WEIGHTS_SHARE else ""


def _options(candidate: Candidate) -> dict[str, str]:
    options = candidate.found.source
    if 0 < candidate.header.context_length < CONTEXT:
        options["c"] = str(candidate.header.context_length)
    if candidate.header.values.get("pooling_type"):
        options["embeddings"] = "true"
    return options


def plain_name(text: str) -> str:
    return re.sub(r"[^\w.]+", "-", text.lower()).removesuffix("-gguf").strip("-") or "model"


def _names(models: Sequence[Found]) -> list[str]:
    """Returns a name for each model, made from the name of its repository.

    The file's name is used if the model has no repository, or if two models would get the same name. Names that are
    still the same get a number.
    """
    short = [
        plain_name(model.reference.repository.partition("/")[2] if model.reference else model.stem) for model in models
    ]
    names: list[str] = []
    for model, name in zip(models, short, strict=True):
        name = name if short.count(name) == 1 else plain_name(model.stem)
        choices = chain([name], (f"{name}-{number}" for number in count(2)))
        names.append(next(choice for choice in choices if choice not in names))
    return names
