"""The one scheduler of a host. Each of its actions goes to the server whose model it is about."""

import time
from collections.abc import Callable
from typing import Protocol

from llamasup.policy.swap_state import Action, Count, Grant, PutBack, Refuse, SwapRules
from llamasup.policy.swaps import Scheduler
from llamasup.system.tasks import Alarm, exit_for_restart


class ActionRunner(Protocol):
    def carry_out(self, action: Action) -> None: ...

    def follow_scheduler(self) -> None:
        """Brings up to date all that follows from the scheduler's state."""


class Schedule:
    """The scheduler knows each model as `server/model`."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.scheduler = Scheduler(SwapRules())
        self.scheduler.servers.clear()  # each supervisor brings its own
        self._runners: dict[str, ActionRunner] = {}
        self._on_change = on_change
        self._alarm = Alarm(lambda: self.apply(self.scheduler.on_tick(time.monotonic())))

    def join(self, name: str, runner: ActionRunner) -> str:
        """Returns the server's name in the schedule. That differs only while an earlier one of this name drains."""
        while name in self._runners:
            name += "'"
        self._runners[name] = runner
        return name

    def leave(self, name: str) -> None:
        del self._runners[name]

    def apply(self, actions: list[Action]) -> None:
        try:
            for action in actions:
                model = action.ticket.model if isinstance(action, Grant | Refuse | PutBack | Count) else action.model
                self._runners[model.partition("/")[0]].carry_out(action)
            for runner in self._runners.values():
                runner.follow_scheduler()
            self._alarm.set(self.scheduler.wake_at)
            self._on_change()
        except Exception:  # an action that is lost would never be answered
            exit_for_restart("carrying out the schedule")
