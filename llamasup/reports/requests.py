"""Reports what happened to a request, or what it is waiting for."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from msgspec.structs import asdict, replace

from llamasup.backends.peer_host import Peer
from llamasup.config.schema import Priority
from llamasup.config.target import Target
from llamasup.engine import AnswerProgress
from llamasup.errors import Code, Refusal
from llamasup.fleet.fleet import Fleet
from llamasup.history.trace import Attempt, Origin, RequestOutcome, Trace
from llamasup.policy.reason import Reason
from llamasup.policy.rights import Rights
from llamasup.protocol.views.requests import (
    WAITING,
    AttemptView,
    ContinuationView,
    PeerWaitsView,
    RequestExplanation,
    RequestView,
    ReuseView,
    RunningView,
    SkippedView,
    TokensView,
)
from llamasup.protocol.views.status import QueueView, WaiterView

SHOWN_QUEUES = 20
SHOWN_RUNNING = 100


def queue_views(fleet: Fleet, waiting: Iterable[Trace]) -> list[QueueView]:
    """Groups the waiting requests by priority, requested name and target.

    Interactive groups come first, so that a large batch cannot push them past the limit of `SHOWN_QUEUES`.
    """
    groups: defaultdict[tuple[Priority, str, Target | None], list[Trace]] = defaultdict(list)
    for trace in waiting:
        groups[trace.priority, trace.asked, trace.target].append(trace)
    ordered = sorted(groups.values(), key=lambda traces: traces[0].priority is Priority.BACKGROUND)
    return [QueueView(count=len(traces), oldest=request_view(fleet, traces[0])) for traces in ordered[:SHOWN_QUEUES]]


def waiter_view(trace: Trace, now: float) -> WaiterView:
    reason = trace.why_waiting()
    return WaiterView(
        id=trace.id,
        model=trace.asked,
        target=str(trace.target) if trace.target else None,
        priority=trace.priority,
        seconds=round(now - trace.arrived, 1),
        code=reason.code if reason else None,
        reason=reason.text if reason else None,
        expected_wait=_expected_wait(reason),
    )


async def running_views(fleet: Fleet, running: list[Trace]) -> list[RunningView]:
    """Returns views of at most `SHOWN_RUNNING` of the requests, in the order given, but with batch lines last."""
    progress: dict[Trace, AnswerProgress] = {}
    for each in await asyncio.gather(*(supervisor.progress() for supervisor in fleet.supervisors.values())):
        progress |= each
    views = []
    for trace in sorted(running, key=lambda each: each.is_batch)[:SHOWN_RUNNING]:
        known = progress.get(trace)
        tokens = max(known.tokens, trace.events_sent) if known else trace.events_sent or None
        held = _reason_for(fleet, trace)
        view = RunningView(
            id=trace.id,
            caller=trace.caller,
            model=trace.asked,
            target=str(trace.target) if trace.target else None,
            priority=trace.priority,
            seconds=round(time.monotonic() - trace.arrived, 1),
            prompt_read=known.prompt_read if known else None,
            tokens=tokens,
            held=held.text if held else None,
        )
        views.append(view)
    return views


def request_view(fleet: Fleet, trace: Trace) -> RequestView:
    age = time.monotonic() - trace.arrived
    reason = _reason_for(fleet, trace)
    usage = trace.usage
    return RequestView(
        id=trace.id,
        at=round(trace.arrived_unix_time, 1),
        model=trace.asked,
        target=str(trace.target) if trace.target else None,
        priority=trace.priority,
        outcome=WAITING if trace.is_waiting else trace.outcome,
        code=reason.code if reason else None,
        reason=reason.text if reason else trace.trouble,
        expected_wait=_expected_wait(reason),
        seconds=age if trace.seconds is None else trace.seconds,
        queued=trace.queued,
        swapping=trace.swapping,
        paused=trace.paused_so_far,
        first_token=trace.first_token,
        tokens=TokensView(input=usage.input, cached=usage.cached, output=usage.output) if usage else None,
        tokens_per_second=trace.tokens_per_second,
        caller=trace.caller,
        owner=trace.owner,
        gpu_seconds=trace.gpu_seconds,
        cost=trace.cost,
        present_wait=trace.present_wait,
    )


async def explain_request(fleet: Fleet, request_id: str, rights: Rights, *, may_ask_peers: bool) -> RequestExplanation:
    """Returns all that is known of a request, here or, if `may_ask_peers` is set, on a peer.

    Raises a Refusal if the request is unknown, or if `rights` does not allow seeing it.
    """
    trace = fleet.history.find(request_id)
    if not trace:
        with suppress(Refusal):
            trace = await fleet.records.ask(lambda database: database.find(request_id))
    accounts = []
    if trace and rights.may_see(trace.owner):
        ours = _explanation_of(fleet, trace)
        peer = _peer_that_had(fleet, trace.attempts[-1]) if trace.attempts else None
        if peer and may_ask_peers:
            _add_what_the_peer_knows(ours, peer.name, await peer.explain(request_id))
        if not _may_have_gone_elsewhere(trace):
            return ours
        accounts.append(ours)
    peers = list(fleet.peers.values()) if may_ask_peers else []
    for theirs in await asyncio.gather(*(peer.explain(request_id) for peer in peers)):
        if isinstance(theirs, RequestExplanation) and rights.may_see(theirs.owner):
            accounts.append(theirs)
    if not accounts:
        text = f"{request_id} is not known. history.keep_for and history.disk limit what is kept."
        raise Refusal(Code.NOT_FOUND, text)
    return _fullest_of(accounts)


def _peer_that_had(fleet: Fleet, attempt: Attempt) -> Peer | None:
    """Returns the peer that the attempt went to. For a record that does not say, it is its server's present host."""
    return fleet.peers.get(attempt.host) if attempt.host else fleet.peer_of.get(attempt.target.server)


