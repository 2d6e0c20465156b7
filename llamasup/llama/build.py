"""Finds an installed llama.cpp, and what it can do. Every feature is probed, since version numbers are unreliable."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path

from llamasup.config.units import MIB
from llamasup.errors import DevicesUnknown, LlamasupError
from llamasup.llama.environment import driver_caches, without_config_ini
from llamasup.llama.options import Option, OptionTable, parse_help
from llamasup.llama.probe_model import CONTEXT_TOKENS, probe_model
from llamasup.system.nvidia import nvidia_cards
from llamasup.system.tools import TOOLS

PROBE_SECONDS = 60
MAX_KEY_PROBES = 32
_PROBE_TRIES = 8

_ROUTER_OPTIONS = ("models-preset", "models-max", "no-models-autoload")
# These back ends list a card with a size of zero if it is too full to be opened.
_NO_SIZE_WHEN_FULL = ("CUDA", "ROCm", "MUSA")
_PRESET_OPTIONS = (
    Option(("--load-on-startup",), preset_only=True),
    Option(("--stop-timeout",), hint="N", preset_only=True),
)
_SUBCOMMAND = re.compile(r"^\s+serve\s", re.MULTILINE)
_VERSION = re.compile(r"^version: (.{1,80})", re.MULTILINE)
MEMORY_ROW = re.compile(r"^(\S+) (\d+) (\d+) (\d+)\s*$", re.MULTILINE)  # a device, and MiB of weights, context, compute
_DEVICE = re.compile(r"^\s+(\w+): (.*) \((\d+) MiB, (\d+) MiB free\)\s*$", re.MULTILINE)
_DEVICE_IN_USE = re.compile(r"using device (\w+) \(.*\) \((.*)\) - \d+ MiB free")  # a name, and a PCI address

# This holds the size with which each device was last listed, keyed by its name and its description. All builds share
# it, since a reload may bring a new build while our model fills the card.
_last_sizes: dict[tuple[str, str], int] = {}


@dataclass(frozen=True)
class Device:
    """Describes one device as `--list-devices` prints it."""

    name: str
    description: str
    total_bytes: int
    free_bytes: int
    is_default: bool = True  # whether a model goes to it when its preset names no `device`
    process_bytes: int = 0  # what the driver takes of it for each process that uses it, or zero if that is not known

    @property
    def back_end(self) -> str:
        return self.name.rstrip("0123456789")


def run_tool(command: Sequence[str | Path], env: Mapping[str, str]) -> subprocess.CompletedProcess[str]:
    """Runs a llama.cpp program until it exits, and returns its exit status and its output.

    It raises a LlamasupError if the program cannot start or takes too long.
    """
    try:
        return TOOLS.run(command, env, PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        raise LlamasupError(f"{command[0]} gave no answer in {PROBE_SECONDS} s") from None
    except OSError as error:
        raise LlamasupError(f"cannot run {command[0]}: {error.strerror}") from None


@dataclass(eq=False)
class Build:
    """Describes one installed llama.cpp.

    A method or property that probes the build may start a process, and blocks until that process has ended.
    """

    binary: Path
    stamp: str  # changes when the file is replaced
    env: Mapping[str, str]
    options: OptionTable
    _probed_keys: set[str] = field(default_factory=set)
    _accepted_arguments: set[tuple[str, ...]] = field(default_factory=set)
    name: str = "unknown"  # its version as it prints it, for people to read
    is_unified: bool = False  # whether this is the `llama` program, which has the other programs as subcommands
    # This turns False once a child of this build refuses to save the slots of a model with a projector.
    saves_media: bool = True
    # This caches the names of the default devices, keyed by the names of all the listed devices.
    _default_devices: dict[tuple[str, ...], set[str]] = field(default_factory=dict)
    # This caches the answers of `addresses_of`, keyed by the names and the descriptions of the devices.
    _addresses: dict[tuple[tuple[str, str], ...], dict[str, str]] = field(default_factory=dict)
    # This holds what CUDA takes of a card for a process of this build, keyed by the card's UUID.
    cuda_context_bytes: dict[str, int] = field(default_factory=dict)

    @property
    def server_command(self) -> list[str]:
        return [str(self.binary), "serve"] if self.is_unified else [str(self.binary)]

    @property
    def fit_command(self) -> list[str] | None:
        if self.is_unified:
            return [str(self.binary), "fit-params"]
        tool = self.sibling("llama-fit-params")
        return [str(tool)] if tool else None

    @property
    def launch_env(self) -> dict[str, str]:
        # A crash would otherwise run gdb, which takes seconds, and its output would be mistaken for the crash's cause.
        return {"GGML_NO_BACKTRACE": "1"} | driver_caches() | without_config_ini(self.env)

    @cached_property
    def fit_options(self) -> OptionTable:
        return parse_help(self.run_fit(["--help"]))

    def run_fit(self, arguments: Sequence[str]) -> str:
        """Returns the output of llama-fit-params, or "" if the build lacks that tool."""
        command = self.fit_command
        return run_tool([*command, *arguments], self.launch_env).stdout if command else ""

    @cached_property
    def fit_gives_each_slot_a_context(self) -> bool:
        """Tells whether --fit gives each slot the whole trained context when the slots do not share one cache.

        llama.cpp does that since 1.0.
        """
        with probe_model() as model:
            fitted = self.run_fit(["--model", str(model), "--parallel", "2", "--device", "none"])
        return f"-c {2 * CONTEXT_TOKENS} " in fitted

    @cached_property
    def yarn_stretches_the_context(self) -> bool:
        """Tells whether a preset's YaRN options raise the trained context, as they do since 1.0."""
        yarn = ["--rope-scaling", "yarn", "--rope-scale", "2"]
        with probe_model() as model:
            fitted = self.run_fit(["--model", str(model), *yarn, "--device", "none"])
        return f"-c {2 * CONTEXT_TOKENS} " in fitted

    @cached_property
    def system_info(self) -> str:
        """Holds the processor features that the build says it uses, as its log gives them. It may be empty."""
        with tempfile.TemporaryDirectory(prefix="llamasup-") as folder:
            found = re.search(r"system_info: (.*)", self._router_startup_output(["--verbose"], folder))
        return found[1] if found else ""

    @cached_property
    def reads_config_ini(self) -> bool:
        """Tells whether the build reads config.ini, by giving it one with a bad value."""
        with tempfile.TemporaryDirectory(prefix="llamasup-") as folder:
            file = Path(folder, "llama.cpp", "config.ini")
            file.parent.mkdir()
            file.write_text("[*]\nctx-size = many\n", encoding="utf-8")
            result = run_tool([*self.server_command, "--version"], {**self.env, "XDG_CONFIG_HOME": folder})
        return result.returncode != 0

    def list_gpus(self, *, must_answer: bool = False) -> list[Device]:
        """Returns all the GPUs that the build lists.

        A model uses the GPUs that have `is_default` set, unless its preset names others.

        The result is empty if no GPU of known size is listed. That may be because the command failed, or because a card
        was too full to report its size. In those two cases, `must_answer` raises DevicesUnknown instead.
        """
        result = run_tool([*self.server_command, "--list-devices"], self.launch_env)
        listed = [Device(m[1], m[2], int(m[3]) * MIB, int(m[4]) * MIB) for m in _DEVICE.finditer(result.stdout)]
        sized = [replace(device, total_bytes=self._size_of(device)) for device in listed]
        devices = [device for device in sized if device.total_bytes and device.name not in ("BLAS", "CPU")]
        has_failed = result.returncode != 0 or any(device.back_end in _NO_SIZE_WHEN_FULL for device in listed)
        if must_answer and has_failed and not devices:
            fix = "A card may be full, or its driver broken. Run it with --list-devices to see."
            raise DevicesUnknown(f"{self.binary} cannot list its GPUs. {fix}")
        if len(devices) < 2:
            return devices
        defaults = self._ask_for_default_devices(devices) or _each_card_once(devices)
        return [replace(device, is_default=device.name in defaults) for device in devices]

    def _size_of(self, device: Device) -> int:
        """Returns the size of a device's memory.

        Some back ends list a full card with a size of zero. For such a card the result is the size from an earlier
        listing, or else the size that NVML reports, or else zero.
        """
        key = (device.name, device.description)
        if device.total_bytes or device.back_end not in _NO_SIZE_WHEN_FULL:
            _last_sizes[key] = device.total_bytes
            return device.total_bytes
        if key in _last_sizes:
            return _last_sizes[key]
        return min((card.total_bytes for card in nvidia_cards() if card.name == device.description), default=0)

    def _ask_for_default_devices(self, devices: list[Device]) -> set[str]:
        """Returns the names of the devices that a model uses by default, or an empty set if the build cannot be asked.

        llama.cpp skips a card that an earlier back end already offers, and an integrated GPU if there is a discrete
        one.
        """
        names = tuple(device.name for device in devices)
        if not self._default_devices.get(names):
            self._default_devices[names] = self._devices_of_probe_model() & set(names)
        return self._default_devices[names]

    def addresses_of(self, devices: Sequence[Device]) -> dict[str, str]:
        """Returns the PCI address that llama.cpp logs for each device, by the device's name.

        llama.cpp may log a text such as `unknown id` in place of an address, and that text is then returned. A device
        is left out if the build cannot be asked, or logs nothing for the device.
        """
        key = tuple((device.name, device.description) for device in devices)
        known = self._addresses.setdefault(key, {})
        if len(known) < len(devices):
            with suppress(LlamasupError):
                known.update(self._ask_for_addresses(devices))
        return dict(known)

    def _ask_for_addresses(self, devices: Sequence[Device]) -> dict[str, str]:
        """Has llama-fit-params size a tiny model on all these devices, and returns the addresses in its log."""
        command = self.fit_command
        if not command or "fit-print" not in self.fit_options:
            return {}
        names = ",".join(device.name for device in devices)
        with probe_model() as model:
            arguments = ["--model", str(model), "--device", names, "--fit-print", "on", "--verbose"]
            result = run_tool([*command, *arguments], self.launch_env)
        return dict(_DEVICE_IN_USE.findall(result.stdout + result.stderr))

    def can_load_a_model(self) -> bool:
        """Tells whether the build has a working back end. It returns True if llama-fit-params cannot test that."""
        return "fit-print" not in self.fit_options or bool(self._devices_of_probe_model())

    def _devices_of_probe_model(self) -> set[str]:
        """Returns the names of the devices on which llama-fit-params would put a tiny model.

        That tool names system RAM `Host`. The set is empty if the tool has no `--fit-print`.
        """
        if "fit-print" not in self.fit_options:
            return set()
        with probe_model() as model:
            return {row[0] for row in MEMORY_ROW.findall(self.run_fit(["--model", str(model), "--fit-print", "on"]))}

    def sibling(self, name: str) -> Path | None:
        """Returns the path of another program of the same build, if it is installed."""
        candidates = (self.binary.with_name(name), self.binary.resolve().with_name(name))
        return next((path for path in candidates if os.access(path, os.X_OK)), None)

    def knows_key(self, key: str) -> bool:
        """Tells whether a preset may use `key`.

        `--help` omits the keys that exist only in presets, so an unlisted key is tested by starting a router with it.
        An accepted key is added to `options`. After `MAX_KEY_PROBES` tests, or if the router accepts any key at all, an
        unlisted key counts as unknown.
        """
        if key not in self.options and key not in self._probed_keys and len(self._probed_keys) < MAX_KEY_PROBES:
            if self._rejects_unknown_keys and not self.complaint_about_presets(f"[probe]\n{key} = 1\n"):
                self.options.add(Option((f"--{key}",), hint="VALUE", preset_only=True))
            self._probed_keys.add(key)  # only now, so that a test that could not be run is tried again
        return key in self.options

    @cached_property
    def _rejects_unknown_keys(self) -> bool:
        return bool(self.complaint_about_presets("[probe]\nno-such-key = 1\n"))

    def complaint_about_presets(self, text: str) -> str | None:
        """Returns the router's reason for refusing a preset file with this text, or None if it accepts the file."""
        with tempfile.TemporaryDirectory(prefix="llamasup-") as folder:
            file = Path(folder, "presets.ini")
            file.write_text(text, encoding="utf-8")
            output = self._router_startup_output(["--models-preset", str(file)], folder)
        complaint = re.search(r"failed to initialize router models: (.*)", output)
        return complaint[1] if complaint else None

    def _router_startup_output(self, arguments: Sequence[str], folder: str) -> str:
        """Starts a router with `arguments`, and returns what it prints during its start-up.

        The router is told to listen on a socket in a folder that does not exist, so it exits instead of serving.
        """
        command = [*self.server_command, *arguments, "--host", f"{folder}/none/x.sock"]
        for _ in range(_PROBE_TRIES):  # llama.cpp sometimes exits before its log is written out
            result = run_tool(command, {**self.launch_env, "LLAMA_CACHE": folder})
            output = result.stdout + result.stderr
            if "failed to initialize router models" in output or "couldn't bind" in output:
                break
        return output

    def complaint_about_arguments(self, arguments: Sequence[str]) -> tuple[str, str] | None:
        """Returns the first flag whose value the build refuses, with the reason, or None if it accepts them all.

        No server starts: the build reads its arguments in order, and exits at a `--version` that is added after them.
        """
        if tuple(arguments) in self._accepted_arguments:
            return None
        result = run_tool([*self.server_command, *arguments, "--version"], self.launch_env)
        complaint = re.search(r'error while handling argument "(.*?)": (?:error: )?(.*)', result.stderr)
        if complaint:
            return complaint[1], complaint[2]
        self._accepted_arguments.add(tuple(arguments))
        return None


