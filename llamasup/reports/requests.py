"""What became of a request, or what it waits for."""

import time
from collections import defaultdict

from llamasup.config.schema import Priority
from llamasup.fleet.fleet import Fleet
from llamasup.policy.reason import Reason
from llamasup.protocol.call import Attempt, Trace
from llamasup.reports.status import Json, as_why

SHOWN_QUEUES = 20


def queues(fleet: Fleet) -> list[Json]:
    """The waiting requests, grouped, with the oldest of each to speak for it. So no batch can hide a person's."""
    groups: defaultdict[tuple[bool, str, str | None], list[Trace]] = defaultdict(list)
    for trace in fleet.history.running.values():
        if trace.why_waiting:
            groups[trace.priority is Priority.BACKGROUND, trace.asked, trace.target].append(trace)
    shown = sorted(groups, key=lambda key: key[0])[:SHOWN_QUEUES]
    return [{"count": len(groups[key]), "oldest": request_summary(fleet, groups[key][0])} for key in shown]


def request_summary(fleet: Fleet, trace: Trace) -> Json:
    age, usage = time.monotonic() - trace.arrived, trace.usage
    return {
        "id": trace.id,
        "at": round(time.time() - age, 1),
        "model": trace.asked,
        "target": trace.target,
        "priority": trace.priority,
        "outcome": "waiting" if trace.why_waiting else trace.outcome,
        **as_why(_why(fleet, trace)),
        "seconds": age if trace.seconds is None else trace.seconds,
        "queued": trace.queued,
        "swapping": trace.swapping,
        "paused": trace.paused,
        "first_token": trace.first_token,
        "tokens": usage and {"input": usage.input, "cached": usage.cached, "output": usage.output},
        "tokens_per_second": trace.tokens_per_second,
    }


def explain_request(fleet: Fleet, trace: Trace) -> Json:
    return {
        "kind": "request",
        "host": fleet.settings.host,
        **request_summary(fleet, trace),
        "path": trace.path,
        "client": trace.client,
        "origin": trace.origin,
        "pool": trace.pool,
        "via": trace.via,
        "attempts": [_attempt(trace, attempt) for attempt in trace.attempts],
        "skipped": [{"target": target, **as_why(reason)} for target, reason in trace.skipped.items()],
        "peer": None,
    }


def _why(fleet: Fleet, trace: Trace) -> Reason | None:
    if trace.why_waiting:
        return trace.why_waiting()
    if trace.seconds is None and trace.target and trace.priority is Priority.BACKGROUND:
        return fleet.why_held(trace.target)
    return Reason(trace.outcome, trace.error) if trace.error else None


def _attempt(trace: Trace, attempt: Attempt) -> Json:
    return {
        "target": attempt.target,
        "after": attempt.started - trace.arrived,
        "seconds": time.monotonic() - attempt.started if attempt.seconds is None else attempt.seconds,
        "outcome": attempt.outcome,
        "failed": attempt.has_failed,
    }
