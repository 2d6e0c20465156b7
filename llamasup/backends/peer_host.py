"""Tracks the health and the last heartbeat of another host's llamasup daemon, and sends queries to it."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import aiohttp
import msgspec

from llamasup.backends.base import AttemptFailed
from llamasup.backends.known_models import KnownModels
from llamasup.backends.relay import connection_trouble, new_session
from llamasup.backends.services import Services
from llamasup.config.loader import Settings
from llamasup.config.target import Target
from llamasup.errors import Code
from llamasup.history.history import Became, Topic
from llamasup.policy.attempts import Fault
from llamasup.policy.hosts import Health, HostHealth
from llamasup.policy.rights import key_for_peers
from llamasup.protocol.json import Json
from llamasup.protocol.peers import EXPLAIN_PATH, HEARTBEAT_PATH, Heartbeat
from llamasup.protocol.views.explain import Explanation
from llamasup.protocol.views.requests import RequestExplanation
from llamasup.protocol.views.status import HostView
from llamasup.system.interrupt import Interruptible

EXPLAIN_SECONDS = 2
PROPS_SECONDS = 3

_Answer = TypeVar("_Answer")
_read_explanation: Callable[[bytes], Explanation] = msgspec.json.Decoder(Explanation).decode
_read_json: Callable[[bytes], Json] = msgspec.json.Decoder(Json).decode


class Peer:
    def __init__(self, name: str, settings: Settings, services: Services, known_models: KnownModels) -> None:
        self.name = name
        self.adopt(settings)
        self.health = HostHealth(name, settings.config.failover.recover_after)
        self.heartbeat: Heartbeat | None = None  # the latest heartbeat, which is kept while the host is down
        self.servers = known_models.of(name)  # from that heartbeat or, until one comes, as stored before a restart
        self.has_been_asked = asyncio.Event()
        self.attempts: set[Interruptible] = set()  # running attempts, which are interrupted if the host goes down
        self.is_removed = False  # whether a reload has taken it out of the config; attempts may outlast that
        self._services = services
        self._known_models = known_models
        self._recorded_state = Health.UP

    @property
    def url(self) -> str:
        return self.settings.config.host_settings[self.name].url

    @property
    def auth(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._key}"} if self._key else {}

    def adopt(self, settings: Settings) -> None:
        self.settings = settings
        self._key = key_for_peers(settings)

    @property
    def is_down(self) -> bool:
        return self.health.state is Health.DOWN

    @property
    def config_differs(self) -> bool:
        return bool(self.heartbeat and self.heartbeat.config != self.settings.digest)

    def view(self, now: float) -> HostView:
        reason = self.health.why_not_up(now)
        return HostView(
            name=self.name,
            url=self.url,
            state=self.health.state,
            code=reason.code if reason else None,
            reason=reason.text if reason else None,
            config_differs=self.config_differs,
            version=self.heartbeat.version if self.heartbeat else None,
            paused=self.heartbeat.paused if self.heartbeat else None,
        )

    def on_unreachable(self, cause: str) -> None:
        """Marks the peer as down, because a request could not connect to it.

        The health of a peer that is known to be stopping stays as it is, since such a peer accepts no connections.
        Attempts that are running on the peer are not interrupted here. The next heartbeat decides that, because it can
        tell a stopping peer, which still finishes them, from a dead one.
        """
        if not self.health.is_stopping:
            self.health.on_unreachable(cause)
        self._announce_health()

    def on_turned_away(self, status: int) -> None:
        """Records that the peer has refused this host altogether, not just one request, with the HTTP `status`."""
        if status == 503:
            self.health.on_stopping()
        elif status in (401, 403):
            self.health.on_unreachable("it refuses our key; our first unrestricted key must be among its keys")
        else:
            self.health.on_unreachable(f"its heartbeat answers {status}")
        self._on_health_known()

    def failure(self) -> AttemptFailed:
        """Returns the exception for an attempt that fails because this peer is down."""
        return AttemptFailed(Fault.HOST_DOWN, f"{self.name} is down: {self.health.cause}", Code.NO_TARGET)

    async def explain(self, name: str) -> Explanation | None:
        """Asks the peer to explain a pool, a model or a request id.

        It returns None if the peer is down, answers too slowly or does not know `name`.
        """
        # `alone` stops the peer from asking other hosts in turn, even if its config differs from ours.
        return await self._get(EXPLAIN_PATH, {"name": name, "alone": "1"}, _read_explanation, EXPLAIN_SECONDS)

    async def expected_wait(self, request_id: str) -> float | None:
        """Returns how many more seconds a forwarded request is expected to wait on the peer, or None if unknown."""
        theirs = await self.explain(request_id)
        return theirs.expected_wait if isinstance(theirs, RequestExplanation) else None

    async def props(self, target: Target) -> Json:
        """Returns the peer's /props for one of its models, or {} if the peer is down, refuses or is too slow."""
        return await self._get("/props", {"model": str(target)}, _read_json, PROPS_SECONDS) or {}

    async def keep_beating(self) -> None:
        """Asks the peer for a heartbeat at regular intervals.

        It ends once a reload has removed the peer from the config, and no attempt is running on the peer any more.
        """
        # Heartbeats keep their own connection open, since a stopping peer accepts no new one but still answers on it.
        async with new_session(connector=aiohttp.TCPConnector(keepalive_timeout=30)) as http:
            while self.attempts or not self.is_removed:
                failover = self.settings.config.failover
                next_beat = time.monotonic() + failover.heartbeat
                self.health.recover_after = failover.recover_after
                await self._beat(http, failover.heartbeat)
                self._on_health_known()
                self.has_been_asked.set()
                if not self.is_removed:
                    await self._known_models.record(self.name, self.servers, self.settings.config.host_settings)
                await asyncio.sleep(next_beat - time.monotonic())

    async def _beat(self, http: aiohttp.ClientSession, seconds: float) -> None:
        try:
            async with asyncio.timeout(seconds), http.get(self.url + HEARTBEAT_PATH, headers=self.auth) as reply:
                if reply.status != 200:
                    self.on_turned_away(reply.status)
                    return
                heartbeat = msgspec.json.decode(await reply.read(), type=Heartbeat)
        except aiohttp.ClientConnectorError as error:
            self.health.on_unreachable(connection_trouble(error))
        except (aiohttp.ClientError, TimeoutError):
            self.health.on_missed_beat()
        except msgspec.DecodeError:
            self.health.on_unreachable(f"what answers at {self.url} is not llamasup")
        else:
            self._on_heartbeat(heartbeat)

    def _on_heartbeat(self, heartbeat: Heartbeat) -> None:
        if heartbeat.host != self.name:
            fix = f"correct hosts.{self.name}, or start that daemon with --host {self.name}"
            self.health.on_unreachable(f"the daemon at {self.url} is '{heartbeat.host}'; {fix}")
            return
        differed = self.config_differs
        self.heartbeat = heartbeat
        self.servers = heartbeat.servers
        self.health.on_beat(time.monotonic())
        if self.config_differs and not (differed or self.is_removed):
            text = "its hosts, servers or pools differ from ours; give both the same file"
            self._services.history.record(Topic.CONFIG, self.name, Became.DIFFERS, text, logging.WARNING)

    def _on_health_known(self) -> None:
        """Announces the peer's health, and interrupts the running attempts if the peer is down."""
        self._announce_health()
        if self.is_down and not self.health.is_stopping:  # a stopping peer still finishes its running requests
            for attempt in self.attempts:
                attempt.interrupt(self.failure())

    def _announce_health(self) -> None:
        """Records any change of health, unless the peer has been removed, and wakes waiting requests."""
        state = self.health.state
        if state is not self._recorded_state and not self.is_removed:
            self._recorded_state = state
            level = logging.WARNING if self.is_down else logging.INFO
            text = self.health.describe(time.monotonic())
            self._services.history.record(Topic.HOST, self.name, Became(state), text, level)
        self._services.changes.notify()

    async def _get(
        self, path: str, query: dict[str, str], read: Callable[[bytes], _Answer], seconds: float
    ) -> _Answer | None:
        if self.is_down:
            return None
        with suppress(aiohttp.ClientError, TimeoutError, msgspec.DecodeError):
            asking = self._services.http.get(self.url + path, params=query, headers=self.auth, allow_redirects=False)
            async with asyncio.timeout(seconds), asking as reply:
                return read(await reply.read()) if reply.status == 200 else None
        return None
