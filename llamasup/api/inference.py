"""The routes that take a model: from an HTTP request to a call, and back."""

from urllib.parse import unquote

import msgspec
from aiohttp import web

from llamasup.api.body_reader import Intake
from llamasup.api.replies import printable
from llamasup.api.response_writer import Outlet
from llamasup.backends.peer import FORWARD_HEADER, PRIORITY_HEADER, TERMS_HEADER, Terms
from llamasup.config.routes import CANONICAL_PATHS, FORM_PATHS, SPEECH_PATHS
from llamasup.config.schema import Priority
from llamasup.dispatch.dispatcher import Dispatcher
from llamasup.errors import Code, Refusal
from llamasup.protocol.body import read_form, read_json
from llamasup.protocol.call import REQUEST_ID, Call, Trace

_PASSED_ON = ("anthropic-version", "anthropic-beta")
_CONVERSATION_HEADERS = (
    *("x-session-affinity", "x-session-id", "x-claude-code-session-id"),
    *("session_id", "session-id", "thread_id", "x-openwebui-chat-id"),
)


class Inference:
    def __init__(self, dispatcher: Dispatcher, intake: Intake, server: str | None = None) -> None:
        self._dispatcher, self._intake, self._server = dispatcher, intake, server

    def routes(self) -> list[web.RouteDef]:
        return [web.post(path, self._serve) for path in CANONICAL_PATHS]

    async def _serve(self, request: web.Request) -> web.StreamResponse:
        fleet, raw = self._dispatcher.fleet, await self._intake.take(request)
        try:
            call = self._read_call(request, raw)
            # A peer watches our heartbeat instead, and can still fail over as long as we have sent nothing.
            # Sound has no place for a keep-alive.
            is_quiet = call.forwarded_to or call.path in SPEECH_PATHS
            keep_alive = None if is_quiet else fleet.settings.config.keep_alive
            with Outlet(request, call, keep_alive, fleet.services.timers) as outlet:
                try:
                    reply = await self._dispatcher.serve(call, outlet.emit)
                except Refusal as refusal:
                    return await outlet.fail(refusal)
                return await outlet.finish(reply)
        finally:
            self._intake.give_back(raw)

    def _read_call(self, request: web.Request, raw: bytes) -> Call:
        config, headers = self._dispatcher.fleet.settings.config, request.headers
        path, content_type = CANONICAL_PATHS[request.path], headers.get("Content-Type", "")
        if path in FORM_PATHS and content_type.lower().startswith("multipart/"):
            body = read_form(raw, _ascii(content_type))
        else:
            body = read_json(raw, config.limits.json_depth)
        call = Call(
            path,
            body,
            Trace(client=request.remote or ""),
            {name: _ascii(headers[name]) for name in _PASSED_ON if name in headers},
            pool=printable(headers.get(config.pool_header, "")).strip() or None if config.pool_header else None,
            server=self._server,
            priority=_priority(headers.get(PRIORITY_HEADER)),
            conversation=next(filter(None, map(headers.get, _CONVERSATION_HEADERS)), None),
        )
        if FORWARD_HEADER in headers and not self._server:
            _take_forwarded(call, request)
        return call


def _priority(text: str | None) -> Priority | None:
    try:
        return Priority(text.strip().lower()) if text else None
    except ValueError:
        raise Refusal(Code.BAD_REQUEST, f"{PRIORITY_HEADER} must be interactive or background.") from None


def _take_forwarded(call: Call, request: web.Request) -> None:
    try:
        terms = msgspec.json.decode(_ascii(request.headers.get(TERMS_HEADER, "{}")), type=Terms)
    except msgspec.DecodeError as error:
        raise Refusal(Code.BAD_REQUEST, f"{TERMS_HEADER}: {error}.") from None
    call.forwarded_to = unquote(_ascii(request.headers[FORWARD_HEADER]))
    call.linger, call.is_batch = terms.linger, terms.is_batch
    if terms.wait is not None:
        call.give_up_at = call.trace.arrived + terms.wait
    if REQUEST_ID.fullmatch(known_as := request.headers.get("X-Request-Id", "")):
        call.trace.id = known_as


def _ascii(text: str) -> str:
    return text.encode("ascii", errors="replace").decode()
