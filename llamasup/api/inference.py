"""Serves the inference routes: turns an HTTP request into a `Call`, dispatches it, and writes the answer."""

import asyncio
import re
import time
from urllib.parse import unquote

import msgspec
from aiohttp import web

from llamasup.api.access import rights_of
from llamasup.api.body_reader import BodyReader
from llamasup.api.replies import printable, refusal_reply
from llamasup.api.response_writer import ResponseWriter
from llamasup.backends.base import Exchange, client_of
from llamasup.config.endpoints import ENDPOINT_AT, SPEECH
from llamasup.config.schema import Priority
from llamasup.config.target import Target
from llamasup.dispatch.dispatcher import Dispatcher
from llamasup.errors import Code, Refusal
from llamasup.fleet.fleet import Fleet
from llamasup.history.trace import Origin, Trace
from llamasup.policy.dropped import DroppedRequests
from llamasup.policy.reason import Reason
from llamasup.policy.rights import Rights
from llamasup.protocol.answers.requests import SENT_FIELD
from llamasup.protocol.answers.shape import Sent
from llamasup.protocol.body import LARGE_BYTES, Body, read_form, read_json
from llamasup.protocol.call import Call
from llamasup.protocol.headers import (
    AGENT_HEADERS,
    CONTINUE_HEADER,
    FORWARD_HEADER,
    FORWARD_OPTIONS_HEADER,
    PASSED_UPSTREAM,
    PRIORITY_HEADER,
    REQUEST_ID,
    REQUEST_ID_HEADER,
    SESSION_HEADERS,
)
from llamasup.protocol.peers import ForwardOptions

_USER_AGENT_CHARACTERS = 200
_PROGRAM = re.compile(r"[\w.@+-]{1,24}(?:/[A-Za-z][A-Za-z-]{1,14}\b)?", re.ASCII)


class InferenceRoutes:
    def __init__(self, fleet: Fleet, dispatcher: Dispatcher, bodies: BodyReader, server: str | None = None) -> None:
        self._fleet = fleet
        self._dispatcher = dispatcher
        self._bodies = bodies
        self._server = server  # the server whose own port these routes are on, or None for the main port
        self._dropped = DroppedRequests()

    def routes(self) -> list[web.RouteDef]:
        return [web.post(path, self._serve) for path in ENDPOINT_AT]

    async def _serve(self, request: web.Request) -> web.StreamResponse:
        began = time.monotonic()
        try:
            raw = await self._bodies.take(request)
        except Refusal as refusal:
            return self._turn_away(request, refusal, began)
        try:
            return await self._serve_body(request, raw, began)
        finally:
            self._bodies.give_back(raw)

    async def _serve_body(self, request: web.Request, raw: bytes, began: float) -> web.StreamResponse:
        try:
            is_large = len(raw) > LARGE_BYTES
            body = await asyncio.to_thread(self._read_body, request, raw) if is_large else self._read_body(request, raw)
            call = self._read_call(request, body)
            trace = self._new_trace(request)
            if FORWARD_HEADER in request.headers and not self._server:
                _read_forwarding(request, call, trace)
            client = client_of(call, trace)
            if self._dropped.take_next_try(client, raw, time.monotonic()):
                raise Refusal(Code.REQUEST_CANCELLED, "It was cancelled, and this new try of it is refused.")
        except Refusal as refusal:
            return self._turn_away(request, refusal, began)
        # A request from a peer gets no keep-alives. The peer watches our heartbeat instead, and it can fail over only
        # as long as we have sent nothing.
        is_quiet = call.forwarded_to or call.endpoint.answers_with_sound or body.wants_plain_text
        keep_alive = None if is_quiet else self._fleet.settings.config.keep_alive
        with ResponseWriter(request, call, trace, keep_alive, self._fleet.services.timers) as writer:
            try:
                reply = await self._dispatcher.serve(Exchange(call, trace, writer))
            except Refusal as refusal:
                if refusal.code is Code.REQUEST_CANCELLED and writer.fails_by_dropping:
                    self._dropped.on_dropped(client, raw, time.monotonic())
                return await writer.fail(refusal)
            return await writer.finish(reply)

    def _new_trace(self, request: web.Request) -> Trace:
        """Returns the trace of a request, with all that is known without its body."""
        headers = request.headers
        trace = Trace(client=request.remote or "", agent=_program_in(headers.get("User-Agent", "")))
        if FORWARD_HEADER in headers and not self._server and rights_of(request).may_forward:
            trace.origin = Origin.PEER
            if REQUEST_ID.fullmatch(headers.get(REQUEST_ID_HEADER, "")):
                trace.id = headers[REQUEST_ID_HEADER]
        return trace

    def _turn_away(self, request: web.Request, refusal: Refusal, began: float) -> web.Response:
        """Records a request that is refused before it could be routed, and returns its error."""
        trace = self._new_trace(request)
        trace.arrived = began
        trace.path = ENDPOINT_AT[request.path].path
        trace.owner = rights_of(request).name
        # The message about a malformed request is left out, since it may quote the body.
        is_malformed = refusal.code is Code.BAD_REQUEST
        trace.error = Reason(refusal.code, "its body or a header is malformed" if is_malformed else refusal.message)
        self._fleet.history.on_end(trace, refusal.code)
        return refusal_reply(request, refusal, {REQUEST_ID_HEADER: trace.id})

    def _read_body(self, request: web.Request, raw: bytes) -> Body:
        content_type = request.headers.get("Content-Type", "")
        endpoint = ENDPOINT_AT[request.path]
        if endpoint.takes_forms and content_type.lower().startswith("multipart/"):
            body = read_form(raw, _ascii(content_type))
        else:
            body = read_json(raw, self._fleet.settings.config.limits.json_depth)
        if endpoint is SPEECH and body.asks_for_streamed_speech():
            body.is_streamed = True
        return body

    def _read_call(self, request: web.Request, body: Body) -> Call:
        config = self._fleet.settings.config
        headers = request.headers
        pool = printable(headers.get(config.pool_header, "")).strip() if config.pool_header else ""
        return Call(
            ENDPOINT_AT[request.path],
            body,
            headers={name: _ascii(headers[name]) for name in PASSED_UPSTREAM if name in headers},
            pool=pool or None,
            server=self._server,
            priority=_priority(headers.get(PRIORITY_HEADER)),
            may_continue=_may_continue(headers.get(CONTINUE_HEADER)),
            session=next(filter(None, map(headers.get, SESSION_HEADERS)), None),
            sub_agent=next(filter(None, map(headers.get, AGENT_HEADERS)), None),
            user_agent=headers.get("User-Agent", "")[:_USER_AGENT_CHARACTERS],
            rights=rights_of(request),
        )


