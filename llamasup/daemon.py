"""Wires the parts together, and runs them from the start to a signal."""

import asyncio
import gc
import logging
import resource
import signal
from collections.abc import Callable
from contextlib import AsyncExitStack

import uvloop
from aiohttp import web

from llamasup import __version__
from llamasup.api.access import Access
from llamasup.api.admin import Admin
from llamasup.api.batches import BatchRoutes
from llamasup.api.body_reader import Intake
from llamasup.api.connections import Connections
from llamasup.api.dashboard import Dashboard
from llamasup.api.explain import Explain
from llamasup.api.files import FileRoutes
from llamasup.api.gate import Door
from llamasup.api.inference import Inference
from llamasup.api.loading import Loading
from llamasup.api.metrics import Metrics
from llamasup.api.model_events import ModelEvents
from llamasup.api.models import Models
from llamasup.api.ports import Ports
from llamasup.api.router_port import RouterPort
from llamasup.batch.runner import Runner
from llamasup.config.loader import Settings
from llamasup.dispatch.dispatcher import Dispatcher
from llamasup.errors import ConfigError, LlamasupError, Problem, errors_in
from llamasup.fleet.fleet import Fleet
from llamasup.fleet.plan import Plan, objections_to_reload, read_plan
from llamasup.reports.requests import queues
from llamasup.reports.status import Json, fleet_status, status_line
from llamasup.system.contact import Contact, published
from llamasup.system.files import exclusive_state_dir
from llamasup.system.logs import Tail
from llamasup.system.systemd import Notifier, given_sockets
from llamasup.system.tasks import Tasks

log = logging.getLogger(__name__)

MAX_OPEN_FILES = 65536


def run(read_settings: Callable[[], Settings], on_ready: Callable[[], None] | None = None) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until we can reload, and not die of it
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, MAX_OPEN_FILES)), hard))
    settings = read_settings()

    async def main() -> None:
        await Daemon(read_plan(settings), read_settings).run(on_ready)

    with exclusive_state_dir(settings.config.state_dir):
        uvloop.run(main())


