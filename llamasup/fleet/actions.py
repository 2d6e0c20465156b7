"""Runs the loads and unloads that an admin requests, by a command or by `load-on-startup`.

They may wait long, so each shows in status and can be cancelled.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, Literal

from llamasup.config.target import Target
from llamasup.errors import Code, LlamasupError, Refusal
from llamasup.history.history import Became, Event, Topic
from llamasup.history.trace import Trace
from llamasup.protocol.views.status import ActionView
from llamasup.system.interrupt import Interruptible
from llamasup.system.tasks import Tasks

MAX_UNATTENDED = 64

Verb = Literal["load", "unload"]

_CALLED_OFF: dict[Verb, str] = {
    "load": "The load was called off if it was still waiting. One that has begun goes on.",
    "unload": "The unload was called off.",
}


@dataclass(eq=False)
class Action:
    verb: Verb
    target: Target
    work: Callable[[Trace], Coroutine[Any, Any, None]]
    undo: Callable[[], None] = lambda: None
    trace: Trace = field(default_factory=Trace)  # provides the action's id, and the reason why it waits
    scope: Interruptible | None = None
    error: str | None = None


class Actions:
    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._running: list[Action] = []
        # Actions that no client waits for. A failed one stays until it is dismissed, or its model loads or is removed.
        self._unattended: dict[tuple[Verb, Target], Action] = {}

    async def run(self, action: Action) -> None:
        """Runs the action, and returns when it is done."""
        self._running.append(action)
        try:
            with Interruptible() as action.scope:
                await action.work(action.trace)
        finally:
            self._running.remove(action)

    async def start(self, action: Action) -> str:
        """Starts the action in the background, and returns its id.

        If the same action on the same target is already running in the background, it returns that action's id instead.
        """
        key = action.verb, action.target
        earlier = self._unattended.get(key)
        if earlier and not earlier.error:
            return earlier.trace.id
        if not earlier and len(self._unattended) >= MAX_UNATTENDED:
            raise Refusal(Code.QUEUE_FULL, f"{MAX_UNATTENDED} loads and unloads wait or have failed. Cancel some.")
        self._unattended[key] = action
        self._tasks.start(self._run_unattended(action))
        await asyncio.sleep(0)  # lets the task start before this returns
        return action.trace.id

    def call_off(self, action_id: str) -> bool:
        """Cancels a running action, or dismisses a failed one. It returns False if no action has this id."""
        action = next((each for each in self._all() if each.trace.id == action_id), None)
        if not action:
            return False
        if action.error:
            del self._unattended[action.verb, action.target]
            return True
        action.undo()
        for each in self._running:
            # The model now stays loaded, so any other unload of it would wait in vain.
            is_the_same_unload = each.verb == action.verb == "unload" and each.target == action.target
            if each.scope and (each is action or is_the_same_unload):
                each.scope.interrupt(Refusal(Code.REQUEST_CANCELLED, _CALLED_OFF[action.verb]))
        return True

    def on_event(self, event: Event) -> None:
        """Dismisses the failed load of a model once that model has loaded after all."""
        if event.kind is Topic.MODEL and event.state is Became.LOADED:
            self.dismiss_failures(lambda target: str(target) == event.subject)

    def dismiss_failures(self, is_over: Callable[[Target], bool]) -> None:
        for key, action in list(self._unattended.items()):
            if action.error and is_over(action.target):
                del self._unattended[key]

    def views(self) -> list[ActionView]:
        views = []
        for action in self._all():
            why = action.trace.why_waiting()
            view = ActionView(
                id=action.trace.id,
                action=action.verb,
                target=str(action.target),
                seconds=round(time.monotonic() - action.trace.arrived, 1),
                reason=why.text if why else None,
                error=action.error,
            )
            views.append(view)
        return views

    def _all(self) -> list[Action]:
        return [*self._running, *(action for action in self._unattended.values() if action.error)]

    async def _run_unattended(self, action: Action) -> None:
        try:
            await self.run(action)
        except LlamasupError as error:
            if not was_called_off(error):
                action.error = str(error)
        finally:
            if not action.error:
                del self._unattended[action.verb, action.target]


def was_called_off(error: LlamasupError) -> bool:
    """Tells whether an action that ended with `error` was called off, and so has not failed."""
    return isinstance(error, Refusal) and error.code is Code.REQUEST_CANCELLED
