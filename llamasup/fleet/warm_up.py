"""What a server does after a start or a reload, before any request asks for it."""

import logging

from llamasup.config.schema import Priority
from llamasup.errors import LlamasupError
from llamasup.supervisor.supervisor import Supervisor

log = logging.getLogger(__name__)


async def warm_up(supervisor: Supervisor, *, is_new: bool) -> None:
    """Judges every model ahead of its first request, and loads those that a new server's presets want at start-up."""
    models = supervisor.models
    if supervisor.engine.down:
        return
    for model in models.available.values():
        refusal = await supervisor.why_too_large(model)
        if refusal:
            log.warning("%s", refusal)
    if not is_new or models.server.standby_for:
        return
    wanted = [name for name, model in models.available.items() if model.loads_on_startup]
    for name in wanted[models.server.models_max :]:
        log.warning("%s/%s: load-on-startup is ignored, since models_max is reached", supervisor.name, name)
    for name in wanted[: models.server.models_max]:
        try:
            await supervisor.load(name, Priority.BACKGROUND)
        except LlamasupError as error:
            log.error("load-on-startup: %s", error)
