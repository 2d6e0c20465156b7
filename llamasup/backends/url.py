"""Implements the backend for a `url` server, which is an external OpenAI-compatible endpoint, and manages its keys."""

import asyncio
import logging
import time
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from functools import lru_cache
from math import inf, isfinite
from urllib.parse import urlsplit

import aiohttp

from llamasup import __version__
from llamasup.backends.base import AttemptFailed, Backend, Discard, Exchange, ServerRules, Trouble, other_weights
from llamasup.backends.relay import Unreachable, Upstream, new_session, relay
from llamasup.backends.services import Services
from llamasup.backends.url_access import UrlAccess, with_certificates_read
from llamasup.config.endpoints import DialectName, Endpoint, ModelKind
from llamasup.config.schema import Priority, UrlServer
from llamasup.config.target import Target
from llamasup.config.units import show_duration
from llamasup.errors import Code, LlamasupError
from llamasup.history.history import Became, Topic
from llamasup.history.trace import Attempt, Trace
from llamasup.llama.faults import known_diagnosis
from llamasup.policy.attempts import Fault
from llamasup.policy.blame import BLAME, Diagnosis, Party
from llamasup.policy.pacer import Ceiling, Key, Pacer
from llamasup.policy.pools import Standing, State
from llamasup.policy.reason import Reason
from llamasup.protocol.body import LARGE_BYTES
from llamasup.protocol.call import Call, Reply
from llamasup.protocol.model_errors import ModelError, read_error
from llamasup.protocol.pings import LIMIT, OTHER_LIMIT, ping, wants_other_limit
from llamasup.protocol.provider_errors import diagnose_provider
from llamasup.protocol.views.status import KeyView, ServerState, UrlServerView

UNLIMITED_CAPACITY = 8  # how many batch lines to keep in flight on a server that sets no limit
_USER_AGENT = f"llamasup/{__version__}"
_CONNECT_SECONDS = 5
_IDLE_CONNECTION_SECONDS = 4


