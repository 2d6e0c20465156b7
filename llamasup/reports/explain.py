"""Where a request for a name would go now, and how each target has been doing. It changes nothing.

The choice and the reasons come from the picker that real requests use.
"""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain

from llamasup.backends.url import RemoteServer
from llamasup.config.schema import Priority
from llamasup.dispatch.dispatcher import Dispatcher, no_target
from llamasup.dispatch.routing import Route, diverted, find_route, is_in_a_pool, known_as, route_to
from llamasup.errors import Refusal
from llamasup.fleet.fleet import Fleet
from llamasup.policy.breaker import Breaker
from llamasup.policy.pacer import Ceiling, slots_ceiling
from llamasup.policy.pools import Choice
from llamasup.policy.reason import Reason
from llamasup.protocol.body import Body
from llamasup.protocol.call import Attempt, Call, Trace
from llamasup.reports.figures import Traffic, mean_latency, spread, working_seconds
from llamasup.reports.findings import Finding, capped, trouble_with
from llamasup.reports.status import Json, as_why, server_news

SHOWN_EVENTS_OF_A_KIND = 3


class Explanation:
    """Of a small chat request that names a pool, a model or a target."""

    def __init__(self, dispatcher: Dispatcher, name: str) -> None:
        self._dispatcher, self._fleet, self._name, self._now = dispatcher, dispatcher.fleet, name, time.monotonic()
        call = Call("/v1/chat/completions", Body(b"{}", name), Trace())
        self._route, self._refusal = _route(self._fleet, call)
        call.trace.priority = self._route.priority
        self._choice = Choice() if self._refusal else dispatcher.picker.choose(self._route, call, {})
        self._traffic = Traffic(list(self._fleet.history.served.get(self._route.pool or "", ())), self._now)
        self.targets = list(dict.fromkeys(chain.from_iterable(self._route.tiers)))
        self._standings = {target: dispatcher.picker.standing(target, self._now) for target in self.targets}
        self.ceilings = {target: ceiling_of(self._fleet, target) for target in self.targets}

    def summary(self) -> Json:
        route, traffic = self._route, self._traffic
        tiers = enumerate(route.tiers, 1)
        return {
            "kind": "pool" if route.pool else "model",
            "name": self._name,
            "pool": route.pool,
            "via": route.via,
            "priority": route.priority,
            "decision": self._decision(),
            "served": {"count": traffic.count, "seconds": traffic.seconds, "per_minute": traffic.per_minute},
            "targets": [self._target(target, number, tier) for number, tier in tiers for target in tier],
            "findings": list(self._findings()),
        }

    def in_full(self) -> Json:
        fleet, served = self._fleet, self._traffic.served
        pool = fleet.settings.config.pools.get(self._route.pool or "")
        hosts = (peer.name for target in self.targets if (peer := fleet.peer_with(_server_of(target))))
        subjects = {self._name, *self.targets, *map(fleet.real_target, self.targets), *map(_server_of, self.targets)}
        return self.summary() | {
            "host": fleet.settings.host,
            "diverted_to": diverted(fleet, self._name),
            "spill_after": self._route.spill_after,
            "redirects": [rule.model_dump(exclude_defaults=True) for rule in pool.redirect] if pool else [],
            "waits": spread(trace.waited for trace in served),
            "first_token": spread(trace.first_token for trace in served if trace.first_token is not None),
            "events": fleet.history.events_of({*subjects, *hosts}, SHOWN_EVENTS_OF_A_KIND),
        }

    def _decision(self) -> Json:
        route, choice = self._route, self._choice
        waiting = sum(
            bool(trace.why_waiting) and (trace.pool or trace.target or trace.asked) == route.name
            for trace in self._fleet.history.running.values()
        )
        if choice.target:
            reason = self._first(choice.target)
        elif choice.waits:
            reason = Reason("waits", "no target can take it yet")
        else:
            refusal = self._refusal or no_target(route, choice)
            reason = Reason(refusal.code, refusal.message)
        return {"target": choice.target, "waits": choice.waits, "waiting": waiting, **as_why(reason)}

    def _first(self, target: str) -> Reason | None:
        """What would have to happen there before it is served."""
        fleet = self._fleet
        if self._route.priority is Priority.BACKGROUND and (held := fleet.why_held(target)):
            return held
        if reason := self._standings[target].reason:
            return reason
        server, _, name = fleet.real_target(target).partition("/")
        models = server_news(fleet, server).models
        if name not in models or models[name].state == "loaded":
            return None
        others = ", ".join(other for other, news in models.items() if news.state == "loaded")
        return Reason("load", "it has to load first" + (f"; {server} now holds {others}" if others else ""))

    def _target(self, target: str, number: int, tier: Mapping[str, float]) -> Json:
        attempts, standing = self._attempts(target), self._standings[target]
        failed = [attempt for attempt in attempts if attempt.has_failed]
        return {
            "target": target,
            "tier": number,
            "state": standing.state,
            "chosen": target == self._choice.target,
            **as_why(self._choice.skipped.get(target) or standing.reason),
            "weight": tier[target],
            "weight_in_tier": tier[target] / sum(tier.values()),
            "share_in_tier": self._traffic.share_of([target], among=tier),
            "share": self._traffic.share_of([target]),
            "calls": len(attempts),
            "errors": len(failed),
            "last_error": failed[-1].outcome if failed else None,
            "latency": spread(working_seconds(attempts)),
            "breaker": _breaker(self._dispatcher.breakers.by_target.get(target), self._now),
            "ceiling": self.ceilings[target],
            "ceiling_of": self._sharer(target),
        }

    def _findings(self) -> Iterator[Finding]:
        sharing, breakers = defaultdict(list), self._dispatcher.breakers.by_target
        for target in self.targets:
            sharing[self._sharer(target)].append(target)
            if finding := trouble_with(target, self._standings[target], breakers.get(target), self._attempts(target)):
                yield finding
        for name, targets in sharing.items():
            if ceiling := self.ceilings[targets[0]]:
                yield from capped(name, targets, ceiling, self._traffic, swaps=name in targets)

    def _sharer(self, target: str) -> str:
        """Whose ceiling it is: all the models of a `url` server share its keys."""
        return _server_of(target) if isinstance(self._fleet.backend(target), RemoteServer) else target

    def _attempts(self, target: str) -> list[Attempt]:
        kept = self._fleet.history.attempts.get(name := known_as(self._fleet, target), ())
        return [attempt for attempt in kept if attempt.target == target] if name.endswith("/*") else list(kept)


