"""Finds the devices whose memory a program uses. A device gets the same key as it has for llama.cpp servers."""

from collections.abc import Mapping
from contextlib import suppress

from llamasup.config.schema import CommandServer
from llamasup.engine import Placement
from llamasup.errors import LlamasupError
from llamasup.llama.build import Device, find_build
from llamasup.llama.devices import Memory, find_gpus
from llamasup.system.amdgpu import AmdCard, amd_cards
from llamasup.system.nvidia import NvidiaCard, nvidia_cards


def find_memory(server: CommandServer, llama_server: str, env: Mapping[str, str]) -> Memory:
    """Returns the memory that a `command` server uses. It blocks, and raises LlamasupError if the server must not run.

    A GPU server uses the first card that is visible with `env`. If its `memory` setting is more than that card has, it
    uses all the visible cards.
    """
    if server.device != "gpu":
        return Memory()
    memory = Memory()
    with suppress(LlamasupError):
        memory = find_gpus(find_build(llama_server, {key: env[key] for key in env if not key.startswith("LLAMA_")}))
    if not memory.devices:
        memory = _cards_of_the_kernel(env)
    if not memory.devices and server.require_gpu:
        raise LlamasupError("no GPU is found. Check the driver and the user's groups, or set require_gpu: false.")
    first = memory.part(Placement(only=0))
    return first if (server.memory or 0) <= first.total_bytes() else memory


def _cards_of_the_kernel(env: Mapping[str, str]) -> Memory:
    """Returns the NVIDIA cards, or the AMD cards if there are no NVIDIA ones, except those that `env` hides.

    This is for a host whose llama.cpp is missing or has no GPU back end.
    """
    nvidia = nvidia_cards()
    cards: list[AmdCard | NvidiaCard] = [*(nvidia or amd_cards())]
    variables = ("CUDA_VISIBLE_DEVICES",) if nvidia else ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
    for variable in filter(env.__contains__, variables):
        by_name = {str(number): card for number, card in enumerate(cards)} | {card.uuid: card for card in nvidia}
        cards = [by_name[name] for name in env[variable].replace(" ", "").split(",") if name in by_name]
    found = {}
    for number, card in enumerate(cards):
        with suppress(OSError):
            reading = card.read()
            name = card.name if isinstance(card, NvidiaCard) else f"AMD GPU at {card.folder.name}"
            found[Device(f"GPU{number}", name, reading.total_bytes, reading.free_bytes)] = card
    return Memory(tuple(found), tuple(found.values())) if found else Memory()
