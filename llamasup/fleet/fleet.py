"""Every server and peer that this daemon can use, and the changing of them while it runs."""

import asyncio
import logging
import shutil
from collections.abc import Iterator
from dataclasses import replace

from llamasup.backends.local import LocalServer
from llamasup.backends.peer import Peer
from llamasup.backends.relay import new_session
from llamasup.backends.url import RemoteServer
from llamasup.config.loader import Settings
from llamasup.config.schema import OwnedServer, Priority, UrlServer
from llamasup.errors import Code, LlamasupError, Refusal
from llamasup.fleet.overrides import Overrides, read_overrides, write_overrides
from llamasup.fleet.plan import Plan
from llamasup.history.history import History
from llamasup.llama.build import Build
from llamasup.llama.catalog import Catalog, Model, with_found_weights
from llamasup.llama.child import Child
from llamasup.llama.fit import FIXES_PLACEMENT
from llamasup.llama.vectors import vector_warning
from llamasup.policy.hosts import Health
from llamasup.policy.reason import Reason
from llamasup.protocol.call import Backend
from llamasup.supervisor._controller import Controller, Services
from llamasup.supervisor.measurements import Measurements
from llamasup.supervisor.pauser import Pauser
from llamasup.supervisor.saved_slots import Store
from llamasup.system.tasks import Changes, Tasks

log = logging.getLogger(__name__)

LOOK_FOR_WEIGHTS_SECONDS = 5