def find_build(program: str, env: Mapping[str, str]) -> Build:
    """Returns the build that `program` belongs to, or raises a LlamasupError if it is missing or unusable.

    `program` names llama-server or the unified `llama`. If `llama-server` is not on PATH, `llama` is tried instead.
    """
    found = shutil.which(program, path=env.get("PATH"))
    if not found and program == "llama-server":
        found = shutil.which("llama", path=env.get("PATH"))
    if not found:
        where = "is not an executable file" if "/" in program else "is not on PATH"
        raise LlamasupError(f"{program} {where}. Install llama.cpp, or set llama_server to its llama-server.")
    stat = Path(found).stat()
    return _probe(Path(found).absolute(), f"{stat.st_size}-{stat.st_mtime_ns}", tuple(sorted(env.items())))


def _each_card_once(devices: list[Device]) -> set[str]:
    """Returns the names of `devices`, without each card whose description an earlier back end already lists.

    This is a guess at the default devices, for a build that cannot be asked.
    """
    first_back_end: dict[str, str] = {}
    for device in devices:
        first_back_end.setdefault(_card_name(device), device.back_end)
    return {device.name for device in devices if first_back_end[_card_name(device)] == device.back_end}


def _card_name(device: Device) -> str:
    return device.description.partition(" (")[0]  # Mesa adds its driver's name in brackets


