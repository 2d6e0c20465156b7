"""The memory that a server's models live in: llama.cpp's devices, each matched with the best way to read it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from llamasup.errors import LlamasupError
from llamasup.llama.build import Build, Device
from llamasup.llama.options import Values
from llamasup.system.amdgpu import AmdCard, amd_cards
from llamasup.system.memory import Ram, Reading, Sensor, Usage
from llamasup.system.nvidia import nvidia_cards


@dataclass(frozen=True)
class Listed:
    """A device that only `llama-server --list-devices` can read."""

    build: Build
    name: str

    def read(self) -> Reading:
        with suppress(LlamasupError):
            for device in self.build.list_gpus():
                if device.name == self.name:
                    return Reading(device.total_bytes, device.free_bytes)
        raise OSError(f"llama-server no longer lists {self.name}")

    def usage(self, pids: list[int] | None = None) -> dict[int, Usage]:
        return {}


@dataclass(frozen=True)
class Memory:
    """Devices that one model may be spread over, read as one. With no devices it is system RAM."""

    devices: tuple[Device, ...] = ()
    sensors: tuple[Sensor, ...] = (Ram(),)

    @property
    def description(self) -> str:
        return " + ".join(device.description for device in self.devices) or "system RAM"

    @property
    def is_cheap_to_read(self) -> bool:
        return not any(isinstance(sensor, Listed) for sensor in self.sensors)

    def total_bytes(self) -> int:
        return sum(device.total_bytes for device in self.devices) or self.read().total_bytes

    def used_by(self, options: Values) -> "Memory":
        pairs = list(zip(self.devices, self.sensors, strict=False))
        if "device" in options:
            pairs = [pair for pair in pairs if pair[0].name in map(str.strip, options["device"].split(","))]
        if options.get("split-mode") == "none" and (main := options.get("main-gpu", "0")).isdigit():
            pairs = pairs[int(main) : int(main) + 1]
        return Memory(tuple(device for device, _ in pairs), tuple(sensor for _, sensor in pairs)) if pairs else Memory()

    def read(self) -> Reading:
        readings = [sensor.read() for sensor in self.sensors]
        total, free = sum(r.total_bytes for r in readings), sum(r.free_bytes for r in readings)
        return Reading(total, free, any(reading.suspended for reading in readings))

    def usage(self, pids: list[int] | None = None) -> dict[int, Usage]:
        found: dict[int, Usage] = {}
        for sensor in self.sensors:
            with suppress(OSError):
                for pid, more in sensor.usage(pids).items():
                    so_far = found.get(pid, Usage(0))
                    found[pid] = Usage(so_far.bytes + more.bytes, so_far.gtt_bytes + more.gtt_bytes)
        return found


def find_gpus(build: Build) -> Memory:
    devices = build.list_gpus()
    return Memory(tuple(devices), tuple(_sensor_for(d, devices, build) for d in devices)) if devices else Memory()


def _sensor_for(device: Device, devices: list[Device], build: Build) -> Sensor:
    """llama.cpp names no PCI address, so cards are matched by name or size, and only where that leaves no doubt.

    An APU matches nothing, since llama.cpp counts its GTT too, and so its use of GTT is never taken for a spill.
    """
    twins = [
        other for other in devices if (other.description, other.total_bytes) == (device.description, device.total_bytes)
    ]
    cards: Sequence[Sensor]
    if device.name.startswith("CUDA") or "NVIDIA" in device.description:
        cards = [card for card in nvidia_cards() if card.name == device.description]
    else:
        cards = [card for card in amd_cards() if _has_size(card, device.total_bytes)]
    return cards[twins.index(device)] if len(cards) == len(twins) else Listed(build, device.name)


def _has_size(card: AmdCard, total_bytes: int) -> bool:
    try:
        return abs(card.read().total_bytes - total_bytes) < 0.01 * total_bytes
    except OSError:
        return False
