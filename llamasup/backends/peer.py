"""Implements the backend for a server on another host.

That host applies its own swap rules, memory guard and pause to the requests that we forward.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from math import inf
from urllib.parse import quote

import msgspec
from msgspec import UNSET

from llamasup.backends.base import AttemptFailed, Backend, Exchange, Reconsider, ServerRules, other_weights
from llamasup.backends.followers import may_be_continued_after
from llamasup.backends.peer_host import Peer
from llamasup.backends.relay import Unreachable, Upstream, relay
from llamasup.backends.services import Services
from llamasup.config.endpoints import ModelKind
from llamasup.config.schema import Priority, RunServer
from llamasup.config.target import Target
from llamasup.errors import Code, Refusal, known_code
from llamasup.llama.faults import diagnose
from llamasup.policy.attempts import Fault
from llamasup.policy.blame import Diagnosis, fault_of_refusal
from llamasup.policy.hosts import Health
from llamasup.policy.pools import Standing, State
from llamasup.policy.reason import Reason, Why
from llamasup.protocol.answers.requests import SENT_FIELD, with_fields
from llamasup.protocol.answers.transcript import Transcript
from llamasup.protocol.call import Reply
from llamasup.protocol.headers import (
    AGENT_HEADERS,
    ERROR_HEADER,
    FORWARD_HEADER,
    FORWARD_OPTIONS_HEADER,
    PRIORITY_HEADER,
    SESSION_HEADERS,
    WEIGHTS_HEADER,
)
from llamasup.protocol.json import Json, text_at
from llamasup.protocol.model_errors import ModelError
from llamasup.protocol.opening import digest_of
from llamasup.protocol.peers import ForwardOptions, ModelSummary, ServerSummary
from llamasup.protocol.stream import StreamEvent
from llamasup.protocol.views.status import ModelState, ModelView, PeerServerView, ServerState
from llamasup.system.interrupt import Interruptible

_LONGEST_SESSION = 200


class PeerBackend(Backend):
    continues_answers = True

    def __init__(self, name: str, server: RunServer, peer: Peer, services: Services) -> None:
        self.name = name
        self._services = services
        self._in_flight: Counter[tuple[Target, Priority]] = Counter()
        self.adopt(server, peer)

    def adopt(self, server: RunServer, peer: Peer) -> None:
        self.rules = ServerRules.of_owned(server)
        self.peer = peer
        self._server = server

    def standing(self, target: Target, priority: Priority, now: float, client: str = "") -> Standing:
        why_not_up = self.peer.health.why_not_up(now)
        if self.peer.is_down:
            return Standing(State.DOWN, why_not_up)
        model = self._model(target)
        if model.down:
            code = known_code(model.down_code) or Code.NO_TARGET
            return Standing(State.DOWN, Reason(code, model.down, model.down_seconds_left))
        is_older = _is_from_an_older_release(model)
        if why_not_up:
            return Standing(State.SUSPECT, why_not_up, has_queue=True, may_drop_a_load=is_older)
        is_busy = model.is_busy or (priority is Priority.BACKGROUND and model.is_busy_for_background)
        ahead = self._ahead_of(target, priority)
        is_kept_out = priority is Priority.BACKGROUND and model.is_kept_out
        # Requests that are ahead will have the model loaded, unless the peer keeps them out too.
        will_load_anyway = (ahead and not is_kept_out) or model.is_about_to_load
        needs_a_load = not (model.is_resident or will_load_anyway)
        if is_busy or ahead >= model.slots:
            return Standing(
                State.BUSY,
                Reason(Why.BUSY, f"other requests are ahead on {self.peer.name}"),
                has_queue=True,
                needs_a_load=needs_a_load,
                waits_for_a_turn=model.waits_for_a_turn,
                is_kept_out=is_kept_out,
                is_unchallenged=model.is_unchallenged,
            )
        # A request for a target that may be busy gets a deadline. An older peer would call off a load at that deadline,
        # so only a loaded model is marked.
        is_loaded = model.state == ModelState.LOADED
        return Standing(has_queue=True, needs_a_load=needs_a_load, may_be_busy=is_loaded, may_drop_a_load=is_older)

    def capacity(self, target: Target) -> int:
        return self._model(target).slots

    async def attempt(self, target: Target, exchange: Exchange, review_at: float) -> Reply:
        reply = await self._forward(target, exchange, review_at)
        refusal = _take_refusal(reply)
        if not refusal:
            return reply
        if refusal.code is Code.QUEUE_FULL and review_at < inf:
            # A peer answers `queue_full` in two cases: `review_at` has come, or its queue is really full. In the second
            # case the request waits here for `review_at`, but only if the target no longer counts as ready. The pool
            # would just choose a ready target again, so the request is then refused.
            now = time.monotonic()
            if now < review_at and self.standing(target, exchange.trace.priority, now).state is State.READY:
                raise refusal
            await asyncio.sleep(review_at - now)
            raise Reconsider
        fault = fault_of_refusal(refusal.code)
        # The target may be healthy, and only unable to continue this answer. So its breaker must not count this.
        if fault is Fault.BAD_ANSWER and exchange.has_emitted:
            fault = Fault.UNAVAILABLE
        # Mark the model as down now. Otherwise background work would retry it nonstop until the next heartbeat.
        if fault is Fault.LENT:
            listed = self._listed(target)
            if listed:
                listed.down_code = refusal.code
                listed.down = refusal.message
            else:  # no heartbeat has named this model yet
                await asyncio.sleep(self.peer.settings.config.failover.heartbeat)
        if fault is Fault.HOST_DOWN:
            self.peer.on_turned_away(refusal.status)
            raise self.peer.failure()
        raise AttemptFailed(fault, refusal.message, refusal.code) if fault else refusal

    async def view(self) -> PeerServerView:
        summary = self.summary()
        why_not_up = self.peer.health.why_not_up(time.monotonic())
        state = self._state(summary)
        models = [
            ModelView(
                name=name,
                state=ModelState.DOWN if state is ServerState.DOWN else model.state,
                reason=model.down,
                context_length=model.context_length,
                slots=model.slots,
                in_maintenance=model.is_in_maintenance and not self.peer.is_down,
                last_failure=None if self.peer.is_down else model.last_failure,
                memory_bytes=UNSET if self.peer.is_down or model.memory_bytes is None else model.memory_bytes,
            )
            for name, model in summary.models.items()
        ]
        return PeerServerView(
            name=self.name,
            state=state,
            reason=why_not_up.text if why_not_up else summary.down,
            models=models,
            host=self.peer.name,
            device=self._server.device,
            port=self._server.port,
            standby_for=self._server.standby_for,
            engine=self._server.engine,
            build=summary.build,
            memory=None if self.peer.is_down else summary.memory,
        )

    @property
    def real_names(self) -> Mapping[str, str]:
        models = self.summary().models
        aliases = {alias: name for name, model in models.items() for alias in model.aliases}
        return aliases | {name: name for name in models}

    def summary(self) -> ServerSummary:
        """Returns the server's summary from its host's last heartbeat or, until one comes, the stored summary."""
        return self.peer.servers.get(self.name) or ServerSummary()

    def kind_of(self, target: Target) -> ModelKind | None:
        return next((kind for kind in ModelKind if kind == self._model(target).kind), None)

    def routes_of(self, target: Target) -> Sequence[str] | None:
        return self._model(target).routes

    def default_priority(self, target: Target) -> Priority:
        return next((each for each in Priority if each == self._model(target).priority), self.rules.default_priority)

    def would_swap(self, target: Target) -> bool:
        """Tells whether this host must skip `target` for clients that are not allowed to cause a swap.

        A current peer enforces `may_swap` itself, so the result is False. A peer of an older release does not know that
        restriction, so the check is made here, from the peer's last heartbeat.
        """
        return _is_from_an_older_release(self._model(target)) and super().would_swap(target)

    def why_held(self, target: Target) -> Reason | None:
        held = self._model(target).held
        if held and self.peer.health.state is Health.UP:
            return Reason(Why.PEER_PAUSED, f"on {self.peer.name}, {held}")
        return None

    def why_batch_lines_wait(self, target: Target) -> Reason | None:
        if self._model(target).is_outside_batch_hours:
            return Reason(Why.PEER_PAUSED, f"on {self.peer.name}, batch lines wait for pause.batch_hours")
        return self.why_held(target)

    def why_slow(self, target: Target, priority: Priority) -> Reason | None:
        heartbeat = self.peer.heartbeat
        if priority is Priority.BACKGROUND and heartbeat and heartbeat.paused:
            return Reason(Why.PEER_PAUSED, heartbeat.paused)
        model = self._model(target)
        is_busy = model.is_busy or _waits_for_other_work(model, priority)
        return Reason(Why.BUSY, f"it is busy on {self.peer.name}") if is_busy else None

    async def props(self, target: Target) -> Json:
        return await self.peer.props(target)

    def _state(self, summary: ServerSummary) -> ServerState:
        if self.peer.is_down or (summary.down and not summary.is_lent):
            return ServerState.DOWN
        if self.peer.health.state is Health.RECOVERING:
            return ServerState.RECOVERING
        return ServerState.LENT if summary.is_lent else ServerState.UP

    def _model(self, target: Target) -> ModelSummary:
        """Returns the model's summary from the peer's last heartbeat.

        An unknown model gets a default summary, so that the request is forwarded and the peer decides whether to refuse
        it.
        """
        return self._listed(target) or ModelSummary()

    def _listed(self, target: Target) -> ModelSummary | None:
        models = self.summary().models
        if target.model in models:
            return models[target.model]
        return next((model for model in models.values() if target.model in model.aliases), None)

    def _ahead_of(self, target: Target, priority: Priority) -> int:
        """Returns how many of this host's requests to `target` would run before a new one of this priority.

        They are counted here because the peer's last heartbeat may not include them yet.
        """
        interactive = self._in_flight[target, Priority.INTERACTIVE]
        return interactive if priority is Priority.INTERACTIVE else interactive + self._in_flight[target, priority]

    async def _forward(self, target: Target, exchange: Exchange, review_at: float) -> Reply:
        peer = self.peer
        call = exchange.call
        now = time.monotonic()
        wait = None if review_at == inf else review_at - now
        trace = exchange.trace
        # A request that is handed back and sent again would otherwise lose its place, and begin its wait anew.
        waited = now - exchange.first_sent_at.setdefault(target, now)
        options = ForwardOptions(
            linger=call.linger or 0,
            wait=wait,
            is_batch=call.is_batch,
            may_continue=call.may_continue,
            owner=trace.owner,
            agent=trace.agent,
            may_swap=call.rights.may_swap,
            client=digest_of(exchange.client.encode(errors="replace")),
            waited=waited,
            unsent_lines=call.unsent_lines,
        )
        headers = {
            **peer.auth,
            FORWARD_HEADER: quote(str(target)),
            PRIORITY_HEADER: exchange.trace.priority,
            FORWARD_OPTIONS_HEADER: msgspec.json.encode(options).decode(),
        }
        if call.session:
            headers[SESSION_HEADERS[0]] = _as_session_header(call.session)
        if call.sub_agent:
            headers[AGENT_HEADERS[0]] = _as_session_header(call.sub_agent)
        upstream = Upstream(self._services.http, peer.url + call.endpoint.path, headers, call.body.raw, _diagnose)
        transcript = exchange.transcript if call.body.is_streamed else None
        if transcript:
            upstream.follower = _Listener(transcript, target)
        # The peer splices the continuation onto what was already sent, so this host only records the events.
        if transcript and transcript.has_begun:
            upstream.body = with_fields(call.body, {SENT_FIELD: transcript.sent})
        self._in_flight[target, exchange.trace.priority] += 1
        trace.ask_peer_for_wait = partial(peer.expected_wait, trace.id)
        try:
            with Interruptible(peer.attempts):
                reply = await relay(upstream, exchange, self._services.timers)
            if transcript and reply.body is None:
                exchange.trace.usage = transcript.usage
            return reply
        except Unreachable as failure:
            peer.on_unreachable(failure.cause)
            raise peer.failure() from None
        finally:
            trace.ask_peer_for_wait = None
            # Subtracting a Counter also forgets a target whose count is zero.
            self._in_flight -= Counter([(target, exchange.trace.priority)])


class _Listener:
    """Records a peer's stream, so that another target can continue it."""

    def __init__(self, transcript: Transcript, target: Target) -> None:
        self._transcript = transcript
        self._target = target

    def on_begin(self, headers: Mapping[str, str]) -> None:
        weights = headers.get(WEIGHTS_HEADER, "")
        if not self._transcript.has_begun:
            self._transcript.sent.weights = weights
        elif weights != self._transcript.sent.weights:
            # The peer may run an older release, which would start the answer again instead of continuing it.
            raise other_weights(self._target)

    def pass_on(self, events: list[StreamEvent]) -> list[StreamEvent]:
        for event in events:
            self._transcript.record(event)
        return events

    def keeps_back(self, diagnosis: Diagnosis) -> bool:
        return may_be_continued_after(diagnosis, self._transcript)


