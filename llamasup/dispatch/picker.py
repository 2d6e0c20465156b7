"""Gathers each target's standing for the pool policy, and holds a request until that names a target."""

import asyncio
import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Mapping

from msgspec.structs import replace

from llamasup.config.schema import OwnedServer, Priority
from llamasup.dispatch.breakers import Breakers
from llamasup.dispatch.routing import Route, find_route
from llamasup.errors import Code, Refusal
from llamasup.fleet.fleet import Fleet
from llamasup.policy.hosts import Health
from llamasup.policy.pools import Choice, Chooser, Dealer, Standing, State
from llamasup.policy.reason import Reason
from llamasup.protocol.call import Call

KEPT_CONVERSATIONS = 10_000


class Picker:
    def __init__(self, fleet: Fleet, breakers: Breakers) -> None:
        self._waiting: Counter[str] = Counter()  # by pool, or else by server
        self._fleet, self._breakers = fleet, breakers
        self._dealers: defaultdict[str | None, Dealer] = defaultdict(Dealer)
        self._homes: OrderedDict[Hashable, str] = OrderedDict()
        # Only the first of each line looks at the targets, so a change costs the same however many wait.
        self._lines: dict[Hashable, tuple[asyncio.Lock, set[Call]]] = {}

    async def pick(self, route: Route, call: Call, failed: Mapping[str, Reason]) -> Choice:
        key = route.name, call.trace.priority, frozenset(failed)  # those in one line have the same choices
        conversation, is_known = self._conversation(route, call)
        home = self._homes.get(conversation) if is_known else None
        choice = None if key in self._lines else self.choose(route, call, failed, home)
        if not choice or choice.waits:
            choice = await self._wait_in_line(key, route.pool or route.name.partition("/")[0], call, failed, home)
        self._dealers[route.pool].on_dealt(choice)
        if conversation and choice.target:
            self._homes[conversation] = choice.target
            self._homes.move_to_end(conversation)
            if len(self._homes) > KEPT_CONVERSATIONS:
                self._homes.popitem(last=False)
        return choice

    def choose(self, route: Route, call: Call, failed: Mapping[str, Reason], home: str | None = None) -> Choice:
        """Changes nothing, so that `explain` can ask too."""
        now, standings = time.monotonic(), {}
        for index, tier in enumerate(route.tiers):
            for target in tier:
                reason = failed.get(target)
                is_first = index == 0 and not call.forwarded_to
                standings[target] = (
                    Standing(State.DOWN, reason) if reason else self.standing(target, now, is_first=is_first)
                )
        dealer = self._dealers[route.pool]
        choice = Chooser(route.tiers, standings, dealer, call.trace.arrived, now, route.spill_after, home).choose()
        # Background work outwaits a host, unless another target has failed on it and it may itself be the cause.
        has_failed = any(reason.code == Code.UPSTREAM_FAILED for reason in failed.values())
        if not choice.target and call.trace.priority is Priority.BACKGROUND and not has_failed:
            choice.waits |= any(reason.code == "host_down" for reason in choice.skipped.values())
        return choice

    def standing(self, target: str, now: float, *, is_first: bool = False) -> Standing:
        fleet = self._fleet
        if not (backend := fleet.backend(target)):
            return Standing(State.DOWN, Reason(Code.NO_TARGET, f"{target} was taken out of the config"))
        if fleet.is_in_maintenance(target):
            return Standing(State.DOWN, Reason("maintenance", f"{target} is out for maintenance"))
        server = fleet.settings.config.servers.get(target.partition("/")[0])
        standby_for = server.standby_for if isinstance(server, OwnedServer) else None
        if standby_for and is_first and self._is_up(standby_for):  # nothing is ahead of it, so its host decides
            text = f"{target} serves only while {standby_for} is down, and {standby_for} is up. Ask for a pool."
            return Standing(State.DOWN, Reason(Code.STANDBY_ONLY, text))
        standing = backend.standing(target, now)
        breaker = self._breakers.by_target.get(target)
        if breaker and breaker.is_open and standing.state is not State.DOWN:
            standing = replace(standing, state=State.SUSPECT, reason=breaker.why(now))
        return replace(standing, is_standby=True) if standby_for else standing

    def _is_up(self, host: str) -> bool:
        peer = self._fleet.peers.get(host)
        return not peer or peer.health.state is Health.UP

    def _conversation(self, route: Route, call: Call) -> tuple[Hashable, bool]:
        """Its key, and whether it may have a home already. Equal first turns are not one conversation."""
        if all(len(tier) == 1 for tier in route.tiers):
            return None, False
        if named := call.conversation or call.body.cache_key:
            return (route.pool, hash(named)), True
        opening = call.body.opening()
        return ((route.pool, opening[0]), opening[1]) if opening else (None, False)

    async def _wait_in_line(
        self, key: Hashable, name: str, call: Call, failed: Mapping[str, Reason], home: str | None
    ) -> Choice:
        trace, limit = call.trace, self._fleet.settings.config.limits.queue
        if self._waiting[name] >= (limit if trace.priority is Priority.INTERACTIVE else limit * 3 // 4 or 1):
            text = f"{self._waiting[name]} requests are already waiting. Try again later, or raise limits.queue."
            raise Refusal(Code.QUEUE_FULL, text)

        def choose() -> Choice:  # routed afresh, since a reload or an admin may have changed the pool
            return self.choose(find_route(self._fleet, call), call, failed, home)

        turn, line = self._lines.setdefault(key, (asyncio.Lock(), set()))
        line.add(call)
        self._waiting[name] += 1
        started, trace.why_waiting = time.monotonic(), lambda: _why_waiting(choose)
        try:
            async with turn:
                while (choice := choose()).waits:
                    await self._fleet.changes.wait(choice.review_at)
                    if trace.priority is Priority.BACKGROUND:
                        await asyncio.sleep(0)  # an interactive line looks first
                return choice
        finally:
            trace.queued += time.monotonic() - started
            trace.why_waiting = None
            self._waiting[name] -= 1
            line.remove(call)
            if not line:
                del self._lines[key]


def _why_waiting(choose: Callable[[], Choice]) -> Reason:
    try:
        skipped = choose().skipped
    except Refusal as refusal:
        return Reason(refusal.code, refusal.message)
    code = next((reason.code for reason in skipped.values()), "queued")
    return Reason(code, "; ".join(f"{target}: {reason}" for target, reason in skipped.items()) or "others are ahead")
