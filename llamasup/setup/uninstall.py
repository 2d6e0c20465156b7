"""Removes what was installed. Models, the config, the state and the admin's own drop-ins stay."""

from contextlib import suppress

from llamasup.setup import switching
from llamasup.setup.changes import Changes
from llamasup.setup.handmade import Unit
from llamasup.setup.layout import SYSTEM_CACHE, Layout
from llamasup.setup.release import has_our_command
from llamasup.setup.service import is_installed
from llamasup.setup.unit_files import ALL_NAMES, SERVICE, SOCKET


def uninstall(layout: Layout, old_units: list[Unit], changes: Changes) -> None:
    is_known_to_systemd = is_installed(layout) and layout.manager.is_reachable()
    if is_known_to_systemd:
        changes.systemctl(layout.manager, "disable", "--now", SERVICE, SOCKET)
    for name in ALL_NAMES:
        changes.remove(layout.units / name)
    if is_known_to_systemd:
        changes.systemctl(layout.manager, "daemon-reload")
    ours = [layout.command, *layout.completions.values()] if has_our_command(layout) else []
    ours += [SYSTEM_CACHE] if layout.is_system else []
    fetched = [*layout.prefix.glob("llama.cpp-*"), layout.prefix / "packages"]
    # The releases folder is removed last, since this process may be running from it.
    for path in (*ours, *fetched, layout.current, layout.releases):
        changes.remove(path)
    if not changes.is_dry_run:
        for folder in (layout.units / f"{SERVICE}.d", layout.units / f"{SOCKET}.d", layout.prefix):
            with suppress(OSError):
                folder.rmdir()
    changes.note(f"Your models stay, and so do the config in {layout.config.parent} and the batches in {layout.state}.")
    if old_units and not switching.in_use(old_units):
        changes.note(f"To go back to the old units: {switching.for_all(old_units, 'enable')}")
