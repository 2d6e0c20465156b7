"""Connects the daemon's parts, and runs them until a signal stops the daemon."""

import asyncio
import gc
import logging
import os
import resource
import signal
import warnings
from collections.abc import Callable, Collection
from contextlib import AsyncExitStack, suppress

import psutil
import uvloop
from aiohttp import BadContentDispositionHeader, BadContentDispositionParam, web

from llamasup import __version__
from llamasup.api.access import Access, Audience
from llamasup.api.admin import AdminRoutes
from llamasup.api.batches import BatchRoutes
from llamasup.api.body_reader import BodyReader
from llamasup.api.connections import Connections
from llamasup.api.dashboard import Dashboard
from llamasup.api.file_changes import FileChangeRoutes
from llamasup.api.files import FileRoutes
from llamasup.api.gate import RequestGate
from llamasup.api.inference import InferenceRoutes
from llamasup.api.model_events import ModelEvents
from llamasup.api.models import ModelRoutes
from llamasup.api.ports import Ports
from llamasup.api.reports import ReportRoutes
from llamasup.api.router_port import RouterPortRoutes
from llamasup.batch.runner import Runner
from llamasup.config.loader import Settings
from llamasup.dispatch.dispatcher import Dispatcher
from llamasup.errors import ConfigError, LlamasupError, Problem, errors_in
from llamasup.fleet.fleet import Fleet
from llamasup.fleet.objections import objections_to_reload
from llamasup.fleet.plan import Plan, read_plan
from llamasup.fleet.reload import Reloader
from llamasup.history.history import Became, Topic
from llamasup.protocol.views.status import StatusView
from llamasup.reports.status import status_line, status_view
from llamasup.system.contact import Contact, published
from llamasup.system.files import exclusive_state_dir
from llamasup.system.interrupt import Interruptible
from llamasup.system.logs import Tail
from llamasup.system.systemd import Notifier, given_sockets
from llamasup.system.tasks import Tasks, keep_running, log_bugs
from llamasup.system.tools import TOOLS

log = logging.getLogger(__name__)

MAX_OPEN_FILES = 65536
SHOWN_RELOAD_ERRORS = 3


def run(read_settings: Callable[[], Settings], on_ready: Callable[[], None] | None = None) -> None:
    """Runs a daemon until a signal stops it.

    `read_settings` is called at the start and at each reload. `on_ready` is called once the daemon serves requests.
    """
    # SIGHUP would kill the process before the reload handler is installed.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, _exit_before_start)  # until the event loop installs its own handler
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, MAX_OPEN_FILES)), hard))
    _silence_form_warnings()
    settings = read_settings()

    async def main() -> None:
        plan = read_plan(settings)
        try:
            await Daemon(settings, read_settings).run(plan, on_ready)
        finally:
            TOOLS.end_all()

    with exclusive_state_dir(settings.config.state_dir):
        uvloop.run(main())


def _exit_before_start(*_: object) -> None:
    TOOLS.end_all()
    for tool in psutil.Process().children():  # the signal may have come between a tool's start and its tracking
        with suppress(OSError):
            os.killpg(tool.pid, signal.SIGKILL)
    raise SystemExit


class _StoppedWhileStarting(Exception):
    pass


