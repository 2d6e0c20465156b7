"""Removes what was installed. Models, the config, the state and the admin's own drop-ins stay."""

import os
from contextlib import suppress

from llamasup.errors import LlamasupError
from llamasup.llama.install import packages_in
from llamasup.setup import switching
from llamasup.setup.changes import Changes
from llamasup.setup.handmade import Unit
from llamasup.setup.layout import SYSTEM_CACHE, Layout, system_layout
from llamasup.setup.release import has_our_command
from llamasup.setup.service import is_installed
from llamasup.setup.unit_files import ALL_NAMES, SERVICE, SOCKET
from llamasup.system.files import lock_file_of


def uninstall(layout: Layout, old_units: list[Unit], changes: Changes) -> None:
    """Removes the install of `layout`, and says what stays.

    Raises LlamasupError if this user has nothing to remove but the system service is there, which needs sudo.
    """
    _remove(layout, changes)
    if not layout.is_system and os.path.lexists(system_layout().units / SERVICE):
        how = "To remove the system service: sudo llamasup init --uninstall"
        if not changes.steps:
            raise LlamasupError(f"nothing is installed for this user, so nothing is removed. {how}")
        changes.note(f"This covers only what was installed for this user. {how}")
    if changes.steps:
        kept = f"the config in {layout.config.parent} and the batches in {layout.state}"
        changes.note(f"Your models stay, and so do {kept}.")
    else:
        changes.note(f"Nothing is installed for {'the system' if layout.is_system else 'this user'}.")
    if old_units and not switching.in_use(old_units):
        changes.note(f"To go back to the old units: {switching.for_all(old_units, 'enable')}")


def _remove(layout: Layout, changes: Changes) -> None:
    is_known_to_systemd = is_installed(layout) and layout.manager.is_reachable()
    if is_known_to_systemd:
        changes.systemctl(layout.manager, "disable", "--now", SERVICE, SOCKET)
    for name in ALL_NAMES:
        changes.remove(layout.units / name)
    if is_known_to_systemd:
        changes.systemctl(layout.manager, "daemon-reload")
    ours = [layout.command, *layout.completions.values()] if has_our_command(layout) else []
    ours += [SYSTEM_CACHE] if layout.is_system else []
    packages = packages_in(layout.prefix)
    fetched = [*layout.prefix.glob("llama.cpp-*"), packages, lock_file_of(packages)]
    # The releases folder is removed last, since this process may be running from it.
    for path in (*ours, *fetched, layout.current, layout.releases):
        changes.remove(path)
    if not changes.is_dry_run:
        for folder in (layout.units / f"{SERVICE}.d", layout.units / f"{SOCKET}.d", layout.prefix):
            with suppress(OSError):
                folder.rmdir()
