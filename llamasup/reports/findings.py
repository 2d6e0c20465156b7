"""Turns the figures of `llamasup explain` into findings: sentences that say what is wrong."""

from collections.abc import Collection, Sequence

from llamasup.config.target import Target
from llamasup.config.units import show_rate, show_share
from llamasup.errors import Code, did_you_mean
from llamasup.history.trace import Attempt
from llamasup.policy.attempts import Fault
from llamasup.policy.breaker import Breaker
from llamasup.policy.pools import Standing, State
from llamasup.policy.reason import Why
from llamasup.protocol.views.explain import CeilingView, Finding, FindingCode
from llamasup.reports.figures import Traffic

JUDGED_ATTEMPTS = 20
LEAST_REQUESTS = 10
NOTABLE_SHARE = 0.2
NEAR_CEILING = 0.7


def trouble_with(
    target: Target, standing: Standing, breaker: Breaker | None, attempts: Sequence[Attempt]
) -> Finding | None:
    """Returns a target's most serious problem, if it has any."""
    name = str(target)
    reason = standing.reason
    if reason and standing.state in (State.DOWN, State.RESTING, State.SUSPECT):
        if reason.code is Why.BREAKER_OPEN and breaker and breaker.is_silent:
            return Finding(FindingCode.SILENT, name, f"{name} is silent: {reason}")
        return Finding(reason.code, name, reason.text if reason.text.startswith(name) else f"{name}: {reason}")
    if breaker and breaker.openings:
        return None  # the breaker had opened, but a probe has succeeded since the last failure
    if attempts and attempts[-1].fault is Fault.DEAD_AIR:
        return Finding(FindingCode.SILENT, name, f"{name} was silent on its last call: {attempts[-1].summary}")
    latest = attempts[-JUDGED_ATTEMPTS:]
    failed = [attempt for attempt in latest if attempt.has_failed]
    if len(failed) > 1 and len(failed) >= NOTABLE_SHARE * len(latest):
        text = f"{name} failed {len(failed)} of its last {len(latest)} calls. The last time: {failed[-1].summary}"
        return Finding(FindingCode.FAILING, name, text)
    return None


def lacks_routes(target: Target, paths: Sequence[str]) -> Finding | None:
    if not paths:
        return None
    text = f"{target} does not serve {', '.join(paths)}, and gets such requests only if nothing else is left."
    return Finding(Why.NO_ROUTE, str(target), text)


def unknown_to_its_host(target: Target, host: str, listed: Collection[str]) -> Finding | None:
    """Returns a finding if the peer `host` does not have the model of `target`, and otherwise None.

    `listed` holds the model names and aliases that the peer reports for the target's server. If it is empty, nothing is
    known, and there is no finding.
    """
    if not listed or target.model in listed:
        return None
    text = f"{host} has no model {target}, and will refuse its requests.{did_you_mean(target.model, listed)}"
    return Finding(Code.MODEL_NOT_FOUND, str(target), text)


def capped(
    name: str, targets: Sequence[Target], ceiling: CeilingView, traffic: Traffic, *, swaps: bool
) -> Finding | None:
    """Returns a finding if the rate ceiling that `targets` share limits the pool's throughput, and otherwise None.

    `name` is the server or target that has the ceiling. `swaps` says that the targets' server swaps models. On such a
    server a target may be full merely because another model is loaded, so there is a finding only if the targets'
    traffic is also near the ceiling.
    """
    full = traffic.found_full(targets)
    share = traffic.share_of(targets) or 0
    rate = traffic.per_minute or 0
    if traffic.count < LEAST_REQUESTS or full < NOTABLE_SHARE:
        return None
    if swaps and share * rate < NEAR_CEILING * ceiling.per_minute:
        return None
    text = (
        f"{name} has a ceiling of {show_rate(ceiling.per_minute)}, set by {ceiling.cause}. "
        f"It served {show_share(share)} of this pool, which runs at {show_rate(rate)}, "
        f"and {show_share(full)} of the latest requests found it full. To lift it: {ceiling.remedy}."
    )
    return Finding(FindingCode.CAPPED, name, text)
