"""Connects batches to dispatch: finds a model's targets, checks whether they are paused, and sends lines to them."""

import asyncio
import time
from collections.abc import Collection, Iterable
from typing import NamedTuple

from llamasup.backends.base import Discard, Exchange
from llamasup.config.endpoints import Endpoint
from llamasup.config.schema import Priority
from llamasup.config.target import Target
from llamasup.dispatch.dispatcher import Dispatcher
from llamasup.dispatch.routing import DivertedOutOfRights, ForbiddenForNow, Route, find_route
from llamasup.errors import Code, Refusal, no_such_model
from llamasup.fleet.fleet import Fleet
from llamasup.history.trace import Trace
from llamasup.policy.pools import State
from llamasup.policy.reason import Reason
from llamasup.policy.rights import rights_of_name
from llamasup.protocol.body import LARGE_BYTES, Body, read_json
from llamasup.protocol.call import Call, Reply

MAX_WINDOW = 256

_NEVER_PASSES = (Code.MODEL_NOT_FOUND, Code.MODEL_TOO_LARGE, Code.STANDBY_ONLY, Code.BAD_REQUEST)


class Capacity(NamedTuple):
    """Says where a batch's lines can go, and how many to keep in flight."""

    targets: tuple[Target, ...] = ()  # all the targets of the pools that the lines are in, in the pools' order
    serving: tuple[Target, ...] = ()  # the targets that would get lines now
    window: int = 1  # the slots of `serving` plus one waiting line, so that the model never appears idle


class Caller:
    def __init__(self, fleet: Fleet, dispatcher: Dispatcher) -> None:
        self._fleet = fleet
        self._dispatcher = dispatcher

    @property
    def max_depth(self) -> int:
        return self._fleet.settings.config.limits.json_depth

    async def check_model(self, endpoint: Endpoint, model: str, owner: str | None) -> None:
        """Raises a Refusal if `model` can never serve a batch of the client `owner`, however long the batch waits."""
        await self._fleet.wait_for_first_heartbeats()
        call = _example(endpoint, model)
        call.rights = rights_of_name(self._fleet.settings, owner)
        try:
            route = find_route(self._fleet, call)
        except DivertedOutOfRights:
            return  # its lines wait until the divert is undone
        choice = self._dispatcher.picker.preview(route, call, Trace(priority=Priority.BACKGROUND), {})
        reasons = list(choice.skipped.values())
        if not choice.target and reasons and all(reason.code in _NEVER_PASSES for reason in reasons):
            raise reasons[0].as_refusal()
        if all(map(self._is_unknown_to_its_peer, route.targets)):
            server, model = route.first_target
            raise no_such_model(server, model, self._fleet.backends[server].real_names)

    def _is_unknown_to_its_peer(self, target: Target) -> bool:
        """Tells whether `target` is on a peer that is known not to have its model.

        That is known only if the peer is not down, and has listed other models for the target's server.
        """
        peer = self._fleet.peer_of.get(target.server)
        if not peer or peer.is_down:
            return False
        listed = self._fleet.backends[target.server].real_names
        return bool(listed) and target.model not in listed

    def capacity(self, endpoint: Endpoint, model: str, pools_in_use: Collection[str] = ()) -> Capacity:
        """Returns the capacity for a batch that names `model`.

        `pools_in_use` are the pools of the lines in flight. If there are any, they count instead of `model`, since a
        redirect may have led the lines elsewhere.
        """
        try:
            routes = [find_route(self._fleet, _example(endpoint, name)) for name in pools_in_use or [model]]
        except Refusal:
            return Capacity()  # the error is reported when a line is tried
        serving = dict.fromkeys(target for route in routes for target in self._serving(route))
        slots = sum(self._fleet.backends[target.server].capacity(target) for target in serving)
        targets = dict.fromkeys(target for route in routes for target in route.targets)
        return Capacity(tuple(targets), tuple(serving), min(slots + 1, MAX_WINDOW))

    def _serving(self, route: Route) -> list[Target]:
        now = time.monotonic()
        picker = self._dispatcher.picker
        serving: list[Target] = []
        for tier in route.tiers:
            if not serving or route.spill_after is not None:
                serving += [target for target in tier if picker.standing(target, now).state is not State.DOWN]
        return serving

    def why_no_line_may_start(self) -> Reason | None:
        return self._fleet.why_no_batch_line_may_start()

    def why_held(self, targets: Iterable[Target]) -> Reason | None:
        """Says why background work is paused, if it is paused on all of `targets`. Otherwise it returns None."""
        reasons = [self._fleet.why_held(target) for target in targets]
        return reasons[0] if reasons and all(reasons) else None

    async def is_well(self, target: Target, endpoint: Endpoint) -> bool:
        backend = self._fleet.backends.get(target.server)
        if not backend or self._fleet.is_in_maintenance(target):
            return False
        return await backend.probe(target, endpoint, time.monotonic()) is None

    async def ask(self, endpoint: Endpoint, body: bytes, trace: Trace, unsent_lines: int) -> Reply | Refusal:
        if trace.owner and trace.owner not in self._fleet.settings.key_names.values():  # as while it is being replaced
            return ForbiddenForNow(Code.FORBIDDEN, f"its owner, {trace.owner}, has no key")
        try:
            is_large = len(body) > LARGE_BYTES
            depth = self.max_depth
            read = await asyncio.to_thread(read_json, body, depth) if is_large else read_json(body, depth)
            call = Call(endpoint, read, priority=Priority.BACKGROUND, is_batch=True, unsent_lines=unsent_lines)
            call.rights = rights_of_name(self._fleet.settings, trace.owner)
            # If an upstream streams although no stream was requested, the events are dropped and the line has no
            # answer.
            return await self._dispatcher.serve(Exchange(call, trace, Discard()))
        except Refusal as refusal:
            return refusal.with_traceback(None)  # the traceback would keep the body in memory


def _example(endpoint: Endpoint, model: str) -> Call:
    return Call(endpoint, Body(b"{}", model))
