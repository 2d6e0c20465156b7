"""Warns of presets that meet a known fault of an older llama.cpp."""

from llamasup.config.endpoints import ModelKind
from llamasup.errors import Problem
from llamasup.llama.catalog import Catalog
from llamasup.llama.slots import holds_one_window
from llamasup.llama.spec import spec_of

# The fault shows only under load, so it cannot be probed. A build is taken to have it if it lacks this option of 1.0.
_OPTION_OF_NEWER_BUILDS = "kv-unified-per-slot"
_MAY_ABORT = (
    "has a sliding-window cache that its slots share, and llama.cpp before 1.0 can abort when requests run at once in "
    "such a cache. Use 1.0, set `swa-full = true`, or set `parallel` without `kv-unified`."
)


def fault_warnings(catalog: Catalog) -> list[Problem]:
    """Returns a warning for each model that the server's build can abort on when requests run at once."""
    if _OPTION_OF_NEWER_BUILDS in catalog.build.options:
        return []
    warnings = []
    for model in catalog.available.values():
        writes_text = spec_of(model, catalog.build).kind is ModelKind.CHAT
        if writes_text and holds_one_window(model) and model.context.slots > 1:
            warnings.append(
                Problem(catalog.server.presets, model.preset.line, f"[{model.name}] {_MAY_ABORT}", "warning")
            )
    return warnings
