"""Finds the devices whose memory a server's models use, and the best way to read the memory of each."""

import re
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from llamasup.config.units import GIB, MIB
from llamasup.engine.models import Placement
from llamasup.errors import DevicesUnknown, LlamasupError
from llamasup.llama.build import Build, Device
from llamasup.llama.matching import DriverCard, match_cards, needs_addresses
from llamasup.llama.options import Values
from llamasup.policy.ledger import RAM
from llamasup.system.amdgpu import AmdCard, amd_cards
from llamasup.system.memory import Ram, Reading, Sensor, Usage, sum_of
from llamasup.system.nvidia import NvidiaCard, nvidia_cards

# A server's `env` can hide cards from a back end with these variables. The back end then numbers the rest from 0.
_VISIBLE_DEVICES = {
    "CUDA": ("CUDA_VISIBLE_DEVICES",),
    "ROCm": ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    "Vulkan": ("GGML_VK_VISIBLE_DEVICES",),
}
_LARGEST_CUDA_CONTEXT_BYTES = GIB  # an H100's takes 527 MiB
# CUDA takes more once a process computes, for its kernels and their scratch space. An H100 took 55 to 82 MiB.
_CUDA_WORK_BYTES = 128 * MIB


@dataclass(frozen=True)
class Listed:
    """Reads a device's memory through `llama-server --list-devices`, for a device with no better source."""

    build: Build
    name: str
    ram_share: float = 0
    total_bytes: int = 0  # the size to report while the card is too full to be listed

    def read(self) -> Reading:
        return _read_listed([self])[0]

    def usage(self, pids: list[int] | None = None) -> dict[int, Usage]:
        return {}


@dataclass(frozen=True)
class Memory:
    """Reads the memory of the devices that a model may be spread over, as one total. With no devices it reads RAM."""

    devices: tuple[Device, ...] = ()
    sensors: tuple[Sensor, ...] = (Ram(),)
    others: tuple[tuple[Device, Sensor], ...] = ()  # devices that llama.cpp uses only if a preset names them

    @property
    def description(self) -> str:
        return " + ".join(device.description for device in self.devices) or "system RAM"

    @property
    def gpu_sizes(self) -> dict[Hashable, int]:
        return {device.name: device.total_bytes for device in self.devices}

    @property
    def is_cheap_to_read(self) -> bool:
        """Tells whether the memory can be read without starting a process."""
        return not any(isinstance(sensor, Listed) for sensor in self.sensors)

    @property
    def parts(self) -> dict[str, "Memory"]:
        pairs = zip(self.devices, self.sensors, strict=False)
        return {_key_of(device, sensor): Memory((device,), (sensor,)) for device, sensor in pairs} or {RAM: self}

    @property
    def ram_share(self) -> float:
        sensor = self.sensors[0]
        return sensor.ram_share if isinstance(sensor, Listed) else 0

    @property
    def process_bytes(self) -> int:
        return sum(device.process_bytes for device in self.devices)

    def total_bytes(self) -> int:
        return sum(device.total_bytes for device in self.devices) or self.read().total_bytes

    # The daemon no longer uses this. It stays for programs that were written against earlier releases.
    def used_by(self, options: Values) -> "Memory":
        """Returns the devices that a preset with these options uses, or system RAM if it uses none."""
        return self.part(placement_of(options))

    def part(self, placement: Placement) -> "Memory":
        """Returns the devices that a placement selects, or system RAM if it selects none."""
        pairs = list(zip(self.devices, self.sensors, strict=False))
        if placement.devices is not None:
            by_name = {device.name: (device, sensor) for device, sensor in (*pairs, *self.others)}
            pairs = [by_name[name] for name in placement.devices if name in by_name]
        if placement.only is not None:
            pairs = pairs[placement.only : placement.only + 1]
        if not pairs:
            return Memory()
        return Memory(tuple(device for device, _ in pairs), tuple(sensor for _, sensor in pairs))

    def read(self) -> Reading:
        return sum_of(self._read_each())

    def readings(self) -> dict[str, Reading]:
        return dict(zip(self.parts, self._read_each(), strict=True))

    def _read_each(self) -> list[Reading]:
        listed = iter(_read_listed([sensor for sensor in self.sensors if isinstance(sensor, Listed)]))
        return [next(listed) if isinstance(sensor, Listed) else sensor.read() for sensor in self.sensors]

    def usage(self, pids: list[int] | None = None) -> dict[int, Usage]:
        found: dict[int, Usage] = {}
        for sensor in self.sensors:
            with suppress(OSError):
                for pid, more in sensor.usage(pids).items():
                    so_far = found.get(pid, Usage(0))
                    found[pid] = Usage(so_far.bytes + more.bytes, so_far.gtt_bytes + more.gtt_bytes)
        return found


def placement_of(options: Values) -> Placement:
    """Returns the devices that `device`, `split-mode` and `main-gpu` confine a model to, and its `tensor-split`."""
    devices = _names_in(options["device"]) if "device" in options else None
    main = options.get("main-gpu", "0")
    is_on_one = options.get("split-mode") == "none" and main.isdigit()
    if is_on_one:
        return Placement(devices, int(main))
    shares = tuple(map(float, re.findall(r"\d+\.?\d*|\.\d+", options.get("tensor-split", ""))))
    return Placement(devices, shares=shares, is_split_by_rows=options.get("split-mode") == "row")