def _program_in(user_agent: str) -> str:
    """Returns the program's name without its version, such as `curl` or `OpenAI/Python`."""
    found = _PROGRAM.match(user_agent)
    return found[0] if found else ""


def _priority(text: str | None) -> Priority | None:
    try:
        return Priority(text.strip().lower()) if text else None
    except ValueError:
        raise Refusal(Code.BAD_REQUEST, f"{PRIORITY_HEADER} must be interactive or background.") from None


def _may_continue(text: str | None) -> bool:
    if text and text.strip().lower() != "never":
        raise Refusal(Code.BAD_REQUEST, f"{CONTINUE_HEADER} must be never, or left out.")
    return not text


def _read_forwarding(request: web.Request, call: Call, trace: Trace) -> None:
    """Updates `call` and `trace` from the extra headers and fields of a request that a peer has forwarded.

    These give the target, the options and, for a stream that was cut, the answer so far. The call
    gets the rights of the client that the peer acts for, in place of the peer's own rights.

    Raises a Refusal if the request's key may not forward, or if the options or the answer so far are malformed.
    """
    headers = request.headers
    if not call.rights.may_forward:
        raise Refusal(
            Code.FORBIDDEN, f"{FORWARD_HEADER} is for other hosts, and not for the key of {call.rights.name}."
        )
    try:
        options = msgspec.json.decode(_ascii(headers.get(FORWARD_OPTIONS_HEADER, "{}")), type=ForwardOptions)
    except msgspec.DecodeError as error:
        raise Refusal(Code.BAD_REQUEST, f"{FORWARD_OPTIONS_HEADER}: {error}.") from None
    if SENT_FIELD in call.body.fields:
        try:
            call.sent = msgspec.json.decode(call.body.fields[SENT_FIELD], type=Sent)
        except msgspec.DecodeError as error:
            raise Refusal(Code.BAD_REQUEST, f"{SENT_FIELD}: {error}.") from None
    call.may_continue &= options.may_continue
    call.forwarded_to = Target.parse(unquote(_ascii(headers[FORWARD_HEADER])))
    # The forwarding host has already enforced the key's other restrictions.
    call.rights = Rights(options.owner, may_swap=options.may_swap)
    trace.agent = options.agent or trace.agent
    # The peer's address is added, since two peers may each have a client on 127.0.0.1.
    call.forwarded_client = f"{trace.client} {options.client}" if options.client else ""
    call.linger = options.linger
    call.is_batch = options.is_batch
    call.waited_before = options.waited
    call.unsent_lines = options.unsent_lines
    if options.wait is not None:
        call.give_up_at = trace.arrived + options.wait


def _ascii(text: str) -> str:
    return text.encode("ascii", errors="replace").decode()
