"""`GET /admin/explain`. What only another host knows, such as the time in its queue, is asked of that host."""

import asyncio
from contextlib import suppress
from typing import TypeVar

import aiohttp
import msgspec
from aiohttp import web

from llamasup.api.replies import json_reply, printable
from llamasup.backends.peer import Peer
from llamasup.dispatch.dispatcher import Dispatcher
from llamasup.errors import Code, Refusal
from llamasup.history.history import KEPT_BATCH_LINES, KEPT_REQUESTS
from llamasup.policy.hosts import Health
from llamasup.policy.pacer import Ceiling
from llamasup.protocol.call import REQUEST_ID
from llamasup.reports.explain import Explanation
from llamasup.reports.requests import explain_request
from llamasup.reports.status import Json

EXPLAIN_PATH = "/admin/explain"
PEER_SECONDS = 2

_Answer = TypeVar("_Answer")


class _TheirRequest(msgspec.Struct):
    host: str
    outcome: str
    reason: str | None
    seconds: float
    queued: float
    swapping: float
    paused: float


class _TheirTarget(msgspec.Struct):
    target: str
    ceiling: Ceiling | None


class _TheirModel(msgspec.Struct):
    targets: list[_TheirTarget]


class Explain:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._fleet = dispatcher, dispatcher.fleet

    def routes(self) -> list[web.RouteDef]:
        return [web.get(EXPLAIN_PATH, self._explain)]

    async def _explain(self, request: web.Request) -> web.Response:
        if not (name := printable(request.query.get("name", "")).strip()):
            raise Refusal(Code.BAD_REQUEST, "Give a pool, a model or a request's id, as ?name=NAME.")
        may_ask = "alone" not in request.query  # a peer's question goes no further, whatever the configs say
        if REQUEST_ID.fullmatch(name):
            return json_reply(await self._request(name, may_ask=may_ask))
        explanation = Explanation(self._dispatcher, name)
        if may_ask:
            await asyncio.gather(*(self._add_ceiling(explanation, target) for target in explanation.targets))
        return json_reply(explanation.in_full())

    async def _request(self, request_id: str, *, may_ask: bool) -> Json:
        if trace := self._fleet.history.find(request_id):
            explained, peer = explain_request(self._fleet, trace), self._peer_with(trace.target or "")
            if peer and may_ask:
                explained["peer"] = await self._ask(peer, request_id, _TheirRequest) or {"host": peer.name}
            return explained
        peers = list(self._fleet.peers.values()) if may_ask else []
        for theirs in await asyncio.gather(*(self._ask(peer, request_id, Json) for peer in peers)):
            if theirs and theirs.get("kind") == "request":
                return theirs
        kept = f"its last {KEPT_REQUESTS:,} requests and {KEPT_BATCH_LINES} batch lines, until it restarts"
        raise Refusal(Code.NOT_FOUND, f"{request_id} is not known. A daemon remembers {kept}.")

    async def _add_ceiling(self, explanation: Explanation, target: str) -> None:
        if (peer := self._peer_with(target)) and (theirs := await self._ask(peer, target, _TheirModel)):
            real = self._fleet.real_target(target)
            explanation.ceilings[target] = next((each.ceiling for each in theirs.targets if each.target == real), None)

    def _peer_with(self, target: str) -> Peer | None:
        return self._fleet.peer_with(target.partition("/")[0])

    async def _ask(self, peer: Peer, name: str, kind: type[_Answer]) -> _Answer | None:
        """None if the peer is down, slow, or does not know."""
        if peer.health.state is Health.DOWN:
            return None
        url, query = peer.url + EXPLAIN_PATH, {"name": name, "alone": "1"}
        with suppress(aiohttp.ClientError, TimeoutError, msgspec.DecodeError):
            async with (
                asyncio.timeout(PEER_SECONDS),
                self._fleet.services.http.get(url, params=query, headers=peer.auth, allow_redirects=False) as reply,
            ):
                return msgspec.json.decode(await reply.read(), type=kind) if reply.status == 200 else None
        return None