class UrlBackend(Backend):
    def __init__(self, name: str, server: UrlServer, access: UrlAccess, services: Services) -> None:
        self.name = name
        self._services = services
        self._secrets: dict[Key, str] = {}
        # One session per set of trusted certificates. Old ones are kept, since a reload must not close a session in
        # use.
        self._sessions: dict[bytes | None, aiohttp.ClientSession] = {}
        self._probes_waiting = 0
        self._server = server
        self.adopt(server, access)

    def adopt(self, server: UrlServer, access: UrlAccess) -> None:
        """Takes new settings.

        A key that is still listed keeps its count of calls in flight. If it was rate-limited, it also goes on waiting.
        Keys that were refused or had no credit are tried again. With a new `url`, all keys start afresh.
        """
        known = {secret: key for key, secret in self._secrets.items() if server.url == self._server.url}
        self._secrets = {known.get(secret, Key(0)): secret for secret in access.keys}
        for number, key in enumerate(self._secrets, 1):
            key.number = number
            key.is_rejected = False
            key.lacking_models = []
            if key.has_no_credit:
                key.has_no_credit = False
                key.rests_until = -inf
        self.rules = ServerRules.of_url(server)
        self._server = server
        self._access = access
        # The time and the cause, if the last call could not connect.
        self._unreachable: tuple[float, str] | None = None
        self._pacer = Pacer(server, list(self._secrets))
        if self._why_down:
            self._services.history.record(Topic.SERVER, self.name, Became.DOWN, self._why_down, logging.ERROR)

    async def close(self) -> None:
        for session in self._sessions.values():
            await session.close()

    def standing(self, target: Target, priority: Priority, now: float, client: str = "") -> Standing:
        if self._why_down:
            return Standing(State.DOWN, Reason(Code.NO_TARGET, f"{self.name} is down: {self._why_down}"))
        return self._pacer.standing(now, is_probe_waiting=self._probes_waiting > 0)

    def capacity(self, target: Target) -> int:
        capacity = self._pacer.capacity
        return UNLIMITED_CAPACITY if capacity == inf else int(capacity)

    async def attempt(self, target: Target, exchange: Exchange, review_at: float) -> Reply:
        # This can happen if a reload added this server to a pool while an interrupted answer waited to be continued.
        if exchange.has_emitted:
            raise other_weights(target)
        started = time.monotonic()
        is_retry = any(earlier.target.server == self.name for earlier in exchange.trace.attempts[:-1])
        key = self._pacer.take(started, retried_model=target.model if is_retry else None)
        secret = self._secrets[key]
        was_limited = False
        try:
            upstream = await self._upstream(target, exchange.call, secret)
            reply = await relay(upstream, exchange, self._services.timers)
            self._unreachable = None
            _hide(secret, reply)
            was_limited = reply.diagnosis in (Diagnosis.RATE_LIMITED, Diagnosis.NO_CREDIT)
            self._raise_any_fault(reply, key, target, started)
            if not reply.error:
                self._pacer.on_served(key, target.model, started)
            return reply
        except Unreachable as failure:
            self._unreachable = time.monotonic(), failure.cause
            # CRASHED gets a second try on this target, and BAD_ANSWER does not. An external server is not restarted as
            # our own are, so a second try is worthwhile only if its certificates have changed.
            fault = Fault.CRASHED if await self._take_up_new_certificates() else Fault.BAD_ANSWER
            raise AttemptFailed(fault, str(failure)) from None
        finally:
            self._pacer.on_done(key, was_limited=was_limited, started=started)
            self._services.changes.notify()

    async def probe(self, target: Target, endpoint: Endpoint, now: float) -> Trouble | None:
        """Tests a target that has failed on `endpoint`, by sending it a minimal request of the same kind.

        It returns what is still wrong, or None if the target is well. A target that failed on an image endpoint is
        taken to be well without a request, since an image costs too much.
        """
        if endpoint.kind is ModelKind.IMAGES:  # an image costs too much, so the next real request is the test
            return None
        for limit_name in (LIMIT, OTHER_LIMIT):
            await self._wait_for_a_key()
            if self._why_down:
                return Trouble(self._why_down)
            call = ping(endpoint.kind, target.model, limit_name=limit_name)
            trace = Trace(attempts=[Attempt(target, target, time.monotonic())])
            try:
                reply = await self.attempt(target, Exchange(call, trace, Discard()), inf)
            except AttemptFailed as failure:
                return Trouble(str(failure), is_silent=failure.fault is Fault.DEAD_AIR)
            if not wants_other_limit(reply):
                break
        if reply.party is not Party.TARGET:
            return None
        return Trouble(f"{target} answers {reply.status}" if reply.body else f"{target} ended a stream with an error")

    async def view(self) -> UrlServerView:
        now = time.monotonic()
        keys = [
            KeyView(
                number=key.number,
                in_flight=key.in_flight,
                rejected=key.is_rejected,
                rests_for=round(max(0, key.rests_until - now), 1),
                no_credit=key.has_no_credit,
            )
            for key in self._pacer.keys
        ]
        why_down = self._why_down or self._why_calls_fail(now)
        return UrlServerView(
            name=self.name,
            state=ServerState.DOWN if why_down else ServerState.UP,
            reason=why_down,
            url=self._server.url,
            cloud=self.rules.is_cloud,
            in_flight=self._pacer.in_flight,
            keys=keys if self._server.keys_env else [],
        )

    def ceiling(self, target: Target, latency: float | None) -> Ceiling | None:
        return self._pacer.ceiling(latency)

    @property
    def has_no_good_key(self) -> bool:
        return not self._pacer.good_keys

    def may_have_key_for(self, target: Target) -> bool:
        return self._pacer.may_have_key_for(target.model)

    @property
    def _why_down(self) -> str | None:
        variable = self._server.keys_env
        if not self._pacer.keys:
            return f"{variable} holds no key. Set it in the daemon's environment, or as a credential, and restart."
        if self.has_no_good_key:
            trouble = f"it refused every key. Correct {variable}" if variable else "it wants a key. Set keys_env"
            return f"{trouble}, and restart the daemon."  # keys are fixed when it starts
        return None

    def _why_calls_fail(self, now: float) -> str | None:
        """Says why status should show the server as down although it has a usable key, or returns None if it is up."""
        standing = self._pacer.standing(now)
        if standing.state is State.DOWN:
            return str(standing.reason)
        if self._unreachable:
            at, cause = self._unreachable
            return f"its last call, {show_duration(now - at)} ago, found no connection: {cause}"
        if self._pacer.has_no_credit:
            return "no key has credit; the next request tries again"
        return None

    async def _wait_for_a_key(self) -> None:
        self._probes_waiting += 1
        try:
            while not self._why_down and self._pacer.ready_at() > time.monotonic():
                await self._services.changes.wait(self._pacer.ready_at())
        finally:
            self._probes_waiting -= 1
            self._services.changes.notify()

    async def _upstream(self, target: Target, call: Call, secret: str) -> Upstream:
        server = self._server
        headers = {"User-Agent": _USER_AGENT}
        if secret:
            headers["Authorization"] = f"Bearer {secret}"
        if secret and call.endpoint.dialect is DialectName.MESSAGES:
            headers["x-api-key"] = secret
        first_token = server.first_token if call.body.is_streamed else None
        is_large = len(call.body.raw) > LARGE_BYTES
        previous_id = self._their_previous_id(call)

        def rewritten() -> bytes:
            return call.body.with_model(target.model, previous_response_id=previous_id)

        body = await asyncio.to_thread(rewritten) if is_large else rewritten()
        return Upstream(
            self._session(),
            _url_of(server.url, call.endpoint.path),
            headers,
            body,
            _diagnose,
            first_event_seconds=first_token or server.timeout,
            silence_seconds=server.timeout,
            proxy=self._access.proxy,
        )

    def _their_previous_id(self, call: Call) -> str | None:
        """Returns the server's own id for the response that `call` follows, or None if `call` already has it.

        A client knows a response by our request id if a keep-alive began its stream.
        """
        named_id = call.body.setting("previous_response_id", str)
        earlier = self._services.history.find(named_id) if named_id else None
        return earlier.replaced_answer_id if earlier and call.rights.may_see(earlier.owner) else None

    def _session(self) -> aiohttp.ClientSession:
        access = self._access
        if access.certificates not in self._sessions:
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_CONNECTION_SECONDS, ssl=access.trust)
            self._sessions[access.certificates] = new_session(_CONNECT_SECONDS, connector)
        return self._sessions[access.certificates]

    async def _take_up_new_certificates(self) -> bool:
        """Reads `ca_file` again, and tells whether its contents have changed.

        Later calls use the new contents, so a renewed certificate works without a reload.
        """
        before = self._access
        with suppress(LlamasupError):
            access = await asyncio.to_thread(with_certificates_read, before, self._server)
            if self._access is before:
                self._access = access
        return self._access.certificates != before.certificates

    def _raise_any_fault(self, reply: Reply, key: Key, target: Target, started: float) -> None:
        """Raises AttemptFailed for replies that only a `url` server gives: a redirect, an HTML page or a refused key.

        For a refused key it also updates the key's state.
        """
        if 300 <= reply.status < 400:
            raise AttemptFailed(Fault.BAD_ANSWER, f"{self.name} redirects ({reply.status}); correct its url")
        if reply.status == 200 and reply.headers.get("Content-Type", "").startswith("text/html"):
            raise AttemptFailed(Fault.BAD_ANSWER, f"{target} answered 200, but not with JSON; check its url")
        if not reply.error or not reply.diagnosis or reply.party is not Party.KEY:
            return
        text = self._on_key_refused(key, reply.diagnosis, reply.error.status, reply.headers, target, started)
        fault = BLAME[reply.diagnosis].fault
        # A stream that has already begun is not failed here. It ends with the upstream's own error event.
        if fault and reply.body is not None:
            # A 401 is not passed on, because the client would think that its own key is wrong.
            raise AttemptFailed(fault, text, reply=None if reply.status == 401 else reply)

    def _on_key_refused(
        self, key: Key, why: Diagnosis, status: int, headers: dict[str, str], target: Target, started: float
    ) -> str:
        """Records that the server has refused `key`, and returns a description of the refusal.

        Depending on `why`, the key is no longer used for this model, must wait for a while, or is disabled until a
        reload.
        """
        history = self._services.history
        retry_after = _seconds_in(headers.get("Retry-After"))
        if why is Diagnosis.NOT_FOR_THIS_KEY:
            self._pacer.on_lacking(key, target.model)
            return f"key {key.number} may not use {target} ({status})"
        if why is Diagnosis.RATE_LIMITED:
            self._pacer.on_limited(key, retry_after, time.monotonic(), started=started)
            return f"{self.name} rate-limited key {key.number}"
        if why is Diagnosis.NO_CREDIT:
            text = f"key {key.number} has no credit ({status})"
            if not key.has_no_credit:
                history.record(Topic.KEY, self.name, Became.NO_CREDIT, text, logging.ERROR)
            self._pacer.on_limited(key, retry_after, time.monotonic(), has_no_credit=True, started=started)
            return f"{self.name}: {text}"
        text = f"key {key.number} was refused with a {status}, and is out until a reload"
        if not self._server.keys_env:
            text = f"it wants a key ({status}), and has no keys_env"
        if not key.is_rejected:
            history.record(Topic.KEY, self.name, Became.REJECTED, text, logging.ERROR)
        key.is_rejected = True
        return f"{self.name}: {text}"


