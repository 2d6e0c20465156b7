"""All that a batch asks of dispatch: where its model is, whether that is paused, and the answer to a line."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from llamasup.config.schema import Priority
from llamasup.dispatch.dispatcher import Dispatcher
from llamasup.dispatch.routing import find_route
from llamasup.errors import Code, Refusal
from llamasup.policy.pause import MANUAL
from llamasup.policy.pools import State
from llamasup.policy.reason import Reason
from llamasup.protocol.body import Body, read_json
from llamasup.protocol.call import Call, Reply, Trace

MAX_WINDOW = 256

_NEVER_PASSES = (Code.MODEL_NOT_FOUND, Code.MODEL_TOO_LARGE, Code.STANDBY_ONLY)


class Reach(NamedTuple):
    targets: tuple[str, ...] = ()  # all that may serve the model
    serving: tuple[str, ...] = ()  # those that would, as things are
    window: int = 1  # enough lines to fill them, and one that waits, so that the model is never seen idle


class Caller:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._fleet = dispatcher, dispatcher.fleet

    @property
    def max_depth(self) -> int:
        return self._fleet.settings.config.limits.json_depth

    async def check_model(self, endpoint: str, model: str) -> None:
        """Refuses a model that no amount of waiting would bring."""
        for peer in list(self._fleet.peers.values()):
            await peer.has_been_asked.wait()
        call = _example(endpoint, model)
        choice = self._dispatcher.picker.choose(find_route(self._fleet, call), call, {})
        reasons = list(choice.skipped.values())
        if not choice.target and reasons and all(reason.code in _NEVER_PASSES for reason in reasons):
            raise Refusal(Code(reasons[0].code), reasons[0].text)

    def reach(self, endpoint: str, model: str) -> Reach:
        try:
            route = find_route(self._fleet, _example(endpoint, model))
        except Refusal:
            return Reach()  # a line will find out why
        now, standing = time.monotonic(), self._dispatcher.picker.standing
        serving: list[str] = []
        for tier in route.tiers:
            if not serving or route.spill_after is not None:
                serving += [target for target in tier if standing(target, now).state is not State.DOWN]
        capacity = sum(backend.capacity(target) for target in serving if (backend := self._fleet.backend(target)))
        targets = tuple(target for tier in route.tiers for target in tier)
        return Reach(targets, tuple(serving), min(capacity + 1, MAX_WINDOW))

    def paused_by_hand(self) -> Reason | None:
        return self._fleet.pauser.why() if self._fleet.pauser.hold == MANUAL else None

    def why_held(self, targets: Iterable[str]) -> Reason | None:
        """Why background work stands still, if it does on all of these."""
        reasons = [self._fleet.why_held(target) for target in targets]
        return reasons[0] if reasons and all(reasons) else None

    async def is_well(self, target: str, endpoint: str) -> bool:
        backend = self._fleet.backend(target)
        return backend is not None and await backend.probe(target, endpoint) is None

    async def ask(self, endpoint: str, body: bytes, trace: Trace) -> Reply | Refusal:
        try:
            call = Call(endpoint, read_json(body, self.max_depth), trace, priority=Priority.BACKGROUND, is_batch=True)
            return await self._dispatcher.serve(call, _discard)
        except Refusal as refusal:
            return refusal.with_traceback(None)  # which would keep the body alive


def _example(endpoint: str, model: str) -> Call:
    return Call(endpoint, Body(b"{}", model), Trace(priority=Priority.BACKGROUND))


async def _discard(events: bytes) -> None:
    """Only an upstream that streams unasked gets here, and its line then has no answer."""