class Daemon:
    def __init__(self, settings: Settings, read_settings: Callable[[], Settings]) -> None:
        self._read_settings = read_settings
        self._fleet = Fleet(settings)
        self._reloader = Reloader(self._fleet)
        self._dispatcher = Dispatcher(self._fleet)
        self._batches = Runner(self._fleet, self._dispatcher)
        self._access = Access(settings)
        self._bodies = BodyReader(lambda: self._fleet.settings.config.limits)
        self._log_tail = Tail()
        self._reports = ReportRoutes(self._fleet, self._dispatcher, self._bodies, self._status)
        self._dashboard = Dashboard(self._fleet, self._dispatcher, self._access, self._status, self._log_tail)
        self._model_events = ModelEvents(self._fleet, self._access)
        self._connections = Connections(self._client_timeout)
        self._ports = Ports(self._app_for, self._connections, given_sockets())
        self._systemd = Notifier()
        self._tasks = Tasks()
        self._reloading = asyncio.Lock()
        self._must_stop = asyncio.Event()
        self._starting: set[Interruptible] = set()

    async def run(self, plan: Plan, on_ready: Callable[[], None] | None) -> None:
        loop = asyncio.get_running_loop()
        config = plan.settings.config
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._on_stop_signal)
        async with AsyncExitStack() as stack:
            stack.enter_context(self._log_tail.listening())
            _log_problems(plan.problems)
            stack.push_async_callback(self._fleet.stop)
            await self._batches.open()
            stack.push_async_callback(self._batches.close)
            stack.push_async_callback(self._tasks.cancel)
            stack.push_async_callback(self._ports.close)
            self._ports.reserve(plan.settings)
            stack.enter_context(published(Contact(config.listen.local_url, self._access.own_key), config.state_dir))
            await self._dashboard.recall()
            history = self._fleet.history
            history.record(Topic.DAEMON, "llamasup", Became.UP, f"version {__version__} starts", logging.DEBUG)
            stack.callback(history.record, Topic.DAEMON, "llamasup", Became.STOPPED, "stopped", logging.DEBUG)
            await self._fleet.open()
            try:
                with Interruptible(self._starting):
                    await self._reloader.apply(plan, on_commit=self._on_new_settings)
            except _StoppedWhileStarting:
                return
            await self._batches.start()
            await self._ports.serve(plan.settings)
            self._tasks.start(keep_running(self._connections.keep_sweeping))
            self._tasks.start(keep_running(self._fleet.host.lender.keep_watching))
            self._tasks.start(self._systemd.keep_informed(self._status_line))
            loop.add_signal_handler(signal.SIGHUP, lambda: self._tasks.start(self._on_reload_signal()))
            _tune_gc()
            log.info("llamasup %s is ready on %s, as the host %s", __version__, config.listen, plan.settings.host)
            self._systemd.send("READY=1", status_line(self._fleet))
            if on_ready:
                on_ready()
            await self._must_stop.wait()
            await self._drain()

    def _app_for(self, server: str | None) -> web.Application:
        """Returns the web application for the port that belongs to `server`, or for the main port if that is None."""
        fleet = self._fleet
        models = ModelRoutes(fleet, self._dispatcher, self._bodies, server)
        for_clients = InferenceRoutes(fleet, self._dispatcher, self._bodies, server).routes() + models.client_routes()
        for_admins = models.routes()
        if server:
            own_port = RouterPortRoutes(fleet, server)
            for_clients += own_port.client_routes() + self._model_events.routes(server)
            for_admins += own_port.routes()
        else:
            admin = AdminRoutes(fleet, self._dispatcher, self._bodies, self._reload)
            for_clients += admin.client_routes() + self._reports.client_routes()
            for_clients += FileRoutes(self._batches, self._client_timeout).routes()
            for_clients += BatchRoutes(self._batches, self._bodies).routes()
            for_admins += admin.routes() + self._reports.routes() + self._dashboard.routes()
            for_admins += FileChangeRoutes(fleet, self._access, self._bodies).routes()
        routes_for = {Audience.CLIENTS: for_clients, Audience.PAGES: models.page_routes(), Audience.ADMINS: for_admins}
        gate = RequestGate(self._dispatcher, self._access, self._connections)
        return gate.app(routes_for, server, fleet.settings.config.listen.port)

    async def _status(self) -> StatusView:
        return await status_view(self._fleet, self._dispatcher.breakers, self._batches.views())

    def _status_line(self) -> str:
        return "" if self._must_stop.is_set() else status_line(self._fleet)

    def _client_timeout(self) -> float:
        return self._fleet.settings.config.limits.client_timeout

    async def _on_reload_signal(self) -> None:
        await self._reload()

    async def _reload(self, emptied: Collection[str] = ()) -> list[Problem]:
        """Reloads the config, and returns the problems found. If any of them is an error, nothing is changed.

        `emptied` names the servers whose last model was removed on purpose. For these servers, it is not an error to
        have no model.
        """
        # Shielded, so that a client's disconnect cannot stop the reload.
        return await asyncio.shield(self._reload_and_record(emptied))

    async def _reload_and_record(self, emptied: Collection[str]) -> list[Problem]:
        path = self._fleet.settings.document.path
        async with self._reloading:
            try:
                problems = await self._apply_files(emptied)
            except ConfigError as error:
                problems = error.problems
            except (LlamasupError, OSError) as error:
                problems = [Problem(path, None, str(error))]
            self._ports.release_reserved()
        _log_problems(problems)
        self._fleet.refused_reload = list(map(str, errors_in(problems)[:SHOWN_RELOAD_ERRORS]))
        if errors_in(problems):
            text = "not reloaded; nothing changed"
            self._fleet.history.record(Topic.RELOAD, path.name, Became.REFUSED, text, logging.ERROR)
        else:
            self._fleet.history.record(Topic.RELOAD, path.name, Became.APPLIED, "reloaded")
        return problems

    async def _apply_files(self, emptied: Collection[str]) -> list[Problem]:
        if self._must_stop.is_set():
            raise LlamasupError("llamasup is stopping")
        plan, problems = await asyncio.to_thread(self._read_change, self._reloader.running_plan(), emptied)
        if not errors_in(problems):
            self._ports.reserve(plan.settings)
            await self._reloader.apply(plan, on_commit=self._on_new_settings)
            with log_bugs("opening the ports"):  # the reload has taken effect, and must not seem refused
                await self._ports.serve(plan.settings)
        return problems

    def _on_new_settings(self, settings: Settings) -> None:
        self._access.adopt(settings)
        self._dispatcher.breakers.on_reloaded()

    def _read_change(self, running: Plan, emptied: Collection[str]) -> tuple[Plan, list[Problem]]:
        plan = read_plan(self._read_settings())
        is_lent = self._fleet.host.lender.why() is not None
        return plan, [*plan.problems, *objections_to_reload(running, plan, is_lent=is_lent, emptied=emptied)]

    def _on_stop_signal(self) -> None:
        if self._must_stop.is_set():  # a second signal ends the running requests without waiting
            self._dispatcher.interrupt_all()
        self._must_stop.set()
        for scope in self._starting:
            scope.interrupt(_StoppedWhileStarting())

    async def _drain(self) -> None:
        self._dashboard.close()
        self._model_events.close()
        # Batches stop first. Their lines can run again after a restart, so they are not worth waiting for.
        await self._batches.stop()
        running = len(self._fleet.history.running)
        log.info("stopping, with %d requests to finish", running)
        self._systemd.send("STOPPING=1", f"Stopping; {running} requests to finish")
        async with self._reloading:
            self._ports.stop_accepting()
        await self._dispatcher.drain(self._fleet.settings.config.drain_timeout)


def _silence_form_warnings() -> None:
    """Stops aiohttp's warnings about the headers of an uploaded form.

    They would put a client's text into the log as it is, and Python remembers each text that it has warned of.
    """
    for category in (BadContentDispositionHeader, BadContentDispositionParam):
        warnings.filterwarnings("ignore", category=category)


def _tune_gc() -> None:
    """Keeps the garbage collector from walking every imported object again and again under load."""
    gc.freeze()
    gc.set_threshold(10_000)
    gc.enable()


def _log_problems(problems: list[Problem]) -> None:
    for problem in problems:
        log.log(logging.ERROR if problem.severity == "error" else logging.WARNING, "%s", problem)