def _diagnose(error: ModelError) -> Diagnosis:
    return known_diagnosis(error) or diagnose_provider(error)  # the external server may itself be llama.cpp


def _hide(secret: str, reply: Reply) -> None:
    """Replaces our key with `[key]` wherever the body of an error reply quotes it."""
    if secret and reply.error and reply.body:
        reply.body = reply.body.replace(secret.encode(), b"[key]")
        reply.error = read_error(reply.status, reply.body)


@lru_cache(maxsize=256)
def _url_of(base: str, path: str) -> str:
    """Joins the server's `base` URL and an endpoint's `path`.

    For a `path` that starts with /v1, the path in `base` takes the place of that /v1, if `base` has a path. For
    example, `https://host/api` and `/v1/models` give `https://host/api/models`. Any other `path` is appended to `base`,
    after removing a trailing /v1 from `base`.
    """
    if not path.startswith("/v1/"):
        return base.removesuffix("/v1") + path
    return base + (path.removeprefix("/v1") if urlsplit(base).path else path)


def _seconds_in(retry_after: str | None) -> float | None:
    """Returns the seconds to wait, from a Retry-After header of seconds or a date, or None if it has neither."""
    if not retry_after:
        return None
    with suppress(ValueError):
        seconds = float(retry_after)
        return seconds if isfinite(seconds) else None
    with suppress(ValueError, OverflowError):
        moment = parsedate_to_datetime(retry_after)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time()  # HTTP's dates are all in UTC
    return None
