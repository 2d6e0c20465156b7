"""Reads the config as the service will, and gathers the facts that go into the service's unit files."""

import re
import shutil
import socket
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from llamasup.config.loader import Settings, load_settings, read_config
from llamasup.config.units import Address
from llamasup.errors import ConfigError
from llamasup.fleet.plan import Plan, read_plan
from llamasup.setup.account import Account, acting_as, gpu_groups
from llamasup.setup.layout import Layout
from llamasup.setup.unit_files import Machine
from llamasup.system.memory import procfs, sysfs

# Maps each GPU driver to the kernel modules whose devices llama.cpp opens when that driver is loaded.
_GPU_MODULES = {"amdgpu": ["amdgpu"], "i915": ["i915"], "xe": ["xe"], "nvidia": ["nvidia", "nvidia_uvm"]}
# Under WSL 2, this is the GPU. It is allowed only where it exists, or systemd would warn at every start.
_WSL_GPU = Path("/dev/dxg")


def check_config(path: Path, account: Account, host: str | None = None) -> Plan:
    """Returns the plan that the service would run, or raises the error that would stop it from starting.

    The key files are read with the caller's rights, since the service's user may get them only as systemd credentials.
    """
    settings = load_settings(path, host)
    with acting_as(account):
        config, _ = read_config(path)  # read again, since default paths depend on the user
        return read_plan(replace(settings, config=config))


def describe(plan: Plan, layout: Layout, account: Account, command: Path) -> Machine:
    config = plan.settings.config
    loaded = [module for driver, modules in _GPU_MODULES.items() if _is_loaded(driver) for module in modules]
    return Machine(
        command,
        account.name,
        list(_addresses(plan.settings)),
        config.drain_timeout,
        sorted(gpu_groups()),
        sorted({*own_folders(plan, layout), *_written_by_models(plan)}),
        [config.hub_cache],
        loaded,
        shutil.which("nvidia-modprobe") if "nvidia" in loaded else None,
        sorted(file.name for file in layout.credentials.glob("*") if re.fullmatch(r"[\w.-]+", file.name)),
        layout.manager.version(),
        _nvidia_minors() or [0],
        config.warm_return.timeout,
        [_WSL_GPU] if _WSL_GPU.exists() else [],
    )


def own_folders(plan: Plan, layout: Layout) -> list[Path]:
    """Returns the `hf_cache` and `state_dir` folders that the config sets, except those inside `layout.state`."""
    config = plan.settings.config
    folders = [server.hf_cache for server in plan.settings.own_servers.values() if server.hf_cache]
    folders += [config.state_dir] if "state_dir" in config.model_fields_set else []
    return [folder for folder in folders if not folder.is_relative_to(layout.state)]


def _written_by_models(plan: Plan) -> Iterator[Path]:
    for catalog in plan.catalogs.values():
        for options in (model.options for model in catalog.models.values()):
            yield from (Path(options[name]) for name in options.keys() & {"slot-save-path", "log-prompts-dir"})
            yield from (Path(options[name]).parent for name in options.keys() & {"log-file", "lookup-cache-dynamic"})


def _addresses(settings: Settings) -> Iterator[Address]:
    """Returns the addresses to listen on. A host name is resolved here, since a socket unit accepts only addresses."""
    listen = settings.config.listen
    try:
        host = listen.host if ":" in listen.host else socket.gethostbyname(listen.host)
    except OSError:
        problem = settings.document.problem(["listen"], f"cannot look up '{listen.host}'; write its address")
        raise ConfigError([problem]) from None
    ports = [listen.port, *(server.port for server in settings.hosted_servers.values() if server.port)]
    return (Address(host, port) for port in ports)


def _nvidia_minors() -> list[int]:
    """Returns the N of each card's /dev/nvidiaN."""
    texts = (file.read_text(errors="replace") for file in procfs().glob("driver/nvidia/gpus/*/information"))
    return sorted(int(minor) for text in texts for minor in re.findall(r"^Device Minor:\s*(\d+)", text, re.MULTILINE))


def _is_loaded(module: str) -> bool:
    return (sysfs() / "module" / module).is_dir()
