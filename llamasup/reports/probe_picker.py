"""Picks a probe's target, and allows only the targets and side effects that the user has agreed to."""

import time
from collections.abc import Iterable, Mapping

from llamasup.config.target import Target
from llamasup.dispatch.lines import RuledOut
from llamasup.dispatch.picker import Picker
from llamasup.dispatch.routing import Route
from llamasup.fleet.fleet import Fleet
from llamasup.history.trace import Trace
from llamasup.policy.pools import Choice, Chooser, State, WeightedRoundRobin
from llamasup.policy.reason import Reason, Why
from llamasup.protocol.call import Call
from llamasup.protocol.views.probe import Effect
from llamasup.reports.probe_effects import effects_of


class ProbePicker:
    """Picks the target for a probe's request, within what the user has agreed to.

    `agreed` maps each target that may be probed to the side effects that are allowed for it. A target is skipped if it
    is not in `agreed`, or if probing it now would have any other side effect.
    """

    def __init__(self, fleet: Fleet, picker: Picker, agreed: Mapping[str, frozenset[Effect]]) -> None:
        self.skipped: Mapping[Target, Reason] = {}  # the targets that the last pick skipped, and why
        self._fleet = fleet
        self._picker = picker
        self._agreed = {Target.parse(name): effects for name, effects in agreed.items()}

    async def pick(self, route: Route, call: Call, trace: Trace, ruled_out: RuledOut) -> Choice[Target]:
        if route.pool:
            not_agreed = self._not_agreed(self._fleet.settings.pooled_targets)  # a reload may add any of them
            choice = await self._picker.pick(route, call, trace, {**not_agreed, **ruled_out})
        else:
            choice = await self._pick_alone(route, ruled_out)
        self.skipped = choice.skipped
        return choice

    async def _pick_alone(self, route: Route, ruled_out: RuledOut) -> Choice[Target]:
        """Waits until the route's only target can take the probe, and returns it as the choice.

        If the target is down, resting, ruled out or not agreed to, the choice has only the reason for skipping it. So,
        unlike a client's request, a probe does not wait for a rate limit to end, but reports the limit as its result.
        """
        target = route.first_target
        while True:
            now = time.monotonic()
            standing = self._picker.standing(target, now)
            if standing.reason and standing.state in (State.DOWN, State.RESTING):
                return Choice(skipped={target: standing.reason})
            reason = ruled_out.get(target) or self._not_agreed([target]).get(target)
            if reason:
                return Choice(skipped={target: reason})
            choice = Chooser(route.tiers, {target: standing}, WeightedRoundRobin(), now, now).choose()
            if choice.target:
                return choice
            await self._fleet.changes.wait(choice.review_at)

    def _not_agreed(self, targets: Iterable[Target]) -> dict[Target, Reason]:
        reasons = {}
        for target in targets:
            real = self._fleet.real_target(target)
            if real not in self._agreed:
                reasons[target] = Reason(Why.NOT_AGREED, f"{target} was left out of this probe")
                continue
            more = ", ".join(sorted(effects_of(self._fleet, real) - self._agreed[real]))
            if more:
                reasons[target] = Reason(Why.NOT_AGREED, f"{target} now needs agreement to: {more}")
        return reasons
