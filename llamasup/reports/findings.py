"""Reads the figures of an explanation as an operator would, and says in sentences what is wrong."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from llamasup.policy.breaker import Breaker
from llamasup.policy.pacer import Ceiling
from llamasup.policy.pools import Standing, State
from llamasup.protocol.call import Attempt
from llamasup.reports.figures import Traffic

JUDGED_ATTEMPTS = 20
LEAST_REQUESTS = 10
NOTABLE_SHARE = 0.2
NEAR_CEILING = 0.7

_DEAD_AIR = "dead air"


@dataclass(frozen=True)
class Finding:
    code: str
    subject: str
    text: str


def trouble_with(
    target: str, standing: Standing, breaker: Breaker | None, attempts: Sequence[Attempt]
) -> Finding | None:
    """The worst that can be said of a target, if anything."""
    reason = standing.reason
    if reason and standing.state in (State.DOWN, State.RESTING, State.SUSPECT):
        if reason.code == "breaker_open" and breaker and breaker.cause.startswith(_DEAD_AIR):
            return Finding("silent", target, f"{target} is silent: {reason}")
        text = reason.text if reason.text.startswith(target) else f"{target}: {reason}"
        return Finding(reason.code, target, text)
    if breaker and breaker.openings:
        return None  # a probe has found it well since its last failure
    if attempts and attempts[-1].outcome.startswith(_DEAD_AIR):
        return Finding("silent", target, f"{target} was silent on its last call: {attempts[-1].outcome}")
    latest = attempts[-JUDGED_ATTEMPTS:]
    failed = [attempt for attempt in latest if attempt.has_failed]
    if len(failed) > 1 and len(failed) >= NOTABLE_SHARE * len(latest):
        text = f"{target} failed {len(failed)} of its last {len(latest)} calls. The last time: {failed[-1].outcome}"
        return Finding("failing", target, text)
    return None


def capped(name: str, targets: Sequence[str], ceiling: Ceiling, traffic: Traffic, *, swaps: bool) -> Iterator[Finding]:
    """`targets` share the ceiling. One that swaps may be busy with another model, which no ceiling explains."""
    full, share, rate = traffic.found_full(targets), traffic.share_of(targets) or 0, traffic.per_minute or 0
    if traffic.count < LEAST_REQUESTS or full < NOTABLE_SHARE:
        return
    if swaps and share * rate < NEAR_CEILING * ceiling.per_minute:
        return
    text = (
        f"{name} has a ceiling of {show_rate(ceiling.per_minute)}, set by {ceiling.cause}. "
        f"It served {share:.0%} of this pool, which runs at {show_rate(rate)}, "
        f"and {full:.0%} of the latest requests found it full. To lift it: {ceiling.remedy}."
    )
    yield Finding("capped", name, text)


def show_rate(per_minute: float) -> str:
    return f"{per_minute:,.0f} a minute" if per_minute >= 10 else f"{float(f'{per_minute:.2g}'):g} a minute"
