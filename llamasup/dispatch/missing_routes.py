"""Remembers which targets of pools lack an endpoint, so that requests for it skip them."""

from llamasup.config.endpoints import Endpoint
from llamasup.config.target import Target
from llamasup.fleet.fleet import Fleet
from llamasup.history.history import Became, Event, Topic

REMEMBERED_SECONDS = 600  # after this the endpoint is tried again, in case the target has been upgraded


class MissingRoutes:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._forget_at: dict[Target, dict[Endpoint, float]] = {}
        fleet.history.event_listeners.append(self._on_event)

    def of(self, target: Target, now: float) -> list[Endpoint]:
        return [endpoint for endpoint, moment in self._forget_at.get(target, {}).items() if now < moment]

    def is_missing(self, target: Target, endpoint: Endpoint, now: float) -> bool:
        return target in self._forget_at and endpoint in self.of(target, now)

    def on_missing(self, target: Target, endpoint: Endpoint, now: float) -> None:
        # Only targets in a pool are remembered, since clients can make up any number of other names.
        if target in self._fleet.settings.pooled_targets:
            self._forget_at.setdefault(target, {})[endpoint] = now + REMEMBERED_SECONDS

    def on_served(self, target: Target, endpoint: Endpoint) -> None:
        if target in self._forget_at:
            self._forget_at[target].pop(endpoint, None)

    def _on_event(self, event: Event) -> None:
        if event.kind is Topic.RELOAD and event.state is Became.APPLIED:
            self._forget_at.clear()
