"""Holds every server and peer that this daemon can use. reload.py changes those, and admin.py changes the overrides."""

import asyncio
import shutil
from collections.abc import Callable

from llamasup.backends.base import Backend
from llamasup.backends.known_models import KnownModels
from llamasup.backends.peer_host import Peer
from llamasup.backends.services import Services
from llamasup.backends.url import UrlBackend
from llamasup.config.loader import Settings
from llamasup.config.target import Target
from llamasup.errors import Code, Refusal
from llamasup.fleet.actions import Actions
from llamasup.fleet.batch_hours import BatchHours
from llamasup.fleet.overrides import Overrides, read_overrides, write_overrides
from llamasup.fleet.waking import Waker
from llamasup.fleet.warm_up import StartupLoads
from llamasup.history.records import Records
from llamasup.policy.pause import MANUAL
from llamasup.policy.reason import Reason
from llamasup.supervisor.host import OwnHost
from llamasup.supervisor.lender import Lender
from llamasup.supervisor.measurements import Measurements
from llamasup.supervisor.pauser import Pauser
from llamasup.supervisor.saved_slots import Store
from llamasup.supervisor.supervisor import Supervisor
from llamasup.supervisor.swap_costs import SwapCosts
from llamasup.system.tasks import Tasks, keep_running


class Fleet:
    def __init__(self, settings: Settings) -> None:
        config = settings.config
        measurements = Measurements(config.state_dir)
        self.settings = settings
        self.overrides = read_overrides(config.state_dir)
        self.run_folder = config.state_dir / "run"
        self.services = Services()
        self.history = self.services.history
        self.changes = self.services.changes
        self.pauser = Pauser(config.pause.patience, self.history, self.changes.notify)
        saved_slots = Store(config.state_dir, config.warm_return)
        lender = Lender(config.state_dir, self.history, self.changes)
        swap_costs = SwapCosts(config.state_dir)
        self.host = OwnHost(
            self.history,
            self.changes,
            self.pauser,
            lender,
            measurements,
            saved_slots,
            swap_costs,
            self.is_in_maintenance,
        )
        self.backends: dict[str, Backend] = {}  # of every server, in the order of the config
        self.supervisors: dict[str, Supervisor] = {}  # of this host's servers
        self.winding_down: list[Supervisor] = []  # of those that a reload has removed or replaced, until they stop
        self.peers: dict[str, Peer] = {}  # by host
        self.peer_of: dict[str, Peer] = {}  # by server
        # `url_backends` keeps servers that have left the config, since they may still have calls running.
        self.url_backends: dict[str, UrlBackend] = {}
        self.known_models = KnownModels(config.state_dir)
        self.records = Records(config.state_dir, config.history, self.history)
        self.batch_hours = BatchHours(self.host.schedule, self.history)
        self.tasks = Tasks()
        self.actions = Actions(self.tasks)
        self.history.event_listeners.append(self.actions.on_event)
        self.startup_loads = StartupLoads(self.actions)
        self.refused_reload: list[str] = []  # the first few errors of the last reload, if it was refused
        self.waker = Waker(lambda: self.settings, self.history, self.tasks)
        self._changing_overrides = asyncio.Lock()

    async def open(self) -> None:
        """Restores the state that the previous daemon left on disk. The fleet has no servers until its first reload."""
        shutil.rmtree(self.run_folder, ignore_errors=True)
        self.pauser.pause_until(self.overrides.paused_until)
        await self.host.saved_slots.open()
        self.tasks.start(keep_running(self.records.keep_writing))
        self.tasks.start(keep_running(self.host.saved_slots.keep_sweeping))

    async def stop(self) -> None:
        await self.tasks.cancel()
        await asyncio.gather(*(supervisor.stop() for supervisor in self.supervisors.values()))
        await asyncio.gather(*(backend.close() for backend in self.url_backends.values()), self.services.http.close())
        await self.records.close()

    async def change_overrides(self, change: Callable[[Overrides], Overrides]) -> bool:
        """Applies `change` to the current overrides, stores the result, and returns whether anything changed.

        Concurrent changes run one after another. If `change` raises, or the file cannot be written, the error
        propagates and nothing changes.
        """
        # Shielded, so that a client's disconnect cannot stop the change half-way.
        return await asyncio.shield(self._change_overrides(change))

    async def wait_for_first_heartbeats(self) -> None:
        """Waits until the first heartbeat request to each peer has succeeded or failed.

        Until then, an unknown name may still turn out to be a peer's model.
        """
        for peer in list(self.peers.values()):
            await peer.has_been_asked.wait()

    def supervisor(self, name: str) -> Supervisor:
        """Returns the supervisor of this host's server `name`, or raises a Refusal if a reload has removed it."""
        if name not in self.supervisors:
            raise Refusal(Code.NO_TARGET, f"{name} was taken out of the config.")
        return self.supervisors[name]

    def real_target(self, target: Target) -> Target:
        """Returns the target with the model's own name in place of an alias."""
        backend = self.backends.get(target.server)
        return Target(target.server, backend.real_names.get(target.model, target.model)) if backend else target

    def is_in_maintenance(self, target: Target) -> bool:
        names = self.overrides.maintenance
        return bool(names) and (target.server in names or bool(self.maintenance_names_of(target)))

    def maintenance_names_of(self, target: Target) -> set[str]:
        """Returns the names under which the target itself is out. A reload may since have made one an alias."""
        on_its_server = (name for name in self.overrides.maintenance if Target.parse(name).server == target.server)
        return {name for name in on_its_server if self.real_target(Target.parse(name)) == self.real_target(target)}

    def why_held(self, target: Target) -> Reason | None:
        """Says why background work is paused on the target. It returns None if it is not paused."""
        backend = self.backends.get(target.server)
        return backend.why_held(target) if backend else None

    def why_no_batch_line_may_start(self) -> Reason | None:
        return self.pauser.why() if self.pauser.hold == MANUAL else self.batch_hours.why_closed

    async def _change_overrides(self, change: Callable[[Overrides], Overrides]) -> bool:
        async with self._changing_overrides:
            overrides = change(self.overrides)
            await asyncio.to_thread(write_overrides, self.settings.config.state_dir, overrides)
            has_changed = overrides != self.overrides
            has_maintenance_changed = overrides.maintenance != self.overrides.maintenance
            self.overrides = overrides
            self.pauser.pause_until(overrides.paused_until)
            if has_maintenance_changed:
                self.startup_loads.call_off_the_unwanted()
                for supervisor in self.supervisors.values():
                    supervisor.on_maintenance_changed()
            self.changes.notify()
            return has_changed
