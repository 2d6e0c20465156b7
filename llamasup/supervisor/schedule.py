"""Runs a host's only scheduler, and passes each of its actions to the server that owns the action's model."""

import time
from collections.abc import Callable
from typing import ParamSpec, Protocol

from llamasup.config.target import Target
from llamasup.policy.swap_state import Action, Count, Grant, PutBack, Refuse, SwapRules
from llamasup.policy.swaps import Scheduler
from llamasup.system.tasks import Alarm, exit_for_restart

_NAMESAKE_MARK = "'"

_Details = ParamSpec("_Details")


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
        self._alarm = Alarm(lambda: self.send(self.scheduler.on_tick, time.monotonic()))

    def join(self, name: str, runner: ActionRunner) -> str:
        """Registers a server, and returns its name in the schedule.

        That is `name`, with an apostrophe added if an earlier server of the same name is still draining. The new
        server takes over the timings of its namesakes' models.
        """
        own_name = name
        while own_name in self._runners:
            own_name += _NAMESAKE_MARK
        self._runners[own_name] = runner
        timings = self.scheduler.turns.timings.of
        for key, timing in list(timings.items()):
            if target_of(key).server == name:
                timings[str(Target(own_name, target_of(key).model))] = timing
        return own_name

    def leave(self, name: str) -> None:
        del self._runners[name]

    def key_of(self, target: Target) -> str:
        """Returns the scheduler's key for `target`. Of two servers with the same name, it uses the newer one."""
        namesakes = [name for name in self._runners if name.rstrip(_NAMESAKE_MARK) == target.server]
        return str(Target(namesakes[-1], target.model)) if namesakes else str(target)

    def hold_batches(self, are_held: bool) -> None:
        self.send(self.scheduler.on_batches_held, are_held, time.monotonic())

    def end_holds_for_good(self) -> None:
        self.send(self.scheduler.on_stopping, time.monotonic())

    def send(self, event: Callable[_Details, list[Action]], *args: _Details.args, **kwargs: _Details.kwargs) -> None:
        """Calls `event`, which is one of the scheduler's `on_…` methods, and carries out the resulting actions."""
        self.apply(self.actions_for(event, *args, **kwargs))

    def actions_for(
        self, event: Callable[_Details, list[Action]], *args: _Details.args, **kwargs: _Details.kwargs
    ) -> list[Action]:
        """Calls `event` as `send` does, but returns the actions. The caller must `apply` them, if there are any."""
        try:
            return event(*args, **kwargs)
        except Exception:  # the scheduler may have changed its state for actions that it never returned
            exit_for_restart("scheduling")

    def apply(self, actions: list[Action]) -> None:
        try:
            for action in actions:
                model = action.ticket.model if isinstance(action, Grant | Refuse | PutBack | Count) else action.model
                self._runners[Target.parse(model).server].carry_out(action)
            for runner in self._runners.values():
                runner.follow_scheduler()
            self._alarm.set(self.scheduler.wake_at)
            self._on_change()
        except Exception:  # the scheduler would wait for ever for the outcome of a lost action
            exit_for_restart("carrying out the schedule")


def target_of(key: str) -> Target:
    """Returns the target that the scheduler's `key` for a model stands for. Only targets may be shown or stored.

    The two read the same, unless `Schedule.join` has added apostrophes to the server's name.
    """
    server, model = Target.parse(key)
    return Target(server.rstrip(_NAMESAKE_MARK), model)
