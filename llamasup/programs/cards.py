"""Finds the devices whose memory a program uses. A device gets the same key as it has for llama.cpp servers."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from llamasup.config.schema import CommandServer
from llamasup.engine.models import Placement
from llamasup.errors import LlamasupError
from llamasup.llama.build import Device, find_build
from llamasup.llama.devices import Memory, find_gpus
from llamasup.llama.environment import without_llama_settings
from llamasup.system.amdgpu import AmdCard, amd_cards
from llamasup.system.nvidia import NvidiaCard, nvidia_cards

_CUDA_VARIABLE = "CUDA_VISIBLE_DEVICES"
_HIP_VARIABLE = "HIP_VISIBLE_DEVICES"
_ROCR_VARIABLE = "ROCR_VISIBLE_DEVICES"


def find_memory(server: CommandServer, llama_server: str, env: Mapping[str, str]) -> Memory:
    """Returns the memory that a `command` server uses. It blocks, and raises LlamasupError if the server must not run.

    A GPU server uses the first card that is visible with `env`. If its `memory` setting is more than that card has
    beside the reserve, it uses all the visible cards.
    """
    if server.device != "gpu":
        return Memory()
    memory = Memory()
    with suppress(LlamasupError):
        memory = find_gpus(find_build(llama_server, without_llama_settings(env)))
    memory = _without_hidden_cards(memory, env) if memory.devices else _cards_of_the_kernel(env)
    if not memory.devices and server.require_gpu:
        raise LlamasupError("no GPU is found. Check the driver and the user's groups, or set require_gpu: false.")
    first = memory.part(Placement(only=0))
    return first if (server.memory or 0) <= first.total_bytes() - server.reserve_bytes else memory


def _without_hidden_cards(listed: Memory, env: Mapping[str, str]) -> Memory:
    """Returns those of the `listed` devices that `env` shows to a CUDA or ROCm program, in that program's order.

    `listed` comes from llama.cpp, whose Vulkan and other back ends ignore variables such as CUDA_VISIBLE_DEVICES. So it
    may have cards that the program cannot see. If it has none of the cards that the program can see, it is returned
    unchanged.
    """
    hides_cards = env.keys() & {_CUDA_VARIABLE, _HIP_VARIABLE, _ROCR_VARIABLE}
    if not hides_cards or listed.devices[0].back_end in ("CUDA", "ROCm"):
        return listed
    pairs = [*zip(listed.devices, listed.sensors, strict=True), *listed.others]
    names = [next((device.name for device, sensor in pairs if sensor == card), "") for card in _visible_cards(env)]
    shown = listed.part(Placement(tuple(names)))
    return shown if shown.devices else listed


def _visible_cards(env: Mapping[str, str]) -> Sequence[AmdCard | NvidiaCard]:
    """Returns the cards that `env` lets a program see, which are either all NVIDIA's or all AMD's.

    They are AMD's if the host has no NVIDIA card, or if `env` selects AMD cards with HIP's or ROCR's variable.
    """
    # ROCR's variable is applied first. HIP reads CUDA's variable if its own is not set.
    amd_variables = (_ROCR_VARIABLE, _HIP_VARIABLE if _HIP_VARIABLE in env else _CUDA_VARIABLE)
    amd = _shown_by(amd_variables, amd_cards(), env)
    nvidia = nvidia_cards()
    if not nvidia or (amd and env.keys() & {_HIP_VARIABLE, _ROCR_VARIABLE}):
        return amd
    return _shown_by((_CUDA_VARIABLE,), nvidia, env)


def _shown_by(
    variables: Sequence[str], cards: Sequence[AmdCard | NvidiaCard], env: Mapping[str, str]
) -> Sequence[AmdCard | NvidiaCard]:
    """Returns those of `cards` that these environment `variables` leave visible.

    Each variable that is set in `env` selects cards by number or by UUID, from those that the variables before it have
    left.
    """
    for variable in filter(env.__contains__, variables):
        by_name = {str(number): card for number, card in enumerate(cards)}
        by_name |= {card.uuid: card for card in cards if isinstance(card, NvidiaCard)}
        cards = [by_name[name] for name in env[variable].replace(" ", "").split(",") if name in by_name]
    return cards


def _cards_of_the_kernel(env: Mapping[str, str]) -> Memory:
    """Returns the cards that `env` shows, for a host whose llama.cpp is missing or has no GPU back end."""
    found = {}
    for number, card in enumerate(_visible_cards(env)):
        with suppress(OSError):
            reading = card.read()
            name = card.name if isinstance(card, NvidiaCard) else f"AMD GPU at {card.folder.name}"
            found[Device(f"GPU{number}", name, reading.total_bytes, reading.free_bytes)] = card
    return Memory(tuple(found), tuple(found.values())) if found else Memory()
