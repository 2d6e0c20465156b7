"""Prepares a server after a start or a reload, ahead of its first request."""

import asyncio
import logging
from collections.abc import Mapping

from llamasup.config.schema import Priority
from llamasup.errors import LlamasupError
from llamasup.supervisor.supervisor import Supervisor

log = logging.getLogger(__name__)


async def warm_up(supervisor: Supervisor, fingerprints_before: Mapping[str, str]) -> None:
    """Loads the new or changed load-on-startup models, and logs a warning for each model that can never fit.

    `fingerprints_before` has each model's fingerprint from before the reload. A standby loads nothing, and a server
    that is down or lent is skipped altogether.
    """
    if not (supervisor.engine.down or supervisor.why_lent()):
        await asyncio.gather(_load_at_startup(supervisor, fingerprints_before), _judge_all(supervisor))


async def _load_at_startup(supervisor: Supervisor, fingerprints_before: Mapping[str, str]) -> None:
    models = supervisor.models
    if models.server.standby_for:
        return
    free_places = models.server.models_max
    for model in models.available.values():
        if not model.loads_on_startup or model.name in models.kept or supervisor.is_in_maintenance(model.name):
            continue
        is_counted = not models.is_companion(model)
        if is_counted:
            free_places -= 1
        if fingerprints_before.get(model.name) == model.fingerprint:
            continue
        if is_counted and free_places < 0:
            log.warning("%s/%s: load-on-startup is ignored, since models_max is reached", supervisor.name, model.name)
            continue
        try:
            await supervisor.load(model.name, Priority.BACKGROUND)
        except LlamasupError as error:
            log.error("load-on-startup: %s", error)


async def _judge_all(supervisor: Supervisor) -> None:
    for model in supervisor.models.available.values():
        refusal = await supervisor.why_too_large(model)
        if refusal:
            log.warning("%s", refusal)
