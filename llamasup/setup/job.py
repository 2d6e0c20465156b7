"""Carries out one run of `llamasup init`: chooses the user, writes or checks the config, and installs."""

import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from llamasup.config import locations
from llamasup.config.loader import read_config
from llamasup.config.schema import HostedServer
from llamasup.config.text import read_text
from llamasup.errors import LlamasupError
from llamasup.fleet.plan import Plan
from llamasup.llama.vectors import vector_warning
from llamasup.setup import binary, discovery, handmade, reach, switching
from llamasup.setup.account import Account, acting_as, find_account, own_account, owner_of
from llamasup.setup.changes import Changes
from llamasup.setup.first_config import ConfigOptions, write_first_config
from llamasup.setup.inspection import check_config
from llamasup.setup.layout import Layout, system_layout, user_layout
from llamasup.setup.release import check_command
from llamasup.setup.service import Installation
from llamasup.setup.uninstall import uninstall
from llamasup.setup.unit_files import MACHINE_SETTINGS
from llamasup.setup.unit_syntax import service_settings


def choose_layout(config: Path | None, *, per_user: bool) -> Layout:
    """Returns the layout of a system install or of a per-user install.

    Root gets the system install, unless `per_user` is set or `config` names a file other than the system's config.
    """
    system = system_layout()
    if os.geteuid() == 0 and not per_user and (config is None or config.absolute() == system.config):
        return system
    return replace(user_layout(), config=config.absolute()) if config else user_layout()


@dataclass
class InitJob:
    layout: Layout
    changes: Changes
    options: ConfigOptions
    run_as: str | None = None
    unit_names: Sequence[str] = ()
    may_take_over: bool = True

    def configure(self) -> Plan | None:
        if os.path.lexists(self.layout.config):
            raise LlamasupError(f"{self.layout.config} exists, and stays as it is. Move it away, or use --config.")
        account, units = self._find_account_and_units()
        plan = self._checked_config(account, units)
        if units:
            self.changes.note("The old units are untouched.")
            self.changes.note(switching.how_to_switch(units, self.layout))
            self.changes.note(switching.how_to_go_back(units, self.layout.manager))
        else:
            self.changes.note(_next_steps(self.layout.config))
        return plan

    def install(self, new_release: Path | None, *, switch: bool) -> Plan | None:
        account, units = self._find_account_and_units()
        installation = Installation(self.layout, account, self.changes, units, new_release, switch)
        installation.check()
        plan = self._checked_config(account, units)
        if plan and switch and switching.in_use(units):
            self._check_can_replace_units(plan, account)
        installation.carry_out(plan, is_user_named=bool(self.run_as))
        return plan

    def uninstall(self) -> None:
        uninstall(self.layout, self._replaced_units(self._scopes(None)), self.changes)

    def _checked_config(self, account: Account, units: list[handmade.Unit]) -> Plan | None:
        layout = self.layout
        changes = self.changes
        is_new = not os.path.lexists(layout.config)
        if is_new:
            write_first_config(self.options, units if self.may_take_over else [], layout, account, changes)
        else:
            unused = "" if self.options == ConfigOptions() else " The options that shape a new one have no effect."
            changes.note(f"Keeping {layout.config}.{unused}")
        if changes.is_dry_run and is_new:
            return None
        was_missing = binary.fetch_again(read_config(layout.config)[0].llama_server, account, layout.prefix, changes)
        if changes.is_dry_run and was_missing:
            return None
        plan = check_config(layout.config, account)
        for problem in plan.problems:
            changes.show(str(problem))
        with acting_as(account):
            warnings = [vector_warning(catalog.build) for catalog in plan.catalogs.values()]
        warnings += reach.unreadable_caches(plan, account)
        warnings += reach.unreadable_models(plan, account, is_system=layout.is_system)
        for warning in dict.fromkeys(filter(None, warnings)):
            changes.note(f"Warning: {warning}")
        ready = sum(len(catalog.available) for catalog in plan.catalogs.values())
        total = sum(len(catalog.models) for catalog in plan.catalogs.values())
        changes.note(f"The config can start, with {ready} of {total} models. `llamasup check` shows what fits.")
        return plan

    def _check_can_replace_units(self, plan: Plan, account: Account) -> None:
        """Raises LlamasupError if the service could not read a model, or would have none to serve."""
        reasons = reach.unreadable_models(plan, account, is_system=self.layout.is_system)
        has_a_model = plan.programs or any(catalog.available for catalog in plan.catalogs.values())
        if plan.catalogs and not has_a_model and not reasons:
            reasons = ["llamasup has no model that it can serve. Add one, or fetch the weights with `llamasup pull`."]
        if reasons:
            raise LlamasupError(f"the old units stay as they are, because {' Also, '.join(reasons)}")

    def _find_account_and_units(self) -> tuple[Account, list[handmade.Unit]]:
        chosen = self._chosen_user()
        units = self._old_units(self._scopes(chosen))
        if not self.layout.is_system:
            return own_account(), units
        if chosen:
            account = find_account(chosen)
        elif units and self.may_take_over:
            account = handmade.user_of(units[0])  # this user can read the old units' models
        else:
            account = _caller()
        if account.uid == 0 and not chosen:
            self.changes.note("The service will run as root, without its privileges. --run-as chooses another user.")
        account = reach.in_the_sandbox(account)
        check_command(account)
        return account, units

    def _old_units(self, scopes: list[handmade.Scope]) -> list[handmade.Unit]:
        if self.unit_names:
            return handmade.find_units(self.unit_names, scopes)
        if self.may_take_over and not os.path.lexists(self.layout.config):
            return discovery.units_to_take_over(scopes, self.changes.note)
        return self._replaced_units(scopes)

    def _replaced_units(self, scopes: list[handmade.Scope]) -> list[handmade.Unit]:
        """Returns the hand-made units that llamasup replaces.

        These are the units with one of the usual names, and the llama.cpp units on a port that a server in the config
        uses.
        """
        ports = set()
        with suppress(LlamasupError):
            servers = read_config(self.layout.config)[0].servers.values()
            ports = {server.port for server in servers if isinstance(server, HostedServer) and server.port}
        return discovery.units_on_ports(scopes, ports)

    def _chosen_user(self) -> str | None:
        """Returns the user that --run-as names, or else the user of an earlier system install, or else None.

        A per-user install does not look for an earlier user. After an uninstall, the earlier user is still known as the
        owner of the state folder.
        """
        if self.run_as or not self.layout.is_system:
            return self.run_as
        file = self.layout.units / MACHINE_SETTINGS
        settings = service_settings(file, read_text(file)) if file.is_file() else ()
        return next((setting.value for setting in settings if setting.key == "User"), owner_of(self.layout.state))

    def _scopes(self, chosen: str | None) -> list[handmade.Scope]:
        if not self.layout.is_system:
            return [handmade.user_scope(own_account()), handmade.system_scope()]
        return [handmade.system_scope(), handmade.user_scope(find_account(chosen) if chosen else _caller())]


def _next_steps(config: Path) -> str:
    is_usual = config in (locations.user_config(), locations.SYSTEM_CONFIG)
    option = "" if is_usual else f" --config {shlex.quote(str(config))}"
    return f"Next: `llamasup check{option}`, then `llamasup serve{option}` or `llamasup init --service{option}`."


def _caller() -> Account:
    return find_account(os.environ.get("SUDO_USER") or "root")