class Fleet:
    def __init__(self, settings: Settings) -> None:
        config = settings.config
        self.settings = settings
        self.overrides = read_overrides(config.state_dir)
        measurements = Measurements(config.state_dir)
        self.history, self.changes = History(), Changes()
        self.pauser = Pauser(config.pause.patience, self.history, self.changes.notify)
        self.saved_slots = Store(config.state_dir, config.warm_return)
        self.services = Services(
            new_session(),
            self.history,
            self.pauser,
            measurements,
            self.changes,
            self.saved_slots,
            self._models_in_ram,
            self._children_in_ram,
        )
        self.local: dict[str, LocalServer] = {}
        self.remote: dict[str, RemoteServer] = {}
        self.peers: dict[str, Peer] = {}
        self._heartbeats: dict[str, asyncio.Task[None]] = {}
        self._named_builds: dict[str, Build] = {}  # by server, as the log last gave them
        self._tasks = Tasks()
        self._changing = asyncio.Lock()

    async def start(self, plan: Plan) -> None:
        shutil.rmtree(self.settings.config.state_dir / "run", ignore_errors=True)
        self.pauser.pause_until(self.overrides.paused_until)
        await self.saved_slots.open()
        await self.adopt(plan)
        self._tasks.start(self.saved_slots.keep_sweeping())
        self._tasks.start(self._keep_looking_for_weights())

    async def stop(self) -> None:
        await self._tasks.cancel()
        await asyncio.gather(*(server.controller.stop() for server in self.local.values()))
        await asyncio.gather(*(server.close() for server in self.remote.values()), self.services.http.close())

    async def adopt(self, plan: Plan) -> None:
        """Requests see all of the old settings or all of the new. Only making the links can fail, and that is first."""
        async with self._changing:
            await asyncio.to_thread(self._update_links, list(plan.catalogs.values()))
            new = {
                name: LocalServer(Controller(catalog, plan.settings, self.services), self.services)
                for name, catalog in plan.catalogs.items()
                if name not in self.local
            }
            await asyncio.gather(*(server.controller.start() for server in new.values()))
            self.settings = plan.settings
            self.pauser.session.patience = plan.settings.config.pause.patience
            self._adopt_remote()
            self._adopt_peers()
            for name in self.local.keys() - plan.catalogs.keys():
                self._tasks.start(self._wind_down(self.local.pop(name)))
            for name, server in self.local.items():
                server.controller.adopt(plan.catalogs[name], plan.settings)
            self.local = {name: self.local.get(name) or new[name] for name in plan.catalogs}
            self.changes.notify()
            await self.saved_slots.adopt(plan.settings.config.warm_return)
            await asyncio.gather(*(server.controller.settled() for server in self.local.values()))
            for name, server in self.local.items():
                self._tasks.start(self._warm_up(server, is_new=name in new))
            self._tasks.start(self._name_builds())

    async def change_overrides(self, **changes: object) -> None:
        async with self._changing:
            overrides: Overrides = replace(self.overrides, **changes)  # type: ignore[arg-type]
            await asyncio.to_thread(write_overrides, self.settings.config.state_dir, overrides)
            self.overrides = overrides
        self.pauser.pause_until(overrides.paused_until)
        self.changes.notify()

    def own_server(self, name: str) -> LocalServer:
        if name not in self.local:
            raise Refusal(Code.NO_TARGET, f"{name} was taken out of the config.")
        return self.local[name]

    def backend(self, target: str) -> Backend | None:
        name = target.partition("/")[0]
        return self.local.get(name) or self.peer_with(name) or self._remote_if_configured(name)

    def peer_with(self, server_name: str) -> Peer | None:
        server = self.settings.config.servers.get(server_name)
        return self.peers.get(server.host or "") if isinstance(server, OwnedServer) else None

    def model_names(self, server_name: str) -> Iterator[tuple[str, str]]:
        """Each name and alias that we know a server to have, with the model's own name."""
        if server := self.local.get(server_name):
            yield from ((name, model.name) for name, model in server.controller.catalog.by_any_name.items())
        elif (peer := self.peer_with(server_name)) and peer.news and server_name in peer.news.servers:
            for name, news in peer.news.servers[server_name].models.items():
                yield from ((spelling, name) for spelling in (name, *news.aliases))

    def has_model(self, target: str) -> bool:
        server, _, model = target.partition("/")
        return any(spelling == model for spelling, _ in self.model_names(server))

    def real_target(self, target: str) -> str:
        """With the model's own name for an alias."""
        server, _, model = target.partition("/")
        return next((f"{server}/{real}" for spelling, real in self.model_names(server) if spelling == model), target)

    def is_in_maintenance(self, target: str) -> bool:
        names = self.overrides.maintenance
        return bool(names) and not names.isdisjoint((target, self.real_target(target), target.partition("/")[0]))

    def why_held(self, target: str) -> Reason | None:
        """Why background work stands still there, if it does."""
        name, _, model = target.partition("/")
        if local := self.local.get(name):
            return self.pauser.why() if local.controller.paused.is_running else None
        peer = self.peer_with(name)
        if peer and peer.health.state is Health.UP and (found := peer.find(name, model)) and found[1].held:
            return Reason("peer_paused", f"on {peer.name}, {found[1].held}")
        return None

    def _models_in_ram(self) -> list[Model]:
        """Those that compute from system RAM, wholly or in part."""
        return [
            child.model
            for controller in (server.controller for server in self.local.values())
            for child in controller.children.values()
            if not controller.guard.memory.devices or child.model.options.keys() & FIXES_PLACEMENT
        ]

    def _children_in_ram(self) -> list[Child]:
        return [
            child
            for controller in (server.controller for server in self.local.values())
            for child in controller.children.values()
            if not controller.guard.memory.used_by(child.model.options).devices
        ]

    def _remote_if_configured(self, name: str) -> RemoteServer | None:
        return self.remote[name] if isinstance(self.settings.config.servers.get(name), UrlServer) else None

    def _adopt_remote(self) -> None:
        """One that has left the config stays here, out of reach, for the calls that it still has."""
        for name, server in self.settings.config.servers.items():
            if isinstance(server, UrlServer) and name in self.remote:
                self.remote[name].adopt(server)
            elif isinstance(server, UrlServer):
                self.remote[name] = RemoteServer(name, server, self.services)

    def _adopt_peers(self) -> None:
        names = [name for name in self.settings.config.hosts if name != self.settings.host]
        for name in self.peers.keys() - names:
            del self.peers[name]
            self._heartbeats.pop(name).cancel()
        for name in names:
            if name not in self.peers:
                self.peers[name] = Peer(name, self.settings, self.services)
                self._heartbeats[name] = self._tasks.start(self.peers[name].keep_beating())
            self.peers[name].settings = self.settings

    def _update_links(self, catalogs: list[Catalog]) -> None:
        for catalog in catalogs:
            server = self.local.get(catalog.server_name)
            children = list(server.controller.children.values()) if server else []
            catalog.cache.update(catalog.links, frozenset(path for c in children for path in c.model.weights.links))
            for stray in catalog.strays():
                log.warning("%s: no preset names %s; it is left alone, and not served", catalog.server_name, stray)

    async def _wind_down(self, server: LocalServer) -> None:
        try:
            server.controller.close()
            while not server.controller.is_idle:
                await self.changes.wait()
        finally:
            await server.controller.stop()

    async def _warm_up(self, server: LocalServer, *, is_new: bool) -> None:
        """Has every verdict ready before it is needed, and loads what the presets want at start-up."""
        controller = server.controller
        catalog = controller.catalog
        if controller.routers.down:
            return
        for model in catalog.available.values():
            if refusal := controller.guard.too_large(model, await controller.guard.verdict(model)):
                log.warning("%s", refusal)
        wanted = [name for name, model in catalog.available.items() if model.preset.load_on_startup]
        if not is_new or catalog.server.standby_for:
            return
        for name in wanted[catalog.server.models_max :]:
            log.warning("%s/%s: load-on-startup is ignored, since models_max is reached", controller.name, name)
        for name in wanted[: catalog.server.models_max]:
            try:
                await server.load(name, Priority.BACKGROUND)
            except LlamasupError as error:
                log.error("load-on-startup: %s", error)

    async def _name_builds(self) -> None:
        """Logs each server's llama.cpp when it is new, and warns once of each that is slower than it could be."""
        warned = set()
        for name, server in list(self.local.items()):
            build = server.controller.catalog.build
            if self._named_builds.get(name) is build:
                continue
            self._named_builds[name] = build
            log.info("%s: runs llama.cpp %s, from %s", name, build.name, build.binary)
            warning = server.controller.build_warning = await asyncio.to_thread(vector_warning, build)
            if warning and warning not in warned:
                warned.add(warning)
                log.warning("%s", warning)

    async def _keep_looking_for_weights(self) -> None:
        """A download that finishes, or a disk that is mounted late, needs no reload."""
        while True:
            await asyncio.sleep(LOOK_FOR_WEIGHTS_SECONDS)
            for server in list(self.local.values()):
                if any(model.weights.missing for model in server.controller.catalog.models.values()):
                    await self._look_for_weights(server.controller)

    async def _look_for_weights(self, controller: Controller) -> None:
        async with self._changing:
            catalog = await asyncio.to_thread(with_found_weights, controller.catalog, self.settings.config.hub_cache)
            if found := catalog.available.keys() - controller.catalog.available.keys():
                try:
                    await asyncio.to_thread(self._update_links, [catalog])
                except LlamasupError as error:
                    log.warning("%s", error)
                    return
                log.info("%s: found the weights of %s", controller.name, ", ".join(sorted(found)))
                controller.adopt(catalog, self.settings)
