"""Serves the reporting routes: status, heartbeat, explain, history, usage, probe and metrics."""

import time
from collections.abc import Awaitable, Callable

from aiohttp import web

from llamasup.api.access import rights_of
from llamasup.api.body_reader import BodyReader
from llamasup.api.files import whole_number
from llamasup.api.replies import json_reply, printable
from llamasup.config.units import parse_duration
from llamasup.dispatch.dispatcher import Dispatcher
from llamasup.errors import Code, Refusal
from llamasup.fleet.fleet import Fleet
from llamasup.history.database import Search
from llamasup.protocol.headers import REQUEST_ID
from llamasup.protocol.peers import EXPLAIN_PATH, HEARTBEAT_PATH
from llamasup.protocol.views.history import By
from llamasup.protocol.views.probe import Question
from llamasup.protocol.views.status import StatusView
from llamasup.reports.explain import Explainer
from llamasup.reports.metrics import Scrape
from llamasup.reports.past import history_view, usage_view
from llamasup.reports.probe import Probe
from llamasup.reports.probe_effects import survey
from llamasup.reports.requests import explain_request
from llamasup.reports.status import heartbeat
from llamasup.reports.tally import Tally

METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
USUAL_HISTORY = 200
LONGEST_HISTORY = 10_000

ReadStatus = Callable[[], Awaitable[StatusView]]


class ReportRoutes:
    def __init__(self, fleet: Fleet, dispatcher: Dispatcher, bodies: BodyReader, read_status: ReadStatus) -> None:
        self._fleet = fleet
        self._dispatcher = dispatcher
        self._bodies = bodies
        self._read_status = read_status
        self._tally = Tally(fleet)

    def client_routes(self) -> list[web.RouteDef]:
        return [
            web.get(EXPLAIN_PATH, self._explain),
            web.get("/admin/history", self._history),
            web.get("/admin/usage", self._usage),
        ]

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/admin/status", self._status),
            web.get(HEARTBEAT_PATH, self._heartbeat),
            web.get("/admin/probe", self._survey),
            web.post("/admin/probe", self._probe),
            web.get("/metrics", self._metrics),
        ]

    async def _status(self, request: web.Request) -> web.Response:
        return json_reply(await self._read_status())

    async def _heartbeat(self, request: web.Request) -> web.Response:
        return json_reply(heartbeat(self._fleet), 503 if self._dispatcher.is_stopping else 200)

    async def _explain(self, request: web.Request) -> web.Response:
        name = printable(request.query.get("name", "")).strip()
        if not name:
            raise Refusal(Code.BAD_REQUEST, "Give a pool, a model or a request's id, as ?name=NAME.")
        may_ask_peers = "alone" not in request.query
        if REQUEST_ID.fullmatch(name):
            return json_reply(await explain_request(self._fleet, name, rights_of(request), may_ask_peers=may_ask_peers))
        if rights_of(request).restricted_name:
            raise Refusal(Code.FORBIDDEN, "This key may have only its own requests explained. Give a request's id.")
        try:
            explainer = Explainer(self._fleet, self._dispatcher, name)
        except Refusal as refusal:
            if refusal.code is not Code.MODEL_NOT_FOUND or not name.startswith("req_"):
                raise
            text = f"'{name[:200]}' is not a request's id, which is req_ and 20 hex digits."
            raise Refusal(refusal.code, f"{text} `llamasup history` lists them.") from None
        if may_ask_peers:
            await explainer.ask_peers()
        return json_reply(explainer.view())

    async def _history(self, request: web.Request) -> web.Response:
        own = rights_of(request).restricted_name
        client = printable(request.query.get("client", "")) or None
        if own and client not in (None, own):
            raise Refusal(Code.FORBIDDEN, f"The key of {own} may see only its own requests.")
        only_failed = request.query.get("failed", "").lower() not in ("", "0", "false")
        search = Search(_since(request), only_failed, own or client, only_named=bool(own))
        limit = whole_number("limit", request.query.get("limit", str(USUAL_HISTORY)), 1, LONGEST_HISTORY)
        return json_reply(await history_view(self._fleet, search, limit))

    async def _usage(self, request: web.Request) -> web.Response:
        try:
            by = By(request.query.get("by", By.CLIENT))
        except ValueError:
            raise Refusal(Code.BAD_REQUEST, "by must be client, model or day.") from None
        return json_reply(await usage_view(self._fleet, by, _since(request), rights_of(request)))

    async def _survey(self, request: web.Request) -> web.Response:
        return json_reply(survey(self._fleet, self._dispatcher.picker, request.query.get("name")))

    async def _probe(self, request: web.Request) -> web.Response:
        question = await self._bodies.fields(request, Question)
        return json_reply(await Probe(self._fleet, self._dispatcher, question).run())

    async def _metrics(self, request: web.Request) -> web.Response:
        scrape = Scrape(self._fleet, self._dispatcher.picker, self._tally, await self._read_status())
        return web.Response(body=scrape.as_text(), headers={"Content-Type": METRICS_TYPE})


def _since(request: web.Request) -> float:
    """Returns the current Unix time minus the duration in the query's `since`, or 0 if the query has no `since`."""
    try:
        return max(time.time() - parse_duration(request.query["since"]), 0) if "since" in request.query else 0
    except ValueError as error:
        raise Refusal(Code.BAD_REQUEST, printable(f"since: {error}.")) from None
