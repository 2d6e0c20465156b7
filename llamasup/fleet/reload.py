"""Applies a new plan to a fleet, at the daemon's start and at each reload.

`_prepare` does everything that can fail, and changes nothing that a request can see. `_commit` cannot fail and never
waits, so a request sees either all the old settings or all the new ones. `_settle` then waits for the servers, and
cleans up. Only after that does the daemon open, close or move the servers' own ports.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from llamasup.backends.base import Backend
from llamasup.backends.local import LocalBackend
from llamasup.backends.peer import PeerBackend
from llamasup.backends.peer_host import Peer
from llamasup.backends.url import UrlBackend
from llamasup.backends.url_access import UrlAccess, read_access
from llamasup.config.loader import Settings
from llamasup.config.schema import HostedServer, UrlServer
from llamasup.config.target import Target
from llamasup.fleet.engines import Engines
from llamasup.fleet.fleet import Fleet
from llamasup.fleet.plan import Plan
from llamasup.fleet.warm_up import warm_up
from llamasup.history.history import Became, Topic
from llamasup.supervisor.supervisor import Supervisor
from llamasup.system.tasks import keep_running, log_bugs


@dataclass
class _Prepared:
    plan: Plan
    access: dict[str, UrlAccess]
    engines: Engines
    new_supervisors: dict[str, Supervisor] = field(default_factory=dict)
    fingerprints_before: dict[str, dict[str, str]] = field(default_factory=dict)  # by server and model


class Reloader:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._engines = Engines()
        self._peer_backends: dict[str, PeerBackend] = {}
        self._changing = asyncio.Lock()

    def running_plan(self) -> Plan:
        """Returns the plan that is running now, including any weights files that have appeared since it was read."""
        return self._engines.as_plan(self._fleet.settings)

    async def apply(self, plan: Plan, on_commit: Callable[[Settings], None]) -> None:
        """Applies all of the plan, or else raises LlamasupError and applies none of it.

        `on_commit` is called with the new settings as they take effect, before any request can see them.
        """
        async with self._changing:
            prepared = await self._prepare(plan)
            self._commit(prepared)
            on_commit(plan.settings)
            await self._settle(prepared)

    async def _prepare(self, plan: Plan) -> _Prepared:
        fleet = self._fleet
        access = await asyncio.to_thread(_read_all_access, plan.settings)
        engines = await self._engines.prepare_for(plan, fleet)
        prepared = _Prepared(plan, access, engines)
        # Nothing can fail from here on. New servers start now, so that they are ready when requests first see them.
        for name in plan.settings.hosted_servers:
            engine = engines.of(name)
            if name not in fleet.supervisors or fleet.supervisors[name].engine is not engine:
                prepared.new_supervisors[name] = Supervisor(engine, plan.settings, fleet.host)
                prepared.new_supervisors[name].start()
        starting = prepared.new_supervisors.values()
        try:
            await asyncio.gather(*(supervisor.wait_until_settled() for supervisor in starting))
        except asyncio.CancelledError:
            # The daemon is stopping. These supervisors are not in the fleet yet, so nothing else would stop them.
            await asyncio.gather(*(supervisor.stop() for supervisor in starting))
            raise
        return prepared

    def _commit(self, prepared: _Prepared) -> None:
        fleet = self._fleet
        settings = prepared.plan.settings
        fleet.settings = settings
        fleet.pauser.adopt(settings.config.pause.patience)
        fleet.batch_hours.adopt(settings.config.pause.batch_hours)
        fleet.records.settings = settings.config.history
        fleet.host.saved_slots.settings = settings.config.warm_return
        self._commit_peers(settings)
        self._commit_own_servers(prepared)
        fleet.backends = {name: self._backend_for(name, prepared) for name in settings.config.servers}
        self._peer_backends = {name: self._peer_backends[name] for name in fleet.peer_of}
        fleet.startup_loads.call_off_the_unwanted()
        fleet.actions.dismiss_failures(self._is_removed)
        fleet.changes.notify()

    def _is_removed(self, target: Target) -> bool:
        supervisor = self._fleet.supervisors.get(target.server)
        return not supervisor or target.model not in supervisor.models.by_name

    def _commit_peers(self, settings: Settings) -> None:
        fleet = self._fleet
        names = [name for name in settings.config.hosts if name != settings.host]
        for name in fleet.peers.keys() - names:
            fleet.peers.pop(name).is_removed = True
            fleet.history.record(Topic.HOST, name, Became.REMOVED, "a reload took it out of the config")
        for name in names:
            if name not in fleet.peers:
                fleet.peers[name] = Peer(name, settings, fleet.services, fleet.known_models)
                fleet.tasks.start(keep_running(fleet.peers[name].keep_beating))
            fleet.peers[name].adopt(settings)
        fleet.peer_of = {
            name: fleet.peers[server.host]
            for name, server in settings.config.servers.items()
            if isinstance(server, HostedServer) and server.host in fleet.peers
        }

    def _commit_own_servers(self, prepared: _Prepared) -> None:
        fleet = self._fleet
        plan = prepared.plan
        for name, supervisor in fleet.supervisors.items():
            if name in prepared.new_supervisors or name not in plan.settings.hosted_servers:
                fleet.startup_loads.call_off_all_on(name)
                fleet.winding_down.append(supervisor)
                fleet.tasks.start(self._wind_down(supervisor))
                continue
            prepared.fingerprints_before[name] = supervisor.models.fingerprints
            prepared.engines.adopt(name, plan)
            supervisor.adopt(plan.settings)
        supervisors = fleet.supervisors | prepared.new_supervisors
        fleet.supervisors = {name: supervisors[name] for name in plan.settings.hosted_servers}
        self._engines = prepared.engines

    async def _wind_down(self, supervisor: Supervisor) -> None:
        try:
            await supervisor.wind_down()
        finally:
            self._fleet.winding_down.remove(supervisor)

    def _backend_for(self, name: str, prepared: _Prepared) -> Backend:
        """Returns the backend for the server `name`. This is the one place that chooses the kind of backend."""
        fleet = self._fleet
        server = prepared.plan.settings.config.servers[name]
        if isinstance(server, UrlServer):
            if name in fleet.url_backends:
                fleet.url_backends[name].adopt(server, prepared.access[name])
            else:
                fleet.url_backends[name] = UrlBackend(name, server, prepared.access[name], fleet.services)
            return fleet.url_backends[name]
        if name in fleet.supervisors:
            return LocalBackend(fleet.supervisors[name], fleet.services)
        if name in self._peer_backends:
            self._peer_backends[name].adopt(server, fleet.peer_of[name])
        else:
            self._peer_backends[name] = PeerBackend(name, server, fleet.peer_of[name], fleet.services)
        return self._peer_backends[name]

    async def _settle(self, prepared: _Prepared) -> None:
        fleet = self._fleet
        with log_bugs("deleting old saved conversations"):  # the reload has taken effect, and must not seem refused
            await fleet.host.saved_slots.sweep()
        await asyncio.gather(*(supervisor.wait_until_settled() for supervisor in fleet.supervisors.values()))
        await self._engines.tidy_caches()
        for name, supervisor in fleet.supervisors.items():
            fleet.tasks.start(warm_up(supervisor, fleet.startup_loads, prepared.fingerprints_before.get(name, {})))
        fleet.tasks.start(self._engines.announce_builds())


def _read_all_access(settings: Settings) -> dict[str, UrlAccess]:
    servers = settings.config.servers.items()
    return {name: read_access(server) for name, server in servers if isinstance(server, UrlServer)}