def other_cards_in(options: Values, key: str) -> tuple[str, ...]:
    """Returns the cards that the option `key` names, provided that the main model uses none of them.

    The result is empty unless the option `device` is set, and names only other cards.
    """
    if "device" not in options or options.get(key, "none") == "none":
        return ()
    names = _names_in(options[key])
    return names if set(names).isdisjoint(_names_in(options["device"])) else ()


def _names_in(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(","))


def find_gpus(build: Build) -> Memory:
    """Returns the GPUs that the build uses by default, or system RAM if it has none. Other GPUs go in `others`.

    It raises DevicesUnknown if the build fails to list them.
    """
    devices = build.list_gpus() or build.list_gpus(must_answer=True)  # an empty list may be a passing failure
    pairs = [
        (replace(device, process_bytes=_process_bytes(device, sensor, build)), sensor)
        for device, sensor in zip(devices, _sensors_for(devices, build), strict=True)
    ]
    used = [(device, sensor) for device, sensor in pairs if device.is_default]
    others = tuple((device, sensor) for device, sensor in pairs if not device.is_default)
    if not used:
        return Memory()
    return Memory(tuple(device for device, _ in used), tuple(sensor for _, sensor in used), others)


def _process_bytes(device: Device, sensor: Sensor, build: Build) -> int:
    """Returns what CUDA takes of a card for each process, beside its model. It is zero if that is not known.

    The process that has just listed `device` had a CUDA context of its own, so it saw that much less free than NVML
    sees now. The first such difference that is plausible is kept, since a later one may be taken while a model loads.
    """
    if device.back_end != "CUDA" or not isinstance(sensor, NvidiaCard):
        return 0
    if device.free_bytes >= device.total_bytes > 0:  # such a listing does not count even its own context
        return 0
    known = build.cuda_context_bytes
    if sensor.uuid not in known and device.free_bytes:
        with suppress(OSError):
            difference = min(sensor.read().free_bytes, device.total_bytes) - device.free_bytes
            if 0 < difference <= _LARGEST_CUDA_CONTEXT_BYTES:
                known[sensor.uuid] = difference
    return known[sensor.uuid] + _CUDA_WORK_BYTES if sensor.uuid in known else 0


def _key_of(device: Device, sensor: Sensor) -> str:
    """Returns a key for the physical card behind `device`. Every server that sees the card gets the same key."""
    if isinstance(sensor, AmdCard):
        return sensor.folder.name
    if isinstance(sensor, NvidiaCard):
        return sensor.uuid
    env = sensor.build.env if isinstance(sensor, Listed) else {}
    number = device.name.removeprefix(device.back_end)
    for variable in _VISIBLE_DEVICES.get(device.back_end, ()):
        visible = re.findall(r"[^,\s]+", env.get(variable, ""))
        if number.isdigit() and int(number) < len(visible):
            number = visible[int(number)]
    return f"{device.back_end}{number} {device.description}"


def _read_listed(sensors: Sequence[Listed]) -> list[Reading]:
    """Reads all these devices from one listing, since each listing starts a process that opens every card.

    On some builds, a full card makes the listing crash. So after a crash every device is reported as full, or OSError
    is raised if the size of a device is not known.
    """
    if not sensors:
        return []
    try:
        devices = {device.name: device for device in sensors[0].build.list_gpus(must_answer=True)}
    except DevicesUnknown as error:
        if not all(sensor.total_bytes for sensor in sensors):
            raise OSError(str(error)) from None
        return [Reading(sensor.total_bytes, 0) for sensor in sensors]
    except LlamasupError:
        devices = {}
    for sensor in sensors:
        if sensor.name not in devices:
            raise OSError(f"llama-server no longer lists {sensor.name}")
    return [Reading(devices[sensor.name].total_bytes, devices[sensor.name].free_bytes) for sensor in sensors]


def _sensors_for(devices: list[Device], build: Build) -> list[Sensor]:
    """Returns for each device a sensor of its physical card, or else one that reads it through llama-server."""
    sensors: dict[DriverCard, Sensor] = {}
    for amd in amd_cards():
        sensors[DriverCard(amd.folder.name, _total_bytes(amd), amd.gtt_total_bytes())] = amd
    # NVML wakes a suspended card, so it is not asked if every device is plainly AMD's.
    if not all(device.back_end == "ROCm" or "RADV" in device.description for device in devices):
        for nvidia in nvidia_cards():
            sensors[DriverCard(nvidia.address, nvidia.total_bytes, nvidia_name=nvidia.name)] = nvidia
    cards = list(sensors)
    # Asking for addresses starts a process that opens every card, so it is done only in case of doubt.
    addresses = build.addresses_of(devices) if needs_addresses(devices, cards) else {}
    matches = match_cards(devices, cards, addresses)
    found = []
    for device in devices:
        match = matches[device.name]
        listed = Listed(build, device.name, match.ram_share, device.total_bytes)
        found.append(sensors[match.card] if match.card else listed)
    return found


def _total_bytes(card: Sensor) -> int:
    """Returns the size of a card's memory, or zero if it cannot be read."""
    try:
        return card.read().total_bytes
    except OSError:
        return 0
