"""Makes the text of the installed units: the shipped files, and drop-ins with this machine's settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from llamasup.config.units import Address
from llamasup.setup.layout import SHIPPED_UNITS, Layout
from llamasup.setup.unit_syntax import command_line, quoted

SERVICE = "llamasup.service"
SOCKET = "llamasup.socket"
SYSTEM_SETTINGS = f"{SERVICE}.d/10-system.conf"
MACHINE_SETTINGS = f"{SERVICE}.d/20-machine.conf"
ADDRESSES = f"{SOCKET}.d/20-machine.conf"
NVIDIA_NODES = "llamasup-nvidia.service"
ALL_NAMES = (SERVICE, SOCKET, SYSTEM_SETTINGS, MACHINE_SETTINGS, ADDRESSES, NVIDIA_NODES)
MARK = "# Shipped with llamasup"

_SHIPPED_COMMAND = "/usr/local/bin/llamasup"
_HEAD = "# Written by `llamasup init --service` from the config and this machine. Run that again, and do not edit this."
_CREDENTIALS_SINCE = 247
_CREDENTIAL_FOLDERS_SINCE = 251
_STOP_MARGIN_SECONDS = 30
_NVIDIA_CONTROL_MINOR = 255  # /dev/nvidiactl


@dataclass(frozen=True)
class Machine:
    command: Path
    user: str
    addresses: Sequence[Address]
    drain_seconds: float = 0
    groups: Sequence[str] = ()
    writable: Sequence[Path] = ()
    model_folders: Sequence[Path] = ()
    gpu_modules: Sequence[str] = ()
    nvidia_modprobe: str | None = None
    credentials: Sequence[str] = ()
    systemd_version: int = _CREDENTIAL_FOLDERS_SINCE
    nvidia_minors: Sequence[int] = (0,)
    saving_seconds: float = 0  # the limit on one save of conversations
    gpu_nodes: Sequence[Path] = ()  # the GPUs' devices that the shipped unit does not allow


def unit_files(layout: Layout, machine: Machine) -> dict[str, str]:
    """Returns the text of each unit and drop-in, by its path in the unit folder."""
    service = _shipped(SERVICE)
    # The command runs through env, because systemd refuses a program whose path contains quotes.
    if str(machine.command) != _SHIPPED_COMMAND:
        service = service.replace(_SHIPPED_COMMAND, command_line("/usr/bin/env", machine.command))
    # After the drain, the conversations are saved and then indexed. Each of those two steps may take `saving_seconds`.
    stop = f"TimeoutStopSec={machine.drain_seconds + 2 * machine.saving_seconds + _STOP_MARGIN_SECONDS:.0f}s"
    listen = ["[Socket]", "ListenStream=", *(f"ListenStream={address}" for address in machine.addresses)]
    files = {SERVICE: service, SOCKET: _shipped(SOCKET), ADDRESSES: _drop_in(listen)}
    if layout.is_system:
        settings = ["[Unit]", *_dependencies(machine), "", "[Service]", stop, *_rights(layout, machine)]
        if machine.nvidia_modprobe:
            files[NVIDIA_NODES] = _nvidia_nodes(machine.nvidia_modprobe, machine.nvidia_minors)
        return files | {SYSTEM_SETTINGS: _shipped(SYSTEM_SETTINGS), MACHINE_SETTINGS: _drop_in(settings)}
    service = service.replace("systemctl --system", "systemctl --user").replace("multi-user.target", "default.target")
    return files | {SERVICE: service, MACHINE_SETTINGS: _drop_in(["[Service]", stop])}


def warning_about_credentials(layout: Layout, machine: Machine) -> str | None:
    """Returns a warning if the service has credentials but systemd is too old to pass them, and otherwise None."""
    if not (layout.is_system and machine.credentials and 0 < machine.systemd_version < _CREDENTIALS_SINCE):
        return None
    return (
        f"systemd {machine.systemd_version} ignores LoadCredential=, which came with {_CREDENTIALS_SINCE}, so the "
        f"service will not get {', '.join(machine.credentials)}. Give it a provider's keys with EnvironmentFile= in a "
        "drop-in, and keep a key file where its user can read it."
    )


def _dependencies(machine: Machine) -> list[str]:
    """Returns the lines that make the service wait for its mounts and GPU drivers.

    The drivers must load first, because DeviceAllow= covers only those that are loaded when the service starts.
    """
    units = [f"modprobe@{module}.service" for module in machine.gpu_modules]
    drivers = " ".join([*units, NVIDIA_NODES] if machine.nvidia_modprobe else units)
    mounts = [f"RequiresMountsFor={quoted(folder)}" for folder in machine.model_folders]
    return [*mounts, *([f"Wants={drivers}", f"After={drivers}"] if drivers else [])]


def _rights(layout: Layout, machine: Machine) -> list[str]:
    lines = [f"User={machine.user}"]
    if machine.groups:
        lines.append(f"SupplementaryGroups={' '.join(machine.groups)}")
    lines += [f"DeviceAllow={node} rw" for node in machine.gpu_nodes]
    lines += [f"ReadWritePaths={quoted(f'-{path}')}" for path in machine.writable]
    if machine.systemd_version >= _CREDENTIAL_FOLDERS_SINCE:
        lines.append(f"LoadCredential=llamasup:{layout.credentials}")
    else:
        lines += [f"LoadCredential={name}:{layout.credentials / name}" for name in machine.credentials]
    return lines


def _nvidia_nodes(modprobe: str, minors: Sequence[int]) -> str:
    """Returns a unit that creates NVIDIA's device nodes before the service starts.

    CUDA normally runs nvidia-modprobe to create them, but no process in the sandboxed service may create device nodes.
    """
    cards = [f"--create-nvidia-device-file={minor}" for minor in (_NVIDIA_CONTROL_MINOR, *minors)]
    # With --unified-memory, nvidia-modprobe creates only the unified-memory nodes, so that needs a separate call.
    unified_memory = ["--unified-memory", "--create-nvidia-device-file=0"]
    unit = ["[Unit]", "Description=NVIDIA's device nodes, for llamasup", f"Before={SERVICE}"]
    steps = [f"ExecStart={command_line(modprobe, *words)}" for words in (cards, unified_memory)]
    return _drop_in([*unit, "", "[Service]", "Type=oneshot", *steps])


def _shipped(name: str) -> str:
    return (SHIPPED_UNITS / name).read_text(encoding="utf-8")


def _drop_in(lines: list[str]) -> str:
    return "\n".join([_HEAD, "", *lines, ""])