def ceiling_of(fleet: Fleet, target: str) -> Ceiling | None:
    """None for a peer's model: from here, its latency includes the peer's queue."""
    server, attempts = _server_of(target), fleet.history.attempts
    if isinstance(backend := fleet.backend(target), RemoteServer):
        shared = (kept for name, kept in attempts.items() if _server_of(name) == server)
        return backend.pacer.ceiling(mean_latency(shared))
    if not (local := fleet.local.get(server)):
        return None
    target = fleet.real_target(target)
    resident = local.controller.scheduler.residents.get(target.partition("/")[2])
    latency = mean_latency([attempts.get(target, ())])
    return slots_ceiling(resident.slots, latency) if resident and resident.slots and latency else None


def _route(fleet: Fleet, call: Call) -> tuple[Route, Refusal | None]:
    """A pool's cloud target is refused by name, but it has figures all the same."""
    try:
        return find_route(fleet, call), None
    except Refusal as refusal:
        if not is_in_a_pool(fleet.settings.config, call.body.model):
            raise
        return route_to(fleet.settings.config, call.body.model), refusal


def _breaker(breaker: Breaker | None, now: float) -> Json:
    if not (breaker and breaker.is_open):
        return {"state": "closed", "failures": breaker.failures if breaker else 0, "next_probe": None}
    state = "open" if now < breaker.probe_at else "probing"
    return {"state": state, "failures": breaker.failures, "next_probe": max(breaker.probe_at - now, 0)}


def _server_of(target: str) -> str:
    return target.partition("/")[0]
