"""A `url` server as a backend: someone else's OpenAI-compatible endpoint, with our keys for it."""

import json
import logging
import ssl
import time
from email.utils import parsedate_to_datetime
from math import inf, isfinite

import aiohttp

from llamasup import __version__
from llamasup.backends.relay import Unreachable, Upstream, new_session, relay
from llamasup.config.keys import provider_keys
from llamasup.config.schema import UrlServer
from llamasup.errors import Code
from llamasup.policy.pacer import Key, Pacer
from llamasup.policy.pools import Standing, State
from llamasup.policy.reason import Reason
from llamasup.protocol.body import Body
from llamasup.protocol.call import Attempt, AttemptFailed, Call, Emit, Fault, Reply, Trace
from llamasup.supervisor._controller import Services

UNLIMITED_CAPACITY = 8


class RemoteServer:
    def __init__(self, name: str, server: UrlServer, services: Services) -> None:
        self.name = name
        self.pacer = Pacer(server, [])
        self._services = services
        self._secrets: dict[Key, str] = {}
        self._sessions: dict[object, aiohttp.ClientSession] = {}  # by CA file: a reload must not close one in use
        self._probes_waiting = 0
        self.adopt(server)

    def adopt(self, server: UrlServer) -> None:
        """A key that stays keeps its calls in flight and its rest. One that was rejected gets another chance."""
        known = {secret: key for key, secret in self._secrets.items()}
        secrets = provider_keys(server.keys_env) if server.keys_env else ("",)
        self._secrets = {known.get(secret, Key(0)): secret for secret in secrets}
        for number, key in enumerate(self._secrets, 1):
            key.number, key.is_rejected = number, False
        self.pacer = Pacer(server, list(self._secrets))
        if trouble := self.down:
            self._services.history.record("server", self.name, "down", trouble, logging.ERROR)

    async def close(self) -> None:
        for session in self._sessions.values():
            await session.close()

    @property
    def down(self) -> str | None:
        variable = self.pacer.server.keys_env
        if not self.pacer.keys:
            return f"{variable} holds no key. Set it in the daemon's environment, or as a credential."
        if not self.pacer.good_keys:
            fix = f"Correct {variable}" if variable else "Set keys_env"
            return f"it refused every key with a 401. {fix}, and reload."
        return None

    def standing(self, target: str, now: float) -> Standing:
        if trouble := self.down:
            return Standing(State.DOWN, Reason(Code.NO_TARGET, f"{self.name} is down: {trouble}"))
        ready_at = self.pacer.ready_at()
        reason = self.pacer.why_busy(now) if ready_at > now else None
        if self._probes_waiting and not self.pacer.is_resting(now):  # or steady traffic could starve a probe
            return Standing(State.BUSY, reason or Reason("probing", "a probe goes first"))
        if not reason:
            return Standing(ready_at=ready_at)
        if not self.pacer.is_resting(now):
            return Standing(State.BUSY, reason, ready_at=ready_at)
        is_worth_waiting = ready_at == inf or ready_at - now <= self.pacer.server.backoff[1]
        return Standing(State.RESTING if is_worth_waiting else State.DOWN, reason, ready_at=ready_at)

    def capacity(self, target: str) -> int:
        return UNLIMITED_CAPACITY if self.pacer.capacity == inf else int(self.pacer.capacity)

    async def attempt(self, target: str, call: Call, emit: Emit, review_at: float) -> Reply:
        key, status = self.pacer.take(time.monotonic()), 0
        secret = self._secrets[key]
        try:
            reply = await relay(self._upstream(target, call, secret), call, emit, self._services.timers)
            status = reply.status
            return self._judge(reply, key, secret)
        except Unreachable as failure:
            raise AttemptFailed(Fault.BAD_ANSWER, str(failure)) from None
        finally:
            self.pacer.on_done(key, was_limited=status == 429)
            self._services.changes.notify()

    async def probe(self, target: str, path: str) -> str | None:
        """Asks for one token, with a fixed prompt, on the kind of route that failed."""
        self._probes_waiting += 1
        try:
            while not self.down and (ready_at := self.pacer.ready_at()) > time.monotonic():
                await self._services.changes.wait(ready_at)
        finally:
            self._probes_waiting -= 1
            self._services.changes.notify()
        if self.down:
            return self.down
        try:
            reply = await self.attempt(target, probe_call(target, path), _discard, inf)
        except AttemptFailed as failure:
            return str(failure)
        return f"{target} answers {reply.status}" if reply.status >= 500 else None

    def _upstream(self, target: str, call: Call, secret: str) -> Upstream:
        server = self.pacer.server
        # `url` ends where the routes of the OpenAI API begin. llama.cpp's own routes lie beside that /v1.
        if call.path.startswith("/v1/"):
            has_path = "/" in server.url.partition("://")[2]
            url = server.url + (call.path.removeprefix("/v1") if has_path else call.path)
        else:
            url = server.url.removesuffix("/v1") + call.path
        headers = {"User-Agent": f"llamasup/{__version__}"}
        if secret:
            headers["Authorization"] = f"Bearer {secret}"
            if call.path.startswith("/v1/messages"):
                headers["x-api-key"] = secret
        first_event = (call.body.is_streamed and server.first_token) or server.timeout
        body = call.body.with_model(target.partition("/")[2])
        return Upstream(self._session(), url, headers, body, first_event, server.timeout)

    def _session(self) -> aiohttp.ClientSession:
        ca_file = self.pacer.server.ca_file
        if ca_file not in self._sessions:
            trust = ssl.create_default_context(cafile=ca_file) if ca_file else True
            self._sessions[ca_file] = new_session(5, aiohttp.TCPConnector(limit=0, keepalive_timeout=4, ssl=trust))
        return self._sessions[ca_file]

    def _judge(self, reply: Reply, key: Key, secret: str) -> Reply:
        if reply.status != 200 and reply.body and secret:
            reply.body = reply.body.replace(secret.encode(), b"[key]")
        if reply.status == 429:
            self.pacer.on_limited(key, _seconds_in(reply.headers.get("Retry-After")), time.monotonic())
            raise AttemptFailed(Fault.KEY_REFUSED, f"{self.name} rate-limited key {key.number}", reply=reply)
        if reply.status == 401:
            text = f"key {key.number} was refused with a 401, and is out until a reload"
            if not key.is_rejected:
                self._services.history.record("key", self.name, "rejected", text, logging.ERROR)
            key.is_rejected = True
            raise AttemptFailed(Fault.KEY_REFUSED, f"{self.name}: {text}")
        if reply.has_overflowed and reply.body:  # another llama.cpp, whose other clients we cannot hold back
            raise AttemptFailed(Fault.UNAVAILABLE, f"the shared cache of {self.name} overflowed", reply=reply)
        if 300 <= reply.status < 400:
            raise AttemptFailed(Fault.BAD_ANSWER, f"{self.name} redirects ({reply.status}); correct its url")
        return reply


def probe_call(target: str, path: str) -> Call:
    body: dict[str, object]
    if path in ("/v1/embeddings", "/v1/rerank"):
        body = {"input": "ping"} if path == "/v1/embeddings" else {"query": "ping", "documents": ["ping"]}
    else:
        path, body = (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "ping"}], "max_tokens": 1, "stream": True},
        )
    trace = Trace(attempts=[Attempt(target, time.monotonic())])
    return Call(path, Body(json.dumps(body).encode(), is_streamed="stream" in body), trace)


async def _discard(events: bytes) -> None:
    pass


def _seconds_in(retry_after: str | None) -> float | None:
    if not retry_after:
        return None
    try:
        return seconds if isfinite(seconds := float(retry_after)) else None
    except ValueError:
        try:
            return parsedate_to_datetime(retry_after).timestamp() - time.time()
        except ValueError:
            return None
