"""Lays out the daemon's explanation of a pool, a model or a request for a terminal."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec import UNSET
from rich.console import Group, RenderableType

from llamasup.cli.output import clock_time, plain, table, with_time_left
from llamasup.config.endpoints import CHAT
from llamasup.config.units import show_count, show_duration, show_number, show_share
from llamasup.protocol.views.explain import (
    DecisionView,
    Explanation,
    NameExplanation,
    PoolExplanation,
    Spread,
    TargetView,
)
from llamasup.protocol.views.requests import WAITING, AttemptView, PeerWaitsView, RequestExplanation, TokensView

Lines = Iterator[RenderableType]


def explanation_screen(explanation: Explanation) -> RenderableType:
    if isinstance(explanation, RequestExplanation):
        return Group(*_request_lines(explanation))
    return Group(*_name_lines(explanation))


def shows_a_problem(explanation: Explanation) -> bool:
    if isinstance(explanation, RequestExplanation):
        return _has_failed(explanation)
    return bool(explanation.findings) or explanation.decision.is_refused


def _has_failed(request: RequestExplanation) -> bool:
    from llamasup.history.trace import RequestOutcome  # this brings in pydantic, which is slow to import

    return request.outcome not in (RequestOutcome.OK, RequestOutcome.RUNNING, RequestOutcome.MOVED, WAITING)


def _name_lines(explanation: NameExplanation) -> Lines:
    targets = explanation.targets
    is_pool = isinstance(explanation, PoolExplanation)
    kind = "pool" if is_pool else "model"
    yield plain(f"{explanation.name}: a {kind}, {explanation.priority}, as {explanation.host} sees it", "bold")
    yield from map(plain, _routing(explanation))
    yield plain(_decision(explanation.decision), "red" if explanation.decision.is_refused else "")
    for finding in explanation.findings:
        yield ""
        yield plain(finding.text, "yellow")
    yield ""
    yield _figures(targets, is_pool=is_pool)
    if explanation.served.count:
        yield plain(_traffic(explanation), "dim")

    skipped = [(each.target, each.reason) for each in targets if each.reason and not each.chosen]
    yield from _section(("SKIPPED", "WHY"), skipped)
    avoided = [(each.target, each.avoided_by_batches) for each in targets if each.avoided_by_batches]
    yield from _section(("BATCHES AVOID", "WHY"), avoided)
    ceilings = {each.ceiling_of: each.ceiling for each in targets if each.ceiling}
    limits = [(name, show_number(each.per_minute), each.cause, each.remedy) for name, each in ceilings.items()]
    yield from _section(("CEILING OF", "A MINUTE", "SET BY", "TO LIFT IT"), limits)
    errors = [(each.target, each.last_error) for each in targets if each.last_error]
    yield from _section(("FAILED", "LAST ERROR"), errors)
    events = [(clock_time(event.at), f"{event.subject}: {event.text}") for event in explanation.events]
    yield from _section(("LATELY", ""), events)


def _section(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> Lines:
    """Yields a blank line and a table, or nothing if there are no rows."""
    if rows:
        yield ""
        yield table(headings, rows)


def _routing(explanation: NameExplanation) -> Iterator[str]:
    if explanation.via:
        how = "diverted" if explanation.diverted_to else "redirected"
        yield f"It is {how}: {_chain([*explanation.via, explanation.pool])}."
    for rule in explanation.redirects:
        terms = (f"{key}: {', '.join(value) if isinstance(value, list) else value}" for key, value in rule.when.items())
        yield f"A request with {{{'; '.join(terms)}}} goes to the pool {rule.pool} instead."
    if explanation.spill_after is not None:
        when = f"after {show_duration(explanation.spill_after)}" if explanation.spill_after else "at once"
        yield f"A busy tier spills to the next {when}."


def _decision(decision: DecisionView) -> str:
    request = "A request" if decision.path == CHAT.path else f"A request to {decision.path}"
    if decision.is_refused:
        return f"{request} now is refused with {decision.code}: {decision.reason}"
    where = f"goes to {decision.target}" if decision.target else "waits"
    reason = f": {decision.reason}" if decision.reason else ""
    queue = f" Waiting already: {show_number(decision.waiting)}." if decision.waiting else ""
    wait = f" It would wait about {show_duration(decision.expected_wait)}." if decision.expected_wait else ""
    return f"{request} now {where}{reason}.{wait}{queue}"


def _figures(targets: list[TargetView], *, is_pool: bool) -> RenderableType:
    columns: dict[str, Sequence[object]] = {
        "TIER": [each.tier for each in targets],
        "TARGET": [each.target for each in targets],
        "STATE": [each.state for each in targets],
        "WEIGHT": [_share(each.weight_in_tier) for each in targets],
        "SERVED": [_share(each.share_in_tier) for each in targets],
        "OF POOL": [_share(each.share) for each in targets],
        "P50/P95": [_spread(each.latency) for each in targets],
        "ERRORS": [f"{each.errors}/{each.calls}" for each in targets],
        "BREAKER": [each.breaker.state for each in targets],
    }
    headings = list(columns) if is_pool else ["TARGET", "STATE", "P50/P95", "ERRORS", "BREAKER"]
    return table(headings, zip(*(columns[heading] for heading in headings), strict=True))


def _traffic(explanation: NameExplanation) -> str:
    served = explanation.served
    first_token = f"; first token {_spread(explanation.first_token)}" if explanation.first_token else ""
    return (
        f"WEIGHT and SERVED are shares of the tier. Of the last {show_count(served.count, 'answer')}, "
        f"over {show_duration(served.seconds)}: waited {_spread(explanation.waits)}{first_token}."
    )


def _request_lines(request: RequestExplanation) -> Lines:
    style = "bold red" if _has_failed(request) else "bold"
    yield plain(f"{request.id}: {request.outcome}, {show_duration(request.seconds)}", style)
    if request.reason:
        yield plain(with_time_left(request.reason, request.expected_wait), "yellow")
    arrival = f"{clock_time(request.at)} from {request.caller or 'a client'} at {request.client}, {request.path}"
    yield from _section(("Arrived", arrival), _request_rows(request))
    attempts = [
        (each.target, show_duration(each.after), show_duration(each.seconds), _ending(each, request))
        for each in request.attempts
    ]
    yield from _section(("ATTEMPT", "AFTER", "TOOK", "OUTCOME"), attempts)
    cuts = [
        (each.target, show_duration(each.after), show_number(each.tokens), each.cause) for each in request.continuations
    ]
    yield from _section(("CUT AND CONTINUED", "AFTER", "AT TOKEN", "CAUSE"), cuts)
    skipped = [(each.target, each.reason) for each in request.skipped]
    yield from _section(("SKIPPED", "WHY, AT THE TIME"), skipped)


def _ending(attempt: AttemptView, request: RequestExplanation) -> str:
    from llamasup.history.trace import RequestOutcome

    if request.outcome == WAITING and attempt.outcome == RequestOutcome.RUNNING:
        return WAITING
    if attempt.trouble in (None, attempt.outcome):
        return attempt.outcome
    return f"{attempt.outcome}: {attempt.trouble}"


def _request_rows(request: RequestExplanation) -> list[tuple[str, str]]:
    route = dict.fromkeys([request.model, *request.via, request.pool, request.target])
    rows = [("Route", f"{_chain(route)}, {request.priority}"), (f"On {request.host}", _waits(request))]
    if request.present_wait:
        rows.append(("Present wait", show_duration(request.present_wait)))
    if request.peer:
        rows.append((f"On {request.peer.host}", _waits_on_peer(request.peer)))
    if request.first_token is not None:
        rows.append(("First token", show_duration(request.first_token)))
    if request.tokens:
        rows.append(("Tokens", _tokens(request.tokens, request.tokens_per_second)))
    if request.reuse:
        rows.append(("Reuse", request.reuse.reason))
    return rows


def _waits(times: RequestExplanation | PeerWaitsView) -> str:
    waits = [("queued", times.queued), ("swapping", times.swapping), ("paused", times.paused)]
    text = ", ".join(f"{name} {show_duration(seconds)}" for name, seconds in waits if seconds is not UNSET)
    return f"{text}, before the present wait" if times.outcome == WAITING else text


def _waits_on_peer(peer: PeerWaitsView) -> str:
    if peer.outcome is UNSET:
        return "unknown: it is down, or has forgotten the request"
    if peer.reason is UNSET or not peer.reason:
        return _waits(peer)
    return f"{_waits(peer)}: {with_time_left(peer.reason, peer.expected_wait or None)}"


def _tokens(tokens: TokensView, per_second: float | None) -> str:
    read = f"{show_number(tokens.input)} in, of which {show_number(tokens.cached)} from the cache"
    text = f"{read}; {show_number(tokens.output)} out"
    return f"{text}, at {show_number(per_second)} tokens/s" if per_second else text


def _chain(names: Iterable[str | None]) -> str:
    return " -> ".join(filter(None, names))


def _spread(spread: Spread | None) -> str:
    return f"{show_duration(spread.p50)}/{show_duration(spread.p95)}" if spread else "-"


def _share(share: float | None) -> str:
    return "-" if share is None else show_share(share)
