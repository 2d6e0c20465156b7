"""Runs a host's only scheduler, and passes each of its actions to the server that owns the action's model."""

import time
from collections.abc import Callable
from typing import Protocol

from llamasup.policy.swap_state import Action, Count, Grant, PutBack, Refuse, SwapRules
from llamasup.policy.swaps import Scheduler
from llamasup.system.tasks import Alarm, exit_for_restart


class ActionRunner(Protocol):
    def carry_out(self, action: Action) -> None: ...

    def follow_scheduler(self) -> None:
        """Updates whatever depends on the scheduler's state, such as freezing and read-ahead, after each event."""


class Schedule:
    """Connects the scheduler with the host's servers. The scheduler knows each model as `server/model`."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.scheduler = Scheduler(SwapRules())
        self.scheduler.servers.clear()  # each supervisor adds its own server
        self._runners: dict[str, ActionRunner] = {}
        self._on_change = on_change
        self._alarm = Alarm(lambda: self.apply(self.scheduler.on_tick(time.monotonic())))

    def join(self, name: str, runner: ActionRunner) -> str:
        """Registers a server, and returns its name in the schedule.

        That is `name`, with an apostrophe added if an earlier server of the same name is still draining.
        """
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
        except Exception:  # the scheduler would wait for ever for the outcome of a lost action
            exit_for_restart("carrying out the schedule")
