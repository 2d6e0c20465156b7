"""Keeps modules importable under the names that earlier releases gave them.

Only modules that were usable without a running daemon are listed. The daemon's own wiring is not an interface.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

# For each old name, the module that now has its contents.
MOVED = {
    "llamasup.api.timeline": "llamasup.reports.timeline",
    "llamasup.dispatch.explain_findings": "llamasup.reports.findings",
    "llamasup.dispatch.history": "llamasup.history.history",
    "llamasup.dispatch.measurements": "llamasup.supervisor.measurements",
    "llamasup.dispatch.overrides": "llamasup.fleet.overrides",
    "llamasup.dispatch.plan": "llamasup.fleet.plan",
    "llamasup.dispatch.timers": "llamasup.system.timers",
    "llamasup.dispatch.warm": "llamasup.supervisor",
    "llamasup.dispatch.warm.read_ahead": "llamasup.supervisor._read_ahead",
    "llamasup.dispatch.warm.store": "llamasup.supervisor.saved_slots",
}


class MovedModules:
    """Handles the import of an old name by creating a stub module, which forwards every lookup to the new module."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in MOVED:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Returns None, so that Python creates its default empty module."""

    def exec_module(self, module: ModuleType) -> None:
        new = import_module(MOVED[module.__name__])
        vars(module)["__getattr__"] = lambda name: getattr(new, name)


def keep_old_names() -> None:
    sys.meta_path.append(MovedModules())
