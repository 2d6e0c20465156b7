"""Another host's llamasup as a backend. It applies its own swaps, guard and pause to what we send it."""

import asyncio
import json
import logging
import time
from collections import Counter
from math import inf
from typing import Any
from urllib.parse import quote

import aiohttp
import msgspec

from llamasup.backends.local import DEFAULT_SLOTS
from llamasup.backends.relay import ERROR_HEADER, Unreachable, Upstream, connection_trouble, new_session, relay
from llamasup.config.loader import Settings
from llamasup.errors import Code, Refusal
from llamasup.policy.hosts import Health, HostHealth
from llamasup.policy.pools import Standing, State
from llamasup.policy.reason import Reason
from llamasup.protocol.call import AttemptFailed, Call, Emit, Fault, Reconsider, Reply
from llamasup.supervisor._controller import Services
from llamasup.system.interrupt import Interruptible

HEARTBEAT_PATH = "/admin/heartbeat"
FORWARD_HEADER = "X-Llamasup-Forward-To"
PRIORITY_HEADER = "X-Llamasup-Priority"
TERMS_HEADER = "X-Llamasup-Forward-Terms"

_PROPS_SECONDS = 3
_STOPPING = "its daemon is stopping"
_REFUSALS = {401: "it refuses our key; the first line of api_keys_file must be among its keys", 503: _STOPPING}


class Terms(msgspec.Struct):
    """What a forwarded request carries beside its target and priority."""

    linger: float = 0
    wait: float | None = None
    is_batch: bool = False


class ModelNews(msgspec.Struct):
    state: str = "unloaded"
    aliases: list[str] = []
    context_length: int | None = None
    slots: int = DEFAULT_SLOTS
    is_busy: bool = False
    down_code: str | None = None
    down: str | None = None
    held: str | None = None  # why its background work stands still
    listed: dict[str, Any] = {}  # the fields that a router's model list has for it


class ServerNews(msgspec.Struct):
    down: str | None = None
    models: dict[str, ModelNews] = {}
    build: str | None = None  # of llama.cpp


class Heartbeat(msgspec.Struct):
    host: str
    version: str = ""
    config: str = ""
    paused: str | None = None
    servers: dict[str, ServerNews] = {}


