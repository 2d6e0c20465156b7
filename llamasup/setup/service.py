"""Installs or upgrades the service. If a step fails, the old links and units are put back."""

import os
import shlex
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from llamasup import __version__
from llamasup.errors import LlamasupError
from llamasup.fleet.plan import Plan
from llamasup.setup import inspection, release, switching
from llamasup.setup.account import Account, acting_as
from llamasup.setup.changes import Changes
from llamasup.setup.handmade import Unit
from llamasup.setup.layout import Layout
from llamasup.setup.unit_files import (
    ADDRESSES,
    MARK,
    NVIDIA_NODES,
    SERVICE,
    SOCKET,
    Machine,
    unit_files,
    warning_about_credentials,
)


def is_installed(layout: Layout) -> bool:
    """Tells whether the service is installed.

    Raises LlamasupError if the unit is masked or was not written by llamasup, since such a file must not be changed.
    """
    unit = layout.units / SERVICE
    if os.path.lexists(unit) and not (unit.is_file() and unit.read_bytes().startswith(MARK.encode())):
        raise LlamasupError(f"{unit} is masked, or was not written by llamasup. Move it away first.")
    return unit.exists()


@dataclass
class Installation:
    layout: Layout
    account: Account
    changes: Changes
    old_units: list[Unit]
    new_release: Path | None  # the virtual environment that install.sh has just made
    must_switch: bool
    _has_restarted: bool = False

    def check(self) -> None:
        """Raises LlamasupError if the install cannot go ahead.

        That is so if a unit or a command that llamasup did not install is in the way, or if --switch was given and
        systemd cannot be reached. This changes nothing, so it can run before anything is fetched or written.
        """
        layout = self.layout
        is_installed(layout)
        if self.new_release and os.path.lexists(layout.command) and not release.has_our_command(layout):
            raise LlamasupError(f"{layout.command} was not put there by install.sh. Remove it first.")
        if self.must_switch and not layout.manager.is_reachable():
            raise LlamasupError(f"--switch needs systemd, and `{layout.manager.shown('status')}` gets no answer")

    def carry_out(self, plan: Plan | None, *, is_user_named: bool = False) -> None:
        """Installs the service, and restarts it if it was running or `must_switch` is set.

        `plan` may be None only in a dry run. `is_user_named` says that --run-as was given.
        """
        layout = self.layout
        changes = self.changes
        is_new = not is_installed(layout)
        previous = layout.current.resolve()
        has_systemd = layout.manager.is_reachable()
        was_running = layout.manager.is_running(SERVICE)
        with changes.all_or_nothing():
            if has_systemd:
                changes.on_failure(partial(self._restore_service, was_running=was_running))
            if self.new_release:
                release.adopt(self.new_release, layout, changes)
            if plan and layout.is_system:
                self._make_folders(plan)
                self._check_key_files(plan, may_give=is_user_named)
            changed = self._write_units(plan)
            if has_systemd:
                self._enable(is_new=is_new)
            if was_running or self.must_switch:
                self._restart(afresh=ADDRESSES in changed or not was_running)
        if self.new_release:  # the previous release is kept, so that the admin can roll back
            release.prune({self.new_release.resolve(), previous}, layout, changes)
        if not changes.is_dry_run:
            is_an_upgrade = self.new_release and not is_new and not self.must_switch and release.still_runs(previous)
            self._say_what_next(previous if is_an_upgrade else None, has_systemd=has_systemd)

    def _make_folders(self, plan: Plan) -> None:
        """Creates the folders that the sandboxed daemon cannot create."""
        layout = self.layout
        account = self.account
        for folder in inspection.own_folders(plan, layout):
            if not folder.exists():
                self.changes.do(f"make {folder} as {account.name}", partial(_make_as, account, folder))
        for folder, uid, gid in ((layout.state, account.uid, account.gid), (layout.credentials, 0, 0)):
            if not folder.exists():
                self.changes.do(f"make {folder}", partial(_make_for, uid, gid, folder))

    def _check_key_files(self, plan: Plan, *, may_give: bool) -> None:
        """Warns of each key file that the service cannot read.

        If `may_give` is set, such a file that lies beside the config is given to the service's user instead.
        """
        layout = self.layout
        account = self.account
        config = plan.settings.config
        for file in filter(None, (config.api_keys_file, config.admin_keys_file)):
            with acting_as(account):
                is_readable = os.access(file, os.R_OK)
            if is_readable or (layout.credentials / file.name).exists():
                continue
            if may_give and file.parent == layout.config.parent and not file.is_symlink():
                give = partial(os.lchown, file, account.uid, -1)
                give_back = partial(os.lchown, file, file.stat().st_uid, -1)
                self.changes.do(f"give {file} to {account.name}", give, give_back)
            else:
                self.changes.note(f"{account.name} cannot read {file}. Make them its owner, or make it a credential.")

    def _write_units(self, plan: Plan | None) -> list[str]:
        """Writes the unit files, and returns the names of those that changed."""
        layout = self.layout
        account = self.account
        is_linked = self.new_release or release.is_running_a_release(layout)
        command = layout.command if is_linked else release.running_command()
        machine = inspection.describe(plan, layout, account, command) if plan else Machine(command, account.name, [])
        files = unit_files(layout, machine)
        warning = warning_about_credentials(layout, machine)
        if warning:
            self.changes.note(warning)
        if NVIDIA_NODES not in files:
            self.changes.withdraw(layout.units / NVIDIA_NODES)
        return [name for name, text in files.items() if self.changes.write(layout.units / name, text)]

    def _enable(self, *, is_new: bool) -> None:
        """Reloads systemd, and enables the service on a switch from the old units, or on a first install (`is_new`).

        A switch first disables and stops the old units. Without a switch, a first install leaves the service disabled
        if old units are in use, since they and llamasup would both start at the next boot. An upgrade without a switch
        does not change whether the service is enabled.
        """
        manager = self.layout.manager
        old_in_use = switching.in_use(self.old_units)
        self.changes.systemctl(manager, "daemon-reload")
        if self.must_switch:
            switching.retire(old_in_use, self.changes)
        if (self.must_switch or (is_new and not old_in_use)) and not manager.is_enabled(SERVICE):
            self.changes.systemctl(manager, "enable", SERVICE, undo="disable")

    def _restart(self, *, afresh: bool) -> None:
        """Restarts the service.

        Normally the socket unit stays up, so that new connections wait and are not refused. If `afresh` is set, the
        socket unit is stopped first, together with the service.
        """
        manager = self.layout.manager
        began = time.time()
        self._has_restarted = True
        if afresh:
            self.changes.systemctl(manager, "stop", SERVICE, SOCKET, undo="stop")
        try:
            self.changes.systemctl(manager, "restart", SERVICE)
        except LlamasupError:
            for line in manager.log_since(SERVICE, began):
                self.changes.note(f"    {line}")
            raise LlamasupError("the service did not start, so what ran before is back in place.") from None

    def _restore_service(self, *, was_running: bool) -> None:
        """Reloads systemd as the last step of an undo, once the old files are back.

        The daemon is restarted only if it was running before and the failed install had restarted it.
        """
        self.layout.manager.run("daemon-reload")
        if was_running and self._has_restarted:
            self.layout.manager.run("restart", SERVICE)

    def _say_what_next(self, previous_release: Path | None, *, has_systemd: bool) -> None:
        note = self.changes.note
        manager = self.layout.manager
        old_in_use = switching.in_use(self.old_units) if has_systemd else []
        note(f"llamasup {__version__} is installed, to run as {self.account.name}.")
        if not has_systemd:
            note(f"No systemd answers here. Run `llamasup serve`, or later `{manager.command('enable', SERVICE)}`.")
        elif old_in_use:
            note("The old units are still in use, and want the same ports and GPU.")
            note(switching.how_to_switch(old_in_use, self.layout))
        elif manager.is_running(SERVICE):
            note("It is running. `llamasup status` shows what it does.")
        else:
            note(f"To start it: {manager.command('start', 'llamasup')}")
        if previous_release and not old_in_use:
            link = shlex.join(["ln", "-sfn", str(previous_release), str(self.layout.current)])
            sudo = "sudo " if self.layout.is_system else ""
            note(f"To go back: {sudo}{link} && {manager.command('restart', 'llamasup')}")
        elif self.old_units:
            note(switching.how_to_go_back(self.old_units, manager))
        if has_systemd and not self.layout.is_system:
            note("To keep it running while you are logged out: loginctl enable-linger")


def _make_as(account: Account, folder: Path) -> None:
    with acting_as(account):
        folder.mkdir(mode=0o700, parents=True)


def _make_for(uid: int, gid: int, folder: Path) -> None:
    folder.mkdir(mode=0o700)
    os.chown(folder, uid, gid)
