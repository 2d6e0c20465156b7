"""Holds the engines of this host's servers. This is the one place that chooses the kind of engine."""

import logging
from dataclasses import dataclass, field
from typing import TypeVar

from llamasup.config.loader import Settings
from llamasup.engine import Engine
from llamasup.fleet.fleet import Fleet
from llamasup.fleet.plan import Plan
from llamasup.llama.engine import LlamaEngine
from llamasup.programs.engine import ProgramEngine

log = logging.getLogger(__name__)

_Engine = TypeVar("_Engine", bound=Engine)


@dataclass(frozen=True)
class Engines:
    """Holds one engine for each server of a plan that runs on this host, by the server's name."""

    _llama: dict[str, LlamaEngine] = field(default_factory=dict)
    _programs: dict[str, ProgramEngine] = field(default_factory=dict)
    _programs_so_far: frozenset[str] = frozenset()  # the names of command servers, with those that have left the config

    def of(self, server: str) -> Engine:
        return self._llama.get(server) or self._programs[server]

    def as_plan(self, settings: Settings) -> Plan:
        """Returns a plan with these settings, and with the models that the engines have now."""
        catalogs = {name: engine.catalog for name, engine in self._llama.items()}
        programs = {name: engine.program for name, engine in self._programs.items()}
        return Plan(settings, catalogs, [], programs)

    async def prepare_for(self, plan: Plan, fleet: Fleet) -> "Engines":
        """Returns the engines that `plan` needs, or raises LlamasupError if a scoped cache cannot be filled.

        A server keeps its engine, which serves the old models until `adopt` is called. A new engine is made only for a
        server that is new, or has changed its kind or its device. What still runs on the old device then drains under
        that device's rules for loans and pauses.
        """
        http = fleet.services.http
        # A server of the plan may take over the cache folder of a running one, which goes on if the reload fails.
        needed_now = {link for engine in self._llama.values() for link in engine.needed_links}
        llama = {}
        for name, catalog in plan.catalogs.items():
            kept = _if_on(catalog.server.device, self._llama.get(name))
            llama[name] = kept or LlamaEngine(catalog, fleet.run_folder, http, fleet.history)
            await llama[name].add_links(catalog, also_kept=needed_now)
        state_dir = plan.settings.config.state_dir
        programs = {}
        for name, program in plan.programs.items():
            kept_program = _if_on(program.server.device, self._programs.get(name))
            is_first = name not in self._programs_so_far
            programs[name] = kept_program or ProgramEngine(program, state_dir, http, is_first=is_first)
        return Engines(llama, programs, self._programs_so_far.union(programs))

    def adopt(self, server: str, plan: Plan) -> None:
        """Switches the engine of `server` to the models that `plan` has for it."""
        if server in self._llama:
            self._llama[server].adopt(plan.catalogs[server])
        else:
            self._programs[server].adopt(plan.programs[server])

    async def tidy_caches(self) -> None:
        for engine in self._llama.values():
            await engine.tidy_links()

    async def announce_builds(self) -> None:
        """Logs each new llama.cpp build. If several servers use the same slow build, its warning is logged once."""
        warned = set()
        for engine in self._llama.values():
            warning = await engine.announce_build()
            if warning and warning not in warned:
                warned.add(warning)
                log.warning("%s", warning)


def _if_on(device: str, engine: _Engine | None) -> _Engine | None:
    return engine if engine and engine.models.server.device == device else None