class Peer:
    def __init__(self, name: str, settings: Settings, services: Services) -> None:
        self.name = name
        self.settings = settings
        self.health = HostHealth(name, settings.config.failover.recover_after)
        self.news: Heartbeat | None = None  # the last, which is kept while the host is down
        self.has_been_asked = asyncio.Event()
        self._services = services
        self._attempts: set[Interruptible] = set()
        self._in_flight: Counter[str] = Counter()

    @property
    def url(self) -> str:
        return self.settings.config.hosts[self.name]

    @property
    def config_differs(self) -> bool:
        return bool(self.news and self.news.config != self.settings.digest)

    def find(self, server: str, name: str) -> tuple[str, ModelNews] | None:
        models = self.news.servers.get(server, ServerNews()).models if self.news else {}
        if name in models:
            return name, models[name]
        return next(((real, news) for real, news in models.items() if name in news.aliases), None)

    def standing(self, target: str, now: float) -> Standing:
        server, _, name = target.partition("/")
        reason = self.health.why_not_up(now)
        if self.health.state is Health.DOWN:
            return Standing(State.DOWN, reason)
        _, model = self.find(server, name) or (name, ModelNews())  # one that is new to us is the peer's to refuse
        if model.down:
            return Standing(State.DOWN, Reason(model.down_code or Code.NO_TARGET, model.down))
        if reason:
            return Standing(State.SUSPECT, reason, has_queue=True)
        if model.is_busy or self._in_flight[target] >= model.slots:
            return Standing(State.BUSY, Reason("busy", f"other requests are ahead on {self.name}"), has_queue=True)
        return Standing(has_queue=True)

    def capacity(self, target: str) -> int:
        server, _, name = target.partition("/")
        return found[1].slots if (found := self.find(server, name)) else DEFAULT_SLOTS

    async def probe(self, target: str, path: str) -> str | None:
        standing = self.standing(target, time.monotonic())
        return str(standing.reason) if standing.state is State.DOWN else None

    async def attempt(self, target: str, call: Call, emit: Emit, review_at: float) -> Reply:
        terms = Terms(call.linger or 0, None if review_at == inf else review_at - time.monotonic(), call.is_batch)
        headers = {
            **self.auth,
            FORWARD_HEADER: quote(target),
            PRIORITY_HEADER: call.trace.priority,
            TERMS_HEADER: msgspec.json.encode(terms).decode(),
        }
        self._in_flight[target] += 1
        try:
            with Interruptible(self._attempts):
                upstream = Upstream(self._services.http, self.url + call.path, headers, call.body.raw)
                reply = await relay(upstream, call, emit, self._services.timers)
        except Unreachable as failure:
            is_draining = self.health.state is Health.DOWN and self.health.cause == _STOPPING
            self._on_unreachable(_STOPPING if is_draining else str(failure).rpartition(": ")[2])
            raise self._host_down() from None
        finally:
            self._in_flight -= Counter([target])
        try:
            return self._judge(reply)
        except Refusal as refusal:
            if refusal.code is not Code.QUEUE_FULL or review_at == inf:
                raise
        await asyncio.sleep(review_at - time.monotonic())  # if its queue was really full, that time has not yet come
        raise Reconsider

    async def props_of(self, target: str) -> dict[str, Any]:
        """Returns what the peer's /props gives for one of its models, or nothing if it does not answer soon."""
        if self.health.state is Health.DOWN:
            return {}
        asking = self._services.http.get(f"{self.url}/props", params={"model": target}, headers=self.auth)
        try:
            async with asyncio.timeout(_PROPS_SECONDS), asking as reply:
                return msgspec.json.decode(await reply.read(), type=dict[str, Any]) if reply.status == 200 else {}
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError):
            return {}

    async def keep_beating(self) -> None:
        # A connection of its own, which a peer that is stopping still answers on.
        async with new_session(connector=aiohttp.TCPConnector(keepalive_timeout=30)) as http:
            while True:
                period = self.settings.config.failover.heartbeat
                next_beat = time.monotonic() + period
                await self._beat(http, period)
                self.has_been_asked.set()
                await asyncio.sleep(next_beat - time.monotonic())

    @property
    def auth(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.settings.api_keys[0]}"} if self.settings.api_keys else {}

    async def _beat(self, http: aiohttp.ClientSession, seconds: float) -> None:
        before, differed = self.health.state, self.config_differs
        self.health.recover_after = self.settings.config.failover.recover_after
        try:
            news = await self._ask_for_news(http, seconds)
        except (aiohttp.ClientError, TimeoutError):
            self.health.on_missed_beat()
        else:
            if isinstance(news, str):
                self.health.on_unreachable(news)
            else:
                self.health.on_beat(time.monotonic())
                self.news = news
        if self.config_differs and not differed:
            text = "its hosts, servers or pools differ from ours; give both the same file"
            self._services.history.record("config", self.name, "differs", text, logging.WARNING)
        self._on_health(before)

    async def _ask_for_news(self, http: aiohttp.ClientSession, seconds: float) -> Heartbeat | str:
        """The news, or why the host is plainly down."""
        try:
            async with asyncio.timeout(seconds), http.get(self.url + HEARTBEAT_PATH, headers=self.auth) as reply:
                if reply.status != 200:
                    return _REFUSALS.get(reply.status, f"its heartbeat answers {reply.status}")
                news = msgspec.json.decode(await reply.read(), type=Heartbeat)
        except aiohttp.ClientConnectorError as error:
            return connection_trouble(error)
        except msgspec.DecodeError:
            return f"what answers at {self.url} is not llamasup"
        if news.host != self.name:
            return f"the daemon at {self.url} is '{news.host}'; start it with --host {self.name}"
        return news

    def _on_unreachable(self, cause: str) -> None:
        before = self.health.state
        self.health.on_unreachable(cause)
        self._on_health(before)

    def _on_health(self, before: Health) -> None:
        state = self.health.state
        if state is not before:
            text = str(self.health.why_not_up(time.monotonic()) or "up").removeprefix(f"{self.name} is ")
            level = logging.WARNING if state is Health.DOWN else logging.INFO
            self._services.history.record("host", self.name, state, text, level)
        if state is Health.DOWN and self.health.cause != _STOPPING:  # one that is stopping finishes what it has
            for attempt in self._attempts:
                attempt.interrupt(self._host_down())
        self._services.changes.notify()

    def _host_down(self) -> AttemptFailed:
        return AttemptFailed(Fault.HOST_DOWN, f"{self.name} is down: {self.health.cause}", Code.NO_TARGET)

    def _judge(self, reply: Reply) -> Reply:
        """Tells the peer's own refusals from its models' answers."""
        if not (code := reply.headers.pop(ERROR_HEADER, None)):
            return reply
        try:
            refusal = Refusal(Code(code), json.loads(reply.body or b"")["error"]["message"])
        except (ValueError, KeyError, TypeError):
            return reply
        if refusal.code in (Code.INVALID_API_KEY, Code.SHUTTING_DOWN):
            self._on_unreachable(_REFUSALS[refusal.status])
            raise self._host_down()
        if refusal.code in (Code.QUEUE_FULL, Code.BAD_REQUEST, Code.BODY_TOO_LARGE):
            raise refusal
        fault = Fault.BAD_ANSWER if refusal.code is Code.UPSTREAM_FAILED else Fault.UNAVAILABLE
        raise AttemptFailed(fault, refusal.message, refusal.code)
