"""Reports where a request for a name would go now, and how each target has been doing. It changes nothing.

The choice and the reasons come from the picker that real requests use.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict

from llamasup.config.endpoints import CHAT, ENDPOINT_AT, Endpoint
from llamasup.config.schema import Priority
from llamasup.config.target import Target
from llamasup.dispatch.dispatcher import Dispatcher, no_target
from llamasup.dispatch.routing import Route, find_route, route_to
from llamasup.errors import Refusal
from llamasup.fleet.fleet import Fleet
from llamasup.fleet.names import ANY_MODEL, diverted_to, known_as
from llamasup.history.trace import Attempt, Trace
from llamasup.policy.breaker import Breaker
from llamasup.policy.pools import Choice
from llamasup.policy.reason import Reason, Why
from llamasup.protocol.body import Body
from llamasup.protocol.call import Call
from llamasup.protocol.views.explain import (
    BreakerView,
    CeilingView,
    DecisionView,
    EventView,
    Finding,
    ModelExplanation,
    NameExplanation,
    PoolExplanation,
    RedirectView,
    ServedView,
    TargetView,
)
from llamasup.protocol.views.status import ModelState
from llamasup.reports.figures import Traffic, ceiling_of, spread, working_seconds
from llamasup.reports.findings import capped, lacks_routes, trouble_with, unknown_to_its_host

SHOWN_EVENTS_OF_A_KIND = 3


class Explainer:
    """Explains how a small request for `name` would be routed now. It raises a Refusal for an unknown name.

    The request is a chat, unless the name's targets are known to serve only other endpoints.
    """

    def __init__(self, fleet: Fleet, dispatcher: Dispatcher, name: str) -> None:
        self._fleet = fleet
        self._breakers = dispatcher.breakers
        self._name = name
        self._now = time.monotonic()
        call = Call(CHAT, Body(b"{}", name))
        self._route, self._refusal = _route_or_refusal(fleet, call)
        self._endpoint = _endpoint_to_preview(fleet, self._route)
        if self._endpoint is not CHAT:  # a pool may redirect by the path
            call = Call(self._endpoint, call.body)
            self._route, self._refusal = _route_or_refusal(fleet, call)
        self._choice: Choice[Target] = Choice()
        if not self._refusal:
            self._choice = dispatcher.picker.preview(self._route, call, Trace(priority=self._route.priority), {})
        self._traffic = Traffic(list(fleet.history.served.get(self._route.pool or "", ())), self._now)
        self._targets = list(dict.fromkeys(self._route.targets))
        self._standings = {
            target: dispatcher.picker.standing(target, self._now, self._route.priority) for target in self._targets
        }
        self._avoided = dispatcher.picker.why_batch_lines_avoid(self._route, self._endpoint, self._now)
        self._missing_routes = dispatcher.missing_routes
        self._ceilings = {target: _own_ceiling(fleet, target) for target in self._targets}
        self._waits_on_peers: dict[Target, float | None] = {}
        self._shares_limits = {t: not fleet.backends[t.server].rules.lists_its_models for t in self._targets}

    async def ask_peers(self) -> None:
        """Asks the peers for the ceilings and the expected waits of their targets, and stores those for `view`.

        A ceiling is how many calls a minute a target can take. This host cannot compute a peer's itself, because the
        latency that it measures includes the time in the peer's queue.
        """
        await asyncio.gather(*map(self._ask_the_peer_of, self._targets))

    def view(self, *, with_events: bool = True) -> NameExplanation:
        route = self._route
        served = self._traffic.served
        pool = self._fleet.settings.config.pools.get(route.pool or "")
        redirects = pool.redirect if pool else ()
        kind = PoolExplanation if route.pool else ModelExplanation
        return kind(
            host=self._fleet.settings.host,
            name=self._name,
            pool=route.pool,
            via=list(route.via),
            diverted_to=diverted_to(self._fleet, self._name),
            redirects=[RedirectView(when=r.when.model_dump(exclude_defaults=True), pool=r.pool) for r in redirects],
            spill_after=route.spill_after,
            priority=route.priority,
            decision=self._decision(),
            served=ServedView(count=len(served), seconds=self._traffic.seconds, per_minute=self._traffic.per_minute),
            waits=spread(trace.waited for trace in served),
            first_token=spread(trace.first_token for trace in served if trace.first_token is not None),
            targets=[self._target(target, n, tier) for n, tier in enumerate(route.tiers, 1) for target in tier],
            findings=self._findings(),
            events=self._events() if with_events else [],
        )

    async def _ask_the_peer_of(self, target: Target) -> None:
        peer = self._fleet.peer_of.get(target.server)
        theirs = await peer.explain(str(target)) if peer else None
        if isinstance(theirs, NameExplanation):
            real = str(self._fleet.real_target(target))
            self._ceilings[target] = next((each.ceiling for each in theirs.targets if each.target == real), None)
            if theirs.priority == self._route.priority:
                self._waits_on_peers[target] = theirs.decision.expected_wait

    def _decision(self) -> DecisionView:
        choice = self._choice
        if choice.target:
            reason = self._what_comes_first(choice.target)
        elif choice.waits:
            reason = Reason(Why.WAITS, "no target can take it yet")
        else:
            reason = Reason.of(self._refusal or no_target(self._route, choice))
        waiting = [trace for trace in self._fleet.history.running.values() if trace.is_waiting]
        names = [str(trace.pool or trace.target or trace.asked) for trace in waiting]
        return DecisionView(
            path=self._endpoint.path,
            target=str(choice.target) if choice.target else None,
            waits=choice.waits,
            waiting=names.count(self._route.name),
            code=reason.code if reason else None,
            reason=reason.text if reason else None,
            expected_wait=self._expected_wait(choice.target) if choice.target else None,
        )

    def _expected_wait(self, target: Target) -> float | None:
        backend = self._fleet.backends.get(target.server)
        seconds = backend.expected_wait(target, self._route.priority) if backend else None
        return self._waits_on_peers.get(target) if seconds is None else round(seconds, 1)

    def _what_comes_first(self, target: Target) -> Reason | None:
        """Returns what a request would have to wait for on `target`, such as a pause or a load, or None for no wait."""
        held = self._fleet.why_held(target) if self._route.priority is Priority.BACKGROUND else None
        reason = held or self._standings[target].reason
        if reason:
            return reason
        backend = self._fleet.backends.get(target.server)
        models = backend.summary().models if backend else {}
        loaded = [name for name, model in models.items() if model.state == ModelState.LOADED]
        name = self._fleet.real_target(target).model
        if name not in models or name in loaded:
            return None
        holds = f"; {target.server} now holds {', '.join(loaded)}" if loaded else ""
        return Reason(Why.LOAD, f"it has to load first{holds}")

    def _target(self, target: Target, number: int, tier: Mapping[Target, float]) -> TargetView:
        attempts = self._attempts(target)
        failed = [attempt for attempt in attempts if attempt.has_failed]
        standing = self._standings[target]
        reason = self._choice.skipped.get(target) or standing.reason
        avoided = self._avoided.get(target)
        return TargetView(
            target=str(target),
            tier=number,
            state=standing.state,
            chosen=target == self._choice.target,
            code=reason.code if reason else None,
            reason=reason.text if reason else None,
            weight=tier[target],
            weight_in_tier=tier[target] / sum(tier.values()),
            share_in_tier=self._traffic.share_of([target], among=tier),
            share=self._traffic.share_of([target]),
            calls=len(attempts),
            errors=len(failed),
            last_error=failed[-1].summary if failed else None,
            latency=spread(working_seconds(attempts)),
            breaker=_breaker_view(self._breakers.of(target), self._now),
            ceiling=self._ceilings[target],
            ceiling_of=self._owner_of_ceiling(target),
            missing_routes=self._missing_paths(target),
            avoided_by_batches=avoided.text if avoided else None,
        )

    def _findings(self) -> list[Finding]:
        findings = []
        sharing: defaultdict[str, list[Target]] = defaultdict(list)
        for target in self._targets:
            sharing[self._owner_of_ceiling(target)].append(target)
            breaker = self._breakers.of(target)
            findings.append(trouble_with(target, self._standings[target], breaker, self._attempts(target)))
            findings.append(lacks_routes(target, self._missing_paths(target)))
            peer = self._fleet.peer_of.get(target.server)
            if peer and not peer.is_down:
                listed = self._fleet.backends[target.server].real_names
                findings.append(unknown_to_its_host(target, peer.name, listed))
        for name, targets in sharing.items():
            ceiling = self._ceilings[targets[0]]
            if ceiling:
                findings.append(
                    capped(name, targets, ceiling, self._traffic, swaps=not self._shares_limits[targets[0]])
                )
        return [finding for finding in findings if finding]

    def _events(self) -> list[EventView]:
        """Returns the latest events about the explained pool or model, its targets, and their servers and hosts."""
        fleet = self._fleet
        subjects = {self._name}
        for target in self._targets:
            subjects |= {str(target), str(fleet.real_target(target)), target.server}
            if target.server in fleet.peer_of:
                subjects.add(fleet.peer_of[target.server].name)
        return [EventView(**asdict(event)) for event in fleet.history.events_of(subjects, SHOWN_EVENTS_OF_A_KIND)]

    def _missing_paths(self, target: Target) -> list[str]:
        return [endpoint.path for endpoint in self._missing_routes.of(target, self._now)]

    def _owner_of_ceiling(self, target: Target) -> str:
        """Returns the name that a target's ceiling is reported under.

        That is the server's name if all its models share the same keys and limits, and otherwise the target's name.
        """
        return target.server if self._shares_limits[target] else str(target)

    def _attempts(self, target: Target) -> list[Attempt]:
        name = known_as(self._fleet, target)
        kept = self._fleet.history.attempts.get(name, ())
        return [attempt for attempt in kept if name.model != ANY_MODEL or attempt.target == target]


def _route_or_refusal(fleet: Fleet, call: Call) -> tuple[Route, Refusal | None]:
    """Returns the route of `call`, and the refusal that a client would get instead of that route, or None.

    A target that a pool lists can be explained even if clients may not ask for it directly, as with a cloud target. The
    result is then a route to that target alone, together with the refusal. A refusal for any other name is raised.
    """
    try:
        return find_route(fleet, call), None
    except Refusal as refusal:
        target = Target.parse(call.body.model)
        if target not in fleet.settings.pooled_targets:
            raise
        return route_to(fleet, target), refusal


def _endpoint_to_preview(fleet: Fleet, route: Route) -> Endpoint:
    """Returns the endpoint to assume for the imaginary request that is explained.

    That is the chat endpoint, unless the route's targets list endpoints and chat is not among them. Then it is the
    first endpoint that they list. A `url` server lists no endpoints, so it does not affect the choice.
    """
    listed: list[Endpoint] = []
    for target in route.targets:
        paths = fleet.backends[target.server].routes_of(target) or ()
        # A peer of a later release may list a path that this one does not know.
        listed += [ENDPOINT_AT[path] for path in paths if path in ENDPOINT_AT]
    return listed[0] if listed and CHAT not in listed else CHAT


def _own_ceiling(fleet: Fleet, target: Target) -> CeilingView | None:
    ceiling = ceiling_of(fleet, target)
    return CeilingView(**asdict(ceiling)) if ceiling else None


def _breaker_view(breaker: Breaker | None, now: float) -> BreakerView:
    if not (breaker and breaker.is_open):
        return BreakerView(state="closed", failures=breaker.failures if breaker else 0, next_probe=None)
    state = "open" if now < breaker.probe_at else "probing"
    return BreakerView(state=state, failures=breaker.failures, next_probe=max(breaker.probe_at - now, 0))