class Daemon:
    def __init__(self, plan: Plan, read_settings: Callable[[], Settings]) -> None:
        self._plan, self._read_settings = plan, read_settings
        self._fleet = Fleet(plan.settings)
        self._dispatcher = Dispatcher(self._fleet)
        self._batches = Runner(self._dispatcher)
        self._access = Access(plan.settings)
        self._log_tail = Tail()
        self._metrics = Metrics(self._dispatcher, self.status)
        self._dashboard = Dashboard(self._dispatcher, self._access, self.status, self._log_tail)
        self._model_events = ModelEvents(self._fleet, self._access)
        self._intake = Intake(lambda: self._fleet.settings.config.limits)
        self._connections = Connections(self._client_timeout)
        self._ports = Ports(self._app_for, self._connections, given_sockets())
        self._systemd = Notifier()
        self._tasks = Tasks()
        self._reloading = asyncio.Lock()
        self._must_stop = asyncio.Event()

    async def run(self, on_ready: Callable[[], None] | None) -> None:
        loop, settings = asyncio.get_running_loop(), self._plan.settings
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._on_stop_signal)
        async with AsyncExitStack() as stack:
            stack.enter_context(self._log_tail.listening())
            _log_problems(self._plan.problems)
            stack.push_async_callback(self._fleet.stop)
            await self._batches.open()
            stack.push_async_callback(self._batches.close)
            stack.push_async_callback(self._tasks.cancel)
            stack.push_async_callback(self._ports.close)
            self._ports.reserve(settings)
            contact = Contact(settings.config.listen.local_url, self._access.own_key)
            stack.enter_context(published(contact, settings.config.state_dir))
            await self._fleet.start(self._plan)
            await self._batches.start()
            await self._ports.serve(settings)
            self._tasks.start(self._connections.keep_sweeping())
            self._tasks.start(self._systemd.keep_informed(self._status_line))
            loop.add_signal_handler(signal.SIGHUP, lambda: self._tasks.start(self._reload_quietly()))
            _spare_the_collector()
            log.info("llamasup %s is ready on %s, as the host %s", __version__, settings.config.listen, settings.host)
            self._systemd.send("READY=1", status_line(self._fleet))
            if on_ready:
                on_ready()
            await self._must_stop.wait()
            await self._drain()

    async def status(self) -> Json:
        return await fleet_status(self._fleet) | {
            "queues": queues(self._fleet),
            "breakers": self._dispatcher.breakers.open_ones(),
            "batches": self._batches.summaries(),
        }

    async def reload(self) -> list[Problem]:
        """Applies all of the change or, if there is an error among the problems, none of it."""
        return await asyncio.shield(self._reload())  # a client that leaves must not stop it half-way

    def _app_for(self, server: str | None) -> web.Application:
        dispatcher, intake = self._dispatcher, self._intake
        routes = [*Inference(dispatcher, intake, server).routes(), *Models(dispatcher, server).routes()]
        routes += Loading(self._fleet, intake, server).routes()
        if server:
            routes += [*self._model_events.routes(server), *RouterPort(self._fleet, server).routes()]
        else:
            routes += Admin(dispatcher, intake, self.status, self.reload).routes()
            routes += [*Explain(dispatcher).routes(), *self._metrics.routes(), *self._dashboard.routes()]
            routes += FileRoutes(self._batches, self._client_timeout).routes()
            routes += BatchRoutes(self._batches, intake).routes()
        return Door(dispatcher, self._access, self._connections).app(routes)

    def _client_timeout(self) -> float:
        return self._fleet.settings.config.limits.client_timeout

    async def _reload_quietly(self) -> None:
        await self.reload()

    async def _reload(self) -> list[Problem]:
        async with self._reloading:
            path = self._plan.settings.document.path
            try:
                if self._must_stop.is_set():
                    raise LlamasupError("llamasup is stopping")
                plan, problems = await asyncio.to_thread(self._read_change)
                if not errors_in(problems):
                    await self._apply(plan)
            except LlamasupError as error:
                self._ports.release_reserved()
                problems = error.problems if isinstance(error, ConfigError) else [Problem(path, None, str(error))]
        _log_problems(problems)
        if errors_in(problems):
            self._fleet.history.record("reload", path.name, "refused", "not reloaded; nothing changed", logging.ERROR)
        else:
            self._fleet.history.record("reload", path.name, "applied", "reloaded")
        return problems

    def _read_change(self) -> tuple[Plan, list[Problem]]:
        plan = read_plan(self._read_settings())
        catalogs = {name: server.controller.catalog for name, server in self._fleet.local.items()}
        return plan, [*plan.problems, *objections_to_reload(Plan(self._plan.settings, catalogs), plan)]

    async def _apply(self, plan: Plan) -> None:
        self._ports.reserve(plan.settings)
        await self._fleet.adopt(plan)
        self._plan = plan
        self._access.adopt(plan.settings)
        await self._ports.serve(plan.settings)

    def _on_stop_signal(self) -> None:
        if self._must_stop.is_set():  # a second signal does not wait
            self._dispatcher.interrupt_all()
        self._must_stop.set()

    async def _drain(self) -> None:
        self._dashboard.close()
        self._model_events.close()
        await self._batches.stop()  # first: its lines can run again, so none is worth waiting for
        running = len(self._fleet.history.running)
        log.info("stopping, with %d requests to finish", running)
        self._systemd.send("STOPPING=1", f"Stopping; {running} requests to finish")
        async with self._reloading:
            self._ports.stop_accepting()
        await self._dispatcher.drain(self._fleet.settings.config.drain_timeout)

    def _status_line(self) -> str:
        return "" if self._must_stop.is_set() else status_line(self._fleet)


def _spare_the_collector() -> None:
    """Python's defaults walk every imported object again and again under load."""
    gc.freeze()
    gc.set_threshold(10_000)
    gc.enable()


def _log_problems(problems: list[Problem]) -> None:
    for problem in problems:
        log.log(logging.ERROR if problem.severity == "error" else logging.WARNING, "%s", problem)