@lru_cache(maxsize=16)
def _probe(binary: Path, stamp: str, variables: tuple[tuple[str, str], ...]) -> Build:
    """Asks a binary for its options and its version.

    Results are cached by the arguments. `stamp` changes when the binary is replaced, so a new binary is asked afresh.
    """
    env = dict(variables)
    with ThreadPoolExecutor(max_workers=1) as pool:
        asking_version = pool.submit(run_tool, [binary, "--version"], without_config_ini(env))
        help_text = _help_of([binary], env)
    is_unified = bool(_SUBCOMMAND.search(help_text)) and "models-preset" not in help_text
    options = parse_help(_help_of([binary, "serve"], env) if is_unified else help_text)
    missing = [name for name in _ROUTER_OPTIONS if name not in options]
    if missing:
        raise LlamasupError(f"{binary} has no router mode (no --{missing[0]}). Install a newer llama.cpp.")
    for option in _PRESET_OPTIONS:
        options.add(option)
    printed = asking_version.result()
    version = _VERSION.search(printed.stdout + printed.stderr)
    return Build(binary, stamp, env, options, name=version[1].strip() if version else "unknown", is_unified=is_unified)


def _help_of(command: Sequence[str | Path], env: Mapping[str, str]) -> str:
    result = run_tool([*command, "--help"], without_config_ini(env))
    if result.returncode != 0:
        last_line = (result.stderr.strip() or f"exit status {result.returncode}").splitlines()[-1]
        raise LlamasupError(f"{command[0]} does not run: {last_line}")
    return result.stdout
