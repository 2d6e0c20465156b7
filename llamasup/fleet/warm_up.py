"""Prepares a server after a start or a reload, ahead of its first request."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping

from llamasup.config.schema import Priority
from llamasup.config.target import Target
from llamasup.errors import Code, LlamasupError, Refusal
from llamasup.fleet.actions import Action, Actions, was_called_off
from llamasup.supervisor.supervisor import Supervisor

log = logging.getLogger(__name__)


class StartupLoads:
    """Loads the `load-on-startup` models.

    Such a load is background work, and may wait for long. So it runs as an action, which status shows, and is called
    off once it is no longer wanted.
    """

    def __init__(self, actions: Actions) -> None:
        self._actions = actions
        self._unfinished: dict[Action, Supervisor] = {}

    async def run(self, supervisor: Supervisor, fingerprints_before: Mapping[str, str]) -> None:
        """Loads the server's models that are new or changed since `fingerprints_before`, one after the other."""
        loads = [_loading(supervisor, name) for name in _models_to_load(supervisor, fingerprints_before)]
        targets = {load.target for load in loads}
        self._call_off(lambda earlier: earlier.target in targets)
        self._unfinished |= dict.fromkeys(loads, supervisor)
        for load in loads:
            if load in self._unfinished:
                await self._run_one(load)

    def call_off_the_unwanted(self) -> None:
        """Calls off the loads that a reload or maintenance has made needless."""
        self._call_off(lambda load: not _is_wanted_at_startup(self._unfinished[load], load.target.model))

    def call_off_all_on(self, server: str) -> None:
        self._call_off(lambda load: load.target.server == server)

    async def _run_one(self, load: Action) -> None:
        try:
            await self._actions.run(load)
        except LlamasupError as error:
            is_lent = isinstance(error, Refusal) and error.code is Code.GPU_LENT
            if not (is_lent or was_called_off(error)):
                log.error("load-on-startup: %s", error)
        finally:
            self._unfinished.pop(load, None)

    def _call_off(self, must_go: Callable[[Action], bool]) -> None:
        for load in list(filter(must_go, self._unfinished)):
            del self._unfinished[load]
            self._actions.call_off(load.trace.id)


async def warm_up(supervisor: Supervisor, startup_loads: StartupLoads, fingerprints_before: Mapping[str, str]) -> None:
    """Loads the new or changed load-on-startup models, and logs a warning for each model that can never fit.

    `fingerprints_before` has each model's fingerprint from before the reload. A standby loads nothing, and a server
    that is down or lent is skipped altogether.
    """
    if not (supervisor.engine.down or supervisor.why_lent()):
        await asyncio.gather(startup_loads.run(supervisor, fingerprints_before), _judge_all(supervisor))


def _models_to_load(supervisor: Supervisor, fingerprints_before: Mapping[str, str]) -> Iterator[str]:
    models = supervisor.models
    free_places = models.server.models_max
    for model in models.available.values():
        if not _is_wanted_at_startup(supervisor, model.name):
            continue
        is_counted = not models.is_companion(model)
        if is_counted:
            free_places -= 1
        if fingerprints_before.get(model.name) == model.fingerprint:
            continue
        if is_counted and free_places < 0:
            log.warning("%s/%s: load-on-startup is ignored, since models_max is reached", supervisor.name, model.name)
            continue
        yield model.name


def _is_wanted_at_startup(supervisor: Supervisor, name: str) -> bool:
    """Tells whether `load-on-startup` applies to the model. A kept model is left to the scheduler."""
    models = supervisor.models
    if name not in models.available or not models.available[name].loads_on_startup:
        return False
    return not (models.server.standby_for or name in models.kept or supervisor.is_in_maintenance(name))


def _loading(supervisor: Supervisor, name: str) -> Action:
    target = Target(supervisor.name, name)
    return Action("load", target, lambda trace: supervisor.load(name, Priority.BACKGROUND, trace))


async def _judge_all(supervisor: Supervisor) -> None:
    for model in supervisor.models.available.values():
        refusal = await supervisor.why_too_large(model)
        if refusal:
            log.warning("%s", refusal)
