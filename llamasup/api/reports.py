"""The routes that report: status, the heartbeat, explain, probe and the metrics."""

from collections.abc import Awaitable, Callable

from aiohttp import web

from llamasup.api.body_reader import BodyReader
from llamasup.api.replies import json_reply, printable
from llamasup.dispatch.dispatcher import Dispatcher
from llamasup.errors import Code, Refusal
from llamasup.fleet.fleet import Fleet
from llamasup.protocol.headers import REQUEST_ID
from llamasup.protocol.peers import EXPLAIN_PATH, HEARTBEAT_PATH
from llamasup.protocol.views.probe import Question
from llamasup.protocol.views.status import StatusView
from llamasup.reports.explain import Explainer
from llamasup.reports.metrics import Scrape
from llamasup.reports.probe import Probe
from llamasup.reports.probe_effects import survey
from llamasup.reports.requests import explain_request
from llamasup.reports.status import heartbeat
from llamasup.reports.tally import Tally

METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"

ReadStatus = Callable[[], Awaitable[StatusView]]


class ReportRoutes:
    def __init__(self, fleet: Fleet, dispatcher: Dispatcher, bodies: BodyReader, read_status: ReadStatus) -> None:
        self._fleet = fleet
        self._dispatcher = dispatcher
        self._bodies = bodies
        self._read_status = read_status
        self._tally = Tally(fleet)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/admin/status", self._status),
            web.get(HEARTBEAT_PATH, self._heartbeat),
            web.get(EXPLAIN_PATH, self._explain),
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
            return json_reply(await explain_request(self._fleet, name, may_ask_peers=may_ask_peers))
        explainer = Explainer(self._fleet, self._dispatcher, name)
        if may_ask_peers:
            await explainer.ask_peers_for_ceilings()
        return json_reply(explainer.view())

    async def _survey(self, request: web.Request) -> web.Response:
        return json_reply(survey(self._fleet, self._dispatcher.picker, request.query.get("name")))

    async def _probe(self, request: web.Request) -> web.Response:
        question = await self._bodies.fields(request, Question)
        return json_reply(await Probe(self._fleet, self._dispatcher, question).run())

    async def _metrics(self, request: web.Request) -> web.Response:
        scrape = Scrape(self._fleet, self._dispatcher.picker, self._tally, await self._read_status())
        return web.Response(body=scrape.as_text(), headers={"Content-Type": METRICS_TYPE})
