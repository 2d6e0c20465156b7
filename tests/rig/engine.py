"""An engine with no processes, for faults that llama.cpp cannot be made to have: any of its calls can raise."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass
from types import SimpleNamespace

from llamasup.config.endpoints import CHAT
from llamasup.config.loader import Settings
from llamasup.config.schema import Config, OwnedServer, Priority
from llamasup.engine.models import ModelSet, ModelSpec
from llamasup.history.history import History
from llamasup.history.trace import Trace
from llamasup.llama.devices import Memory
from llamasup.policy.stopwatch import Stopwatch
from llamasup.policy.vram import Estimate, Footprint
from llamasup.policy.waiting import Ticket
from llamasup.protocol.body import Body
from llamasup.protocol.call import Call
from llamasup.supervisor.host import OwnHost
from llamasup.supervisor.lender import Lender
from llamasup.supervisor.measurements import Measurements
from llamasup.supervisor.pauser import Pauser
from llamasup.supervisor.saved_slots import Store
from llamasup.supervisor.supervisor import Supervisor
from llamasup.supervisor.swap_costs import SwapCosts
from llamasup.system.tasks import ChangeSignal


class Faults:
    """Raises `error` once, at the next call whose name is `at`."""

    def __init__(self):
        self.at = None
        self.error = None

    def check(self, name):
        if name == self.at:
            self.at = None
            raise self.error


@dataclass(frozen=True, eq=False, kw_only=True)
class FakeSpec(ModelSpec):
    faults: Faults

    def estimate(self, *, on_gpu):
        self.faults.check("estimate")
        return Estimate(Footprint(1))


class FakeInstance:
    pid = 1
    slots = 1
    context_length = 2048
    shared_cache = None
    slot_files = None
    is_frozen = False
    frozen = Stopwatch()

    def __init__(self, spec):
        self.spec = spec
        self.in_flight = 0
        self.requests = 0
        self.is_well = True
        self.has_ended = False

    def pids(self):
        return [self.pid]

    async def wait_until_spawned(self):
        self.spec.faults.check("wait_until_spawned")

    async def wait_until_loaded(self, load_timeout):
        self.spec.faults.check("wait_until_loaded")

    async def watch(self, stall_timeout):
        self.spec.faults.check("watch")
        await asyncio.Event().wait()

    async def stop(self):
        self.spec.faults.check("stop")
        self.has_ended = True

    def kill(self):
        self.has_ended = True

    def mark_failed(self):
        self.is_well = False

    def thaw(self):
        pass

    async def wait_until_frozen(self):
        pass

    async def wait_until_gone(self):
        pass


class FakeEngine:
    down = None

    def __init__(self, folder, *names):
        self.faults = Faults()
        self.instances = []
        server = OwnedServer.model_construct(device="cpu", presets=folder, vram_wait=0)
        specs = {name: FakeSpec(name=name, fingerprint=name, faults=self.faults) for name in names}
        self.models = ModelSet("fake", server, specs, 0, Memory)
        self._is_ready = asyncio.Event()

    async def run(self, check_devices, on_change):
        await check_devices()
        self._is_ready.set()
        await asyncio.Event().wait()

    async def wait_until_ready(self):
        await self._is_ready.wait()

    async def look_at_files(self, names):
        self.faults.check("look_at_files")

    def restart(self):
        pass

    async def start(self, model):
        self.faults.check("start")
        self.instances.append(FakeInstance(self.models.by_name[model]))
        return self.instances[-1]


@asynccontextmanager
async def supervised(folder, *names):
    """Yields a real supervisor on a fake engine, with `ask(name)` to lease a model once."""
    config = Config(state_dir=str(folder))
    history = History()
    changes = ChangeSignal()
    pauser = Pauser(config.pause.patience, history, changes.notify)
    lender = Lender(folder, history, changes)
    store = Store(folder, config.warm_return)
    host = OwnHost(
        history, changes, pauser, lender, Measurements(folder), store, SwapCosts(folder), lambda target: False
    )
    engine = FakeEngine(folder, *names)
    supervisor = Supervisor(engine, Settings(config, None, "here"), host)

    async def ask(name):
        trace = Trace()
        ticket = Ticket(name, Priority.INTERACTIVE, trace.arrived)
        async with asyncio.timeout(30), supervisor.lease(ticket, Call(CHAT, Body(b"{}")), trace) as lease:
            return lease.instance

    supervisor.start()
    try:
        await supervisor.wait_until_settled()
        yield SimpleNamespace(supervisor=supervisor, engine=engine, history=history, ask=ask)
    finally:
        await supervisor.stop()
