"""One installed llama.cpp, and what it can do. Everything is probed, since version numbers mislead."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path

from llamasup.config.units import MIB
from llamasup.errors import LlamasupError
from llamasup.llama.options import Option, OptionTable, parse_help

PROBE_SECONDS = 60
MAX_KEY_PROBES = 32
_PROBE_TRIES = 8

_ROUTER_OPTIONS = ("models-preset", "models-max", "no-models-autoload")
_PRESET_OPTIONS = (
    Option(("--load-on-startup",), preset_only=True),
    Option(("--stop-timeout",), hint="N", preset_only=True),
)
_DEVICE = re.compile(r"^\s+(\w+): (.*) \((\d+) MiB, (\d+) MiB free\)\s*$", re.MULTILINE)


@dataclass(frozen=True)
class Device:
    name: str
    description: str
    total_bytes: int
    free_bytes: int


def run_tool(command: Sequence[str | Path], env: Mapping[str, str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=PROBE_SECONDS,
            start_new_session=True,  # a router may signal its whole process group
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise LlamasupError(f"{command[0]} gave no answer in {PROBE_SECONDS} s") from None
    except OSError as error:
        raise LlamasupError(f"cannot run {command[0]}: {error.strerror}") from None


@dataclass(eq=False)
class Build:
    binary: Path
    stamp: str  # changes when the file is replaced
    env: Mapping[str, str]
    options: OptionTable
    _probed_keys: set[str] = field(default_factory=set)
    _accepted_arguments: set[tuple[str, ...]] = field(default_factory=set)

    def list_gpus(self) -> list[Device]:
        output = run_tool([self.binary, "--list-devices"], self.env).stdout
        devices = [Device(m[1], m[2], int(m[3]) * MIB, int(m[4]) * MIB) for m in _DEVICE.finditer(output)]
        return [device for device in devices if device.total_bytes and device.name not in ("BLAS", "CPU")]

    def sibling(self, name: str) -> Path | None:
        """Another program of the same build."""
        candidates = (self.binary.with_name(name), self.binary.resolve().with_name(name))
        return next((path for path in candidates if os.access(path, os.X_OK)), None)

    def knows_key(self, key: str) -> bool:
        """Whether a preset may use this key. `--help` omits those that only presets have, so a router is asked."""
        if key not in self.options and key not in self._probed_keys and len(self._probed_keys) < MAX_KEY_PROBES:
            self._probed_keys.add(key)
            if self._rejects_unknown_keys and not self.complaint_about_presets(f"[probe]\n{key} = 1\n"):
                self.options.add(Option((f"--{key}",), hint="VALUE", preset_only=True))
        return key in self.options

    @cached_property
    def _rejects_unknown_keys(self) -> bool:
        return bool(self.complaint_about_presets("[probe]\nno-such-key = 1\n"))

    def complaint_about_presets(self, text: str) -> str | None:
        """Has a router read this preset file. It then fails to bind an impossible socket, and exits."""
        with tempfile.TemporaryDirectory(prefix="llamasup-") as folder:
            file = Path(folder, "presets.ini")
            file.write_text(text, encoding="utf-8")
            command = [str(self.binary), "--models-preset", str(file), "--host", f"{folder}/none/x.sock"]
            for _ in range(_PROBE_TRIES):  # llama.cpp sometimes exits before its log is written out
                result = run_tool(command, {**self.env, "LLAMA_CACHE": folder})
                output = result.stdout + result.stderr
                if complaint := re.search(r"failed to initialize router models: (.*)", output):
                    return complaint[1]
                if "couldn't bind" in output:
                    break
        return None

    def complaint_about_arguments(self, arguments: Sequence[str]) -> tuple[str, str] | None:
        """The first flag whose value is refused, and why. Arguments are read in order, up to --version."""
        if tuple(arguments) in self._accepted_arguments:
            return None
        result = run_tool([self.binary, *arguments, "--version"], self.env)
        if complaint := re.search(r'error while handling argument "(.*?)": (?:error: )?(.*)', result.stderr):
            return complaint[1], complaint[2]
        self._accepted_arguments.add(tuple(arguments))
        return None


def find_build(program: str, env: Mapping[str, str]) -> Build:
    found = shutil.which(program, path=env.get("PATH"))
    if not found:
        where = "is not an executable file" if "/" in program else "is not on PATH"
        raise LlamasupError(f"{program} {where}. Install llama.cpp, or set llama_server to its llama-server.")
    stat = Path(found).stat()
    return _probe(Path(found).absolute(), f"{stat.st_size}-{stat.st_mtime_ns}", tuple(sorted(env.items())))


@lru_cache(maxsize=16)
def _probe(binary: Path, stamp: str, env: tuple[tuple[str, str], ...]) -> Build:
    result = run_tool([binary, "--help"], dict(env))
    if result.returncode != 0:
        last_words = (result.stderr.strip() or f"exit status {result.returncode}").splitlines()[-1]
        raise LlamasupError(f"{binary} does not run: {last_words}")
    options = parse_help(result.stdout)
    if missing := [name for name in _ROUTER_OPTIONS if name not in options]:
        raise LlamasupError(f"{binary} has no router mode (no --{missing[0]}). Install a newer llama.cpp.")
    for option in _PRESET_OPTIONS:
        options.add(option)
    return Build(binary, stamp, dict(env), options)
