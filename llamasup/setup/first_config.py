"""Looks at the machine, and writes its first config."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path

from llamasup.config.locations import default_hub_cache
from llamasup.config.units import Address
from llamasup.errors import LlamasupError
from llamasup.llama.build import find_build
from llamasup.llama.environment import clean_environment
from llamasup.llama.gguf_header import read_header
from llamasup.setup import binary, reach, survey
from llamasup.setup.account import Account, acting_as
from llamasup.setup.changes import Changes
from llamasup.setup.draft import KEYS_FILE, MAIN_PORT, Draft, single_host_files
from llamasup.setup.fleet import fleet_files
from llamasup.setup.handmade import Launch, Unit, read_launch
from llamasup.setup.layout import SHIPPED_PRESETS, Layout
from llamasup.setup.starter import Candidate, starting_servers
from llamasup.setup.takeover import take_over
from llamasup.system.memory import Ram


@dataclass(frozen=True)
class ConfigOptions:
    """Holds the options of `llamasup init` that shape a new config."""

    fleet: bool = False
    listen: Address | None = None
    llama_server: str | None = None
    allow_anonymous: bool = False


def write_first_config(
    options: ConfigOptions, units: list[Unit], layout: Layout, account: Account, changes: Changes
) -> None:
    draft = _draft(options, units, layout, account, changes)
    if options.listen:
        draft.listen = options.listen
    elif options.fleet:
        draft.listen = Address("0.0.0.0", MAIN_PORT)
    draft.allow_anonymous = options.allow_anonymous
    # The path is written explicitly, so that root, the service and its user all look for the daemon's address in the
    # same state folder.
    draft.state_dir = layout.state if layout.is_system else None
    if options.fleet:
        text, presets, notes = fleet_files(draft, account.home, socket.gethostname())
    else:
        text, presets = single_host_files(draft)
        notes = []
    with changes.all_or_nothing():
        for name, content in presets.items():
            # The service's user owns the presets, so that `llamasup add` does not need root.
            changes.create(layout.config.with_name(name), content, account)
        if draft.needs_keys:
            changes.create(layout.config.with_name(KEYS_FILE), draft.keys_text(), account, is_private=True)
        changes.create(layout.config, text)  # written last, since its existence means that the setup is complete
    if changes.is_dry_run:
        for line in text.splitlines():
            changes.show(f"    {line}".rstrip())
    if draft.needs_keys and not draft.allow_anonymous:
        notes.append(f"Clients need a key from {layout.config.with_name(KEYS_FILE)}, on every port.")
        if units and not draft.keys:
            notes.append("The old units asked for none. To stay open, set allow_anonymous: true for api_keys_file.")
    for note in notes:
        changes.note(note)


def _draft(options: ConfigOptions, units: list[Unit], layout: Layout, account: Account, changes: Changes) -> Draft:
    # This reads the units before dropping root's rights, because their environment files are often private.
    launches = {unit.name: read_launch(unit) for unit in units}
    if launches:
        draft = _take_over_as(account, launches, layout, changes)
        if options.llama_server:
            draft.llama_server = binary.find_or_fetch(options.llama_server, account, layout.prefix, changes)
        return draft
    program = binary.find_or_fetch(options.llama_server, account, layout.prefix, changes)
    changes.note(f"Using {program}.")
    with acting_as(account):
        draft = Draft(program, default_hub_cache(), [])
        if not options.fleet:
            _add_servers(draft, account.home, changes)
    return draft


def _take_over_as(account: Account, launches: dict[str, Launch], layout: Layout, changes: Changes) -> Draft:
    """Converts the units for a service of `account`. An error also says which of their files it may not read."""
    try:
        return take_over(launches, account, changes.note)
    except LlamasupError as error:
        named = [path for launch in launches.values() for path in _paths_named_by(launch)]
        denial = reach.explain_denial(named, account, is_system=layout.is_system)
        if not denial:
            raise
        raise LlamasupError(f"{denial} The takeover stopped at: {error}") from None


def _paths_named_by(launch: Launch) -> list[Path]:
    """Returns the words of a unit's command, and the values of llama.cpp's variables, that look like paths."""
    values = [value for name, value in launch.environment.items() if name.startswith("LLAMA_ARG_")]
    words = [launch.program, *launch.arguments, *values]
    paths = (launch.folder / word for word in words if "/" in word or word.endswith((".gguf", ".ini")))
    # A word that names no file may be an API key, which must not be shown.
    return [path for path in paths if os.path.lexists(path)]


def _add_servers(draft: Draft, home: Path, changes: Changes) -> None:
    is_fetched = draft.llama_server.exists()  # a dry run has not downloaded it
    gpus = find_build(str(draft.llama_server), clean_environment()).list_gpus() if is_fetched else []
    vendors = set() if gpus else binary.gpu_vendors()
    if vendors:
        changes.note(
            f"There is a GPU from {' and '.join(sorted(vendors))}, but this llama-server does not see it. Install its"
            " driver (for Vulkan on Debian: mesa-vulkan-drivers) or another build, then set `device: gpu`."
            if is_fetched
            else "The real run asks that build for its GPUs, and gives them the models that fit."
        )
    models = survey.on_this_machine(home, draft.hub_cache)
    candidates = [Candidate(found, found.size_bytes, read_header(found.files[0])) for found in models]
    example = (SHIPPED_PRESETS / "single.ini").read_text(encoding="utf-8")
    draft.servers = starting_servers(gpus, Ram().read().total_bytes, candidates, example)
    for server in draft.servers:
        changes.note(f"The server {server.name}: {server.remark}.")
    where = f"{draft.hub_cache}, ~/models and ~/.cache/llama.cpp"
    changes.note(f"Models found in {where}: {len(models) or 'none. `llamasup pull` fetches a small one'}.")