def _waits_for_other_work(model: ModelSummary, priority: Priority) -> bool:
    """Tells whether other work on the peer keeps `model` from loading for a background request.

    That can be so even where an interactive request would get the load at once.
    """
    return priority is Priority.BACKGROUND and model.is_busy_for_background and not model.is_resident


def _as_session_header(session: str) -> str:
    """Returns `session` if it is a plain, short text, and otherwise a hash of it, which any header can carry."""
    is_plain = session.isascii() and session.isprintable() and len(session) <= _LONGEST_SESSION
    return session if is_plain else digest_of(session.encode(errors="replace"))


def _diagnose(error: ModelError) -> Diagnosis:
    """Classifies a peer's error.

    A request that an admin has cancelled on the peer counts as a bad request, so that it is not continued on another
    target.
    """
    return Diagnosis.BAD_REQUEST if error.fields.get("code") == Code.REQUEST_CANCELLED else diagnose(error)


def _take_refusal(reply: Reply) -> Refusal | None:
    """Returns the reply as a Refusal if it is an error of the peer's daemon.

    For an answer, or for a model's own error, it returns None. In any case it removes from `reply` the header that
    marks the daemon's errors.
    """
    code = known_code(reply.headers.pop(ERROR_HEADER, None))
    # An error in mid-stream has no header. No model uses these two codes.
    if not code and reply.error and reply.error.fields.get("code") in (Code.GPU_LENT, Code.SHUTTING_DOWN):
        code = Code(reply.error.fields["code"])
    message = text_at(reply.body or b"", "error", "message") if code else None
    return Refusal(code, message) if code and message is not None else None


def _is_from_an_older_release(model: ModelSummary) -> bool:
    """Tells whether the peer that reported `model` runs an older release. Such a peer lists no routes."""
    return model.routes is None