def _may_have_gone_elsewhere(trace: Trace) -> bool:
    """Tells whether the request came from a peer and failed here, so that the peer may have tried another target."""
    return trace.origin is Origin.PEER and trace.outcome not in (RequestOutcome.RUNNING, RequestOutcome.OK)


def _fullest_of(accounts: list[RequestExplanation]) -> RequestExplanation:
    """Returns the most complete of `accounts`, which are the explanations that several hosts give of one request.

    The first choice is the account of the host that the client asked. If that host forwarded its last attempt to a
    peer, the peer's details are added to it. If that host gave no account, the result is one that reports success, or
    else the first.
    """
    forwarded = [each for each in accounts if each.origin == Origin.PEER]
    original = next((each for each in accounts if each.origin != Origin.PEER), None)
    if not original:
        return next((each for each in forwarded if each.outcome == RequestOutcome.OK), forwarded[0])
    last = next((each for each in forwarded if each.model == original.target), None)
    if last:
        _add_what_the_peer_knows(original, last.host, last)
    return original


def _explanation_of(fleet: Fleet, trace: Trace) -> RequestExplanation:
    skipped = [SkippedView(target=str(target), code=why.code, reason=why.text) for target, why in trace.skipped.items()]
    return RequestExplanation(
        **asdict(request_view(fleet, trace)),
        host=fleet.settings.host,
        path=trace.path,
        client=trace.client,
        origin=trace.origin,
        pool=trace.pool,
        via=list(trace.via),
        attempts=[_attempt_view(trace, attempt) for attempt in trace.attempts],
        skipped=skipped,
        continuations=[
            ContinuationView(cause=cut.cause, target=str(cut.target), after=cut.at - trace.arrived, tokens=cut.tokens)
            for cut in trace.interruptions
        ],
        reuse=ReuseView(code=trace.reuse.code, reason=trace.reuse.text) if trace.reuse else None,
    )


def _add_what_the_peer_knows(ours: RequestExplanation, peer_name: str, theirs: object) -> None:
    """Adds to `ours`, the explanation of a forwarded request, the details from `theirs`, the peer's answer about it.

    The details are the request's past and expected wait on the peer, how much of its prompt was reused, and where its
    stream was cut and continued. If `theirs` is not an explanation of a request, only `peer_name` is added.
    """
    if not isinstance(theirs, RequestExplanation):
        ours.peer = PeerWaitsView(host=peer_name)
        return
    forwarded_after = ours.attempts[-1].after
    ours.continuations += [replace(cut, after=forwarded_after + cut.after) for cut in theirs.continuations]
    ours.reuse = theirs.reuse
    ours.expected_wait = theirs.expected_wait
    ours.peer = PeerWaitsView(
        host=theirs.host,
        outcome=theirs.outcome,
        reason=theirs.reason,
        expected_wait=theirs.expected_wait,
        seconds=theirs.seconds,
        queued=theirs.queued,
        swapping=theirs.swapping,
        paused=theirs.paused,
    )


def _expected_wait(reason: Reason | None) -> float | None:
    return round(reason.seconds_left, 1) if reason and reason.seconds_left is not None else None


def _reason_for(fleet: Fleet, trace: Trace) -> Reason | None:
    """Returns why a request is waiting, is paused or has failed, or None if none of these applies."""
    if trace.is_waiting:
        return trace.why_waiting()
    if trace.seconds is None and trace.target and trace.priority is Priority.BACKGROUND:
        return fleet.why_held(trace.target)
    return trace.error


def _attempt_view(trace: Trace, attempt: Attempt) -> AttemptView:
    return AttemptView(
        target=str(attempt.target),
        after=attempt.started - trace.arrived,
        seconds=time.monotonic() - attempt.started if attempt.seconds is None else attempt.seconds,
        outcome=_outcome_of(attempt),
        failed=attempt.has_failed,
        trouble=attempt.trouble,
    )


def _outcome_of(attempt: Attempt) -> str:
    if attempt.outcome is RequestOutcome.CLIENT_ERROR and not attempt.fault:
        return attempt.outcome
    return attempt.summary
