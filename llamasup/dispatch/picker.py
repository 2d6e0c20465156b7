"""Collects the targets' standings for the pool policy, and makes a request wait until the policy picks a target."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Protocol

from llamasup.backends.base import client_of
from llamasup.config.endpoints import Endpoint
from llamasup.config.schema import Priority
from llamasup.config.target import Target
from llamasup.dispatch.breakers import Breakers
from llamasup.dispatch.lines import Lines, RuledOut
from llamasup.dispatch.missing_routes import MissingRoutes
from llamasup.dispatch.routing import Route, find_route_again
from llamasup.errors import Code
from llamasup.fleet.fleet import Fleet
from llamasup.history.trace import Trace
from llamasup.policy.attempts import waits_for_a_host
from llamasup.policy.hosts import Health
from llamasup.policy.pools import (
    Choice,
    Chooser,
    Standing,
    State,
    WeightedRoundRobin,
    avoided_by_batch_lines,
)
from llamasup.policy.reason import Reason, Why
from llamasup.policy.recent import Recent
from llamasup.policy.standing import (
    as_standby,
    behind_breaker,
    in_maintenance,
    kept_out,
    never_serves,
    without_need_of_a_slot,
    without_route,
)
from llamasup.policy.waiting import why_not_swapped
from llamasup.protocol.call import Call
from llamasup.protocol.conversation import conversation_of

KEPT_CONVERSATIONS = 10_000

_IN_USE = Reason(Why.INTERACTIVE_FIRST, "a model in its way is in interactive use")


class Picking(Protocol):
    async def pick(self, route: Route, call: Call, trace: Trace, ruled_out: RuledOut) -> Choice[Target]:
        """Waits for a target outside `ruled_out`, and returns the choice, which has no target if none can serve."""


class Picker:
    def __init__(self, fleet: Fleet, breakers: Breakers, missing_routes: MissingRoutes) -> None:
        self._fleet = fleet
        self._breakers = breakers
        self._missing_routes = missing_routes
        self._round_robins: defaultdict[str | None, WeightedRoundRobin[Target]] = defaultdict(WeightedRoundRobin)
        # This is keyed by pool and conversation.
        self._sticky_targets: Recent[tuple[str | None, str], Target] = Recent(KEPT_CONVERSATIONS)
        self._lines = Lines(fleet, self._wake_the_wanted)

    async def pick(self, route: Route, call: Call, trace: Trace, ruled_out: RuledOut) -> Choice[Target]:
        """Waits for a target outside `ruled_out`, and returns the choice, which has no target if none can serve.

        Unlike `preview`, this records the choice, for round robin and for keeping a conversation on its target. It also
        wakes the hosts that were skipped for being down. It raises Rerouted if the request's pools change while it
        waits, and a Refusal if the queue is full or the request can no longer be routed.
        """
        has_equals = max(map(len, route.tiers)) > 1
        conversation = conversation_of(call) if has_equals else None
        sticky_target = None
        if conversation and conversation.may_be_cached:
            sticky_target = self._sticky_targets.get((route.pool, conversation.group))
        are_others_ahead = self._lines.has_others_like(route, call, trace, ruled_out)
        choice = None if are_others_ahead else self.preview(route, call, trace, ruled_out, sticky_target)
        if not choice or choice.waits or self._lines.why_held(trace):
            # The request is routed again each time, since a reload or a divert may change its pool.
            def look_again() -> tuple[Route, Choice[Target]]:
                present = find_route_again(self._fleet, call, route)
                return present, self.preview(present, call, trace, ruled_out, sticky_target)

            choice = await self._lines.wait(route, call, trace, ruled_out, look_again)
        if not choice.target and await self._has_any_become_available(choice.skipped):
            return await self.pick(route, call, trace, ruled_out)
        self._wake_the_wanted(route, choice, trace)
        self._round_robins[route.pool].on_dealt(choice)
        call.awaited_target = choice.target if choice.awaits_only_a_load else None
        if conversation and choice.target:
            self._sticky_targets.put((route.pool, conversation.group), choice.target)
        return choice

    def preview(
        self, route: Route, call: Call, trace: Trace, ruled_out: RuledOut, sticky_target: Target | None = None
    ) -> Choice[Target]:
        """Returns the choice that would be made now. It changes no state, so reports can call it too.

        `sticky_target` is the target that last served the request's conversation, if that is known.
        """
        now = time.monotonic()
        client = client_of(call, trace)
        standings = {}
        for index, tier in enumerate(route.tiers):
            is_first = index == 0 and not call.forwarded_to
            for target in tier:
                if target in ruled_out:
                    standings[target] = Standing(State.DOWN, ruled_out[target])
                else:
                    standings[target] = self.standing(
                        target, now, trace.priority, call.endpoint, is_first=is_first, client=client
                    )
                if not call.rights.may_swap and self._would_swap(target, standings[target]):
                    standings[target] = Standing(State.DOWN, why_not_swapped(target))
                if call.is_batch and len(tier) > 1:
                    standings[target] = self._for_a_batch_line(target, standings[target])
        round_robin = self._round_robins[route.pool]
        choice = Chooser(
            route.tiers,
            standings,
            round_robin,
            trace.arrived,
            now,
            route.spill_after,
            sticky_target,
            route.prefers_loaded,
            is_batch=call.is_batch,
            awaited=call.awaited_target,
        ).choose()
        # A forwarded request does not wait for a host or a GPU to return, since its sender may have another target.
        if not (choice.target or call.forwarded_to):
            skipped = choice.skipped.values()
            choice.waits |= waits_for_a_host(trace.priority, skipped, ruled_out.values(), is_batch=call.is_batch)
        return choice

    def standing(
        self,
        target: Target,
        now: float,
        priority: Priority = Priority.INTERACTIVE,
        endpoint: Endpoint | None = None,
        *,
        is_first: bool = False,
        client: str = "",
    ) -> Standing:
        """Returns the target's standing for a request of `priority`, with maintenance, breaker and standby applied.

        If `endpoint` is given, the standing also shows whether the target lacks that endpoint. `is_first` says that the
        target is in the route's first tier. A standby in that tier counts as down while the host that it stands by for
        is up. `client` names the caller, if that is known, since a model is seldom held against its own client.
        """
        fleet = self._fleet
        backend = fleet.backends.get(target.server)
        if not backend:
            return Standing(State.DOWN, Reason(Code.NO_TARGET, f"{target} was taken out of the config"))
        if fleet.is_in_maintenance(target):
            return in_maintenance(target)
        routes = backend.routes_of(target)
        if endpoint and routes is not None and endpoint.path not in routes:
            return never_serves(target, endpoint.path, routes, is_command=backend.rules.has_a_routes_setting)
        standing = backend.standing(target, priority, now, client)
        if endpoint and not endpoint.needs_slot:
            standing = without_need_of_a_slot(standing)
        if endpoint and self._missing_routes.is_missing(target, endpoint, now):
            standing = without_route(target, standing, endpoint.path)
        breaker = self._breakers.of(target)
        if breaker:
            standing = behind_breaker(standing, breaker, now)
        host = backend.rules.standby_for
        if host:
            is_host_up = host not in fleet.peers or fleet.peers[host].health.state is Health.UP
            standing = as_standby(target, standing, host, is_host_up=is_host_up, is_first=is_first)
        return standing

    def why_batch_lines_avoid(self, route: Route, endpoint: Endpoint, now: float) -> dict[Target, Reason]:
        """Returns the targets whose share of batch lines now goes to the rest of their tier, each with its reason."""
        reasons: dict[Target, Reason] = {}
        for index, tier in enumerate(route.tiers):
            standings = {}
            for target in tier:
                standing = self.standing(target, now, Priority.BACKGROUND, endpoint, is_first=index == 0)
                standings[target] = self._for_a_batch_line(target, standing)
            for target in avoided_by_batch_lines(standings):
                reasons[target] = self._fleet.backends[target.server].why_batch_lines_wait(target) or _IN_USE
        return reasons

    def _for_a_batch_line(self, target: Target, standing: Standing) -> Standing:
        backend = self._fleet.backends.get(target.server)
        return kept_out(standing, backend.why_batch_lines_wait(target)) if backend else standing

    def _would_swap(self, target: Target, standing: Standing) -> bool:
        return standing.state is not State.DOWN and self._fleet.backends[target.server].would_swap(target)

    def _wake_the_wanted(self, route: Route, choice: Choice[Target], trace: Trace) -> None:
        """Wakes the hosts that are down and have a target in the chosen tier or an earlier one.

        If no target was chosen, all tiers count. A line of a paused batch wakes no host.
        """
        if not choice.skipped or (trace.is_batch and self._fleet.why_no_batch_line_may_start()):
            return
        for tier in route.tiers:
            for target in tier:
                reason = choice.skipped.get(target)
                if reason and reason.code is Why.HOST_DOWN and target.server in self._fleet.peer_of:
                    self._fleet.waker.on_wanted(self._fleet.peer_of[target.server].name)
            if choice.target in tier:
                return

    async def _has_any_become_available(self, skipped: Mapping[Target, Reason]) -> bool:
        """Looks again for the files of this host's unavailable targets among `skipped`.

        It tells whether any of those targets is available now. The looks run together, so that their waits for a
        stalled disk do not add up.
        """
        supervisors = self._fleet.supervisors
        own = [target for target in skipped if target.server in supervisors]
        looks = [supervisors[target.server].has_become_available(target.model) for target in own]
        return any(await asyncio.gather(*looks))
